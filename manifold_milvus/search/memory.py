"""Rows in memory as a source of candidates."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, blocks
from manifold_milvus.progress import progress
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.proof import CertifiedSearch, ShortlistHistory, query_batches
from manifold_milvus.search.source import PointGroup, Request
from manifold_milvus.search.vector_index import build_index


class MemoryRows:
    """A ``RowSource`` whose slots and ids are both row numbers."""

    is_remote = False

    def __init__(
        self,
        adapter: Adapter,
        canonical: Array,
        vectors: Array | None = None,
        *,
        exact: bool = True,
    ) -> None:
        self.adapter, self.canonical = adapter, canonical
        self.vectors = index_vectors(adapter, canonical) if vectors is None else vectors
        self._index = build_index(self.vectors, adapter.metric, exact=exact)
        self._groups = np.empty(0, int)
        self.exact = self._index.exact
        # One more than there are rows shows that a shortlist has run out.
        self.longest_shortlist = min(len(canonical) + 1, self._index.longest_shortlist)

    def in_groups(self, groups: Array) -> Self:
        grouped = copy(self)
        grouped._groups = groups
        return grouped

    def search(
        self,
        queries: Array,
        request: Request,
        history: ShortlistHistory | None = None,
        left_out: Array | None = None,
        allowed: Array | None = None,
    ) -> Neighbours:
        history, parts = history or ShortlistHistory(), []
        if request.candidates is not None:
            request = replace(request, candidates=min(request.candidates, self.longest_shortlist))
        with progress("searching", len(queries), "queries") as advance:
            for batch in query_batches(len(queries), queries[:1].size):
                own, mask = (None if side is None else side[batch] for side in (left_out, allowed))
                search = CertifiedSearch(self.adapter, self, queries[batch], request, own, mask)
                parts.append(search.run(history))
                advance(batch.stop - batch.start)
        return Neighbours.join(parts)

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        return self._index.nearest(vectors, count)

    def scan(self) -> Iterator[Array]:
        for block in blocks(len(self.canonical), self.canonical[:1].size):
            yield np.arange(block.start, block.stop)

    def prefetch(self, slots: Array) -> None:
        pass

    def points(self, slots: Array) -> Iterator[PointGroup]:
        yield PointGroup(np.arange(len(slots)), self.canonical, slots)

    def groups(self, slots: Array) -> Array:
        return np.asarray(self._groups[slots])

    def ids(self, slots: Array) -> Array:
        return slots


def index_vectors(adapter: Adapter, canonical: Array) -> Array:
    vectors = np.empty((len(canonical), adapter.dim), np.float32)
    for block in blocks(len(canonical), adapter.dim):
        vectors[block] = adapter.index_vectors(canonical[block])
    return vectors
