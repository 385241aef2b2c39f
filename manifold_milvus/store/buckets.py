"""Under LSH, finding the rows that share a bucket with a query."""

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array, spans
from manifold_milvus.engine import Scope
from manifold_milvus.filters.tree import Contains, Key
from manifold_milvus.schema import Columns, joined, take
from manifold_milvus.search.ids import ID
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.layout import BUCKETS


def bucket_members(
    collection: Collection, scope: Scope, vectors: Array
) -> tuple[Columns, Array, Array]:
    """The rows that are found, how many each query has, and their numbers, query by query."""
    assert collection.spec.hashes
    keys, engine = collection.spec.hashes.buckets(vectors), collection.engine
    distinct, columns = np.unique(keys, return_inverse=True)
    pages = []
    for part in spans(len(distinct), engine.capabilities.values_in_a_filter):
        sharing = Contains(Key(BUCKETS), False, tuple(distinct[part].tolist()))
        pages.append(collection.scan(scope.where(sharing), [BUCKETS]))
    rows = joined(pages)
    rows = take(rows, np.unique(rows[ID], return_index=True)[1])

    stored = np.array(rows[BUCKETS].tolist(), np.int64).reshape(-1, keys.shape[1])
    places = np.searchsorted(distinct, stored).clip(max=len(distinct) - 1)
    asked = _incidence(columns.reshape(keys.shape), np.ones(keys.shape, bool), len(distinct))
    held = _incidence(places, distinct[places] == stored, len(distinct))
    shared = (asked @ held.T).tocsr()
    return rows, np.diff(shared.indptr), shared.indices


def _incidence(columns: Array, present: Array, width: int) -> sparse.csr_array:
    entries = np.ones(present.sum(), bool), (np.nonzero(present)[0], columns[present])
    return sparse.csr_array(entries, (len(columns), width))
