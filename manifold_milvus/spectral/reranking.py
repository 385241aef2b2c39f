"""What ``rerank="spectral"`` does with the scores of either graph.

It starts from a ranking, and keeps that in the score. With i a row's rank from 1, the seeds weigh
y = i^−decay, and score = F / (1 + ln i)², where F is y diffused.
"""

import numpy as np

from manifold_milvus.arrays import Array, norms
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.queries import Queries
from manifold_milvus.search.request import UNLIMITED, Wanted
from manifold_milvus.search.source import RowSource
from manifold_milvus.spectral.local import vectors_of
from manifold_milvus.spectral.ranking import DEEPENING, GraphRanking, Lists, keeping_places

# Of a ranking from elsewhere, so many rows are looked at. They cost no search.
GIVEN_ROWS = 100
_TOP = 10
# The rank that counts for every row after the seeds.
_FAR_RANK = 100


class SpectralRanking(GraphRanking):
    head, needs_queries = _TOP, False
    # How quickly the seeds' weights fall, and how strongly the plain ranking holds.
    decay, strength = 1.5, 1.0

    def seed_weights(self, seeds: Lists) -> Array:
        """y, with a weight for each column."""
        return np.arange(1, seeds.nodes.shape[1] + 1) ** -self.decay

    def scores(self, diffused: Array) -> Array:
        ranks = np.arange(1, diffused.shape[1] + 1)
        ranks[self.n_seeds :] = _FAR_RANK
        peaks = diffused[:, : self.n_seeds].max(axis=1, keepdims=True, initial=1e-30)
        return np.asarray(
            np.maximum(diffused, 0) / peaks / (1 + self.strength * np.log(ranks)) ** 2
        )

    def plain_ranking(self, queries: Queries, depth: int, wanted: Wanted) -> Neighbours:
        """The collection's own, as far as that agrees with a radius.

        An index may give other first rows when it is asked for more, and pages would then overlap.
        So its list grows in fixed steps, each of which only adds rows.
        """
        rows = queries.rows
        is_as_indexed = rows.has_own_ranking and wanted.radius == np.inf
        if rows.exact and not is_as_indexed:
            return super().plain_ranking(queries, depth, wanted)

        def first(length: int) -> Neighbours:
            if is_as_indexed:
                return queries.as_indexed(length)
            return queries.roughly_nearest(self.plain(length, rows))

        rows.expect_seeds()
        length = self.n_seeds
        found = first(length)
        while length < depth and found.counts.max() >= length:
            length *= DEEPENING
            found = found.followed_by(first(length))
        return found.between(0, max(depth, self.n_seeds))

    def reorder(
        self, given: Neighbours, rows: RowSource, points: Array | None, wanted: Wanted
    ) -> Neighbours:
        return self.reordered(self.lists(rows, given), rows, wanted)

    def reordered(self, lists: Lists, rows: RowSource, wanted: Wanted) -> Neighbours:
        diffused = self.diffused(rows, lists.first(self.n_seeds)).at(lists.nodes)
        keyword_hits = _keyword_hits(lists, rows)
        return self.hits(lists, diffused, rows, wanted.group_by, UNLIMITED, keyword_hits)

    def hits(
        self,
        lists: Lists,
        diffused: Array,
        rows: RowSource,
        group_by: str | None,
        depth: int,
        must_not_fall: Array | None = None,
    ) -> Neighbours:
        order, scores = self.ordered(lists, diffused)
        if must_not_fall is None:
            must_not_fall = np.zeros(order.shape, bool)
        else:
            is_unknown = (lists.slots >= 0) & (lists.nodes < 0)
            order = _without_falls(order, must_not_fall | is_unknown)
        if not group_by:
            return lists.hits(order[:, :depth], scores[:, :depth])

        # A group's score is the sum over its seeds, so none of those is cut off.
        is_cut = (order >= self.n_seeds) & (np.arange(order.shape[1]) >= depth)
        order, scores = np.where(is_cut, -1, order), np.where(order < self.n_seeds, scores, 0)
        return self._by_group(lists, order, scores, must_not_fall, rows, group_by)

    def _by_group(
        self,
        lists: Lists,
        order: Array,
        scores: Array,
        must_not_fall: Array,
        rows: RowSource,
        key: str,
    ) -> Neighbours:
        """Each group's best row, with the sum of its rows' scores."""
        groups = np.full(lists.slots.shape, -1)
        groups[lists.slots >= 0] = rows.groups(lists.slots[lists.slots >= 0], key)
        shown, sums = np.full(order.shape, -1), np.full(order.shape, -np.inf)
        is_held = np.zeros(order.shape, bool)
        for line, group_of in enumerate(groups.tolist()):
            ranked = [column for column in order[line].tolist() if column >= 0]
            seeds = [column for column in ranked if column < self.n_seeds]
            # Groups stand in their given order, and those without a seed follow in the new one.
            places: dict[int, int] = {}
            for column in (*sorted(seeds), *ranked):
                if group_of[column] >= 0:
                    places.setdefault(group_of[column], len(places))
            sums[line, : len(places)] = 0
            score_of = dict(zip(order[line].tolist(), scores[line].tolist(), strict=True))
            for column in reversed(dict.fromkeys((*seeds, *ranked))):
                if (place := places.get(group_of[column])) is not None:
                    shown[line, place] = column
                    sums[line, place] += score_of[column]
                    is_held[line, place] |= must_not_fall[line, column]

        ranking = np.argsort(-sums, axis=1, kind="stable")
        sums = np.take_along_axis(sums, ranking, 1)
        shown = np.take_along_axis(shown, _without_falls(ranking, is_held), 1)
        return lists.hits(shown, sums / sums[:, :1].clip(1))


def _keyword_hits(lists: Lists, rows: RowSource) -> Array:
    """Marks the rows of the top ten that lie in the half of the candidates further from the query.

    Something other than the vector has found them, and a graph knows nothing about that.
    """
    slots, distances = lists.slots[:, :GIVEN_ROWS], lists.distances[:, :GIVEN_ROWS]
    given_ranks = np.arange(slots.shape[1])
    if np.isnan(distances).any():  # there are no queries, so a mean of the first hits stands in
        vectors, is_there = vectors_of(rows, slots)
        weights = is_there / np.sqrt(given_ranks + 1)
        means = np.einsum("qr,qrd->qd", weights, vectors) / weights.sum(1, keepdims=True).clip(1)
        distances = np.where(is_there, norms(vectors - means[:, None]), np.inf)
    ranks = np.argsort(np.argsort(distances, axis=1, kind="stable"), axis=1)
    is_far = (2 * ranks >= (slots >= 0).sum(axis=1, keepdims=True)) & (ranks > given_ranks)
    marks = np.zeros(lists.slots.shape, bool)
    marks[:, :_TOP] = (is_far & (slots >= 0))[:, :_TOP]
    return marks


def _without_falls(order: Array, must_not_fall: Array) -> Array:
    """Each marked column that would come later than its own place is held there."""
    columns, is_held, held = np.arange(order.shape[1]), np.zeros(order.shape, bool), order
    while (falls := must_not_fall & (np.argsort(held, axis=1) > columns)).any():
        is_held |= falls
        held, _ = keeping_places(order, np.zeros(order.shape), is_held)
    return held
