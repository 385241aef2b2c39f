"""From points to a ``SpectralIndex``, with what the caller left open chosen on the way."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, PackedArray, digests, draw, spans
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.memory import MemoryRows
from manifold_milvus.search.neighbours import Neighbours, as_table
from manifold_milvus.search.source import Request
from manifold_milvus.spectral import graph
from manifold_milvus.spectral.eigen import eigenvalues_above, leading_eigenpairs
from manifold_milvus.spectral.index import (
    MOST_RANK,
    BuildOptions,
    Quality,
    Settings,
    SpectralIndex,
    pack_values,
    transfer,
)
from manifold_milvus.spectral.live import Placements, View
from manifold_milvus.spectral.pooling import pooling_weights
from manifold_milvus.spectral.quality import judged_depth, label_numbers, quality
from manifold_milvus.spectral.ranking import RowScores, Seeds

logger = logging.getLogger(__name__)

USUAL_ALPHA = 0.99
# Eigenvectors below this are mostly within two hops, which are exact.
SLOW_EIGENVALUE = 0.88
_LEAST_RANK = 256
# A chosen rank keeps φ within 1 GiB, unless that is less than the least rank.
_MOST_NUMBERS = 2**28
_TRIED_NEIGHBOURS, _TRIED_ALPHAS = (5, 10, 20, 40), (0.9, 0.97, USUAL_ALPHA, 0.997)
_MOST_HELD_OUT = 400
# A lower rank is taken if it costs less mAP than this.
_NEGLIGIBLE_LOSS = 0.1


@dataclass(frozen=True)
class _Spectra:
    """The graphs of all tenants, with their eigenpairs, before α comes into it."""

    adjacency: sparse.csr_array
    starts: Array
    values: Array
    vectors: Array


def build_index(
    adapter: Adapter, rows: Batch, stamps: Array, options: BuildOptions
) -> SpectralIndex:
    """``rows`` are in order of id, and have the metadata that ``options`` names."""
    return _Build(adapter, rows, options).index(stamps)


class _Build:
    def __init__(self, adapter: Adapter, rows: Batch, options: BuildOptions) -> None:
        self._adapter, self._rows, self._options = adapter, rows, options
        self._items, self._item_of_row = _numbered(
            "group_by", options.group_by, rows, options.item_of
        )
        self._labels = label_numbers(options.label, rows.metadata) if options.label else None
        tenants = _numbered("partition_by", options.partition_by, rows)[1]
        self._members = np.split(
            np.argsort(tenants, kind="stable"), np.cumsum(np.bincount(tenants))[:-1]
        )
        self._points = adapter.manifold.canonical(rows.points)
        self._tolerance = graph.copy_tolerance(adapter, self._points) if len(rows) else 0.0
        self._k = options.neighbours or graph.default_neighbours(len(rows) // len(self._members))
        if options.candidates and options.candidates < (options.neighbours or 0):
            raise InvalidInputError(f"candidates must be at least neighbours={options.neighbours}")
        self._k = min(self._k, options.candidates or self._k)

    def index(self, stamps: Array) -> SpectralIndex:
        options, held_out = self._options, None
        k, alpha, rank = self._k, options.alpha or USUAL_ALPHA, options.rank
        if self._labels is not None:
            k, alpha, rank, held_out = self._tuned(self._labels)
        nodes, starts = self._nodes(self._members, k)
        if starts[-1] < 2:
            raise InvalidInputError(
                "a spectral build needs at least two different points; insert more"
            )
        spectra = self._spectra(nodes, starts, k, rank)
        settings, arrays = self._assembled(
            nodes, spectra, k, alpha, spectra.values.shape[1], in_place=True
        )
        ids, weights = self._rows.ids, np.empty(0)
        if options.group_by:
            weights = np.empty(len(ids))
            for page in _whole_items(self._item_of_row):
                items = np.unique(self._item_of_row[page], return_inverse=True)[1]
                descriptors = self._adapter.encode_canonical(self._points[page])
                weights[page] = pooling_weights(items, descriptors, options.pooling)
        arrays |= {
            "ids": pack_values(ids.tolist()) if ids.dtype == object else ids,
            "digests": np.concatenate(
                [
                    digests(self._adapter.manifold.pack(self._rows.points[p]))
                    for p in spans(len(ids), 8192)
                ]
            ),
            "stamps": stamps,
            "items": pack_values(self._items),
            "item_of_row": self._item_of_row[: len(weights)],
            "item_weights": weights,
        }
        return SpectralIndex(settings.replaced(held_out=held_out), arrays.__getitem__)

    def _nodes(self, members: Sequence[Array], k: int) -> tuple[graph.Nodes, Array]:
        """Of all tenants end to end, and where each one's start. Rows of none get the node −1."""
        of_row, firsts, found, starts = np.full(len(self._points), -1), [], [], [0]
        for rows in (rows for rows in members if len(rows)):
            points = self._points if len(rows) == len(self._points) else self._points[rows]
            own = graph.find_nodes(
                self._adapter, points, k, self._tolerance, self._options.candidates
            )
            of_row[rows] = starts[-1] + own.of_row
            firsts.append(rows[own.first_rows])
            found.append(own.neighbours.with_ids(starts[-1] + own.neighbours.ids))
            starts.append(starts[-1] + len(own.first_rows))
        return graph.Nodes(
            of_row, np.concatenate([of_row[:0], *firsts]), Neighbours.join(found)
        ), np.array(starts)

    def _spectra(self, nodes: graph.Nodes, starts: Array, k: int, rank: int | None) -> _Spectra:
        adjacency = graph.adjacency(nodes.neighbours, k, self._options.backbone)
        ranges = [slice(*ends) for ends in pairwise(starts)]
        blocks = [adjacency[own, own] for own in ranges] if ranges[1:] else [adjacency]
        if rank is None:
            wanted = max(eigenvalues_above(block, SLOW_EIGENVALUE) for block in blocks)
            rank = max(
                _LEAST_RANK, min(-(-wanted // 32) * 32, _MOST_NUMBERS // starts[-1], MOST_RANK)
            )
        rank = int(min(rank, np.diff(starts).max()))
        pairs = (
            leading_eigenpairs(block, rank, self._options.alpha or USUAL_ALPHA) for block in blocks
        )
        if not ranges[1:]:
            own_values, own_vectors = next(pairs)
            return _Spectra(adjacency, starts, own_values[None], np.ascontiguousarray(own_vectors))
        values, vectors = np.zeros((len(ranges), rank)), np.zeros((starts[-1], rank), np.float32)
        for tenant, (own_values, own_vectors) in enumerate(pairs):
            values[tenant, : len(own_values)], vectors[ranges[tenant], : len(own_values)] = (
                own_values,
                own_vectors,
            )
        return _Spectra(adjacency, starts, values, vectors)

    def _assembled(
        self,
        nodes: graph.Nodes,
        spectra: _Spectra,
        k: int,
        alpha: float,
        rank: int,
        *,
        in_place: bool = False,
    ) -> tuple[Settings, dict[str, Array]]:
        """Of an index whose ids are row numbers."""
        adjacency, starts, values = spectra.adjacency, spectra.starts, spectra.values[:, :rank]
        vectors = spectra.vectors if in_place else spectra.vectors[:, :rank].copy()
        for tenant, gains in enumerate(np.sqrt(transfer(alpha, values)).astype(np.float32)):
            vectors[starts[tenant] : starts[tenant + 1]] *= gains
        settings = Settings(
            options=self._options,
            rank=rank,
            alpha=alpha,
            neighbours=k,
            query_neighbours=self._options.query_neighbours or max(1, k // 2),
            tolerance=self._tolerance,
            rows=len(nodes.of_row),
            nodes=starts[-1],
            graphs=len(values),
            components=connected_components(adjacency, directed=False, return_labels=False),
            eigenvalues=PackedArray.of(values[np.diff(starts).argmax()]),
        )
        arrays = {
            "ids": np.arange(len(nodes.of_row)),
            "node_of_row": nodes.of_row,
            "reach": graph.reaches(nodes.neighbours, k),
            "indptr": adjacency.indptr.astype(np.int64),
            "links": adjacency.indices.astype(np.int32),
            "link_weights": adjacency.data.astype(np.float32),
            "starts": starts,
            "eigenvalues": values.copy(),
            "vectors": vectors,
        }
        return settings, arrays

    def _tuned(self, labels: Array) -> tuple[int, float, int, tuple[Quality, Quality]]:
        """Neighbours, α and rank, by how a graph without some labelled rows ranks for them."""
        options, (labelled,) = self._options, np.nonzero(labels >= 0)
        held = labelled[draw(len(labelled), min(_MOST_HELD_OUT, max(1, len(labelled) // 10)))]
        members = [np.setdiff1d(rows, held) for rows in self._members]
        trial = _Trial(self._adapter, self._points, labels, held, self._members, options.candidates)
        most = min(options.candidates or 64, max(map(len, members)))
        tried = (
            [options.neighbours]
            if options.neighbours
            else sorted({min(k, most) for k in _TRIED_NEIGHBOURS})
        )
        nodes, starts = self._nodes(members, max(tried))

        best: tuple[float, int, float, _Spectra] | None = None
        for k in tried:
            spectra = self._spectra(nodes, starts, k, options.rank)
            for alpha in [options.alpha] if options.alpha else _TRIED_ALPHAS:
                found = trial.judge(
                    *self._assembled(nodes, spectra, k, alpha, spectra.values.shape[1])
                )
                logger.info("neighbours=%d and alpha=%g give %s", k, alpha, found)
                if best is None or found.mean_average_precision > best[0]:
                    best = found.mean_average_precision, k, alpha, spectra
        assert best
        highest, k, alpha, spectra = best
        full = spectra.values.shape[1]
        for rank in (
            [full]
            if options.rank
            else [*(r for r in (64, 128, 256, 512, 1024, 2048) if r < full), full]
        ):
            found = trial.judge(*self._assembled(nodes, spectra, k, alpha, rank))
            if found.mean_average_precision >= highest - _NEGLIGIBLE_LOSS:
                break
        return k, alpha, options.rank or rank, (trial.plain, found)


class _Trial:
    """Held-out rows as queries, each among the other rows of its tenant."""

    def __init__(
        self,
        adapter: Adapter,
        points: Array,
        labels: Array,
        held: Array,
        members: Sequence[Array],
        candidates: int | None,
    ) -> None:
        self._labels, self._depth = np.append(labels, -1), judged_depth(labels)
        self._tenants = []
        for rows in members:
            asking, others = np.intersect1d(rows, held), np.setdiff1d(rows, held)
            if len(asking) and len(others):
                request = Request(max(self._depth, 64), candidates=candidates)
                found = MemoryRows(adapter, points[others]).search(points[asking], request)
                self._tenants.append((asking, others, found.with_ids(others[found.ids])))
        if not self._tenants:
            raise InvalidInputError(
                "there are too few labelled rows to hold some out; leave label out"
            )
        self.plain = self._quality(
            [as_table(f.queries, f.ids, len(a)) for a, _, f in self._tenants]
        )

    def judge(self, settings: Settings, arrays: dict[str, Array]) -> Quality:
        index = SpectralIndex(settings, arrays.__getitem__)
        view, tables = View(index, Placements(index.ids[:0])), []
        for asking, others, found in self._tenants:
            seeds, best = Seeds.of(view, found), []
            for part in spans(len(asking), 2**22 // len(others)):
                scoring = RowScores(seeds.take(part), "spectral", index.settings.nodes)
                nodes = scoring.nodes.top(self._depth)[0]
                nearest = np.hstack([nodes, view.anchors(seeds.rows[part])[0][..., 0]])
                rows = _rows_on(index, nearest, others)
                order = np.argsort(-scoring.at(rows), axis=1)[:, : self._depth]
                best += list(np.take_along_axis(rows, order, 1))
            tables.append(
                as_table(
                    np.repeat(np.arange(len(best)), list(map(len, best))),
                    np.concatenate(best),
                    len(best),
                )
            )
        return self._quality(tables)

    def _quality(self, tables: list[Array]) -> Quality:
        labels, found, wanted, relevant = self._labels, [], [], []
        for (asking, others, _), table in zip(self._tenants, tables, strict=True):
            shown = np.full((len(asking), self._depth), -1)
            shown[:, : table.shape[1]] = labels[table[:, : self._depth]]
            found.append(shown)
            wanted.append(labels[asking])
            relevant.append(
                np.bincount(labels[others] + 1, minlength=labels.max() + 2)[labels[asking] + 1]
            )
        return quality(
            np.vstack(found), np.concatenate(wanted), np.concatenate(relevant), self._depth
        )


def _rows_on(index: SpectralIndex, nodes: Array, rows: Array) -> Array:
    """A table of those of ``rows`` that stand on each line's nodes."""
    shape = index.settings.nodes, index.settings.rows
    standing = sparse.csr_array(
        (np.ones(len(rows), bool), (index.array("node_of_row")[rows], rows)), shape
    )
    lines = np.nonzero(nodes >= 0)[0]
    chosen = sparse.csr_array(
        (np.ones(len(lines), bool), (lines, nodes[nodes >= 0])), (len(nodes), shape[0])
    )
    lines, found = (chosen @ standing).nonzero()
    return as_table(lines, found.astype(int), len(nodes))


def _numbered(
    option: str, key: str | None, rows: Batch, value: Callable[[Any], Any] | None = None
) -> tuple[list[Any], Array]:
    """The values of a field that every row has, and each row's number among them."""
    numbers: dict[Any, int] = {}
    if key is None:
        return [], np.zeros(len(rows), int)
    for id_, row in zip(rows.ids.tolist(), rows.metadata, strict=True):
        if type(row.get(key)) not in (int, str):
            raise InvalidInputError(
                f"the row with id {id_!r} has {key}={row.get(key)!r:.60}; {option} needs an "
                "integer or a string in every row"
            )
    values = map(value or itemgetter(key), rows.metadata)
    of_row = np.fromiter((numbers.setdefault(value, len(numbers)) for value in values), int)
    return list(numbers), of_row


def _whole_items(item_of_row: Array) -> Iterator[Array]:
    """Pages of rows that split no item."""
    pages = (np.cumsum(np.bincount(item_of_row)) // 8192)[item_of_row]
    for page in np.unique(pages):
        yield np.flatnonzero(pages == page)
