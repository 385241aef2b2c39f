"""What the benchmarks share: engines, scratch collections, timing and tables."""

import os
import tempfile
import time
import uuid
from contextlib import contextmanager

import numpy as np

from manifold_milvus import ManifoldClient


def add_engine_options(parser):
    parser.add_argument("--engine", choices=["lite", "server"], help="by default both")
    return parser


def server_uri():
    if "MANIFOLD_MILVUS_TEST_URI" not in os.environ:
        raise SystemExit("Set MANIFOLD_MILVUS_TEST_URI, or run this under .ci/with-server.")
    return os.environ["MANIFOLD_MILVUS_TEST_URI"]


def engines(options):
    if options.engine != "server":
        with tempfile.TemporaryDirectory() as folder, ManifoldClient(f"{folder}/b.db") as client:
            yield "Lite", client
    if options.engine == "server" or (
        not options.engine and "MANIFOLD_MILVUS_TEST_URI" in os.environ
    ):
        with ManifoldClient(server_uri(), timeout=600) as client:
            yield "server", client


def scratch_name():
    return f"benchmark_{uuid.uuid4().hex[:8]}"


@contextmanager
def scratch_collection(client, manifold, sample, **options):
    name = scratch_name()
    client.create_collection(name, manifold, sample, **options)
    try:
        yield name
    finally:
        client.drop_collection(name)


def settle(milvus, name):
    """Have every row sealed and indexed, as a server does by itself in time."""
    milvus.flush(name)
    while any(
        milvus.describe_index(name, index)["pending_index_rows"]
        for index in milvus.list_indexes(name)
    ):
        time.sleep(1)
    milvus.release_collection(name)
    milvus.load_collection(name)


def timed(work, *args, **options):
    start = time.perf_counter()
    result = work(*args, **options)
    return time.perf_counter() - start, result


def median_seconds(contenders, repeats=5):
    """Each contender's median time. They take turns, so that noise falls on all alike."""
    for work in contenders.values():
        work()
    times = [[timed(work)[0] for work in contenders.values()] for _ in range(repeats)]
    return dict(zip(contenders, np.median(times, axis=0), strict=True))


def recall(found, truth):
    return np.mean([np.isin(wanted, row).mean() for row, wanted in zip(found, truth, strict=True)])


def print_table(header, rows):
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
