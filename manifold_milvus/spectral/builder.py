"""The steps from rows to a ``SpectralIndex``: nodes, then graphs with their spectra, then φ."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, PackedArray, digests, spans
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.spectral import graph
from manifold_milvus.spectral.eigen import eigenvalues_above, leading_eigenpairs
from manifold_milvus.spectral.index import (
    MOST_RANK,
    BuildOptions,
    Settings,
    SpectralIndex,
    pack_values,
    transfer,
)
from manifold_milvus.spectral.pooling import weights_of_rows

USUAL_ALPHA = 0.99
# Eigenvectors below this are mostly within two hops, which are exact.
SLOW_EIGENVALUE = 0.88
_LEAST_RANK = 256
# A chosen rank keeps φ within 1 GiB, unless that is less than the least rank.
_MOST_NUMBERS = 2**28


@dataclass(frozen=True)
class Nodes:
    """Of all tenants end to end, and where each one's start. A row that is left out has none."""

    of_row: Array
    nearest: Neighbours
    starts: Array


@dataclass(frozen=True)
class Spectra:
    """The graphs of all tenants with their eigenpairs, before α comes into it."""

    nodes: Nodes
    neighbours: int
    adjacency: sparse.csr_array
    values: Array
    vectors: Array

    @property
    def rank(self) -> int:
        return int(self.values.shape[1])


