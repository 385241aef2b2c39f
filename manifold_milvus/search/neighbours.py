"""The hits of a batch of queries, as arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from manifold_milvus.arrays import Array, pair_keys, ranges


class Neighbours(NamedTuple):
    """The hits of all queries, end to end and best first: ``counts`` says how many each has.

    ``certified`` and ``n_geodesics`` also have an entry for each query, and the rest for each hit.
    """

    ids: Array
    distances: Array
    counts: Array
    certified: Array
    n_geodesics: Array
    scores: Array | None = None
    entities: Array | None = None

    @classmethod
    def unmeasured(cls, ids: Array, counts: Array, distances: Array | None = None) -> Self:
        """Hits for which no geodesic was computed. A distance that is not known is NaN."""
        zeros = np.zeros(len(counts), int)
        distances = np.full(len(ids), np.nan) if distances is None else distances
        return cls(ids, distances, counts, zeros.astype(bool), zeros)

    @property
    def queries(self) -> Array:
        """The query of each hit."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @property
    def ranks(self) -> Array:
        """The place of each hit among its query's, from 0."""
        return ranges(np.zeros_like(self.counts), self.counts)

    def table(self, values: Array, filler: float = -1) -> Array:
        """A value for each hit, as a table with a line for each query."""
        return as_table(self.counts, values, filler)

    def take(self, queries: Array) -> Self:
        """These queries, in this order."""
        starts, counts = (np.cumsum(self.counts) - self.counts)[queries], self.counts[queries]
        return self.hits(ranges(starts, counts), counts)._replace(
            certified=self.certified[queries], n_geodesics=self.n_geodesics[queries]
        )

    def keep(self, marks: Array) -> Self:
        """Only the marked hits."""
        return self.hits(marks, np.bincount(self.queries[marks], minlength=len(self.counts)))

    def between(self, start: int, stop: int) -> Self:
        """Each query's hits of these ranks."""
        if not start and self.counts.max(initial=0) <= stop:
            return self
        ranks = self.ranks
        return self.keep((start <= ranks) & (ranks < stop))

    def by_distance(self) -> Self:
        return self.hits(np.lexsort((self.distances, self.queries)), self.counts)

    def followed_by(self, more: Self) -> Self:
        """Each query's hits, and then those of ``more`` that are not among them."""
        is_new = ~np.isin(pair_keys(more.queries, more.ids), pair_keys(self.queries, self.ids))
        more = more.keep(is_new)
        order = np.argsort(np.append(self.queries, more.queries), kind="stable")
        both = self.join([self, more]).hits(order, self.counts + more.counts)
        return both._replace(
            certified=self.certified, n_geodesics=self.n_geodesics + more.n_geodesics
        )

    def hits(self, chosen: Array, counts: Array) -> Self:
        """The ``chosen`` hits, of which each query has ``counts``."""
        return self._replace(
            ids=self.ids[chosen],
            distances=self.distances[chosen],
            counts=counts,
            scores=None if self.scores is None else self.scores[chosen],
            entities=None if self.entities is None else self.entities[chosen],
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        if not parts:
            return cls.unmeasured(np.empty(0, int), np.empty(0, int))._replace(scores=np.empty(0))
        columns: list[Any] = [
            None if column[0] is None else np.concatenate(column)
            for column in zip(*parts, strict=True)
        ]
        return cls(*columns)

    @classmethod
    def in_order(cls, parts: Sequence[tuple[Array, Self]]) -> Self:
        """All queries, from parts that each name theirs in ascending order."""
        joined = cls.join([found for _, found in parts])
        if len(parts) < 2:
            return joined
        return joined.take(np.argsort(np.concatenate([queries for queries, _ in parts])))


def as_table(counts: Array, values: Array, filler: float = -1) -> Array:
    """Runs of ``values`` with these lengths, as the lines of a padded table."""
    width = int(counts.max(initial=0))
    if len(values) == len(counts) * width:
        return values.reshape(len(counts), width)
    table = np.full((len(counts), width), filler, values.dtype)
    table[np.arange(width) < counts[:, None]] = values
    return table
