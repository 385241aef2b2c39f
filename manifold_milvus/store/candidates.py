"""A collection as a source of candidates, for one batch of queries."""

from collections.abc import Iterator, Mapping
from itertools import repeat

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array, Id, spans
from manifold_milvus.engine import Columns, Scope, VectorQuery, take
from manifold_milvus.filters.tree import Contains, Key
from manifold_milvus.records.ids import ID
from manifold_milvus.records.projection import Projection
from manifold_milvus.search.source import Groups, PointGroup
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.layout import BUCKETS, STAMP
from manifold_milvus.store.point_cache import PointCache
from manifold_milvus.store.versions import UNKNOWN

_SEARCH_CACHE_BYTES = 128 * 2**20
# While the cache is cold, points come with the hits if that costs less than a second request:
# small points, which are cheap even when queries share them, or a small reply.
_COLD_MISS_RATE = 0.1
_SMALL_POINT_BYTES = 1024
_SMALL_REPLY_BYTES = 2**18
_KEYS_A_REQUEST = 2048


class StoredRows:
    """A ``RowSource`` that fetches and decodes each point once, always under the scope's filter."""

    def __init__(
        self,
        collection: Collection,
        scope: Scope,
        efforts: Mapping[str, float] | None = None,
        group_by: str | None = None,
    ) -> None:
        self.collection, self.scope, self._efforts = collection, scope, efforts or {}
        self.exact = collection.is_exact
        self.longest_shortlist = collection.engine.capabilities.most_hits
        self._layout, self._memory = collection.layout, collection.memory
        self._slots: dict[Id, int] = {}
        self._ids = collection.as_ids(())
        # The stamp that the engine last gave for each slot.
        self._stamps = np.empty(0, np.int64)
        self._buckets: dict[Id, list[int]] = {}
        self._group_by, self._groups = group_by, Groups()
        self._group_of: dict[Id, int] = {}
        # Without stamps, a point can be trusted only for the length of this search.
        is_shared = collection.stamp_fields and self._memory.points.most_bytes
        self._cache = self._memory.points if is_shared else PointCache(_SEARCH_CACHE_BYTES)

    def slots(self, ids: Array) -> Array:
        known, keys = self._slots, ids.tolist()
        if new := [id_ for id_ in dict.fromkeys(keys) if id_ not in known]:
            known.update(zip(new, range(len(known), len(known) + len(new)), strict=True))
            self._ids = np.concatenate([self._ids, self.collection.as_ids(new)])
            self._stamps = np.concatenate([self._stamps, np.full(len(new), UNKNOWN)])
        return np.fromiter(map(known.__getitem__, keys), int, len(keys))

    def ids(self, slots: Array) -> Array:
        return np.asarray(self._ids[slots])

    def are_unchanged(self, rows: Columns) -> Array:
        """Which of some rows that were read later are still as this search saw them."""
        slots = self.slots(rows[ID])
        return np.asarray((self._stamps[slots] == rows[STAMP]) | (self._stamps[slots] == UNKNOWN))

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        collection, layout = self.collection, self._layout
        small = layout.point_bytes <= _SMALL_POINT_BYTES and count <= 256
        small |= len(vectors) * count * layout.point_bytes <= _SMALL_REPLY_BYTES
        is_cold = self._cache is not self._memory.points or self._memory.miss_rate > _COLD_MISS_RATE
        with_points = small and is_cold and collection.engine.capabilities.shared
        query = VectorQuery(
            collection.vector_index,
            layout.query_vectors(vectors),
            count,
            collection.index.search_params(count, self._efforts, collection.engine.capabilities),
            [*collection.stamp_fields, *(layout.fields.points if with_points else ())],
        )
        hits = collection.engine.search(self.scope, query)
        found = self._noted(hits.columns)
        if len(found):
            first = np.unique(found, return_index=True)[1]
            missing = first[self._cached(found[first])[1] < 0]
            self._memory.miss_rate += (len(missing) / len(first) - self._memory.miss_rate) / 2
            if with_points:
                self._decoded(take(hits.columns, missing))
        filled = np.arange(count) < hits.counts[:, None]
        slots, scores = np.full(filled.shape, -1), np.zeros(filled.shape)
        slots[filled], scores[filled] = found, hits.scores
        return slots, np.where(filled, layout.squared_distances(vectors, scores), np.inf)

    def scan(self) -> Iterator[Array]:
        ids, stamps = self.collection.versions(self.scope)
        slots = self._noted({ID: ids, STAMP: stamps})
        return (slots[page] for page in spans(len(slots), self.collection.rows_per_page))

    def points(self, slots: Array) -> Iterator[PointGroup]:
        """Cached points first, then a page at a time, with the next page on its way."""
        points, rows = self._cached(slots)
        if (cached := rows >= 0).all():
            yield PointGroup(np.arange(len(slots)), points, rows)
            return
        if cached.any():
            yield PointGroup(np.flatnonzero(cached), points, rows[cached])
        missing = self.ids(np.unique(slots[~cached]))
        for page in self.collection.pages(Projection(point=True), self.scope, ids=missing):
            found, points = self._decoded(page)
            place = np.full(len(self._ids), -1)
            place[found] = np.arange(len(found))
            here = np.flatnonzero(place[slots] >= 0)
            yield PointGroup(here, points, place[slots[here]])

    def groups(self, slots: Array) -> Array:
        assert self._group_by is not None
        ids = self.ids(slots).tolist()
        unknown = self.collection.as_ids({id_ for id_ in ids if id_ not in self._group_of})
        rows = self.collection.fetch(unknown, Projection(keys=(self._group_by,)), self.scope)
        values = (row.get(self._group_by) for row in self._layout.metadata(rows))
        self._group_of.update(zip(rows[ID].tolist(), map(self._groups.number, values), strict=True))
        return np.fromiter(map(self._group_of.get, ids, repeat(-1)), int, len(ids))

    def bucket_members(self, keys: Array) -> tuple[Array, Array]:
        """Each query, given by its row of bucket keys, paired with the slots that share one."""
        distinct, columns = np.unique(keys, return_inverse=True)
        collection, found = self.collection, self._buckets
        step = _KEYS_A_REQUEST if collection.engine.capabilities.shared else len(distinct)
        for part in spans(len(distinct), step):
            sharing = self.scope.where(
                Contains(Key(BUCKETS), False, tuple(distinct[part].tolist()))
            )
            rows = collection.engine.scan(sharing, [BUCKETS, *collection.stamp_fields])
            self._noted(rows)
            found.update(zip(rows[ID].tolist(), rows[BUCKETS], strict=True))
        stored = np.array(list(found.values()), np.int64).reshape(len(found), keys.shape[1])
        places = np.searchsorted(distinct, stored).clip(max=len(distinct) - 1)
        asked = _incidence(columns.reshape(keys.shape), np.ones(keys.shape, bool), len(distinct))
        held = _incidence(places, distinct[places] == stored, len(distinct))
        owners, members = (asked @ held.T).nonzero()
        return owners.astype(int), self.slots(collection.as_ids(found))[members]

    def _noted(self, rows: Columns) -> Array:
        slots = self.slots(rows[ID])
        if self.collection.stamp_fields:
            self._stamps[slots] = rows[STAMP]
        return slots

    def _cached(self, slots: Array) -> tuple[Array, Array]:
        ids = self.ids(slots).tolist()
        return self._cache.find(self.collection.checksum, ids, self._stamps[slots])

    def _decoded(self, rows: Columns) -> tuple[Array, Array]:
        """The slots and canonical points of some rows, which go into the cache."""
        slots = self._noted(rows)
        points = self._layout.manifold.canonical(self._layout.points(rows))
        self._cache.add(self.collection.checksum, rows[ID].tolist(), self._stamps[slots], points)
        return slots, points


def _incidence(columns: Array, present: Array, width: int) -> sparse.csr_array:
    rows = np.nonzero(present)[0]
    return sparse.csr_array(
        (np.ones(len(rows), bool), (rows, columns[present])), (len(columns), width)
    )
