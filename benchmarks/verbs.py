"""The other verbs on Brodatz covariances, each beside the nearest thing in pymilvus or NumPy.

The peers prove nothing and decode no point. Cells are our milliseconds, and our time over theirs.
"""

import argparse
from functools import partial

import numpy as np
from pyriemann.geometry.mean import mean_riemann

from benchmarks import brute_force, datasets, harness
from benchmarks.harness import print_table, timed
from manifold_milvus import SPD, Snapshot, warm_up

SIZES, REPEATS = (10, 1000), 5


def drained(iterator):
    return list(iter(iterator.next, []))


class Verbs:
    """Each case takes a size, and gives our call and the peer's, on rows or queries drawn anew."""

    def __init__(self, client, name, points, queries):
        self.client, self.milvus, self.name = client, client.milvus, name
        self.points, self.queries, self.random = points, queries, np.random.default_rng(0)
        self.vectors = harness.index_vectors(client, name, queries)
        self.whole = [*client.catalog.open(name).layout.fields.points, "label"]
        self.local = client.snapshot(name)

    def ids(self, size):
        return self.random.choice(len(self.points), size, replace=False).tolist()

    def run_of_ids(self, size):
        start = self.random.integers(len(self.points) - size)
        return f"id >= {start} and id < {start + size}"

    def asked(self, size):
        some = self.random.choice(len(self.queries), size, replace=False)
        return self.queries[some], list(self.vectors[some])

    def searches(self, size, peer_options=None, **options):
        queries, vectors = self.asked(size)
        return (
            partial(self.client.search, self.name, queries, **options),
            lambda: [
                list(h) for h in self.milvus.search(self.name, vectors, **peer_options or options)
            ],
        )

    def get(self, size):
        ids = self.ids(size)
        return (
            partial(self.client.get, self.name, ids),
            lambda: list(self.milvus.get(self.name, ids, self.whole)),
        )

    def query(self, size):
        filter = self.run_of_ids(size)
        return (
            partial(self.client.query, self.name, filter),
            lambda: list(self.milvus.query(self.name, filter, self.whole)),
        )

    def update(self, size):
        ids = self.ids(size)

        def read_and_upsert():
            rows = self.milvus.get(self.name, ids, ["*"], consistency_level="Strong")
            self.milvus.upsert(self.name, [row | {"note": 1} for row in rows])

        return partial(self.client.update, self.name, ids, {"note": [2] * size}), read_and_upsert

    def query_iterator(self, size):
        options = {"batch_size": size, "filter": self.run_of_ids(10 * size)}
        return (
            lambda: drained(self.client.query_iterator(self.name, **options)),
            lambda: drained(
                self.milvus.query_iterator(self.name, output_fields=self.whole, **options)
            ),
        )

    def search_iterator(self, size):
        """Five pages, beside five searches with an offset."""
        queries, vectors = self.asked(1)
        search = partial(self.milvus.search, self.name, vectors, limit=size)
        return (
            lambda: drained(self.client.search_iterator(self.name, queries, size, limit=5 * size)),
            lambda: [list(search(offset=page * size)[0]) for page in range(5)],
        )

    def groups(self, size):
        """Ten groups, beside the hundred hits from which a caller would pick them."""
        return self.searches(
            size, {"limit": 100, "output_fields": ["image"]}, group_by_field="image"
        )

    def narrow_filter(self, size):
        return self.searches(size, filter=f"image == {self.random.integers(200)}")

    def filter_for_each_query(self, size):
        queries, vectors = self.asked(size // 10)
        filters = [f"id < {before}" for before in self.ids(len(queries))]
        pairs = list(zip(vectors, filters, strict=True))
        return (
            partial(self.client.search, self.name, queries, filters),
            lambda: [list(self.milvus.search(self.name, [v], f)[0]) for v, f in pairs],
        )

    def rerank(self, size):
        """Ten candidates a query, beside fetching their points."""
        queries, lists = self.asked(size)[0], [self.ids(10) for _ in range(size)]
        return (
            partial(self.client.rerank, self.name, queries, lists),
            lambda: list(self.milvus.get(self.name, np.unique(lists).tolist(), self.whole)),
        )

    def search_items(self, size):
        """One query of so many regions, beside a search for each region."""
        queries, vectors = self.asked(size)
        return (
            partial(self.client.search_items, self.name, [queries]),
            lambda: [
                list(h) for h in self.milvus.search(self.name, vectors, output_fields=["image"])
            ],
        )

    def mean(self, size):
        """Beside reading the rows, and pyRiemann's mean of as many."""
        filter = self.run_of_ids(size)

        def read_and_average():
            list(self.milvus.query(self.name, filter, self.whole))
            mean_riemann(self.points[:size])

        return partial(self.client.mean, self.name, filter), read_and_average

    def refresh(self, size):
        """After so many rows have changed, beside listing all ids and reading those rows."""
        ids = self.ids(size)
        self.client.upsert(self.name, self.points[ids], ids, metadata_of(np.array(ids)))

        def list_and_read():
            drained(self.milvus.query_iterator(self.name, 16_000, output_fields=["id"]))
            list(self.milvus.get(self.name, ids, self.whole))

        return self.local.refresh, list_and_read


def metadata_of(ids):
    return {"label": ids // 200, "image": ids // 100}


def cell(case, size):
    times = [[timed(call)[0] for call in case(size)] for _ in range(REPEATS)]
    own, peer = np.median(times, axis=0)
    return f"{1e3 * own:.3g} ms, {own / peer:.2g}"


def stored_lines(client, points, queries):
    fields, ids = {"label": int, "image": int}, np.arange(len(points))
    with harness.scratch_collection(client, SPD(n=5), points, fields=fields) as name:
        client.insert(name, points, ids, metadata_of(ids))
        client.build_spectral(name, 64, group_by="image")
        harness.settle(client.milvus, name)
        verbs = Verbs(client, name, points, queries)
        for verb in (
            *("get", "query", "query_iterator", "search_iterator", "groups", "narrow_filter"),
            *("filter_for_each_query", "rerank", "search_items", "mean", "update", "refresh"),
        ):
            yield verb.replace("_", " "), *(cell(getattr(verbs, verb), size) for size in SIZES)


def memory_lines(points, queries):
    """Under the log-Euclidean metric, for which NumPy's brute force is one matrix product."""
    ids, random = np.arange(len(points)), np.random.default_rng(0)
    local = Snapshot.of(SPD(n=5, metric="logeuclid"), points, metadata=metadata_of(ids))
    everything = brute_force.log_euclidean(points)

    def case(filter, params_for, size):
        asked = queries[random.choice(len(queries), size)]
        ours = partial(local.search, asked, filter, filter_params=params_for(size))
        return ours, partial(everything, asked)

    for title, filter, params_for in [
        ("narrow filter", "image == {n}", lambda _: {"n": 7}),
        ("wide filter", "image != {n}", lambda _: {"n": 7}),
        ("filter for each query", "id < {n}", lambda k: [{"n": n} for n in random.choice(ids, k)]),
    ]:
        yield title, *(cell(partial(case, filter, params_for), size) for size in SIZES)


if __name__ == "__main__":
    options = harness.add_engine_options(argparse.ArgumentParser(description=__doc__)).parse_args()
    warm_up()
    data, header = datasets.brodatz(), [f"Size {size}" for size in SIZES]
    print_table(["Snapshot, over NumPy", *header], memory_lines(data["train"], data["test"]))
    for engine, client in harness.engines(options):
        lines = stored_lines(client, data["train"], data["test"])
        print_table([f"{engine}, over pymilvus", *header], lines)
