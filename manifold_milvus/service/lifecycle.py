"""Creating, describing and dropping collections and partitions."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from numpy.typing import ArrayLike

from manifold_milvus.adapters import fit_adapter
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.records import as_id_type
from manifold_milvus.store import catalog
from manifold_milvus.store.collection import FROZEN_PROPERTY, Collection
from manifold_milvus.store.connection import Connection
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.layout import DEFAULT_PARTITION, stored_width
from manifold_milvus.store.spec import Spec
from manifold_milvus.store.writer import writing


def plan(
    connection: Connection,
    manifold: Manifold,
    sample: ArrayLike | None,
    *,
    vector: str,
    id_type: Any,
    index_type: str,
    index_params: Mapping[str, Any] | None,
) -> Spec:
    """The spec of a new collection. Cheap checks come before the fit."""
    if not isinstance(manifold, Manifold):
        raise InvalidInputError(f"expected a manifold such as SPD(n=5), got {manifold!r:.80}")
    manifold.to_spec()
    stored_width(manifold)
    key, index = as_id_type(id_type), Index.of(index_type, index_params)
    return Spec.plan(fit_adapter(manifold, sample, vector), key, index, is_lite=connection.is_lite)


def describe(collection: Collection, name: str) -> dict[str, Any]:
    spec = collection.spec
    manifold = spec.adapter.manifold.to_spec()
    if manifold.get("shared_range"):
        manifold["shared_range"] = {"rank": manifold["shared_range"]["basis"]["shape"][1]}
    replaced = collection.index_type != spec.index.milvus_type
    return {
        "collection_name": name,
        "manifold": manifold,
        "point_shape": list(spec.adapter.manifold.point_shape),
        "count": collection.count(),
        "id_type": spec.id_type,
        "partitions": collection.partitions(),
        "vector": spec.adapter.name,
        "vector_dim": spec.adapter.dim,
        "vector_costs": spec.vector_costs,
        "index_type": collection.index_type if replaced else spec.index.type,
        "index_params": {} if replaced else spec.index.params,
        "exact": collection.is_exact,
        "format": spec.format,
        "reindexing": bool(collection.properties.get(FROZEN_PROPERTY)),
    }


def drop(connection: Connection, name: str) -> None:
    """Drop a collection with all that serves it. This needs no readable spec."""
    if (place := catalog.find(connection, name)) is None:
        return
    description = connection.call("describe_collection", place)
    catalog.require_fields(description, name)
    if description["collection_name"] != place:
        raise InvalidInputError(
            f"{name!r} is an alias of {description['collection_name']!r}; drop that by its own name"
        )
    # The retired twin goes first, or it would take the name back.
    for role in ("retired", "new", "next"):
        catalog.drop_helpers(connection, catalog.helper_prefix(role, name), keep=place)
    connection.call("drop_collection", place)


def create_partition(collection: Collection, partition: str) -> None:
    catalog.check_name(partition, "partition")
    with writing(collection) as writer:
        if partition not in collection.partitions():
            collection.connection.call("create_partition", collection.name, partition)
        writer.confirm()


def drop_partition(collection: Collection, partition: str) -> None:
    if catalog.check_name(partition, "partition") == DEFAULT_PARTITION:
        raise InvalidInputError("the default partition cannot be dropped; delete its rows instead")
    connection, latest = collection.connection, collection.strongly()
    with writing(collection) as writer:
        # Lite would otherwise bring back the older copies of rows that were moved here.
        writer.delete(list(chain.from_iterable(latest.id_pages(latest.table("", [partition])))))
        if not connection.is_lite:
            connection.call("release_partitions", collection.name, [partition])
        connection.call("drop_partition", collection.name, partition)
