"""Changing the rows of a collection."""

from itertools import chain
from typing import Any

from manifold_milvus.arrays import Id
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.records.batch import Batch
from manifold_milvus.records.ids import as_ids
from manifold_milvus.records.metadata import Metadata
from manifold_milvus.service.spectral import updates
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.spectral import SpectralBuild
from manifold_milvus.store.writer import writing


def insert(
    collection: Collection, data: Any, ids: Any, metadata: Metadata, partition: str | None
) -> dict[str, Any]:
    batch, ids_given = Batch.of(collection.manifold, collection.spec.id_type, data, ids, metadata)
    with writing(collection) as writer, updates.embedding(collection, writer, batch):
        writer.insert(batch, partition, check_ids=ids_given)
    return {"insert_count": len(batch), "ids": batch.ids.tolist()}


def upsert(
    collection: Collection, data: Any, ids: Any, metadata: Metadata, partition: str | None
) -> dict[str, Any]:
    batch, ids_given = Batch.of(collection.manifold, collection.spec.id_type, data, ids, metadata)
    if len(batch) and not ids_given:
        raise InvalidInputError(
            "upsert needs the ids of the rows; use insert to have them generated"
        )
    with writing(collection) as writer, updates.embedding(collection, writer, batch):
        writer.upsert(batch, partition)
    return {"upsert_count": len(batch), "ids": batch.ids.tolist()}


def delete(collection: Collection, ids: Any, filter: str, partition: str | None) -> dict[str, int]:
    if (ids is None) == (not filter):
        raise InvalidInputError("delete needs either ids or a filter, and not both")
    latest = collection.strongly()
    table = latest.table(filter, [partition] if partition else None)
    doomed: list[Id]
    with writing(collection) as writer:
        if ids is None:
            doomed = list(chain.from_iterable(latest.id_pages(table)))
        else:
            doomed = list(latest.existing(as_ids(ids, collection.spec.id_type).tolist(), table))
        writer.delete(doomed)
        updates.remove(collection, SpectralBuild.in_service(writer.properties), doomed)
    return {"delete_count": len(doomed)}
