"""Ranking quality of spectral search through Milvus, with default settings and held-out queries."""

import argparse

import numpy as np

from benchmarks import datasets
from benchmarks.harness import add_engine_options, engines, print_table, scratch_collection
from manifold_milvus import SPD, Sphere


def mean_average_precision(ids, labels, query_labels):
    """In percent. A relevant row that is cut from the ranking counts as a miss."""
    relevant = labels[ids] == query_labels[:, None]
    precision = relevant.cumsum(axis=1) / np.arange(1, ids.shape[1] + 1)
    totals = (labels == query_labels[:, None]).sum(axis=1)
    return 100 * np.mean((precision * relevant).sum(axis=1) / totals)


def quality(client, name, task, rerank):
    """mAP of the whole ranking, and precision@10 of a search for ten."""
    _, labels, queries, query_labels = task
    if rerank == "geodesic":  # the same ranking as the collection's, without fetching it per query
        search = client.snapshot(name).search
    else:

        def search(points, limit):
            return client.search(name, points, limit=limit, rerank=rerank)

    # In small batches, since each hit of a whole ranking is a dict.
    batches = np.array_split(queries, 1 + len(queries) * len(labels) // 4_000_000)
    whole = np.concatenate([search(batch, limit=len(labels)).ids for batch in batches])
    ten = whole[:, :10] if rerank == "diffusion" else search(queries, limit=10).ids
    precision = 100 * np.mean(labels[ten] == query_labels[:, None])
    return mean_average_precision(whole, labels, query_labels), precision


def held_out(points, labels, count):
    chosen = np.zeros(len(points), bool)
    chosen[np.random.default_rng(0).choice(len(points), count, replace=False)] = True
    return points[~chosen], labels[~chosen], points[chosen], labels[chosen]


def brodatz():
    data = datasets.brodatz()
    return data["train"], data["train_label"], data["test"][::100], data["test_label"][::100]


TASKS = {
    "coil20": (Sphere(n=128), datasets.coil20),
    "fashion10k": (Sphere(n=128), lambda: datasets.fashion(10_000)),
    "fashion60k": (Sphere(n=128), lambda: datasets.fashion(60_000)),
    "brodatz": (SPD(n=5), brodatz),
    "ssvep": (
        SPD(n=24),
        lambda: held_out(datasets.ssvep()["covs"], datasets.ssvep()["label"], 106),
    ),
}


def compare_methods(client, manifold, task):
    with scratch_collection(client, manifold, task[0]) as name:
        client.insert(name, task[0], range(len(task[0])))
        client.build_spectral(name)
        methods = ("geodesic", "diffusion", "fsr", "spectral")
        return [
            "{:.1f} / {:.1f}".format(*quality(client, name, task, method)) for method in methods
        ]


def with_late_rows(client, manifold, task, late, judged):
    """mAP of plain search, of a build that has not seen the ``late`` rows, and of a rebuild."""
    points, labels, queries, query_labels = task
    task = points, labels, queries[judged], query_labels[judged]
    with scratch_collection(client, manifold, points[~late]) as name:
        client.insert(name, points[~late], np.flatnonzero(~late))
        client.build_spectral(name)
        client.insert(name, points[late], np.flatnonzero(late))
        figures = [quality(client, name, task, method)[0] for method in ("geodesic", "spectral")]
        client.build_spectral(name)
        return [
            f"{figure:.1f}" for figure in (*figures, quality(client, name, task, "spectral")[0])
        ]


def with_copies(client, manifold, task):
    """mAP over the original rows, after a fifth of them were stored twelve more times."""
    points, labels, queries, query_labels = task
    copied = np.random.default_rng(0).choice(len(points), len(points) // 5, replace=False)
    everything = np.concatenate([points, np.repeat(points[copied], 12, axis=0)])
    with scratch_collection(client, manifold, points) as name:
        client.insert(name, everything, range(len(everything)))
        client.build_spectral(name)
        ids = client.search(name, queries, f"id < {len(points)}", 20_000, rerank="spectral").ids
        return f"{mean_average_precision(ids, labels, query_labels):.1f}"


def live_rows(client, manifold, task):
    labels, query_labels = task[1], task[3]
    late = np.random.default_rng(0).random(len(labels)) < 0.3
    yield "30% inserted late", *with_late_rows(client, manifold, task, late, slice(None))
    for unseen in np.array_split(np.unique(labels), 5)[::2]:
        figures = with_late_rows(
            client, manifold, task, np.isin(labels, unseen), np.isin(query_labels, unseen)
        )
        yield f"classes {unseen.tolist()} late", *figures
    yield "with copies", "", "", with_copies(client, manifold, task)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"of {list(TASKS)}")
    parser.add_argument("--live", action="store_true", help="late inserts and copies instead")
    options = add_engine_options(parser).parse_args()
    for engine, client in engines(options):
        for task in options.tasks:
            manifold, load = TASKS[task]
            if options.live:
                print_table(
                    [f"{task}, {engine}: mAP", "plain", "live", "rebuilt"],
                    live_rows(client, manifold, load()),
                )
            else:
                header = [f"{engine}: mAP / P@10", "plain", "diffusion", "fsr", "spectral"]
                print_table(header, [[task, *compare_methods(client, manifold, load())]])


if __name__ == "__main__":
    main()
