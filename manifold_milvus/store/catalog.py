"""Opening collections by name."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from manifold_milvus.engine import DEFAULT_PARTITION, Description, Engine
from manifold_milvus.errors import (
    CollectionBusyError,
    DamagedSpecError,
    InvalidInputError,
    RefusedError,
    StaleError,
    StoreError,
)
from manifold_milvus.records.ids import RESERVED_PREFIX
from manifold_milvus.store import creation, format1, spec_storage, swap
from manifold_milvus.store.attached import (
    AttachedCollection,
    AttachedLayout,
    Attachment,
    vector_index,
)
from manifold_milvus.store.blueprint import Blueprint
from manifold_milvus.store.collection import Collection, Memory, Stores
from manifold_milvus.store.layout import Fields, Layout
from manifold_milvus.store.names import SPECTRAL_PROPERTY, is_name
from manifold_milvus.store.spec import Spec

logger = logging.getLogger(__name__)
T = TypeVar("T")

_ATTEMPTS = 5
_TURN_SECONDS = 0.02
_LONGEST_CREATION_SECONDS = 30


class Catalog:
    """Opens collections by name, and remembers their specs."""

    def __init__(self, engine: Engine, stores: Stores | None = None) -> None:
        self.engine, self.stores = engine, stores or Stores(engine)
        self._opened: dict[str, Collection] = {}
        self._turn = threading.RLock()
        # Stands in for a spec that is lost, given the collection.
        self.lost_spec: Callable[[Description], Spec] | None = None

    def run(
        self,
        name: str,
        work: Callable[[Collection], T],
        timeout: float | None = None,
        consistency_level: str | None = None,
        *,
        recent: bool = False,
    ) -> T:
        """Do ``work``, and again if the collection was swapped, renamed or released meanwhile.

        ``recent`` saves round trips by trusting a view that was checked a moment ago.
        """
        engine = self.engine.using(timeout, consistency_level)
        collection = self.open(name, engine, recent=recent and consistency_level != "Strong")
        for _ in range(_ATTEMPTS - 1):
            try:
                return work(collection)
            except (RefusedError, StaleError, InvalidInputError) as error:
                # The input may only be wrong for the collection that had this name a moment ago.
                seen, collection = collection, self.open(name, engine)
                changed = isinstance(error, StaleError) or has_changed(seen, collection)
                if not (changed or (isinstance(error, RefusedError) and load(collection))):
                    raise
                logger.debug("%r changed during a call, which is repeated: %s", name, error)
        return work(collection)

    def open(self, name: str, engine: Engine | None = None, *, recent: bool = False) -> Collection:
        engine = engine or self.engine
        known = self._opened.get(name) if isinstance(name, str) else None
        if known and recent and known.is_recent and known.description.address == name:
            return replace(known, engine=engine)
        asked_at = time.monotonic()
        has_turn = self._turn.acquire(timeout=_TURN_SECONDS)
        try:
            # A look that began after this call did is as good as its own, so threads share one.
            known = known and self._opened.get(name)
            if known and known.checked_at > asked_at and known.description.address == name:
                return replace(known, engine=engine)
            for _ in range(_ATTEMPTS - 1):
                try:
                    return self._open(engine, name, known)
                except (RefusedError, StaleError):
                    time.sleep(0.05)  # a reindex may be between its renames
            return self._open(engine, name, known)
        finally:
            if has_turn:
                self._turn.release()

    def forget(self, name: str) -> None:
        """Have the next call look at the collection afresh."""
        if is_name(name) and (known := self._opened.get(name)):
            self._opened[name] = replace(known, checked_at=float("-inf"))

    def _open(self, engine: Engine, name: str, known: Collection | None) -> Collection:
        started = time.monotonic()
        found = swap.locate(engine, name)
        if not Fields.found_in(found) and (attachment := Attachment.on(found)):
            return self._open_attached(engine, name, found, attachment, known, started)
        fields = creation.require_fields(found)
        if known and known.layout.fields != fields:
            known = None
        if known:
            spec, text = known.spec, known.layout.text
        else:
            spec, text = self._read_spec(engine, found, fields)
        if found.properties.get(creation.UNFINISHED_PROPERTY):
            creation.finish(engine, found)

        if known and list(known.description.by_name) == list(found.by_name):
            layout = known.layout
        else:
            layout = Layout(spec, text, fields, Blueprint.of(found).scalars)
        is_old = format1.is_format_1(found)
        collection = (format1.Format1Collection if is_old else Collection)(
            engine,
            swap.own_name(engine, found, name),
            found.with_lengths(layout.point_lengths) if is_old else found,
            layout,
            tuple(engine.indexes(found.address)),
            _partitions(engine, found),
            known.memory if known else Memory(self.stores),
            started,
            partial(self.open, name),
        )
        _require_index(collection)
        if not known:
            load(collection)
            engine.expect_unseen_writes(found)
        self._opened[name] = collection
        return collection

    def _open_attached(
        self,
        engine: Engine,
        name: str,
        found: Description,
        attachment: Attachment,
        known: Collection | None,
        started: float,
    ) -> Collection:
        indexes = tuple(engine.indexes(found.address))
        index = vector_index(name, indexes, attachment.vector_field)
        if known and known.checksum != creation.checksum_of(found):
            known = None
        is_same = known and (known.description.fields, known.indexes) == (found.fields, indexes)
        self._opened[name] = collection = AttachedCollection(
            engine,
            found.name,
            found,
            known.layout if known and is_same else AttachedLayout.of(found, attachment, index),
            indexes,
            _partitions(engine, found),
            known.memory if known else Memory(self.stores),
            started,
            partial(self.open, name),
        )
        if not known:
            load(collection)
            engine.expect_unseen_writes(found)
        return collection

    def _read_spec(self, engine: Engine, found: Description, fields: Fields) -> tuple[Spec, str]:
        name, deadline = found.address, time.monotonic() + _LONGEST_CREATION_SECONDS
        while (text := spec_storage.read(engine, found, fields.checksum)) is None:
            if not found.properties.get(creation.UNFINISHED_PROPERTY):
                break
            if time.monotonic() > deadline:
                raise CollectionBusyError(
                    f"{name!r} is still being created. If that was interrupted, it holds no rows: "
                    "drop it and create it again"
                )
            time.sleep(0.2)
            found = swap.locate(engine, name)
        if text is None and format1.is_format_1(found):
            text = format1.read_spec(engine, found, fields)
        if text is not None:
            return Spec.parse(text, name), text
        if Fields.found_in(swap.locate(engine, name)) != fields:
            raise StaleError("the collection was replaced during the call; try again")
        if self.lost_spec:
            return self.lost_spec(found), ""
        raise DamagedSpecError(
            f"the spec of {name!r} is damaged or missing. Its points are intact: rebuild it with "
            f"`manifold-milvus reindex {name} --manifold ...`"
        )


def has_changed(seen: Collection, current: Collection) -> bool:
    def identity(collection: Collection) -> object:
        found, build = collection.description, collection.properties.get(SPECTRAL_PROPERTY)
        return found.address, found.fields, collection.partitions, collection.indexes, build

    return identity(seen) != identity(current)


def load(collection: Collection) -> bool:
    """Load whatever a restart, a rename or an administrator has released, and say if any was."""
    found = collection.description
    return collection.engine.load(found.address, creation.wanted_replicas(found))


def _partitions(engine: Engine, found: Description) -> tuple[str, ...]:
    if found.partition_key or found.partition_count == 1:
        return (DEFAULT_PARTITION,)
    names = engine.partitions(found.address)
    return tuple(sorted(name for name in names if not name.startswith(RESERVED_PREFIX)))


def _require_index(collection: Collection) -> None:
    field, metric = collection.layout.fields.vector, collection.spec.metric
    found = next((index for index in collection.indexes if index.field == field), None)
    if found is None:
        raise StaleError(
            f"{collection.name!r} has no index on {field}; create one by {metric} with MilvusClient"
        )
    if found.metric != metric and collection.layout.text:
        raise StoreError(
            f"the index of {collection.name!r} measures by {found.metric}, and its vectors are "
            f"made for {metric}; create it again by that metric with MilvusClient"
        )
