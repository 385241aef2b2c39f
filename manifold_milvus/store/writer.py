"""Writes that never lose, overwrite by accident, or double a row."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from manifold_milvus.arrays import Array, Id
from manifold_milvus.errors import (
    CollectionBusyError,
    DuplicateIdError,
    PartialWriteError,
    StoreError,
)
from manifold_milvus.kernels.threads import map_ahead
from manifold_milvus.progress import progress
from manifold_milvus.records.batch import Batch
from manifold_milvus.records.ids import ID
from manifold_milvus.store.collection import FROZEN_PROPERTY, Collection
from manifold_milvus.store.connection import MESSAGE_BYTES, MOST_ROWS
from manifold_milvus.store.filters import literal
from manifold_milvus.store.layout import DEFAULT_PARTITION, PARTITION, Fields, StaleError
from manifold_milvus.store.table import Row


class Writer:
    """One write call. Use it through ``writing``."""

    def __init__(self, collection: Collection) -> None:
        self._collection, self._connection = collection, collection.connection
        self.properties, self.written = collection.properties, 0

    def insert(self, batch: Batch, partition: str | None, *, check_ids: bool = True) -> None:
        if check_ids and (taken := self._taken(batch.ids.tolist())):
            first = next(iter(taken))
            raise DuplicateIdError(
                f"row {batch.ids.tolist().index(first)} has the id {first!r}, which is already "
                f"stored ({len(taken)} ids of this batch are); use upsert to replace rows"
            )
        self.put(batch, [partition or DEFAULT_PARTITION] * len(batch))

    def upsert(self, batch: Batch, partition: str | None) -> None:
        """Replace rows. Each stays in its partition unless one is named."""
        ids = batch.ids.tolist()
        homes = self._collection.strongly().existing(ids) if self._collection.has_partitions else {}
        self.put(batch, [partition or homes.get(id_, DEFAULT_PARTITION) for id_ in ids])
        # A server replaces a row within one partition only. Lite's delete would take the new row.
        if partition and homes and not self._connection.is_lite:
            elsewhere = self._collection.table(f"{PARTITION} != {literal(partition)}")
            strays = self._collection.existing(list(homes), elsewhere)
            for home in set(strays.values()):
                self.delete([id_ for id_ in strays if strays[id_] == home], home)

    def put(self, batch: Batch, partitions: Sequence[str]) -> None:
        """Write each row into its partition."""
        if named := set(partitions) - {DEFAULT_PARTITION}:
            self._collection.require_partitions(sorted(named))

        def encode(task: tuple[str, Array]) -> tuple[str, Batch, list[Row]]:
            partition, part = task[0], batch.take(task[1])
            return partition, part, self._collection.layout.rows(part, partition)

        stored: list[Id] = []
        with progress("writing", len(batch)) as advance:
            for partition, part, request in map_ahead(encode, self._requests(batch, partitions)):
                try:
                    self._collection.table().put(request, partition)
                    self.confirm()
                except (StoreError, CollectionBusyError) as error:
                    raise PartialWriteError(str(error), stored, part.ids.tolist()) from error
                stored += part.ids.tolist()
                advance(len(part))
        self.written += len(batch)
        self._collection.note_write()

    def delete(self, ids: Sequence[Id], partition: str | None = None) -> None:
        self._collection.table().delete(ids, partition)
        self.confirm()

    def drop_partition(self, partition: str) -> None:
        name = self._collection.name
        if not self._connection.is_lite:
            self._connection.call("release_partitions", name, [partition])
        self._connection.call("drop_partition", name, partition)

    def confirm(self) -> None:
        """Raise unless a reindex that starts now would still see what has been written."""
        description = self._connection.call("describe_collection", self._collection.name)
        self.properties = description["properties"]
        if Fields.found_in(description) != self._collection.layout.fields:
            raise StaleError("the collection was replaced during the write")
        _refuse_if_frozen(self.properties)

    def _taken(self, ids: list[Id]) -> dict[Id, str]:
        latest = self._collection.strongly()
        # Each strong read waits for the server's clock, and one clears a large run of new ids.
        if len(ids) > MOST_ROWS:
            within = f"{ID} >= {literal(min(ids))} and {ID} <= {literal(max(ids))}"
            if not latest.table().count(within):
                return {}
        return latest.existing(ids)

    def _requests(self, batch: Batch, partitions: Sequence[str]) -> Iterator[tuple[str, Array]]:
        layout = self._collection.layout
        fixed = layout.point_bytes + 4 * layout.vector_dim + 2048
        sizes = np.array([fixed + (len(json.dumps(row)) if row else 0) for row in batch.metadata])
        members = defaultdict(list)
        for row, partition in enumerate(partitions):
            members[partition].append(row)
        for partition, rows in members.items():
            requests = np.cumsum(sizes[rows]) // MESSAGE_BYTES
            for request in np.split(np.array(rows), np.flatnonzero(np.diff(requests)) + 1):
                yield partition, request


@contextmanager
def writing(collection: Collection, *, more_to_come: bool = False) -> Iterator[Writer]:
    """A writer that has the collection to itself within this process."""
    with collection.connection.lock(collection.layout.fields.checksum):
        writer = Writer(collection)
        writer.confirm()
        yield writer
        # A server is flushed once, after the last batch; Lite slows down unless flushed as it goes.
        if collection.connection.is_lite or not more_to_come:
            collection.table().settle(writer.written, is_flat=collection.index_type == "FLAT")


def _refuse_if_frozen(properties: dict[str, str]) -> None:
    if properties.get(FROZEN_PROPERTY):
        raise CollectionBusyError(
            "the collection is being reindexed and takes no writes; try again when that ends. "
            "If the reindex was interrupted, run it again"
        )
