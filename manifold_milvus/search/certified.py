"""Widen and certify.

Candidates arrive in order of vector distance, and their geodesics shrink each query's bound. Once
the next vector lies beyond the cutoff of that bound, no other row can win.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np
from scipy.spatial.distance import cdist

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import BLOCK_NUMBERS, Array, blocks, norms
from manifold_milvus.search.leaders import Leaders, Neighbours
from manifold_milvus.search.source import UNLIMITED, Goal, RowSource

_BATCH_QUERIES = 4096
_WIDENING = 4
_MOST_LIMITS = 64
_FIRST_RADIUS_SHORTLIST = 32


def query_batches(count: int, point_size: int) -> Iterator[slice]:
    """Batches large enough to share round trips, and small enough to keep memory flat."""
    return blocks(count, max(point_size, BLOCK_NUMBERS // _BATCH_QUERIES))


class ShortlistHistory:
    """How long a shortlist recent proofs needed, so that most queries take one round trip."""

    def __init__(self) -> None:
        self._needed: dict[int, deque[int]] = {}

    def first_length(self, limit: int) -> int:
        if limit == UNLIMITED:
            return _FIRST_RADIUS_SHORTLIST
        recent = sorted(self._needed.get(limit, deque()).copy())
        if len(recent) < 8:
            return limit + limit // 2 + 4
        return max(recent[len(recent) * 19 // 20], limit) + 1

    def record(self, limit: int, needed: Array) -> None:
        if len(self._needed) > _MOST_LIMITS:
            self._needed = {}
        self._needed.setdefault(limit, deque(maxlen=256)).extend(needed[-256:].tolist())


class CertifiedSearch:
    """One batch of canonical ``queries``.

    ``left_out`` is a slot for each query to ignore, and ``allowed`` a mask of (queries, slots).
    """

    def __init__(
        self,
        adapter: Adapter,
        source: RowSource,
        queries: Array,
        goal: Goal,
        left_out: Array | None = None,
        allowed: Array | None = None,
    ) -> None:
        self._adapter, self._source, self._goal = adapter, source, goal
        vectors = adapter.encode_canonical(queries)
        self._norms, self.vectors = norms(vectors), adapter.to_index(vectors)
        self._leaders = Leaders(adapter.manifold.geometry, queries, source, goal)
        self._allowed = allowed
        self._spare = int(left_out is not None)
        # Sorted keys of the measured pairs. The sentinel keeps every lookup in range.
        self._seen = np.array([np.iinfo(np.int64).max])
        self._just_seen: list[Array] = []
        if left_out is not None:
            self._just_seen.append(_pair_keys(np.arange(len(queries)), left_out))

    def run(self, history: ShortlistHistory) -> Neighbours:
        goal, longest = self._goal, self._source.longest_shortlist
        complete = np.zeros(len(self._norms), bool)
        everyone = np.arange(len(complete))
        if goal.candidates is not None:
            complete = self._try(everyone, min(goal.shortlist(longest) + self._spare, longest))
            return self._leaders.neighbours(complete & self._source.exact)

        if goal.grouped or self._allowed is not None:
            history = ShortlistHistory()  # such proofs say nothing about the usual ones
        length = min(history.first_length(goal.limit) + self._spare, longest)
        waiting = everyone
        while len(waiting):
            complete[waiting] = self._try(waiting, length)
            if length == longest:
                break
            # Without a bound no shortlist can prove anything, so those queries go to the scan.
            unbounded = self._leaders.full & np.isinf(self._cutoffs(everyone))
            waiting = np.flatnonzero(~complete & ~unbounded)
            length = min(length * _WIDENING, longest)

        self._scan(np.flatnonzero(~complete if self._source.exact else self._starved(complete)))
        history.record(goal.limit, self._leaders.n_geodesics)
        return self._leaders.neighbours(np.full(len(complete), self._source.exact))

    def rerank(self, owners: Array, slots: Array) -> Neighbours:
        """Rank given candidates instead, such as those in hash buckets. Nothing is proved."""
        fresh = self._unseen(owners, slots)
        self._leaders.measure(owners[fresh], slots[fresh])
        return self._leaders.neighbours(np.zeros(len(self._norms), bool))

    def _starved(self, complete: Array) -> Array:
        """Queries that an approximate index left short, as a narrow filter can, or unbounded."""
        cutoffs = self._cutoffs(np.arange(len(complete)))
        unbounded = np.isinf(self._leaders.bound) | np.isinf(cutoffs)
        return np.asarray(unbounded | (~complete & ~self._leaders.full))

    def _try(self, queries: Array, length: int) -> Array:
        """Work through one shortlist a query, and say for which that was enough."""
        enough = np.empty(len(queries), bool)
        for block in blocks(len(queries), 4 * length):
            group = queries[block]
            slots, squared = self._source.nearest(self.vectors[group], length)
            self._work_through(group, slots, squared)
            exhausted = np.isinf(squared[:, -1])
            enough[block] = exhausted | (squared[:, -1] > self._cutoffs(group))
        return np.asarray(enough | self._leaders.unbeatable[queries])

    def _work_through(self, queries: Array, slots: Array, squared: Array) -> None:
        """Measure in waves that double, so that each is cut by the bound that the last one left."""
        fresh = (slots >= 0) & self._unseen(queries[:, None], slots)
        start, stop = 0, self._goal.limit + self._spare
        while start < slots.shape[1]:
            wave = slice(start, stop)
            within = squared[:, wave] <= self._cutoffs(queries)[:, None]
            within[self._leaders.unbeatable[queries]] = False
            if not within.any():
                break
            rows, columns = np.nonzero(within & fresh[:, wave])
            owners, chosen = queries[rows], slots[rows, start + columns]
            self._leaders.measure(owners, chosen)
            self._just_seen.append(_pair_keys(owners, chosen))
            start, stop = stop, 2 * stop

    def _scan(self, queries: Array) -> None:
        """Read every row, for queries whose proof needs more than the engine will return."""
        if not len(queries):
            return
        for slots in self._source.scan():
            for positions, points, rows in self._source.points(slots):
                vectors = self._adapter.index_vectors(points[rows])
                for block in blocks(len(queries), 4 * len(rows)):
                    group = queries[block]
                    squared = cdist(self.vectors[group], vectors, "sqeuclidean")
                    near, columns = np.nonzero(squared <= self._cutoffs(group)[:, None])
                    owners, chosen = group[near], slots[positions[columns]]
                    fresh = self._unseen(owners, chosen)
                    self._leaders.measure(owners[fresh], chosen[fresh])

    def _cutoffs(self, queries: Array) -> Array:
        return self._adapter.index_cutoff(self._leaders.bound[queries], self._norms[queries])

    def _unseen(self, owners: Array, slots: Array) -> Array:
        if self._just_seen:
            self._seen = np.sort(np.concatenate([self._seen, *self._just_seen]))
            self._just_seen.clear()
        keys = _pair_keys(owners, slots)
        unseen = np.asarray(self._seen[np.searchsorted(self._seen, keys)] != keys)
        return unseen if self._allowed is None else unseen & self._allowed[owners, slots]


def _pair_keys(owners: Array, slots: Array) -> Array:
    return np.asarray((owners << 40) + slots)
