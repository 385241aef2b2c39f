"""Changing the rows of a collection."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, positions
from manifold_milvus.engine import joined
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.filters import all_of, one_of
from manifold_milvus.records.batch import Batch
from manifold_milvus.records.ids import ID, as_ids, distinct
from manifold_milvus.records.metadata import Metadata, as_metadata, as_rows
from manifold_milvus.service.reports import Deleted, Inserted, Updated, Upserted
from manifold_milvus.store.collection import WHOLE_ROWS, Collection
from manifold_milvus.store.layout import PARTITION
from manifold_milvus.store.writer import Writer, writing


def _batch(collection: Collection, data: Any, ids: Any, metadata: Metadata) -> tuple[Batch, bool]:
    collection.require_own()
    id_type, declared = collection.spec.id_type, collection.layout.checks
    return Batch.of(collection.manifold, id_type, data, ids, metadata, declared)


def insert(
    collection: Collection, data: Any, ids: Any, metadata: Metadata, partition: str | None
) -> Inserted:
    batch, ids_given = _batch(collection, data, ids, metadata)
    with writing(collection, batch.ids) as writer:
        writer.insert(batch, partition, generated=not ids_given)
    return {"insert_count": len(batch), "ids": batch.ids.tolist()}


def upsert(
    collection: Collection, data: Any, ids: Any, metadata: Metadata, partition: str | None
) -> Upserted:
    batch, ids_given = _batch(collection, data, ids, metadata)
    if len(batch) and not ids_given:
        raise InvalidInputError(
            "upsert needs the ids of the rows; use insert to have them generated"
        )
    with writing(collection, batch.ids) as writer:
        writer.upsert(batch, partition)
    return {"upsert_count": len(batch), "ids": batch.ids.tolist()}


def update(collection: Collection, ids: Any, metadata: Metadata) -> Updated:
    keys = as_ids(ids, collection.spec.id_type)
    changes = as_rows(metadata, len(distinct(keys, len(keys))))
    with writing(collection, keys) as writer:
        batch, partitions = writer.apply(lambda current: _stored(current.strongly(), keys))
        merged = [row | dict(change) for row, change in zip(batch.metadata, changes, strict=True)]
        batch = Batch(batch.points, keys, as_metadata(merged, len(keys), collection.layout.checks))
        writer.put(batch, partitions)
    return {"update_count": len(keys), "ids": keys.tolist()}


def _stored(collection: Collection, ids: Array) -> tuple[Batch, list[str]]:
    nothing = collection.fetch(ids[:0], WHOLE_ROWS, extra=[PARTITION])
    rows = joined([nothing, *collection.pages(WHOLE_ROWS, extra=[PARTITION], ids=ids)])
    for row in np.flatnonzero(positions(rows[ID], ids) < 0).tolist():
        raise InvalidInputError(
            f"row {row} has the id {ids.tolist()[row]!r}, which is not stored; insert it first"
        )
    return collection.layout.batch(rows), rows[PARTITION].tolist()


def delete(
    collection: Collection,
    ids: Any,
    filter: str,
    params: Mapping[str, Any] | None,
    partition: str | None,
) -> Deleted:
    condition = collection.parse(filter, params)
    if (ids is None) == (not filter or filter.isspace()):
        raise InvalidInputError("delete needs either ids or a filter, and not both")
    keys = None if ids is None else np.unique(as_ids(ids, collection.spec.id_type))

    def doomed(current: Collection) -> Array:
        scope = current.scope(condition, [partition] if partition else ())
        if keys is None:
            return current.strongly().ids(scope)
        # Rows that a read without a wait finds are there, unless this process has just deleted one.
        is_quick = not partition and not writer.claims.may_be_deleted(keys.tolist())
        if is_quick and len(current.at_level("Bounded").existing(keys)) == len(keys):
            return keys
        return current.strongly().existing(keys, scope)

    def expired(current: Collection) -> Array:
        chosen = condition if keys is None else one_of(ID, keys.tolist())
        homes = [one_of(PARTITION, [partition])] if partition else []
        return current.strongly().expired_ids(all_of(chosen, *homes))

    with writing(collection, keys) as writer:
        found = writer.apply(doomed)
        writer.delete(found)
        # A longer TTL would bring back what had only expired.
        if collection.ttl and (keys is None or len(found) < len(keys)):
            writer.delete(writer.apply(expired))
    return {"delete_count": len(found)}


def empty_partition(writer: Writer, partition: str) -> None:
    def members(current: Collection) -> Array:
        return current.strongly().ids(current.scope(one_of(PARTITION, [partition])))

    writer.delete(writer.apply(members))
