"""What the benchmarks share: engines, scratch collections, timing and tables."""

import os
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from pymilvus import DataType

from manifold_milvus import ManifoldClient


def add_engine_options(parser):
    parser.add_argument("--engine", choices=["lite", "server"], help="by default both")
    return parser


def server_uri():
    if "MANIFOLD_MILVUS_TEST_URI" not in os.environ:
        raise SystemExit("Set MANIFOLD_MILVUS_TEST_URI, or run this under .ci/with-server.")
    return os.environ["MANIFOLD_MILVUS_TEST_URI"]


def engine_names(options):
    wanted = [options.engine] if options.engine else ["lite", "server"]
    if not options.engine and "MANIFOLD_MILVUS_TEST_URI" not in os.environ:
        wanted.pop()
    return [name.replace("lite", "Lite") for name in wanted]


@contextmanager
def connected(engine):
    with tempfile.TemporaryDirectory() as folder:
        uri = f"{folder}/benchmark.db" if engine == "Lite" else server_uri()
        with ManifoldClient(uri, timeout=600) as client:
            yield client


def engines(options):
    for engine in engine_names(options):
        with connected(engine) as client:
            yield engine, client


def in_own_process(work, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def peak_megabytes():
    """Of this process, on Linux. getrusage would include its parent's peak."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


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


@contextmanager
def owners_collection(client, vectors, index_type="HNSW"):
    """Embeddings as pymilvus stores them, with a shop and a text declared as LangChain does."""
    milvus, name = client.milvus, scratch_name()
    schema = milvus.create_schema()
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("vector", DataType.FLOAT_VECTOR, dim=vectors.shape[1])
    schema.add_field("text", DataType.VARCHAR, max_length=65_535)
    schema.add_field("shop", DataType.INT64)
    indexes = milvus.prepare_index_params()
    graph = {"M": 16, "efConstruction": 200} if index_type == "HNSW" else {}
    indexes.add_index("vector", index_type, metric_type="COSINE", params=graph)
    milvus.create_collection(name, schema=schema, index_params=indexes, consistency_level="Session")
    for rows in np.array_split(np.arange(len(vectors)), 1 + len(vectors) // 2000):
        records = [
            {"id": n, "vector": vectors[n].tolist(), "text": f"passage {n} " * 20, "shop": n % 10}
            for n in rows.tolist()
        ]
        milvus.insert(name, records)
    settle(milvus, name)
    try:
        yield name
    finally:
        client.detach(name)
        milvus.drop_collection(name)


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


def index_vectors(client, name, points):
    """What a plain search of one of our collections must be given."""
    layout = client.catalog.open(name).layout
    adapter = layout.spec.adapter
    return layout.query_vectors(adapter.probes(adapter.manifold.prepare(points)).vectors)


def floor(client, name, stacks, limit=10, filter=""):
    """pymilvus's own search for rows with their points. The vectors are made beforehand."""
    layout, points = client.catalog.open(name).layout, np.concatenate(stacks)
    vectors = index_vectors(client, name, points)
    start_of = {point.tobytes(): row for row, point in enumerate(points)}

    def search(queries):
        start = start_of[queries[0].tobytes()]
        replies = client.milvus.search(
            name,
            list(vectors[start : start + len(queries)]),
            filter=filter,
            limit=limit,
            output_fields=layout.fields.points,
        )
        return [hits.ids for hits in replies]

    return search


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


def paired_seconds(ours, theirs, calls):
    """The median time of each for a call. They take turns, and each gets every argument once."""
    return np.median(
        [[timed(work, given)[0] for work in (ours, theirs)] for given in calls], axis=0
    )


def recall(found, truth):
    return np.mean([np.isin(wanted, row).mean() for row, wanted in zip(found, truth, strict=True)])


def print_table(header, rows):
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
