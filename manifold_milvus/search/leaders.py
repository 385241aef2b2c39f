"""The best rows found so far for each query of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.manifolds.geometry import Geometry
from manifold_milvus.search.source import Goal, RowSource

_MOST_COPIES = 256


@dataclass(frozen=True)
class Neighbours:
    """The hits of all queries, end to end: ``counts`` says how many each query has."""

    ids: Array
    values: Array
    counts: Array
    certified: Array
    n_geodesics: Array

    @property
    def owners(self) -> Array:
        """The query of each hit."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def with_ids(self, ids: Array) -> Self:
        return replace(self, ids=ids)

    def take(self, queries: Array) -> Self:
        """These queries, in this order."""
        counts, starts = self.counts[queries], (np.cumsum(self.counts) - self.counts)[queries]
        hits = np.repeat(starts, counts) + ranks_within(np.repeat(np.arange(len(counts)), counts))
        return type(self)(
            self.ids[hits],
            self.values[hits],
            counts,
            self.certified[queries],
            self.n_geodesics[queries],
        )

    def keep(self, hits: Array) -> Self:
        """Only the marked hits. A query that loses one is no longer certified."""
        counts = np.bincount(self.owners[hits], minlength=len(self.counts))
        certified = self.certified & (counts == self.counts)
        return type(self)(self.ids[hits], self.values[hits], counts, certified, self.n_geodesics)

    def after(self, offset: int) -> Self:
        """Without each query's first hits."""
        if not offset:
            return self
        return replace(self.keep(ranks_within(self.owners) >= offset), certified=self.certified)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if not parts:
            return cls(*(np.empty(0, dtype) for dtype in (int, float, int, bool, int)))
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def ranks_within(owners: Array) -> Array:
    """0, 1, 2, … within each run of a sorted array."""
    return np.asarray(np.arange(len(owners)) - np.searchsorted(owners, owners))


def sortable(ids: Array) -> Array:
    """Integers in the order of the ids."""
    return np.unique(ids, return_inverse=True)[1] if ids.dtype == object else ids


class Leaders:
    """Computes geodesics, keeps each query's ``limit`` best, and breaks ties by id.

    ``bound`` is the distance that a row must not exceed to enter a query's result.
    """

    def __init__(self, geometry: Geometry, queries: Array, source: RowSource, goal: Goal) -> None:
        self._geometry, self._queries, self._source, self._goal = geometry, queries, source, goal
        self._owners, self._slots, self._distances = np.empty(0, int), np.empty(0, int), np.empty(0)
        self._lowest_doubt = np.full(len(queries), np.inf)
        self.bound = np.full(len(queries), goal.radius)
        self.full = np.zeros(len(queries), bool)
        self.n_geodesics = np.zeros(len(queries), int)

    @property
    def unbeatable(self) -> Array:
        """Queries whose hits are all at distance zero, among too many copies to order by id."""
        return np.asarray(self.full & (self.bound == 0) & (self.n_geodesics >= _MOST_COPIES))

    def measure(self, owners: Array, slots: Array) -> None:
        """Let each slot compete for a place in its owner's result."""
        if not len(slots):
            return
        distances = np.full(len(slots), np.nan)
        for positions, points, rows in self._source.points(slots):
            pairs = (self._queries, owners[positions], points, rows)
            distances[positions] = found = self._geometry.pair_distances(*pairs)
            floors = self._geometry.proved_floors(*pairs, found)
            floors = np.where(floors >= 0, floors, 0)  # NaN could stand for any distance
            doubtful = ~(floors >= found)
            np.minimum.at(self._lowest_doubt, owners[positions][doubtful], floors[doubtful])
        self.n_geodesics += np.bincount(owners, minlength=len(self.bound))
        if (entering := (distances <= self.bound[owners]) & (distances >= 0)).any():
            self._admit(owners[entering], slots[entering], distances[entering])

    def neighbours(self, complete: Array) -> Neighbours:
        """The result. ``complete`` marks the queries for which no unmeasured row can win."""
        trusted = (self._lowest_doubt > self.bound) | np.isinf(self._lowest_doubt)
        trusted |= self.full & (self.bound == 0)
        counts = np.bincount(self._owners, minlength=len(self.bound))
        ids = self._source.ids(self._slots)
        return Neighbours(ids, self._distances, counts, complete & trusted, self.n_geodesics)

    def _admit(self, owners: Array, slots: Array, distances: Array) -> None:
        owners = np.concatenate([self._owners, owners])
        slots = np.concatenate([self._slots, slots])
        distances = np.concatenate([self._distances, distances])
        # Complex numbers sort by real part and then by imaginary part, faster than lexsort.
        keys = owners + 1j * distances
        order = np.argsort(keys, kind="stable")
        if (np.diff(keys[order]) == 0).any():
            order = np.lexsort((sortable(self._source.ids(slots)), distances, owners))
        if self._goal.grouped:
            groups = self._source.groups(slots[order])
            first = np.unique((owners[order] << 40) + groups, return_index=True)[1]
            order = order[np.sort(first[groups[first] >= 0])]
        ranks = ranks_within(owners[order])
        last = order[ranks == self._goal.limit - 1]
        self.bound[owners[last]], self.full[owners[last]] = distances[last], True
        kept = order[ranks < self._goal.limit]
        self._owners, self._slots, self._distances = owners[kept], slots[kept], distances[kept]
