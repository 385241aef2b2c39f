"""Widen and certify.

Candidates arrive in order of cost, and their geodesics shrink each query's bound. Once the next
cost lies beyond the cutoff of that bound, no other row can win.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from manifold_milvus.adapters import Adapter
from manifold_milvus.adapters.base import Shortlists
from manifold_milvus.arrays import BLOCK_NUMBERS, Array, blocks
from manifold_milvus.errors import InvalidInputError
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

    def first_length(self, limit: int) -> int:
        if limit == UNLIMITED:
            return _FIRST_RADIUS_SHORTLIST
        return self._lengths.get(limit) or limit + limit // 2 + 4

    def record(self, limit: int, needed: list[int]) -> None:
        if len(self._needed) > _MOST_LIMITS:
            self._needed, self._lengths = {}, {}
        waiting = self._needed.setdefault(limit, deque(maxlen=_REMEMBERED_PROOFS))
        waiting.extend(needed[-_REMEMBERED_PROOFS:])
        # One proof in sixteen or so is enough to keep the length up to date.
        if len(waiting) >= 8 and (
            len(waiting) < 64 or len(needed) > 1 or not sum(list(waiting)[-4:]) % 16
        ):
            recent = sorted(waiting.copy())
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
        # The queries, slots and marks of each wave of this round, and sorted keys of earlier ones.
        self._waves: list[tuple[Array, Array, Array]] = []
        self._measured: Array | None = None
        self._ratios: Array | None = None

    def run(self, history: ShortlistHistory) -> Neighbours:
        request, source, top = self._request, self._source, self._top
        spare, longest = self._left_out is not None, source.longest_shortlist
        if request.radius < np.inf:
            self._update_cutoffs()
        if fixed := request.shortlist(longest, self._adapter.manifold):
            self._require_vectors("candidates=")
            complete = self._try(self._everyone, min(fixed + spare, longest))
            return top.neighbours(complete & source.exact)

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
            if length == longest or complete.all():
                break
            # Without a bound no shortlist can prove anything, so those queries go to the scan.
            waiting = np.flatnonzero(~complete & ~(top.full & (self._cutoffs == np.inf)))
            length = min(length * _WIDENING, longest)
            self._close_round()
        if not source.exact:  # a narrow filter can leave an approximate index short of hits
            self._scan(np.flatnonzero((self._cutoffs == np.inf) | (~complete & ~top.full)))
        elif not complete.all():
            self._scan(np.flatnonzero(~complete))
        if is_usual:
            history.record(request.limit, needed)
        return top.neighbours(np.full(len(complete), source.exact))

    def rerank(self, slots: Array) -> Neighbours:
        """Rank a table of given candidates instead. Nothing is proved."""
        self._measure(self._everyone, slots, self._eligible(self._everyone, slots))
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
            lists = self._adapter.shortlists(
                self._source.nearest, probes, length, self._source.exact
            )
            self._work_through(group, lists)
            cutoffs = self._cutoffs[group]
            enough[block] = done = (lists.frontier > cutoffs) | (lists.frontier == np.inf)
            if needed is not None and lists.costs.shape[1] == length:
                within = (lists.costs <= np.minimum(cutoffs, _FINITE)[:, None]).sum(axis=1)
                needed += within[done].tolist()
        return enough

    def _work_through(self, queries: Array, lists: Shortlists) -> None:
        """Measure in waves that double, so that each is cut by the bound that the last one left."""
        slots, costs, _ = lists
        eligible = self._eligible(queries, slots)
        start, stop = 0, self._request.limit + (self._left_out is not None)
        while start < slots.shape[1]:
            within = costs[:, start:stop] <= self._cutoffs[queries, None]
            if not within[:, 0].any():
                break
            if start and stop < slots.shape[1] and self._ratios is None and self._source.is_remote:
                hopeful = eligible & (costs <= self._cutoffs[queries, None])
                self._source.prefetch(slots[:, start:][hopeful[:, start:]])
            wanted = within & eligible[:, start:stop]
            self._measure(queries, slots[:, start:stop], wanted, costs[:, start:stop])
            start, stop = stop, 2 * stop + 4

    def _scan(self, queries: Array) -> None:
        """Read every row, for queries whose proof needs more than the engine will return."""
        if not len(queries):
            return
        self._close_round()
        self._ratios = None
        for slots in self._source.scan():
            queries = queries[
                ~self._top.outranked(queries, np.full((len(queries), 1), slots[0]))[:, 0]
            ]
            if not len(queries):
                return  # slots come in order of id, so no later one can displace a hit either
            for places, points, rows in self._source.points(slots):
                self._scan_page(queries, slots[places], points[rows])

    def _scan_page(self, queries: Array, slots: Array, points: Array) -> None:
        order = np.argsort(self._source.ids(slots), kind="stable")
        slots, vectors = slots[order], None
        for block in blocks(len(queries), 4 * len(slots)):
            group = queries[block]
            table = np.broadcast_to(slots, (len(group), len(slots)))
            wanted = self._eligible(group, table)
            if (self._cutoffs[group] < np.inf).any():
                vectors = self._adapter.index_vectors(points[order]) if vectors is None else vectors
                costs = self._adapter.costs(self.probes.take(group), vectors)
                wanted &= costs <= self._cutoffs[group, None]
            # The first few settle the ties among copies, which may be very many.
            for part in (slice(2 * self._request.limit), slice(2 * self._request.limit, None)):
                self._measure(group, table[:, part], wanted[:, part])
            self._waves.clear()

    def _measure(
        self, queries: Array, slots: Array, wanted: Array, costs: Array | None = None
    ) -> None:
        bound = self._top.bound
        distances = self._top.measure(queries, slots, wanted)
        self._waves.append((queries, slots, wanted))
        if self._ratios is not None and costs is not None:
            known = (distances > 0) & (distances < np.inf)
            ratios = np.sqrt(np.where(known, costs, 0).clip(0)) / np.where(known, distances, 1)
            self._ratios[:, queries] += np.sum([known, ratios, ratios**2], axis=2)
        if self._top.bound is not bound or self._ratios is not None:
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
        keys = [_pair_keys(queries, slots)[wanted] for queries, slots, wanted in self._waves]
        # The sentinel keeps every lookup in range.
        former = np.array([np.iinfo(np.int64).max]) if self._measured is None else self._measured
        self._measured, self._waves = np.sort(np.concatenate([former, *keys])), []

    def _eligible(self, queries: Array, slots: Array) -> Array:
        eligible: Array = slots >= 0
        if self._left_out is not None:
            eligible &= slots != self._left_out[queries, None]
        if self._allowed is not None:
            eligible &= self._allowed[queries[:, None], slots]
        if self._measured is not None:
            keys = _pair_keys(queries, slots)
            eligible &= self._measured[np.searchsorted(self._measured, keys)] != keys
        return eligible


_FINITE = float(np.finfo(float).max)


def _pair_keys(queries: Array, slots: Array) -> Array:
    return np.asarray((queries[:, None] << 40) + slots)
