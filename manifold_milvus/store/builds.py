"""A collection's spectral build: loading the one in service, and putting another in its place."""

import logging
import secrets
import time
from collections.abc import Callable
from typing import TypeVar

from manifold_milvus.errors import (
    AccessDeniedError,
    BuildGoneError,
    CollectionError,
    DamagedDataError,
    SpecError,
    StaleError,
    UnreachableError,
)
from manifold_milvus.search.pipeline import Ranking
from manifold_milvus.search.request import Wanted
from manifold_milvus.spectral.index import Settings, SpectralIndex
from manifold_milvus.spectral.methods import Build, no_build, ranking_named
from manifold_milvus.store import format1, helpers, swap
from manifold_milvus.store.build_table import BuildTable, LoadedBuild, StoredBuild, table_in_service
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.names import BUILD_NUMBER_PROPERTY, SPECTRAL_PROPERTY, spectral_prefix
from manifold_milvus.store.writer import writing

logger = logging.getLogger(__name__)
T = TypeVar("T")

# A build that could not be read is tried again after this long, as a privilege may have come.
_RETRY_SECONDS = 60
_RANDOM_BITS = 32


def find(collection: Collection, built: SpectralIndex | None = None) -> LoadedBuild | None:
    """The build in service, which a client loads once. ``built`` saves downloading it."""
    memory, text = collection.memory, collection.properties.get(SPECTRAL_PROPERTY)
    if not text:
        return None
    with memory.loading:
        loaded = memory.build  # the catalog may let go of it at any moment
        if loaded is None or loaded.text != text:
            loaded = memory.build = _load(collection, text, built)
        return loaded


def require(collection: Collection) -> Build:
    if found := find(collection) or find(collection.reopened()):
        return found.build
    raise no_build()


def ranked(
    collection: Collection, name: object, wanted: Wanted | None, rank: Callable[[Ranking], T]
) -> T:
    """``rank`` by the ranking of this name. "spectral" does without a build that is lost."""
    if str(name) != "spectral":
        return rank(ranking_named(name, lambda: require(collection), wanted))
    memory, text = collection.memory, collection.properties.get(SPECTRAL_PROPERTY, "")
    lost_text, lost_at = memory.lost_build
    if not text or (text == lost_text and time.monotonic() - lost_at < _RETRY_SECONDS):
        return rank(ranking_named("local", lambda: None, wanted))
    try:
        return rank(require(collection).rankings["spectral"])
    except (BuildGoneError, DamagedDataError, AccessDeniedError, SpecError) as error:
        if collection.reopened().properties.get(SPECTRAL_PROPERTY) != text:
            raise StaleError(
                "the spectral build was replaced during the call; try again"
            ) from error
        result = rank(ranking_named("local", lambda: None, wanted))
        if text != lost_text:
            logger.warning("%r is ranked without its build: %s", collection.name, error)
        memory.lost_build = text, time.monotonic()
        return result


def check(collection: Collection) -> None:
    """Read the whole build, if there is one, and raise if it is damaged."""
    if not (text := collection.properties.get(SPECTRAL_PROPERTY)):
        return
    if format1.is_old_build(text):
        format1.read_build(collection, text)
    else:
        BuildTable(collection.memory.stores.engine, StoredBuild.parse(text)).check()


def settings(collection: Collection) -> Settings | None:
    """Those of the build in service. They can be read even if the rest of it is lost."""
    if not (text := collection.properties.get(SPECTRAL_PROPERTY)):
        return None
    if format1.is_old_build(text):
        return format1.read_settings(text)
    return StoredBuild.parse(text).settings


def reserve_table(collection: Collection) -> str:
    """The name for a build that begins now. A count orders builds, as clocks differ and jump."""
    properties = collection.properties
    last = int(properties.get(BUILD_NUMBER_PROPERTY) or 0)
    number = max(last, _number(table_in_service(properties))) + 1
    collection.set_properties({BUILD_NUMBER_PROPERTY: str(number)})
    # Two builds may begin at once and take one number, so random bits follow it.
    serial = number << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)
    return f"{spectral_prefix(collection.checksum)}_{serial:x}"


def store(collection: Collection, table: str, built: SpectralIndex) -> Collection:
    """Save a build beside the one in service, switch over, and return the collection anew."""
    engine = collection.engine
    stored = StoredBuild.of(table, _index_for(built, collection), built)
    try:
        BuildTable(engine, stored, collection.name).save(built)
        _put_in_service(collection.reopened(), stored)
    except UnreachableError:
        raise
    except BaseException:
        found = swap.find(engine, collection.name)
        if not found or table_in_service(found.properties) != table:
            engine.drop(table)
        raise
    current = collection.reopened()
    if table_in_service(current.properties) == table:
        find(current, built)
    return current


def _load(collection: Collection, text: str, built: SpectralIndex | None) -> LoadedBuild:
    if format1.is_old_build(text):
        index, index_type = format1.read_build(collection, text)
        return LoadedBuild(text, Build(index), index_type)
    stored, stores = StoredBuild.parse(text), collection.memory.stores
    index = BuildTable(stores.engine, stored).open(stores.disk, stores.spectral_bytes, built)
    stores.disk.discard(_family(stored.table), keep=stored.table)
    return LoadedBuild(text, Build(index), stored.index.type)


def _index_for(built: SpectralIndex, collection: Collection) -> Index:
    usual = "FLAT" if collection.index.type == "FLAT" else "IVF_FLAT"
    if (built.settings.options.index_type or usual) == "FLAT":
        return Index.of("FLAT")
    nodes = built.settings.nodes
    return Index.of("IVF_FLAT", {"nlist": max(1, min(round(nodes**0.5), nodes // 40))})


def _put_in_service(collection: Collection, build: StoredBuild) -> None:
    """One change of a property switches every client over."""
    number = _number(build.table)

    def switch(current: Collection) -> str | None:
        former = table_in_service(current.reopened().properties)
        if _number(former) > number:
            raise CollectionError(
                "a build that started later is in service, so this one is dropped"
            )
        if current.manifold != collection.manifold:
            raise CollectionError("the manifold was changed meanwhile; build again")
        current.set_properties({SPECTRAL_PROPERTY: build.model_dump_json()})
        return former

    if collection.is_attached:
        former = switch(collection)
    else:  # a writer waits out the swap of a reindex, which would not carry the property over
        with writing(collection) as writer:
            former = writer.change(switch)

    logger.info("the spectral build of %r is in service", collection.name)
    if (collections := helpers.all_collections(collection.engine)) is None:
        return
    # A collection that was made with another's properties starts out with that one's build.
    in_service = {table_in_service(found.properties) for found in collections}

    def is_needed(table: str) -> bool:
        is_later = _family(table) == _family(build.table) and _number(table) >= number
        return is_later or table in in_service

    # Besides the former one, earlier tables are the remains of interrupted builds.
    families = _family(build.table), former or build.table
    helpers.drop_helpers(collection.engine, families, keep=is_needed)


def is_stored(collection: Collection) -> bool:
    """Whether the table of the build in service is still there."""
    table = table_in_service(collection.properties)
    return table is not None and collection.engine.describe(table) is not None


def _family(table: str) -> str:
    """How the names begin of all tables that were built for the same spec."""
    return table.rpartition("_")[0]


def _number(table: str | None) -> int:
    """It is higher for a build that began later."""
    return int(table.rpartition("_")[2], 16) >> _RANDOM_BITS if table else 0
