"""Opening collections by name.

A call has one collection. Its name is resolved once, and the call then stays with that collection
or with the successor that a reindex declares for it. Otherwise it starts afresh, or fails.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from manifold_milvus.engine import Engine
from manifold_milvus.errors import (
    AccessDeniedError,
    CollectionBusyError,
    CollectionNotFoundError,
    DamagedSpecError,
    RefusedError,
    ReplacedError,
    SpecError,
    StaleError,
    StoreError,
)
from manifold_milvus.schema import Description, IndexInfo
from manifold_milvus.store import creation, format1, helpers, spec_storage, swap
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

T = TypeVar("T")

_OPENINGS = 5
_SHARING_SECONDS = 0.02
_LONGEST_CREATION_SECONDS = 30


class Catalog:
    """Opens collections by name, and remembers their specs."""

    def __init__(self, stores: Stores) -> None:
        self.engine, self.stores = stores.engine, stores
        self._opened: dict[str, Collection] = {}
        self._describing = threading.RLock()
        # The field to read of a collection that is neither ours nor attached, if it has several.
        self.vector_field: str | None = None
        # Stands in for a spec that is lost, given the collection.
        self.lost_spec: Callable[[Description], Spec] | None = None

    def afresh(self) -> "Catalog":
        """One that reads the stored specs, and not this client's memory of them."""
        return Catalog(self.stores)

    def run(
        self,
        name: str,
        work: Callable[[Collection], T],
        timeout: float | None = None,
        consistency_level: str | None = None,
        *,
        recent: bool = False,
    ) -> T:
        """Do ``work`` on the collection, and start afresh if another takes its name meanwhile.

        ``recent`` saves round trips by trusting a description from a moment ago.
        """
        engine = self.engine.using(timeout, consistency_level)
        collection = self.open(name, engine, recent=recent and consistency_level != "Strong")
        return collection.run(work, afresh=lambda: self.open(name, engine))

    def read(
        self,
        name: str,
        work: Callable[[Collection], T],
        timeout: float | None = None,
        consistency_level: str | None = None,
    ) -> T:
        """As ``run``, for work that changes nothing."""

        def checked(collection: Collection) -> T:
            result = work(collection)
            # An old server does not say that a name has changed hands between two requests.
            collection.reopened_if_stale()  # which raises if it was replaced
            return result

        return self.run(name, checked, timeout, consistency_level, recent=True)

    def open(self, name: str, engine: Engine | None = None, *, recent: bool = False) -> Collection:
        engine = engine or self.engine
        known = self._opened.get(name) if isinstance(name, str) else None
        if known and recent:
            is_alias = name != known.description.name
            if engine.still_holds(known.checked_at, alias=is_alias):
                return known.through(engine)

        asked_at = time.monotonic()
        is_first = self._describing.acquire(timeout=_SHARING_SECONDS)
        try:
            # Reuse a description that another thread fetched after this call began.
            known = self._opened.get(name) if known else None
            if known and known.checked_at > asked_at:
                return known.through(engine)
            for _ in range(_OPENINGS - 1):
                try:
                    return self._open(engine, name, recent=recent)
                except (RefusedError, StaleError):
                    time.sleep(0.05)  # a reindex may be between its renames
            return self._open(engine, name, recent=recent)
        finally:
            if is_first:
                self._describing.release()

    def reopen(self, former: Collection) -> Collection:
        """The same collection as it is now, or its successor."""
        try:
            current = self.open(former.name, former.engine)
        except DamagedSpecError:
            raise
        except (CollectionNotFoundError, SpecError):  # none, or one that is not ours
            current = None
        if current is None or not current.continues(former):
            raise ReplacedError(f"{former.name!r} was dropped, renamed or replaced during the call")
        return current

    def forget(self, name: str) -> None:
        """Have the next call describe the collection afresh, and let go of its build."""
        for key, known in list(self._opened.items()):
            if is_name(name) and name in (key, known.name):
                known.memory.build = None
                self._opened[key] = replace(known, checked_at=float("-inf"))

    def _open(self, engine: Engine, name: str, *, recent: bool) -> Collection:
        started = time.monotonic()
        found = self._locate(engine, name)
        own_name = swap.own_name(engine, found, name)
        known = self._opened.get(own_name)
        former_build = known.properties.get(SPECTRAL_PROPERTY, "") if known else ""
        if former_build != found.properties.get(SPECTRAL_PROPERTY, ""):
            if known:
                known.memory.build = None
            self._release_lost_builds(engine)
        if known and _identity(known.description) != _identity(found):
            known = None

        if known and recent and engine.still_holds(known.checked_at) and known.description == found:
            collection = known.through(engine)  # only the alias was in doubt
        else:
            kind, layout, index = self._read_layout(engine, found, known)
            memory = known.memory if known else Memory(self.stores)
            collection = kind(engine, own_name, found, layout, index, memory, started, self.reopen)
        if not known:
            engine.expect_unseen_writes(found)
        self._opened[own_name] = self._opened[name] = collection.through(self.engine)
        return collection

    def _locate(self, engine: Engine, name: str) -> Description:
        try:
            return swap.locate(engine, name)
        except CollectionNotFoundError:
            # What this client holds of a collection that someone else has dropped goes too.
            if is_name(name) and (gone := self._opened.pop(name, None)):
                gone.memory.build = None
                if gone.name == name:
                    self.stores.disk.discard(helpers.helper_prefixes(gone.description))
            raise

    def _release_lost_builds(self, engine: Engine) -> None:
        """Let go of each build that anyone has dropped or replaced, whatever its collection."""
        memories = [known.memory for known in list(self._opened.values())]
        if not any(memory.build for memory in memories):
            return
        try:
            tables = engine.list_collections()
        except AccessDeniedError:
            tables = []  # so all go, and those in service are mapped again when they are needed
        for memory in memories:
            if (loaded := memory.build) and loaded.table not in tables:
                memory.build = None

    def _read_layout(
        self, engine: Engine, found: Description, known: Collection | None
    ) -> tuple[type[Collection], Layout, IndexInfo]:
        is_unchanged = known and list(known.description.by_name) == list(found.by_name)
        if not (fields := Fields.found_in(found)):
            if known and is_unchanged:
                index = known.vector_index
                if engine.indexes(found.name, index.field) == [index]:
                    return AttachedCollection, known.layout, index
            if not (attachment := Attachment.on(found)):
                # Without a nonce, each opening gives it the same checksum.
                attachment = Attachment.plan(engine, found, self.vector_field).replaced(nonce="")
            index = vector_index(engine, found, attachment.vector_field)
            return AttachedCollection, AttachedLayout(engine, found, attachment, index), index

        if known and is_unchanged:
            layout = known.layout
        else:
            spec, text = self._read_spec(engine, found, fields)
            layout = Layout(spec, text, fields, Blueprint.of(found).scalars)
        if found.properties.get(creation.UNFINISHED_PROPERTY):
            creation.finish(engine, found)
        kind = Collection if fields.has_stamps else format1.Format1Collection
        return kind, layout, _vector_index(engine, found, layout)

    def _read_spec(self, engine: Engine, found: Description, fields: Fields) -> tuple[Spec, str]:
        name, deadline = found.name, time.monotonic() + _LONGEST_CREATION_SECONDS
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
        if text is None and not fields.has_stamps:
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


def _identity(found: Description) -> object:
    """What stays the same for as long as a collection's layout does."""
    return helpers.checksum_of(found) or found.id


def _vector_index(engine: Engine, found: Description, layout: Layout) -> IndexInfo:
    field, metric = layout.fields.vector, layout.spec.metric
    indexes = engine.indexes(found.name, field)
    if not indexes:
        raise StaleError(
            f"{found.name!r} has no index on {field}; create one by {metric} with MilvusClient"
        )
    if indexes[0].metric != metric and layout.text:
        raise StoreError(
            f"the index of {found.name!r} measures by {indexes[0].metric}, and its vectors are "
            f"made for {metric}; create it again by that metric with MilvusClient"
        )
    return indexes[0]
