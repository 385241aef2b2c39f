"""The best rows found so far for each query of a batch."""

import numpy as np

from manifold_milvus import deadlines, telemetry
from manifold_milvus.arrays import Array, all_true
from manifold_milvus.kernels.dispatch import call, compiled
from manifold_milvus.search.groups import firsts_of_groups
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.request import Wanted
from manifold_milvus.search.source import RowSource


class TopK:
    """Computes geodesics, keeps each query's ``limit`` best, and breaks ties by id.

    ``bounds`` are the distances that a row must not exceed to enter a query's result. Tables have
    a line for each query, and are padded with the slot −1 and an infinite distance.
    """

    def __init__(self, rows: RowSource, points: Array, wanted: Wanted) -> None:
        self._rows, self._points, self._wanted = rows, points, wanted
        self._slots = np.empty((len(points), 0), int)
        self._distances = np.empty((len(points), 0))
        # Where a distance is only an upper bound, the lowest that it might truly be.
        self._lowest_doubts: Array | None = None
        self.n_geodesics = np.zeros(len(points), int)
        self.bounds = np.full(len(points), wanted.radius)

    @property
    def has_hits(self) -> bool:
        return self._slots.shape[1] > 0

    @property
    def is_full(self) -> Array:
        if self._slots.shape[1] < self._wanted.limit:
            return np.zeros(len(self.bounds), bool)
        return np.asarray(self._slots[:, -1] >= 0)

    def measure(self, queries: Array, slots: Array) -> Array:
        """Let each slot compete for a place in its query's result, and return the distances.

        A distance is infinite if its row is gone, or could not win.
        """
        if not all_true(self.bounds):  # some query may have only copies
            hopeful, distances = ~self.cannot_displace(queries, slots), np.full(len(slots), np.inf)
            distances[hopeful] = self.geodesics(queries[hopeful], slots[hopeful])
        else:
            distances = self.geodesics(queries, slots)
        self.enter(queries, slots, distances)
        return distances

    def enter(self, queries: Array, slots: Array, distances: Array) -> None:
        held = self._slots, self._distances, self.bounds
        merge = compiled("bookkeeping").merged
        entering = np.ascontiguousarray(queries), slots, distances  # nonzero() gives strided ones
        slots, distances, has_ties = call(merge, *held, *entering)
        if not slots.shape[1]:
            return
        if has_ties:
            slots, distances = self._in_order(slots, distances)
        if key := self._wanted.group_by:
            slots, distances = self._in_order(*self._one_for_each_group(slots, distances, key))

        width = self._wanted.limit
        if slots.shape[1] >= width:
            self.bounds = np.minimum(self.bounds, distances[:, width - 1])
        else:  # without a limit, padding would pile up
            width = int((slots >= 0).sum(axis=1).max())
        self._slots = np.ascontiguousarray(slots[:, :width])
        self._distances = np.ascontiguousarray(distances[:, :width])

    def cannot_displace(self, queries: Array, slots: Array) -> Array:
        """Once all hits are copies of the query, only a row with a lower id can displace one."""
        marks = self._has_only_copies[queries]
        if marks.any():
            last_ids = self._rows.ids(self._slots[queries[marks], -1])
            marks[marks] = self._rows.ids(slots[marks]) > last_ids
        return np.asarray(marks)

    def neighbours(self, settled: Array | bool) -> Neighbours:
        """With slots for ids. ``settled`` marks the queries for which no other row can win."""
        certified = np.empty(len(self.bounds), bool)
        certified[:] = settled
        if (doubts := self._lowest_doubts) is not None:
            certified &= (doubts > self.bounds) | (doubts == np.inf) | self._has_only_copies
        hits = self._slots >= 0
        counts = np.bincount(hits.nonzero()[0], minlength=len(hits))
        return Neighbours(
            self._slots[hits], self._distances[hits], counts, certified, self.n_geodesics
        )

    @property
    def _has_only_copies(self) -> Array:
        return np.asarray(self.is_full & (self.bounds == 0))

    def geodesics(self, queries: Array, slots: Array) -> Array:
        manifold, distances = self._rows.adapter.manifold, np.full(len(slots), np.inf)
        with telemetry.stage("geodesics"):
            for places, points, rows in self._rows.points(slots):
                deadlines.check()
                asking = queries[places]
                pairs = (self._points, asking, points, rows)
                measured = manifold.pair_distances(*pairs)
                floors = manifold.proved_floors(*pairs, measured)
                # A manifold without doubts returns the very array that it was given.
                if floors is not measured or not all_true(measured >= 0):
                    self._note_doubts(asking, floors, measured)
                    measured = np.where(measured >= 0, measured, np.inf)
                distances[places] = measured
                self.n_geodesics += np.bincount(asking, minlength=len(self.bounds))
        return distances

    def _note_doubts(self, queries: Array, floors: Array, found: Array) -> None:
        if self._lowest_doubts is None:
            self._lowest_doubts = np.full(len(self.bounds), np.inf)
        floors = np.where(floors >= 0, floors, 0)  # NaN could stand for any distance
        is_sure = (floors >= found) & (found >= 0)
        np.minimum.at(self._lowest_doubts, queries[~is_sure], floors[~is_sure])

    def _in_order(self, slots: Array, distances: Array) -> tuple[Array, Array]:
        ids = self._rows.ids(slots)
        if ids.dtype == object:  # lexsort takes only numbers
            ids = np.unique(ids, return_inverse=True)[1].reshape(ids.shape)
        order = np.lexsort((ids, distances))
        return np.take_along_axis(slots, order, 1), np.take_along_axis(distances, order, 1)

    def _one_for_each_group(self, slots: Array, distances: Array, key: str) -> tuple[Array, Array]:
        kept = slots >= 0
        kept[kept] = firsts_of_groups(np.nonzero(kept)[0], self._rows.groups(slots[kept], key))
        return np.where(kept, slots, -1), np.where(kept, distances, np.inf)
