"""Whole spectral queries with a build, beside 20 steps of conjugate gradients on the same graph."""

import argparse
from functools import partial

import numpy as np
from scipy import sparse

from benchmarks import datasets, harness
from benchmarks.harness import print_table, recall, timed
from manifold_milvus import SPD, ManifoldClient, Snapshot, Sphere, warm_up
from manifold_milvus.spectral import graph
from manifold_milvus.spectral.diffusion import diffuse

BATCH, QUERIES = 600, 1800
ALONE = 60


def fashion():
    points, _, queries, _ = datasets.fashion(60_000, 3 * QUERIES)
    return Sphere(n=128), points, queries


def brodatz():
    data = datasets.brodatz()
    everything = np.random.default_rng(0).permutation(np.vstack([data["train"], data["test"]]))
    return SPD(n=5), everything[QUERIES:], everything[:QUERIES]


def diffusion(local, queries):
    """The peer, for queries whose neighbours are known already."""
    points = local.adapter.manifold.prepare(local.points)
    node_of_row, nearest = graph.find_nodes(local.adapter, points, 20, 0, 20)
    adjacency, near = graph.adjacency(nearest, 20, True), local.search(queries)
    entries = graph.closeness(near.distances).ravel(), node_of_row[near.ids.ravel()]
    shape = len(queries), adjacency.shape[0]
    observed = sparse.csr_array((*entries, 10 * np.arange(len(queries) + 1)), shape)
    return lambda _: np.argpartition(-diffuse(adjacency, observed, 0.99, 20), 10)


def lines(options, manifold, points, queries):
    alone, batches = queries[:ALONE], np.array_split(queries[ALONE:], len(queries) // BATCH)
    local = Snapshot.of(manifold, points)
    peer = diffusion(local, alone[:30])

    def line(title, built, search, limit=10):
        search = partial(search, rerank="spectral", limit=limit)
        search(alone)
        own, theirs = harness.paired_seconds(search, peer, batches) / [len(batches[0]), 30]
        single = np.median([timed(search, query)[0] for query in alone])
        agreement = recall(
            search(alone).ids, local.search(alone, limit=limit, rerank="spectral").ids
        )
        figures = f"{1e3 * own:.2g}", f"{theirs / own:.0f}", f"{1e3 * single:.2g}"
        return title, built and f"{built:.0f}", *figures, f"{agreement:.3f}"

    yield line("Snapshot", timed(local.build_spectral)[0], local.search)
    for engine, client in harness.engines(options):
        index_type = "HNSW" if engine == "server" else "FLAT"
        with harness.scratch_collection(client, manifold, points, index_type=index_type) as name:
            client.insert(name, points, range(len(points)))
            built = timed(client.build_spectral, name)[0]
            for table in client.milvus.list_collections():
                if table == name or client.catalog.open(name).checksum in table:
                    harness.settle(client.milvus, table)
            yield line(f"{engine}, {index_type}", built, partial(client.search, name))
            if engine == "server":
                with ManifoldClient(client.milvus, spectral_bytes=0) as frugal:
                    yield line("The same, 100 hits", "", partial(client.search, name), 100)
                    yield line("φ inside Milvus", "", partial(frugal.search, name))
                    yield line("The same, 100 hits", "", partial(frugal.search, name), 100)


if __name__ == "__main__":
    options = harness.add_engine_options(argparse.ArgumentParser(description=__doc__)).parse_args()
    warm_up()
    header = ["Build, s", "ms a query", "Times as fast", "Alone, ms", "Hits as the snapshot's"]
    for task in (fashion, brodatz):
        print_table([task.__name__, *header], lines(options, *task()))
