"""Spectral ranking on a stored collection: building, loading, and following its rows."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from manifold_milvus import telemetry
from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, positions
from manifold_milvus.client import geodesic
from manifold_milvus.client.loading import adapter_for_memory, read_all
from manifold_milvus.engine import Scope
from manifold_milvus.errors import CollectionError, UnreachableError
from manifold_milvus.filters import Compare, Key, one_of
from manifold_milvus.filters.tree import conditions_on
from manifold_milvus.reports import SpectralReport
from manifold_milvus.schema import Columns, joined
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.ids import ID
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.projection import Projection
from manifold_milvus.search.source import Request
from manifold_milvus.spectral.building import build_index
from manifold_milvus.spectral.index import BuildOptions, SpectralIndex
from manifold_milvus.spectral.live import LiveIndex, Stamped
from manifold_milvus.spectral.report import report
from manifold_milvus.store import creation, format1, swap
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.layout import STAMP
from manifold_milvus.store.names import BUILD_NUMBER_PROPERTY, SPECTRAL_PROPERTY, spectral_prefix
from manifold_milvus.store.rows import StoredRows
from manifold_milvus.store.spectral import (
    BuildTable,
    StoredBuild,
    build_number,
    new_table_name,
    table_in_service,
)
from manifold_milvus.store.writer import writing

logger = logging.getLogger(__name__)

# New rows near a query are seen at once. The others are looked for this often, but within a
# bounded share of the time, and no one call places more than so many.
_LOOK_SECONDS, _QUICK_LOOK_SECONDS, _REST_AFTER_A_LOOK = 1.0, 0.05, 20
_MOST_PLACED = 8192
# How far a write may lag behind its stamp.
_LAG_NANOSECONDS = 10 * 10**9


@dataclass
class _Loaded:
    """A client's copy of the build with this property, and when it last looked for new rows."""

    text: str
    live: LiveIndex
    index_type: str
    lock: threading.Lock = field(default_factory=threading.Lock)
    revision: object = None
    looked_at: float = float("-inf")
    look_seconds: float = 0.0
    # Rows with later stamps may be new.
    watermark: int = 0


class StoredCorpus:
    """A ``Corpus``. Rows that it checks are read with ``projection``, and kept in ``seen``."""

    def __init__(
        self,
        collection: Collection,
        scope: Scope,
        tenant_key: str | None,
        projection: Projection | None = None,
        efforts: Any = None,
    ) -> None:
        self._collection, self._scope, self._tenant_key, self._efforts = (
            collection,
            scope,
            tenant_key,
            efforts,
        )
        self._projection, self._everything = projection or Projection(), collection.scope()
        # A TTL's bound moves with the clock, and is no part of the caller's filter.
        asked = conditions_on(scope.filter, lambda name: name != STAMP)
        is_plain = not asked and scope.partitions == self._everything.partitions
        self.filter_key = "" if is_plain else repr((asked, scope.partitions))
        self.adapter: Adapter = collection.adapter
        self.seen: list[Columns] = []
        self._known = Stamped(collection.as_ids(()), np.empty(0, int))

    def around(
        self, points: Array, request: Request, left_out: Array | None
    ) -> tuple[Neighbours, Array]:
        tenants = conditions_on(self._scope.filter, lambda name: name == self._tenant_key)
        rows = StoredRows(self._collection, self._everything.where(*tenants), self._efforts)
        found = geodesic.nearest(rows, points, request, left_out)
        stamps = rows.stamps(found.ids)
        if not self.filter_key:
            self._remember(Stamped(found.ids, stamps))
        return found, stamps

    def within(self, tenant: Any, points: Array, request: Request, left_out: Array) -> Neighbours:
        own = [one_of(self._tenant_key, [tenant])] if self._tenant_key else []
        return geodesic.nearest(
            StoredRows(self._collection, self._everything.where(*own)), points, request, left_out
        )

    def nearest(self, points: Array, request: Request, left_out: Array | None) -> Neighbours:
        return geodesic.nearest(
            StoredRows(self._collection, self._scope, self._efforts), points, request, left_out
        )

    def present(self, ids: Array, *, filtered: bool = True) -> Stamped:
        collection, known = self._collection, self._known
        places = positions(known.ids, ids) if not self._projection else np.full(len(ids), -1)
        wanted = Projection(
            self._projection.point or not collection.stamp_fields, self._projection.keys
        )
        rows = collection.fetch(ids[places < 0], wanted, self._scope if filtered else None)
        if filtered and self._projection:
            self.seen.append(rows)
        places = places[places >= 0]
        return Stamped(
            np.append(known.ids[places], rows[ID]),
            np.append(known.stamps[places], collection.stamps(rows)),
        )

    def passing(self) -> Stamped:
        rows = _versions(self._collection, self._scope)
        if self._collection.stamp_fields:
            self._remember(rows)
        return rows

    def read(self, ids: Array, keys: Sequence[str]) -> tuple[Batch, Array]:
        collection, projection = self._collection, Projection(True, tuple(keys))
        rows = joined(
            [collection.fetch(ids[:0], projection), *collection.pages(projection, ids=ids)]
        )
        return collection.layout.batch(rows), collection.stamps(rows)

    def _remember(self, rows: Stamped) -> None:
        self._known = Stamped(*map(np.concatenate, zip(rows, self._known, strict=True)))


