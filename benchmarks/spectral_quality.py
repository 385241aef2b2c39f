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


def top_measures(ids, relevant):
    """nDCG@10 and mAP@100 in percent, given each query's relevant ids."""
    right = np.array([np.isin(found[:100], own) for found, own in zip(ids, relevant, strict=True)])
    totals, discounts = np.array(list(map(len, relevant))), 1 / np.log2(np.arange(2, 12))
    ndcg = right[:, :10] @ discounts / discounts.cumsum()[totals.clip(max=10) - 1]
    precision = right.cumsum(axis=1) / np.arange(1, right.shape[1] + 1)
    return 100 * np.mean([ndcg, (precision * right).sum(axis=1) / totals.clip(max=100)], axis=1)


def ranking(local, queries, rerank, **options):
    """In small batches, since each hit of a whole ranking is a dict."""
    batches = np.array_split(queries, 1 + len(queries) * len(local) // 500_000)
    return np.vstack(
        [local.search(b, limit=len(local), rerank=rerank, **options).ids for b in batches]
    )


def held_out(points, labels, count):
    chosen = np.zeros(len(points), bool)
    chosen[np.random.default_rng(0).choice(len(points), count, replace=False)] = True
    return points[~chosen], labels[~chosen], points[chosen], labels[chosen]


def labelled(points, labels, queries, query_labels):
    """Up to 400 queries, for which the rows of their class are relevant."""
    asked = np.random.default_rng(0).permutation(len(queries))[:400]
    return (
        points,
        queries[asked],
        [np.flatnonzero(labels == label) for label in query_labels[asked]],
    )


def brodatz():
    data, rows = datasets.brodatz(), np.random.default_rng(0).permutation(22_200)[:6000]
    return labelled(
        data["train"][rows], data["train_label"][rows], data["test"], data["test_label"]
    )


def ssvep():
    return labelled(*held_out(datasets.ssvep()["covs"], datasets.ssvep()["label"], 106))


def one_answer():
    """Banking77 with one row of each class, among CISI's documents."""
    points, labels, queries, query_labels = datasets.banking77()
    firsts, others = np.unique(labels, return_index=True)[1], datasets.questions("cisi")[0]
    labels = np.append(labels[firsts], np.full(len(others), -1))
    return labelled(np.vstack([points[firsts], others]), labels, queries, query_labels)


QUESTION_SETS = ("cranfield", "cisi")
TASKS = {
    "cranfield": (Sphere(n=384), lambda: datasets.questions("cranfield")[:3]),
    "cisi": (Sphere(n=384), lambda: datasets.questions("cisi")[:3]),
    "coil20": (Sphere(n=128), lambda: labelled(*datasets.coil20())),
    "banking77": (Sphere(n=384), lambda: labelled(*datasets.banking77())),
    "brodatz": (SPD(n=5), brodatz),
    "ssvep": (SPD(n=24), ssvep),
    "fashion10k": (Sphere(n=128), lambda: labelled(*datasets.fashion(10_000))),
    "one-answer": (Sphere(n=384), one_answer),
}
METHODS = ["Plain", "Query expansion", "k-reciprocal", "Diffusion", "Spectral"]


def measures(ids, relevant):
    """With the mAP of the whole ranking."""
    right = np.array([np.isin(found, own) for found, own in zip(ids, relevant, strict=True)])
    precision = right.cumsum(axis=1) / np.arange(1, right.shape[1] + 1)
    whole = 100 * np.mean((precision * right).sum(axis=1) / right.sum(axis=1))
    return np.append(top_measures(ids, relevant), whole)


def cells(plain, *others):
    """The plain figures, and each other method's gains."""
    gains = (" / ".join(f"{gain:+.1f}" for gain in other - plain) for other in others)
    return " / ".join(f"{figure:.1f}" for figure in plain), *gains


def compare_methods(manifold, points, queries, relevant):
    local = Snapshot.of(manifold, points)
    local.build_spectral()
    # The rivals work on directions; covariances give them their log maps.
    sides = points, queries
    if not isinstance(manifold, Sphere):
        sides = map(local.adapter.encode, sides)
    units = [side / np.linalg.norm(side, axis=1, keepdims=True) for side in sides]
    rankings = [
        ranking(local, queries, "geodesic"),
        np.argsort(-rerankers.query_expansion(*units)),
        np.argsort(-rerankers.k_reciprocal(*units)),
        ranking(local, queries, "diffusion"),
        ranking(local, queries, "spectral"),
    ]
    return cells(*(measures(ids, relevant) for ids in rankings))


def after_hybrid_search(name):
    documents, _, relevant, hybrid = datasets.questions(name)
    local = Snapshot.of(Sphere(n=384), documents)
    local.build_spectral()
    reranked = local.rerank(None, hybrid, "spectral").ids
    return name, *cells(top_measures(hybrid, relevant), top_measures(reranked, relevant))


def with_late_rows(manifold, points, queries, relevant):
    """The gains of builds that have not seen some of the rows."""
    figures, draws = [], np.random.default_rng(0).random(len(points))
    for share in (0, 0.1, 0.3):
        local = Snapshot.of(manifold, points[draws >= share], np.flatnonzero(draws >= share))
        local.build_spectral()
        local.add(points[draws < share], np.flatnonzero(draws < share))
        figures.append(
            top_measures(local.search(queries, limit=100, rerank="spectral").ids, relevant)
        )
    return cells(top_measures(local.search(queries, limit=100).ids, relevant), *figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"of {list(TASKS)}")
    parser.add_argument("--late", action="store_true", help="rows that come after the build")
    options = parser.parse_args()
    tasks = ((name, TASKS[name][0], *TASKS[name][1]()) for name in options.tasks)
    if options.late:
        lines = ((name, *with_late_rows(*task)) for name, *task in tasks)
        print_table(["nDCG@10 / mAP@100", "Plain", "No new rows", "10% new", "30% new"], lines)
        return
    lines = ((name, *compare_methods(*task)) for name, *task in tasks)
    print_table(["nDCG@10 / mAP@100 / mAP", *METHODS], lines)
    lines = (after_hybrid_search(name) for name in options.tasks if name in QUESTION_SETS)
    print_table(["nDCG@10 / mAP@100", "Hybrid search", "Spectral"], lines)


if __name__ == "__main__":
    main()
