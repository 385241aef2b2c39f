"""From a plain ranking to one by diffusion, whichever graph that spreads over.

The first rows of the plain ranking are the seeds, from which scores diffuse over the graph. The
rows that the graph knows are ordered by score, and any other keeps its place.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from manifold_milvus import telemetry
from manifold_milvus.arrays import Array
from manifold_milvus.search.groups import best_of_groups
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.queries import Queries
from manifold_milvus.search.request import UNLIMITED, Wanted
from manifold_milvus.search.source import RowSource
from manifold_milvus.spectral.scores import Scores

DEEPENING = 4


class Lists(NamedTuple):
    """Tables with a line of rows for each query. A row that the graph does not know has no node."""

    slots: Array
    nodes: Array
    distances: Array
    n_geodesics: Array

    def first(self, count: int) -> "Lists":
        slots, nodes, distances = (table[:, :count] for table in self[:3])
        return Lists(slots, nodes, distances, self.n_geodesics)

    def take(self, queries: Array) -> "Lists":
        return Lists(*(table[queries] for table in self))

    def plus(self, more: "Lists") -> "Lists":
        slots, nodes, distances = map(np.hstack, zip(self[:3], more[:3], strict=True))
        return Lists(slots, nodes, distances, self.n_geodesics + more.n_geodesics)

    def hits(self, order: Array, scores: Array) -> Neighbours:
        """The rows in these columns, which have these scores. The column −1 has none."""
        lines = np.arange(len(order))[:, None]
        slots = self.slots[lines, order]
        is_hit = (order >= 0) & (slots >= 0)
        return Neighbours(
            ids=slots[is_hit],
            distances=self.distances[lines, order][is_hit],
            counts=is_hit.sum(axis=1),
            certified=np.zeros(len(order), bool),
            n_geodesics=self.n_geodesics,
            scores=scores[is_hit],
        )


class GraphRanking(ABC):
    """A ``Ranking``. Its first ``head`` hits come from the seeds, so they need no other row."""

    head, needs_queries = 0, True
    n_seeds: int

    @abstractmethod
    def lists(self, rows: RowSource, found: Neighbours) -> Lists: ...

    @abstractmethod
    def diffused(self, rows: RowSource, seeds: Lists) -> Scores: ...

    def scores(self, diffused: Array) -> Array:
        """Of rows in their plain order, from what has diffused to each."""
        return diffused

    def plain(self, length: int, rows: RowSource) -> Wanted:
        return Wanted(length)

    def plain_ranking(self, queries: Queries, depth: int, wanted: Wanted) -> Neighbours:
        return queries.nearest(self.plain(max(depth, self.n_seeds), queries.rows))

    def with_further_rows(
        self, lists: Lists, scores: Scores, queries: Queries, depth: int, wanted: Wanted
    ) -> tuple[Lists, Array]:
        """With any rows that only the graph leads to, and what has diffused to each row."""
        return lists, scores.at(lists.nodes)

    def best(self, queries: Queries, wanted: Wanted, depth: int | None = None) -> Neighbours:
        depth = depth or (wanted.limit if wanted.limit < UNLIMITED else self.n_seeds)
        if wanted.candidates:
            plain = queries.nearest(Wanted(wanted.candidates, candidates=wanted.candidates))
        else:
            plain = self.plain_ranking(queries, depth, wanted)
        return self.best_of(self.lists(queries.rows, plain), queries, wanted, depth)

    def best_of(self, lists: Lists, queries: Queries, wanted: Wanted, depth: int) -> Neighbours:
        """From the first ``depth`` rows of an order that does not depend on ``depth``."""
        with telemetry.stage("ranking"):
            scores = self.diffused(queries.rows, lists.first(self.n_seeds))
        lists = lists._replace(slots=np.where(lists.distances > wanted.radius, -1, lists.slots))
        lists, diffused = self.with_further_rows(lists, scores, queries, depth, wanted)
        found = self.hits(lists, diffused, queries.rows, wanted.group_by, depth)
        found = queries.measured(found.between(0, wanted.limit))

        # How deep a list must be to hold enough groups, or all rows within a radius, is not known.
        goes_on = ((lists.slots >= 0).sum(axis=1) >= depth) & (found.counts < wanted.limit)
        return queries.redone(
            found, goes_on, lambda some: self.best(some, wanted, DEEPENING * depth)
        )

    def hits(
        self, lists: Lists, diffused: Array, rows: RowSource, group_by: str | None, depth: int
    ) -> Neighbours:
        order, scores = self.ordered(lists, diffused)
        found = lists.hits(order[:, :depth], scores[:, :depth])
        return best_of_groups(found, rows, group_by)

    def ordered(self, lists: Lists, diffused: Array) -> tuple[Array, Array]:
        """Each line's columns, best first, and their scores."""
        is_known = (lists.slots >= 0) & (lists.nodes >= 0)
        scores = np.where(is_known, self.scores(diffused), -np.inf)
        order = np.argsort(-scores, axis=1, kind="stable")
        if self.head and order.shape[1] > self.n_seeds:
            is_seed = (order < self.n_seeds) & np.take_along_axis(is_known, order, 1)
            is_head = is_seed & (is_seed.cumsum(axis=1) <= self.head)
            order = np.take_along_axis(order, np.argsort(~is_head, axis=1, kind="stable"), 1)
        return keeping_places(order, scores, (lists.slots >= 0) & ~is_known)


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
