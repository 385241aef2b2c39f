"""Verbs on whole collections."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from numpy.typing import ArrayLike

from manifold_milvus.client import spectral
from manifold_milvus.client.base import Connected
from manifold_milvus.errors import CollectionBusyError, InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice
from manifold_milvus.reports import CollectionDescription
from manifold_milvus.store import creation, swap
from manifold_milvus.store.attaching import attach, detach
from manifold_milvus.store.blueprint import MMAP_PROPERTY, Blueprint
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.names import ATTACHED_PROPERTY
from manifold_milvus.store.writer import writing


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
        """Create an empty collection, or raise ``CollectionExistsError`` if the name is taken.

        An option that the engine cannot honour is refused.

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
        """
        engine = self.catalog.engine.using(timeout)
        creation.require_free(engine, collection_name)
        blueprint = Blueprint.declared(fields, partition_key, ttl, num_shards, replica_number, mmap)
        spec = creation.plan_spec(
            engine.capabilities,
            manifold,
            sample,
            vector=vector,
            id_type=id_type,
            index=Index.of(index_type, index_params),
        )
        creation.create(engine, collection_name, spec, blueprint)
        return self.describe_collection(collection_name, timeout=timeout)

    def has_collection(self, collection_name: str, timeout: float | None = None) -> bool:
        """Whether the name is taken, by an alias or by any collection, ours or not."""
        return swap.find(self.catalog.engine.using(timeout), collection_name) is not None

    def list_collections(self, timeout: float | None = None) -> list[str]:
        """The names of the collections that this library made or attached, in order."""
        return creation.our_collections(self.catalog.engine.using(timeout))

    def describe_collection(
        self, collection_name: str, timeout: float | None = None
    ) -> CollectionDescription:
        """The manifold, vector, index, row count and spectral build, in JSON types."""
        return self.catalog.run(collection_name, lambda c: _describe(c, collection_name), timeout)

    def get_manifold(self, collection_name: str, timeout: float | None = None) -> Manifold:
        """The manifold whose distances a search gives, with whatever was fitted on the sample."""
        return self.catalog.run(collection_name, lambda c: c.manifold, timeout)

    def drop_collection(self, collection_name: str, timeout: float | None = None) -> None:
        """Drop a collection of ours, if it exists, with its spectral build. It takes no alias.

        One that is not ours, or only attached, raises ``CollectionError``.
        """
        dropped = creation.drop(self.catalog.engine.using(timeout), collection_name)
        self.catalog.stores.disk.discard(dropped)
        self.catalog.forget(collection_name)

    def rename_collection(self, old_name: str, new_name: str, timeout: float | None = None) -> None:
        """Give a collection another name. Its aliases and its spectral build follow.

        ``old_name`` cannot be an alias, and ``new_name`` has letters, digits and underscores. If
        that is taken, it raises ``CollectionExistsError``.
        """
        self.catalog.run(old_name, lambda c: _rename(c, old_name, new_name), timeout)
        self.catalog.forget(old_name)

    def attach(
        self,
        collection_name: str,
        *,
        vector_field: str | None = None,
        manifold: Manifold | ManifoldChoice | str | None = None,
        timeout: float | None = None,
    ) -> CollectionDescription:
        """Choose the vector field or the manifold by which an ordinary collection is searched.

        Without this, it is searched by its only dense vector. Its schema and rows are never
        changed, and its owner goes on writing. Every later client finds it attached. If it has a
        spectral build for another field or manifold, this raises ``CollectionError``.

        Parameters
        ----------
        vector_field : str, optional
            Which dense vector is the point, if there are several.
        manifold : Manifold or str, optional
            By default "sphere" under COSINE and IP, and "euclidean" under L2.
        """
        attach(self.catalog.engine.using(timeout), collection_name, vector_field, manifold)
        self.catalog.forget(collection_name)
        return self.describe_collection(collection_name, timeout=timeout)

    def detach(self, collection_name: str, timeout: float | None = None) -> None:
        """Remove all that ``attach`` and ``build_spectral`` added to a collection, if anything.

        A manifold collection cannot be detached, and raises ``CollectionError``.
        """
        dropped = detach(self.catalog.engine.using(timeout), collection_name)
        self.catalog.stores.disk.discard(dropped)
        self.catalog.forget(collection_name)


def _describe(collection: Collection, name: str) -> CollectionDescription:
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
        "attached": bool(found.properties.get(ATTACHED_PROPERTY)),
        "reindexing": collection.lock is not None,
        "spectral": spectral.describe(collection),
    }


def _rename(collection: Collection, old_name: str, name: str) -> None:
    engine = collection.engine
    collection.require_own()
    if old_name != collection.name:
        raise InvalidInputError(f"{old_name!r} is an alias of {collection.name!r}; rename that")
    creation.require_free(engine, name)
    with writing(collection) as writer:
        if writer.collection.lock:
            raise CollectionBusyError(
                f"{collection.name!r} is being reindexed; rename it afterwards, or abort that"
            )
        swap.finish(engine, collection.name)
        engine.rename(collection.name, name)
