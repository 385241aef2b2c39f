"""The neighbour graph along which similarity diffuses."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, digests
from manifold_milvus.search.memory import MemoryCorpus
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.pipeline import neighbours
from manifold_milvus.search.request import Request, Wanted

# A mutual graph alone leaves many nodes stranded, and each stranded piece uses up one eigenvector.
_BACKBONE_EDGES = 3
_BACKBONE_WEIGHT = 0.3
# Rows closer than this share of a typical distance differ by rounding alone.
_SAME_POINT = 1e-5
# Past this many nodes an exact search for all pairs would dominate the build.
_MOST_EXACT_NODES = 100_000


def default_neighbours(count: int) -> int:
    """Small collections have small classes, which a large k would join."""
    return int(np.clip(round(count**0.5 / 12), 10, 20))


def copy_tolerance(adapter: Adapter, points: Array) -> float:
    """The distance within which two points are copies."""
    first, second = np.random.default_rng(0).integers(len(points), size=(2, 256))
    distances = adapter.manifold.pair_distances(points, first, points, second)
    return _SAME_POINT * float(np.median(distances[distances > 0])) if distances.any() else 0.0


def find_nodes(
    adapter: Adapter, points: Array, k: int, tolerance: float, candidates: int | None
) -> tuple[Array, Neighbours]:
    """Each canonical point's node, and each node's ``k`` nearest others.

    Copies of one point share a node, or their clique would use up an eigenvector.
    """
    _, firsts, of_row = np.unique(digests(points), return_index=True, return_inverse=True)
    firsts, of_row = np.sort(firsts), np.argsort(np.argsort(firsts))[of_row]
    while True:
        exact = len(firsts) <= _MOST_EXACT_NODES
        distinct = points if len(firsts) == len(points) else points[firsts]
        corpus = MemoryCorpus.of_points(adapter, distinct, exact=exact)
        wanted = Wanted(k, candidates=candidates or (None if exact else 3 * k))
        found = neighbours(corpus, Request(wanted), distinct, corpus.batch.ids)
        if not (copies := found.distances <= tolerance).any():
            return of_row, found
        _, merged = connected_components(_edges(found, copies), directed=False)
        firsts, of_row = firsts[np.unique(merged, return_index=True)[1]], merged[of_row]


def adjacency(found: Neighbours, k: int, backbone: bool) -> sparse.csr_array:
    """𝒲 = D^−½·W·D^−½ of the mutual k-nearest-neighbour graph."""
    ranks = found.ranks
    directed = _edges(found, ranks < k)
    weights = directed.minimum(directed.T)
    if backbone:
        nearest = _edges(found, ranks < min(k, _BACKBONE_EDGES))
        weights = weights.maximum(_BACKBONE_WEIGHT * nearest.maximum(nearest.T))
    degrees = weights.sum(axis=1)
    scale = sparse.diags_array(np.where(degrees > 0, degrees, 1) ** -0.5)
    return (scale @ weights @ scale).tocsr()


def closeness(distances: Array) -> Array:
    """Weights exp(−(d / dₗₐₛₜ)²) for a table of distances that is padded with infinity."""
    furthest = np.where(distances < np.inf, distances, 0).max(axis=1, keepdims=True, initial=0)
    return np.asarray(np.exp(-((distances / np.where(furthest > 0, furthest, 1)) ** 2)))


def _edges(found: Neighbours, chosen: Array) -> sparse.csr_array:
    ends = found.queries[chosen].astype(np.int32), found.ids[chosen].astype(np.int32)
    return sparse.csr_array((np.ones(len(ends[0])), ends), shape=(len(found.counts),) * 2)
