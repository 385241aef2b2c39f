"""Certified search over points that are held in memory."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from manifold_milvus.adapters import Adapter, fit_adapter
from manifold_milvus.adapters.fitting import sample_size
from manifold_milvus.arrays import Array, Id, positions, sorted_positions
from manifold_milvus.deadlines import checked_timeout
from manifold_milvus.errors import DuplicateIdError, InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.reports import SpectralReport
from manifold_milvus.search import all_pairs, pipeline
from manifold_milvus.search.batch import Batch, reusable
from manifold_milvus.search.ids import IdType, as_ids
from manifold_milvus.search.memory import MemoryCorpus, index_vectors
from manifold_milvus.search.metadata import Checks, Metadata
from manifold_milvus.search.request import (
    UNLIMITED,
    FilterParams,
    Filters,
    RankingName,
    Request,
    Wanted,
    checked_radius,
    whole_number,
)
from manifold_milvus.search.results import SearchResults
from manifold_milvus.search.selection import Schema
from manifold_milvus.spectral.building import BuildRequest
from manifold_milvus.spectral.index import SpectralIndex
from manifold_milvus.spectral.items import search_items
from manifold_milvus.spectral.methods import Build, no_build, ranking_named
from manifold_milvus.spectral.report import Staleness, report
from manifold_milvus.telemetry import observed


@dataclass(frozen=True)
class Changes:
    """What a collection has come to hold. ``following`` gives the changes after these."""

    adapter: Adapter
    written: Batch
    removed: Array
    declared: Checks = field(default_factory=dict)
    schema: Schema = field(default_factory=Schema)
    following: Callable[..., "Changes"] | None = None


class Snapshot:
    """Points in memory, with the client's search and result type and no round trips.

    Threads may search while another calls ``add`` or ``refresh``. Users call ``of``, or
    ``ManifoldClient.snapshot``.
    """

    def __init__(self, start: Changes) -> None:
        self._corpus = _corpus_of(start.adapter, start.written, start.schema)
        self._declared, self._following = start.declared, start.following
        self._fitted_rows = len(start.written)
        self._is_in_given_order = bool(np.array_equal(self.ids, start.written.ids))
        self._build: Build | None = None
        self._changing = threading.Lock()

    @classmethod
    def of(
        cls,
        manifold: Manifold,
        points: ArrayLike = (),
        ids: ArrayLike | None = None,
        metadata: Metadata | None = None,
    ) -> Self:
        """A snapshot of points that are in no collection, or an empty one.

        ``ids`` and ``metadata`` are as for ``ManifoldClient.insert``, but the ids are by default
        the row numbers.
        """
        stack = manifold.stack(points)
        adapter, _ = fit_adapter(manifold, stack if len(stack) else None)
        keys = np.arange(len(stack)) if ids is None else ids
        batch, _ = Batch.of(adapter.manifold, None, stack, keys, metadata, {})
        return cls(Changes(adapter, batch, batch.ids[:0]))

    @property
    def adapter(self) -> Adapter:
        return self._corpus.adapter

    @property
    def ids(self) -> Array:
        """In ascending order, which ``points`` and a search's ``mask`` follow."""
        return self._corpus.batch.ids

    @property
    def points(self) -> Any:
        return self.adapter.manifold.present(self._corpus.batch.points)

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, data: Any, ids: Any = None, metadata: Metadata = None) -> list[Id]:
        """As ``ManifoldClient.insert``, into this snapshot alone. It returns the rows' ids.

        Without a collection, ids that are not given are counted on.
        """
        with self._changing:
            held, batch = self.ids, self._new_rows(data, ids, metadata)
            if (taken := sorted_positions(held, batch.ids) >= 0).any():
                row = int(taken.argmax())
                raise DuplicateIdError(
                    f"row {row} has the id {batch.ids.tolist()[row]!r}, which the snapshot holds; "
                    "give it another"
                )
            adapter, schema = self._adapter_with(batch), self._corpus.selection.schema
            self._corpus = _corpus_of(adapter, batch, schema, self._corpus, np.arange(len(held)))
            self._is_in_given_order &= np.array_equal(self.ids[len(held) :], batch.ids)
            return list(batch.ids.tolist())

    def _new_rows(self, data: Any, ids: Any, metadata: Metadata) -> Batch:
        held, is_alone = self.ids, self._following is None
        id_type: IdType | None = "str" if held.dtype == object else "int"
        if is_alone and not len(held):  # the first rows decide
            id_type = None
        batch, are_given = Batch.of(
            self.adapter.manifold, id_type, data, ids, metadata, self._declared
        )
        if are_given or id_type == "str" or not is_alone:
            return batch
        first = int(held.max(initial=-1)) + 1
        return Batch(batch.points, as_ids(range(first, first + len(batch)), "int"), batch.metadata)

    def _adapter_with(self, new: Batch) -> Adapter:
        """A snapshot that began with few rows is fitted again whenever it has doubled."""
        manifold, count = self.adapter.manifold, len(self) + len(new)
        is_well_fitted = self._fitted_rows >= min(sample_size(manifold.point_shape), count / 2)
        if self._following or is_well_fitted:
            return self.adapter
        self._fitted_rows = count
        return fit_adapter(manifold, np.concatenate([self._corpus.batch.points, new.points]))[0]

    def refresh(self) -> dict[str, int]:
        """Fetch the collection's changes, and count the rows ``written`` and ``removed``.

        Rows from ``add`` stay, unless the collection has come to hold their ids.
        """
        return self._refresh()

    def _refresh(self, **options: Any) -> dict[str, int]:
        with self._changing:
            if self._following is None:
                raise InvalidInputError(
                    "this snapshot has no collection to follow; take one with client.snapshot"
                )
            changes, corpus = self._following(**options), self._corpus
            outdated = np.concatenate([changes.written.ids, changes.removed])
            if len(outdated) or changes.adapter != self.adapter:
                kept = np.flatnonzero(positions(outdated, self.ids) < 0)
                self._corpus = _corpus_of(
                    changes.adapter, changes.written, changes.schema, corpus, kept
                )
            else:
                corpus.selection.schema = changes.schema
            self._declared, self._following = changes.declared, changes.following
        if self._build and changes.adapter.manifold != corpus.manifold:
            self.build_spectral()
        return {"written": len(changes.written), "removed": len(changes.removed)}

    def build_spectral(
        self, rank: int | EllipsisType | None = ..., **options: Any
    ) -> SpectralReport:
        """As ``ManifoldClient.build_spectral``, in memory."""
        tuning = [reusable(options.pop(name, None)) for name in ("data", "relevant", "if_stale")]
        request = BuildRequest(options if rank is ... else options | {"rank": rank}, *tuning)
        corpus, former = self._corpus, self._build.index if self._build else None
        settings = former.settings if former else None
        request = request.for_tenants(corpus.selection.schema.partition_key, settings)
        if former and request.may_keep(former.settings):
            stale = _staleness(former, corpus)
            if request.is_fresh(stale.share):
                return report(former.settings, stale)

        by_product = corpus.selection.schema.ranks_by_inner_product
        built = request.build(corpus.adapter, corpus.batch, corpus.digests, settings, by_product)
        self._build = Build(built)
        return report(self._build.index.settings, Staleness()) | {"rebuilt": True}

    @observed
    def search_items(
        self,
        data: Sequence[Any],
        limit: int = 10,
        *,
        filter: str = "",
        filter_params: Mapping[str, Any] | None = None,
    ) -> SearchResults:
        """Regional search, as ``ManifoldClient.search_items``."""
        request = Request.of(Wanted(whole_number("limit", limit)), None, filter, filter_params)
        if self._build is None:
            raise no_build()
        return search_items(self._corpus, request, data, self._build)

    @observed
    def search(
        self,
        data: ArrayLike | None = None,
        filter: Filters = "",
        limit: int | None = None,
        output_fields: Sequence[str] | None = None,
        *,
        ids: ArrayLike | Id | None = None,
        offset: int = 0,
        radius: float | None = None,
        candidates: int | None = None,
        group_by_field: str | None = None,
        rerank: RankingName = "geodesic",
        mask: ArrayLike | None = None,
        filter_params: FilterParams = None,
        partition_names: Sequence[str] | None = None,
        search_params: Mapping[str, Any] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> SearchResults:
        """The nearest rows to each query, as ``ManifoldClient.search``, with these differences.

        Parameters
        ----------
        mask : array_like of bool, shape (n_rows,) or (n_queries, n_rows), optional
            The rows that may be hits, in the order of ``snapshot.ids``. It is refused if they
            were given in another order.
        search_params : dict, optional
            A snapshot searches as a FLAT index does, which takes none.
        consistency_level : str, optional
            If one is given, the snapshot is first refreshed at that level.
        timeout : float, optional
            Seconds to wait for each request of that refresh.
        """
        if mask is not None and not self._is_in_given_order:
            raise InvalidInputError(
                "the snapshot has sorted its rows by id, so this mask could follow either order; "
                'pass filter="id in {ids}" with filter_params, or give the rows in order of id'
            )
        wanted = Wanted.of(limit, radius, candidates, offset, group_by_field)
        request = Request.of(
            wanted, output_fields, filter, filter_params, partition_names, search_params
        )._replace(mask=mask)
        timeout = checked_timeout(timeout)
        if consistency_level is not None:
            self._refresh(consistency_level=consistency_level, timeout=timeout)
        ranking = ranking_named(rerank, lambda: self._build, wanted)
        return pipeline.search(self._corpus, request, data, ids, ranking)

    @observed
    def rerank(
        self,
        data: Any,
        candidate_ids: Any,
        by: RankingName = "geodesic",
        *,
        limit: int | None = None,
        group_by_field: str | None = None,
        filter: str = "",
        output_fields: Sequence[str] | None = None,
        filter_params: Mapping[str, Any] | None = None,
    ) -> SearchResults:
        """Order candidates that came from elsewhere, as ``ManifoldClient.rerank``."""
        wanted = Wanted.of(UNLIMITED if limit is None else limit, group_by=group_by_field)
        request = Request.of(wanted, output_fields, filter, filter_params)
        ranking = ranking_named(by, lambda: self._build, None)
        return pipeline.rerank(self._corpus, request, data, candidate_ids, ranking)

    @observed
    def neighbour_graph(
        self,
        limit: int | None = None,
        *,
        radius: float | None = None,
        connected: bool = False,
        filter: str = "",
        filter_params: Mapping[str, Any] | None = None,
    ) -> tuple[Array, sparse.csr_array]:
        """The ids, and the graph of their nearest neighbours, as the client gives them."""
        wanted = Wanted.of(limit, radius)
        adapter, points, ids = self._corpus.passing(filter, filter_params)
        return ids, all_pairs.neighbour_graph(adapter, points, wanted, connected=connected)

    @observed
    def duplicates(
        self,
        radius: float = 0.0,
        *,
        filter: str = "",
        filter_params: Mapping[str, Any] | None = None,
    ) -> list[list[Id]]:
        """The sets of near copies, as the client gives them."""
        adapter, points, ids = self._corpus.passing(filter, filter_params)
        return all_pairs.duplicates(adapter, points, ids, checked_radius(radius))

    def __getstate__(self) -> dict[str, Any]:
        # A pickle holds the rows, and no connection.
        return vars(self) | {"_following": None, "_changing": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _changing=threading.Lock())


def _corpus_of(
    adapter: Adapter,
    new: Batch,
    schema: Schema,
    former: MemoryCorpus | None = None,
    kept: Array | None = None,
) -> MemoryCorpus:
    """New rows beside the ``kept`` ones of a former corpus, which are not encoded again."""
    if former is None or kept is None or not len(kept):
        batch, canonical = new, adapter.manifold.canonical(new.points)
        vectors = index_vectors(adapter, canonical)
    elif former.adapter != adapter:
        adapter.manifold.validate(former.batch.points[kept])
        return _corpus_of(adapter, Batch.join([former.batch.take(kept), new]), schema)
    else:
        batch = Batch.join([former.batch.take(kept), new])
        added = adapter.manifold.canonical(new.points)
        canonical = np.concatenate([former.canonical[kept], added])
        vectors = np.concatenate([former.vectors[kept], index_vectors(adapter, added)])

    order = np.argsort(batch.ids, kind="stable")
    ordered = batch.take(order)
    ordered.points.flags.writeable = ordered.ids.flags.writeable = False
    canonical = ordered.points if canonical is batch.points else canonical[order]
    return MemoryCorpus(adapter, ordered, canonical, vectors[order], schema)


def _staleness(index: SpectralIndex, corpus: MemoryCorpus) -> Staleness:
    ids, key = corpus.batch.ids, index.settings.options.partition_by
    tenants = [row.get(key) for row in corpus.batch.metadata] if key else None
    return Staleness.of(
        index, ids, corpus.digests, tenants, lambda some: corpus.digests[ids.searchsorted(some)]
    )
