"""Ranking quality on held-out queries. A snapshot ranks as a collection does, so one is used."""

import argparse

import numpy as np

from benchmarks import datasets, rerankers
from benchmarks.harness import print_table
from manifold_milvus import SPD, Snapshot, Sphere


def mean_average_precision(ids, labels, query_labels):
    """In percent. A relevant row that is cut from the ranking counts as a miss."""
    relevant = labels[ids] == query_labels[:, None]
    precision = relevant.cumsum(axis=1) / np.arange(1, ids.shape[1] + 1)
    totals = (labels == query_labels[:, None]).sum(axis=1)
    return 100 * np.mean((precision * relevant).sum(axis=1) / totals)


def ranking(local, queries, rerank, **options):
    """In small batches, since each hit of a whole ranking is a dict."""
    batches = np.array_split(queries, 1 + len(queries) * len(local) // 500_000)
    return np.vstack(
        [local.search(b, limit=len(local), rerank=rerank, **options).ids for b in batches]
    )


def cell(whole, task, ten=None):
    """mAP of the whole ranking, then precision at 10 and at 1 of a search for ten."""
    right = task[1][whole[:, :10] if ten is None else ten] == task[3][:, None]
    average = mean_average_precision(whole, task[1], task[3])
    return f"{average:.1f} / {100 * right.mean():.1f} / {100 * right[:, 0].mean():.1f}"


def held_out(points, labels, count):
    chosen = np.zeros(len(points), bool)
    chosen[np.random.default_rng(0).choice(len(points), count, replace=False)] = True
    return points[~chosen], labels[~chosen], points[chosen], labels[chosen]


def brodatz():
    data = datasets.brodatz()
    return data["train"], data["train_label"], data["test"][::100], data["test_label"][::100]


def banking77():
    points, labels, queries, query_labels = datasets.banking77()
    return points, labels, queries[::8], query_labels[::8]


def ssvep():
    return held_out(datasets.ssvep()["covs"], datasets.ssvep()["label"], 106)


TASKS = {
    "coil20": (Sphere(n=128), datasets.coil20),
    "banking77": (Sphere(n=384), banking77),
    "fashion10k": (Sphere(n=128), lambda: datasets.fashion(10_000)),
    "fashion60k": (Sphere(n=128), lambda: datasets.fashion(60_000, 100)),
    "brodatz": (SPD(n=5), brodatz),
    "ssvep": (SPD(n=24), ssvep),
}
METHODS = ["Plain", "Query expansion", "k-reciprocal", "Diffusion", "Spectral", "With label="]


def compare_methods(manifold, task):
    points, labels, queries, _ = task
    local = Snapshot.of(manifold, points, metadata={"label": labels})

    def spectral():
        ten = local.search(queries, rerank="spectral").ids
        return cell(ranking(local, queries, "spectral"), task, ten)

    yield cell(manifold.distance(queries[:, None], points).argsort(), task)
    # The rivals work on directions; covariances give them their log maps.
    sides = points, queries
    if not isinstance(manifold, Sphere):
        sides = map(local.adapter.encode_canonical, map(manifold.prepare, sides))
    units = [side / np.linalg.norm(side, axis=1, keepdims=True) for side in sides]
    for rival in (rerankers.query_expansion, rerankers.k_reciprocal):
        yield cell(np.argsort(-rival(*units)), task)
    rank = local.build_spectral()["rank"]
    yield cell(ranking(local, queries, "diffusion"), task)
    yield f"{spectral()}, rank {rank}"
    if len(points) < 50_000:
        local.build_spectral(label="label")
        yield spectral()


def with_late_rows(manifold, task, late, judged):
    """mAP of plain search, of a build that has not seen the ``late`` rows, and of a rebuild."""
    points, labels, queries, query_labels = task
    local = Snapshot.of(manifold, points[~late], np.flatnonzero(~late))

    def figure(method):
        ids = ranking(local, queries[judged], method)
        return f"{mean_average_precision(ids, labels, query_labels[judged]):.1f}"

    local.build_spectral()
    local.add(points[late], np.flatnonzero(late))
    figures = [figure("geodesic"), figure("spectral")]
    local.build_spectral()
    return *figures, figure("spectral")


def live_rows(manifold, task):
    labels, query_labels = task[1], task[3]
    late = np.random.default_rng(0).random(len(labels)) < 0.3
    yield "A random 30%", *with_late_rows(manifold, task, late, slice(None))
    unseen = np.array_split(np.unique(labels), 5)[0]
    figures = with_late_rows(manifold, task, np.isin(labels, unseen), np.isin(query_labels, unseen))
    yield "The first fifth of the classes, judged on those", *figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"of {list(TASKS)}")
    parser.add_argument("--live", action="store_true", help="rows that come after the build")
    options = parser.parse_args()
    tasks = ((name, TASKS[name][0], TASKS[name][1]()) for name in options.tasks)
    if not options.live:
        lines = ((name, *compare_methods(manifold, task)) for name, manifold, task in tasks)
        print_table(["mAP / P@10 / P@1", *METHODS], lines)
    for name, manifold, task in tasks:
        print_table([f"{name}: late rows", "Plain", "Live", "Rebuilt"], live_rows(manifold, task))


if __name__ == "__main__":
    main()