def tenant_key(live: LiveIndex) -> str | None:
    return live.view.index.settings.options.partition_by


def following(collection: Collection) -> LiveIndex:
    """The build in service, with the rows that were written since in their places."""
    loaded, engine = _loaded(collection), collection.engine
    revision, waited = engine.revision(collection.description), time.monotonic() - loaded.looked_at
    is_due = revision != loaded.revision or (engine.capabilities.shared and waited > _LOOK_SECONDS)
    is_rested = (
        loaded.look_seconds < _QUICK_LOOK_SECONDS
        or waited > _REST_AFTER_A_LOOK * loaded.look_seconds
    )
    must_wait = engine.consistency == "Strong" or revision != loaded.revision
    if ((is_due and is_rested) or engine.consistency == "Strong") and loaded.lock.acquire(
        must_wait
    ):
        try:
            _look(collection, loaded, revision, loaded.watermark)
        finally:
            loaded.lock.release()
    if telemetry.is_heard():
        late = int(np.count_nonzero((view := loaded.live.view).late.states))
        telemetry.STALENESS.set(late / (view.built + late), {"collection": collection.name})
    return loaded.live


def describe(collection: Collection) -> SpectralReport | None:
    if not table_in_service(collection.properties):
        return None
    loaded = _loaded(collection)
    with loaded.lock:
        ids = _look(collection, loaded, collection.engine.revision(collection.description), 0)
    return report(loaded.live.view, ids, loaded.index_type)


def _look(collection: Collection, loaded: _Loaded, revision: object, watermark: int) -> Array:
    began, now, scope = time.monotonic(), time.time_ns(), collection.scope()
    is_whole = not (watermark and collection.stamp_fields)
    rows = _versions(
        collection, scope if is_whole else scope.where(Compare(Key(STAMP), ">", watermark))
    )
    seconds = time.monotonic() - began
    if is_whole:
        loaded.live.keep_only(rows.ids)
    corpus = StoredCorpus(collection, scope, tenant_key(loaded.live))
    if loaded.live.catch_up(corpus, rows, _MOST_PLACED) <= _MOST_PLACED:
        loaded.revision, loaded.watermark = revision, now - _LAG_NANOSECONDS
    loaded.looked_at = time.monotonic()
    # With stamps, the next look is not a whole one.
    loaded.look_seconds = 0 if is_whole and collection.stamp_fields else seconds
    return rows.ids


def _versions(collection: Collection, scope: Scope) -> Stamped:
    if collection.stamp_fields:
        return Stamped(*collection.versions(scope))
    return Stamped(ids := collection.ids(scope), np.zeros(len(ids), int))


