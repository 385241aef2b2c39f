"""Verbs that rank rows."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from manifold_milvus.client.base import Connected, copied
from manifold_milvus.client.iterators import HitPager, Pages, checked_limit
from manifold_milvus.search import pipeline
from manifold_milvus.search.batch import reusable
from manifold_milvus.search.request import (
    UNLIMITED,
    FilterParams,
    Filters,
    RankingName,
    Request,
    Wanted,
    whole_number,
)
from manifold_milvus.search.results import HitPage, SearchResults
from manifold_milvus.store import builds
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.corpus import StoredCorpus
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
        rerank: RankingName = "geodesic",
        filter_params: FilterParams = None,
        partition_names: Sequence[str] | None = None,
        search_params: Mapping[str, Any] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> SearchResults:
        """The nearest rows to each query by geodesic distance, proved exact on a FLAT index.

        Parameters
        ----------
        data : array_like, shape (n_queries, *point_shape), optional
            The queries, or one.
        filter : str or list of str, optional
            A Milvus expression over ``id`` and the metadata, or one a query.
        limit : int, optional
            How many hits a query. By default, 10.
        ids : int, str, or a list of them, optional
            Stored rows as queries, in place of ``data``. Each is left out of its own result.
        offset : int, default 0
            How many to pass over first.
        candidates : int, optional
            A fixed shortlist, in place of widening it until the proof holds.
        rerank : {"geodesic", "spectral", "local", "fsr", "diffusion"}, default "geodesic"
            "spectral" follows the graph of a build if there is a good one, and else that of the
            shortlist, as "local" always does. The last two raise ``CollectionError`` without a
            build. All four give a ``score``.
        filter_params : dict or list of dicts, optional
            Values for ``{name}`` in the filter, or some for each query.
        """
        ids = reusable(ids)
        wanted = Wanted.of(limit, radius, candidates, offset, group_by_field)
        request = Request.of(
            wanted, output_fields, filter, filter_params, partition_names, search_params
        )

        def search(collection: Collection) -> SearchResults:
            rank = partial(pipeline.search, StoredCorpus(collection), request, data, ids)
            return builds.ranked(collection, rerank, wanted, rank)

        return self.catalog.read(collection_name, search, timeout, consistency_level)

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
        """One query's hits in geodesic order, in lists of ``batch_size``, up to ``limit`` in all.

        Each list has ``certified``, which says that no nearer row was passed over.
        """
        query, wanted = copied(data), Wanted.of(1, radius, group_by=group_by_field)
        request = Request.of(
            wanted,
            output_fields,
            copied(filter),
            copied(filter_params),
            partition_names,
            copied(search_params),
        )
        collection = self.catalog.read(collection_name, lambda c: c, timeout, consistency_level)

        def search(count: int) -> SearchResults:
            longer = request._replace(wanted=wanted._replace(limit=count))
            return collection.reopened().run(
                lambda current: pipeline.search(StoredCorpus(current), longer, query)
            )

        return Pages(HitPager(search, whole_number("batch_size", batch_size), checked_limit(limit)))

    @observed
    def rerank(
        self,
        collection_name: str,
        data: Any,
        candidate_ids: Any,
        by: RankingName = "geodesic",
        *,
        limit: int | None = None,
        group_by_field: str | None = None,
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
        data : array_like, shape (n_queries, *point_shape), or None
            The queries, or one. "spectral" and "local" can do without.
        candidate_ids : list of lists
            Ids, or pymilvus's hits, for each query and best first. Those that are not stored or
            fail the filter are left out.
        by : {"geodesic", "spectral", "local", "fsr", "diffusion"}, default "geodesic"
            As ``rerank`` of ``search``. "spectral" and "local" start from the given order.
        limit : int, optional
            How many hits a query. By default, all.

        Returns
        -------
        SearchResults
            Each hit has a ``score`` that falls along the list: the spectral one, or minus the
            distance. With ``data``, it has its ``distance`` too.
        """
        lists = reusable(candidate_ids)
        wanted = Wanted.of(UNLIMITED if limit is None else limit, group_by=group_by_field)
        request = Request.of(wanted, output_fields, filter, filter_params, partition_names)

        def rerank(collection: Collection) -> SearchResults:
            rank = partial(pipeline.rerank, StoredCorpus(collection), request, data, lists)
            return builds.ranked(collection, by, None, rank)

        return self.catalog.read(collection_name, rerank, timeout, consistency_level)
