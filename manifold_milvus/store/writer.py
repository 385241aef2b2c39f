"""Writes that never lose, overwrite by accident, or double a row, even beside a reindex.

A reindex announces each of its phases and then waits out the lease. So a write that ends within
the lease of its view needs no further check. Any other looks again, and is repeated if it must be.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from manifold_milvus.arrays import Array, Id, positions, spans
from manifold_milvus.engine import (
    DEFAULT_PARTITION,
    LARGEST_VALUE_BYTES,
    Columns,
    objects,
    requests_for,
)
from manifold_milvus.errors import (
    CollectionBusyError,
    CollectionError,
    DuplicateIdError,
    InvalidInputError,
    ManifoldMilvusError,
    PartialWriteError,
    RefusedError,
    StaleError,
    StoreError,
)
from manifold_milvus.filters import Compare, Key
from manifold_milvus.kernels.threads import map_ahead
from manifold_milvus.progress import progress
from manifold_milvus.records.batch import Batch
from manifold_milvus.records.ids import ID
from manifold_milvus.records.metadata import as_metadata
from manifold_milvus.store import catalog, swap
from manifold_milvus.store.claims import Claims
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.hold import RunningReindexes
from manifold_milvus.store.layout import PARTITION, STAMP, Layout
from manifold_milvus.store.versions import Clock

T = TypeVar("T")

# A reindex that has frozen a collection and shown no life for this long is taken for dead.
PATIENCE_SECONDS = 10.0
_MANY_IDS = 16_384
_ATTEMPTS = 8
_SURELY_SMALL = 500


class Writer:
    """One write call. Use it through ``writing``. ``collection`` follows any swap."""

    def __init__(self, collection: Collection) -> None:
        collection.require_own()
        self.collection, self.written = collection, 0
        self.claims = collection.engine.site.state(Claims, collection.name)
        self._clock = collection.engine.site.state(Clock)

    def insert(self, batch: Batch, partition: str | None, *, generated: bool = False) -> None:
        if not generated and len(stored := self.apply(lambda c: taken(c, batch.ids))):
            (first,) = stored[:1].tolist()
            raise DuplicateIdError(
                f"row {batch.ids.tolist().index(first)} has the id {first!r}, which is already "
                f"stored ({len(stored)} ids of this batch are); use upsert to replace rows"
            )
        # Two processes may race for an id that was given, and then the last must replace the first.
        self.put(batch, [partition or DEFAULT_PARTITION] * len(batch), new=generated)

    def upsert(self, batch: Batch, partition: str | None) -> None:
        """Replace rows. Each stays in its partition unless one is named."""
        homes = np.full(len(batch), partition or DEFAULT_PARTITION, object)
        if not partition and len(self.collection.partitions) > 1:
            stored = self.apply(lambda c: c.homes(batch.ids))
            homes[positions(batch.ids, stored[ID])] = stored[PARTITION]
        self.put(batch, homes.tolist())

    def put(self, batch: Batch, partitions: Sequence[str], *, new: bool = False) -> None:
        """Write each row into its partition."""
        layout, homes = self.collection.layout, objects(partitions)
        self.collection.require_partitions(list(set(partitions)))
        sizes = _sizes(self.collection, batch)

        def encode(rows: Array) -> tuple[Batch, Columns]:
            part = batch if len(rows) == len(batch) else batch.take(rows)
            return part, _columns(layout, part) | {PARTITION: homes[rows]}

        stored: list[Id] = []
        sent: list[Id] = []
        with progress("writing", len(batch)) as advance:
            try:
                for part, columns in map_ahead(encode, requests_for(sizes)):
                    sent = part.ids.tolist()
                    self._put_one(layout, part, columns, new=new)
                    stored += sent
                    sent = []
                    advance(len(part))
            except ManifoldMilvusError as error:
                if not stored and not sent:
                    raise
                raise PartialWriteError(str(error), stored, sent) from error
        self.written += len(batch)

    def _put_one(self, layout: Layout, batch: Batch, columns: Columns, *, new: bool) -> None:
        is_new = iter([new])  # only the first attempt knows that the rows are not there

        def step(collection: Collection) -> None:
            rows = columns
            if (current := collection.layout) is not layout:
                points = current.manifold.validate(batch.points)
                metadata = as_metadata(batch.metadata, len(batch), current.checks)
                rows = _columns(current, Batch(points, batch.ids, metadata))
                rows[PARTITION] = columns[PARTITION]
            stamps = np.full(len(batch), self._clock.stamp())
            collection.put(rows | {STAMP: stamps}, new=next(is_new, False))

        self.apply(step)

    def delete(self, ids: Array) -> None:
        for part in spans(len(ids), _MANY_IDS):
            try:
                self.apply(lambda c: c.engine.delete(c.description, ids[part]))  # noqa: B023
            finally:
                self.claims.note_deleted(ids[part].tolist())
        self.written += len(ids)

    def apply(self, step: Callable[[Collection], T]) -> T:
        """Take a step that bears repeating, until it is in whatever collection has the name."""
        for _ in range(_ATTEMPTS):
            seen = self.wait_until_writable()
            try:
                result = step(seen)
            except (RefusedError, StaleError) as error:
                self.collection = current = seen.reopened()
                changed = isinstance(error, StaleError) or catalog.has_changed(seen, current)
                if not (changed or _phase(current) != _phase(seen) or catalog.load(current)):
                    raise
            else:
                if not seen.is_recent:
                    self.collection = seen.reopened()
                if _phase(self.collection) == _phase(seen):
                    return result
        raise CollectionBusyError("the collection keeps being replaced; try again")

    def wait_until_writable(self) -> Collection:
        engine = self.collection.engine
        started = changed_at = time.monotonic()
        while (hold := self.collection.hold) and hold.frozen:
            is_ours = hold.token in engine.site.state(RunningReindexes)
            is_silent = time.monotonic() - changed_at > PATIENCE_SECONDS
            if not is_ours and (is_silent or not engine.capabilities.shared):
                swap.release(engine, self.collection.name, hold.token)
            elif time.monotonic() - started > max(engine.timeout, 2 * PATIENCE_SECONDS):
                raise CollectionBusyError(
                    f"a reindex has held the collection for {time.monotonic() - started:.0f} s; "
                    "try again, or raise timeout"
                )
            time.sleep(0.02)
            self.collection = self.collection.reopened()
            if self.collection.hold != hold:
                changed_at = time.monotonic()
            elif not is_ours and (is_silent or not engine.capabilities.shared):
                raise CollectionBusyError(
                    "a reindex was interrupted; run it again on the collection by its own name"
                )
        self.collection.prepare_to_write()
        return self.collection

    def flush_if_due(self, *, coming: int = 0, more_to_come: bool = False) -> None:
        engine, written, self.written = self.collection.engine, self.written, 0
        is_due = engine.is_flush_due(self.collection.description, written, coming)
        # An engine that limits its flushes gets one, after the last batch.
        if is_due and not (more_to_come and engine.capabilities.flush_seconds):
            self.flush(wait=False)

    def flush(self, *, wait: bool = True) -> None:
        if self.collection.ttl and not self.collection.engine.capabilities.expires_rows:
            with self.claims.of(None):
                self.delete(self.apply(lambda c: c.expired_ids()))
        self.apply(lambda c: c.engine.flush(c.description, wait=wait))


@contextmanager
def writing(
    collection: Collection, ids: Array | None = None, *, more_to_come: bool = False
) -> Iterator[Writer]:
    """A writer that has these ids, or else the collection, to itself within this process."""
    writer, known = Writer(collection), [] if ids is None else ids.tolist()
    # A small write flushes before it begins, so that it has stored nothing if that fails.
    is_small = len(known) < collection.engine.capabilities.flush_rows
    if known and is_small:
        writer.flush_if_due(coming=len(known))
    with writer.claims.of(None if ids is None else known):
        writer.wait_until_writable()
        yield writer
    if writer.written < collection.engine.capabilities.flush_rows:
        collection.engine.is_flush_due(writer.collection.description, writer.written)
        return
    try:
        writer.flush_if_due(more_to_come=more_to_come)
    except (StoreError, CollectionError) as error:
        raise PartialWriteError(f"all is written, but not flushed: {error}", known, []) from error


def _phase(collection: Collection) -> tuple[Any, ...]:
    """While a copy is under way, a row's stamp tells it of a write, which needs no repeat."""
    hold = collection.hold
    is_felt = hold and (hold.frozen or not collection.stamp_fields)
    return collection.checksum, (hold.token, hold.frozen) if hold and is_felt else None


