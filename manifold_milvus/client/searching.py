"""Verbs that rank rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, cast

from numpy.typing import ArrayLike

from manifold_milvus.client import reads, spectral
from manifold_milvus.client.base import Connected, kept, scope_of
from manifold_milvus.client.iterators import HitPager, Pages, checked_limit
from manifold_milvus.client.request import FilterParams, Filters, SearchRequest
from manifold_milvus.reports import SpectralReport
from manifold_milvus.search.batch import reusable
from manifold_milvus.search.projection import Projection, as_names
from manifold_milvus.search.results import HitPage, SearchResults
from manifold_milvus.search.source import Request, whole_number
from manifold_milvus.spectral.index import BuildOptions
from manifold_milvus.spectral.items import search_items
from manifold_milvus.store.collection import Collection
from manifold_milvus.telemetry import observed


class SearchingVerbs(Connected):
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

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        data : array_like, shape (n_queries, *point_shape), optional
            The queries, or one.
        filter : str or list of str, optional
            A Milvus expression over ``id`` and the metadata, or one a query.
        limit : int, optional
            How many hits a query. By default, 10.
        output_fields : list of str, optional
            Metadata keys, "point", or "*" for everything.
        ids : int, str, or a list of them, optional
            Stored rows as queries, in place of ``data``. Each is left out of its own result.
        offset : int, default 0
            How many to pass over first.
        radius : float, optional
            Only rows within this distance. ``limit`` then applies only if it is given.
        candidates : int, optional
            A fixed shortlist, in place of widening it until the proof holds.
        group_by_field : str, optional
            Give the nearest row of each of the nearest groups of this key.
        rerank : {"geodesic", "spectral", "fsr", "diffusion"}, default "geodesic"
            The last three need ``build_spectral``, and give hits a ``score``.
        filter_params : dict or list of dicts, optional
            Values for ``{name}`` in the filter, or some for each query.
        partition_names : list of str, optional
            Read only these partitions. By default, all.
        search_params : dict, optional
            The effort of an approximate index, such as ``{"ef": 256}``.
        consistency_level : {"Strong", "Session", "Bounded", "Eventually"}, optional
            "Strong" waits for other processes' writes. By default, "Session".
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        SearchResults
            A list of hits for each query, with ``ids``, ``distances`` or ``scores``, and
            ``certified``.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        InvalidInputError
            If the filter or another argument cannot be used.
        CollectionError
            If a spectral ranking is asked for, and there is no build.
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
        return self.catalog.read(
            collection_name,
            lambda c: reads.search(c, request),
            timeout,
            consistency_level,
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
        """One query's hits in geodesic order, a list at a time.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        data : array_like, shape point_shape
            The query.
        batch_size : int, default 1000
            The length of each list.
        filter : str, optional
            A Milvus expression over ``id`` and the metadata.
        limit : int, optional
            How many hits in all. By default, every row.
        output_fields : list of str, optional
            Metadata keys, "point", or "*" for everything.
        radius : float, optional
            Only rows within this distance. ``limit`` then applies only if it is given.
        group_by_field : str, optional
            Give the nearest row of each of the nearest groups of this key.
        filter_params : dict, optional
            Values for ``{name}`` in the filter. Text stays text.
        partition_names : list of str, optional
            Read only these partitions. By default, all.
        search_params : dict, optional
            The effort of an approximate index, such as ``{"ef": 256}``.
        consistency_level : {"Strong", "Session", "Bounded", "Eventually"}, optional
            "Strong" waits for other processes' writes. By default, "Session".
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        iterator of lists of hits
            Each list has ``certified``, which says that no nearer row was passed over.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        InvalidInputError
            If the filter or another argument cannot be used.
        """
        request = SearchRequest(
            kept(data),
            None,
            Request.of(1, radius, None, 0, group_by_field),
            "geodesic",
            kept(filter),
            kept(filter_params),
            as_names("partition_names", partition_names),
            Projection.of(output_fields, group_by_field),
            kept(search_params),
            group_by_field,
        )
        collection = self.catalog.read(collection_name, lambda c: c, timeout, consistency_level)

        def search(count: int) -> SearchResults:
            longer = replace(request, wanted=replace(request.wanted, limit=count))
            return collection.reopened().run(lambda c: reads.search(c, longer))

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

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        data : array_like, shape (n_queries, *point_shape)
            The queries, or one.
        candidate_ids : list of lists
            Ids, or pymilvus's hits, for each query. Those that are not stored or fail the filter
            are left out.
        by : {"geodesic", "spectral", "fsr", "diffusion"}, default "geodesic"
            What to order by.
        limit : int, optional
            How many hits a query. By default, all.
        filter : str, optional
            A Milvus expression over ``id`` and the metadata.
        output_fields : list of str, optional
            Metadata keys, "point", or "*" for everything.
        filter_params : dict, optional
            Values for ``{name}`` in the filter. Text stays text.
        partition_names : list of str, optional
            Read only these partitions. By default, all.
        consistency_level : {"Strong", "Session", "Bounded", "Eventually"}, optional
            "Strong" waits for other processes' writes. By default, "Session".
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        SearchResults
            Each hit has its ``distance``, and a ``score`` that falls along the list: the spectral
            one, or minus the distance.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        InvalidInputError
            If the filter or another argument cannot be used.
        CollectionError
            If a spectral ranking is asked for, and there is no build.
        """
        scope, lists = scope_of(filter, filter_params, partition_names), reusable(candidate_ids)
        projection = Projection.of(output_fields)
        return self.catalog.read(
            collection_name,
            lambda c: reads.rerank(c, scope(c), data, lists, str(by), limit, projection),
            timeout,
            consistency_level,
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
        """Build the graph for ``rerank="spectral"``, and store it in Milvus.

        Searches and writes go on meanwhile, and the previous build serves until this one is
        complete.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        rank : int, optional
            How many eigenvectors to keep. By default, as many as the graph needs.
        alpha : float, optional
            How far similarity spreads, below 1. By default, 0.99.
        neighbours : int, optional
            Of each node. By default 10 to 20, by the number of rows.
        query_neighbours : int, optional
            Of each query. By default, half as many.
        label : str, optional
            A key whose values are classes. ``rank``, ``alpha`` and ``neighbours`` are then chosen
            on held-out rows.
        partition_by : str, optional
            A key whose every value, such as a tenant, gets a graph of its own.
        candidates : int, optional
            The most geodesics for each row, and for each later query.
        nearest_weight : float, default 4.0
            How much a query's ten nearest rows are lifted. 0 leaves pure diffusion.
        backbone : bool, default True
            Whether each node's three nearest edges are kept even if they are not mutual.
        group_by : str, optional
            A key that makes rows the regions of an item, for ``search_items``.
        pooling : {"gmp", "sum"}, default "gmp"
            How an item is scored from its regions.
        index_type : {"FLAT", "IVF_FLAT"}, optional
            "FLAT" scores every node. By default, scores are followed along the graph.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        SpectralReport
            What was chosen and found, with a ``summary``.

        Raises
        ------
        InvalidInputError
            If an argument is out of range, a row lacks a key, or there are too few points.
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
        report = self.catalog.run(collection_name, lambda c: spectral.build(c, options), timeout)
        return cast(SpectralReport, report)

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
        """Regional search, after ``build_spectral(group_by=...)``. An item passes a filter if any
        row of it does.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        data : list of array_like, each of shape (n_regions, *point_shape)
            A stack of descriptors for each query.
        filter : str, optional
            A Milvus expression over ``id`` and the metadata.
        limit : int, default 10
            How many hits a query.
        filter_params : dict, optional
            Values for ``{name}`` in the filter. Text stays text.
        partition_names : list of str, optional
            Read only these partitions. By default, all.
        consistency_level : {"Strong", "Session", "Bounded", "Eventually"}, optional
            "Strong" waits for other processes' writes. By default, "Session".
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        SearchResults
            A hit's id is an item, and it has a ``score``.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        CollectionError
            If a spectral ranking is asked for, and there is no build.
        """
        scope, count = (
            scope_of(filter, filter_params, partition_names),
            whole_number("limit", limit),
        )
        queries = reusable(data)

        def search(collection: Collection) -> SearchResults:
            live = spectral.following(collection)
            corpus = spectral.StoredCorpus(collection, scope(collection), spectral.tenant_key(live))
            return SearchResults(search_items(live, corpus, queries, count), measure="score")

        return self.catalog.read(collection_name, search, timeout, consistency_level)
