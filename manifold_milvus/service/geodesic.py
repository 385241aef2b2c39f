"""Nearest rows of a collection by geodesic distance."""

from collections.abc import Mapping
from typing import Any

from manifold_milvus.arrays import Array, spans
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.certified import CertifiedSearch
from manifold_milvus.search.leaders import Neighbours
from manifold_milvus.search.source import Goal
from manifold_milvus.store.candidates import StoredRows
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.table import Table

# Buckets can hold much of the collection, and every member is paired with its query.
_HASHED_QUERIES = 256


def nearest(
    collection: Collection,
    table: Table,
    queries: Array,
    goal: Goal,
    left_out: Array | None = None,
    search_params: Mapping[str, Any] | None = None,
) -> Neighbours:
    """One batch of canonical queries. ``left_out`` is an id for each query to ignore."""
    rows = StoredRows(collection, table, search_params)
    own = None if left_out is None else rows.slots(left_out.tolist())
    hashes = collection.spec.hashes
    if hashes is None:
        search = CertifiedSearch(collection.adapter, rows, queries, goal, own)
        return search.run(collection.shortlists)

    if goal.candidates is not None:
        raise InvalidInputError("an LSH index takes its candidates from buckets; drop candidates=")
    parts = []
    for part in spans(len(queries), _HASHED_QUERIES):
        skipped = None if own is None else own[part]
        search = CertifiedSearch(collection.adapter, rows, queries[part], goal, skipped)
        parts.append(search.rerank(*rows.bucket_members(hashes.buckets(search.vectors))))
    return Neighbours.join(parts)
