"""Verbs that change rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, positions
from manifold_milvus.client.base import Connected
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.filters.tree import all_of, one_of
from manifold_milvus.reports import Deleted, Inserted, Updated, Upserted
from manifold_milvus.search.batch import Batch, reusable
from manifold_milvus.search.ids import ID, as_ids, distinct, require_order
from manifold_milvus.search.metadata import Metadata, as_metadata, as_rows
from manifold_milvus.store.collection import WHOLE_ROWS, Collection
from manifold_milvus.store.layout import PARTITION
from manifold_milvus.store.names import check_name
from manifold_milvus.store.writer import Writer, writing
from manifold_milvus.telemetry import observed


class WritingVerbs(Connected):
    @observed
    def insert(
        self,
        collection_name: str,
        data: Any,
        ids: Any = None,
        metadata: Metadata = None,
        *,
        partition_name: str | None = None,
        timeout: float | None = None,
    ) -> Inserted:
        """Add rows. Nothing is written if any is invalid.

        An id that is stored already, or comes twice, raises ``DuplicateIdError``.

        Parameters
        ----------
        data : array_like, shape (n_rows, *point_shape), or list of dicts
            Points, or rows with a "point", an "id" and metadata.
        ids : int, str, or a list of them, optional
            By default they are generated.
        metadata : dict of columns, DataFrame, or list of dicts, optional
            A value for each row: JSON, or of a declared field's type.
        partition_name : str, optional
            Where the rows go.
        """
        ids, metadata, partition = reusable(ids), reusable(metadata), _named(partition_name)

        def insert(collection: Collection) -> Inserted:
            batch, ids_given = _batch(collection, data, ids, metadata)
            with writing(collection, batch.ids) as writer:
                writer.insert(batch, partition, generated=not ids_given)
            return {"insert_count": len(batch), "ids": batch.ids.tolist()}

        return self.catalog.run(collection_name, insert, timeout, recent=True)

    @observed
    def upsert(
        self,
        collection_name: str,
        data: Any,
        ids: Any = None,
        metadata: Metadata = None,
        *,
        partition_name: str | None = None,
        timeout: float | None = None,
    ) -> Upserted:
        """Add rows, or replace stored ones whole. They are given as to ``insert``, with their ids.

        Without a ``partition_name``, a stored row stays in its own partition.
        """
        ids, metadata, partition = reusable(ids), reusable(metadata), _named(partition_name)

        def upsert(collection: Collection) -> Upserted:
            batch, ids_given = _batch(collection, data, ids, metadata)
            if len(batch) and not ids_given:
                raise InvalidInputError(
                    "upsert needs the ids of the rows; use insert to have them generated"
                )
            with writing(collection, batch.ids) as writer:
                writer.upsert(batch, partition)
            return {"upsert_count": len(batch), "ids": batch.ids.tolist()}

        return self.catalog.run(collection_name, upsert, timeout, recent=True)

    @observed
    def update(
        self, collection_name: str, ids: Any, metadata: Metadata, *, timeout: float | None = None
    ) -> Updated:
        """Change some metadata of stored rows. Their points, partitions and other keys stay.

        ``ids`` and ``metadata`` are given as to ``insert``. If an id is not stored, or a value has
        the wrong type, nothing is written.
        """
        ids, metadata = reusable(ids), reusable(metadata)
        return self.catalog.run(
            collection_name, lambda c: _update(c, ids, metadata), timeout, recent=True
        )

    @observed
    def delete(
        self,
        collection_name: str,
        ids: Any = None,
        *,
        filter: str = "",
        filter_params: Mapping[str, Any] | None = None,
        partition_name: str | None = None,
        timeout: float | None = None,
    ) -> Deleted:
        """Delete rows, either by ids or by filter. ``delete_count`` counts those that existed.

        With a ``partition_name``, only rows of that partition are deleted.
        """
        ids, partition = reusable(ids), _named(partition_name)

        def delete(collection: Collection) -> Deleted:
            collection.require_own()
            condition = collection.strongly().parse(filter, filter_params)
            if (ids is None) == (not filter or filter.isspace()):
                raise InvalidInputError("delete needs either ids or a filter, and not both")
            keys = None if ids is None else np.unique(as_ids(ids, collection.spec.id_type))
            with writing(collection, keys) as writer:
                if keys is not None and not partition:
                    return {"delete_count": writer.delete_ids(keys)}
                if partition:
                    writer.collection.require_partitions([partition])
                    condition = all_of(condition, one_of(PARTITION, [partition]))
                return {"delete_count": writer.delete_passing(condition, keys)}

        return self.catalog.run(collection_name, delete, timeout, recent=True)

    def flush(self, collection_name: str, timeout: float | None = None) -> None:
        """Seal recent rows so that they are indexed. Rows are stored and found without this."""
        self.catalog.run(collection_name, lambda c: Writer(c).flush(), timeout)


def _named(partition: Any) -> str | None:
    return None if partition is None or str(partition) == "" else check_name(partition, "partition")


def _batch(collection: Collection, data: Any, ids: Any, metadata: Metadata) -> tuple[Batch, bool]:
    collection.require_own()
    id_type, declared = collection.spec.id_type, collection.layout.checks
    return Batch.of(collection.manifold, id_type, data, ids, metadata, declared)


def _update(collection: Collection, ids: Any, metadata: Metadata) -> Updated:
    require_order(ids)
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
