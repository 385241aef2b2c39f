"""Writes that never lose, overwrite by accident, or double a row, even beside a reindex.

A reindex announces each of its phases and then waits out the lease. So a write that ends within
the lease of its view needs no further check. Any other checks the collection, and may be repeated.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import methodcaller
from typing import TypeVar

import numpy as np

from manifold_milvus.arrays import Array, Id, positions, spans
from manifold_milvus.engine import MESSAGE_BYTES, Scope
from manifold_milvus.errors import (
    AccessDeniedError,
    CollectionBusyError,
    CollectionError,
    DuplicateIdError,
    InvalidInputError,
    ManifoldMilvusError,
    PartialWriteError,
    RefusedError,
    ReplacedError,
    StaleError,
    StoreError,
)
from manifold_milvus.filters import evaluation, tree
from manifold_milvus.filters.tree import EVERYTHING, Compare, Filter, Key
from manifold_milvus.progress import progress
from manifold_milvus.schema import DEFAULT_PARTITION, LARGEST_VALUE_BYTES, Columns, objects
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.ids import ID
from manifold_milvus.search.metadata import as_metadata
from manifold_milvus.search.projection import NO_FIELDS
from manifold_milvus.store import swap
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.layout import PARTITION, STAMP, Layout
from manifold_milvus.store.versions import new_stamps
from manifold_milvus.threads import map_ahead

T = TypeVar("T")

# Whatever its timeout, a writer waits long enough to find that a reindex has died.
_SHORTEST_WAIT_SECONDS = 20
_MANY_IDS = 16_384
_LONGEST_UNCHECKED_METADATA = 500


class Writer:
    """One write call. Use it through ``writing``. ``collection`` follows any swap."""

    def __init__(self, collection: Collection) -> None:
        collection.require_own()
        self.collection, self.written = collection, 0
        # Once something is changed, the call cannot start afresh on another collection.
        self.has_changed = False
        self._process = collection.memory.stores.process
        self.claims = self._process.claims_of(collection.name)

    def insert(self, batch: Batch, partition: str | None, *, generated: bool = False) -> None:
        stored = batch.ids[:0] if generated else self.read(lambda c: taken(c, batch.ids))
        if len(stored):
            (first,) = stored[:1].tolist()
            raise DuplicateIdError(
                f"row {batch.ids.tolist().index(first)} has the id {first!r}, which is already "
                f"stored ({len(stored)} ids of this batch are); use upsert to replace rows"
            )
        # Two processes may race for an id that was given, and then the last must replace the first.
        self.put(batch, [partition or DEFAULT_PARTITION] * len(batch), new=generated)

    def upsert(self, batch: Batch, partition: str | None) -> None:
        """Replace rows. Each stays in its partition unless one is named."""
        ids, found = batch.ids, self.collection.description
        homes = np.full(len(ids), partition or DEFAULT_PARTITION, object)
        if not partition and found.partition_count > 1 and not found.partition_key:
            stored = self.read(lambda c: c.strongly().fetch(ids, NO_FIELDS, extra=[PARTITION]))
            homes[positions(ids, stored[ID])] = stored[PARTITION]
        self.put(batch, homes.tolist())

    def put(self, batch: Batch, partitions: Sequence[str], *, new: bool = False) -> None:
        """Write each row into its partition."""
        self.collection.require_current_format()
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
                is_certain = not sent or isinstance(error, ReplacedError | AccessDeniedError)
                if is_certain and not self.has_changed:
                    raise
                raise PartialWriteError(str(error), stored, sent) from error
        self.written += len(batch)

    def _put_one(self, layout: Layout, batch: Batch, columns: Columns, *, new: bool) -> None:
        def step(collection: Collection) -> None:
            nonlocal new
            rows = columns
            if (current := collection.layout) is not layout:
                points = current.manifold.validate(batch.points)
                metadata = as_metadata(batch.metadata, len(batch), current.checks)
                rows = _columns(current, Batch(points, batch.ids, metadata))
                rows[PARTITION] = columns[PARTITION]
            # Only the first attempt knows that the rows are not there.
            is_first, new = new, False
            collection.put(rows | {STAMP: new_stamps(len(batch))}, new=is_first)

        self.change(step)

    def delete_ids(self, ids: Array) -> int:
        """It returns how many of them existed."""

        def count(collection: Collection) -> int:
            # Rows that a read without a wait finds are there, unless we have just deleted one.
            if not self.claims.may_be_deleted(ids.tolist()):
                quickly = collection.through(collection.engine.using(None, "Bounded"))
                if len(quickly.existing(ids)) == len(ids):
                    return len(ids)
            return len(collection.strongly().existing(ids))

        existing = self.read(count)
        self._delete(ids)
        return existing

    def delete_passing(self, condition: Filter, among: Array | None = None) -> int:
        count = self._delete_where(lambda current: current.scope(condition), among)
        if self.collection.ttl:  # a longer TTL would bring back what had only expired
            self._delete_where(lambda current: _expired(current, condition), among)
        return count

    def _delete(self, ids: Array, filter: Filter | None = None) -> None:
        for part in spans(len(ids), _MANY_IDS):
            self.collection.require_current_format()
            try:
                self.change(methodcaller("delete", ids[part], filter))
            finally:
                self.claims.note_deleted(ids[part].tolist())
        self.written += len(ids)

    def _delete_where(
        self, scope_of: Callable[[Collection], Scope], among: Array | None = None
    ) -> int:
        """Delete the rows that the engine and our own evaluator both find in a scope."""
        ids = self.read(lambda c: confirmed_ids(c.strongly().caught_up(), scope_of(c), among))
        self._delete(ids, scope_of(self.collection).filter)
        # Had another collection taken the name, the deletion would have passed it by.
        self.collection = self.collection.reopened()
        return len(ids)

    def read(self, step: Callable[[Collection], T]) -> T:
        """Take a step that changes no row. Until one has, a failure repeats the whole call."""
        collection = self.wait_until_writable()
        return collection.run(step) if self.has_changed else step(collection)

    def change(self, step: Callable[[Collection], T]) -> T:
        """Take a step that bears repeating, until it is in the collection or its successor."""

        def attempt(collection: Collection) -> T:
            self.collection = collection
            seen = self.wait_until_writable()
            result = step(seen)
            self.has_changed = True  # before the reopening, which may raise
            self.collection = seen.reopened_if_stale()
            if _write_phase(self.collection) != _write_phase(seen):
                raise StaleError("a reindex may have missed the write")
            return result

        try:
            return self.collection.run(attempt)
        except ReplacedError:
            raise
        except StaleError as error:
            raise CollectionBusyError("the collection keeps being replaced; try again") from error

    def wait_until_writable(self) -> Collection:
        self.collection = self.collection.reopened_if_stale()
        engine, started = self.collection.engine, time.monotonic()
        patience, last_heartbeat = engine.capabilities.patience_seconds, started
        while (lock := self.collection.lock) and lock.frozen:
            now = time.monotonic()
            is_dead = now - last_heartbeat >= patience and lock.token not in self._process.reindexes
            if is_dead:
                swap.release(engine, self.collection.name, lock.token)
            elif now - started > max(engine.timeout, _SHORTEST_WAIT_SECONDS):
                raise CollectionBusyError(
                    f"a reindex has held the collection for {now - started:.0f} s; "
                    "try again, or raise timeout"
                )

            time.sleep(0.02)
            self.collection = self.collection.reopened()
            if self.collection.lock != lock:
                last_heartbeat = time.monotonic()
            elif is_dead:
                raise CollectionBusyError(
                    "a reindex was interrupted; run it again on the collection by its own name"
                )
        return self.collection

    def flush(self, *, wait: bool = True) -> None:
        if self.collection.ttl and not self.collection.engine.capabilities.expires_rows:
            with self.claims.of(None):
                self._delete_where(_expired)
        self.read(methodcaller("flush", wait=wait))


@contextmanager
def writing(
    collection: Collection, ids: Array | None = None, *, more_to_come: bool = False
) -> Iterator[Writer]:
    """A writer that has these ids, or else the collection, to itself within this process."""
    writer, known = Writer(collection), [] if ids is None else ids.tolist()
    capabilities = collection.engine.capabilities
    # A small write flushes before it begins, so that it has stored nothing if that fails.
    is_small = 0 < len(known) < capabilities.flush_rows
    if is_small and collection.backlog.is_due(capabilities, len(known)):
        Writer(collection).flush(wait=False)

    with writer.claims.of(None if ids is None else known):
        try:
            writer.wait_until_writable()
            yield writer
        except (RefusedError, StaleError) as error:
            if not writer.has_changed:
                raise
            raise StoreError(
                f"the call stopped part-way, and can be made again: {error}"
            ) from error

    writer.collection.backlog.rows += writer.written
    # An engine that limits its flushes gets one, after the last batch.
    must_wait = more_to_come and capabilities.flush_seconds
    is_large = writer.written >= capabilities.flush_rows
    if is_large and not must_wait and writer.collection.backlog.is_due(capabilities):
        try:
            writer.flush(wait=False)
        except (StoreError, CollectionError) as error:
            message = f"all is written, but not flushed: {error}"
            raise PartialWriteError(message, known, []) from error


def _write_phase(collection: Collection) -> object:
    """A write during which this has changed may have been missed by a reindex.

    While the copy is under way, the next round finds the write, so that needs no repeat.
    """
    lock = collection.lock
    return collection.checksum, lock.token if lock and lock.frozen else None


def requests_for(sizes: Array) -> list[Array]:
    """Row numbers in runs that each fit into one message, given each row's bytes."""
    if not len(sizes):
        return []
    messages = np.cumsum(sizes) // MESSAGE_BYTES
    return np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(messages)) + 1)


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
        if reserved := metadata.keys() & engine.capabilities.reserved_keys:
            raise InvalidInputError(
                f"row {row} has the metadata {min(reserved)!r}: "
                f"{engine.capabilities.name} reserves it; rename it"
            )
        size = len(repr(metadata))
        sizes[row] += size
        if size > _LONGEST_UNCHECKED_METADATA:
            undeclared = {key: metadata[key] for key in metadata if key not in layout.scalars}
            if (size := engine.metadata_bytes(undeclared)) > LARGEST_VALUE_BYTES:
                raise InvalidInputError(
                    f"row {row} has metadata that takes {size} bytes in "
                    f"{engine.capabilities.name}, which holds {LARGEST_VALUE_BYTES}; leave out "
                    "the values that are None, or store large ones elsewhere"
                )
    return sizes


