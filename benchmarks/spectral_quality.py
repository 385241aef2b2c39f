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


QUESTION_SETS = ["cranfield", "cisi", "cf", "cf_e5", "npl", "scifact", "climatefever", "time"]
TASKS = {
    **{name: (None, lambda name=name: datasets.questions(name)[:3]) for name in QUESTION_SETS},
    "banking77": (None, lambda: labelled(*datasets.banking77())),
    "coil20": (None, lambda: labelled(*datasets.coil20())),
    "holidays": (None, lambda: labelled(*datasets.holidays())),
}
# The shortlist's constants were chosen without these.
OTHER_TASKS = {
    "brodatz": (SPD(n=5), brodatz),
    "ssvep": (SPD(n=24), ssvep),
    "fashion10k": (None, lambda: labelled(*datasets.fashion(10_000))),
    "one-answer": (None, one_answer),
}
METHODS = ["Query expansion", "k-reciprocal", "No build", "With a build"]


def snapshot_of(points, manifold=None, **options):
    return Snapshot.of(manifold or Sphere(n=points.shape[1]), points, **options)


def compare_methods(manifold, points, queries, relevant):
    """A row of both measures for plain search, and one for each of ``METHODS``."""
    local = snapshot_of(points, manifold)
    local.build_spectral()
    # The rivals work on directions; covariances give them their log maps.
    sides = map(local.adapter.encode, (points, queries)) if manifold else (points, queries)
    units = [side / np.linalg.norm(side, axis=1, keepdims=True) for side in sides]
    rankings = [
        local.search(queries, limit=100).ids,
        np.argsort(-rerankers.query_expansion(*units)),
        np.argsort(-rerankers.k_reciprocal(*units)),
        local.search(queries, limit=100, rerank="local").ids,
        local.search(queries, limit=100, rerank="spectral").ids,
    ]
    return np.array([top_measures(ids, relevant) for ids in rankings])


def after_hybrid_search(name):
    """nDCG@10 of a hybrid search, and of its rerank by each graph."""
    documents, queries, relevant, hybrid = datasets.questions(name)
    local = snapshot_of(documents)
    local.build_spectral()
    rankings = [hybrid, *(local.rerank(queries, hybrid, by).ids for by in ("local", "spectral"))]
    return np.array([top_measures(ids, relevant)[0] for ids in rankings])


def chunks_and_lookups():
    """Cranfield's chunks, judged by document, and lookups of a word that one chunk holds."""
    data = datasets.cranfield_chunks()
    chunks, queries, relevant, hybrid = datasets.questions("cranfield_chunks")
    local = snapshot_of(chunks, metadata={"document": data["document"]})
    local.build_spectral()
    by_document = {"group_by_field": "document", "limit": 10}
    lookups, answers = data["lookup_hybrid"], data["lookup_answer"][:, None]
    is_found = (lookups[:, :10] == answers).any(axis=1)

    def ndcg(ranked_chunks):
        documents = [list(dict.fromkeys(data["document"][ids]))[:10] for ids in ranked_chunks]
        return f"{top_measures(np.array(documents), relevant)[0]:.1f}"

    def kept(asked, by):
        return (local.rerank(asked, lookups, by, limit=10).ids == answers)[is_found].sum()

    graphs = "local", "spectral"
    dense = (local.search(queries, rerank=by, **by_document).ids for by in ("geodesic", *graphs))
    yield "Documents after a dense search, nDCG@10", *map(ndcg, dense)
    reranked = (local.rerank(queries, hybrid, by, **by_document).ids for by in graphs)
    yield "Documents after a hybrid search, nDCG@10", *map(ndcg, [hybrid, *reranked])
    for title, asked in (("with the queries", data["lookups"]), ("without them", None)):
        yield (
            f"Lookups in the top ten, {title}",
            is_found.sum(),
            *(kept(asked, by) for by in graphs),
        )


def with_late_rows(manifold, points, queries, relevant):
    """nDCG@10 of plain search, and with builds that have not seen some of the rows."""
    figures, draws = [], np.random.default_rng(0).random(len(points))
    for share in (0, 0.1, 0.3):
        local = snapshot_of(points[draws >= share], manifold, ids=np.flatnonzero(draws >= share))
        local.build_spectral()
        local.add(points[draws < share], np.flatnonzero(draws < share))
        figures.append(top_measures(local.search(queries, rerank="spectral").ids, relevant)[0])
    return np.array([top_measures(local.search(queries).ids, relevant)[0], *figures])


def print_gains(header, figures):
    """Each name's first figure, the gains of its others over that, and their means."""
    figures = figures | {"Mean": np.mean(list(figures.values()), axis=0)}
    lines = (
        (name, f"{plain:.1f}", *(f"{other - plain:+.2f}" for other in others))
        for name, (plain, *others) in figures.items()
    )
    print_table(header, lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--late", action="store_true", help="rows that come after the build")
    if parser.parse_args().late:
        figures = {name: with_late_rows(space, *load()) for name, (space, load) in TASKS.items()}
        print_gains(["nDCG@10", "Plain", "No new rows", "10% new", "30% new"], figures)
        return
    for tasks in (TASKS, OTHER_TASKS):
        figures = {name: compare_methods(space, *load()) for name, (space, load) in tasks.items()}
        for column, measure in enumerate(["nDCG@10", "mAP@100"]):
            own = {name: table[:, column] for name, table in figures.items()}
            print_gains([measure, "Plain", *METHODS], own)
    figures = {name: after_hybrid_search(name) for name in QUESTION_SETS}
    print_gains(["nDCG@10", "Hybrid search", *METHODS[2:]], figures)
    print_table(["Cranfield's chunks", "Plain", *METHODS[2:]], chunks_and_lookups())


if __name__ == "__main__":
    main()
