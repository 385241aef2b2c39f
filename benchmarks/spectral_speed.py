"""Speed of spectral ranking on Fashion-MNIST, and a regional build of 500,000 nodes."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import faiss
import numpy as np
from scipy.sparse.linalg import eigsh

from benchmarks import datasets, harness
from benchmarks.harness import median_seconds, print_table, recall, timed
from benchmarks.spectral_quality import mean_average_precision
from manifold_milvus import ManifoldClient, Snapshot, Sphere
from manifold_milvus.spectral import ranking
from manifold_milvus.spectral.diffusion import diffuse
from manifold_milvus.spectral.eigen import leading_eigenpairs
from manifold_milvus.spectral.embeddings import Decomposition, closeness
from manifold_milvus.spectral.graph import build_graph
from manifold_milvus.store.indexes import Index

ALPHA, RANK, LIMIT = 0.99, 256, 10


class InProcess:
    """The library's ranking step, with faiss in the place of Milvus and the same index settings."""

    def __init__(self, rows, index_type):
        self.rows, lists = rows, round(len(rows.vectors) ** 0.5)
        recipe = "Flat" if index_type == "FLAT" else f"IVF{lists},Flat"
        self.index = faiss.index_factory(RANK, recipe, faiss.METRIC_INNER_PRODUCT)
        self.index.train(rows.vectors)
        self.index.add(rows.vectors)
        if index_type != "FLAT":
            self.index.nprobe = Index.of(index_type, {"nlist": lists}).search_params(47, None)[
                "nprobe"
            ]

    def top(self, vectors, count):
        dots, found = self.index.search(vectors, count)
        owners, found = np.repeat(np.arange(len(vectors)), count), found.ravel()
        return ranking.Scores(owners, found, dots.ravel()), self.rows.anchors[found]

    def at_nodes(self, nodes):
        return nodes, self.rows.take(nodes)

    def rank(self, spectrum, observations):
        queries = spectrum.queries(self.rows.combine(observations), exact_hops=True)
        scores, _ = ranking.rank_by_index(
            self, queries, LIMIT, 47, lambda ids: np.ones(len(ids), bool)
        )
        return scores.ids.reshape(-1, LIMIT)


def steps(options):
    points, labels, queries, query_labels = datasets.fashion(60_000)
    local = Snapshot.of(Sphere(n=128), points)
    graph = build_graph(local.adapter, points, 20)
    assert graph.adjacency.shape[0] == len(points), "rows and nodes must be the same here"
    observations = closeness(local.search(queries, limit=10)._neighbours, len(points))

    solvers = {
        "Ours": partial(leading_eigenpairs, graph.adjacency, RANK, ALPHA),
        "eigsh": partial(eigsh, graph.adjacency, RANK, which="LA"),
        "eigsh, float32, tol 1e-2": partial(
            eigsh, graph.adjacency.astype("f4"), RANK, which="LA", tol=1e-2
        ),
    }

    def solved(name):
        seconds, (values, vectors) = timed(solvers[name])
        scores = (observations @ vectors * (1 - ALPHA) / (1 - ALPHA * values)) @ vectors.T
        return (
            name,
            f"{seconds:.1f}",
            f"{mean_average_precision(np.argsort(-scores), labels, query_labels):.1f}",
        )

    print_table(["Eigensolver", "Seconds", "mAP of the paper's ranking"], map(solved, solvers))

    decomposition = Decomposition.of(graph, RANK, ALPHA)
    rows = decomposition.embeddings(np.arange(len(points)))
    contenders = {
        "20 CG steps": lambda: np.argpartition(
            -diffuse(graph.adjacency, observations, ALPHA, 20), LIMIT
        )[:, :LIMIT]
    }
    for index_type in ("FLAT", "IVF_FLAT"):
        contenders[f"In process, {index_type}"] = partial(
            InProcess(rows, index_type).rank, decomposition.spectrum, observations
        )
    seconds, exact = median_seconds(contenders, 3), contenders["In process, FLAT"]()

    def line(name, elapsed, found, single=""):
        precision = np.mean(labels[found] == query_labels[:, None])
        return (
            name,
            f"{1e3 * elapsed / len(queries):.3f}",
            f"{seconds['20 CG steps'] / elapsed:.1f}×",
            f"{recall(found, exact):.3f}",
            f"{precision:.1%}",
            single,
        )

    def lines():
        yield from (line(name, seconds[name], work()) for name, work in contenders.items())
        for engine, client in harness.engines(options):
            with harness.scratch_collection(client, Sphere(n=128), points) as name:
                client.insert(name, points, range(len(points)))
                client.build_spectral(name)
                for table in client.milvus.list_collections():
                    if table == name or client.catalog.open(name).layout.fields.checksum in table:
                        harness.settle(client.milvus, table)
                search = partial(client.search, name, limit=LIMIT, rerank="spectral")
                batch = median_seconds({engine: partial(search, queries)}, 3)[engine]
                alone = [1e3 * timed(search, query)[0] for query in queries[:50]]
                single = "{:.0f} / {:.0f}".format(*np.percentile(alone, [50, 90]))
                yield line(f"Whole query, {engine}", batch, search(queries).ids, single)

    header = ["Ranking", "ms a query", "Against CG", "Top ten as FLAT", "P@10"]
    print_table([*header, "Alone: median / 90th percentile, ms"], lines())


def regions(images):
    """21 overlapping 16 × 16 windows an image, which ``regional`` reduces to 128 dimensions."""
    windows = np.lib.stride_tricks.sliding_window_view(images.reshape(-1, 28, 28), (16, 16), (1, 2))
    return windows[:, ::2, ::6].reshape(-1, 256).astype(np.float32)


def _build(uri, name):
    with ManifoldClient(uri, timeout=600) as client:
        seconds, report = timed(client.build_spectral, name, group_by="image")
    return seconds, harness.peak_megabytes(), report


def regional(options):
    stored, asked = (
        regions(datasets.fashion_images("train")[:23_900]),
        regions(datasets.fashion_images("t10k")[:100]),
    )
    mean, axes = stored.mean(axis=0), np.linalg.eigh(np.cov(stored[::10].T))[1][:, -128:]
    stored, asked = ((side - mean) @ axes for side in (stored, asked))
    engine, name = harness.engine_names(options)[-1], harness.scratch_name()
    with tempfile.TemporaryDirectory() as folder:
        uri = str(Path(folder, "regional.db")) if engine == "Lite" else harness.server_uri()
        with ManifoldClient(uri, timeout=600) as client:
            client.create_collection(name, Sphere(n=128), stored)
            client.insert(name, stored, range(len(stored)), {"image": np.arange(len(stored)) // 21})
        seconds, memory, report = harness.in_own_process(_build, uri, name)
        with ManifoldClient(uri, timeout=600) as client:
            found = client.search_items(name, asked.reshape(100, 21, 128)).ids
            client.drop_collection(name)
    precision = np.mean(
        datasets.fashion_labels("train")[found] == datasets.fashion_labels("t10k")[:100, None]
    )
    print_table(
        ["Engine", "Regions", "Nodes", "Build, minutes", "Peak MB", "P@10 of items"],
        [
            (
                engine,
                f"{len(stored):,}",
                f"{report['nodes']:,}",
                f"{seconds / 60:.1f}",
                memory,
                f"{precision:.1%}",
            )
        ],
    )


if __name__ == "__main__":
    parts = {"steps": steps, "regional": regional}
    parser = harness.add_engine_options(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"of {list(parts)}")
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options)
