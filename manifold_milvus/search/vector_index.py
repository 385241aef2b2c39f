"""Nearest vectors in memory, by whichever of SciPy and faiss is faster for the shape."""

import sys
from typing import Protocol

import numpy as np
from scipy.spatial import KDTree

from manifold_milvus.arrays import Array, draw
from manifold_milvus.kernels.threads import thread_count

# A k-d tree prunes well while this few principal axes hold most of the variance.
_TREE_AXES = 8
_TREE_VARIANCE = 0.9
_TREE_LONGEST_VECTOR = 64


class VectorIndex(Protocol):
    exact: bool
    longest_shortlist: int

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        """Rows and squared distances, nearest first, padded with −1 and infinity."""


def build_index(vectors: Array, *, exact: bool) -> VectorIndex:
    if len(vectors) > 1 and vectors.shape[1] <= _TREE_LONGEST_VECTOR:
        sample = vectors[draw(len(vectors), 2000)].astype(float)
        centred = sample - sample.mean(axis=0)
        variances, axes = np.linalg.eigh(centred.T @ centred)
        if variances[-_TREE_AXES:].sum() >= _TREE_VARIANCE * variances.sum():
            return TreeIndex(vectors, axes[:, ::-1])
    return FaissIndex(vectors, exact=exact)


class TreeIndex:
    """A k-d tree that splits along principal axes, with the widest first."""

    exact = True
    longest_shortlist = sys.maxsize

    def __init__(self, vectors: Array, axes: Array) -> None:
        self._axes = np.ascontiguousarray(axes)
        self._tree = KDTree(vectors @ self._axes, leafsize=32, balanced_tree=False)

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        workers = thread_count() if len(vectors) >= 64 else 1
        gaps, rows = self._tree.query(vectors @ self._axes, count, workers=workers)
        gaps, rows = gaps.reshape(-1, count), rows.reshape(-1, count)
        return np.where(np.isinf(gaps), -1, rows), gaps**2


class FaissIndex:
    """A full scan, or with ``exact=False`` an HNSW graph."""

    def __init__(self, vectors: Array, *, exact: bool) -> None:
        import faiss

        self.exact, self.longest_shortlist = exact, sys.maxsize if exact else 256
        dim = vectors.shape[1]
        self._index: faiss.Index = faiss.IndexFlatL2(dim)
        if not exact:
            self._index = graph = faiss.IndexHNSWFlat(dim, 24)
            graph.hnsw.efConstruction, graph.hnsw.efSearch = 80, 96
        self._index.add(vectors)

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        squared, rows = self._index.search(vectors, count)
        return rows, np.where(rows < 0, np.inf, squared.astype(float))
