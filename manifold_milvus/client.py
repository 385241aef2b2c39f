"""The client: a thin facade over ``service``."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from numpy.typing import ArrayLike

from manifold_milvus.manifolds import Manifold
from manifold_milvus.records.batch import reusable
from manifold_milvus.records.metadata import Metadata
from manifold_milvus.records.projection import Projection
from manifold_milvus.search.results import SearchResults
from manifold_milvus.search.snapshot import Snapshot
from manifold_milvus.search.source import Goal, whole_number
from manifold_milvus.service import lifecycle, reads, writes
from manifold_milvus.service.request import FilterParams, Filters, SearchRequest
from manifold_milvus.service.spectral import build, regions
from manifold_milvus.store import catalog
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.connection import DEFAULT_TIMEOUT, Connection, MilvusClient
from manifold_milvus.store.filters import fill


class ManifoldClient:
    """Stores points of a manifold in Milvus, and finds their nearest neighbours.

    ``uri`` is a path that ends in ``.db`` (Milvus Lite), a server's address, or a ``MilvusClient``,
    which stays the caller's to close. ``options``, such as ``token``, go to ``MilvusClient``.
    ``timeout`` is in seconds and bounds each request. Threads may share a client.
    """

    def __init__(
        self,
        uri: str | os.PathLike[str] | MilvusClient = "http://localhost:19530",
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        **options: Any,
    ) -> None:
        self._connection = Connection(uri, timeout or DEFAULT_TIMEOUT, **options)
        self.catalog = catalog.Catalog(self._connection)

    @property
    def milvus(self) -> MilvusClient:
        """The wrapped client, for aliases and the like. Writing through it skips the encoding."""
        return self._connection.milvus

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Create an empty collection and return its description.

        The pole and the kind of ``vector`` are fitted on ``sample``, which is not inserted. A poor
        sample, or none, costs time and never exactness. "FLAT" proves its answers; "HNSW",
        "IVF_FLAT", "AUTOINDEX" and "LSH" trade the proof for speed.
        """
        connection = self._connection.using(timeout)
        catalog.require_free(connection, collection_name)
        spec = lifecycle.plan(
            connection,
            manifold,
            sample,
            vector=vector,
            id_type=id_type,
            index_type=index_type,
            index_params=index_params,
        )
        self.catalog.create(connection, collection_name, spec)
        return self.describe_collection(collection_name, timeout=timeout)

    def has_collection(self, collection_name: str, timeout: float | None = None) -> bool:
        """Whether the name is taken, by a collection of ours or any other."""
        return catalog.find(self._connection.using(timeout), collection_name) is not None

    def list_collections(self, timeout: float | None = None) -> list[str]:
        """The collections that this library made."""
        return catalog.our_collections(self._connection.using(timeout))

    def describe_collection(
        self, collection_name: str, timeout: float | None = None
    ) -> dict[str, Any]:
        """The manifold, vector, index, row count and spectral build, in JSON types."""
        return self.catalog.run(
            collection_name, lambda c: lifecycle.describe(c, collection_name), timeout
        )

    def get_manifold(self, collection_name: str, timeout: float | None = None) -> Manifold:
        """The collection's manifold, with whatever was fitted on its sample."""
        return self.catalog.run(collection_name, lambda c: c.manifold, timeout)

    def drop_collection(self, collection_name: str, timeout: float | None = None) -> None:
        """Drop a collection of ours, if it exists, with its spectral embeddings."""
        lifecycle.drop(self._connection.using(timeout), collection_name)
        self.catalog.forget(collection_name)

    def rename_collection(self, old_name: str, new_name: str, timeout: float | None = None) -> None:
        self.catalog.run(old_name, lambda c: lifecycle.rename(c, new_name), timeout)
        self.catalog.forget(old_name)

    def create_partition(
        self, collection_name: str, partition_name: str, timeout: float | None = None
    ) -> None:
        self.catalog.run(
            collection_name, lambda c: lifecycle.create_partition(c, partition_name), timeout
        )

    def list_partitions(self, collection_name: str, timeout: float | None = None) -> list[str]:
        return self.catalog.run(collection_name, Collection.partitions, timeout)

    def has_partition(
        self, collection_name: str, partition_name: str, timeout: float | None = None
    ) -> bool:
        return partition_name in self.list_partitions(collection_name, timeout)

    def drop_partition(
        self, collection_name: str, partition_name: str, timeout: float | None = None
    ) -> None:
        self.catalog.run(
            collection_name, lambda c: lifecycle.drop_partition(c, partition_name), timeout
        )

    def insert(
        self,
        collection_name: str,
        data: Any,
        ids: Any = None,
        metadata: Metadata = None,
        *,
        partition_name: str | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Add rows, and return ``{"insert_count", "ids"}``.

        ``data`` is a stack of points, or dicts with a "point", an "id" and metadata. ``metadata``
        is columns by name, a DataFrame or a list of dicts. Missing ids are generated. Nothing is
        written if any row is invalid or any id is already stored.
        """
        ids, metadata = reusable(ids), reusable(metadata)
        return self.catalog.run(
            collection_name,
            lambda c: writes.insert(c, data, ids, metadata, partition_name),
            timeout,
        )

    def upsert(
        self,
        collection_name: str,
        data: Any,
        ids: Any = None,
        metadata: Metadata = None,
        *,
        partition_name: str | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """As ``insert``, but a stored row is replaced whole. It moves only to a named partition."""
        ids, metadata = reusable(ids), reusable(metadata)
        return self.catalog.run(
            collection_name,
            lambda c: writes.upsert(c, data, ids, metadata, partition_name),
            timeout,
        )

    def delete(
        self,
        collection_name: str,
        ids: Any = None,
        *,
        filter: str = "",
        filter_params: Mapping[str, Any] | None = None,
        partition_name: str | None = None,
        timeout: float | None = None,
    ) -> dict[str, int]:
        """Delete by ids or by filter, and return ``{"delete_count"}`` for the rows that existed."""
        ids = reusable(ids)
        expression = fill(filter, filter_params)
        return self.catalog.run(
            collection_name, lambda c: writes.delete(c, ids, expression, partition_name), timeout
        )

    def flush(self, collection_name: str, timeout: float | None = None) -> None:
        """Seal recent rows so that they are indexed. Rows are stored and found without this."""
        self.catalog.run(collection_name, Collection.flush, timeout)

    def search(
        self,
        collection_name: str,
        data: ArrayLike | None = None,
        filter: Filters = "",
        limit: int | None = None,
        output_fields: Sequence[str] | None = None,
        *,
        ids: Any = None,
        radius: float | None = None,
        candidates: int | None = None,
        rerank: Literal["geodesic", "spectral", "fsr", "diffusion"] = "geodesic",
        filter_params: FilterParams = None,
        partition_names: Sequence[str] | None = None,
        search_params: Mapping[str, Any] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> SearchResults:
        """The nearest rows to each query by geodesic distance, proved exact on a FLAT index.

        Queries are the points in ``data``, or the stored rows with ``ids``, each left out of its
        own result. ``limit`` is 10, or no limit when ``radius`` is given. ``candidates`` fixes
        the shortlist. ``filter`` and ``filter_params`` may each be a list with one a query.

        After ``build_spectral``, ``rerank="spectral"`` ranks along the data's own graph and hits
        carry a ``score``. "fsr" is the paper's unmodified ranking, and "diffusion" the slow, exact
        one that both approximate.
        """
        ids = reusable(ids)
        request = SearchRequest(
            data,
            ids,
            Goal.of(limit, radius, candidates),
            rerank,
            filter,
            filter_params,
            partition_names,
            Projection.of(output_fields),
            search_params,
        )
        return self.catalog.run(
            collection_name,
            lambda c: reads.search(c, request),
            timeout,
            consistency_level,
            recent=rerank == "geodesic",
        )

    def build_spectral(
        self,
        collection_name: str,
        rank: int = 256,
        *,
        alpha: float = 0.99,
        neighbours: int | None = None,
        query_neighbours: int | None = None,
        backbone: bool = True,
        group_by: str | None = None,
        pooling: Literal["sum", "gmp"] = "gmp",
        index_type: Literal["FLAT", "IVF_FLAT"] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Embed every row for ``rerank="spectral"``, and return a report with a ``summary``.

        The graph joins mutual ``neighbours`` (10 to 20, by size). ``group_by`` names the metadata
        that makes rows the regions of an item, for ``search_items``. Searches and writes go on
        meanwhile, and the previous build serves until this one is complete.
        """
        options = build.BuildOptions.checked(
            rank=rank,
            alpha=alpha,
            neighbours=neighbours,
            query_neighbours=query_neighbours,
            backbone=backbone,
            group_by=group_by,
            pooling=pooling,
            index_type=index_type,
        )
        self.catalog.run(collection_name, lambda c: build.build(c, options), timeout)
        return dict(self.describe_collection(collection_name, timeout)["spectral"])

    def search_items(
        self,
        collection_name: str,
        data: Sequence[ArrayLike],
        filter: str = "",
        limit: int = 10,
        *,
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> SearchResults:
        """Regional search: ``data`` holds a stack of descriptors a query, and hits are items.

        A hit's id is the item's ``group_by`` value. An item passes a filter if any row of it does.
        """
        expression, count = fill(filter, filter_params), whole_number("limit", limit)
        return self.catalog.run(
            collection_name,
            lambda c: regions.search_items(c, c.table(expression, partition_names), data, count),
            timeout,
            consistency_level,
        )

    def get(
        self,
        collection_name: str,
        ids: Any,
        output_fields: Sequence[str] | None = None,
        *,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> list[dict[str, Any]]:
        """The rows that exist, in the order asked, each with its id, point and metadata."""
        ids = reusable(ids)
        return self.catalog.run(
            collection_name,
            lambda c: reads.query(c, c.table("", partition_names), ids, output_fields),
            timeout,
            consistency_level,
        )

    def query(
        self,
        collection_name: str,
        filter: str = "",
        output_fields: Sequence[str] | None = None,
        *,
        ids: Any = None,
        limit: int | None = None,
        offset: int = 0,
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> list[dict[str, Any]]:
        """The rows that pass ``filter``, in ascending order of id, however many they are."""
        ids = reusable(ids)
        expression = fill(filter, filter_params)
        return self.catalog.run(
            collection_name,
            lambda c: reads.query(
                c, c.table(expression, partition_names), ids, output_fields, offset, limit
            ),
            timeout,
            consistency_level,
        )

    def count(
        self,
        collection_name: str,
        filter: str = "",
        *,
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> int:
        expression = fill(filter, filter_params)
        return self.catalog.run(
            collection_name,
            lambda c: c.count(c.table(expression, partition_names)),
            timeout,
            consistency_level,
        )

    def snapshot(
        self,
        collection_name: str,
        filter: str = "",
        *,
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> Snapshot:
        """A read-only copy of the matching rows in memory, with the same certified search."""
        expression = fill(filter, filter_params)
        return self.catalog.run(
            collection_name,
            lambda c: reads.snapshot(c, c.table(expression, partition_names)),
            timeout,
            consistency_level,
        )
