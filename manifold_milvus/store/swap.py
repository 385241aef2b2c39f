"""Giving a collection's name to its rebuilt twin, in steps that a crash can interrupt anywhere."""

from contextlib import nullcontext

from manifold_milvus.errors import CollectionError
from manifold_milvus.store import catalog
from manifold_milvus.store.connection import Connection

# On the twin: the checksum of the collection that it replaces.
REPLACES_PROPERTY = "manifold_milvus.replaces"


def swap(connection: Connection, name: str, twin: str) -> None:
    # Lite releases a collection when it is renamed, so no reader may come in between.
    with connection.lock("") if connection.is_lite else nullcontext():
        connection.call("rename_collection", name, catalog.retired_name(name))
        connection.call("rename_collection", twin, name)
        connection.load(name)
        recover(connection, name)


def recover(connection: Connection, name: str) -> str:
    """Finish or undo a swap that was begun, and return the real name behind an alias."""
    real_name = str(
        connection.call("describe_collection", catalog.locate(connection, name))["collection_name"]
    )
    if real_name.startswith(catalog.retired_name(name)):
        real_name = name
    elif real_name.startswith(catalog.RETIRED_PREFIX):
        raise CollectionError(
            f"a reindex was interrupted; run it again on the collection behind {name!r}"
        )
    retired = catalog.retired_name(real_name)
    if not connection.call("has_collection", retired):
        return real_name
    if not connection.call("has_collection", real_name):
        connection.call("rename_collection", retired, real_name)
        return real_name
    former = catalog.require_fields(connection.call("describe_collection", retired), retired)
    current = connection.call("describe_collection", real_name)["properties"]
    if current.get(REPLACES_PROPERTY) != former.checksum:
        raise CollectionError(
            f"an interrupted reindex left the rows in {retired!r}, and another collection has "
            f"taken the name {real_name!r}; rename one of them"
        )
    for alias in connection.call("list_aliases", retired)["aliases"]:
        connection.call("alter_alias", real_name, alias)
    connection.call("drop_collection", retired)
    return real_name
