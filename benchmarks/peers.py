"""Brodatz at k = 10 beside the peers. Each runs in its own process, with all cores on offer."""

import argparse
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks import datasets, harness
from benchmarks.harness import connected, print_table, timed
from manifold_milvus import SPD, Snapshot, warm_up

K = 10


@cache
def task():
    """The points, and ten rounds of queries: a batch of 1,000 and 20 to ask alone."""
    data = datasets.brodatz()
    queries = np.random.default_rng(0).permutation(data["test"])[: 10 * 1020]
    return data["train"], queries.reshape(10, 1020, 5, 5)


def compiled_geodesic():
    import numba

    @numba.njit(fastmath=True)
    def geodesic(x, y):
        factor = np.linalg.cholesky(x.astype(np.float64).reshape(5, 5))
        matrix = y.astype(np.float64).reshape(5, 5)
        for _ in range(2):
            for i in range(5):
                for j in range(5):
                    for k in range(i):
                        matrix[i, j] -= factor[i, k] * matrix[k, j]
                    matrix[i, j] /= factor[i, i]
            matrix = matrix.T.copy()
        return np.sqrt(np.sum(np.log(np.linalg.eigvalsh(matrix)) ** 2))

    return geodesic


# Each contender loads and compiles first, then yields a function that builds and returns searches.


@contextmanager
def exhaustive():
    from pyriemann.geometry.distance import pairwise_distance

    def build(points):
        return {"pyRiemann": lambda q: np.argpartition(pairwise_distance(q, points), K)[:, :K]}

    yield build


@contextmanager
def ball_tree():
    from sklearn.neighbors import BallTree

    geodesic = compiled_geodesic()
    geodesic(np.eye(5).ravel(), np.eye(5).ravel())

    def build(points):
        tree = BallTree(points.reshape(-1, 25), metric=geodesic)
        return {"BallTree": lambda q: tree.query(q.reshape(-1, 25), K)[1]}

    yield build


@contextmanager
def nn_descent():
    from pynndescent import NNDescent

    geodesic = compiled_geodesic()

    def build(points):
        # parallel_batch_queries does not compile with a custom metric, so queries use one core.
        index = NNDescent(points.reshape(-1, 25), metric=geodesic, random_state=0)
        index.prepare()

        def search(queries, epsilon):
            return index.query(queries.reshape(-1, 25), K, epsilon)[0]

        return {f"PyNNDescent, ε = {e}": partial(search, epsilon=e) for e in (0.0, 0.1, 0.2)}

    for search in build(task()[0][::40]).values():
        search(task()[0][:2])
    yield build


@contextmanager
def snapshot():
    warm_up()

    def build(points):
        local = Snapshot.of(SPD(n=5), points)
        return {"Snapshot": lambda q: local.search(q, limit=K).ids}

    yield build


@contextmanager
def glue(engine, codec):
    from benchmarks.glue import Glue

    made = []

    def build(points):
        made.append(peer := Glue(client.milvus, points[::11], codec))
        peer.insert(points)
        harness.settle(client.milvus, peer.name)
        return {f"{engine}: glue, {codec}": peer.search}

    with connected(engine) as client:
        yield build
        made[0].drop()


@contextmanager
def ours(engine, index_type):
    warm_up()
    name = harness.scratch_name()

    def build(points):
        client.create_collection(name, SPD(n=5), points, index_type=index_type)
        client.insert(name, points, range(len(points)))
        harness.settle(client.milvus, name)
        floor = harness.floor(client, name, task()[1])
        return {
            f"{engine}: ours, {index_type}": lambda q: client.search(name, q, limit=K).ids,
            f"{engine}: floor, {index_type}": floor,
        }

    with connected(engine) as client:
        yield build
        client.drop_collection(name)


