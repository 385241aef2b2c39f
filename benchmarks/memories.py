"""What each thing that a client remembers earns: the same calls with it and without."""

from contextlib import nullcontext
from itertools import count
from unittest.mock import patch

import numpy as np

from benchmarks import datasets, harness
from benchmarks.harness import print_table, timed
from manifold_milvus import SPD, warm_up
from manifold_milvus.search.history import ShortlistHistory
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.process import Claims

CALLS = 50


def line(title, call, measure, forgetting):
    times = []
    for context in (nullcontext(), forgetting):
        with context:
            times.append(1e3 * measure())
    return title, call, *(f"{time:.3g}" for time in times)


def lines(client, name, queries):
    asked, old = iter(queries), count()

    def search():
        return np.median([timed(client.search, name, next(asked))[0] for _ in range(CALLS)])

    def delete():
        return np.median([timed(client.delete, name, next(old))[0] for _ in range(CALLS)])

    search()
    yield line("Points", "A search of SSVEP", search, patch.object(Collection, "cache", None))
    yield line(
        "The length of recent proofs",
        "The same",
        search,
        patch.object(ShortlistHistory, "first_length", lambda _, wanted: 2 * wanted.limit),
    )
    yield line(
        "The ids that it has just deleted",
        "A delete by id",
        delete,
        patch.object(Claims, "may_be_deleted", return_value=True),
    )


if __name__ == "__main__":
    warm_up()
    covariances = np.random.default_rng(0).permutation(datasets.ssvep()["covs"])
    queries, points = np.split(covariances, [5 * CALLS])
    with (
        harness.connected("server") as client,
        harness.scratch_collection(client, SPD(n=24), points) as name,
    ):
        client.insert(name, points, range(len(points)))
        harness.settle(client.milvus, name)
        header = ["It remembers", "Call", "With, ms", "Without, ms"]
        print_table(header, lines(client, name, queries))
