"""Diffusion over the graph of a shortlist alone, which needs no build."""

import numpy as np

from manifold_milvus.arrays import Array, blocks, norms
from manifold_milvus.manifolds import Hyperbolic, Sphere
from manifold_milvus.search.source import RowSource

SHORTLIST = 64
# The graph has an edge for every pair, and solving takes the cube of the length.
LONGEST_SHORTLIST = 2048
ALPHA = 0.9
# An edge's weight falls by a factor of e over so many ranks.
_REACH = 1.5


def vectors_of(rows: RowSource, slots: Array) -> tuple[Array, Array]:
    """For a table of slots: a table of vectors, and marks of the rows that are still there."""
    adapter, (lines, columns) = rows.adapter, np.nonzero(slots >= 0)
    # The index vectors of these two would distort the angles between their points.
    is_own_vector = isinstance(adapter.manifold, Sphere | Hyperbolic)
    dim = adapter.manifold.point_shape[0] if is_own_vector else adapter.dim
    vectors, is_there = np.zeros((*slots.shape, dim)), np.zeros(slots.shape, bool)
    for places, points, chosen in rows.points(slots[lines, columns]):
        cells = lines[places], columns[places]
        vectors[cells] = (
            points[chosen] if is_own_vector else adapter.encode_canonical(points[chosen])
        )
        is_there[cells] = True
    return vectors, is_there


def diffused(rows: RowSource, slots: Array, weights: Array) -> Array:
    """F = S(I − α𝒲)⁻¹Sy for each line of slots, where y holds a weight for each column.

    Diffusion favours hubs, so S divides by the row sums of 𝒲.
    """
    scores, length = np.zeros(slots.shape), slots.shape[1]
    rows.prefetch(slots[slots >= 0])
    for block in blocks(len(slots), 4 * length * max(length, rows.adapter.dim)):
        vectors, is_there = vectors_of(rows, slots[block])
        adjacency = _adjacency(vectors, is_there)
        sums = adjacency.sum(axis=2)
        scales = 1 / np.where(sums > 0, sums, 1)
        seeds = scales * weights * is_there
        spread = np.linalg.solve(np.eye(length) - ALPHA * adjacency, seeds[..., None])
        scores[block] = scales * spread[..., 0]
    return scores


def _adjacency(vectors: Array, is_there: Array) -> Array:
    """𝒲 = D^−½·W·D^−½ with W = exp(−√(r·rᵀ) / reach), where r ranks each row's neighbours.

    It overwrites ``vectors``, since copies of them would take most of its time.
    """
    # The candidates share the query's direction, which would hide how they differ.
    vectors -= (vectors.sum(axis=1) / is_there.sum(axis=1, keepdims=True).clip(1))[:, None]
    lengths = norms(vectors)
    vectors /= np.where(lengths > 0, lengths, 1)[..., None]
    directions = vectors.astype(np.float32)  # from here on only ranks matter

    length = is_there.shape[1]
    is_edge = is_there[:, :, None] & is_there[:, None, :] & ~np.eye(length, dtype=bool)
    # A matrix product would wake the threads of BLAS, which then spin and take a core.
    cosines = np.where(is_edge, np.vecdot(directions[:, :, None], directions[:, None]), -np.inf)
    ranks = np.empty_like(cosines)
    np.put_along_axis(ranks, np.argsort(-cosines), np.arange(1, length + 1), axis=2)
    edges = is_edge * np.exp(-np.sqrt(ranks * ranks.swapaxes(1, 2)) / _REACH)

    degrees = edges.sum(axis=2)
    roots = np.sqrt(np.where(degrees > 0, degrees, 1))
    return np.asarray(edges / roots[:, :, None] / roots[:, None, :], float)
