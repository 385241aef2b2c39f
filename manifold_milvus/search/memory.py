"""Rows in memory, as a corpus and as a source of candidates."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, blocks, digests, sorted_positions
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.filters.tree import EVERYTHING, Filter
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.groups import Groups
from manifold_milvus.search.history import ShortlistHistory
from manifold_milvus.search.ids import POINT, as_ids, ids_of_hits
from manifold_milvus.search.projection import NO_FIELDS, Projection, Record
from manifold_milvus.search.request import Request
from manifold_milvus.search.selection import Schema, Selection
from manifold_milvus.search.source import Part, PointGroup, RowSource
from manifold_milvus.search.vector_index import VectorIndex, build_index, restricted


class MemoryCorpus:
    """A ``Corpus`` that never changes. Its rows are in order of id, as a collection's ties are."""

    parts_at_once = 1

    def __init__(
        self,
        adapter: Adapter,
        batch: Batch,
        canonical: Array,
        vectors: Array | None = None,
        schema: Schema | None = None,
        *,
        exact: bool = True,
    ) -> None:
        self.adapter, self.manifold = adapter, adapter.manifold
        self.batch, self.canonical = batch, canonical
        self.vectors = index_vectors(adapter, canonical) if vectors is None else vectors
        self.index = build_index(self.vectors, adapter.metric, exact=exact)
        self.history = ShortlistHistory()
        self.selection = Selection(batch, schema or Schema())
        self._groups: dict[str, Array] = {}

    @classmethod
    def of_points(cls, adapter: Adapter, canonical: Array, *, exact: bool = True) -> Self:
        """Bare points, whose ids are their row numbers."""
        batch = Batch(canonical, np.arange(len(canonical)), [{}] * len(canonical))
        return cls(adapter, batch, canonical, exact=exact)

    @cached_property
    def digests(self) -> Array:
        return digests(self.manifold.pack(self.batch.points))

    @cached_property
    def by_inner_product(self) -> tuple[Array, VectorIndex]:
        """The points with their own lengths, and an index of them."""
        vectors = self.batch.points.astype(np.float32)
        return vectors, build_index(vectors, "IP", exact=True)

    def groups(self, key: str) -> Array:
        if key not in self._groups:
            self._groups[key] = Groups().numbers(row.get(key) for row in self.batch.metadata)
        return self._groups[key]

    def as_ids(self, given: Any) -> Array:
        given = ids_of_hits(given, self.selection.schema.key)
        if not len(self.batch):
            return as_ids(given)
        return as_ids(given, "str" if self.batch.ids.dtype == object else "int")

    def points_of(self, ids: Array) -> Array:
        rows = sorted_positions(self.batch.ids, ids)
        if (rows < 0).any():
            raise InvalidInputError(
                f"the id {ids.tolist()[rows.argmin()]!r} is not in the snapshot"
            )
        return np.asarray(self.canonical[rows])

    def has_key(self, key: str) -> bool:
        is_declared = key in self.selection.schema.fields
        return is_declared or any(row.get(key) is not None for row in self.batch.metadata)

    def passing(
        self, filter: str, params: Mapping[str, Any] | None
    ) -> tuple[Adapter, Array, Array]:
        """The adapter, and the canonical points and ids of the rows that pass a filter."""
        marks = self.selection.passing(self.selection.parse(filter, params))
        return self.adapter, self.canonical[marks], self.batch.ids[marks]

    def parts(self, request: Request, count: int) -> Iterator[Part]:
        _refuse_search_params(request.search_params)
        for queries, condition, mask in self.selection.distinct(request, count):
            yield Part(queries, partial(self._rows, request.projection, condition, mask))

    def _rows(self, projection: Projection, condition: Filter, mask: Array | None) -> "MemoryRows":
        if condition is not EVERYTHING:
            passing = self.selection.passing(condition)
            mask = passing if mask is None else passing & mask
        return MemoryRows(self, mask, projection)


class MemoryRows(RowSource):
    """The rows that a ``mask`` marks. Its slots are their row numbers."""

    def __init__(
        self, corpus: MemoryCorpus, mask: Array | None = None, projection: Projection = NO_FIELDS
    ) -> None:
        self._corpus, self._mask, self._projection = corpus, mask, projection
        self.adapter, self.history, self.exact = corpus.adapter, corpus.history, corpus.index.exact
        self.has_own_ranking = corpus.selection.schema.ranks_by_inner_product
        self._index: VectorIndex = corpus.index
        self._size = len(corpus.canonical) if mask is None else int(np.count_nonzero(mask))
        if mask is not None:
            self._index = restricted(corpus.index, corpus.vectors, self.adapter.metric, mask)
        # One more than there are rows shows that a shortlist has run out.
        self.longest_shortlist = min(self.size + 1, corpus.index.longest_shortlist)

    @property
    def size(self) -> int:
        return self._size

    def nearest(self, vectors: Array, count: int, cutoffs: Array | None) -> tuple[Array, Array]:
        return self._index.nearest(vectors, count)

    def own_ranking(self, points: Array, count: int) -> tuple[Array, Array]:
        vectors, index = self._corpus.by_inner_product
        if self._mask is not None:
            index = restricted(index, vectors, "IP", self._mask)
        slots, _ = index.nearest(points.astype(np.float32), count)
        return slots, np.full(slots.shape, np.nan)

    def scan(self) -> Iterator[Array]:
        points = self._corpus.canonical
        slots = np.arange(len(points)) if self._mask is None else np.flatnonzero(self._mask)
        return (slots[block] for block in blocks(len(slots), points[:1].size))

    def points(self, slots: Array) -> Iterator[PointGroup]:
        yield PointGroup(slice(None), self._corpus.canonical, slots)

    def slots(self, ids: Array) -> Array:
        slots = sorted_positions(self._corpus.batch.ids, ids)
        if self._mask is not None and len(self._mask):
            slots[~self._mask[slots]] = -1
        return slots

    def ids(self, slots: Array) -> Array:
        return np.asarray(self._corpus.batch.ids[slots])

    def groups(self, slots: Array, key: str) -> Array:
        return np.asarray(self._corpus.groups(key)[slots])

    def values(self, slots: Array, key: str) -> list[Any]:
        return [self._corpus.batch.metadata[slot].get(key) for slot in slots.tolist()]

    def entities(self, slots: Array) -> list[Record | None]:
        batch, projection = self._corpus.batch, self._projection
        entities = [projection.select(batch.metadata[slot]) for slot in slots.tolist()]
        if projection.point:
            for entity, slot in zip(entities, slots, strict=True):
                entity.setdefault(POINT, self.adapter.manifold.present(batch.points[slot]))
        return list(entities)

    def have_moved(self, slots: Array, stamps: Array, digests: Array) -> Array:
        return np.asarray(self._corpus.digests[slots] != digests)


def index_vectors(adapter: Adapter, canonical: Array) -> Array:
    vectors = np.empty((len(canonical), adapter.dim), np.float32)
    for block in blocks(len(canonical), adapter.dim):
        vectors[block] = adapter.index_vectors(canonical[block])
    return vectors


def _refuse_search_params(given: Mapping[str, Any] | None) -> None:
    if given:
        raise InvalidInputError(
            f"a snapshot searches exactly, so search_params can hold nothing, not {given!r:.60}"
        )
