"""Nearest rows of a collection by geodesic distance."""

from manifold_milvus.arrays import Array, spans
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.proof import CertifiedSearch
from manifold_milvus.search.source import Request
from manifold_milvus.store.rows import StoredRows

# Buckets can hold much of the collection, and every member is paired with its query.
_HASHED_QUERIES = 256


def nearest(
    rows: StoredRows, queries: Array, request: Request, left_out: Array | None = None
) -> Neighbours:
    """One batch of canonical queries. ``left_out`` is an id for each query to ignore."""
    collection = rows.collection
    own = None if left_out is None else rows.slots(left_out)
    hashes = collection.spec.hashes
    if hashes is None:
        search = CertifiedSearch(collection.adapter, rows, queries, request, own)
        return search.run(collection.memory.shortlists)

    if request.candidates is not None:
        raise InvalidInputError("an LSH index takes its candidates from buckets; drop candidates=")
    parts = []
    for part in spans(len(queries), _HASHED_QUERIES):
        skipped = None if own is None else own[part]
        search = CertifiedSearch(collection.adapter, rows, queries[part], request, skipped)
        parts.append(search.rerank(rows.bucket_members(hashes.buckets(search.hashable_vectors()))))
    return Neighbours.join(parts)
