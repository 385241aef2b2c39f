"""Writes that never lose, overwrite by accident, or double a row."""

import json
import logging
import time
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
from manifold_milvus.progress import progress
from manifold_milvus.records import Batch
from manifold_milvus.store.collection import FROZEN_PROPERTY, Collection
from manifold_milvus.store.connection import MESSAGE_BYTES
from manifold_milvus.store.layout import DEFAULT_PARTITION, Fields, StaleError
from manifold_milvus.store.table import UNFLUSHED_ROWS

logger = logging.getLogger(__name__)

# A server searches sealed rows several times faster, but limits flushes and dislikes tiny segments.
_SERVER_FLUSH_ROWS = 10_000
_SERVER_FLUSH_SECONDS = 60


class Writer:
    """One write call. Use it through ``writing``."""

    def __init__(self, collection: Collection) -> None:
        self._collection, self._connection = collection, collection.connection
        self.properties = collection.properties

    def insert(self, batch: Batch, partition: str | None, *, check_ids: bool = True) -> None:
        if check_ids and (taken := self._collection.strongly().existing(batch.ids.tolist())):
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
        if partition and not self._connection.is_lite:
            for home in set(homes.values()) - {partition}:
                self.delete([id_ for id_ in homes if homes[id_] == home], home)

    def put(self, batch: Batch, partitions: Sequence[str]) -> None:
        """Write each row into its partition."""
        if named := set(partitions) - {DEFAULT_PARTITION}:
            self._collection.require_partitions(sorted(named))
        stored: list[Id] = []
        with progress("writing", len(batch)) as advance:
            for partition, rows in self._requests(batch, partitions):
                part = batch.take(rows)
                request = self._collection.layout.rows(part, partition)
                try:
                    self._collection.table().put(request, partition)
                    self.confirm()
                except (StoreError, CollectionBusyError) as error:
                    raise PartialWriteError(str(error), stored, part.ids.tolist()) from error
                stored += part.ids.tolist()
                advance(len(part))
        self._collection.habits.unflushed_rows += len(batch)

    def delete(self, ids: Sequence[Id], partition: str | None = None) -> None:
        self._collection.table().delete(ids, partition)
        self.confirm()

    def confirm(self) -> None:
        """Raise unless a reindex that starts now would still see what has been written."""
        description = self._connection.call("describe_collection", self._collection.name)
        self.properties = description["properties"]
        if Fields.found_in(description) != self._collection.layout.fields:
            raise StaleError("the collection was replaced during the write")
        _refuse_if_frozen(self.properties)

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
def writing(collection: Collection, *, settle: bool = True) -> Iterator[Writer]:
    """A writer that has the collection to itself within this process."""
    with collection.connection.lock(collection.layout.fields.checksum):
        writer = Writer(collection)
        writer.confirm()
        yield writer
        if settle:
            _flush_if_due(collection)


def flush(collection: Collection, **options: bool) -> None:
    """Seal recent rows, so that they are indexed and searched at full speed."""
    connection, name = collection.connection, collection.name
    collection.habits.unflushed_rows, collection.habits.flushed_at = 0, time.monotonic()
    if connection.is_lite and collection.index_type != "FLAT":
        # Lite indexes in the background, and until then scans by L2, which can exhaust memory.
        # Loading waits for the index.
        with connection.lock(""):
            connection.call("release_collection", name)
            connection.call("flush", name)
            connection.load(name)
    else:
        connection.call("flush", name, **options)


def _flush_if_due(collection: Collection) -> None:
    habits = collection.habits
    if collection.connection.is_lite:
        due = habits.unflushed_rows >= UNFLUSHED_ROWS
    else:
        rested = time.monotonic() - habits.flushed_at > _SERVER_FLUSH_SECONDS
        due = rested and habits.unflushed_rows >= _SERVER_FLUSH_ROWS
    if due:
        try:
            flush(collection, retry_on_rate_limit=False, _async=not collection.connection.is_lite)
        except StoreError as error:
            logger.info("the rows are stored, but were not flushed: %s", error)


def _refuse_if_frozen(properties: dict[str, str]) -> None:
    if properties.get(FROZEN_PROPERTY):
        raise CollectionBusyError(
            "the collection is being reindexed and takes no writes; try again when that ends. "
            "If the reindex was interrupted, run it again"
        )
