"""Regional search: several descriptors a query, and one score an item."""

import json
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from manifold_milvus.arrays import Array, Id, spans
from manifold_milvus.engine import Scope, objects
from manifold_milvus.errors import CollectionError, InvalidInputError, InvalidPointError
from manifold_milvus.filters import EVERYTHING
from manifold_milvus.progress import progress
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.results import SearchResults
from manifold_milvus.service.spectral.seeds import find_seeds
from manifold_milvus.service.spectral.tables import (
    admission,
    as_neighbours,
    rank_table,
    require_build,
)
from manifold_milvus.spectral.embeddings import Embeddings
from manifold_milvus.spectral.ranking import Scores
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.spectral import EmbeddingTable

_BATCH_QUERIES = 64


def search_items(
    collection: Collection, scope: Scope, queries: Sequence[ArrayLike], limit: int
) -> SearchResults:
    """Each query is a stack of descriptors, and each hit an item."""
    build = require_build(collection)
    if build.group_by is None:
        raise CollectionError(
            "regional search needs items: call build_spectral(group_by=...) first"
        )
    rows = EmbeddingTable(collection, build)
    pooled = EmbeddingTable(collection, build, of_items=True)

    def with_matching_row(keys: Sequence[Id]) -> Sequence[Id]:
        if scope.filter == EVERYTHING:
            return keys
        matching = collection.existing(collection.as_ids(rows.ids_where("item", keys)), scope)
        return list(rows.column(matching.tolist(), "item").values())

    def matching_items() -> Array:
        return objects(sorted(set(with_matching_row(pooled.ids().tolist()))))

    stacks = [_prepare_regions(collection, number, query) for number, query in enumerate(queries)]
    index, admit, parts = _ItemIndex(rows, pooled), admission(with_matching_row), []
    with progress("searching", len(stacks), "queries") as advance:
        for part in spans(len(stacks), _BATCH_QUERIES):
            seeds = find_seeds(collection, build, np.concatenate(stacks[part]), None)
            owners = np.repeat(np.arange(len(stacks[part])), [len(stack) for stack in stacks[part]])
            summing = sparse.csr_array(
                (np.ones(len(owners), int), (owners, np.arange(len(owners))))
            )
            embedded = build.spectrum.queries(seeds.observed.combine(summing), exact_hops=True)
            scores = rank_table(pooled, embedded, limit, admit, matching_items, index=index)
            parts.append(as_neighbours(scores, summing @ seeds.n_geodesics))
            advance(len(stacks[part]))
    found = Neighbours.join(parts)
    names = [json.loads(key) for key in found.ids]
    dtype = np.int64 if all(isinstance(name, int) for name in names) else object
    return SearchResults(found.with_ids(np.array(names, dtype)), measure="score")


class _ItemIndex:
    """Items as an ``EmbeddingIndex``. An item stands on the nodes of all its rows."""

    def __init__(self, rows: EmbeddingTable, items: EmbeddingTable) -> None:
        self._rows, self._items = rows, items

    def top(self, vectors: Array, count: int) -> tuple[Scores, sparse.csr_array]:
        return self._items.top(vectors, count)

    def at_nodes(self, nodes: Array) -> tuple[Array, Embeddings]:
        keys = self._rows.column(self._rows.ids_where("node", nodes.tolist()), "item")
        entries = self._items.get(list(set(keys.values())), whole=False)
        return entries.ids, entries.embeddings


def _prepare_regions(collection: Collection, number: int, query: ArrayLike) -> Array:
    try:
        points = collection.manifold.prepare(query)
    except InvalidPointError as error:
        raise InvalidPointError(error.index, f"of query {number} {error.problem}") from None
    if not len(points):
        raise InvalidInputError(f"query {number} has no descriptors")
    return points