def taken(collection: Collection, ids: Array) -> Array:
    """Those that any client has stored by now."""
    latest = collection.strongly()
    # One count clears a large run of new ids, whose lists a server is slow to parse.
    if len(ids) > _MANY_IDS:
        low, high = min(ids.tolist()), max(ids.tolist())
        within = latest.scope().where(Compare(Key(ID), ">=", low), Compare(Key(ID), "<=", high))
        if not latest.count(within):
            return ids[:0]
    return latest.existing(ids)


def _expired(collection: Collection, condition: Filter = EVERYTHING) -> Scope:
    living = collection.scope()
    return replace(living, filter=~living.filter).where(condition)


def confirmed_ids(collection: Collection, scope: Scope, among: Array | None = None) -> Array:
    """The ids in a scope, or an error unless our own evaluator agrees with the engine."""
    engine, found, tests = collection.engine, collection.description, tree.leaves(scope.filter)
    fields = list({found.field_of(key.name).name for test in tests for key in tree.keys_of(test)})
    rows = engine.scan(scope, fields) if among is None else engine.fetch(scope, among, fields)
    passing = evaluation.passing(scope.filter, found, rows)
    if not passing.all():
        raise StoreError(
            f"{engine.capabilities.name} chose {np.count_nonzero(~passing)} rows that do not pass "
            "the filter, so nothing is deleted; delete by ids, or reword the filter"
        )
    # A server deletes by key, and so would take a copy that fails the filter too.
    ids, is_unique = rows[ID], engine.capabilities.has_unique_keys
    copies = len(ids) if is_unique else collection.count_among(ids, Scope(found))
    if copies > len(ids) and copies > collection.count_among(ids, scope):
        raise StoreError(
            "some of these rows share their ids with rows that do not pass the filter, so "
            "nothing is deleted; run verify to name the ids, and delete or upsert them by id"
        )
    return ids
