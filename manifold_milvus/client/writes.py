"""Changing the rows of a collection."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, positions
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.filters import Filter, all_of, one_of
from manifold_milvus.reports import Deleted, Inserted, Updated, Upserted
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.ids import ID, as_ids, distinct
from manifold_milvus.search.metadata import Metadata, as_metadata, as_rows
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
        batch, partitions = writer.read(lambda current: _stored(current.strongly(), keys))
        merged = [row | dict(change) for row, change in zip(batch.metadata, changes, strict=True)]
        batch = Batch(batch.points, keys, as_metadata(merged, len(keys), collection.layout.checks))
        writer.put(batch, partitions)
    return {"update_count": len(keys), "ids": keys.tolist()}


def _stored(collection: Collection, ids: Array) -> tuple[Batch, list[str]]:
    rows = collection.fetch(ids, WHOLE_ROWS, extra=[PARTITION])
    if (missing := positions(rows[ID], ids) < 0).any():
        row = int(missing.argmax())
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
    collection.require_own()
    condition = collection.strongly().parse(filter, params)
    if (ids is None) == (not filter or filter.isspace()):
        raise InvalidInputError("delete needs either ids or a filter, and not both")
    keys = None if ids is None else np.unique(as_ids(ids, collection.spec.id_type))

    with writing(collection, keys) as writer:
        if keys is not None and not partition:
            count = writer.read(lambda current: _count_existing(writer, current, keys))
            writer.delete(keys)
            return {"delete_count": count}
        if partition:
            writer.collection.require_partitions([partition])
            condition = all_of(condition, one_of(PARTITION, [partition]))
        return {"delete_count": delete_passing(writer, condition, keys)}


def _count_existing(writer: Writer, collection: Collection, ids: Array) -> int:
    # Rows that a read without a wait finds are there, unless this process has just deleted one.
    is_quick = not writer.claims.may_be_deleted(ids.tolist())
    if is_quick and len(collection.at_level("Bounded").existing(ids)) == len(ids):
        return len(ids)
    return len(collection.strongly().existing(ids))


def delete_passing(writer: Writer, condition: Filter, among: Array | None = None) -> int:
    count = writer.delete_where(lambda current: current.scope(condition), among)
    if writer.collection.ttl:  # a longer TTL would bring back what had only expired
        writer.delete_where(lambda current: current.expired(condition), among)
    return count
