"""Searches with a field, over pymilvus's own search of the same rows with the same field.

k is 10, and no query is asked twice. Cells are ratios of times, so lower is better. In
brackets are two parts of ours: the first request, and the geodesics.
"""

import argparse
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
from pymilvus import DataType

from benchmarks import datasets, harness
from benchmarks.harness import print_table, timed
from manifold_milvus import SPD, warm_up
from manifold_milvus.store.collection import Collection

ROUNDS = 8


@contextmanager
def attached(client, vectors):
    """An ordinary collection of embeddings under HNSW, with a text and a shop for each."""
    milvus, name = client.milvus, harness.scratch_name()
    schema = milvus.create_schema()
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("vector", DataType.FLOAT_VECTOR, dim=vectors.shape[1])
    schema.add_field("text", DataType.VARCHAR, max_length=2000)
    schema.add_field("shop", DataType.INT64)
    indexes = milvus.prepare_index_params()
    graph = {"M": 16, "efConstruction": 200}
    indexes.add_index("vector", "HNSW", metric_type="COSINE", params=graph)
    milvus.create_collection(name, schema=schema, index_params=indexes, consistency_level="Session")
    for rows in np.array_split(np.arange(len(vectors)), 1 + len(vectors) // 2000):
        records = [
            {"id": n, "vector": vectors[n].tolist(), "text": f"passage {n} " * 20, "shop": n % 10}
            for n in rows.tolist()
        ]
        milvus.insert(name, records)
    harness.settle(milvus, name)
    try:
        client.attach(name)
        yield name
    finally:
        client.detach(name)
        milvus.drop_collection(name)


@contextmanager
def clocked(owner, method):
    """A list that gets the seconds of each call of a method."""
    real, seconds = getattr(owner, method), []

    def call(*arguments):
        elapsed, result = timed(real, *arguments)
        seconds.append(elapsed)
        return result

    with patch.object(owner, method, call):
        yield seconds


def ratios(ours, theirs, queries, alone):
    """For one query and for a batch. ``theirs`` takes the numbers of the queries."""
    numbers = np.arange(len(queries))
    singles, batches = numbers[:alone, None], np.array_split(numbers[alone:], ROUNDS)
    cells = []
    with clocked(Collection, "search") as searches, clocked(SPD, "pair_distances") as geodesics:
        for calls in (singles, batches):
            times = []
            for some in calls:
                searches.clear()
                geodesics.clear()
                own, peer = timed(ours, queries[some])[0], timed(theirs, some)[0]
                times.append([own, searches[0], sum(geodesics), peer])
            *parts, peer = np.median(times, axis=0)
            cells.append("{:.2f} ({:.2f}, {:.2f})".format(*parts / peer))
    return cells


def embeddings(client):
    points, _, queries, _ = datasets.banking77()
    with attached(client, points) as name:
        client.build_spectral(name)
        cases = [
            ("Attached, HNSW, 384 dimensions", "geodesic", ""),
            ("The same, spectral", "spectral", ""),
            ("The same, spectral, with a filter", "spectral", "shop == 3"),
        ]
        for (title, rerank, filter), own in zip(cases, np.array_split(queries, 3), strict=True):
            options, vectors = {"filter": filter, "output_fields": ["text"]}, own.astype("f4")

            def theirs(some, options=options, vectors=vectors):
                replies = client.milvus.search(name, list(vectors[some]), limit=10, **options)
                return [[hit["entity"]["text"] for hit in hits] for hits in replies]

            ours = partial(client.search, name, rerank=rerank, **options)
            yield title, *ratios(ours, theirs, own, 200)


def covariances(client, title, manifold, points, queries, alone):
    with harness.scratch_collection(client, manifold, points, fields={"label": int}) as name:
        client.insert(name, points, range(len(points)), {"label": np.arange(len(points)) % 100})
        harness.settle(client.milvus, name)
        vectors = harness.index_vectors(client, name, queries)

        def theirs(some):
            replies = client.milvus.search(name, list(vectors[some]), output_fields=["label"])
            return [[hit["entity"]["label"] for hit in hits] for hits in replies]

        ours = partial(client.search, name, output_fields=["label"])
        return title, *ratios(ours, theirs, queries, alone)


def lines(client):
    yield from embeddings(client)
    random, brodatz = np.random.default_rng(0), datasets.brodatz()
    queries = random.permutation(brodatz["test"])[:8200]
    yield covariances(client, "Brodatz, FLAT", SPD(n=5), brodatz["train"], queries, 200)
    queries, points = np.split(random.permutation(datasets.ssvep()["covs"]), [260])
    yield covariances(client, "SSVEP, FLAT", SPD(n=24), points, queries, 60)


if __name__ == "__main__":
    options = harness.add_engine_options(argparse.ArgumentParser(description=__doc__)).parse_args()
    warm_up()
    for engine, client in harness.engines(options):
        print_table([f"{engine}, over pymilvus", "One query", "A batch"], lines(client))
