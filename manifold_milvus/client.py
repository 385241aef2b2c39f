"""The client: a thin facade over ``service``."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, ValuesView
from copy import copy
from datetime import timedelta
from functools import partial
from typing import Any, Literal, Self, cast

from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array
from manifold_milvus.engine import DEFAULT_TIMEOUT, MilvusClient, Scope, connect
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice
from manifold_milvus.records.batch import reusable
from manifold_milvus.records.metadata import Metadata
from manifold_milvus.records.projection import Projection, as_names
from manifold_milvus.search.results import HitPage, SearchResults
from manifold_milvus.search.source import Request, whole_number
from manifold_milvus.service import attaching, lifecycle, means, reads, spectral, writes
from manifold_milvus.service.following import Follower
from manifold_milvus.service.iterators import HitPager, Pages, RowPager, checked_limit
from manifold_milvus.service.request import FilterParams, Filters, SearchRequest
from manifold_milvus.snapshot import Snapshot
from manifold_milvus.spectral.index import BuildOptions
from manifold_milvus.spectral.items import search_items
from manifold_milvus.spectral.report import SpectralReport
from manifold_milvus.store import creation, swap
from manifold_milvus.store.blueprint import Blueprint
from manifold_milvus.store.catalog import Catalog
from manifold_milvus.store.collection import Collection, Stores
from manifold_milvus.store.disk_cache import DiskCache
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.names import check_name, is_name
from manifold_milvus.store.point_cache import DEFAULT_CACHE_BYTES, PointCache
from manifold_milvus.store.spectral import DEFAULT_SPECTRAL_BYTES
from manifold_milvus.store.writer import Writer, writing
from manifold_milvus.telemetry import observed


class ManifoldClient:
    """Stores points of a manifold in Milvus, and finds their nearest neighbours.

    ``uri`` is a path that ends in ``.db`` (Milvus Lite), a server's address, or a ``MilvusClient``,
    which stays the caller's to close. ``options``, such as ``token``, go to ``MilvusClient``.
    ``timeout`` is in seconds and bounds each request. Threads may share a client, and with it a
    cache of decoded points that holds up to ``cache_bytes``. Spectral builds are mapped from
    files in ``cache_dir``; one whose vectors exceed ``spectral_bytes`` is ranked inside Milvus.
    """

    def __init__(
        self,
        uri: str | os.PathLike[str] | MilvusClient = "http://localhost:19530",
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        cache_dir: str | os.PathLike[str] | None = None,
        spectral_bytes: int = DEFAULT_SPECTRAL_BYTES,
        **options: Any,
    ) -> None:
        budget = whole_number("spectral_bytes", spectral_bytes, least=0)
        points = PointCache(whole_number("cache_bytes", cache_bytes, least=0))
        self._engine = connect(uri, timeout, **options)
        self.catalog = Catalog(
            self._engine, Stores(self._engine, points, DiskCache(cache_dir), budget)
        )

    @property
    def milvus(self) -> MilvusClient:
        """The wrapped client, for aliases and the like. Writing through it skips the encoding."""
        return self._engine.milvus

    def close(self) -> None:
        self._engine.close()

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
        fields: Mapping[str, Any] | Sequence[Any] | None = None,
        partition_key: str | None = None,
        ttl: float | timedelta | None = None,
        num_shards: int | None = None,
        replica_number: int | None = None,
        mmap: bool = False,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Create an empty collection and return its description.

        The pole and the kind of ``vector`` are fitted on ``sample``, which is not inserted. A poor
        sample, or none, costs time and never exactness. "FLAT" proves its answers; "LSH"
        and the engine's other index types, such as "HNSW", trade the proof for speed.

        ``fields`` declares typed, indexed metadata, as in ``{"tenant": str, "seen": datetime}``,
        and one of them may be the ``partition_key``. A row expires ``ttl`` seconds after its last
        write. What the engine cannot do is refused by name.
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
    ) -> dict[str, Any]:
        """Make an ordinary collection searchable where it is, and return its description.

        Its vectors are the points: directions under COSINE, or under IP if they have unit length,
        and Euclidean under L2, unless ``manifold`` says otherwise. Its schema and rows are never
        changed, and its owner goes on writing. Every later client finds it attached.
        """
        attaching.attach(self._engine.using(timeout), collection_name, vector_field, manifold)
        self.catalog.forget(collection_name)
        return self.describe_collection(collection_name, timeout=timeout)

    def detach(self, collection_name: str, timeout: float | None = None) -> None:
        """Remove all that ``attach`` and ``build_spectral`` added to a collection, if anything."""
        self.catalog.stores.disk.discard(
            attaching.detach(self._engine.using(timeout), collection_name)
        )
        self.catalog.forget(collection_name)

    def has_collection(self, collection_name: str, timeout: float | None = None) -> bool:
        """Whether the name is taken, by a collection of ours or any other."""
        return swap.find(self._engine.using(timeout), collection_name) is not None

    def list_collections(self, timeout: float | None = None) -> list[str]:
        """The collections that this library made or attached."""
        return creation.our_collections(self._engine.using(timeout))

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
        """Drop a collection of ours, if it exists, with its spectral build."""
        self.catalog.stores.disk.discard(
            creation.drop(self._engine.using(timeout), collection_name)
        )
        self.catalog.forget(collection_name)

    def rename_collection(self, old_name: str, new_name: str, timeout: float | None = None) -> None:
        self.catalog.run(old_name, lambda c: lifecycle.rename(c, old_name, new_name), timeout)
        self.catalog.forget(old_name)

    def create_partition(
        self, collection_name: str, partition_name: str, timeout: float | None = None
    ) -> None:
        self._write(
            collection_name, lambda w: lifecycle.create_partition(w, partition_name), timeout
        )

    def list_partitions(self, collection_name: str, timeout: float | None = None) -> list[str]:
        return self.catalog.run(collection_name, lambda c: list(c.partitions), timeout)

    def has_partition(
        self, collection_name: str, partition_name: str, timeout: float | None = None
    ) -> bool:
        return is_name(partition_name) and partition_name in self.list_partitions(
            collection_name, timeout
        )

    def drop_partition(
        self, collection_name: str, partition_name: str, timeout: float | None = None
    ) -> None:
        self._write(collection_name, lambda w: lifecycle.drop_partition(w, partition_name), timeout)

    @observed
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
            lambda c: writes.insert(c, data, ids, metadata, _named(partition_name)),
            timeout,
            recent=True,
        )

    @observed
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
            lambda c: writes.upsert(c, data, ids, metadata, _named(partition_name)),
            timeout,
            recent=True,
        )

    @observed
    def update(
        self,
        collection_name: str,
        ids: Any,
        metadata: Metadata,
        *,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Change some metadata of stored rows, and return ``{"update_count", "ids"}``.

        Their points, partitions and other keys stay. Nothing is written if any id is not stored.
        """
        ids, metadata = reusable(ids), reusable(metadata)
        return self.catalog.run(
            collection_name, lambda c: writes.update(c, ids, metadata), timeout, recent=True
        )

    @observed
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
        return self.catalog.run(
            collection_name,
            lambda c: writes.delete(c, ids, filter, filter_params, _named(partition_name)),
            timeout,
            recent=True,
        )

    def flush(self, collection_name: str, timeout: float | None = None) -> None:
        """Seal recent rows so that they are indexed. Rows are stored and found without this."""
        self.catalog.run(collection_name, lambda c: Writer(c).flush(), timeout)

    @observed
    def search(
        self,
        collection_name: str,
        data: ArrayLike | None = None,
        filter: Filters = "",
        limit: int | None = None,
        output_fields: Sequence[str] | None = None,
        *,
        ids: Any = None,
        offset: int = 0,
        radius: float | None = None,
        candidates: int | None = None,
        group_by_field: str | None = None,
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
        ``offset`` passes over the first hits. With ``group_by_field``, hits are the nearest row of
        each of the nearest groups.

        After ``build_spectral``, ``rerank="spectral"`` ranks along the data's own graph and hits
        carry a ``score``. "fsr" is the paper's unmodified ranking, and "diffusion" the slow, exact
        one that both approximate.
        """
        ids = reusable(ids)
        request = SearchRequest(
            data,
            ids,
            Request.of(limit, radius, candidates, offset, group_by_field),
            str(rerank),
            filter,
            filter_params,
            as_names("partition_names", partition_names),
            Projection.of(output_fields, group_by_field),
            search_params,
            group_by_field,
        )
        return self.catalog.run(
            collection_name,
            lambda c: reads.search(c, request),
            timeout,
            consistency_level,
            recent=True,
        )

    def search_iterator(
        self,
        collection_name: str,
        data: ArrayLike,
        batch_size: int = 1000,
        filter: str = "",
        limit: int | None = None,
        output_fields: Sequence[str] | None = None,
        *,
        radius: float | None = None,
        group_by_field: str | None = None,
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        search_params: Mapping[str, Any] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> Pages[HitPage]:
        """Lists of one query's hits in geodesic order, up to ``limit`` in all.

        Each list has ``certified``, which says that no nearer row was passed over.
        """
        search = partial(
            self.search,
            collection_name,
            _kept(data),
            _kept(filter),
            output_fields=as_names("output_fields", output_fields),
            radius=radius,
            group_by_field=group_by_field,
            filter_params=_kept(filter_params),
            partition_names=as_names("partition_names", partition_names),
            search_params=_kept(search_params),
            consistency_level=consistency_level,
            timeout=timeout,
        )
        return Pages(HitPager(search, whole_number("batch_size", batch_size), checked_limit(limit)))

    @observed
    def rerank(
        self,
        collection_name: str,
        data: Any,
        candidate_ids: Any,
        by: Literal["geodesic", "spectral", "fsr", "diffusion"] = "geodesic",
        *,
        limit: int | None = None,
        filter: str = "",
        output_fields: Sequence[str] | None = None,
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> SearchResults:
        """Order candidates that came from elsewhere, such as a hybrid search.

        ``candidate_ids`` has a list of ids, or of pymilvus's hits, for each query. Those that are
        not stored or fail ``filter`` are left out. Each hit has its ``distance`` and a ``score``
        that falls along the list: the spectral one, or by geodesic minus the distance.
        """
        scope, lists = _scope(filter, filter_params, partition_names), reusable(candidate_ids)
        projection = Projection.of(output_fields)
        return self.catalog.run(
            collection_name,
            lambda c: reads.rerank(c, scope(c), data, lists, str(by), limit, projection),
            timeout,
            consistency_level,
            recent=True,
        )

    @observed
    def build_spectral(
        self,
        collection_name: str,
        rank: int | None = None,
        *,
        alpha: float | None = None,
        neighbours: int | None = None,
        query_neighbours: int | None = None,
        label: str | None = None,
        partition_by: str | None = None,
        candidates: int | None = None,
        nearest_weight: float = 4.0,
        backbone: bool = True,
        group_by: str | None = None,
        pooling: Literal["sum", "gmp"] = "gmp",
        index_type: Literal["FLAT", "IVF_FLAT"] | None = None,
        timeout: float | None = None,
    ) -> SpectralReport:
        """Build the graph for ``rerank="spectral"``, and return a report with a ``summary``.

        The build chooses ``rank``, ``alpha`` and ``neighbours`` unless they are given: by trial on
        held-out rows if ``label`` names a field. ``partition_by`` names the field whose every value
        gets a graph of its own, and ``group_by`` that which makes rows the regions of an item.
        ``candidates`` caps the geodesics of each row and each later query. Searches and writes go
        on meanwhile, and the previous build serves until this one is complete.
        """
        options = BuildOptions.checked(
            rank=rank,
            alpha=alpha,
            neighbours=neighbours,
            query_neighbours=query_neighbours,
            label=label,
            partition_by=partition_by,
            candidates=candidates,
            nearest_weight=nearest_weight,
            backbone=backbone,
            group_by=group_by,
            pooling=pooling,
            index_type=index_type,
        )
        self.catalog.run(collection_name, lambda c: spectral.build(c, options), timeout)
        return cast(SpectralReport, self.catalog.run(collection_name, spectral.describe, timeout))

    @observed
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
        scope, count = _scope(filter, filter_params, partition_names), whole_number("limit", limit)
        queries = reusable(data)

        def search(collection: Collection) -> SearchResults:
            live = spectral.following(collection)
            corpus = spectral.StoredCorpus(collection, scope(collection), spectral.tenant_key(live))
            return SearchResults(search_items(live, corpus, queries, count), measure="score")

        return self.catalog.run(collection_name, search, timeout, consistency_level, recent=True)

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
        if ids is None:
            raise InvalidInputError("get needs ids; query reads rows without them")
        return self.query(
            collection_name,
            output_fields=output_fields,
            ids=ids,
            partition_names=partition_names,
            consistency_level=consistency_level,
            timeout=timeout,
        )

    @observed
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
        ids, fields = reusable(ids), as_names("output_fields", output_fields)
        scope = _scope(filter, filter_params, partition_names)
        return self.catalog.run(
            collection_name,
            lambda c: reads.query(c, scope(c), ids, fields, offset, limit),
            timeout,
            consistency_level,
        )

    def query_iterator(
        self,
        collection_name: str,
        batch_size: int = 1000,
        limit: int | None = None,
        filter: str = "",
        output_fields: Sequence[str] | None = None,
        *,
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> Pages[list[dict[str, Any]]]:
        """Lists of the rows that pass ``filter`` now, in ascending order of id.

        Each is read when its turn comes, and left out if it has gone or passes no longer.
        """
        scope, size = (
            _scope(filter, filter_params, partition_names),
            whole_number("batch_size", batch_size),
        )
        most, projection = (
            checked_limit(limit),
            Projection.of(as_names("output_fields", output_fields) or ["*"]),
        )
        ids = self.catalog.run(
            collection_name, lambda c: c.ids(scope(c), most)[:most], timeout, consistency_level
        )

        def read(page: Array) -> list[dict[str, Any]]:
            return self.catalog.run(
                collection_name,
                lambda c: reads.records(c, scope(c), page, projection),
                timeout,
                consistency_level,
            )

        return Pages(RowPager(ids, size, read))

    @observed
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
        scope = _scope(filter, filter_params, partition_names)
        return self.catalog.run(
            collection_name,
            lambda c: c.count(scope(c)),
            timeout,
            consistency_level,
        )

    @observed
    def mean(
        self,
        collection_name: str,
        filter: str = "",
        *,
        group_by: str | None = None,
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """The Karcher mean of the matching rows, or with ``group_by`` a dict of each group's.

        Memory stays bounded: many points are spooled to a temporary file.
        """
        scope, _ = (
            _scope(filter, filter_params, partition_names),
            Request.of(1, None, None, 0, group_by),
        )
        found = self.catalog.run(
            collection_name,
            lambda c: means.means(c, scope(c), group_by),
            timeout,
            consistency_level,
        )
        if not found and not group_by:
            raise InvalidInputError("no row passes the filter, and a mean needs at least one")
        return found if group_by else found[None]

    @observed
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
        """A copy of the matching rows in memory, with the same certified search."""
        run = partial(
            self.catalog.run, collection_name, timeout=timeout, consistency_level=consistency_level
        )
        return Snapshot(run(Follower(run, _scope(filter, filter_params, partition_names)).changes))

    def _write(self, name: str, work: Callable[[Writer], None], timeout: float | None) -> None:
        def alone(collection: Collection) -> None:
            with writing(collection) as writer:
                work(writer)

        self.catalog.run(name, alone, timeout)


def _scope(
    filter: str, params: Mapping[str, Any] | None, partitions: Sequence[str] | None
) -> Callable[[Collection], Scope]:
    params, names = _kept(params), as_names("partition_names", partitions)
    return lambda collection: collection.scope(collection.parse(filter, params), names)


def _named(partition: Any) -> str | None:
    return None if partition is None or str(partition) == "" else check_name(partition, "partition")


def _kept(argument: Any) -> Any:
    """A copy for a snapshot or an iterator, which reads it when the caller may have reused it."""
    if isinstance(argument, Mapping):
        return {key: _kept(value) for key, value in argument.items()}
    if isinstance(argument, list | tuple | Set | ValuesView | Iterator):
        return (tuple if isinstance(argument, tuple) else list)(map(_kept, argument))
    return copy(argument)
