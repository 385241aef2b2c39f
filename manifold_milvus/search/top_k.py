"""The best rows found so far for each query of a batch."""

import numpy as np

from manifold_milvus.arrays import Array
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

    def measure(self, queries: Array, slots: Array, wanted: Array) -> Array:
        """Let the ``wanted`` entries of a table of slots compete, and return their distances."""
        if not self.bound.all():
            wanted = wanted & ~self.outranked(queries, slots)
        rows, columns = wanted.nonzero()
        table = np.full(slots.shape, np.inf)
        table[rows, columns] = self._geodesics(queries[rows], slots[rows, columns])
        entering = table <= np.minimum(self.bound[queries], _FINITE)[:, None]
        if entering.any():
            self._merge(queries, np.where(entering, slots, -1), np.where(entering, table, np.inf))
        return table

    def outranked(self, queries: Array, slots: Array) -> Array:
        """Once all hits are copies of the query, only a row with a lower id can displace one."""
        marks = np.zeros(slots.shape, bool)
        settled = np.flatnonzero((self.full & (self.bound == 0))[queries])
        if len(settled):
            last = self._source.ids(self._slots[queries[settled], -1:])
            marks[settled] = self._source.ids(slots[settled]) > last
        return marks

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
        """Infinite for a row that is gone, or that a cheaper bound rules out."""
        distances, manifold = np.full(len(slots), np.inf), self._manifold
        for places, points, rows in self._source.points(slots) if len(slots) else ():
            asking = queries[places]
            if self._slots.shape[1] >= self._request.limit:
                floors = manifold.quick_floors(self._points, asking, points, rows)
                if floors is not None:
                    hopeful = ~(floors > self.bound[asking])
                    places, asking, rows = places[hopeful], asking[hopeful], rows[hopeful]
            pairs = (self._points, asking, points, rows)
            distances[places] = found = manifold.pair_distances(*pairs)
            floors = manifold.proved_floors(*pairs, found)
            if floors is not found or not found.min(initial=0) >= 0:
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
        held, limit = self._slots.shape[1], self._request.limit
        if held:
            slots = np.concatenate([self._slots[queries], slots], axis=1)
            distances = np.concatenate([self._distances[queries], distances], axis=1)
        slots, distances = self._in_order(slots, distances)
        if self._request.grouped:
            slots, distances = self._in_order(*self._first_of_each_group(slots, distances))
        width = min(limit, slots.shape[1])
        if held < width < limit:  # without a limit, tables would grow with every candidate
            width = max(held, int((slots >= 0).sum(axis=1).max()))
        if len(queries) == len(self.bound):
            self._slots, self._distances = slots[:, :width], distances[:, :width]
        else:
            if width > held:
                padding = (0, 0), (0, width - held)
                self._slots = np.pad(self._slots, padding, constant_values=-1)
                self._distances = np.pad(self._distances, padding, constant_values=np.inf)
            self._slots[queries], self._distances[queries] = slots[:, :width], distances[:, :width]
        if width == limit:
            self.bound = np.minimum(self.bound, self._distances[:, -1])

    def _in_order(self, slots: Array, distances: Array) -> tuple[Array, Array]:
        starts = np.arange(0, slots.size, slots.shape[1])[:, None]
        order = distances.argsort(axis=1) + starts
        slots, distances = slots.take(order), distances.take(order)
        tied = (distances[:, 1:] == distances[:, :-1]) & (slots[:, 1:] >= 0)
        if tied.any():
            rows = np.flatnonzero(tied.any(axis=1))
            order = np.lexsort((sortable(self._source.ids(slots[rows])), distances[rows]))
            slots[rows] = np.take_along_axis(slots[rows], order, 1)
        return slots, distances

    def _first_of_each_group(self, slots: Array, distances: Array) -> tuple[Array, Array]:
        rows, columns = np.nonzero(slots >= 0)
        groups = self._source.groups(slots[rows, columns])
        first = np.unique((rows << 40) + groups, return_index=True)[1]
        first = first[groups[first] >= 0]
        kept = np.zeros(slots.shape, bool)
        kept[rows[first], columns[first]] = True
        return np.where(kept, slots, -1), np.where(kept, distances, np.inf)


_FINITE = float(np.finfo(float).max)
