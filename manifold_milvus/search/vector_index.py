"""The cheapest vectors in memory, by a tree, a scan or a graph."""

import sys
from typing import Protocol

import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist

from manifold_milvus.arrays import BLOCK_NUMBERS, Array, blocks, draw, spans
from manifold_milvus.kernels import dispatch
from manifold_milvus.kernels.threads import thread_count

# A k-d tree prunes well while this few principal axes hold most of the variance.
_TREE_AXES = 8
_TREE_VARIANCE = 0.9
_TREE_LONGEST_VECTOR = 64
_SAMPLE_ROWS = 1000
_OUTLINE_LENGTHS = (14, 30, 62, 94, 126, 190, 254)
# Below this many numbers, a plain scan costs less than finding principal axes would save.
_SMALL_SCAN = 2**18
# How much slower a number is in a row that is read by itself than in a matrix product.
_SCATTERED = 8
_FEWEST_QUERIES_A_PRODUCT = 32


class VectorIndex(Protocol):
    exact: bool
    longest_shortlist: int

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        """Rows and costs, cheapest first, padded with −1 and infinity."""


def build_index(vectors: Array, metric: str, *, exact: bool) -> VectorIndex:
    count, dim = vectors.shape
    if metric == "IP":
        return ProductScan(vectors)
    if count < 2 or (dim > _TREE_LONGEST_VECTOR and vectors.size < _SMALL_SCAN):
        return OutlineScan(vectors, None)
    sample = vectors[draw(count, _SAMPLE_ROWS)].astype(float)
    variances, axes = _principal_axes(sample)
    is_thin = variances[:_TREE_AXES].sum() >= _TREE_VARIANCE * variances.sum()
    if dim <= _TREE_LONGEST_VECTOR and is_thin and axes.shape[1] == dim:
        return TreeIndex(vectors, axes)
    return (
        OutlineScan(vectors, _best_outline(sample, axes, count)) if exact else GraphIndex(vectors)
    )


class TreeIndex:
    """A k-d tree that splits along principal axes, with the widest first."""

    exact = True
    longest_shortlist = sys.maxsize

    def __init__(self, vectors: Array, axes: Array) -> None:
        self._axes = np.ascontiguousarray(axes)
        self._tree = cKDTree(vectors @ self._axes, leafsize=32, balanced_tree=False)

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        workers = thread_count() if len(vectors) >= 64 else 1
        gaps, rows = self._tree.query(vectors @ self._axes, count, workers=workers)
        if count > self._tree.n:
            rows[gaps == np.inf] = -1
        return rows.reshape(-1, count), (gaps * gaps).reshape(-1, count)


class ProductScan:
    """One matrix product gives every row's cost."""

    exact = True
    longest_shortlist = sys.maxsize

    def __init__(self, vectors: Array) -> None:
        self._columns, self._whole = np.ascontiguousarray(-vectors.T), vectors[:0]

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        from manifold_milvus.kernels.scans import cheapest

        rows = np.full((len(vectors), count), -1)
        costs, size = np.full(rows.shape, np.inf, np.float32), self._columns.shape[1]
        factors = self._factors(vectors)
        for part in spans(
            len(vectors), max(BLOCK_NUMBERS // (size + 1), _FEWEST_QUERIES_A_PRODUCT)
        ):
            out = [factors[part] @ self._columns, costs[part], rows[part]]
            dispatch.run(cheapest, len(out[0]), 0, vectors[part], self._whole, out=out)
        order = costs.argsort(axis=1) + np.arange(0, costs.size, count)[:, None]
        return rows.take(order), costs.take(order).astype(float)

    def _factors(self, vectors: Array) -> Array:
        return vectors


class OutlineScan(ProductScan):
    """The product bounds each squared distance from below, and only hopeful rows are read whole.

    A vector's outline is its coordinates along the leading ``axes``, and the norm of the rest.
    Outlines are no further apart than their vectors.
    """

    def __init__(self, vectors: Array, axes: Array | None) -> None:
        self._axes, self._whole = axes, vectors
        width = vectors.shape[1] if axes is None else axes.shape[1] + 1
        # Shrinking both squares by this much covers all that float32 can add to the product.
        self._shrunk = 1 - 4 * (width + 16) * 2.0**-24
        self._columns = np.ones((width + 2, len(vectors)), np.float32)
        for block in blocks(len(vectors), vectors.shape[1]):
            outlines, squares = _outlines(vectors[block], axes)
            self._columns[:-2, block], self._columns[-1, block] = (
                -2 * outlines.T,
                self._shrunk * squares,
            )

    def _factors(self, vectors: Array) -> Array:
        outlines, squares = _outlines(vectors, self._axes)
        factors = np.ones((len(vectors), len(self._columns)), np.float32)
        factors[:, :-2], factors[:, -2] = outlines, self._shrunk * squares
        return factors


class GraphIndex:
    """faiss's HNSW."""

    exact = False
    longest_shortlist = 256

    def __init__(self, vectors: Array) -> None:
        import faiss

        self._index = faiss.IndexHNSWFlat(vectors.shape[1], 24)
        self._index.hnsw.efConstruction, self._index.hnsw.efSearch = 80, 96
        self._index.add(vectors)

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        squared, rows = self._index.search(vectors, count)
        return rows, np.where(rows < 0, np.inf, squared.astype(float))


def _principal_axes(sample: Array) -> tuple[Array, Array]:
    """Variances and orthonormal axes, the widest first."""
    centred = sample - sample.mean(axis=0)
    if centred.shape[1] <= max(len(centred), _TREE_LONGEST_VECTOR):
        variances, axes = np.linalg.eigh(centred.T @ centred)
        return variances[::-1], axes[:, ::-1]
    variances, mixing = np.linalg.eigh(centred @ centred.T)
    return variances[::-1], np.linalg.qr(centred.T @ mixing[:, : -_OUTLINE_LENGTHS[-1] - 1 : -1]).Q


def _outlines(vectors: Array, axes: Array | None) -> tuple[Array, Array]:
    """With their squared norms."""
    vectors = vectors.astype(float)
    squares = np.einsum("ij,ij->i", vectors, vectors)
    if axes is None:
        return vectors, squares
    outlines = np.empty((len(vectors), axes.shape[1] + 1))
    outlines[:, :-1] = leading = vectors @ axes
    outlines[:, -1] = np.sqrt(np.maximum(squares - np.einsum("ij,ij->i", leading, leading), 0))
    return outlines, squares


def _best_outline(sample: Array, axes: Array, count: int) -> Array | None:
    """The axes, if any, that make a scan cheapest, by a trial on the sample."""
    dim, asking = sample.shape[1], slice(0, None, max(1, len(sample) // 32))
    place = min(1 + 20 * len(sample) // count, len(sample) - 1)
    reach = np.sort(cdist(sample[asking], sample))[:, [place]]
    costs = {0: float(dim)}
    for length in (
        n for n in _OUTLINE_LENGTHS if n <= min(dim / 2, axes.shape[1], len(sample) / 4)
    ):
        outlines = _outlines(sample, axes[:, :length])[0]
        hopeful = np.mean(cdist(outlines[asking], outlines) <= reach)
        costs[length] = length + _SCATTERED * dim * float(hopeful) + 2 * length * dim / count
    length = min(costs, key=costs.__getitem__)
    return np.ascontiguousarray(axes[:, :length]) if length else None
