"""Items: the groups of rows that regional search pools."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array, Id, spans
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.records.ids import LONGEST_ID_BYTES, id_array
from manifold_milvus.records.projection import Projection
from manifold_milvus.spectral.embeddings import Embeddings
from manifold_milvus.spectral.pooling import pooling_weights
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.spectral import EmbeddingTable, Entries, SpectralBuild


def item_keys(group_by: str | None, ids: Array, metadata: Sequence[dict[str, Any]]) -> Array:
    """Each row's item as JSON text, which keeps 7 apart from "7"."""
    if group_by is None:
        return np.full(len(ids), "", object)
    keys = []
    for id_, row in zip(ids.tolist(), metadata, strict=True):
        key = json.dumps(row.get(group_by), ensure_ascii=False)
        if type(row.get(group_by)) not in (int, str) or len(key.encode()) > LONGEST_ID_BYTES:
            raise InvalidInputError(
                f"the row with id {id_!r} has {group_by}={row.get(group_by)!r:.60}; spectral items "
                "are named by an integer or a short string in every row"
            )
        keys.append(key)
    return id_array(keys, "str")


def pool(
    collection: Collection, build: SpectralBuild, keys: Array, points: Array, rows: Embeddings
) -> Entries:
    """Entries for the items of some rows, given with their canonical points."""
    items, item_of_row = np.unique(keys, return_inverse=True)
    descriptors = collection.adapter.encode_canonical(points)
    pooled = rows.combine(pooling_weights(item_of_row, descriptors, build.pooling))
    empty, zeros = sparse.csr_array(pooled.anchors.shape), np.zeros(len(items), int)
    embeddings = Embeddings(pooled.vectors, pooled.anchors, empty)
    return Entries(items, embeddings, empty, zeros, zeros.astype(float), zeros, items)


def repool(collection: Collection, build: SpectralBuild, keys: set[Id]) -> None:
    """Bring these items up to date with their rows."""
    if not keys:
        return
    latest = collection.strongly()
    rows, items = EmbeddingTable(latest, build), EmbeddingTable(collection, build, of_items=True)
    ordered = sorted(keys)
    for part in spans(len(ordered), 1024):
        members = rows.get(rows.ids_where("item", ordered[part]), whole=False)
        batch = collection.layout.batch(latest.fetch(members.ids, Projection(point=True)))
        present = members.positions(batch.ids)
        points = collection.manifold.canonical(batch.points)
        embeddings = members.embeddings.take(present)
        pooled = pool(collection, build, members.items[present], points, embeddings)
        items.put(pooled)
        items.delete(sorted(set(ordered[part]) - set(pooled.ids)))
