"""Creating, describing and dropping collections and partitions."""

import time
from typing import Any

from numpy.typing import ArrayLike

from manifold_milvus.adapters import fit_adapter
from manifold_milvus.client import spectral, writes
from manifold_milvus.engine import Capabilities
from manifold_milvus.errors import CollectionBusyError, InvalidInputError, RefusedError
from manifold_milvus.filters import one_of
from manifold_milvus.manifolds import Manifold
from manifold_milvus.reports import CollectionDescription
from manifold_milvus.schema import DEFAULT_PARTITION
from manifold_milvus.search.ids import as_id_type
from manifold_milvus.store import creation, swap
from manifold_milvus.store.blueprint import MMAP_PROPERTY
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.layout import PARTITION, stored_width
from manifold_milvus.store.names import check_name
from manifold_milvus.store.spec import Spec
from manifold_milvus.store.writer import Writer, writing


def plan(
    capabilities: Capabilities,
    manifold: Manifold,
    sample: ArrayLike | None,
    *,
    vector: str,
    id_type: Any,
    index: Index,
) -> Spec:
    """The spec of a new collection. Cheap checks come before the fit."""
    if not isinstance(manifold, Manifold):
        raise InvalidInputError(f"expected a manifold such as SPD(n=5), got {manifold!r:.80}")
    manifold.to_spec()
    stored_width(manifold)
    key = as_id_type(id_type)
    index.require(capabilities)
    fitted = fit_adapter(manifold, sample, vector, index.use)
    return Spec.plan(fitted, key, index, capabilities, vector).moved(index, capabilities, sample)


def describe(collection: Collection, name: str) -> CollectionDescription:
    spec, count = collection.spec, collection.count()
    manifold = spec.adapter.manifold.to_spec()
    if manifold.get("shared_range"):
        manifold["shared_range"] = {"rank": manifold["shared_range"]["basis"]["shape"][1]}
    found, replicas = collection.description, creation.wanted_replicas(collection.description)
    return {
        "collection_name": name,
        "manifold": manifold,
        "point_shape": list(spec.adapter.manifold.point_shape),
        "count": count,
        "id_type": spec.id_type,
        "partitions": list(collection.partitions),
        "fields": {name: str(scalar) for name, scalar in collection.layout.scalars.items()},
        "partition_key": found.partition_key,
        "ttl": collection.ttl,
        "num_shards": found.shards,
        "replica_number": replicas.number if replicas else 1,
        "mmap": found.properties.get(MMAP_PROPERTY, "").lower() == "true",
        "vector": spec.adapter.name,
        "vector_dim": spec.adapter.dim,
        "vector_costs": spec.vector_costs,
        "index_type": collection.index.type,
        "index_params": collection.index.params,
        "exact": collection.is_exact,
        "format": None if collection.is_attached else spec.format,
        "attached": collection.is_attached,
        "reindexing": collection.hold is not None,
        "spectral": spectral.describe(collection),
    }


def rename(collection: Collection, old_name: str, name: str) -> None:
    engine = collection.engine
    collection.require_own()
    if old_name != collection.name:
        raise InvalidInputError(f"{old_name!r} is an alias of {collection.name!r}; rename that")
    creation.require_free(engine, name)
    with writing(collection) as writer:
        if writer.collection.hold:
            raise CollectionBusyError(
                f"{collection.name!r} is being reindexed; rename it afterwards, or abort that"
            )
        swap.finish(engine, collection.name)
        engine.rename(collection.name, name)


def create_partition(writer: Writer, partition: str) -> None:
    def create(collection: Collection) -> None:
        if collection.description.partition_key:
            collection.require_partitions([partition])
        if partition not in collection.partitions:
            try:
                collection.engine.create_partition(collection.description.name, partition)
            except RefusedError:
                if partition not in collection.reopened().partitions:
                    raise

    check_name(partition, "partition")
    writer.change(create)
    writer.collection = writer.collection.reopened()


def drop_partition(writer: Writer, partition: str) -> None:
    if check_name(partition, "partition") == DEFAULT_PARTITION:
        raise InvalidInputError("the default partition cannot be dropped; delete its rows instead")
    writer.collection.require_partitions([partition])

    def drop(collection: Collection) -> None:
        if partition in collection.reopened().partitions:
            collection.engine.drop_partition(collection.description.name, partition)

    writes.delete_passing(writer, one_of(PARTITION, [partition]))
    writer.change(drop)
    # Other processes may write into it for as long as they trust what they last saw.
    time.sleep(writer.collection.engine.capabilities.lease_seconds)
    writer.collection = writer.collection.reopened()
    writes.delete_passing(writer, one_of(PARTITION, [partition]))
