"""Milvus 2.3.5 from the ``milvus`` package, for tests and benchmarks.

It listens on every interface whatever its settings say, so it starts only in a network namespace
that has nothing but loopback, such as the one that .ci/with-server makes.

    python tests/server.py COMMAND...   # runs COMMAND with MANIFOLD_MILVUS_TEST_URI set
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress

ROLES = ["rootCoord", "proxy", "queryCoord", "queryNode", "indexNode", "dataCoord", "dataNode"]


def uri_of(port, credentials="root:Milvus"):
    """With the password that every new Milvus has."""
    return f"http://{credentials}@127.0.0.1:{port}"


def is_isolated():
    """Whether loopback is the only interface that is up."""
    if not shutil.which("ip"):
        return False
    lines = subprocess.check_output(["ip", "-brief", "link", "show", "up"], text=True).splitlines()
    return [line.split()[0] for line in lines] == ["lo"]


@contextmanager
def running(folder, **ports):
    from milvus import MilvusServer, MilvusServerConfig

    if not is_isolated():
        raise SystemExit("This server listens everywhere; run it through .ci/with-server.")

    class Config(MilvusServerConfig):
        def try_bind_port(self, port):
            # With SO_REUSEADDR, so that a restart gets the same ports at once.
            with suppress(OSError):
                return socket.create_server(("127.0.0.1", port))

    config = Config(data_dir=str(folder), **ports)
    config.set("authorization_enabled", True)
    for role in ROLES:
        config.set(f"{role}.ip", "127.0.0.1")
    server = MilvusServer(config)
    server.start()
    try:
        yield server
    finally:
        server.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, running(folder) as server:
        uri = {"MANIFOLD_MILVUS_TEST_URI": uri_of(server.listen_port)}
        status = subprocess.call(sys.argv[1:], env=os.environ | uri)
    sys.exit(status)
