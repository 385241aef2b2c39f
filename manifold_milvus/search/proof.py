"""Widen and certify.

Candidates arrive in order of cost, and their geodesics shrink each query's bound. Once the next
cost lies beyond the cutoff of that bound, no other row can win.
"""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from manifold_milvus.adapters import Adapter
from manifold_milvus.adapters.base import Probes, Shortlists
from manifold_milvus.arrays import BLOCK_NUMBERS, Array, blocks
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.kernels.dispatch import call, compiled
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.source import UNLIMITED, Request, RowSource
from manifold_milvus.search.top_k import TopK

_BATCH_QUERIES = 4096
_WIDENING = 4
_MOST_LIMITS = 64
_FIRST_RADIUS_SHORTLIST = 32
_REMEMBERED_PROOFS = 256
# An early stop waits for this many ratios, and allows for this many standard deviations.
_FEWEST_RATIOS, _DEVIATIONS = 20, 3


def query_batches(count: int, point_size: int) -> Iterator[slice]:
    """Batches large enough to share round trips, and small enough to keep memory flat."""
    return blocks(count, max(point_size, BLOCK_NUMBERS // _BATCH_QUERIES))


class ShortlistHistory:
    """How long a shortlist recent proofs needed, so that most queries take one round trip."""

    def __init__(self) -> None:
        self._needed: dict[int, deque[int]] = {}
        self._lengths: dict[int, int] = {}
        self._unsorted = 0

    def first_length(self, limit: int) -> int:
        if limit == UNLIMITED:
            return _FIRST_RADIUS_SHORTLIST
        return self._lengths.get(limit) or limit + limit // 2 + 4

    def record(self, limit: int, needed: list[int]) -> None:
        if len(self._needed) > _MOST_LIMITS:
            self._needed, self._lengths = {}, {}
        waiting = self._needed.setdefault(limit, deque(maxlen=_REMEMBERED_PROOFS))
        waiting.extend(needed[-_REMEMBERED_PROOFS:])
        self._unsorted += len(needed)
        if len(waiting) >= 8 and (limit not in self._lengths or 8 * self._unsorted >= len(waiting)):
            recent, self._unsorted = sorted(waiting.copy()), 0
            self._lengths[limit] = max(recent[len(recent) * 19 // 20], limit) + 1


class CertifiedSearch:
    """One batch of canonical ``points``, which are the queries.

    ``left_out`` is a slot for each query to ignore, and ``allowed`` a mask of (queries, slots).
    """

    def __init__(
        self,
        adapter: Adapter,
        source: RowSource,
        points: Array,
        request: Request,
        left_out: Array | None = None,
        allowed: Array | None = None,
    ) -> None:
        self._adapter, self._source, self._request = adapter, source, request
        self.probes, self._everyone = adapter.probes(points), np.arange(len(points))
        self._top = TopK(adapter.manifold, points, source, request)
        self._left_out, self._allowed = left_out, allowed
        self._cutoffs = np.full(len(points), np.inf)
        # The queries and slots of each wave of this round, and sorted keys of earlier ones.
        self._waves: list[tuple[Array, Array]] = []
        self._measured: Array | None = None
        self._ratios: Array | None = None
        self._is_widened = False

    def run(self, history: ShortlistHistory) -> Neighbours:
        request, source, top = self._request, self._source, self._top
        spare, longest = self._left_out is not None, source.longest_shortlist
        if request.radius < np.inf:
            self._update_cutoffs()
        if fixed := request.shortlist(longest, self._adapter.manifold):
            self._require_vectors("candidates=")
            complete = self._try(self._everyone, min(fixed + spare, longest))
            return top.neighbours(complete & source.exact)

        self._is_widened = True
        if self._adapter.stops_early and not source.exact and request.radius == np.inf:
            self._ratios = np.zeros((3, len(self._everyone)))
        # Proofs under a mask or by groups say nothing about the usual ones.
        is_usual = not request.grouped and self._allowed is None
        length = (history if is_usual else ShortlistHistory()).first_length(request.limit)
        length, needed = min(length + spare, longest), list[int]()
        complete = np.zeros(len(self._everyone), bool)
        waiting = self._everyone[: len(complete) * (self.probes.gap < np.inf)]
        while len(waiting):
            complete[waiting] = self._try(waiting, length, needed)
            if length == longest or np.count_nonzero(complete) == len(complete):
                break
            # Without a bound no shortlist can prove anything, so those queries go to the scan.
            waiting = np.flatnonzero(~complete & ~(top.full & (self._cutoffs == np.inf)))
            length = min(length * _WIDENING, longest)
            self._close_round()
        if not source.exact:  # a narrow filter can leave an approximate index short of hits
            self._scan(np.flatnonzero((self._cutoffs == np.inf) | (~complete & ~top.full)))
        elif np.count_nonzero(complete) < len(complete):
            self._scan(np.flatnonzero(~complete))
        if is_usual:
            history.record(request.limit, needed)
        return top.neighbours(np.array([source.exact] * len(complete)))

    def rerank(self, slots: Array) -> Neighbours:
        """Rank a table of given candidates instead. Nothing is proved."""
        slots = self._eligible(self._everyone, slots)
        self._measure(np.nonzero(slots >= 0)[0], slots[slots >= 0])
        return self._top.neighbours(np.zeros(len(slots), bool))

    def hashable_vectors(self) -> Array:
        self._require_vectors("an LSH index")
        return self.probes.vectors

    def _require_vectors(self, option: str) -> None:
        if self.probes.gap == np.inf:
            raise InvalidInputError(
                f"these queries have no {self._adapter.name} vector, which {option} needs; "
                'reindex with vector="projector"'
            )

    def _try(self, queries: Array, length: int, needed: list[int] | None = None) -> Array:
        """Work through one shortlist a query, and say for which that was enough."""
        enough = np.empty(len(queries), bool)
        for block in blocks(len(queries), 4 * length):
            group = queries[block]
            probes = self.probes if len(group) == len(self._everyone) else self.probes.take(group)
            lists = self._shortlists(group, probes, length)
            self._work_through(group, lists)
            cutoffs = self._cutoffs[group]
            enough[block] = done = (lists.frontier > cutoffs) | (lists.frontier == np.inf)
            if needed is not None and lists.costs.shape[1] == length:
                needed += (lists.costs < cutoffs[:, None]).sum(axis=1)[done].tolist()
        return enough

    def _shortlists(self, queries: Array, probes: Probes, length: int) -> Shortlists:
        """A shortlist of fixed length is one of allowed rows, as it is under a filter."""
        source, size = self._source, length
        while True:
            lists = self._adapter.shortlists(source.nearest, probes, size, source.exact)
            if self._allowed is None or self._is_widened:
                return lists
            places = np.cumsum(self._eligible(queries, lists.slots) >= 0, axis=1)
            if places[:, -1].min() >= length or size >= source.longest_shortlist:
                break
            size = min(size * _WIDENING, source.longest_shortlist)
        frontier = np.where(places > length, lists.costs, lists.frontier[:, None]).min(axis=1)
        return Shortlists(np.where(places > length, -1, lists.slots), lists.costs, frontier)

    def _work_through(self, queries: Array, lists: Shortlists) -> None:
        """Measure in waves that double, so that each is cut by the bound that the last one left."""
        slots, wave = self._eligible(queries, lists.slots), compiled("bookkeeping").wave
        start, stop, has_more = 0, self._request.limit + (self._left_out is not None), True
        while has_more:
            if start and self._ratios is None and self._source.is_remote:
                self._source.prefetch(
                    call(wave, queries, slots, lists.costs, self._cutoffs, start, UNLIMITED)[1]
                )
            lines, chosen, costs, has_more = call(
                wave, queries, slots, lists.costs, self._cutoffs, start, stop
            )
            self._measure(queries[lines], chosen, costs)
            start, stop = stop, min(2 * stop + 6, UNLIMITED)

    def _scan(self, queries: Array) -> None:
        """Read every row, for queries whose proof needs more than the engine will return."""
        if not len(queries):
            return
        self._close_round()
        self._ratios = None
        for slots in self._source.scan():
            # Slots come in order of id, so if the first cannot displace a copy, none can.
            queries = queries[~self._top.outranked(queries, np.full(len(queries), slots[0]))]
            if not len(queries):
                return
            for places, points, rows in self._source.points(slots):
                self._scan_page(queries, slots[places], points[rows])

    def _scan_page(self, queries: Array, slots: Array, points: Array) -> None:
        is_bounded = (self._cutoffs[queries] < np.inf).any()
        vectors = self._adapter.index_vectors(points) if is_bounded else None
        for block in blocks(len(queries), 4 * len(slots)):
            group = queries[block]
            table = self._eligible(group, np.tile(slots, (len(group), 1)))
            costs = np.zeros(table.shape)
            if vectors is not None:
                costs = self._adapter.costs(self.probes.take(group), vectors)
            # The first few settle the ties among copies, which may be very many.
            for span in pairwise([0, min(2 * self._request.limit, len(slots)), len(slots)]):
                found = call(
                    compiled("bookkeeping").wave, group, table, costs, self._cutoffs, *span
                )
                self._measure(group[found[0]], *found[1:3])
            self._waves.clear()

    def _measure(self, queries: Array, slots: Array, costs: Array | None = None) -> None:
        top = self._top
        if np.count_nonzero(bound := top.bound) < len(bound):
            hopeful = ~top.outranked(queries, slots)
            queries, slots, costs = queries[hopeful], slots[hopeful], None
        if not len(slots):
            return
        distances = top.measure(queries, slots)
        self._waves.append((queries, slots))
        if self._ratios is not None and costs is not None:
            known = (distances > 0) & (distances < np.inf)
            ratios = np.sqrt(costs[known].clip(0)) / distances[known]
            for power, sums in enumerate(self._ratios):
                sums += np.bincount(queries[known], ratios**power, len(sums))
        if top.bound is not bound or self._ratios is not None:
            self._update_cutoffs()

    def _update_cutoffs(self) -> None:
        bound = self._top.bound
        self._cutoffs = self._adapter.cutoffs(bound, self.probes)
        if self._ratios is not None:
            # Where nothing can be proved, a row is unlikely to win far above the usual ratio.
            count, total, squares = self._ratios
            rows = np.flatnonzero((count >= _FEWEST_RATIOS) & (bound > 0) & (bound < np.inf))
            mean = total[rows] / count[rows]
            deviation = np.sqrt((squares[rows] / count[rows] - mean**2).clip(0))
            likely = ((mean + _DEVIATIONS * deviation) * bound[rows]) ** 2
            self._cutoffs[rows] = np.minimum(self._cutoffs[rows], likely)

    def _close_round(self) -> None:
        keys = [_pair_keys(*pairs) for pairs in self._waves]
        # The sentinel keeps every lookup in range.
        former = np.array([np.iinfo(np.int64).max]) if self._measured is None else self._measured
        self._measured, self._waves = np.sort(np.concatenate([former, *keys])), []

    def _eligible(self, queries: Array, slots: Array) -> Array:
        """A table of slots, with −1 for each that is not to be measured."""
        if self._left_out is not None:
            slots = np.where(slots == self._left_out[queries, None], -1, slots)
        if self._allowed is not None:
            slots = np.where(self._allowed[queries[:, None], slots], slots, -1)
        if self._measured is not None:
            keys = _pair_keys(queries[:, None], slots)
            slots = np.where(
                self._measured[np.searchsorted(self._measured, keys)] == keys, -1, slots
            )
        return slots


def _pair_keys(queries: Array, slots: Array) -> Array:
    return np.asarray((queries << 40) + slots)
