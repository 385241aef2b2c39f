"""Widen and certify, as docs/certified-search.md explains it.

Candidates arrive in order of cost. Their geodesics shrink each query's bound, and the bound gives
a cutoff on the cost. Once a shortlist's frontier lies beyond that cutoff, no other row can win.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from manifold_milvus.adapters.base import Probes, Shortlists
from manifold_milvus.arrays import Array, blocks
from manifold_milvus.kernels.dispatch import call, compiled
from manifold_milvus.search.candidates import Candidates
from manifold_milvus.search.cutoffs import Cutoffs, LikelyCutoffs
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.request import UNLIMITED, Wanted
from manifold_milvus.search.source import RowSource
from manifold_milvus.search.top_k import TopK

_WIDENING = 4
_SHORTEST_STEP = 6


class _Pairs(NamedTuple):
    """Candidates within their queries' cutoffs."""

    queries: Array
    slots: Array
    costs: Array


class Proof:
    """The nearest rows to one batch of canonical ``points``."""

    def __init__(
        self, rows: RowSource, points: Array, probes: Probes, left_out: Array | None, wanted: Wanted
    ) -> None:
        self._rows, self._adapter, self._probes, self._wanted = rows, rows.adapter, probes, wanted
        self._candidates = Candidates(rows, left_out)
        self._best = TopK(rows, points, wanted)
        self._everyone = np.arange(len(points))
        self._needed_lengths: list[int] = []
        self._use(Cutoffs)

    def widened(self) -> Neighbours:
        """Widen each query's shortlist until it is enough, and scan for any that is left."""
        rows, best = self._rows, self._best
        if self._adapter.stops_early and not rows.exact and self._wanted.radius == np.inf:
            self._use(LikelyCutoffs)

        has_vectors = self._probes.gap < np.inf
        needs_scan = self._widen() if has_vectors else np.ones(len(self._everyone), bool)
        if not rows.exact:  # only a query that is short of hits, or of a cutoff, is scanned
            needs_scan &= ~best.is_full | (self._cutoffs.values == np.inf)
        if len(unsettled := needs_scan.nonzero()[0]):
            self._scan(unsettled)
        return best.neighbours(settled=rows.exact)

    def among_first(self, length: int) -> Neighbours:
        """From one shortlist of a fixed length, which may or may not prove the answer."""
        is_enough = self._try(self._everyone, length)
        return self._best.neighbours(settled=is_enough & self._rows.exact)

    def _widen(self) -> Array:
        """Try ever longer shortlists, and mark the queries for which none was enough."""
        rows, wanted = self._rows, self._wanted
        length = self._adapter.enough_for(wanted.limit) or rows.history.first_length(wanted)
        is_unsettled = ~self._try(self._everyone, length)
        while np.count_nonzero(is_unsettled) and length < rows.longest_shortlist:
            # With all its hits and still no cutoff, a query can prove nothing by any shortlist.
            lacks_cutoff = self._cutoffs.values == np.inf
            (waiting,) = (is_unsettled & ~(lacks_cutoff & self._best.is_full)).nonzero()
            if not len(waiting):
                break
            self._candidates.next_round(is_unsettled)
            length *= _WIDENING
            is_unsettled[waiting] = ~self._try(waiting, length)
        rows.history.record(wanted, self._needed_lengths)
        return is_unsettled

    def _try(self, queries: Array, length: int) -> Array:
        """Work through one shortlist for each query, and say for which that was enough."""
        length = min(length + self._candidates.spare, self._rows.longest_shortlist)
        enough = np.empty(len(queries), bool)
        for block in blocks(len(queries), 4 * length):
            some = queries[block]
            probes = self._probes if len(some) == len(self._everyone) else self._probes.take(some)
            lists = self._candidates.shortlists(some, probes, length, self._cutoffs.values[some])
            needed = self._work_through(some, probes, lists)

            is_beyond_cutoff = lists.frontier > self._cutoffs.values[some]
            is_enough = is_beyond_cutoff | (lists.frontier == np.inf)
            if self._rows.exact and self._rows.may_repeat_keys:
                is_needed = is_enough[:, None] & (np.arange(lists.slots.shape[1]) < needed[:, None])
                is_enough &= ~self._rows.may_hide_rows(np.where(is_needed, lists.slots, -1), length)
            enough[block] = is_enough
            if lists.costs.shape[1] == length:
                self._needed_lengths += needed[is_beyond_cutoff].tolist()
        return enough

    def _work_through(self, queries: Array, probes: Probes, lists: Shortlists) -> Array:
        """Measure in steps that double, so that each is cut short by the last one's bound.

        It returns how much of each shortlist was needed.
        """
        rows, radius = self._rows, self._wanted.radius
        slots = self._candidates.eligible(queries, lists.slots)
        costs = lists.costs - rows.tie_margin
        start, stop = 0, self._wanted.limit + self._candidates.spare
        if rows.trusts_costs:
            known = self._adapter.known_distances(lists.costs, probes, radius, rows.exact)
            slots, stop = self._enter_known(queries, slots, known), UNLIMITED

        may_prefetch = self._cutoffs.are_proved
        while True:
            self._measure(self._within_cutoffs(queries, slots, costs, start, stop))
            needed, most_needed = self._lengths_within_cutoffs(queries, costs)
            if most_needed <= stop:
                return needed
            start, stop = stop, 2 * stop + _SHORTEST_STEP
            if may_prefetch and most_needed > stop:  # all later steps can share one request
                rest = self._within_cutoffs(queries, slots, costs, start, most_needed)
                self._rows.prefetch(rest.slots)
                may_prefetch = False

    def _enter_known(self, queries: Array, slots: Array, distances: Array) -> Array:
        """Enter the rows whose distance is not NaN, and return the table without them."""
        is_known = (slots >= 0) & (distances >= 0)
        self._best.enter(queries[np.nonzero(is_known)[0]], slots[is_known], distances[is_known])
        self._cutoffs.update(self._best.bounds)
        return np.where(is_known, -1, slots)

    def _within_cutoffs(
        self, queries: Array, slots: Array, costs: Array, start: int, stop: int
    ) -> _Pairs:
        kernel = compiled("bookkeeping").within_cutoffs
        return _Pairs(*call(kernel, queries, slots, costs, self._cutoffs.values, start, stop))

    def _lengths_within_cutoffs(self, queries: Array, costs: Array) -> tuple[Array, int]:
        kernel = compiled("bookkeeping").lengths_within_cutoffs
        lengths, longest = call(kernel, queries, costs, self._cutoffs.values)
        return lengths, longest

    def _measure(self, pairs: _Pairs) -> None:
        if len(pairs.slots):
            distances = self._best.measure(pairs.queries, pairs.slots)
            self._cutoffs.observe(pairs.queries, pairs.costs, distances)
            self._cutoffs.update(self._best.bounds)

    def _use(self, kind: type[Cutoffs]) -> None:
        self._cutoffs = kind(self._adapter, self._probes)
        if self._wanted.radius < np.inf or self._best.has_hits:
            self._cutoffs.update(self._best.bounds)

    # The scan, for queries whose proof needs more than the index will return

    def _scan(self, queries: Array) -> None:
        self._candidates.next_round(np.isin(self._everyone, queries))
        self._use(Cutoffs)
        for slots in self._rows.scan():
            # Slots come in order of id, so if the first cannot displace a copy, none can.
            queries = queries[~self._best.cannot_displace(queries, np.full(len(queries), slots[0]))]
            if not len(queries):
                return
            for places, points, rows in self._rows.points(slots):
                for some, table, costs in self._costs_of(queries, slots[places], points[rows]):
                    # The first few settle the ties among copies, which may be very many.
                    for span in pairwise([0, min(2 * self._wanted.limit, UNLIMITED), UNLIMITED]):
                        self._measure(self._within_cutoffs(some, table, costs, *span))

    def _costs_of(
        self, queries: Array, slots: Array, points: Array
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Blocks of the queries, each with tables of these rows' slots and costs."""
        has_cutoffs = (self._cutoffs.values[queries] < np.inf).any()
        vectors = self._adapter.index_vectors(points) if has_cutoffs else None
        for block in blocks(len(queries), 4 * len(slots)):
            some = queries[block]
            table = self._candidates.eligible(some, np.tile(slots, (len(some), 1)))
            if vectors is None:
                yield some, table, np.zeros(table.shape)
            else:
                yield some, table, self._adapter.costs(self._probes.take(some), vectors)
