"""Handing each query of a batch its candidates: never its own row, and none twice."""

import numpy as np

from manifold_milvus.adapters.base import Probes, Shortlists
from manifold_milvus.arrays import Array, pair_keys, sorted_positions
from manifold_milvus.search.source import RowSource


class Candidates:
    """``left_out`` is a slot for each query, if the queries are rows themselves."""

    def __init__(self, rows: RowSource, left_out: Array | None) -> None:
        self._rows, self._left_out = rows, left_out
        # A shortlist needs this many more places, since one may go to the query itself.
        self.spare = 0 if left_out is None else 1
        self._this_round: list[tuple[Array, Array]] = []
        self._earlier_pairs: Array | None = None

    def shortlists(self, queries: Array, probes: Probes, length: int, cutoffs: Array) -> Shortlists:
        """With every slot, so ``eligible`` is still to be applied."""
        rows = self._rows
        lists = rows.adapter.shortlists(rows.nearest, probes, length, cutoffs, rows.exact)
        self._this_round.append((queries, lists.slots))
        return Shortlists(lists.slots, lists.costs, self._frontier(lists) - rows.tie_margin)

    def _frontier(self, lists: Shortlists) -> Array:
        """An index that can miss rows has run out only when it has given as many as there are."""
        rows, is_short = self._rows, lists.frontier == np.inf
        if (rows.exact and rows.adapter.ranks_every_row) or not np.count_nonzero(is_short):
            return lists.frontier
        is_filled = lists.costs < np.inf
        has_missed = is_short & (is_filled.sum(axis=1) < rows.size)
        last_costs = np.where(is_filled, lists.costs, -np.inf).max(axis=1)
        return np.where(has_missed, last_costs, lists.frontier)

    def eligible(self, queries: Array, slots: Array) -> Array:
        """A table of slots, with −1 for each that its query is not to have."""
        if self._left_out is not None:
            slots = np.where(slots == self._left_out[queries, None], -1, slots)
        if self._earlier_pairs is not None:
            places = sorted_positions(self._earlier_pairs, pair_keys(queries[:, None], slots))
            slots = np.where(places >= 0, -1, slots)
        return slots

    def next_round(self, may_ask_again: Array) -> None:
        """Remember what the marked queries have been given so far."""
        pairs = [np.empty(0, int) if self._earlier_pairs is None else self._earlier_pairs]
        for queries, slots in self._this_round:
            lines = may_ask_again[queries]
            pairs.append(pair_keys(queries[lines, None], slots[lines]).ravel())
        self._earlier_pairs, self._this_round = np.sort(np.concatenate(pairs)), []
