"""A collection as a source of candidates, for one batch of queries."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from manifold_milvus import telemetry
from manifold_milvus.arrays import Array, padded, positions, spans
from manifold_milvus.engine import Scope
from manifold_milvus.errors import StaleError
from manifold_milvus.filters.tree import one_of
from manifold_milvus.schema import NUMBER_TYPES, Columns, objects, take
from manifold_milvus.search.groups import Groups
from manifold_milvus.search.ids import ID
from manifold_milvus.search.neighbours import as_table
from manifold_milvus.search.projection import Projection, Record
from manifold_milvus.search.source import PointGroup
from manifold_milvus.store.buckets import bucket_members
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.layout import STAMP
from manifold_milvus.store.row_cache import RowCache
from manifold_milvus.store.slots import Slots

_SEARCH_CACHE_BYTES = 128 * 2**20
_NOT_GROUPED = -2
# Of a longer shortlist few rows end up as hits, so fields are better read afterwards,
# unless they are numbers, which cost next to nothing.
_LONGEST_LIST_WITH_FIELDS = 128


class StoredRows:
    """A ``RowSource`` that reads points and fields under the scope's filter.

    A point comes from the cache if its stamp is unchanged, but fields come from Milvus in each
    call. Both may come with the hits, unless the rows are to be ``read_whole``.
    """

    def __init__(
        self,
        collection: Collection,
        scope: Scope,
        projection: Projection,
        efforts: Mapping[str, float],
        *,
        is_grouped: bool = False,
        trusts_hits: bool = True,
    ) -> None:
        self._collection, self._scope, self._efforts = collection, scope, efforts
        self._layout, self._projection = collection.layout, projection
        self._capabilities = capabilities = collection.engine.capabilities
        self.adapter, self.history = collection.adapter, collection.memory.shortlists
        self.exact, self.has_stamps = collection.is_exact, not collection.is_attached
        self.longest_shortlist, self.tie_margin = capabilities.most_hits, capabilities.tie_margin
        self.has_own_ranking = collection.has_own_ranking
        self.may_repeat_keys = not capabilities.has_unique_keys

        self._field_names = self._layout.names(projection)
        # A server reads a hit's vector by its key alone. Where keys repeat, it may take another
        # copy's, or fail with an error that newer servers mark for retrying.
        self._trusts_hits = trusts_hits and collection.vector_index.field not in self._field_names
        self.trusts_costs = self._trusts_hits and self.adapter.has_true_scores
        self._slots = Slots(collection.as_ids(()))
        self.slots = self._slots.of
        self._found_by_search: list[Array] = []
        self._is_scanning, self._may_read_twice = False, trusts_hits

        self._cache = collection.cache or RowCache(_SEARCH_CACHE_BYTES)
        self._cached_points = self._cache.table(collection.checksum)
        self._group_numbers = np.empty(0, int)
        self._groups, self._is_grouped = Groups(), is_grouped

    def read_whole(self) -> "StoredRows":
        return StoredRows(
            self._collection, self._scope, self._projection, self._efforts, trusts_hits=False
        )

    @cached_property
    def size(self) -> int:
        return self._collection.count(self._scope)

    def ids(self, slots: Array) -> Array:
        return np.asarray(self._slots.ids[slots])

    # Candidates

    def nearest(self, vectors: Array, count: int, cutoffs: Array | None) -> tuple[Array, Array]:
        # Where the margin of ties is much of a cutoff, no frontier would soon lie beyond both. But
        # a server tests a radius exactly, so such queries ask only for the rows within one.
        is_tiny = cutoffs is not None and cutoffs < self.tie_margin * self.adapter.dim
        if cutoffs is None or self._layout.spec.metric != "L2" or not np.count_nonzero(is_tiny):
            return self._nearest(vectors, count, np.inf)

        # A request has one radius. Each step lets in about four times as many rows.
        steps = self.adapter.dim / 4
        radii = np.where(is_tiny, 2 ** (np.floor(np.log2(cutoffs) * steps + 1) / steps), np.inf)
        slots, costs = np.empty((len(vectors), count), int), np.empty((len(vectors), count))
        for radius in np.unique(radii).tolist():
            sharing = radii == radius
            slots[sharing], costs[sharing] = self._nearest(vectors[sharing], count, radius)
        return slots, costs

    def _nearest(self, vectors: Array, count: int, radius: float) -> tuple[Array, Array]:
        names = self._names_with_hits(len(vectors), count)
        params = self._efforts if radius == np.inf else {**self._efforts, "radius": radius}
        hits = self._collection.search(self._scope, vectors, count, params, names)
        slots = self._slots_of_hits(hits.columns, names)
        self._found_by_search.append(slots)
        if len(slots) == len(vectors) * count:
            costs = self._layout.costs(vectors, hits.scores.reshape(-1, count))
            return slots.reshape(-1, count), costs

        filled = np.arange(count) < hits.counts[:, None]
        table, scores = np.full(filled.shape, -1), np.zeros(filled.shape)
        table[filled], scores[filled] = slots, hits.scores
        beyond = radius + 2 * self.tie_margin
        return table, np.where(filled, self._layout.costs(vectors, scores), beyond)

    def _names_with_hits(self, queries: int, count: int) -> list[str]:
        if self.trusts_costs:  # few points are read, so no later request would bring the fields
            return self._field_names
        if self._collection.is_attached or not self._trusts_hits:
            return []
        if queries * count * self._layout.point_bytes <= self._capabilities.small_reply_bytes:
            return list(dict.fromkeys([*self._layout.point_names, *self._field_names]))
        fields = self._collection.description.by_name
        are_numbers = all(fields[name].type in NUMBER_TYPES for name in self._field_names)
        are_needed = count <= _LONGEST_LIST_WITH_FIELDS or self._is_grouped or are_numbers
        return self._field_names if are_needed and not self._projection.point else []

    def own_ranking(self, points: Array, count: int) -> tuple[Array, Array]:
        probes = self.adapter.probes(points)
        slots, costs = self._nearest(probes.vectors, count, np.inf)
        if not self.trusts_costs:
            return slots, np.full(slots.shape, np.nan)
        return slots, self.adapter.known_distances(costs, probes, np.inf, keeps_order=False)

    def may_hide_rows(self, slots: Array, count: int) -> Array:
        """One count clears a whole batch, unless some of its keys are repeated."""
        lengths = np.count_nonzero(slots >= 0, axis=1)
        surplus = self._surplus(slots, Scope(self._collection.description))
        hides = np.asarray((lengths + surplus >= count) & (lengths > 0) & (surplus > 0))
        for line in np.flatnonzero(hides):
            surplus = self._surplus(slots[line], self._scope)
            hides[line] = surplus > 0 and lengths[line] + surplus >= count
        return hides

    def _surplus(self, slots: Array, scope: Scope) -> int:
        """How many more rows than keys these slots have."""
        ids = self.ids(np.unique(slots[slots >= 0]))
        return self._collection.count_among(ids, scope) - len(ids)

    @property
    def buckets(self) -> Callable[[Array], Array] | None:
        return self._bucket_members if self._collection.spec.hashes else None

    def _bucket_members(self, vectors: Array) -> Array:
        rows, counts, members = bucket_members(self._collection, self._scope, vectors)
        return as_table(counts, self._slots_of_hits(rows)[members])

    def scan(self) -> Iterator[Array]:
        rows, known = self._collection.scan(self._scope), self._slots.ids
        self._require_search_to_agree(known[positions(rows[ID], known) < 0])
        slots, self._is_scanning = self._slots_of_hits(rows), True
        return (slots[page] for page in spans(len(slots), self._collection.rows_per_page))

    def _slots_of_hits(self, rows: Columns, names: Sequence[str] = ()) -> Array:
        """Of rows that were not read by their ids, and have the columns ``names``."""
        if not self._trusts_hits:
            return self.slots(rows[ID])
        return self._keep(rows, has_fields=set(names) >= set(self._field_names))

    def _keep(self, rows: Columns, *, has_fields: bool) -> Array:
        """The slots of some rows, which may repeat. Their stamps, points and fields are kept."""
        slots = self.slots(rows[ID])
        row_of = self._slots.places_in(slots)
        (distinct,) = (row_of >= 0).nonzero()
        once = take(rows, row_of[distinct])
        self._slots.note_stamps(distinct, self._layout.stamps(once))
        if has_fields and self._projection:
            self._slots.keep_fields(distinct, self._only_fields(once))
            self._slots.compare_fields(slots, rows)
        if self._layout.point_names[0] in rows and len(missing := self._look_in_cache(distinct)):
            self._keep_points(missing, take(rows, row_of[missing]))
        return slots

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

    def expect_seeds(self) -> None:
        self._efforts = self._collection.index.for_seeds(self._efforts)

    def expect_points(self) -> None:
        self.trusts_costs = False

    def prefetch(self, slots: Array) -> None:
        missing = self._look_in_cache(slots)
        if 0 < len(missing) * self._layout.point_bytes < self._cache.most_bytes / 8:
            for _ in self._fetch_points(missing):
                pass

    def points(self, slots: Array) -> Iterator[PointGroup]:
        """Cached points first, then a page at a time, with the next page on its way."""
        missing, rows = self._look_in_cache(slots), self._slots.point_rows[slots]
        (cached,) = (rows >= 0).nonzero()
        telemetry.CACHE.add(len(cached), {"hit": True})
        if len(cached):
            yield PointGroup(cached, self._cached_points.points, rows[cached])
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
        point_rows, table = self._slots.point_rows, self._cache.table(self._collection.checksum)
        if table is not self._cached_points:  # the cache has started again
            self._cached_points = table
            point_rows[:] = -1
        is_sought = np.zeros(len(point_rows), bool)
        is_sought[slots] = point_rows[slots] < 0
        (sought,) = is_sought.nonzero()
        if not len(sought):
            return sought
        point_rows[sought] = found = table.find(self.ids(sought), self._slots.stamps[sought])
        return np.asarray(sought[found < 0])

    def _fetch_points(self, slots: Array) -> Iterator[tuple[Array, Array]]:
        """Pages of slots with their canonical points. Their fields come along."""
        ids, with_points = np.sort(self.ids(slots)), Projection(True, self._projection.keys)
        found = [ids[:0]]
        for rows in self._collection.pages(with_points, self._scope, ids=ids):
            found.append(rows[ID])
            page = self.slots(rows[ID])
            self._slots.note_stamps(page, self._layout.stamps(rows))
            self._slots.compare_fields(page, rows)
            # A scan would keep every row's, so it does that only if a second read has differed.
            if self._projection and not (self._is_scanning and self._may_read_twice):
                self._slots.keep_fields(page, self._only_fields(rows))
            yield page, self._keep_points(page, rows)
        self._require_search_to_agree(ids[positions(np.concatenate(found), ids) < 0])

    def _keep_points(self, slots: Array, rows: Columns) -> Array:
        points = self._layout.manifold.canonical(self._layout.points(rows))
        self._cache.add(self._collection.checksum, rows[ID], self._slots.stamps[slots], points)
        return points

    # Fields

    def groups(self, slots: Array, key: str) -> Array:
        numbers = padded(self._group_numbers, len(self._slots.ids), _NOT_GROUPED)
        self._group_numbers = numbers
        if len(new := np.unique(slots[numbers[slots] == _NOT_GROUPED])):
            is_there, fields = self._fields(new)
            numbers[new] = -1
            if np.count_nonzero(is_there):
                numbers[new[is_there]] = self._groups.numbers(self._layout.values(fields, key))
        return np.asarray(numbers[slots])

    def values(self, slots: Array, key: str) -> list[Any]:
        return self._for_each(slots, lambda fields: self._layout.values(fields, key))

    def entities(self, slots: Array) -> list[Record | None]:
        return self._for_each(slots, lambda fields: self._layout.entities(fields, self._projection))

    def _for_each(self, slots: Array, read: Callable[[Columns], list[Any]]) -> list[Any]:
        """What is read from each slot's fields, or None if its row has changed or gone."""
        is_there, fields = self._fields(slots)
        found = np.full(len(slots), None)
        if np.count_nonzero(is_there):
            found[is_there] = objects(read(fields))
        if rewritten := self._slots.rewritten:
            # A row in the wrong group may have displaced any hit.
            is_grouped = len(self._group_numbers) > 0
            found[np.isin(slots, list(rewritten)) | is_grouped] = None
        return list(found.tolist())

    def _fields(self, slots: Array) -> tuple[Array, Columns]:
        """Marks of the slots whose rows are there, and the fields of those."""
        if len(missing := slots[~self._slots.has_fields[slots]]):
            wanted = self._projection
            if len(self._cached_points):  # a row may have changed since its point was measured
                wanted = self._layout.showing_changes(wanted)
            rows = self._collection.fetch(np.unique(self.ids(missing)), wanted, self._scope)
            self._keep(rows, has_fields=True)
        is_there = self._slots.has_fields[slots]
        return is_there, take(self._slots.fields, slots[is_there])

    def _only_fields(self, rows: Columns) -> Columns:
        unwanted = {STAMP, *self._layout.point_names} - set(self._field_names)
        return {name: column for name, column in rows.items() if name not in unwanted}