def _loaded(collection: Collection, built: SpectralIndex | None = None) -> _Loaded:
    memory, text = collection.memory, collection.properties.get(SPECTRAL_PROPERTY)
    if not text:
        collection = collection.reopened()
        if not (text := collection.properties.get(SPECTRAL_PROPERTY)):
            raise CollectionError(
                f"{collection.name!r} has no spectral build; first call build_spectral, or run "
                f"`manifold-milvus build-spectral {collection.name}`"
            )
    with memory.loading:
        if not isinstance(memory.spectral, _Loaded) or memory.spectral.text != text:
            if format1.is_old_build(text):
                index, index_type = format1.read_build(collection, text)
            else:
                build, stores = StoredBuild.parse(text), memory.stores
                table = BuildTable(stores.engine, build)
                index, index_type = (
                    table.open(stores.disk, stores.spectral_bytes, built),
                    build.index.type,
                )
                stores.disk.discard(build.table.rpartition("_")[0], keep=build.table)
            memory.spectral = _Loaded(text, LiveIndex(index), index_type)
        return memory.spectral


def build(collection: Collection, options: BuildOptions) -> SpectralReport | None:
    """Beside the build in service, which serves until this one is stored whole."""
    engine, latest = collection.engine, collection.strongly()
    table = new_table_name(spectral_prefix(collection.checksum), _take_number(collection))
    rows, stamps = read_all(latest, latest.scope(), Projection(keys=options.keys))
    built = build_index(adapter_for_memory(collection, rows.points), rows, stamps, options)
    del rows
    stored = StoredBuild.of(table, _index(options, collection, built.settings.nodes), built)
    try:
        BuildTable(engine, stored, collection.name).save(built)
        _put_in_service(collection.reopened(), stored)
    except UnreachableError:
        raise
    except BaseException:
        current = swap.find(engine, collection.name)
        if not current or table_in_service(current.properties) != table:
            engine.drop(table)
        raise
    current_view = collection.reopened()
    if table_in_service(current_view.properties) == table:
        _loaded(current_view, built)
    return describe(current_view)


def _take_number(collection: Collection) -> int:
    """Builds are ordered by a count, since clocks differ and jump."""
    properties = collection.properties
    last = int(properties.get(BUILD_NUMBER_PROPERTY) or 0)
    number = max(last, build_number(table_in_service(properties))) + 1
    collection.set_properties({BUILD_NUMBER_PROPERTY: str(number)})
    return number


def _index(options: BuildOptions, collection: Collection, nodes: int) -> Index:
    if (
        options.index_type or ("FLAT" if collection.index.type == "FLAT" else "IVF_FLAT")
    ) == "FLAT":
        return Index.of("FLAT")
    return Index.of("IVF_FLAT", {"nlist": max(1, min(round(nodes**0.5), nodes // 40))})


def _put_in_service(collection: Collection, build: StoredBuild) -> None:
    """One change of a property switches every client over."""

    def switch(current: Collection) -> str | None:
        former = table_in_service(current.reopened().properties)
        if build_number(former) > build_number(build.table):
            raise CollectionError(
                "a build that started later is in service, so this one is dropped"
            )
        if current.manifold != collection.manifold:
            raise CollectionError("the manifold was changed meanwhile; build again")
        current.set_properties({SPECTRAL_PROPERTY: build.model_dump_json()})
        return former

    # The writer waits out the swap of a reindex, which would not carry the property over.
    with nullcontext() if collection.is_attached else writing(collection) as writer:
        former = writer.change(switch) if writer else switch(collection)
    if former and former != build.table:
        creation.drop_helpers(collection.engine, former)
    # Tables from earlier on are the remains of interrupted builds.
    prefix = build.table.rpartition("_")[0]
    number = build_number(build.table)
    creation.drop_helpers(collection.engine, prefix, keep=lambda name: build_number(name) >= number)
    logger.info("the spectral build of %r is in service", collection.name)
