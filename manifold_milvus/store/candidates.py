"""A collection as a source of candidates, for one batch of queries."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array, Id, spans
from manifold_milvus.records.ids import ID, LONGEST_ID_BYTES
from manifold_milvus.records.projection import Projection
from manifold_milvus.search.source import PointGroup
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.connection import MOST_ROWS
from manifold_milvus.store.filters import literal
from manifold_milvus.store.layout import BUCKETS
from manifold_milvus.store.table import Table

_CACHE_BYTES = 128 * 2**20
# Points come with the hits while that costs less than a second request: small points, which are
# cheap even when queries share them, or a small reply.
_SMALL_POINT_BYTES = 1024
_SMALL_REPLY_BYTES = 2**18
# Lite compares each row with each bucket key in Python. Past this many, reading all is quicker.
_MOST_LITE_KEYS = 256


class StoredRows:
    """A ``RowSource`` that fetches and decodes each point once."""

    longest_shortlist = MOST_ROWS

    def __init__(
        self, collection: Collection, table: Table, search_params: Mapping[str, Any] | None = None
    ) -> None:
        self._collection, self._table, self._search_params = collection, table, search_params
        self._layout = collection.layout
        self.exact = collection.is_exact
        self._slots: dict[Id, int] = dict.fromkeys(self._layout.spec_ids, -1)
        self._ids: list[Id] = []
        self._delivered: dict[int, str] = {}
        self._buckets: dict[Id, list[int]] = {}
        self._cache = _PointCache()

    def slots(self, ids: Sequence[Id]) -> Array:
        return np.array(self._slot_list(ids), int)

    def _slot_list(self, ids: Sequence[Id]) -> list[int]:
        for id_ in ids:
            if id_ not in self._slots:
                self._slots[id_] = len(self._ids)
                self._ids.append(id_)
        return [self._slots[id_] for id_ in ids]

    def ids(self, slots: Array) -> Array:
        return self._collection.ids(map(self._ids.__getitem__, slots.tolist()))

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        layout = self._layout
        reply_bytes = len(vectors) * count * layout.point_bytes
        small = layout.point_bytes <= _SMALL_POINT_BYTES and count <= 256
        with_points = small or reply_bytes <= _SMALL_REPLY_BYTES
        params = layout.spec.index.search_params(count, self._search_params)
        replies = self._table.search(
            layout.fields.vector,
            layout.query_vectors(vectors),
            count,
            {"metric_type": layout.spec.metric, "params": params},
            layout.fields.points if with_points else (),
            layout.point_bytes if with_points else LONGEST_ID_BYTES,
        )
        slots, scores = np.full((len(vectors), count), -1), np.zeros((len(vectors), count))
        for row, hits in enumerate(replies):
            found = slots[row, : len(hits)] = self._slot_list(hits.ids)
            scores[row, : len(hits)] = hits.distances
            if with_points:
                texts = layout.fields.point_texts([hit["entity"] for hit in hits])
                self._delivered.update(zip(found, texts, strict=True))
        return slots, np.where(slots < 0, np.inf, layout.squared_distances(vectors, scores))

    def scan(self) -> Iterator[Array]:
        for ids in self._collection.id_pages(self._table):
            for page in spans(len(ids), self._collection.rows_per_page):
                yield self.slots(ids[page])

    def points(self, slots: Array) -> Iterator[PointGroup]:
        """Cached points first, then a page at a time, with the next page on its way."""
        cache = self._cache
        cache.make_room(len(self._ids))
        rows = cache.rows[slots]
        if (cached := rows >= 0).any():
            yield PointGroup(np.flatnonzero(cached), cache.points, rows[cached])
        missing = np.unique(slots[~cached])
        pages = (missing[page] for page in spans(len(missing), self._collection.rows_per_page))
        for found, points in self._collection.connection.pipelined(self._load, pages):
            cache.add(found, points)
            place = np.full(len(self._ids), -1)
            place[found] = np.arange(len(found))
            if (here := place[slots] >= 0).any():
                yield PointGroup(np.flatnonzero(here), points, place[slots[here]])

    def bucket_members(self, keys: Array) -> tuple[Array, Array]:
        """Each query, given by its row of bucket keys, paired with the slots that share one."""
        distinct, columns = np.unique(keys, return_inverse=True)
        found, row_bytes = self._buckets, LONGEST_ID_BYTES + 10 * keys.shape[1]
        for page in self._ids_that_may_have(distinct):
            ids = [id_ for id_ in page if id_ not in found]
            rows = self._collection.table().fetch(ids, [BUCKETS], row_bytes)
            found.update((row[ID], list(row[BUCKETS])) for row in rows)
        stored = np.array(list(found.values()), np.int64).reshape(len(found), keys.shape[1])
        places = np.searchsorted(distinct, stored).clip(max=len(distinct) - 1)
        asked = _incidence(columns.reshape(keys.shape), np.ones(keys.shape, bool), len(distinct))
        held = _incidence(places, distinct[places] == stored, len(distinct))
        owners, members = (asked @ held.T).nonzero()
        return owners.astype(int), self.slots(list(found))[members]

    def _ids_that_may_have(self, keys: Array) -> Iterator[list[Id]]:
        if self._collection.connection.is_lite and len(keys) > _MOST_LITE_KEYS:
            yield from self._every_id_page
            return
        for part in spans(len(keys), 2048):
            yield from self._table.id_pages(f"array_contains_any({BUCKETS}, {literal(keys[part])})")

    @cached_property
    def _every_id_page(self) -> list[list[Id]]:
        return list(self._collection.id_pages(self._table))

    def _load(self, slots: Array) -> tuple[Array, Array]:
        """The slots whose rows still exist, and their canonical points."""
        wanted, layout = slots.tolist(), self._layout
        texts = {slot: self._delivered.pop(slot) for slot in wanted if slot in self._delivered}
        absent = [self._ids[slot] for slot in wanted if slot not in texts]
        rows = self._collection.fetch(absent, Projection(point=True))
        found = self._slot_list([row[ID] for row in rows])
        texts.update(zip(found, layout.fields.point_texts(rows), strict=True))
        points = layout.decode(list(texts.values()), [self._ids[slot] for slot in texts])
        return np.fromiter(texts, int), layout.manifold.canonical(points)


class _PointCache:
    """Canonical points by slot. It starts again when it is full."""

    def __init__(self) -> None:
        self._empty()

    def _empty(self) -> None:
        self.rows: Array = np.empty(0, int)
        self.points: Array = np.empty(0)
        self._used = 0

    @property
    def _is_full(self) -> bool:
        return self.points[: self._used].nbytes > _CACHE_BYTES

    def make_room(self, slots: int) -> None:
        if self._is_full:
            self._empty()
        if slots > len(self.rows):
            self.rows = np.concatenate([self.rows, np.full(2 * slots - len(self.rows), -1)])

    def add(self, slots: Array, points: Array) -> None:
        if self._is_full or not len(points):
            return
        end = self._used + len(points)
        if end > len(self.points):
            grown = np.empty((2 * end, *points.shape[1:]), points.dtype)
            if self._used:
                grown[: self._used] = self.points[: self._used]
            self.points = grown
        self.points[self._used : end] = points
        self.rows[slots], self._used = np.arange(self._used, end), end


def _incidence(columns: Array, present: Array, width: int) -> sparse.csr_array:
    rows = np.nonzero(present)[0]
    return sparse.csr_array(
        (np.ones(len(rows), bool), (rows, columns[present])), (len(columns), width)
    )
