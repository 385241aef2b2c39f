"""Giving a collection's name to its rebuilt copy, in steps that a kill can interrupt anywhere.

The original is renamed away, the copy takes the name, and the aliases follow. Writers wait until
then. The second rename decides: whoever drops the copy before it has undone the reindex.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

from manifold_milvus.engine import Engine
from manifold_milvus.errors import CollectionError, CollectionNotFoundError, RefusedError
from manifold_milvus.schema import Description
from manifold_milvus.store.layout import Fields
from manifold_milvus.store.names import RETIRED_PREFIX, copy_name, is_name, retired_name

LOCK_PROPERTY = "manifold_milvus.reindex"
# On the copy: the checksum of the collection that it replaces.
REPLACES_PROPERTY = "manifold_milvus.replaces"
# Also on the copy: the checksum of the first collection in its line of reindexes.
ORIGIN_PROPERTY = "manifold_milvus.origin"


class ReindexLock(NamedTuple):
    """How a reindex announces itself. Writers in every process wait once it is ``frozen``.

    ``heartbeat`` counts up for as long as the reindex lives. ``name`` outlasts the swap's renames.
    """

    token: str
    name: str
    frozen: bool = False
    heartbeat: int = 0

    @classmethod
    def on(cls, collection: Description) -> Self | None:
        if not (text := collection.properties.get(LOCK_PROPERTY)):
            return None
        token, name, phase, heartbeat = [*text.split(":"), "", "", ""][:4]
        return cls(token, name, phase != "copying", int(heartbeat or 0))

    def as_property(self) -> dict[str, str]:
        phase = "frozen" if self.frozen else "copying"
        return {LOCK_PROPERTY: f"{self.token}:{self.name}:{phase}:{self.heartbeat}"}


def find(engine: Engine, name: str) -> Description | None:
    """The collection that serves a name or alias, at whichever step a swap is."""
    if not is_name(name):
        return None
    # Asking for the name again covers a swap that ends in between.
    places = map(engine.describe, (name, retired_name(name), name))
    found = next(filter(None, places), None)
    if found and found.name.startswith(RETIRED_PREFIX):
        successor = engine.describe(own_name(engine, found, name))
        if successor and replaces(successor, found):
            return successor
    return found


def locate(engine: Engine, name: str) -> Description:
    if found := find(engine, name):
        return found
    raise CollectionNotFoundError(
        f"there is no collection {name!r}; check the URI, or make it with create_collection or "
        "`manifold-milvus import`"
    )


def own_name(engine: Engine, found: Description, asked: str = "") -> str:
    """The name that a collection has, or had before a swap retired it."""
    if not found.name.startswith(RETIRED_PREFIX):
        return found.name
    lock = ReindexLock.on(found)
    guesses = [lock.name] if lock and lock.name else [asked, *engine.list_collections()]
    return next((name for name in guesses if retired_name(name) == found.name), found.name)


def replaces(successor: Description, former: Description) -> bool:
    fields = Fields.found_in(former)
    return bool(fields and successor.properties.get(REPLACES_PROPERTY) == fields.checksum)


def origin(collection: Description) -> str:
    """The checksum of the first collection in its line of reindexes, if it is ours."""
    if not (fields := Fields.found_in(collection)):
        return ""
    properties = collection.properties
    return properties.get(ORIGIN_PROPERTY) or properties.get(REPLACES_PROPERTY) or fields.checksum


def continues(current: Description, former: Description) -> bool:
    """Whether it is ours, and the same collection or a successor that reindexes have given it."""
    first = origin(current)
    return bool(first) and (first == origin(former) or replaces(current, former))


def swap(engine: Engine, original: Description, token: str) -> None:
    """The two change names, so that ``release`` drops the original, and nothing brings it back."""
    name = original.name
    retired, copy = retired_name(name), copy_name(name, token)
    engine.rename(name, retired)
    # If it is gone, a late drop of an earlier reindex has met it, and the copy is all that is left.
    renamed = engine.describe(retired)
    if renamed and Fields.found_in(renamed) != Fields.found_in(original):
        raise CollectionError(f"another collection has taken the name {name!r}, and keeps it")
    engine.rename(copy, name)
    if renamed:
        with _unless_finished(engine, name):
            _move_aliases(engine, renamed, name)
            engine.rename(retired, copy)


@contextmanager
def _unless_finished(engine: Engine, name: str) -> Iterator[None]:
    """A step is refused when another process has finished the swap meanwhile."""
    try:
        yield
    except RefusedError:
        if engine.describe(retired_name(name)):
            raise


def _move_aliases(engine: Engine, retired: Description, name: str) -> None:
    for alias in engine.aliases(retired):
        engine.move_alias(alias, name)


def finish(engine: Engine, name: str) -> None:
    """Complete a swap that has passed its second rename, and undo one that has not."""
    if (retired := engine.describe(retired_name(name))) is None:
        return
    with _unless_finished(engine, name):
        if (current := engine.describe(name)) is None:
            engine.rename(retired.name, name)
            return
        if not replaces(current, retired):
            if engine.describe(retired.name) is None:  # another process has just undone it
                return
            raise CollectionError(
                f"an interrupted reindex left the rows in {retired.name!r}, and another collection "
                f"has taken the name {name!r}; rename one of them"
            )
        _move_aliases(engine, retired, name)
        engine.drop(retired.name)


def release(engine: Engine, name: str, token: str) -> None:
    """End a reindex, however far it has come. If it still runs elsewhere, its swap now fails."""
    engine.drop(copy_name(name, token))
    finish(engine, name)
    current = engine.describe(name)
    if current and (lock := ReindexLock.on(current)) and lock.token == token:
        engine.set_properties(current, {LOCK_PROPERTY: ""})
