"""Making and dropping named partitions, under a writer."""

import time

from manifold_milvus.errors import InvalidInputError, RefusedError
from manifold_milvus.filters.tree import one_of
from manifold_milvus.schema import DEFAULT_PARTITION
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.layout import PARTITION
from manifold_milvus.store.names import check_name
from manifold_milvus.store.writer import Writer


def create_partition(writer: Writer, partition: str) -> None:
    def create(collection: Collection) -> None:
        if collection.description.partition_key:
            collection.require_partitions([partition])  # it refuses any but the default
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

    writer.delete_passing(one_of(PARTITION, [partition]))
    writer.change(drop)
    # Other processes may write into it for as long as they trust what they last saw.
    time.sleep(writer.collection.engine.capabilities.lease_seconds)
    writer.collection = writer.collection.reopened()
    writer.delete_passing(one_of(PARTITION, [partition]))