def measure(contender, batch, truth):
    """Each round has queries that were never asked. The first finds every cache cold."""
    points, (first, *later) = task()[0], task()[1][:, :batch]
    with contender() as build:
        build_seconds, searches = timed(build, points)
        cold = {name: timed(search, first) for name, search in searches.items()}
        rounds = [{name: timed(s, queries)[0] for name, s in searches.items()} for queries in later]
        alone = task()[1][:, -20:].reshape(-1, 1, 5, 5)[: max(30, batch // 5)]
        singles = [{name: timed(s, query)[0] for name, s in searches.items()} for query in alone]
        return {
            name: {
                "recall": harness.recall(cold[name][1], truth[:batch]),
                "cold": batch / cold[name][0],
                "rate": batch / np.median([times[name] for times in rounds]),
                "latency": np.median([times[name] for times in singles]),
                "build": build_seconds,
                "memory": harness.peak_megabytes(),
            }
            for name in searches
        }


def print_ratios(figures, engines):
    def rate(prefix):
        return max(line["rate"] for name, line in figures.items() if name.startswith(prefix))

    descent = figures["PyNNDescent, ε = 0.1"]
    rows = [
        ("Snapshot / pyRiemann", f"{rate('Snapshot') / rate('pyRiemann'):.0f}×"),
        ("Snapshot / PyNNDescent at its default ε", f"{rate('Snapshot') / descent['rate']:.1f}×"),
        (
            "PyNNDescent's build / snapshot's",
            f"{descent['build'] / figures['Snapshot']['build']:.0f}×",
        ),
    ]
    for engine in engines:
        for index in ("FLAT", "HNSW"):
            own = rate(f"{engine}: ours, {index}")
            ratios = (
                own / rate("pyRiemann"),
                own / rate(f"{engine}: glue"),
                own / rate(f"{engine}: floor, {index}"),
            )
            rows.append(
                (
                    f"{engine}, {index} / pyRiemann, glue, floor",
                    "{:.0f}×, {:.1f}×, {:.1f}×".format(*ratios),
                )
            )
    print_table(["Ratio", "Measured"], rows)


def draw(figures, path):
    import matplotlib.pyplot as plt

    names = sorted(figures, key=lambda name: figures[name]["rate"])
    lines = [figures[name] for name in names]
    colours = ["C0" if "ours" in name or name == "Snapshot" else "0.7" for name in names]
    figure, ax = plt.subplots(figsize=(8, 0.27 * len(names) + 1), layout="constrained")
    bars = ax.barh(names, [line["rate"] for line in lines], color=colours, log=True)
    ax.bar_label(bars, [f"recall {line['recall']:.3f}" for line in lines], padding=3, fontsize=8)
    ax.set(xlabel="queries a second", title="The ten nearest of 22,200 covariances")
    ax.margins(x=0.15, y=0.01)
    ax.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=Path("output/peers.png"))
    options = harness.add_engine_options(parser).parse_args()
    engines = harness.engine_names(options)
    points, queries = task()
    truth = [np.argsort(SPD(n=5).distance(query, points))[:K] for query in queries[0, :1000]]
    contenders = [(exhaustive, 5), (ball_tree, 5), (nn_descent, 1000), (snapshot, 1000)]
    for engine in engines:
        contenders += [(partial(glue, engine, codec), 100) for codec in ("array", "base64")]
        contenders += [(partial(ours, engine, index), 1000) for index in ("FLAT", "HNSW")]
    figures = {}
    for contender, batch in contenders:
        figures |= harness.in_own_process(measure, contender, batch, truth)
    print_table(
        [
            "Method",
            "Recall@10",
            "Queries/s",
            "First batch",
            "One query, ms",
            "Build, s",
            "Peak MB",
        ],
        [
            (
                name,
                f"{f['recall']:.3f}",
                f"{f['rate']:,.0f}",
                f"{f['cold']:,.0f}",
                f"{1e3 * f['latency']:.2f}",
                f"{f['build']:.2f}",
                f["memory"],
            )
            for name, f in figures.items()
        ],
    )
    print_ratios(figures, engines)
    draw(figures, options.picture)


if __name__ == "__main__":
    main()
