"""From a plain ranking to a spectral one.

The first rows of the plain ranking are the seeds, from which scores diffuse over the graph. The
rows that the build knows are ordered by score, and any other keeps its place. A long list also
takes in rows that only the graph leads to.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from manifold_milvus import telemetry
from manifold_milvus.arrays import BLOCK_NUMBERS, Array, pair_keys
from manifold_milvus.search.groups import firsts_of_groups
from manifold_milvus.search.neighbours import Neighbours, as_table
from manifold_milvus.search.queries import Queries
from manifold_milvus.search.request import UNLIMITED, Wanted
from manifold_milvus.search.source import RowSource
from manifold_milvus.spectral.index import SpectralIndex
from manifold_milvus.spectral.scores import Scores

# For each hit, so many of the graph's best nodes are tried in turn, until enough pass the filter.
_NODES_A_HIT = (1, 8, 64)


class Lists(NamedTuple):
    """Tables with a line of rows for each query. A row that the build does not know has no node."""

    slots: Array
    nodes: Array
    distances: Array
    n_geodesics: Array

    def first(self, count: int) -> "Lists":
        slots, nodes, distances = (table[:, :count] for table in self[:3])
        return Lists(slots, nodes, distances, self.n_geodesics)

    def plus(self, more: "Lists") -> "Lists":
        slots, nodes, distances = map(np.hstack, zip(self[:3], more[:3], strict=True))
        return Lists(slots, nodes, distances, self.n_geodesics + more.n_geodesics)


class GraphRanking(ABC):
    """A ``Ranking``. Its first ``head`` hits come from the seeds, so they need no other row."""

    head, needs_queries = 0, True

    def __init__(self, index: SpectralIndex) -> None:
        self.index = index

    @property
    @abstractmethod
    def n_seeds(self) -> int: ...

    @abstractmethod
    def diffused(self, seeds: Lists) -> Scores: ...

    def scores(self, diffused: Array) -> Array:
        """Of rows in their plain order, from what has diffused to each."""
        return diffused

    def seeds_for(self, given: Lists, rows: RowSource, points: Array | None) -> Lists:
        """Where candidates come from elsewhere."""
        return given.first(self.n_seeds)

    def most_queries(self, wanted: Wanted) -> int:
        if wanted.limit <= self.head and not wanted.group_by:
            return UNLIMITED
        return 4 * BLOCK_NUMBERS // min(_NODES_A_HIT[-1] * wanted.limit, self.index.settings.nodes)

    def reorder(self, given: Neighbours, rows: RowSource, points: Array | None) -> Neighbours:
        lists = self.lists(rows, given)
        diffused = self.diffused(self.seeds_for(lists, rows, points)).at(lists.nodes)
        return self._ordered(lists, diffused, UNLIMITED)

    def best(self, queries: Queries, wanted: Wanted) -> Neighbours:
        if wanted.limit < UNLIMITED and not wanted.group_by:
            return self._first(queries, wanted.limit, wanted)

        # How deep a list must be to hold enough groups, or all rows within a radius, is not known.
        depth = wanted.limit if wanted.limit < UNLIMITED else self.n_seeds
        waiting, parts = np.arange(len(queries)), []
        while len(waiting):
            found = self._first(queries.take(waiting), depth, wanted)
            is_done = found.counts < depth
            if wanted.group_by:
                groups = queries.rows.groups(found.ids, wanted.group_by)
                found = found.keep(firsts_of_groups(found.queries, groups))
                is_done |= found.counts >= wanted.limit
            parts.append((waiting[is_done], found.take(np.flatnonzero(is_done))))
            waiting, depth = waiting[~is_done], 4 * depth
        return Neighbours.in_order(parts)

    def plain(self, length: int, rows: RowSource) -> Wanted:
        """The plain ranking, under the build's cap on geodesics if it has one."""
        cap = self.index.settings.options.candidates
        if cap is None or rows.buckets or length > rows.longest_shortlist:
            return Wanted(length)
        return Wanted(length, candidates=max(cap, length))

    def lists(self, rows: RowSource, found: Neighbours, *, verified: bool = False) -> Lists:
        """``verified`` reads a row's point, if nothing else shows whether it is still the same."""
        index = self.index
        built = index.rows_of(rows.ids(found.ids))
        if rows.has_stamps or verified:
            known = np.flatnonzero(built >= 0)
            marks = index.array("stamps")[built[known]], index.array("digests")[built[known]]
            built[known[rows.have_moved(found.ids[known], *marks)]] = -1
        nodes = np.where(built >= 0, index.array("node_of_row")[built], -1)
        distances = found.table(found.distances, np.inf)
        return Lists(found.table(found.ids), found.table(nodes), distances, found.n_geodesics)

    def _first(self, queries: Queries, depth: int, wanted: Wanted) -> Neighbours:
        """The first ``depth`` rows of an order that does not depend on ``depth``."""
        if wanted.candidates:
            plain = Wanted(wanted.candidates, candidates=wanted.candidates)
        else:
            plain = self.plain(max(depth, self.n_seeds), queries.rows)
        lists = self.lists(queries.rows, queries.nearest(plain))

        with telemetry.stage("ranking"):
            scores = self.diffused(lists.first(self.n_seeds))
            diffused = scores.at(lists.nodes)
        lists = lists._replace(slots=np.where(lists.distances <= wanted.radius, lists.slots, -1))
        # A plain ranking that has run out holds every row that there is.
        has_more = (lists.slots >= 0).sum(axis=1) == plain.limit
        if depth > self.head and not wanted.candidates and has_more.any():
            for nodes_a_hit in _NODES_A_HIT:
                nodes, top_scores = scores.top(nodes_a_hit * (depth + 4))
                is_better = (
                    self._would_enter(lists, diffused, top_scores, depth) & has_more[:, None]
                )
                more = self._rows_on(np.where(is_better, nodes, -1), queries, lists, wanted.radius)
                lists, diffused = lists.plus(more), np.hstack([diffused, scores.at(more.nodes)])
                has_more &= self._would_enter(lists, diffused, top_scores[:, -1:], depth)[:, 0]
                if not has_more.any() or nodes.shape[1] >= self.index.settings.nodes:
                    break
        return self._ordered(lists, diffused, depth)

    def _would_enter(self, lists: Lists, diffused: Array, outside: Array, depth: int) -> Array:
        """Which scores of rows outside the lists beat the last of ``depth`` hits."""
        scores = self.scores(np.hstack([diffused, outside]))
        listed = np.where(lists.nodes >= 0, scores[:, : diffused.shape[1]], 0)
        last = np.partition(listed, -depth, axis=1)[:, [-depth]]
        return np.asarray(scores[:, diffused.shape[1] :] > np.maximum(last, 0))

    def _rows_on(self, nodes: Array, queries: Queries, lists: Lists, radius: float) -> Lists:
        """The rows on a table of nodes that are not listed yet, pass, and have not moved."""
        lines, built = self.index.rows_on(nodes)
        slots = queries.rows.slots(self.index.ids[built])
        listed = pair_keys(np.arange(len(nodes))[:, None], lists.slots)
        is_new = ~np.isin(pair_keys(lines, slots), listed)
        table = as_table(np.bincount(lines[is_new], minlength=len(nodes)), slots[is_new])
        found = queries.among(table, Wanted(UNLIMITED, radius))
        more = self.lists(queries.rows, found, verified=True)
        return more._replace(slots=np.where(more.nodes >= 0, more.slots, -1))

    def _ordered(self, lists: Lists, diffused: Array, depth: int) -> Neighbours:
        is_known = (lists.slots >= 0) & (lists.nodes >= 0)
        scores = np.where(is_known, self.scores(diffused), -np.inf)
        order = np.argsort(-scores, axis=1, kind="stable")
        if self.head and order.shape[1] > self.n_seeds:
            is_seed = (order < self.n_seeds) & np.take_along_axis(is_known, order, 1)
            is_head = is_seed & (is_seed.cumsum(axis=1) <= self.head)
            order = np.take_along_axis(order, np.argsort(~is_head, axis=1, kind="stable"), 1)
        order, scores = keeping_places(order, scores, (lists.slots >= 0) & ~is_known)

        lines, order = np.arange(len(order))[:, None], order[:, :depth]
        slots = lists.slots[lines, order]
        hits = slots >= 0
        return Neighbours(
            ids=slots[hits],
            distances=lists.distances[lines, order][hits],
            counts=hits.sum(axis=1),
            certified=np.zeros(len(order), bool),
            n_geodesics=lists.n_geodesics,
            scores=scores[:, :depth][hits],
        )


def keeping_places(order: Array, scores: Array, is_fixed: Array) -> tuple[Array, Array]:
    """An ``order`` of each line's columns, with the fixed ones put back in their own places.

    The scores along it never rise: a fixed column has the score of the one before it.
    """
    if is_fixed.any():
        movable = order[~np.take_along_axis(is_fixed, order, 1)]
        order = np.tile(np.arange(order.shape[1]), (len(order), 1))
        order[~is_fixed] = movable
        highest = scores.max(axis=1, keepdims=True)
        scores = np.where(is_fixed, np.where(highest > -np.inf, highest, 1), scores)
    return order, np.minimum.accumulate(np.take_along_axis(scores, order, 1), axis=1)
