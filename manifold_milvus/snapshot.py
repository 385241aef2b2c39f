"""Certified search over points that are held in memory."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.adapters import Adapter, fit_adapter
from manifold_milvus.arrays import Array, Id, digests, positions
from manifold_milvus.errors import CollectionError, DuplicateIdError, InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.validation import as_numbers
from manifold_milvus.reports import SpectralReport
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.ids import POINT, IdType, as_ids, distinct
from manifold_milvus.search.memory import MemoryRows, index_vectors
from manifold_milvus.search.metadata import Checks, Metadata, as_metadata
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.projection import Projection
from manifold_milvus.search.proof import ShortlistHistory
from manifold_milvus.search.results import SearchResults
from manifold_milvus.search.source import Groups, Request, whole_number
from manifold_milvus.spectral.building import build_index
from manifold_milvus.spectral.index import BuildOptions
from manifold_milvus.spectral.items import search_items
from manifold_milvus.spectral.live import LiveIndex
from manifold_milvus.spectral.memory import MemoryCorpus
from manifold_milvus.spectral.ranking import Ranker
from manifold_milvus.spectral.report import report
from manifold_milvus.telemetry import observed


@dataclass(frozen=True)
class Changes:
    """What a collection has come to hold. ``following`` gives the changes after these."""

    adapter: Adapter
    written: Batch
    removed: Array
    declared: Checks = field(default_factory=dict)
    following: Callable[[], "Changes"] | None = None


@dataclass(frozen=True)
class _Contents:
    """In order of id, so that ties fall as they do in a collection. A change makes a new one."""

    batch: Batch
    rows: MemoryRows

    @classmethod
    def of(cls, adapter: Adapter, new: Batch, kept: tuple[Self, Array] | None = None) -> Self:
        """New rows beside the marked ones of former contents, which are not encoded again."""
        former = kept[0].batch.take(np.flatnonzero(kept[1])) if kept else None
        if kept and former and kept[0].rows.adapter != adapter:
            adapter.manifold.validate(former.points)
            new, former = Batch.join([former, new]), None
        canonical = adapter.manifold.canonical(new.points)
        vectors = index_vectors(adapter, canonical)
        if kept and former:
            new = Batch.join([former, new])
            canonical = np.concatenate([kept[0].rows.canonical[kept[1]], canonical])
            vectors = np.concatenate([kept[0].rows.vectors[kept[1]], vectors])
        order = np.argsort(new.ids, kind="stable")
        batch = new.take(order)
        batch.points.flags.writeable = batch.ids.flags.writeable = False
        canonical = batch.points if canonical is new.points else canonical[order]
        return cls(batch, MemoryRows(adapter, canonical, vectors[order]))

    @cached_property
    def row_of(self) -> dict[Id, int]:
        return {id_: row for row, id_ in enumerate(self.batch.ids.tolist())}

    @cached_property
    def groups(self) -> dict[str, Array]:
        return {}

    @cached_property
    def stamps(self) -> Array:
        return digests(self.rows.adapter.manifold.pack(self.batch.points))

    def in_groups(self, key: str) -> MemoryRows:
        if key not in self.groups:
            values = (row.get(key) for row in self.batch.metadata)
            self.groups[key] = np.fromiter(map(Groups().number, values), int)
        return self.rows.in_groups(self.groups[key])


class Snapshot:
    """Points in memory, with the client's search and result type and no round trips.

    Threads may search while another calls ``add`` or ``refresh``. Users call ``of``, or
    ``ManifoldClient.snapshot``.
    """

    def __init__(self, start: Changes) -> None:
        self._contents = _Contents.of(start.adapter, start.written)
        self._declared, self._following = start.declared, start.following
        self._history, self._changing = ShortlistHistory(), threading.Lock()
        self._spectral: LiveIndex | None = None
        self._caught_up_with: _Contents | None = None

    @classmethod
    def of(
        cls,
        manifold: Manifold,
        points: ArrayLike,
        ids: ArrayLike | None = None,
        metadata: Metadata | None = None,
    ) -> Self:
        """A snapshot of points that are in no collection.

        Parameters
        ----------
        manifold : Manifold
            The space that the points lie in.
        points : array_like, shape (n_points, *point_shape)
            Points of the manifold.
        ids : array_like of int or str, optional
            By default, the row numbers.
        metadata : dict of columns, DataFrame, or list of dicts, optional
            A value for each row: JSON, or of a declared field's type.

        Returns
        -------
        Snapshot
            Ready to search.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
        adapter, _ = fit_adapter(manifold, points)
        stack = adapter.manifold.validate(points)
        keys = np.arange(len(stack)) if ids is None else distinct(as_ids(ids), len(stack))
        return cls(
            Changes(adapter, Batch(stack, keys, as_metadata(metadata, len(stack))), keys[:0])
        )

    @property
    def adapter(self) -> Adapter:
        return self._contents.rows.adapter

    @property
    def ids(self) -> Array:
        """In ascending order, which ``points`` and a search's ``mask`` follow."""
        return self._contents.batch.ids

    @property
    def points(self) -> Any:
        return self.adapter.manifold.present(self._contents.batch.points)

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, data: Any, ids: Any = None, metadata: Metadata = None) -> list[Id]:
        """Add rows to this snapshot alone.

        Parameters
        ----------
        data : array_like, shape (n_rows, *point_shape), or list of dicts
            Points, or rows with a "point", an "id" and metadata.
        ids : int, str, or a list of them, optional
            By default they are generated or, without a collection, counted on.
        metadata : dict of columns, DataFrame, or list of dicts, optional
            A value for each row: JSON, or of a declared field's type.

        Returns
        -------
        list of int or str
            Their ids.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        DuplicateIdError
            If the snapshot holds one of the ids.
        """
        with self._changing:
            held, manifold = self.ids, self.adapter.manifold
            id_type: IdType = "str" if held.dtype == object else "int"
            batch, ids_given = Batch.of(manifold, id_type, data, ids, metadata, self._declared)
            if not ids_given and id_type == "int" and not self._following:
                first = int(held.max(initial=-1)) + 1
                batch = Batch(
                    batch.points, as_ids(range(first, first + len(batch)), "int"), batch.metadata
                )
            for row in np.flatnonzero(positions(held, batch.ids) >= 0).tolist():
                raise DuplicateIdError(
                    f"row {row} has the id {batch.ids.tolist()[row]!r}, which the snapshot holds; "
                    "give it another"
                )
            everything = np.ones(len(held), bool)
            self._contents = _Contents.of(self.adapter, batch, (self._contents, everything))
            return list(batch.ids.tolist())

    def refresh(self) -> dict[str, int]:
        """Fetch the rows that were written since, forget the deleted ones, and count both.

        Rows from ``add`` stay, unless the collection has come to hold their ids.

        Returns
        -------
        dict
            The numbers ``written`` and ``removed``.

        Raises
        ------
        InvalidInputError
            If the snapshot is of no collection.
        """
        with self._changing:
            if self._following is None:
                raise InvalidInputError(
                    "this snapshot has no collection to follow; take one with client.snapshot"
                )
            changes = self._following()
            outdated = np.concatenate([changes.written.ids, changes.removed])
            if changes.adapter.manifold != self.adapter.manifold:
                self._spectral = None
            if len(outdated) or changes.adapter != self.adapter:
                kept = positions(outdated, self.ids) < 0
                self._contents = _Contents.of(
                    changes.adapter, changes.written, (self._contents, kept)
                )
            self._declared, self._following = changes.declared, changes.following
            return {"written": len(changes.written), "removed": len(changes.removed)}

    def build_spectral(self, rank: int | None = None, **options: Any) -> SpectralReport:
        """As ``ManifoldClient.build_spectral``, in memory. Rows that come later are found too.

        Parameters
        ----------
        rank : int, optional
            How many eigenvectors to keep. By default, as many as the graph needs.
        **options
            Those of ``ManifoldClient.build_spectral``.

        Returns
        -------
        SpectralReport
            What was chosen and found.

        Raises
        ------
        InvalidInputError
            If an argument is out of range.
        """
        contents, checked = self._contents, BuildOptions.checked(rank=rank, **options)
        index = build_index(self.adapter, contents.batch, contents.stamps, checked)
        self._spectral = live = LiveIndex(index)
        return report(live.view, contents.batch.ids)

    @observed
    def search_items(self, data: Sequence[Any], limit: int = 10) -> SearchResults:
        """As ``ManifoldClient.search_items``.

        Parameters
        ----------
        data : list of array_like, each of shape (n_regions, *point_shape)
            A stack of descriptors for each query.
        limit : int, default 10
            How many hits a query.

        Returns
        -------
        SearchResults
            A hit's id is an item.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        CollectionError
            If a spectral ranking is asked for, and there is no build.
        """
        live, corpus = self._following_build(self._contents)
        return SearchResults(
            search_items(live, corpus, data, whole_number("limit", limit)), measure="score"
        )

    def _following_build(self, contents: _Contents) -> tuple[LiveIndex, MemoryCorpus]:
        if (live := self._spectral) is None:
            raise CollectionError("this snapshot has no spectral build; first call build_spectral")
        tenant_key = live.view.index.settings.options.partition_by
        corpus = MemoryCorpus(contents.batch, contents.rows, contents.stamps, tenant_key)
        if self._caught_up_with is not contents:
            live.keep_only(contents.batch.ids)
            live.catch_up(corpus, corpus.passing())
            self._caught_up_with = contents
        return live, corpus

    def _ranked(
        self,
        contents: _Contents,
        method: str,
        points: Array,
        request: Request,
        own: Array | None,
        allowed: Array | None,
    ) -> Neighbours:
        """With row numbers for ids."""
        live, corpus = self._following_build(contents)
        groups: dict[bytes, list[int]] = {}
        for query in range(len(points)):
            groups.setdefault(b"" if allowed is None else allowed[query].tobytes(), []).append(
                query
            )
        parts = []
        for queries in groups.values():
            masked = corpus if allowed is None else replace(corpus, mask=allowed[queries[0]])
            left_out = None if own is None else contents.batch.ids[own[queries]]
            parts.append(Ranker(live, masked, method).rank(points[queries], request, left_out))
        found = Neighbours.join(parts).take(
            np.argsort([q for queries in groups.values() for q in queries]).astype(int)
        )
        return found.with_ids(contents.batch.ids.searchsorted(found.ids))

    @observed
    def search(
        self,
        data: ArrayLike | None = None,
        *,
        ids: ArrayLike | Id | None = None,
        limit: int | None = None,
        offset: int = 0,
        radius: float | None = None,
        candidates: int | None = None,
        group_by_field: str | None = None,
        rerank: Literal["geodesic", "spectral", "fsr", "diffusion"] = "geodesic",
        mask: ArrayLike | None = None,
        output_fields: Sequence[str] | None = None,
    ) -> SearchResults:
        """The nearest rows to each query, as ``ManifoldClient.search``.

        Parameters
        ----------
        data : array_like, shape (n_queries, *point_shape), optional
            The queries, or one.
        ids : array_like, optional
            Rows as queries, each left out of its own result. ``snapshot.ids`` is a leave-one-out
            test.
        limit : int, optional
            How many hits a query. By default, 10.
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
        mask : array_like of bool, shape (n_rows,) or (n_queries, n_rows), optional
            The rows that may be hits, in the order of ``snapshot.ids``.
        output_fields : list of str, optional
            Metadata keys, "point", or "*" for everything.

        Returns
        -------
        SearchResults
            A list of hits for each query, with ``ids``, ``distances`` or ``scores``, and
            ``certified``.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        CollectionError
            If a spectral ranking is asked for, and there is no build.
        """
        if (data is None) == (ids is None):
            raise InvalidInputError("pass either query points or the ids of stored rows")
        request = Request.of(limit, radius, candidates, offset, group_by_field)
        projection, contents = Projection.of(output_fields, group_by_field), self._contents
        batch, own = contents.batch, None
        rows = contents.in_groups(group_by_field) if group_by_field else contents.rows
        if data is not None:
            queries = rows.adapter.manifold.prepare_queries(data)
        else:
            own = _rows_of(contents, ids)
            queries = rows.canonical[own]
        allowed = None if mask is None else _checked_mask(mask, len(queries), len(batch))
        if is_plain := str(rerank) == "geodesic":
            found = rows.search(queries, request, self._history, own, allowed).after(request.offset)
        else:
            found = self._ranked(contents, str(rerank), queries, request, own, allowed).after(
                request.offset
            )
        entities = [_entity(contents, row, projection) for row in found.ids] if projection else None
        return SearchResults(
            found.with_ids(batch.ids[found.ids]), entities, "distance" if is_plain else "score"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the rows, and no connection."""
        return vars(self) | {"_following": None, "_changing": None, "_caught_up_with": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _changing=threading.Lock())


def _rows_of(contents: _Contents, ids: ArrayLike | Id | None) -> Array:
    try:
        return np.array([contents.row_of[id_] for id_ in as_ids(ids).tolist()], int)
    except KeyError as error:
        raise InvalidInputError(f"the id {error} is not in the snapshot") from None


def _checked_mask(mask: ArrayLike, queries: int, rows: int) -> Array:
    marks = as_numbers(mask, (rows,))
    if marks.dtype != bool or marks.shape not in ((rows,), (queries, rows)):
        raise InvalidInputError(
            f"mask must be booleans of shape ({rows},) or ({queries}, {rows}), in the order of the "
            f"snapshot's ids, not {marks.dtype} of shape {marks.shape}"
        )
    # A shortlist is padded with the slot −1, which must have a place.
    return np.broadcast_to(marks, (queries, rows)) if rows else np.zeros((queries, 1), bool)


def _entity(contents: _Contents, row: int, projection: Projection) -> dict[str, Any]:
    batch, present = contents.batch, contents.rows.adapter.manifold.present
    entity = projection.select(batch.metadata[row])
    return entity | {POINT: present(batch.points[row])} if projection.point else entity
