"""A collection as a source of candidates, for one batch of queries."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import numpy as np

from manifold_milvus import telemetry
from manifold_milvus.arrays import Array, positions, spans
from manifold_milvus.engine import Scope
from manifold_milvus.errors import StaleError
from manifold_milvus.filters.tree import one_of
from manifold_milvus.schema import Columns, objects, take
from manifold_milvus.search.groups import Groups
from manifold_milvus.search.ids import ID, POINT
from manifold_milvus.search.neighbours import as_table
from manifold_milvus.search.projection import Projection, Record
from manifold_milvus.search.source import PointGroup
from manifold_milvus.store.buckets import bucket_members
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.row_cache import RowCache
from manifold_milvus.store.slots import Slots, padded
from manifold_milvus.store.versions import UNKNOWN

_SEARCH_CACHE_BYTES = 128 * 2**20
_NOT_GROUPED = -2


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
        self.adapter, self.history = collection.adapter, collection.memory.shortlists
        self.exact, self.has_stamps = collection.is_exact, not collection.is_attached
        self.longest_shortlist = collection.engine.capabilities.most_hits
        self._slots = Slots(collection.as_ids(()))
        self._found_by_search: list[Array] = []

        self._cache = collection.cache or RowCache(_SEARCH_CACHE_BYTES)
        self._field_names = self._layout.names(projection)
        self._fields_key = collection.checksum, *self._field_names
        self._points_key = collection.checksum
        self._cached_points = self._cache.table(self._points_key)
        # For each slot: its point's row in the cache, and the number of its group.
        self._point_rows, self._group_numbers = np.empty(0, int), np.empty(0, int)
        self._groups = Groups()

    @cached_property
    def size(self) -> int:
        return self._collection.count(self._scope)

    def slots(self, ids: Array) -> Array:
        slots = self._slots.of(ids)
        self._point_rows = padded(self._point_rows, len(self._slots), -1)
        return slots

    def ids(self, slots: Array) -> Array:
        return np.asarray(self._slots.ids[slots])

    # Candidates

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        names = self._names_with_hits(len(vectors) * count)
        hits = self._collection.search(self._scope, vectors, count, self._efforts, names)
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
            return self._field_names
        if hits * self._layout.point_bytes > self._collection.engine.capabilities.small_reply_bytes:
            return []
        return list(dict.fromkeys([*self._layout.point_names, *self._field_names]))

    @property
    def buckets(self) -> Callable[[Array], Array] | None:
        return self._bucket_members if self._collection.spec.hashes else None

    def _bucket_members(self, vectors: Array) -> Array:
        rows, counts, members = bucket_members(self._collection, self._scope, vectors)
        return as_table(counts, self._keep(rows)[members])

    def scan(self) -> Iterator[Array]:
        rows, known = self._collection.scan(self._scope), self._slots.ids
        self._require_search_to_agree(known[positions(rows[ID], known) < 0])
        slots = self.slots(rows[ID])
        self._note_stamps(slots, rows)
        return (slots[page] for page in spans(len(slots), self._collection.rows_per_page))

    def _keep(self, rows: Columns) -> Array:
        """The slots of some hits. Any points and fields that they have go into the cache."""
        slots = self.slots(rows[ID])
        row_of = self._slots.places_in(slots)
        (distinct,) = (row_of >= 0).nonzero()
        once = take(rows, row_of[distinct])
        self._note_stamps(distinct, once)
        self._keep_fields(distinct, once)
        if self._layout.point_names[0] in rows and len(missing := self._look_in_cache(distinct)):
            self._keep_points(self._layout.usable(take(rows, row_of[missing])))
        return slots

    def _note_stamps(self, slots: Array, rows: Columns) -> None:
        changed = self._slots.note_stamps(slots, self._collection.stamps(rows))
        self._point_rows[changed] = -1

    def _require_search_to_agree(self, ids: Array) -> None:
        """A read has left out these rows. If a search had found them, it must now agree."""
        if not len(ids) or not self.exact or not self._found_by_search:
            return
        collection = self._collection
        ids = ids[positions(self.ids(np.concatenate(self._found_by_search)), ids) >= 0]
        # An attached collection may hold vectors that are no points.
        ids = ids[positions(collection.existing(ids, self._scope), ids) < 0]
        scope = self._scope.where(one_of(collection.description.key.name, ids.tolist()))
        anywhere = np.ones((1, self.adapter.dim), np.float32)
        if len(ids) and collection.search(scope, anywhere, 1, self._efforts).counts.any():
            raise StaleError(
                f"{collection.engine.capabilities.name} finds rows in a search that it leaves out "
                "of a query, so nothing can be proved; run `manifold-milvus check`"
            )

    # Points

    def prefetch(self, slots: Array) -> None:
        missing = self._look_in_cache(slots)
        if 0 < len(missing) * self._layout.point_bytes < self._cache.most_bytes / 8:
            for _ in self._fetch_points(missing):
                pass

    def points(self, slots: Array) -> Iterator[PointGroup]:
        """Cached points first, then a page at a time, with the next page on its way."""
        missing, rows = self._look_in_cache(slots), self._point_rows[slots]
        (cached,) = (rows >= 0).nonzero()
        telemetry.CACHE.add(len(cached), {"hit": True})
        if len(cached):
            yield PointGroup(cached, self._cached_points.columns[POINT], rows[cached])
        if not len(missing):
            return

        telemetry.CACHE.add(len(slots) - len(cached), {"hit": False})
        for page, points in self._fetch_points(missing):
            rows = self._slots.places_in(page)[slots]
            (fetched,) = (rows >= 0).nonzero()
            yield PointGroup(fetched, points, rows[fetched])

    def have_moved(self, slots: Array, stamps: Array, digests: Array) -> Array:
        """A row with another stamp may have got only other metadata, which its point shows."""
        moved = np.asarray(self._slots.stamps[slots] != stamps)
        if moved.any():
            moved[moved] = self._collection.digests(self.ids(slots[moved])) != digests[moved]
        return moved

    def _look_in_cache(self, slots: Array) -> Array:
        """Note where the points of these slots are, and return the slots that have none."""
        if (table := self._cache.table(self._points_key)) is not self._cached_points:
            self._cached_points = table  # the cache has started again
            self._point_rows[:] = -1
        is_sought = np.zeros(len(self._slots), bool)
        is_sought[slots] = self._point_rows[slots] < 0
        (sought,) = is_sought.nonzero()
        if not len(sought):
            return sought
        self._point_rows[sought] = found = table.find(self.ids(sought), self._slots.stamps[sought])
        return np.asarray(sought[found < 0])

    def _fetch_points(self, slots: Array) -> Iterator[tuple[Array, Array]]:
        """Pages of slots with their canonical points. Their fields go into the cache too."""
        ids, with_points = np.sort(self.ids(slots)), Projection(True, self._projection.keys)
        found = [ids[:0]]
        for rows in self._collection.pages(with_points, self._scope, ids=ids):
            found.append(rows[ID])
            page = self.slots(rows[ID])
            self._note_stamps(page, rows)
            self._keep_fields(page, rows)
            yield page, self._keep_points(rows)
        self._require_search_to_agree(ids[positions(np.concatenate(found), ids) < 0])

    def _keep_points(self, rows: Columns) -> Array:
        points = self._layout.manifold.canonical(self._layout.points(rows))
        stamps = self._slots.stamps[self._slots.of(rows[ID])]
        self._cache.add(self._points_key, rows[ID], stamps, {POINT: points})
        return points

    # Fields

    def exist(self, slots: Array) -> Array:
        ids = self.ids(slots)
        return np.asarray(positions(self._fetch_fields(np.unique(ids))[ID], ids) >= 0)

    def groups(self, slots: Array, key: str) -> Array:
        numbers = self._group_numbers = padded(self._group_numbers, len(self._slots), _NOT_GROUPED)
        if len(new := np.unique(slots[numbers[slots] == _NOT_GROUPED])):
            numbers[new] = [
                -1 if entity is None else self._groups.number(entity.get(key))
                for entity in self._entities(new, Projection(keys=(key,)))
            ]
        return np.asarray(numbers[slots])

    def entities(self, slots: Array) -> list[Record | None]:
        entities = self._entities(slots, self._projection)
        if not (rewritten := self._slots.rewritten):
            return entities
        pairs = zip(slots.tolist(), entities, strict=True)
        return [None if slot in rewritten else entity for slot, entity in pairs]

    def _entities(self, slots: Array, projection: Projection) -> list[Record | None]:
        ids, layout = self.ids(slots), self._layout
        if not self._field_names:
            keys = layout.keyed({self._collection.description.key.name: ids})
            return list(layout.entities(keys, projection))

        entities = np.full(len(slots), None)
        table = self._cache.table(self._fields_key)
        rows = table.find(ids, self._slots.stamps[slots])
        if (is_cached := rows >= 0).any():
            cached = take(table.columns, rows[is_cached])
            entities[is_cached] = objects(layout.entities(cached, projection))
        if not is_cached.all():
            fetched = self._fetch_fields(np.unique(ids[~is_cached]))
            rows = np.where(is_cached, -1, positions(fetched[ID], ids))
            found = take(fetched, rows[rows >= 0])
            entities[rows >= 0] = objects(layout.entities(found, projection))
        return list(entities)

    def _fetch_fields(self, ids: Array) -> Columns:
        wanted = self._projection
        if len(self._cached_points):  # a row may have changed since its point was measured
            wanted = self._collection.showing_changes(wanted)
        rows = self._collection.fetch(ids, wanted, self._scope)
        self._keep(rows)
        return rows

    def _keep_fields(self, slots: Array, rows: Columns) -> None:
        names = list(map(self._layout.column_of, self._field_names))
        if not names or not rows.keys() >= set(names):
            return
        if not self.has_stamps:
            self._note_other_fields(slots, rows, names)
        stamps = self._slots.stamps[slots]
        is_new = self._cache.table(self._fields_key).find(rows[ID], stamps) < 0
        names += [ID, self._collection.description.key.name]
        fields = {name: rows[name][is_new] for name in names}
        self._cache.add(self._fields_key, fields[ID], stamps[is_new], fields)

    def _note_other_fields(self, slots: Array, rows: Columns, names: list[str]) -> None:
        """A hit that came without its point shows a change only by its fields."""
        table = self._cache.table(self._fields_key)
        if not len(table):
            return
        earlier = table.find(rows[ID], np.full(len(slots), UNKNOWN))
        (again,) = (earlier >= 0).nonzero()
        if not len(again):
            return
        for name in names:
            former, latest = table.columns[name][earlier[again]], rows[name][again]
            differs = (former != latest) & (former == former)  # NaN differs from itself
            self._slots.rewritten.update(slots[again[differs]].tolist())
