"""Searches with a field, over pymilvus's own search of the same rows with the same field.

k is 10, and no query is asked twice. Cells are ratios of times, so lower is better.
"""

import argparse
from functools import partial

import numpy as np

from benchmarks import datasets, harness
from benchmarks.harness import print_table
from manifold_milvus import SPD, warm_up

ROUNDS = 8


def ratios(ours, theirs, queries, alone):
    """For one query and for a batch."""
    for calls in (queries[:alone, None], np.array_split(queries[alone:], ROUNDS)):
        own, peer = harness.paired_seconds(ours, theirs, calls)
        yield f"{own / peer:.2f}"


def embeddings(client):
    points, _, queries, _ = datasets.banking77()
    queries = np.random.default_rng(0).permutation(queries).astype("f4")
    with harness.owners_collection(client, points) as name:
        client.build_spectral(name)
        cases = [
            ("Attached, HNSW, 384 dimensions", "geodesic", ""),
            ("The same, spectral with a build", "spectral", ""),
            ("The same, with a filter", "spectral", "shop == 3"),
        ]
        for (title, rerank, filter), own in zip(cases, np.array_split(queries, 3), strict=True):
            options = {"filter": filter, "output_fields": ["text"]}

            def theirs(vectors, options=options):
                replies = client.milvus.search(name, list(vectors), limit=10, **options)
                return [[hit["entity"]["text"] for hit in hits] for hits in replies]

            ours = partial(client.search, name, rerank=rerank, **options)
            yield title, *ratios(ours, theirs, own, 200)


def covariances(client, title, manifold, points, queries, alone):
    with harness.scratch_collection(client, manifold, points, fields={"label": int}) as name:
        client.insert(name, points, range(len(points)), {"label": np.arange(len(points)) % 100})
        harness.settle(client.milvus, name)
        vectors = harness.index_vectors(client, name, queries)

        def ours(some):
            return client.search(name, queries[some], output_fields=["label"])

        def theirs(some):
            replies = client.milvus.search(name, list(vectors[some]), output_fields=["label"])
            return [[hit["entity"]["label"] for hit in hits] for hits in replies]

        return title, *ratios(ours, theirs, np.arange(len(queries)), alone)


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
