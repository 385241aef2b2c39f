"""Certified search over points that are held in memory."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.adapters import Adapter, fit_adapter
from manifold_milvus.arrays import Array, Id, blocks
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.progress import progress
from manifold_milvus.records.ids import POINT, as_ids, distinct
from manifold_milvus.records.metadata import Metadata, as_metadata
from manifold_milvus.records.projection import Projection
from manifold_milvus.search.certified import CertifiedSearch, ShortlistHistory, query_batches
from manifold_milvus.search.leaders import Neighbours
from manifold_milvus.search.results import SearchResults
from manifold_milvus.search.source import Goal, PointGroup
from manifold_milvus.search.vector_index import VectorIndex, build_index


class Snapshot:
    """A read-only copy of points, with the client's search and result type and no round trips."""

    def __init__(
        self,
        adapter: Adapter,
        points: Array,
        ids: Array,
        metadata: Sequence[dict[str, Any]] | None = None,
    ) -> None:
        """Copy valid ``points`` and their distinct ``ids``. Users call ``of``."""
        # In id order, so that ties fall as they do in a collection.
        order = np.argsort(ids)
        self.adapter, self.points, self.ids = adapter, points[order], ids[order]
        self._metadata = [metadata[row] for row in order] if metadata else None
        self.points.flags.writeable = self.ids.flags.writeable = False
        self._rows = MemoryRows.of(adapter, adapter.manifold.canonical(self.points))
        self._history = ShortlistHistory()

    @classmethod
    def of(
        cls,
        manifold: Manifold,
        points: ArrayLike,
        ids: ArrayLike | None = None,
        metadata: Metadata | None = None,
    ) -> Self:
        """A snapshot of points that are in no collection. Ids default to the row numbers."""
        adapter, _ = fit_adapter(manifold, points)
        stack = adapter.manifold.validate(points)
        keys = np.arange(len(stack)) if ids is None else distinct(as_ids(ids), len(stack))
        return cls(
            adapter, stack, keys, None if metadata is None else as_metadata(metadata, len(stack))
        )

    def __len__(self) -> int:
        return len(self.ids)

    def search(
        self,
        data: ArrayLike | None = None,
        *,
        ids: ArrayLike | Id | None = None,
        limit: int | None = None,
        radius: float | None = None,
        candidates: int | None = None,
        output_fields: Sequence[str] | None = None,
    ) -> SearchResults:
        """As ``ManifoldClient.search``. ``ids=snapshot.ids`` is a leave-one-out test."""
        if (data is None) == (ids is None):
            raise InvalidInputError("pass either query points or the ids of stored rows")
        goal, projection = Goal.of(limit, radius, candidates), Projection.of(output_fields)
        if data is not None:
            found = self._rows.search(self.adapter.manifold.prepare(data), goal, self._history)
        else:
            own = self._rows_of(ids)
            found = self._rows.search(self._rows.canonical[own], goal, self._history, own)
        entities = [self._entity(row, projection) for row in found.ids] if projection else None
        return SearchResults(found.with_ids(self.ids[found.ids]), entities)

    @cached_property
    def _row_of_id(self) -> dict[Id, int]:
        return {id_: row for row, id_ in enumerate(self.ids.tolist())}

    def _rows_of(self, ids: ArrayLike | Id | None) -> Array:
        try:
            return np.array([self._row_of_id[id_] for id_ in as_ids(ids).tolist()], int)
        except KeyError as error:
            raise InvalidInputError(f"the id {error} is not in the snapshot") from None

    def _entity(self, row: int, projection: Projection) -> dict[str, Any]:
        entity = projection.select(self._metadata[row] if self._metadata else {})
        return entity | {POINT: self.points[row]} if projection.point else entity


class MemoryRows:
    """A ``RowSource`` whose slots and ids are both row numbers."""

    def __init__(self, adapter: Adapter, canonical: Array, index: VectorIndex) -> None:
        self.adapter, self.canonical, self._index = adapter, canonical, index
        self.exact = index.exact
        # One more than there are rows shows that a shortlist has run out.
        self.longest_shortlist = min(len(canonical) + 1, index.longest_shortlist)

    @classmethod
    def of(cls, adapter: Adapter, canonical: Array, *, exact: bool = True) -> Self:
        vectors = np.empty((len(canonical), adapter.dim), np.float32)
        for block in blocks(len(canonical), adapter.dim):
            vectors[block] = adapter.index_vectors(canonical[block])
        return cls(adapter, canonical, build_index(vectors, exact=exact))

    def search(
        self,
        queries: Array,
        goal: Goal,
        history: ShortlistHistory | None = None,
        left_out: Array | None = None,
    ) -> Neighbours:
        history, parts = history or ShortlistHistory(), []
        if goal.candidates is not None:
            goal = Goal(goal.limit, goal.radius, min(goal.candidates, self.longest_shortlist))
        with progress("searching", len(queries), "queries") as advance:
            for batch in query_batches(len(queries), queries[:1].size):
                own = None if left_out is None else left_out[batch]
                parts.append(
                    CertifiedSearch(self.adapter, self, queries[batch], goal, own).run(history)
                )
                advance(batch.stop - batch.start)
        return Neighbours.join(parts)

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        return self._index.nearest(vectors, count)

    def scan(self) -> Iterator[Array]:
        for block in blocks(len(self.canonical), self.canonical[:1].size):
            yield np.arange(block.start, block.stop)

    def points(self, slots: Array) -> Iterator[PointGroup]:
        yield PointGroup(np.arange(len(slots)), self.canonical, slots)

    def ids(self, slots: Array) -> Array:
        return slots
