"""Verbs on partitions."""

import time
from collections.abc import Callable

from manifold_milvus.client.base import Connected
from manifold_milvus.client.writing import delete_passing
from manifold_milvus.errors import InvalidInputError, RefusedError
from manifold_milvus.filters import one_of
from manifold_milvus.schema import DEFAULT_PARTITION
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.layout import PARTITION
from manifold_milvus.store.names import check_name, is_name
from manifold_milvus.store.writer import Writer, writing


class PartitionVerbs(Connected):
    def create_partition(
        self, collection_name: str, partition_name: str, timeout: float | None = None
    ) -> None:
        """Create a partition, unless it exists.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        partition_name : str
            The partition.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Raises
        ------
        InvalidInputError
            If the name cannot be used, or the collection has a partition key.
        """
        self._write(collection_name, lambda w: create_partition(w, partition_name), timeout)

    def list_partitions(self, collection_name: str, timeout: float | None = None) -> list[str]:
        """The partitions of a collection.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        list of str
            Their names, with "_default".

        Raises
        ------
        CollectionNotFoundError
            If there is no such collection.
        """
        return self.catalog.run(collection_name, lambda c: list(c.partitions), timeout)

    def has_partition(
        self, collection_name: str, partition_name: str, timeout: float | None = None
    ) -> bool:
        """Whether a collection has this partition.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        partition_name : str
            The partition.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        bool
            Whether it does.

        Raises
        ------
        CollectionNotFoundError
            If there is no such collection.
        """
        if not is_name(partition_name):
            return False
        return partition_name in self.list_partitions(collection_name, timeout)

    def drop_partition(
        self, collection_name: str, partition_name: str, timeout: float | None = None
    ) -> None:
        """Drop a partition with its rows.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        partition_name : str
            The partition.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Raises
        ------
        CollectionNotFoundError
            If there is no such collection.
        """
        self._write(collection_name, lambda w: drop_partition(w, partition_name), timeout)

    def _write(self, name: str, work: Callable[[Writer], None], timeout: float | None) -> None:
        def alone(collection: Collection) -> None:
            with writing(collection) as writer:
                work(writer)

        self.catalog.run(name, alone, timeout)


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

    delete_passing(writer, one_of(PARTITION, [partition]))
    writer.change(drop)
    # Other processes may write into it for as long as they trust what they last saw.
    time.sleep(writer.collection.engine.capabilities.lease_seconds)
    writer.collection = writer.collection.reopened()
    delete_passing(writer, one_of(PARTITION, [partition]))
