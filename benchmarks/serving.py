"""The HTTP service beside a plain FastAPI handler around the client, with 32 callers on Brodatz."""

import argparse
import asyncio
import json
import os
import socket
import tempfile
import time
from contextlib import redirect_stdout, suppress
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from benchmarks import datasets, harness
from manifold_milvus import SPD, ManifoldClient, serve, warm_up

CALLERS, SECONDS = 32, 4


def plain(uri, host, port):
    app, client = FastAPI(), ManifoldClient(uri)
    warm_up()

    @app.post("/collections/{name}/search")
    def search(name: str, body: dict):
        results = client.search(name, body["data"])
        return {"results": list(results), "certified": results.certified.tolist()}

    uvicorn.run(app, host=host, port=port, access_log=False)


def ours(uri, host, port):
    with Path(os.devnull).open("w") as access_log, redirect_stdout(access_log):
        serve.run(uri, host, port)


async def call_until(deadline, port, name, queries):
    """By hand, since an HTTP library would take more of the two cores than the service."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /collections/{name}/search HTTP/1.1\r\nHost: localhost\r\n"
    answered = 0
    while time.monotonic() < deadline:
        body = json.dumps({"data": [next(queries).tolist()]})
        lengths = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write((head + lengths + body).encode())
        reply = await reader.readuntil(b"\r\n\r\n")
        assert b" 200 " in reply, reply
        await reader.readexactly(int(reply.partition(b"content-length:")[2].split()[0]))
        answered += 1
    writer.close()
    return answered


async def rate(port, name, queries):
    deadline = time.monotonic() + SECONDS
    callers = (call_until(deadline, port, name, queries) for _ in range(CALLERS))
    return sum(await asyncio.gather(*callers)) / SECONDS


def measured(service, uri, name):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = get_context("spawn").Process(target=service, args=(uri, "127.0.0.1", port))
    process.start()
    queries = cycle(datasets.brodatz()["test"])
    try:
        while process.is_alive():
            with suppress(ConnectionError):
                return [asyncio.run(rate(port, name, queries)) for _ in range(2)][-1]
            time.sleep(0.5)
    finally:
        process.terminate()
        process.join()
    raise SystemExit("The service did not start.")


def compare(engine):
    points, name = datasets.brodatz()["train"], harness.scratch_name()
    with tempfile.TemporaryDirectory() as folder:
        uri = f"{folder}/served.db" if engine == "Lite" else harness.server_uri()
        with ManifoldClient(uri) as client:
            client.create_collection(name, SPD(n=5), points)
            client.insert(name, points, range(len(points)))
            harness.settle(client.milvus, name)
        own, peer = (measured(service, uri, name) for service in (ours, plain))
        with ManifoldClient(uri) as client:
            client.drop_collection(name)
    return engine, f"{own:,.0f}", f"{peer:,.0f}", f"{own / peer:.1f}×"


if __name__ == "__main__":
    options = harness.add_engine_options(argparse.ArgumentParser(description=__doc__)).parse_args()
    header = ["Requests/s", "serve", "Plain handler", "Ratio"]
    harness.print_table(header, map(compare, harness.engine_names(options)))
