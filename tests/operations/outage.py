"""A server that stops during a write and comes back. test_durability.py runs this."""

import sys
import time
from contextlib import suppress

import numpy as np
import pytest

from manifold_milvus import SPD, ManifoldClient, PartialWriteError, StoreError
from manifold_milvus.engine.server import ServerEngine
from manifold_milvus.store import writer
from tests import oracles, server
from tests.oracles import assert_brute_force

POINTS, QUERIES = np.split(oracles.covariances(304), [300])
DISTANCES = oracles.spd(QUERIES, POINTS)


def main(folder):
    with server.running(folder) as own:
        port = own.listen_port
        client = ManifoldClient(server.uri_of(port))
        client.create_collection("c", SPD(n=3))
        real_put, requests = ServerEngine.put, []

        def put_until_stopped(engine, collection, columns, **options):
            requests.append(columns["id"].tolist())
            if len(requests) == 3:
                own.stop()
            real_put(engine, collection, columns, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(writer, "MESSAGE_BYTES", 2**17)
            patch.setattr(ServerEngine, "put", put_until_stopped)
            with pytest.raises(PartialWriteError, match="did not answer") as failure:
                client.insert("c", POINTS, range(300), timeout=5)
    assert (failure.value.stored, failure.value.uncertain) == (
        requests[0] + requests[1],
        requests[2],
    )
    with pytest.raises(StoreError, match=r"check that it is running$"):
        client.search("c", QUERIES, timeout=2)
    with pytest.raises(StoreError, match="cannot connect"):
        ManifoldClient(server.uri_of(port), timeout=1)

    with server.running(folder, proxy_port=port):
        for _ in range(120):  # the server takes a while to load its collections again
            with suppress(StoreError):
                client.count("c", consistency_level="Strong", timeout=5)
                break
            time.sleep(1)
        assert [row["id"] for row in client.query("c")] == failure.value.stored
        client.upsert("c", POINTS, range(300))
        assert_brute_force(client.search("c", QUERIES), DISTANCES, 10)


if __name__ == "__main__":
    main(sys.argv[1])
