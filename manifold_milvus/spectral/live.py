"""A build beside rows that go on changing. Writers know nothing of it; its readers catch up."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, digests, positions, spans
from manifold_milvus.progress import progress
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.neighbours import Neighbours, as_table
from manifold_milvus.search.source import Request
from manifold_milvus.spectral.graph import closeness
from manifold_milvus.spectral.index import SpectralIndex

DONORS = 3
_PAGE_ROWS = 2048


class Stamped(NamedTuple):
    """Rows, with what changes whenever one does. A stamp of 0 is unknown."""

    ids: Array
    stamps: Array


class Corpus(Protocol):
    """The rows as they are now, for the length of one call and under its filter."""

    @property
    def adapter(self) -> Adapter: ...

    @property
    def filter_key(self) -> str:
        """What tells this filter from others, which is empty if there is none."""

    def around(
        self, points: Array, request: Request, left_out: Array | None
    ) -> tuple[Neighbours, Array]:
        """The nearest rows with their stamps. Of the filter, only what picks a tenant applies."""

    def within(self, tenant: Any, points: Array, request: Request, left_out: Array) -> Neighbours:
        """The nearest rows of one tenant, or of all if the build has none."""

    def nearest(self, points: Array, request: Request, left_out: Array | None) -> Neighbours:
        """The nearest rows that pass the filter."""

    def present(self, ids: Array, *, filtered: bool = True) -> Stamped:
        """Those of some rows that exist and pass."""

    def passing(self) -> Stamped: ...

    def read(self, ids: Array, keys: Sequence[str]) -> tuple[Batch, Array]:
        """The rows that exist, with some of their metadata, and their stamps."""


class State(IntEnum):
    IN_GRAPH = 0
    LATE = 1  # written after the build, and scored as the mean of its neighbours
    NOVEL = 2  # late, and further from every neighbour than the graph's own edges go


@dataclass(frozen=True)
class Placements:
    """Rows that were written since the build, each on up to three nodes, which −1 pads."""

    ids: Array
    stamps: Array = field(default_factory=lambda: np.empty(0, int))
    states: Array = field(default_factory=lambda: np.empty(0, int))
    nodes: Array = field(default_factory=lambda: np.empty((0, DONORS), int))
    weights: Array = field(default_factory=lambda: np.empty((0, DONORS)))
    items: Array = field(default_factory=lambda: np.empty(0, object))

    def take(self, rows: Array) -> "Placements":
        return Placements(*(column[rows] for column in vars(self).values()))

    def plus(self, newer: "Placements") -> "Placements":
        kept = self.take(positions(newer.ids, self.ids) < 0)
        return Placements(
            *map(np.concatenate, zip(vars(kept).values(), vars(newer).values(), strict=True))
        )


@dataclass(frozen=True)
class View:
    """The build's rows followed by the ``late`` ones, which replace any of the same id."""

    index: SpectralIndex
    late: Placements

    @cached_property
    def built(self) -> int:
        return len(self.index.ids)

    def rows_of(self, ids: Array) -> Array:
        """Each id's row number, or −1."""
        rows = self.index.rows_of(ids)
        if len(self.late.ids):
            later = np.fromiter(
                (self._late_row.get(id_, -1) for id_ in ids.tolist()), int, len(ids)
            )
            return np.where(later >= 0, self.built + later, rows)
        return rows

    def ids(self, rows: Array) -> Array:
        return self._column(self.index.ids, self.late.ids, rows)

    def states(self, rows: Array) -> Array:
        states = np.where(rows < 0, State.NOVEL, State.IN_GRAPH)
        states[rows >= self.built] = self.late.states[rows[rows >= self.built] - self.built]
        return states

    def anchors(self, rows: Array) -> tuple[Array, Array]:
        """The nodes on which some rows stand and their weights, along a last axis."""
        is_built = (rows >= 0) & (rows < self.built)
        nodes = np.full((*rows.shape, DONORS if len(self.late.ids) else 1), -1)
        weights = np.zeros(nodes.shape)
        nodes[is_built, 0], weights[is_built, 0] = (
            self.index.array("node_of_row")[rows[is_built]],
            1,
        )
        if len(self.late.ids):
            late = rows[rows >= self.built] - self.built
            nodes[rows >= self.built], weights[rows >= self.built] = (
                self.late.nodes[late],
                self.late.weights[late],
            )
        return nodes, weights

    def standing_on(self, nodes: Array) -> tuple[Array, Array]:
        """For a table of nodes, pairs of a line of it and a row on one of that line's nodes."""
        lines, nodes = np.nonzero(nodes >= 0)[0], nodes[nodes >= 0]
        order, starts = self.index.rows_of_nodes
        counts = starts[nodes + 1] - starts[nodes]
        places = np.repeat(starts[nodes] - np.cumsum(counts) + counts, counts) + np.arange(
            counts.sum()
        )
        pairs = np.repeat(lines, counts), order[places]
        if not len(self.late.ids):
            return pairs
        kept, (entries, late) = ~self.replaced[pairs[1]], self._late_on_nodes[nodes].nonzero()
        return np.append(pairs[0][kept], lines[entries]), np.append(
            pairs[1][kept], self.built + late
        )

    def outdated(self, rows: Stamped) -> Array:
        """The ids that this view lacks, or knows in another version."""
        numbers, stamps = self.rows_of(rows.ids), rows.stamps
        known = self._column(self.index.array("stamps"), self.late.stamps, numbers)
        return np.asarray(rows.ids[(numbers < 0) | ((known != stamps) & (stamps != 0))])

    @cached_property
    def replaced(self) -> Array:
        marks, rows = np.zeros(self.built, bool), self.index.rows_of(self.late.ids)
        marks[rows[rows >= 0]] = True
        return marks

    @cached_property
    def has_novel_rows(self) -> bool:
        return bool((self.late.states == State.NOVEL).any())

    @cached_property
    def _late_row(self) -> dict[Any, int]:
        return {id_: row for row, id_ in enumerate(self.late.ids.tolist())}

    @cached_property
    def _late_on_nodes(self) -> sparse.csr_array:
        late, places = np.nonzero(self.late.nodes >= 0)
        shape = self.index.settings.nodes, len(self.late.ids)
        return sparse.csr_array(
            (np.ones(len(late), bool), (self.late.nodes[late, places], late)), shape
        )

    def _column(self, built: Array, late: Array, rows: Array) -> Array:
        values = np.asarray(built[rows.clip(max=self.built - 1)])
        if len(late):
            values[rows >= self.built] = late[rows[rows >= self.built] - self.built]
        return values


