"""Verbs on whole collections and partitions."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from numpy.typing import ArrayLike

from manifold_milvus.client import attaching, lifecycle
from manifold_milvus.client.base import Connected
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice
from manifold_milvus.reports import CollectionDescription
from manifold_milvus.store import creation, swap
from manifold_milvus.store.blueprint import Blueprint
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.names import is_name
from manifold_milvus.store.writer import Writer, writing


class CollectionVerbs(Connected):
    def create_collection(
        self,
        collection_name: str,
        manifold: Manifold,
        sample: ArrayLike | None = None,
        *,
        id_type: type[int] | type[str] | str = int,
        index_type: str = "FLAT",
        index_params: Mapping[str, Any] | None = None,
        vector: str = "auto",
        fields: Mapping[str, Any] | Sequence[Any] | None = None,
        partition_key: str | None = None,
        ttl: float | timedelta | None = None,
        num_shards: int | None = None,
        replica_number: int | None = None,
        mmap: bool = False,
        timeout: float | None = None,
    ) -> CollectionDescription:
        """Create an empty collection.

        Parameters
        ----------
        collection_name : str
            Letters, digits and underscores.
        manifold : Manifold
            The space that the points lie in.
        sample : array_like, shape (n_points, *point_shape), optional
            Fits the pole and the vector, and is not inserted. A poor sample, or none, costs time
            and never exactness.
        id_type : {int, str}, optional
            The type of the ids.
        index_type : str, default "FLAT"
            "FLAT" proves its answers. "LSH" and the engine's others, such as "HNSW", do not.
        index_params : dict, optional
            Such as ``{"M": 32}``.
        vector : str, default "auto"
            One of the manifold's ``vector_names()``, or "auto" to choose by trial.
        fields : dict, optional
            Typed, indexed metadata, as in ``{"tenant": str, "seen": datetime}``. Other keys stay
            dynamic.
        partition_key : str, optional
            One of ``fields``, by which Milvus partitions the rows.
        ttl : float or timedelta, optional
            Seconds for which a row lives after its last write.
        num_shards : int, optional
            On a server.
        replica_number : int, optional
            On a cluster.
        mmap : bool, default False
            Whether a server maps the rows from disk.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        CollectionDescription
            The collection as it is now.

        Raises
        ------
        CollectionExistsError
            If the name is taken.
        InvalidInputError
            If an argument cannot be used, or the engine cannot honour it.
        """
        engine = self._engine.using(timeout)
        creation.require_free(engine, collection_name)
        blueprint = Blueprint.declared(fields, partition_key, ttl, num_shards, replica_number, mmap)
        spec = lifecycle.plan(
            engine.capabilities,
            manifold,
            sample,
            vector=vector,
            id_type=id_type,
            index=Index.of(index_type, index_params),
        )
        creation.create(engine, collection_name, spec, blueprint)
        return self.describe_collection(collection_name, timeout=timeout)

    def attach(
        self,
        collection_name: str,
        *,
        vector_field: str | None = None,
        manifold: Manifold | ManifoldChoice | str | None = None,
        timeout: float | None = None,
    ) -> CollectionDescription:
        """Make an ordinary collection searchable where it is.

        Its schema and rows are never changed, and its owner goes on writing. Every later client
        finds it attached.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        vector_field : str, optional
            Which dense vector is the point, if there are several.
        manifold : Manifold or str, optional
            By default "sphere" under COSINE, or under IP among vectors of unit length, and
            "euclidean" under L2.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        CollectionDescription
            The collection as it is now.

        Raises
        ------
        CollectionNotFoundError
            If there is no such collection.
        InvalidInputError
            If the vector field or the manifold must be named, or does not suit.
        """
        attaching.attach(self._engine.using(timeout), collection_name, vector_field, manifold)
        self.catalog.forget(collection_name)
        return self.describe_collection(collection_name, timeout=timeout)

    def detach(self, collection_name: str, timeout: float | None = None) -> None:
        """Remove all that ``attach`` and ``build_spectral`` added to a collection, if anything.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Raises
        ------
        CollectionError
            If it is a manifold collection, not an attached one.
        """
        self.catalog.stores.disk.discard(
            attaching.detach(self._engine.using(timeout), collection_name)
        )
        self.catalog.forget(collection_name)

    def has_collection(self, collection_name: str, timeout: float | None = None) -> bool:
        """Whether the name is taken, by a collection of ours or any other.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        bool
            True for an alias too.
        """
        return swap.find(self._engine.using(timeout), collection_name) is not None

    def list_collections(self, timeout: float | None = None) -> list[str]:
        """The collections that this library made or attached.

        Parameters
        ----------
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        list of str
            Their names, in order.
        """
        return creation.our_collections(self._engine.using(timeout))

    def describe_collection(
        self, collection_name: str, timeout: float | None = None
    ) -> CollectionDescription:
        """The manifold, vector, index, row count and spectral build, in JSON types.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        CollectionDescription
            The collection as it is now.

        Raises
        ------
        CollectionNotFoundError
            If there is no such collection.
        """
        return self.catalog.run(
            collection_name, lambda c: lifecycle.describe(c, collection_name), timeout
        )

    def get_manifold(self, collection_name: str, timeout: float | None = None) -> Manifold:
        """The collection's manifold, with whatever was fitted on its sample.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        Manifold
            Its distances are those of the search.

        Raises
        ------
        CollectionNotFoundError
            If there is no such collection.
        """
        return self.catalog.run(collection_name, lambda c: c.manifold, timeout)

    def drop_collection(self, collection_name: str, timeout: float | None = None) -> None:
        """Drop a collection of ours, if it exists, with its spectral build.

        Parameters
        ----------
        collection_name : str
            The collection's own name.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Raises
        ------
        CollectionError
            If it is not ours, or only attached.
        """
        self.catalog.stores.disk.discard(
            creation.drop(self._engine.using(timeout), collection_name)
        )
        self.catalog.forget(collection_name)

    def rename_collection(self, old_name: str, new_name: str, timeout: float | None = None) -> None:
        """Give a collection another name. Its aliases and its spectral build follow.

        Parameters
        ----------
        old_name : str
            The collection's own name.
        new_name : str
            Letters, digits and underscores.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Raises
        ------
        CollectionNotFoundError
            If there is no such collection.
        CollectionExistsError
            If the new name is taken.
        """
        self.catalog.run(old_name, lambda c: lifecycle.rename(c, old_name, new_name), timeout)
        self.catalog.forget(old_name)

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
        self._write(
            collection_name, lambda w: lifecycle.create_partition(w, partition_name), timeout
        )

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
        return is_name(partition_name) and partition_name in self.list_partitions(
            collection_name, timeout
        )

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
        self._write(collection_name, lambda w: lifecycle.drop_partition(w, partition_name), timeout)

    def _write(self, name: str, work: Callable[[Writer], None], timeout: float | None) -> None:
        def alone(collection: Collection) -> None:
            with writing(collection) as writer:
                work(writer)

        self.catalog.run(name, alone, timeout)
