"""The best rows found so far for each query of a batch."""

import numpy as np

from manifold_milvus import telemetry
from manifold_milvus.arrays import Array
from manifold_milvus.kernels.dispatch import call, compiled
from manifold_milvus.manifolds import Manifold
from manifold_milvus.search.neighbours import Neighbours, sortable
from manifold_milvus.search.source import Request, RowSource


class TopK:
    """Computes geodesics, keeps each query's ``limit`` best, and breaks ties by id.

    ``bound`` is the distance that a row must not exceed to enter a query's result. Tables have a
    row a query, and are padded with the slot −1 and an infinite distance.
    """

    def __init__(
        self, manifold: Manifold, points: Array, source: RowSource, request: Request
    ) -> None:
        self._manifold, self._points, self._source, self._request = (
            manifold,
            points,
            source,
            request,
        )
        count = len(points)
        self._slots, self._distances = np.empty((count, 0), int), np.empty((count, 0))
        self._lowest_doubt: Array | None = None
        self.bound = np.full(count, request.radius)
        self.n_geodesics = np.zeros(count, int)

    @property
    def full(self) -> Array:
        if self._slots.shape[1] < self._request.limit:
            return np.zeros(len(self.bound), bool)
        return np.asarray(self._slots[:, -1] >= 0)

    def measure(self, queries: Array, slots: Array) -> Array:
        """Let each slot compete for a place in its query's result, and return the distances."""
        with telemetry.stage("geodesics"):
            distances = self._geodesics(queries, slots)
        self._merge(queries, slots, distances)
        return distances

    def outranked(self, queries: Array, slots: Array) -> Array:
        """Once all hits are copies of the query, only a row with a lower id can displace one."""
        marks = (self.full & (self.bound == 0))[queries]
        if marks.any():
            marks[marks] = self._source.ids(slots[marks]) > self._source.ids(
                self._slots[queries[marks], -1]
            )
        return np.asarray(marks)

    def neighbours(self, complete: Array) -> Neighbours:
        """The result. ``complete`` marks the queries for which no unmeasured row can win."""
        if (doubt := self._lowest_doubt) is not None:
            complete = complete & (
                (doubt > self.bound) | (doubt == np.inf) | (self.full & (self.bound == 0))
            )
        hits = self._slots >= 0
        ids = self._source.ids(self._slots[hits])
        return Neighbours(ids, self._distances[hits], hits.sum(axis=1), complete, self.n_geodesics)

    def _geodesics(self, queries: Array, slots: Array) -> Array:
        """Infinite for a row that is gone."""
        distances, manifold = np.empty(len(slots)), self._manifold
        distances.fill(np.inf)
        for places, points, rows in self._source.points(slots):
            asking = queries[places]
            pairs = (self._points, asking, points, rows)
            distances[places] = found = manifold.pair_distances(*pairs)
            floors = manifold.proved_floors(*pairs, found)
            if floors is not found or np.count_nonzero(found >= 0) < len(found):
                self._note_doubts(asking, floors, found)
                distances[places[~(found >= 0)]] = np.inf
            self.n_geodesics += np.bincount(asking, minlength=len(self.bound))
        return distances

    def _note_doubts(self, queries: Array, floors: Array, found: Array) -> None:
        if self._lowest_doubt is None:
            self._lowest_doubt = np.full(len(self.bound), np.inf)
        floors = np.where(floors >= 0, floors, 0)  # NaN could stand for any distance
        doubtful = ~((floors >= found) & (found >= 0))
        np.minimum.at(self._lowest_doubt, queries[doubtful], floors[doubtful])

    def _merge(self, queries: Array, slots: Array, distances: Array) -> None:
        held = self._slots, self._distances, self.bound
        slots, distances, has_ties = call(
            compiled("bookkeeping").merged, *held, queries, slots, distances
        )
        if not slots.shape[1]:
            return
        if has_ties:
            slots, distances = self._in_order(slots, distances)
        if self._request.grouped:
            slots, distances = self._in_order(*self._first_of_each_group(slots, distances))
        width = limit = self._request.limit
        if slots.shape[1] < limit:  # without a limit, padding would pile up
            width = int((slots >= 0).sum(axis=1).max())
        else:
            self.bound = np.minimum(self.bound, distances[:, limit - 1])
        self._slots, self._distances = slots[:, :width].copy(), distances[:, :width].copy()

    def _in_order(self, slots: Array, distances: Array) -> tuple[Array, Array]:
        order = np.lexsort((sortable(self._source.ids(slots)), distances))
        return np.take_along_axis(slots, order, 1), np.take_along_axis(distances, order, 1)

    def _first_of_each_group(self, slots: Array, distances: Array) -> tuple[Array, Array]:
        rows, columns = np.nonzero(slots >= 0)
        groups = self._source.groups(slots[rows, columns])
        first = np.unique((rows << 40) + groups, return_index=True)[1]
        first = first[groups[first] >= 0]
        kept = np.zeros(slots.shape, bool)
        kept[rows[first], columns[first]] = True
        return np.where(kept, slots, -1), np.where(kept, distances, np.inf)
