"""The hits of a batch of queries, as arrays."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from manifold_milvus.arrays import Array


class Neighbours(NamedTuple):
    """The hits of all queries, end to end: ``counts`` says how many each query has."""

    ids: Array
    values: Array
    counts: Array
    certified: Array
    n_geodesics: Array

    @property
    def queries(self) -> Array:
        """The query of each hit."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @property
    def ranks(self) -> Array:
        """The place of each hit among its query's, from 0."""
        starts = np.cumsum(self.counts) - self.counts
        return np.asarray(np.arange(len(self.ids)) - np.repeat(starts, self.counts))

    def with_ids(self, ids: Array) -> Self:
        return type(self)(ids, *self[1:])

    def take(self, queries: Array) -> Self:
        """These queries, in this order."""
        counts, starts = self.counts[queries], (np.cumsum(self.counts) - self.counts)[queries]
        hits = np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        return type(self)(
            self.ids[hits],
            self.values[hits],
            counts,
            self.certified[queries],
            self.n_geodesics[queries],
        )

    def keep(self, hits: Array) -> Self:
        """Only the marked hits. A query that loses one is no longer certified."""
        counts = np.bincount(self.queries[hits], minlength=len(self.counts))
        certified = self.certified & (counts == self.counts)
        return type(self)(self.ids[hits], self.values[hits], counts, certified, self.n_geodesics)

    def after(self, offset: int) -> Self:
        """Without each query's first hits."""
        return (
            self.keep(self.ranks >= offset)._replace(certified=self.certified) if offset else self
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        if not parts:
            return cls(*(np.empty(0, dtype) for dtype in (int, float, int, bool, int)))
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def ranks_within(queries: Array) -> Array:
    """0, 1, 2, … within each run of a sorted array."""
    return np.asarray(np.arange(len(queries)) - np.searchsorted(queries, queries))


def as_table(queries: Array, values: Array, count: int, filler: float = -1) -> Array:
    """The values of each of ``count`` queries as a row, padded. ``queries`` is sorted."""
    ranks = ranks_within(queries)
    table = np.full((count, ranks.max(initial=-1) + 1), filler, values.dtype)
    table[queries, ranks] = values
    return table


def sortable(ids: Array) -> Array:
    """Integers in the order of the ids."""
    if ids.dtype != object:
        return ids
    return np.unique(ids, return_inverse=True)[1].reshape(ids.shape)
