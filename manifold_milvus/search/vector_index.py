"""The cheapest vectors in memory, by a tree, a scan or a graph."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy

import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist

from manifold_milvus.arrays import BLOCK_NUMBERS, Array, blocks, draw, spans
from manifold_milvus.kernels import dispatch

# A k-d tree prunes well while this few principal axes hold most of the variance.
_TREE_AXES = 8
_TREE_VARIANCE = 0.9
_TREE_LONGEST_VECTOR = 64
_LEAF_ROWS = 32
_SAMPLE_ROWS = 1000
_OUTLINE_LENGTHS = (14, 30, 62, 94, 126, 190, 254)
# Below this many numbers, a plain scan costs less than finding principal axes would save.
_SMALL_SCAN = 2**18
# How much slower a number is in a row that is read by itself than in a matrix product.
_SCATTERED = 40
_FEWEST_QUERIES_A_PRODUCT = 32
# Below this share of the rows, a scan of the marked ones beats passing over the others.
_NARROW_MASK = 1 / 8


class VectorIndex(ABC):
    exact = True
    longest_shortlist = sys.maxsize
    # The rows that an exact index may find. If it is empty, all may be found.
    mask: Array = np.empty(0, bool)

    @abstractmethod
    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        """Rows and costs, cheapest first, padded with −1 and infinity."""


def build_index(vectors: Array, metric: str, *, exact: bool) -> VectorIndex:
    count, dim = vectors.shape
    if metric == "IP" or count < 2 or (dim > _TREE_LONGEST_VECTOR and vectors.size < _SMALL_SCAN):
        return Scan(vectors, metric)
    sample = vectors[draw(count, _SAMPLE_ROWS)].astype(float)
    variances, axes = _principal_axes(sample)
    is_thin = variances[:_TREE_AXES].sum() >= _TREE_VARIANCE * variances.sum()
    if dim <= _TREE_LONGEST_VECTOR and is_thin and axes.shape[1] == dim:
        return TreeIndex(vectors, axes)
    if not exact:
        return GraphIndex(vectors)
    leading = _best_outline(sample, axes, count)
    return Scan(vectors, metric) if leading is None else OutlineScan(vectors, leading)


def restricted(index: VectorIndex, vectors: Array, metric: str, mask: Array) -> VectorIndex:
    """An exact index of those of its ``vectors`` that a mask marks."""
    assert index.exact
    if np.count_nonzero(mask) <= _NARROW_MASK * len(mask):
        return SubsetScan(vectors, metric, mask)
    view = copy(index)
    view.mask = mask
    return view


class TreeIndex(VectorIndex):
    """The leaves of a k-d tree along principal axes, each with its bounding box."""

    def __init__(self, vectors: Array, axes: Array) -> None:
        turned = (vectors @ axes).astype(np.float32)
        size = _LEAF_ROWS * (1 + int(len(vectors) ** 0.5) // 256)
        order = cKDTree(turned, leafsize=size // 2, compact_nodes=False).indices
        # A balanced tree halves its rows at each level.
        bounds = np.array([0, len(order)])
        while np.diff(bounds).max() > size:
            bounds = np.unique([*bounds, *(bounds[:-1] + np.diff(bounds) // 2)])
        places = bounds[:-1, None] + np.arange(size)
        members = order[np.minimum(places, bounds[1:, None] - 1)]
        leaves = turned[members].swapaxes(1, 2)
        members[places >= bounds[1:, None]] = -1
        boxes = (side[:, :_TREE_AXES].T for side in (leaves.min(axis=2), leaves.max(axis=2)))
        self._tree = tuple(map(np.ascontiguousarray, (axes, leaves, members, *boxes)))

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        costs, rows = np.empty((len(vectors), count)), np.empty((len(vectors), count), int)
        kernel = dispatch.compiled("scans").nearest_in_leaves
        inputs = vectors, *self._tree, self.mask
        dispatch.run(kernel, len(vectors), 5e-7 * count, *inputs, out=(costs, rows))
        return rows, costs


class Scan(VectorIndex):
    """One matrix product gives every row's cost."""

    def __init__(self, vectors: Array, metric: str) -> None:
        self._vectors = vectors
        self._squares = _outlines(vectors, None)[1].astype(np.float32) if metric == "L2" else None

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        def costs(part: slice) -> Array:
            if self._squares is None:
                return np.asarray(-vectors[part] @ self._vectors.T)
            table = -2 * vectors[part] @ self._vectors.T
            return np.asarray(np.add(table, self._squares, out=table))

        rows, best = self._select(vectors, count, costs, self._vectors[:0])
        return rows, best if self._squares is None else best + _outlines(vectors, None)[1][:, None]

    def _select(
        self, vectors: Array, count: int, floors: Callable[[slice], Array], whole: Array
    ) -> tuple[Array, Array]:
        costs, rows = np.empty((len(vectors), count)), np.empty((len(vectors), count), int)
        kernel, size = dispatch.compiled("scans").cheapest_by_floors, len(self._vectors)
        seconds = 3e-10 * size + 1e-9 * count * whole[:1].size
        step = max(BLOCK_NUMBERS // (size + 1), _FEWEST_QUERIES_A_PRODUCT)
        for part in spans(len(vectors), step):
            table = floors(part)
            if len(self.mask):
                table += np.where(self.mask, np.float32(0), np.float32(np.inf))
            out = table, costs[part], rows[part]
            dispatch.run(kernel, len(table), seconds, vectors[part], whole, out=out)
        return rows, costs


class OutlineScan(Scan):
    """A short product bounds each squared distance from below, and few rows are read whole.

    A vector's outline is its coordinates along the leading ``axes``, and the norm of the rest.
    Outlines are no further apart than their vectors.
    """

    def __init__(self, vectors: Array, axes: Array) -> None:
        super().__init__(vectors, "L2")
        self._axes = axes
        # Shrinking both squares by this much covers all that float32 can add to the product.
        self._shrunk = 1 - 4 * (axes.shape[1] + 16) * 2.0**-24
        self._columns = np.ones((axes.shape[1] + 3, len(vectors)), np.float32)
        for block in blocks(len(vectors), vectors.shape[1]):
            outlines, squares = _outlines(vectors[block], axes)
            self._columns[:-2, block] = -2 * outlines.T
            self._columns[-1, block] = self._shrunk * squares

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        if count * min(len(vectors), _SCATTERED) * 2 > len(self._vectors):
            return super().nearest(vectors, count)
        outlines, squares = _outlines(vectors, self._axes)
        factors = np.ones((len(vectors), len(self._columns)), np.float32)
        factors[:, :-2], factors[:, -2] = outlines, self._shrunk * squares
        return self._select(
            vectors, count, lambda part: factors[part] @ self._columns, self._vectors
        )


class SubsetScan(Scan):
    """A scan of a copy of the few rows that a mask marks."""

    def __init__(self, vectors: Array, metric: str, mask: Array) -> None:
        marked = np.flatnonzero(mask)
        super().__init__(vectors[marked], metric)
        self._rows = np.append(marked, -1)  # for the padding to find

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        places, costs = super().nearest(vectors, count)
        return self._rows[places], costs


class GraphIndex(VectorIndex):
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
    squares = np.einsum("ij,ij->i", vectors, vectors, dtype=float)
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
    costs = {0: 2.0 * dim}  # a query that comes alone must wait for every number to be read
    longest = min(dim / 2, axes.shape[1], len(sample) / 4)
    for length in (length for length in _OUTLINE_LENGTHS if length <= longest):
        outlines = _outlines(sample, axes[:, :length])[0]
        hopeful = np.mean(cdist(outlines[asking], outlines) <= reach)
        costs[length] = length + _SCATTERED * dim * float(hopeful) + 2 * length * dim / count
    length = min(costs, key=costs.__getitem__)
    return np.ascontiguousarray(axes[:, :length]) if length else None
