"""A collection as a source of candidates, for one batch of queries."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from manifold_milvus import telemetry
from manifold_milvus.arrays import Array, positions, spans
from manifold_milvus.engine import Scope
from manifold_milvus.errors import StaleError
from manifold_milvus.filters.tree import one_of
from manifold_milvus.schema import Columns, take
from manifold_milvus.search.groups import Groups
from manifold_milvus.search.ids import ID
from manifold_milvus.search.neighbours import as_table
from manifold_milvus.search.projection import Projection, Record
from manifold_milvus.search.source import PointGroup
from manifold_milvus.store.buckets import bucket_members
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.row_cache import FieldValues, RowCache
from manifold_milvus.store.versions import UNKNOWN

_SEARCH_CACHE_BYTES = 128 * 2**20


class StoredRows:
    """A ``RowSource`` that reads each point and field once, always under the scope's filter.

    Both come with the hits if the reply is small, and otherwise from the cache or by a request.
    """

    def __init__(
        self,
        collection: Collection,
        scope: Scope,
        projection: Projection,
        efforts: Mapping[str, float],
    ) -> None:
        self._collection, self._scope, self._efforts = collection, scope, efforts
        self._layout, self._projection = collection.layout, projection
        self._field_names = tuple(self._layout.names(projection))
        self.adapter, self.history = collection.adapter, collection.memory.shortlists
        self.exact, self.has_stamps = collection.is_exact, not collection.is_attached
        self.longest_shortlist = collection.engine.capabilities.most_hits
        self._cache = collection.cache or RowCache(_SEARCH_CACHE_BYTES)
        self._cached = self._cache.of(collection.checksum)
        self._groups = Groups()

        # For each slot: its id, the stamp that was last seen, and its point's row in the cache.
        self._ids = collection.as_ids(())
        self._stamps, self._cache_rows = np.empty(0, int), np.empty(0, int)
        self._found_by_search: list[Array] = []
        self._rewritten: set[int] = set()

    # Slots

    def slots(self, ids: Array) -> Array:
        known = len(self._ids)
        numbers, self._ids = pd.factorize(np.concatenate([self._ids, ids]))
        if added := len(self._ids) - known:
            self._stamps = np.concatenate([self._stamps, np.full(added, UNKNOWN)])
            self._cache_rows = np.concatenate([self._cache_rows, np.full(added, -1)])
        return np.asarray(numbers[known:])

    def ids(self, slots: Array) -> Array:
        return np.asarray(self._ids[slots])

    def _note_stamps(self, slots: Array, stamps: Array) -> None:
        former, is_known = self._stamps[slots], stamps != UNKNOWN
        if (changed := (former != stamps) & (former != UNKNOWN) & is_known).any():
            self._rewritten.update(slots[changed].tolist())
            self._cache_rows[slots[changed]] = -1
        self._stamps[slots] = np.where(is_known, stamps, former)

    # Candidates

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        collection, names = self._collection, self._names_with_hits(len(vectors) * count)
        hits = collection.search(self._scope, vectors, count, self._efforts, names)
        slots = self._keep(hits.columns)
        self._found_by_search.append(slots)
        if len(slots) == len(vectors) * count:
            costs = self._layout.costs(vectors, hits.scores.reshape(-1, count))
            return slots.reshape(-1, count), costs
        filled = np.arange(count) < hits.counts[:, None]
        table, scores = np.full(filled.shape, -1), np.zeros(filled.shape)
        table[filled], scores[filled] = slots, hits.scores
        return table, np.where(filled, self._layout.costs(vectors, scores), np.inf)

    def _names_with_hits(self, hits: int) -> list[str]:
        if self.adapter.has_true_scores:  # no point is read, so no later request would bring them
            return list(self._field_names)
        budget = self._collection.engine.capabilities.small_reply_bytes
        return self._names_with_points if hits * self._layout.point_bytes <= budget else []

    @property
    def _names_with_points(self) -> list[str]:
        return list(dict.fromkeys([*self._layout.point_names, *self._field_names]))

    @property
    def buckets(self) -> Callable[[Array], Array] | None:
        return self._bucket_members if self._collection.spec.hashes else None

    def _bucket_members(self, vectors: Array) -> Array:
        rows, counts, members = bucket_members(self._collection, self._scope, vectors)
        return as_table(counts, self._keep(rows)[members])

    def scan(self) -> Iterator[Array]:
        ids, stamps = self._collection.versions(self._scope)
        self._require_gone(self._ids[positions(ids, self._ids) < 0])
        slots = self.slots(ids)
        if self._collection.stamp_fields:
            self._note_stamps(slots, stamps)
        return (slots[page] for page in spans(len(slots), self._collection.rows_per_page))

    # Points

    def prefetch(self, slots: Array) -> None:
        missing = self._uncached(slots)
        if 0 < len(missing) * self._layout.point_bytes < self._cache.most_bytes / 8:
            for _ in self._fetch_points(missing):
                pass

    def points(self, slots: Array) -> Iterator[PointGroup]:
        """Cached points first, then a page at a time, with the next page on its way."""
        missing, rows = self._uncached(slots), self._cache_rows[slots]
        if telemetry.is_heard():
            telemetry.CACHE.add(int(np.sum(rows >= 0)), {"hit": True})
            telemetry.CACHE.add(int(np.sum(rows < 0)), {"hit": False})
        if not len(missing):
            yield PointGroup(np.arange(len(slots)), self._cached.points, rows)
            return
        if (is_cached := rows >= 0).any():
            yield PointGroup(np.flatnonzero(is_cached), self._cached.points, rows[is_cached])
        for found, points in self._fetch_points(missing):
            place = np.full(len(self._ids), -1)
            place[found] = np.arange(len(found))
            here = np.flatnonzero(place[slots] >= 0)
            yield PointGroup(here, points, place[slots[here]])

    def have_moved(self, slots: Array, stamps: Array, digests: Array) -> Array:
        """A row with another stamp may have got only other metadata, which its point shows."""
        moved = np.asarray(self._stamps[slots] != stamps)
        if moved.any():
            moved[moved] = self._collection.digests(self._ids[slots[moved]]) != digests[moved]
        return moved

    def _uncached(self, slots: Array) -> Array:
        """Look for the points of these slots in the cache, and return the slots not found."""
        if (cached := self._cache.of(self._collection.checksum)) is not self._cached:
            self._cached, self._cache_rows[:] = cached, -1  # the cache has started again
        is_sought = np.zeros(len(self._ids), bool)
        is_sought[slots] = self._cache_rows[slots] < 0
        (sought,) = is_sought.nonzero()
        if len(sought):
            self._cache_rows[sought] = cached.find(self._ids[sought].tolist(), self._stamps[sought])
        return np.asarray(sought[self._cache_rows[sought] < 0])

    def _fetch_points(self, slots: Array) -> Iterator[tuple[Array, Array]]:
        """Pages of slots with their canonical points. Their fields go into the cache too."""
        collection, ids, found = self._collection, np.sort(self._ids[slots]), [self._ids[:0]]
        for rows in collection.pages(Projection(True, self._projection.keys), self._scope, ids=ids):
            found.append(rows[ID])
            page = self.slots(rows[ID])
            self._note_stamps(page, collection.stamps(rows))
            self._keep_fields(page, rows)
            yield page, self._decode(page, rows)
        self._require_gone(ids[positions(np.concatenate(found), ids) < 0])

    def _decode(self, slots: Array, rows: Columns) -> Array:
        points = self._layout.manifold.canonical(self._layout.points(rows))
        checksum = self._collection.checksum
        self._cache.add_points(checksum, rows[ID].tolist(), self._stamps[slots], points)
        return points

    def _keep(self, rows: Columns) -> Array:
        """The slots of some hits. Any points and fields that they have go into the cache."""
        slots = self.slots(rows[ID])
        row_of = np.full(len(self._ids), -1)
        row_of[slots] = np.arange(len(slots))
        distinct = np.flatnonzero(row_of >= 0)
        once = take(rows, row_of[distinct])
        self._note_stamps(distinct, self._collection.stamps(once))
        self._keep_fields(distinct, once)
        if self._layout.point_names[0] in rows and len(missing := self._uncached(distinct)):
            usable = self._layout.usable(take(rows, row_of[missing]))
            self._decode(missing[positions(usable[ID], self._ids[missing]) >= 0], usable)
        return slots

    def _require_gone(self, ids: Array) -> None:
        """A read has left out these rows. If a search had found them, it must now agree."""
        if not len(ids) or not self.exact or not self._found_by_search:
            return
        collection = self._collection
        ids = ids[positions(self._ids[np.concatenate(self._found_by_search)], ids) >= 0]
        # An attached collection may hold vectors that are no points.
        ids = ids[positions(collection.existing(ids, self._scope), ids) < 0]
        scope = self._scope.where(one_of(collection.description.key.name, ids.tolist()))
        anywhere = np.ones((1, self.adapter.dim), np.float32)
        if len(ids) and collection.search(scope, anywhere, 1, self._efforts).counts.any():
            raise StaleError(
                f"{collection.engine.capabilities.name} finds rows in a search that it leaves out "
                "of a query, so nothing can be proved; run `manifold-milvus check`"
            )

    # Fields

    def exist(self, slots: Array) -> Array:
        ids = self._ids[slots]
        return np.asarray(positions(self._fetch_fields(np.unique(ids))[ID], ids) >= 0)

    def groups(self, slots: Array, key: str) -> Array:
        distinct, places = np.unique(slots, return_inverse=True)
        numbers = [
            -1 if entity is None else self._groups.number(entity.get(key))
            for entity in self._entities(distinct, Projection(keys=(key,)))
        ]
        return np.array(numbers, int)[places]

    def entities(self, slots: Array) -> list[Record | None]:
        entities = self._entities(slots, self._projection)
        if self._rewritten:
            pairs = zip(slots.tolist(), entities, strict=True)
            return [None if slot in self._rewritten else entity for slot, entity in pairs]
        return entities

    def _entities(self, slots: Array, projection: Projection) -> list[Record | None]:
        if not self._field_names:
            return [{} for _ in slots]
        values = list(map(self._cached_fields.get, self._versions(slots)))
        if None in values:
            missing = np.unique(self._ids[slots[[row is None for row in values]]])
            rows = self._fetch_fields(missing)
            fetched = dict(zip(rows[ID].tolist(), self._field_values(rows), strict=True))
            pairs = zip(self._ids[slots].tolist(), values, strict=True)
            values = [fetched.get(id_, row) for id_, row in pairs]

        is_present = np.array([row is not None for row in values], bool)
        columns = self._as_columns(self._ids[slots[is_present]], list(filter(None, values)))
        entities = iter(self._layout.entities(columns, projection))
        return [None if row is None else next(entities) for row in values]

    def _fetch_fields(self, ids: Array) -> Columns:
        collection, wanted = self._collection, self._projection
        # Without stamps, only its point shows that a row has changed since it was measured.
        if not collection.stamp_fields and self._cached.used:
            wanted = Projection(True, wanted.keys)
        rows = collection.fetch(ids, wanted, self._scope)
        self._keep(rows)
        return rows

    def _keep_fields(self, slots: Array, rows: Columns) -> None:
        names, cached = self._field_names, self._cached_fields
        if names and all(self._layout.column_of(name) in rows for name in names):
            pairs = zip(self._versions(slots), self._field_values(rows), strict=True)
            if new := {version: row for version, row in pairs if version not in cached}:
                self._cache.add_fields(self._collection.checksum, names, new)

    @property
    def _cached_fields(self) -> FieldValues:
        return self._cache.of(self._collection.checksum).fields.get(self._field_names, {})

    def _versions(self, slots: Array) -> Iterator[tuple[Any, int]]:
        return zip(self._ids[slots].tolist(), self._stamps[slots].tolist(), strict=True)

    def _field_values(self, rows: Columns) -> Iterator[tuple[Any, ...]]:
        columns = (rows[self._layout.column_of(name)] for name in self._field_names)
        return zip(*(list(own) if own.ndim > 1 else own.tolist() for own in columns), strict=True)

    def _as_columns(self, ids: Array, values: list[tuple[Any, ...]]) -> Columns:
        description = self._collection.description
        columns = {
            name: description.by_name[name].column([row[place] for row in values])
            for place, name in enumerate(self._field_names)
        }
        return self._layout.keyed(columns | {description.key.name: ids})
