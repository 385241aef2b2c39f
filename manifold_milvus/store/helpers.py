"""The hidden collections that serve a collection: its long spec, and its spectral builds."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from manifold_milvus.engine import Engine
from manifold_milvus.errors import AccessDeniedError, DamagedDataError
from manifold_milvus.schema import Description
from manifold_milvus.store import names, swap
from manifold_milvus.store.build_table import table_in_service
from manifold_milvus.store.layout import Fields
from manifold_milvus.store.spec import checksum

logger = logging.getLogger(__name__)

_LISTINGS = 10
_PREFIXES = names.spec_name(""), names.spectral_prefix("")


def drop_helpers(
    engine: Engine, prefix: str | tuple[str, ...], keep: Callable[[str], bool] = lambda _: False
) -> tuple[str, ...]:
    """It returns the names of those that it has dropped."""
    doomed = tuple(n for n in engine.list_collections() if n.startswith(prefix) and not keep(n))
    for name in doomed:
        engine.drop(name)
    return doomed


def drop_orphans(
    engine: Engine, owner: str | None = None, in_use: tuple[str, ...] = ()
) -> tuple[str, ...]:
    """Drop the helpers that serve nothing, if they were made for this name or for one that is free.

    It returns their names. Those of another name that is in use may be in the making.
    Helpers whose names start with one of ``in_use`` are passed over.
    """
    everything = engine.list_collections()
    unknown = [n for n in everything if n.startswith(_PREFIXES) and not n.startswith(in_use)]
    suspects = []
    with _unless_unreadable():
        for found in filter(None, map(engine.describe, unknown)):
            made_for = found.properties.get(names.OWNER_PROPERTY)
            if not made_for:
                continue
            if made_for == owner or not (made_for in everything or swap.find(engine, made_for)):
                suspects.append(found.name)
    return drop_unused(engine, tuple(suspects))


def drop_unused(engine: Engine, prefixes: tuple[str, ...]) -> tuple[str, ...]:
    """Drop the helpers with these prefixes that serve no collection, and return their names.

    Whoever has copied a collection's properties to another has made the two share their helpers.
    """
    if not prefixes or (collections := all_collections(engine)) is None:
        return ()
    served = tuple(prefix for found in collections for prefix in helper_prefixes(found))
    return drop_helpers(engine, prefixes, keep=lambda name: name.startswith(served))


def all_collections(engine: Engine) -> list[Description] | None:
    """All that a helper may serve, or None if one could be missing."""

    def listing() -> list[str]:
        return [name for name in engine.list_collections() if not name.startswith(_PREFIXES)]

    with _unless_unreadable():
        for _ in range(_LISTINGS):
            listed = listing()
            found = list(filter(None, map(engine.describe, listed)))
            # A collection that was renamed meanwhile may have been missed.
            if len(found) == len(listed) and listing() == listed:
                return found
    return None


@contextmanager
def _unless_unreadable() -> Iterator[None]:
    try:
        yield
    except (DamagedDataError, AccessDeniedError) as error:
        logger.info("hidden collections are left, as they may serve what cannot be read: %s", error)


def checksum_of(description: Description) -> str | None:
    """Of a collection that is ours or attached."""
    if fields := Fields.found_in(description):
        return fields.checksum
    text = description.properties.get(names.ATTACHED_PROPERTY)
    return checksum(text) if text else None


def helper_prefixes(description: Description) -> tuple[str, ...]:
    """The prefixes of the names of the hidden collections that serve this one."""
    if not (mark := checksum_of(description)):
        return ()
    own = names.spec_name(mark), names.spectral_prefix(mark)
    return (*own, table) if (table := table_in_service(description.properties)) else own
