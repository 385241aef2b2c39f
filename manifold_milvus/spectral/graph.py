"""The neighbour graph along which similarity diffuses."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.memory import MemoryRows
from manifold_milvus.search.neighbours import Neighbours, ranks_within
from manifold_milvus.search.source import Request

# A mutual graph alone leaves many nodes stranded, and each stranded piece uses up one eigenvector.
_BACKBONE_EDGES = 3
_BACKBONE_WEIGHT = 0.3
# Rows closer than this share of a typical distance differ by rounding alone.
_SAME_POINT = 1e-5
# Past this many nodes an exact search for all pairs would dominate the build.
_MOST_EXACT_NODES = 100_000


@dataclass(frozen=True)
class Graph:
    """Copies of one point share a node, or their clique would use up an eigenvector.

    ``adjacency`` is 𝒲 = D^−½·W·D^−½. ``reach`` is each node's distance to its last neighbour, and
    ``tolerance`` the distance within which two points are copies.
    """

    node_of_row: Array
    adjacency: sparse.csr_array
    reach: Array
    tolerance: float


def default_neighbours(count: int) -> int:
    """Small collections have small classes, which a large k would join."""
    return int(np.clip(round(count**0.5 / 12), 10, 20))


def build_graph(adapter: Adapter, points: Array, k: int, *, backbone: bool = True) -> Graph:
    """The mutual k-nearest-neighbour graph of canonical points, by their manifold's distance."""
    firsts, node_of_row = _distinct(points)
    tolerance = _SAME_POINT * _typical_distance(adapter, points, firsts)
    while len(firsts) > 1:
        count = len(firsts)
        found = _all_neighbours(adapter, points if count == len(points) else points[firsts], k)
        if not (copies := found.values <= tolerance).any():
            reach = np.zeros(count)
            np.maximum.at(reach, found.queries, found.values)
            return Graph(node_of_row, _adjacency(found, backbone), reach, tolerance)
        _, merged = connected_components(_edges(found, copies), directed=False)
        firsts, node_of_row = firsts[np.unique(merged, return_index=True)[1]], merged[node_of_row]
    raise InvalidInputError("a spectral build needs at least two different points; insert more")


def _distinct(points: Array) -> tuple[Array, Array]:
    """The first row of each distinct point, and each row's number among them."""
    numbers: dict[bytes, int] = {}
    nodes = np.array([numbers.setdefault(point.tobytes(), len(numbers)) for point in points], int)
    return np.unique(nodes, return_index=True)[1], nodes


def _typical_distance(adapter: Adapter, points: Array, rows: Array) -> float:
    if len(rows) < 2:
        return 0.0
    first, second = np.random.default_rng(0).choice(rows, (2, 256))
    return float(np.median(adapter.manifold.pair_distances(points, first, points, second)))


def _all_neighbours(adapter: Adapter, points: Array, k: int) -> Neighbours:
    exact = len(points) <= _MOST_EXACT_NODES
    goal = Request(k) if exact else Request(k, candidates=3 * k)
    rows = MemoryRows(adapter, points, exact=exact)
    return rows.search(points, goal, left_out=np.arange(len(points)))


def _edges(found: Neighbours, chosen: Array) -> sparse.csr_array:
    ends = found.queries[chosen].astype(np.int32), found.ids[chosen].astype(np.int32)
    return sparse.csr_array((np.ones(len(ends[0])), ends), shape=(len(found.counts),) * 2)


def _adjacency(found: Neighbours, backbone: bool) -> sparse.csr_array:
    directed = _edges(found, np.ones(len(found.ids), bool))
    weights = directed.minimum(directed.T)
    if backbone:
        nearest = _edges(found, ranks_within(found.queries) < _BACKBONE_EDGES)
        weights = weights.maximum(_BACKBONE_WEIGHT * nearest.maximum(nearest.T))
    degrees = weights.sum(axis=1)
    scale = sparse.diags_array(np.where(degrees > 0, degrees, 1) ** -0.5)
    return (scale @ weights @ scale).tocsr()
