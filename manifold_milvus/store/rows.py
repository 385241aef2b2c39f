"""A collection as a source of candidates, for one batch of queries."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import repeat

import numpy as np
import pandas as pd
from scipy import sparse

from manifold_milvus import telemetry
from manifold_milvus.arrays import Array, Id, positions, spans
from manifold_milvus.engine import Scope
from manifold_milvus.errors import StaleError
from manifold_milvus.filters.tree import Contains, Key, one_of
from manifold_milvus.schema import Columns, take
from manifold_milvus.search.ids import ID
from manifold_milvus.search.neighbours import as_table
from manifold_milvus.search.projection import Projection
from manifold_milvus.search.source import Groups, PointGroup
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.layout import BUCKETS, STAMP
from manifold_milvus.store.point_cache import PointCache
from manifold_milvus.store.versions import UNKNOWN

_SEARCH_CACHE_BYTES = 128 * 2**20
# While the cache is cold, points come with the hits if that costs less than a second request:
# small points, which are cheap even when queries share them, or a small reply.
_COLD_MISS_RATE = 0.25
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
        capabilities = collection.engine.capabilities
        self.exact, self.is_remote = collection.is_exact, capabilities.shared
        self.longest_shortlist = capabilities.most_hits
        self._layout, self._memory = collection.layout, collection.memory
        # For each slot: its id, the stamp that was last seen, and its point's row on the shelf.
        self._ids, self._stamps, self._rows = (
            collection.as_ids(()),
            np.empty(0, int),
            np.empty(0, int),
        )
        self._rewritten: set[int] = set()
        self._buckets: dict[Id, list[int]] = {}
        self._group_by, self._groups = group_by, Groups()
        self._group_of: dict[Id, int] = {}
        # Without stamps, a point can be trusted only for the length of this search.
        is_shared = collection.stamp_fields and self._memory.stores.points.most_bytes
        self._cache = self._memory.stores.points if is_shared else PointCache(_SEARCH_CACHE_BYTES)
        self._shelf = self._cache.shelf(collection.checksum)

    def slots(self, ids: Array) -> Array:
        known = len(self._ids)
        numbers, self._ids = pd.factorize(np.concatenate([self._ids, ids]))
        added = len(self._ids) - known
        self._stamps = np.concatenate([self._stamps, np.full(added, UNKNOWN)])
        self._rows = np.concatenate([self._rows, np.full(added, -1)])
        return np.asarray(numbers[known:])

    def ids(self, slots: Array) -> Array:
        return np.asarray(self._ids[slots])

    def stamps(self, ids: Array) -> Array:
        """As this search last saw them."""
        slots = self.slots(ids)
        return np.asarray(self._stamps[slots])

    def are_unchanged(self, rows: Columns) -> Array:
        """Which of some rows that were read later are still as this search measured them."""
        slots = self._noted(rows[ID], self.collection.stamps(rows))
        return ~np.isin(slots, list(self._rewritten)) if self._rewritten else slots >= 0

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        collection, point_bytes = self.collection, self._layout.point_bytes
        small = point_bytes <= _SMALL_POINT_BYTES and count <= 256
        small |= len(vectors) * count * point_bytes <= _SMALL_REPLY_BYTES
        is_cold = (
            self._cache is not self._memory.stores.points
            or self._memory.miss_rate > _COLD_MISS_RATE
        )
        with_points = small and is_cold and self.is_remote
        hits = collection.search(self.scope, vectors, count, self._efforts, with_points=with_points)
        found = self._noted(hits.columns[ID], hits.columns.get(STAMP))
        if len(found) and is_cold:
            missing = self._missing(found)
            self._note_misses(len(missing), len(self._ids))
            if with_points and len(missing):
                first = np.empty(len(self._ids), int)
                first[found] = np.arange(len(found))
                self._decoded(take(hits.columns, first[missing]))
        if len(found) == len(vectors) * count:
            return found.reshape(-1, count), self._layout.costs(
                vectors, hits.scores.reshape(-1, count)
            )
        filled = np.arange(count) < hits.counts[:, None]
        slots, scores = np.full(filled.shape, -1), np.zeros(filled.shape)
        slots[filled], scores[filled] = found, hits.scores
        return slots, np.where(filled, self._layout.costs(vectors, scores), np.inf)

    def scan(self) -> Iterator[Array]:
        ids, stamps = self.collection.versions(self.scope)
        self._require_gone(self._ids[positions(ids, self._ids) < 0])
        slots = self._noted(ids, stamps if self.collection.stamp_fields else None)
        return (slots[page] for page in spans(len(slots), self.collection.rows_per_page))

    def prefetch(self, slots: Array) -> None:
        missing = self._missing(slots)
        if 0 < len(missing) * self._layout.point_bytes < self._cache.most_bytes / 8:
            deque(self._fetched(missing), 0)

    def points(self, slots: Array) -> Iterator[PointGroup]:
        """Cached points first, then a page at a time, with the next page on its way."""
        missing, rows = self._missing(slots), self._rows[slots]
        if self._memory.miss_rate <= _COLD_MISS_RATE:
            self._note_misses(len(missing), len(slots))
        if not len(missing):
            yield PointGroup(np.arange(len(slots)), self._shelf.points, rows)
            return
        if (cached := rows >= 0).any():
            yield PointGroup(np.flatnonzero(cached), self._shelf.points, rows[cached])
        for found, points in self._fetched(missing):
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

    def bucket_members(self, keys: Array) -> Array:
        """For each query, given by its row of bucket keys, a row of the slots that share one."""
        distinct, columns = np.unique(keys, return_inverse=True)
        collection, found = self.collection, self._buckets
        step = _KEYS_A_REQUEST if collection.engine.capabilities.shared else len(distinct)
        for part in spans(len(distinct), step):
            sharing = self.scope.where(
                Contains(Key(BUCKETS), False, tuple(distinct[part].tolist()))
            )
            rows = collection.engine.scan(sharing, [BUCKETS, *collection.stamp_fields])
            self._noted(rows[ID], rows.get(STAMP))
            found.update(zip(rows[ID].tolist(), rows[BUCKETS], strict=True))
        stored = np.array(list(found.values()), np.int64).reshape(len(found), keys.shape[1])
        places = np.searchsorted(distinct, stored).clip(max=len(distinct) - 1)
        asked = _incidence(columns.reshape(keys.shape), np.ones(keys.shape, bool), len(distinct))
        held = _incidence(places, distinct[places] == stored, len(distinct))
        owners, members = (asked @ held.T).nonzero()
        return as_table(owners, self.slots(collection.as_ids(found))[members], len(keys))

    def _noted(self, ids: Array, stamps: Array | None) -> Array:
        slots = self.slots(ids)
        if stamps is not None:
            former = self._stamps[slots]
            if (changed := (former != stamps) & (former != UNKNOWN)).any():
                self._rewritten.update(slots[changed].tolist())
                self._rows[slots[changed]] = -1
            self._stamps[slots] = stamps
        return slots

    def _missing(self, slots: Array) -> Array:
        """Look for the points of these slots in the cache, and return the slots not found."""
        if (shelf := self._cache.shelf(self.collection.checksum)) is not self._shelf:
            self._shelf, self._rows[:] = shelf, -1
        unknown = np.zeros(len(self._ids), bool)
        unknown[slots] = self._rows[slots] < 0
        (sought,) = unknown.nonzero()
        self._rows[sought] = rows = shelf.find(self._ids[sought].tolist(), self._stamps[sought])
        return np.asarray(sought[rows < 0])

    def _note_misses(self, missed: int, sought: int) -> None:
        if telemetry.is_heard():
            telemetry.CACHE.add(sought - missed, {"hit": True})
            telemetry.CACHE.add(missed, {"hit": False})
        self._memory.miss_rate += (missed / sought - self._memory.miss_rate) / 2

    def _fetched(self, slots: Array) -> Iterator[tuple[Array, Array]]:
        ids, found = np.sort(self._ids[slots]), [self._ids[:0]]
        for rows in self.collection.pages(Projection(point=True), self.scope, ids=ids):
            found.append(rows[ID])
            yield self._decoded(rows)
        if len(missing := ids[positions(np.concatenate(found), ids) < 0]) and self.exact:
            # An attached collection may hold vectors that are no points.
            stored = self.collection.existing(missing, self.scope)
            self._require_gone(missing[positions(stored, missing) < 0])

    def _require_gone(self, ids: Array) -> None:
        """A read has left out these rows. It is believed only if a search does so too."""
        if not len(ids) or not self.exact:
            return
        collection = self.collection
        scope = self.scope.where(one_of(collection.description.key.name, ids.tolist()))
        anywhere = np.ones((1, collection.adapter.dim), np.float32)
        if collection.search(scope, anywhere, 1, self._efforts).counts.any():
            raise StaleError(
                f"{collection.engine.capabilities.name} finds rows in a search that it leaves out "
                "of a query, so nothing can be proved; run `manifold-milvus check`"
            )

    def _decoded(self, rows: Columns) -> tuple[Array, Array]:
        """The slots and canonical points of some rows, which go into the cache."""
        rows = self._layout.usable(rows)
        slots = self._noted(rows[ID], self.collection.stamps(rows))
        points = self._layout.manifold.canonical(self._layout.points(rows))
        self._cache.add(self.collection.checksum, rows[ID].tolist(), self._stamps[slots], points)
        return slots, points


def _incidence(columns: Array, present: Array, width: int) -> sparse.csr_array:
    rows = np.nonzero(present)[0]
    return sparse.csr_array(
        (np.ones(len(rows), bool), (rows, columns[present])), (len(columns), width)
    )
