"""Ranking over a build's graph. A long list also takes in rows that only the graph leads to."""

import numpy as np

from manifold_milvus.arrays import BLOCK_NUMBERS, Array, pair_keys
from manifold_milvus.search.neighbours import Neighbours, as_table
from manifold_milvus.search.queries import Queries
from manifold_milvus.search.request import UNLIMITED, Wanted
from manifold_milvus.search.source import RowSource
from manifold_milvus.spectral.index import SpectralIndex
from manifold_milvus.spectral.ranking import GraphRanking, Lists
from manifold_milvus.spectral.scores import Scores

# For each hit, so many of the graph's best nodes are tried in turn, until enough pass the filter.
_NODES_A_HIT = (1, 8, 64)


class BuiltRanking(GraphRanking):
    def __init__(self, index: SpectralIndex) -> None:
        self.index = index

    def most_queries(self, wanted: Wanted) -> int:
        if wanted.limit <= self.head and not wanted.group_by:
            return UNLIMITED
        return 4 * BLOCK_NUMBERS // min(_NODES_A_HIT[-1] * wanted.limit, self.index.settings.nodes)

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

    def with_further_rows(
        self, lists: Lists, scores: Scores, queries: Queries, depth: int, wanted: Wanted
    ) -> tuple[Lists, Array]:
        diffused = scores.at(lists.nodes)
        if depth <= self.head or wanted.candidates:
            return lists, diffused
        # A plain ranking that has run out holds every row that there is.
        has_more = (lists.slots >= 0).sum(axis=1) == max(depth, self.n_seeds)
        for nodes_a_hit in _NODES_A_HIT:
            if not has_more.any():
                break
            nodes, top_scores = scores.top(nodes_a_hit * (depth + 4))
            is_better = self._would_enter(lists, diffused, top_scores, depth) & has_more[:, None]
            more = self._rows_on(np.where(is_better, nodes, -1), queries, lists, wanted.radius)
            lists, diffused = lists.plus(more), np.hstack([diffused, scores.at(more.nodes)])
            has_more &= self._would_enter(lists, diffused, top_scores[:, -1:], depth)[:, 0]
            has_more &= nodes.shape[1] < self.index.settings.nodes
        return lists, diffused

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
