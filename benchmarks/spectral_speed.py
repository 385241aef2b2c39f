"""Whole spectral queries on Fashion-MNIST's 60,000 rows, beside 20 steps of conjugate gradients."""

import argparse
from functools import partial

import numpy as np
from scipy import sparse

from benchmarks import datasets, harness
from benchmarks.harness import print_table, recall, timed
from manifold_milvus import Snapshot, Sphere, warm_up
from manifold_milvus.spectral import graph
from manifold_milvus.spectral.diffusion import diffuse

ROWS, BATCH, BATCHES, ALONE = 60_000, 1000, 8, 100


def diffusion_seconds(local, queries):
    """Of one query whose neighbours are known already, on the default graph."""
    points = local.adapter.manifold.prepare(local.points)
    node_of_row, nearest = graph.find_nodes(local.adapter, points, 20, 0, 20)
    adjacency, near = graph.adjacency(nearest, 20, True), local.search(queries)
    entries = graph.closeness(near.distances).ravel(), node_of_row[near.ids.ravel()]
    observed = sparse.csr_array((*entries, 10 * np.arange(len(queries) + 1)), (len(queries), ROWS))

    def rank():
        return np.argpartition(-diffuse(adjacency, observed, 0.99, 20), 10)

    return harness.median_seconds({"": rank}, 3)[""] / len(queries)


def times(search, batches, alone):
    """Seconds a query in a batch and alone, and the last batch's hits."""
    runs = [timed(search, batch) for batch in batches]
    single = np.median([timed(search, query)[0] for query in alone])
    return np.median([seconds for seconds, _ in runs[1:]]) / BATCH, single, runs[-1][1].ids


def lines(options):
    points, _, queries, _ = datasets.fashion(ROWS, BATCH * BATCHES + 4 * ALONE)
    batches, alone = np.split(queries[4 * ALONE :], BATCHES), np.split(queries[: 4 * ALONE], 4)
    local = Snapshot.of(Sphere(n=128), points)
    peer = diffusion_seconds(local, alone[0][:30])
    yield "20 CG steps", "", f"{1e3 * peer:.3g}", "1×", "", "", ""

    def line(name, built, search, filtered=""):
        batch, single, found = times(partial(search, rerank="spectral"), batches, alone[0])
        plain = np.median([timed(search, query)[0] for query in alone[1]])
        exact = local.search(batches[-1][:200], rerank="spectral").ids
        return (
            name,
            f"{built:.0f}",
            f"{1e3 * batch:.3g}",
            f"{peer / batch:.0f}×",
            f"{recall(found[:200], exact):.3f}",
            f"{1e3 * single:.2g} ms, {single / plain:.1f}×",
            filtered and filtered(),
        )

    def with_a_filter(client, name):
        search = partial(client.search, name, filter="shop == 3", rerank="spectral")
        floor = harness.floor(client, name, [alone[3]], filter="shop == 3")
        own, bare = (
            np.median([timed(work, query[None])[0] for query in asked])
            for work, asked in ((search, alone[2]), (floor, alone[3]))
        )
        return f"{1e3 * own:.2g} ms, {own / bare:.1f}×"

    yield line("Snapshot", timed(local.build_spectral)[0], local.search)
    for engine, client in harness.engines(options):
        for index_type in ("FLAT", "HNSW") if engine == "server" else ("FLAT",):
            with harness.scratch_collection(
                client, Sphere(n=128), points, index_type=index_type, fields={"shop": int}
            ) as name:
                client.insert(name, points, range(ROWS), {"shop": np.arange(ROWS) % 10})
                built = timed(client.build_spectral, name)[0]
                for table in client.milvus.list_collections():
                    if table == name or client.catalog.open(name).checksum in table:
                        harness.settle(client.milvus, table)
                search, filtered = (
                    partial(client.search, name),
                    partial(with_a_filter, client, name),
                )
                yield line(f"{engine}, {index_type}", built, search, filtered)


if __name__ == "__main__":
    options = harness.add_engine_options(argparse.ArgumentParser(description=__doc__)).parse_args()
    warm_up()
    header = ["Ranking", "Build, s", "ms a query", "× CG", "Top ten as the snapshot's"]
    print_table([*header, "Alone, × geodesic", "Filtered, × pymilvus"], lines(options))
