"""The best rows for embedded queries, from an inner-product index or from given rows."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array
from manifold_milvus.search.neighbours import ranks_within, sortable
from manifold_milvus.spectral.embeddings import Embeddings


class Scores(NamedTuple):
    """One entry for each pair of a query and a row."""

    owners: Array
    ids: Array
    values: Array

    def take(self, entries: Array) -> Self:
        return type(self)(*(column[entries] for column in self))

    def plus(self, *others: Self) -> Self:
        return type(self)(*map(np.concatenate, zip(self, *others, strict=True)))

    def best(self, limit: int) -> Self:
        """Each query's ``limit`` highest, in order. Of a repeated pair the higher score stays."""
        keys = np.unique(sortable(self.ids), return_inverse=True)[1]
        order = np.lexsort((keys, -self.values, self.owners))
        pairs = (self.owners.astype(np.int64) << 32)[order] + keys[order]
        order = order[np.sort(np.unique(pairs, return_index=True)[1])]
        return self.take(order[ranks_within(self.owners[order]) < limit])


class EmbeddingIndex(Protocol):
    def top(self, vectors: Array, count: int) -> tuple[Scores, sparse.csr_array]:
        """Each query's largest dot products, in order, with those rows' anchors."""

    def at_nodes(self, nodes: Array) -> tuple[Array, Embeddings]:
        """The rows that stand on these nodes."""


def score_pairs(queries: Embeddings, owners: Array, rows: Embeddings, members: Array) -> Array:
    dots = np.einsum("ij,ij->i", queries.vectors[owners], rows.vectors[members], dtype=float)
    return np.asarray(dots + _hop_scores(queries, owners, rows.anchors[members]))


def rank_by_index(
    index: EmbeddingIndex,
    queries: Embeddings,
    limit: int,
    count: int,
    admit: Callable[[Array], Array],
) -> tuple[Scores, Array]:
    """Rank from a shortlist of ``count``, and mark the queries for which it was long enough.

    A row outside the shortlist has no larger dot product than the last one in it. It can win only
    by its exact hops, so the few nodes whose hops are large enough for that are looked up.
    """
    total = len(queries.vectors)
    dots, anchors = index.top(queries.vectors, count)
    scores = dots._replace(values=dots.values + _hop_scores(queries, dots.owners, anchors))
    scores = scores.take(admit(scores.ids))
    frontier, needed = _nth_highest(dots, count, total), _nth_highest(scores, limit, total)
    scores = scores.take(scores.values >= needed[scores.owners])

    margins = np.full(total, np.inf)
    np.subtract(needed, frontier, out=margins, where=np.isfinite(needed))
    wanted = _unlisted_nodes(queries.hops, margins, dots.owners, anchors)
    if wanted.nnz:
        ids, rows = index.at_nodes(np.unique(wanted.indices))
        owners, members = (wanted @ rows.anchors.T).nonzero()
        extra = Scores(owners, ids[members], score_pairs(queries, owners, rows, members))
        scores = scores.plus(extra.take(admit(extra.ids)))
    return scores.best(limit), np.isfinite(needed) | np.isinf(frontier)


def rank_pages(pages: Iterable[tuple[Array, Array]], limit: int, empty: Scores) -> Scores:
    """The best of every row, from pages of ids with their (queries, rows) scores."""
    kept, waiting, size = empty, [], 0
    for ids, values in pages:
        owners, columns = np.indices(values.shape).reshape(2, -1)
        waiting.append(Scores(owners, ids[columns], values.ravel()))
        size += values.size
        if size > 2 * len(values) * limit:
            kept, waiting, size = kept.plus(*waiting).best(limit), [], 0
    return kept.plus(*waiting).best(limit)


def score_all(queries: Embeddings, rows: Embeddings) -> Array:
    return np.asarray(queries.vectors @ rows.vectors.T + (queries.hops @ rows.anchors.T).toarray())


def hold_places(ranked: Scores, places: dict[int, dict[int, object]], limit: int) -> Scores:
    """Promote rows so that none comes later than its place in ``places[query]``.

    A promoted row takes the score of the row that it displaces.
    """
    parts = [ranked.take(~np.isin(ranked.owners, list(places)))]
    for query, deadlines in places.items():
        own = ranked.take(ranked.owners == query)
        scores = dict(zip(own.ids.tolist(), own.values.tolist(), strict=True))
        queue = iter([*scores, *deadlines.values()])
        order: dict[object, float] = {}
        while len(order) < limit:
            due = deadlines.get(len(order))
            if due is None or due in order:
                due = next((id_ for id_ in queue if id_ not in order), None)
            if due is None:
                break
            order[due] = scores.get(due, own.values.min(initial=0))
        values = np.maximum.accumulate(list(order.values())[::-1])[::-1]
        parts.append(
            Scores(np.full(len(order), query), np.fromiter(order, ranked.ids.dtype), values)
        )
    joined = parts[0].plus(*parts[1:])
    return joined.take(np.argsort(joined.owners, kind="stable"))


def _nth_highest(scores: Scores, n: int, total: int) -> Array:
    """Of each query's run of scores, or −∞ where there are fewer."""
    ranks = ranks_within(scores.owners)
    grid = np.full((total, max(n, ranks.max(initial=0) + 1)), -np.inf)
    grid[scores.owners, ranks] = scores.values
    return np.partition(grid, -n)[:, -n]


def _unlisted_nodes(
    hops: sparse.csr_array, margins: Array, owners: Array, anchors: sparse.csr_array
) -> sparse.csr_array:
    """Each query's nodes whose hops exceed its margin, but for those in its shortlist."""
    large = np.flatnonzero(hops.data > np.repeat(margins, np.diff(hops.indptr)))
    asking, nodes = np.searchsorted(hops.indptr, large, "right") - 1, hops.indices[large]
    hopeful = sparse.csr_array((np.ones(len(large), bool), (asking, nodes)), hops.shape)
    single = np.flatnonzero(np.diff(anchors.indptr) == 1)
    places = owners[single], anchors.indices[anchors.indptr[single]]
    return hopeful > sparse.csr_array((np.ones(len(single), bool), places), hops.shape)


def _hop_scores(queries: Embeddings, owners: Array, anchors: sparse.csr_array) -> Array:
    if not anchors.nnz or not queries.hops.nnz:
        return np.zeros(len(owners))
    queries.hops.sort_indices()
    entries = np.repeat(np.arange(len(owners)), np.diff(anchors.indptr))
    reached = queries.hops[owners[entries], anchors.indices]
    return np.bincount(entries, anchors.data * reached, len(owners))
