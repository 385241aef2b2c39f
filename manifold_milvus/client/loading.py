"""Bringing a collection's points into memory."""

import numpy as np

from manifold_milvus.adapters import Adapter, fit_adapter
from manifold_milvus.arrays import Array
from manifold_milvus.engine import Scope
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.projection import Projection, Record
from manifold_milvus.store.collection import Collection


def read_all(
    collection: Collection, scope: Scope, projection: Projection, ids: Array | None = None
) -> tuple[Batch, Array]:
    """Every point of a scope, or those with ``ids``, with the wanted metadata, and their stamps."""
    if ids is None:
        ids = collection.ids(scope)
    manifold = collection.manifold
    points: Array = np.empty((len(ids), *manifold.point_shape), manifold.dtype)
    found, stamps = np.empty_like(ids), np.empty(len(ids), np.int64)
    count = 0
    metadata: list[Record] = []
    nothing: Record = {}  # rows without metadata share it, to save memory
    for page in collection.pages(Projection(True, projection.keys), scope, ids=ids):
        batch = collection.layout.batch(page)
        rows = slice(count, count + len(batch))
        points[rows], found[rows] = batch.points, batch.ids
        stamps[rows] = collection.layout.stamps(page)
        count += len(batch)
        metadata += [projection.select(row) or nothing for row in batch.metadata]
    return Batch(points[:count], found[:count], metadata), stamps[:count]


def adapter_for_memory(collection: Collection, points: Array) -> Adapter:
    """The collection's own, unless it was made for another kind of index or by someone else."""
    if collection.adapter.name not in ("own", "bands"):
        return collection.adapter
    return fit_adapter(collection.manifold, points if len(points) else None)[0]
