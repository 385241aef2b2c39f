"""A collection as a source of candidates, for one batch of queries."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array, Id, spans
from manifold_milvus.records import ID, LONGEST_ID_BYTES, Projection
from manifold_milvus.search.source import PointGroup
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.connection import MOST_ROWS
from manifold_milvus.store.filters import literal
from manifold_milvus.store.layout import BUCKETS
from manifold_milvus.store.table import Row, Table

_CACHE_BYTES = 256 * 2**20
# Points come with the hits while that costs less than a second request: small points, which are
# cheap even when queries share them, or a small reply.
_SMALL_POINT_BYTES = 1024
_SMALL_REPLY_BYTES = 2**18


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
        self._delivered: dict[int, Row] = {}
        self._cache = _PointCache()

    def slots(self, ids: Sequence[Id]) -> Array:
        for id_ in ids:
            if id_ not in self._slots:
                self._slots[id_] = len(self._ids)
                self._ids.append(id_)
        return np.fromiter(map(self._slots.__getitem__, ids), int, len(ids))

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
            found = slots[row, : len(hits)] = self.slots(hits.ids)
            scores[row, : len(hits)] = hits.distances
            if with_points:
                self._delivered.update(zip(found.tolist(), hits, strict=True))
        return slots, np.where(slots < 0, np.inf, layout.squared_distances(vectors, scores))

    def scan(self) -> Iterator[Array]:
        for ids in self._collection.id_pages(self._table):
            for page in spans(len(ids), self._collection.rows_per_page):
                yield self.slots(ids[page])

    def points(self, slots: Array) -> Iterator[PointGroup]:
        wanted = np.unique(slots)
        for page in spans(len(wanted), 4 * self._collection.rows_per_page):
            part = wanted[page]
            self._cache.make_room(len(self._ids))
            self._load(part[self._cache.rows[part] < 0].tolist())
            rows = self._cache.rows[slots]
            positions = np.flatnonzero((slots >= part[0]) & (slots <= part[-1]) & (rows >= 0))
            if len(positions):
                yield PointGroup(positions, self._cache.points, rows[positions])

    def bucket_members(self, keys: Array) -> tuple[Array, Array]:
        """Each query, given by its row of bucket keys, paired with the slots that share one."""
        distinct, columns = np.unique(keys, return_inverse=True)
        found: dict[Id, list[int]] = {}
        for part in spans(len(distinct), 2048):
            condition = f"array_contains_any({BUCKETS}, {literal(distinct[part])})"
            for page in self._table.id_pages(condition):
                ids = [id_ for id_ in page if id_ not in found]
                size = LONGEST_ID_BYTES + 10 * keys.shape[1]
                rows = self._collection.table().fetch(ids, [BUCKETS], size)
                found.update((row[ID], list(row[BUCKETS])) for row in rows)
        stored = np.array(list(found.values()), np.int64).reshape(len(found), keys.shape[1])
        places = np.searchsorted(distinct, stored).clip(max=len(distinct) - 1)
        asked = _incidence(columns.reshape(keys.shape), np.ones(keys.shape, bool), len(distinct))
        held = _incidence(places, distinct[places] == stored, len(distinct))
        owners, members = (asked @ held.T).nonzero()
        return owners.astype(int), self.slots(list(found))[members]

    def _load(self, slots: list[int]) -> None:
        rows = [
            self._delivered.pop(slot)["entity"] | {ID: self._ids[slot]}
            for slot in slots
            if slot in self._delivered
        ]
        if len(rows) < len(slots):
            here = {row[ID] for row in rows}
            ids = [self._ids[slot] for slot in slots if self._ids[slot] not in here]
            rows += self._collection.fetch(ids, Projection(point=True))
        if rows:
            points = self._layout.manifold.canonical(self._layout.points(rows))
            self._cache.add(self.slots([row[ID] for row in rows]), points)


class _PointCache:
    """Canonical points by slot. It starts again when it is full."""

    def __init__(self) -> None:
        self._empty()

    def _empty(self) -> None:
        self.rows: Array = np.empty(0, int)
        self.points: Array = np.empty(0)
        self._used = 0

    def make_room(self, slots: int) -> None:
        if self.points[: self._used].nbytes > _CACHE_BYTES:
            self._empty()
        if slots > len(self.rows):
            self.rows = np.concatenate([self.rows, np.full(2 * slots - len(self.rows), -1)])

    def add(self, slots: Array, points: Array) -> None:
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
