"""Verbs that make a spectral build, and that only a build can answer."""

from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus import telemetry
from manifold_milvus.arrays import Array
from manifold_milvus.client.base import Connected
from manifold_milvus.client.loading import adapter_for_memory, read_all
from manifold_milvus.reports import SpectralReport
from manifold_milvus.search.batch import reusable
from manifold_milvus.search.ids import ID
from manifold_milvus.search.projection import Projection
from manifold_milvus.search.request import Request, Wanted, whole_number
from manifold_milvus.search.results import SearchResults
from manifold_milvus.spectral.building import BuildRequest
from manifold_milvus.spectral.items import search_items
from manifold_milvus.spectral.report import Staleness, report
from manifold_milvus.store import builds, helpers
from manifold_milvus.store.attaching import attach
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.corpus import StoredCorpus
from manifold_milvus.store.layout import STAMP
from manifold_milvus.telemetry import observed


class SpectralVerbs(Connected):
    @observed
    def build_spectral(
        self,
        collection_name: str,
        rank: int | EllipsisType | None = ...,
        *,
        alpha: float | EllipsisType | None = ...,
        neighbours: int | EllipsisType | None = ...,
        query_neighbours: int | EllipsisType | None = ...,
        label: str | EllipsisType | None = ...,
        partition_by: str | EllipsisType | None = ...,
        candidates: int | EllipsisType | None = ...,
        nearest_weight: float | EllipsisType | None = ...,
        backbone: bool | EllipsisType | None = ...,
        group_by: str | EllipsisType | None = ...,
        pooling: Literal["sum", "gmp"] | EllipsisType | None = ...,
        index_type: Literal["FLAT", "IVF_FLAT"] | EllipsisType | None = ...,
        data: ArrayLike | Mapping[Any, ArrayLike] | None = None,
        relevant: Any = None,
        if_stale: float | None = None,
        timeout: float | None = None,
    ) -> SpectralReport:
        """Build a graph of all rows, for quicker spectral queries and better deep lists.

        It is stored in Milvus, and an ordinary collection is attached for it. Searches and writes
        go on meanwhile, and the previous build serves until this one is complete. A setting that
        is left out stays as it was last given, and None gives it its default again.

        Parameters
        ----------
        rank : int, optional
            How many eigenvectors to keep. By default, as many as the graph needs.
        alpha : float, optional
            How far similarity spreads, below 1. By default, 0.99.
        neighbours : int, optional
            Of each node. By default 10 to 20, by the number of rows.
        query_neighbours : int, optional
            The seeds of "fsr", "diffusion" and ``search_items``. By default, half as many.
        label : str, optional
            A key whose values are classes. ``rank``, ``alpha`` and ``neighbours`` are then chosen
            on held-out rows.
        partition_by : str, optional
            A key whose every value, such as a tenant, gets a graph of its own. At first it is the
            collection's partition key, and None makes one graph.
        candidates : int, optional
            The most geodesics for each row, and for each later query's first hits.
        nearest_weight : float, optional
            How strongly the plain ranking holds. By default 4, and 0 leaves it only the seeds.
        backbone : bool, optional
            Whether each node's three nearest edges are kept even if not mutual, as by default.
        group_by : str, optional
            A key that makes rows the regions of an item, for ``search_items``.
        pooling : {"gmp", "sum"}, optional
            How an item is scored from its regions. By default, "gmp".
        index_type : {"FLAT", "IVF_FLAT"}, optional
            "FLAT" scores every node. By default, scores are followed along the graph.
        data : array_like, shape (n_queries, *point_shape), or dict by name, optional
            Your own queries, by which ``alpha`` and ``neighbours`` are chosen.
        relevant : list, dict, table or path, optional
            Their judgements, in any form that ``admin.evaluate`` takes.
        if_stale : float, optional
            Keep the present build unless this share of the rows, or of one tenant's, has changed.
        """
        settings = {
            "rank": rank,
            "alpha": alpha,
            "neighbours": neighbours,
            "query_neighbours": query_neighbours,
            "label": label,
            "partition_by": partition_by,
            "candidates": candidates,
            "nearest_weight": nearest_weight,
            "backbone": backbone,
            "group_by": group_by,
            "pooling": pooling,
            "index_type": index_type,
        }
        given = {name: value for name, value in settings.items() if value is not ...}
        request = BuildRequest(given, data, reusable(relevant), if_stale)
        found = self.catalog.open(collection_name, self.catalog.engine.using(timeout))
        if not helpers.checksum_of(found.description):  # a build belongs to one field and manifold
            attach(found.engine, found.name, found.vector_index.field, found.manifold)
        return self.catalog.run(collection_name, lambda c: _build(c, request), timeout)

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
        """Regional search, which needs ``build_spectral(group_by=...)``.

        ``data`` has a stack of descriptors for each query, of shape (n_regions, *point_shape).

        A hit's id is an item, whose ``score`` comes from those of its rows that pass the filter.
        After a build with ``partition_by``, its ``entity`` holds that key.
        """
        wanted = Wanted(whole_number("limit", limit))
        request = Request.of(wanted, None, filter, filter_params, partition_names)
        queries = reusable(data)

        def search(collection: Collection) -> SearchResults:
            build = builds.require(collection)
            return search_items(StoredCorpus(collection), request, queries, build)

        return self.catalog.read(collection_name, search, timeout, consistency_level)


def describe(collection: Collection) -> SpectralReport | None:
    """The build in service, if there is one, with its staleness as of now."""
    if (loaded := builds.find(collection)) is None:
        return None
    index = loaded.build.index
    if key := index.settings.options.partition_by:
        ids, stamps, tenants = _tenants(collection, key)
    else:
        (ids, stamps), tenants = collection.versions(), None
    stale = Staleness.of(index, ids, stamps, tenants, collection.digests)
    telemetry.STALENESS.set(stale.share, {"collection": collection.name})
    return report(index.settings, stale, loaded.index_type)


def _tenants(collection: Collection, key: str) -> tuple[Array, Array, list[Any] | None]:
    """Every row's id, stamp and value of ``key``."""
    ids, stamps, values = [collection.as_ids(())], [np.empty(0, np.int64)], list[Any]()
    for rows in collection.pages(Projection(keys=(key,))):
        ids.append(rows[ID])
        stamps.append(rows[STAMP])
        values += [row.get(key) for row in collection.layout.metadata(rows)]
    return np.concatenate(ids), np.concatenate(stamps), values


def _build(collection: Collection, request: BuildRequest) -> SpectralReport:
    former, latest = builds.settings(collection), collection.strongly()
    request = request.for_tenants(collection.description.partition_key, former)
    options = request.options(former)
    # A build is the one call that comes on a schedule, so it clears up after dropped collections.
    own = helpers.helper_prefixes(collection.description)
    collection.memory.stores.disk.discard(helpers.drop_orphans(collection.engine, in_use=own))
    if former and request.may_keep(former) and builds.is_stored(collection):
        found = describe(latest)
        if found and request.is_fresh(found["staleness"]):
            return found

    table = builds.reserve_table(collection)
    rows, stamps = read_all(latest, latest.scope(), Projection(keys=options.keys))
    adapter = adapter_for_memory(collection, rows.points)
    built = request.build(adapter, rows, stamps, former, collection.ranks_by_inner_product)
    del rows
    found = describe(builds.store(collection, table, built))
    assert found
    return found | {"rebuilt": True}
