"""Creating, describing and dropping collections and partitions."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from manifold_milvus.adapters import fit_adapter
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.records.ids import as_id_type
from manifold_milvus.service import writes
from manifold_milvus.service.spectral import build
from manifold_milvus.store import catalog
from manifold_milvus.store.collection import FROZEN_PROPERTY, Collection
from manifold_milvus.store.connection import Connection
from manifold_milvus.store.filters import one_of
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.layout import DEFAULT_PARTITION, PARTITION, stored_width
from manifold_milvus.store.spec import Spec
from manifold_milvus.store.spectral import SpectralBuild, table_prefix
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
    return Spec.plan(fit_adapter(manifold, sample, vector), key, index, connection)


def describe(collection: Collection, name: str) -> dict[str, Any]:
    spec, count = collection.spec, collection.count()
    manifold = spec.adapter.manifold.to_spec()
    if manifold.get("shared_range"):
        manifold["shared_range"] = {"rank": manifold["shared_range"]["basis"]["shape"][1]}
    replaced = collection.index_type != spec.index.milvus_type
    return {
        "collection_name": name,
        "manifold": manifold,
        "point_shape": list(spec.adapter.manifold.point_shape),
        "count": count,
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
        "spectral": build.describe(collection, count),
    }


def drop(connection: Connection, name: str) -> None:
    """Drop a collection with all that serves it. This needs no readable spec."""
    if (place := catalog.find(connection, name)) is None:
        return
    description = connection.call("describe_collection", place)
    fields = catalog.require_fields(description, name)
    if description["collection_name"] != place:
        raise InvalidInputError(
            f"{name!r} is an alias of {description['collection_name']!r}; drop that by its own name"
        )
    # The retired twin goes first, or it would take the name back.
    for role in ("retired", "new", "next"):
        catalog.drop_helpers(connection, catalog.helper_prefix(role, name), keep=place.__eq__)
    connection.call("drop_collection", place)
    catalog.drop_helpers(connection, table_prefix(fields.checksum))
    if built := SpectralBuild.in_service(description["properties"]):
        catalog.drop_helpers(connection, built.table)


def rename(collection: Collection, name: str) -> None:
    catalog.require_free(collection.connection, name)
    with writing(collection):
        collection.connection.call("rename_collection", collection.name, name)


def create_partition(collection: Collection, partition: str) -> None:
    catalog.check_name(partition, "partition")
    with writing(collection) as writer:
        if partition not in collection.partitions():
            collection.connection.call("create_partition", collection.name, partition)
        writer.confirm()


def drop_partition(collection: Collection, partition: str) -> None:
    if catalog.check_name(partition, "partition") == DEFAULT_PARTITION:
        raise InvalidInputError("the default partition cannot be dropped; delete its rows instead")
    with writing(collection) as writer:
        # Rows go first, so that their embeddings, and any older copies elsewhere, go with them.
        writes.delete(collection, None, one_of(PARTITION, [partition]), partition)
        writer.drop_partition(partition)