class Builder:
    """``rows`` are in order of id, and have the metadata that ``options`` names."""

    def __init__(self, adapter: Adapter, rows: Batch, stamps: Array, options: BuildOptions) -> None:
        if options.candidates and options.candidates < (options.neighbours or 0):
            raise InvalidInputError(f"candidates must be at least neighbours={options.neighbours}")
        self.adapter, self.rows, self.options, self._stamps = adapter, rows, options, stamps
        self.points = adapter.manifold.canonical(rows.points)
        self.tenants = _numbered("partition_by", options.partition_by, rows)[1]
        self._items = _numbered("group_by", options.group_by, rows, options.partition_by)
        self._tolerance = graph.copy_tolerance(adapter, self.points) if len(rows) else 0.0

        tenant_size = len(rows) // (self.tenants.max(initial=0) + 1)
        usual = options.neighbours or graph.default_neighbours(tenant_size)
        self.usual_neighbours = min(usual, options.candidates or usual)

    def nodes(self, neighbours: int, kept: Array | None = None) -> Nodes:
        of_row, nearest, starts = np.full(len(self.points), -1), [], [0]
        order = np.argsort(self.tenants, kind="stable")
        order = order if kept is None else order[kept[order]]
        for rows in np.split(order, np.flatnonzero(np.diff(self.tenants[order])) + 1):
            points = self.points if len(rows) == len(self.points) else self.points[rows]
            own, found = graph.find_nodes(
                self.adapter, points, neighbours, self._tolerance, self.options.candidates
            )
            of_row[rows] = starts[-1] + own
            nearest.append(found._replace(ids=starts[-1] + found.ids))
            starts.append(starts[-1] + len(found.counts))
        if starts[-1] < 2:
            raise InvalidInputError(
                "a spectral build needs at least two different points; insert more"
            )
        return Nodes(of_row, Neighbours.join(nearest), np.array(starts))

    def spectra(self, nodes: Nodes, neighbours: int, rank: int | None) -> Spectra:
        adjacency = graph.adjacency(nodes.nearest, neighbours, self.options.backbone)
        tenants = [slice(*ends) for ends in pairwise(nodes.starts)]
        graphs = [adjacency[own, own] for own in tenants] if len(tenants) > 1 else [adjacency]
        rank = int(min(rank or _enough_rank(graphs), np.diff(nodes.starts).max()))
        pairs = (leading_eigenpairs(own, rank, self.options.alpha or USUAL_ALPHA) for own in graphs)
        if len(tenants) == 1:  # a copy of the vectors would double the build's memory
            values, vectors = next(pairs)
            return Spectra(
                nodes, neighbours, adjacency, values[None], np.ascontiguousarray(vectors)
            )

        values = np.zeros((len(tenants), rank))
        vectors = np.zeros((nodes.starts[-1], rank), np.float32)
        for tenant, (own_values, own_vectors) in enumerate(pairs):
            values[tenant, : len(own_values)] = own_values
            vectors[tenants[tenant], : len(own_values)] = own_vectors
        return Spectra(nodes, neighbours, adjacency, values, vectors)

    def index(
        self, spectra: Spectra, alpha: float, rank: int | None = None, *, in_place: bool = False
    ) -> SpectralIndex:
        """With ``in_place``, φ takes the place of the eigenvectors in ``spectra``."""
        adjacency, starts = spectra.adjacency, spectra.nodes.starts
        values = spectra.values[:, :rank]
        vectors = spectra.vectors if in_place else spectra.vectors[:, :rank].copy()
        for tenant, gains in enumerate(np.sqrt(transfer(alpha, values)).astype(np.float32)):
            vectors[starts[tenant] : starts[tenant + 1]] *= gains
        settings = Settings(
            options=self.options,
            rank=values.shape[1],
            alpha=alpha,
            neighbours=spectra.neighbours,
            query_neighbours=self.options.query_neighbours or max(1, spectra.neighbours // 2),
            tolerance=self._tolerance,
            rows=len(self.rows),
            nodes=starts[-1],
            graphs=len(values),
            components=connected_components(adjacency, directed=False, return_labels=False),
            eigenvalues=PackedArray.of(values[np.diff(starts).argmax()]),
        )
        arrays = self._arrays_of_rows | {
            "node_of_row": spectra.nodes.of_row,
            "indptr": adjacency.indptr.astype(np.int64),
            "links": adjacency.indices.astype(np.int32),
            "link_weights": adjacency.data.astype(np.float32),
            "starts": starts,
            "eigenvalues": values.copy(),
            "vectors": vectors,
        }
        return SpectralIndex(settings, arrays.__getitem__)

    @cached_property
    def _arrays_of_rows(self) -> dict[str, Array]:
        rows, weights = self.rows, np.empty(0)
        items, item_of_row = self._items
        if self.options.group_by:
            weights = weights_of_rows(self.adapter, self.points, item_of_row, self.options.pooling)
        pages = (self.adapter.manifold.pack(rows.points[page]) for page in spans(len(rows), 8192))
        return {
            "ids": pack_values(rows.ids.tolist()) if rows.ids.dtype == object else rows.ids,
            "digests": np.concatenate(list(map(digests, pages))),
            "stamps": self._stamps,
            "items": pack_values(items),
            "item_of_row": item_of_row[: len(weights)],
            "item_weights": weights,
        }


def _enough_rank(graphs: list[sparse.csr_array]) -> int:
    slow = max(eigenvalues_above(own, SLOW_EIGENVALUE) for own in graphs)
    most = min(_MOST_NUMBERS // sum(own.shape[0] for own in graphs), MOST_RANK)
    return int(max(_LEAST_RANK, min(32 * np.ceil(slow / 32), most)))


def _numbered(
    option: str, key: str | None, rows: Batch, within: str | None = None
) -> tuple[list[Any], Array]:
    """The values of a field that every row has, and each row's number among them.

    Where they count only ``within`` the values of another field, they are pairs.
    """
    if key is None:
        return [], np.zeros(len(rows), int)
    for id_, row in zip(rows.ids.tolist(), rows.metadata, strict=True):
        if type(row.get(key)) not in (int, str):
            raise InvalidInputError(
                f"the row with id {id_!r} has {key}={row.get(key)!r:.60}; {option} needs an "
                "integer or a string in every row"
            )
    numbers: dict[Any, int] = {}
    values = map(itemgetter(within, key) if within else itemgetter(key), rows.metadata)
    of_row = np.fromiter((numbers.setdefault(value, len(numbers)) for value in values), int)
    return list(numbers), of_row
