"""Verbs on partitions."""

from collections.abc import Callable

from manifold_milvus.client.base import Connected
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.names import is_name
from manifold_milvus.store.partitions import create_partition, drop_partition
from manifold_milvus.store.writer import Writer, writing


class PartitionVerbs(Connected):
    def create_partition(
        self, collection_name: str, partition_name: str, timeout: float | None = None
    ) -> None:
        """Create a partition, unless it exists. A collection with a partition key takes none."""
        self._write(collection_name, lambda w: create_partition(w, partition_name), timeout)

    def list_partitions(self, collection_name: str, timeout: float | None = None) -> list[str]:
        """The names of a collection's partitions, with "_default"."""
        return self.catalog.run(collection_name, lambda c: list(c.partitions), timeout)

    def has_partition(
        self, collection_name: str, partition_name: str, timeout: float | None = None
    ) -> bool:
        """Whether a collection has this partition."""
        if not is_name(partition_name):
            return False
        return partition_name in self.list_partitions(collection_name, timeout)

    def drop_partition(
        self, collection_name: str, partition_name: str, timeout: float | None = None
    ) -> None:
        """Drop a partition with its rows."""
        self._write(collection_name, lambda w: drop_partition(w, partition_name), timeout)

    def _write(self, name: str, work: Callable[[Writer], None], timeout: float | None) -> None:
        def alone(collection: Collection) -> None:
            with writing(collection) as writer:
                work(writer)

        self.catalog.run(name, alone, timeout)