def _columns(layout: Layout, batch: Batch) -> Columns:
    metadata = layout.metadata_columns(batch.metadata)
    return {ID: batch.ids} | layout.point_columns(batch.points) | metadata


def _sizes(collection: Collection, batch: Batch) -> Array:
    """Each row's bytes in a message, or an error for metadata that this engine cannot hold."""
    layout, engine = collection.layout, collection.engine
    sizes = np.full(len(batch), layout.point_bytes + 4 * layout.vector_dim + 2048)
    for row, metadata in enumerate(batch.metadata):
        if not metadata:
            continue
        for key in metadata.keys() & engine.capabilities.reserved_keys:
            raise InvalidInputError(
                f"row {row} has the metadata {key!r}: {engine.capabilities.name} reserves it; "
                "rename it"
            )
        sizes[row] += (size := len(repr(metadata)))
        if size > _SURELY_SMALL:
            undeclared = {key: metadata[key] for key in metadata if key not in layout.scalars}
            stamp: dict[str, int] = {} if collection.stamp_fields else {STAMP: 2**62}
            if (size := engine.metadata_bytes(undeclared | stamp)) > LARGEST_VALUE_BYTES:
                raise InvalidInputError(
                    f"row {row} has metadata that takes {size} bytes in "
                    f"{engine.capabilities.name}, which holds {LARGEST_VALUE_BYTES}; leave out "
                    "the values that are None, or store large ones elsewhere"
                )
    return sizes


def taken(collection: Collection, ids: Array) -> Array:
    latest = collection.strongly()
    # Each strong read waits for the server's clock, and one clears a large run of new ids.
    if len(ids) > _MANY_IDS:
        low, high = min(ids.tolist()), max(ids.tolist())
        within = latest.scope().where(Compare(Key(ID), ">=", low), Compare(Key(ID), "<=", high))
        if not latest.count(within):
            return ids[:0]
    return ids[positions(collection.homes(ids)[ID], ids) >= 0]
