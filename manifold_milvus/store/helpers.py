"""The hidden collections that serve a collection: its long spec, and its spectral builds."""

import json
import logging
from collections.abc import Callable

from manifold_milvus.engine import Engine
from manifold_milvus.errors import (
    AccessDeniedError,
    DamagedDataError,
)
from manifold_milvus.schema import Description
from manifold_milvus.store import names, swap
from manifold_milvus.store.layout import Fields
from manifold_milvus.store.spec import checksum

logger = logging.getLogger(__name__)


def drop_helpers(
    engine: Engine, prefix: str | tuple[str, ...], keep: Callable[[str], bool] = lambda _: False
) -> None:
    for name in engine.list_collections():
        if name.startswith(prefix) and not keep(name):
            engine.drop(name)


def drop_orphans(
    engine: Engine, owner: str | None = None, in_use: tuple[str, ...] = ()
) -> tuple[str, ...]:
    """Drop the helpers that serve nothing, if they were made for this name or for one that is free.

    It returns their names. Those of another name that is in use may be in the making.
    ``in_use`` says how the names begin of helpers that need no looking into.
    """
    everything = engine.list_collections()
    prefixes = names.spec_name(""), names.spectral_prefix("")
    try:
        unknown = [n for n in everything if n.startswith(prefixes) and not n.startswith(in_use)]
        helpers = filter(None, map(engine.describe, unknown))
        owners = {found.name: found.properties.get(names.OWNER_PROPERTY) for found in helpers}
        suspects = [
            helper
            for helper, name in owners.items()
            if name and (name == owner or not (name in everything or swap.find(engine, name)))
        ]
        others = [name for name in everything if not name.startswith(prefixes)] if suspects else []
        served = tuple(prefix for name in others for prefix in served_by(engine, name, strict=True))
    except (DamagedDataError, AccessDeniedError) as error:
        logger.info("no helpers are dropped, as one may serve what cannot be read: %s", error)
        return ()
    # A collection that was renamed meanwhile has been missed, and may be served by one.
    if not suspects or engine.list_collections() != everything:
        return ()
    orphans = tuple(name for name in suspects if not name.startswith(served))
    for name in orphans:
        engine.drop(name)
    return orphans


def served_by(engine: Engine, name: str, *, strict: bool = False) -> tuple[str, ...]:
    """How the names begin of the hidden collections that serve this one."""
    try:
        found = engine.describe(name)
    except DamagedDataError:
        if strict:
            raise
        return ()
    return helper_prefixes(found) if found else ()


def checksum_of(description: Description) -> str | None:
    """Of a collection that is ours or attached."""
    if fields := Fields.found_in(description):
        return fields.checksum
    text = description.properties.get(names.ATTACHED_PROPERTY)
    return checksum(text) if text else None


def helper_prefixes(description: Description) -> tuple[str, ...]:
    if not (mark := checksum_of(description)):
        return ()
    build = json.loads(description.properties.get(names.SPECTRAL_PROPERTY) or "{}")
    own = names.spec_name(mark), names.spectral_prefix(mark)
    return (*own, build["table"]) if build else own