class LiveIndex:
    """Threads share it. Each reads one ``view``, which catching up replaces."""

    def __init__(self, index: SpectralIndex) -> None:
        self.view, self._lock = View(index, Placements(index.ids[:0])), threading.Lock()
        # For recent filters, the share of the best rows that passed.
        self.pass_rates: dict[str, float] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.view.index,)

    def catch_up(self, corpus: Corpus, rows: Stamped, most: int | None = None) -> int:
        """Place up to ``most`` of these rows that are new or changed, and say how many were."""
        if not len(self.view.outdated(rows)):
            return 0
        with self._lock:
            ids = np.unique(self.view.outdated(rows))
            with progress("placing new rows", len(ids[:most])) as advance:
                for page in spans(len(ids[:most]), _PAGE_ROWS):
                    late = self.view.late.plus(self._placed(corpus, ids[page]))
                    self.view = replace(self.view, late=late)
                    advance(page.stop - page.start)
            return len(ids)

    def place_again(self, corpus: Corpus, ids: Array) -> None:
        """For rows whose change their stamps do not show."""
        with self._lock:
            self.view = replace(self.view, late=self.view.late.plus(self._placed(corpus, ids)))

    def keep_only(self, ids: Array) -> None:
        """Forget late rows that are gone, given the ids of all that are not."""
        with self._lock:
            if not (kept := positions(ids, self.view.late.ids) >= 0).all():
                self.view = replace(self.view, late=self.view.late.take(kept))

    def _placed(self, corpus: Corpus, ids: Array) -> Placements:
        index, manifold = self.view.index, corpus.adapter.manifold
        options = index.settings.options
        batch, stamps = corpus.read(ids, options.keys)
        count, rows = len(batch), index.rows_of(batch.ids)
        items = np.fromiter(map(options.item_of, batch.metadata), object, count)
        tables = np.full((count, DONORS), -1), np.zeros((count, DONORS))
        placed = Placements(batch.ids, stamps, np.full(count, State.NOVEL), *tables, items)
        # A row whose point is as it was keeps its node, unless it may have changed tenants.
        same = (rows >= 0) & (index.array("digests")[rows] == digests(manifold.pack(batch.points)))
        same &= options.partition_by is None
        placed.states[same], placed.weights[same, 0] = State.IN_GRAPH, 1
        placed.nodes[same, 0] = index.array("node_of_row")[rows[same]]

        tenants: dict[Any, list[int]] = {}
        for row in np.flatnonzero(~same).tolist():
            tenant = batch.metadata[row].get(options.partition_by or "")
            if not options.partition_by or type(tenant) in (int, str):
                tenants.setdefault(tenant, []).append(row)
        request = seed_request(index, index.settings.neighbours)
        moved = batch.ids[~same]
        for tenant, members in tenants.items():
            points = manifold.canonical(batch.points[members])
            found = corpus.within(tenant, points, request, batch.ids[members])
            moved = np.append(moved, self._moved_among(corpus, np.setdiff1d(found.ids, moved)))
            self._lean_on_neighbours(placed, np.array(members), found, moved)
        return placed

    def _moved_among(self, corpus: Corpus, ids: Array) -> Array:
        """Rows that have left their nodes unnoticed, and so must not lend them."""
        index, suspects = self.view.index, self.view.outdated(corpus.present(ids, filtered=False))
        batch, _ = corpus.read(suspects, ())
        marks = digests(corpus.adapter.manifold.pack(batch.points))
        return np.asarray(batch.ids[index.array("digests")[index.rows_of(batch.ids)] != marks])

    def _lean_on_neighbours(
        self, placed: Placements, members: Array, found: Neighbours, moved: Array
    ) -> None:
        """A copy of a row takes its node, and any other the weighted mean of the nearest three."""
        view, index = self.view, self.view.index
        rows = view.rows_of(found.ids)
        is_donor = (view.states(rows) == State.IN_GRAPH) & (positions(moved, found.ids) < 0)
        found = found.with_ids(view.anchors(rows)[0][:, 0]).keep(is_donor)
        nodes = as_table(found.queries, found.ids, len(members))
        distances = as_table(found.queries, found.values, len(members), np.inf)
        if not nodes.size:
            return
        is_copy = distances[:, 0] <= index.settings.tolerance
        is_reached = (distances <= index.array("reach")[nodes]).any(axis=1)
        nodes[is_copy, 1:], distances[is_copy, 1:] = -1, np.inf
        weights = closeness(distances[:, :DONORS])
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
        width = weights.shape[1]
        placed.nodes[members, :width], placed.weights[members, :width] = nodes[:, :width], weights
        placed.states[members] = np.select(
            [is_copy, is_reached], [State.IN_GRAPH, State.LATE], State.NOVEL
        )


def seed_request(index: SpectralIndex, limit: int, candidates: int | None = None) -> Request:
    """For neighbours that only place something on the graph, under the build's cap on geodesics."""
    caps = [cap for cap in (candidates, index.settings.options.candidates) if cap]
    return Request(min([limit, *caps]), candidates=min(caps, default=None))
