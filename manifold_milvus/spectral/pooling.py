"""One embedding an item from the embeddings of its regions."""

from typing import Literal

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array, norms

Pooling = Literal["sum", "gmp"]


def pooling_weights(item_of_row: Array, descriptors: Array, pooling: Pooling) -> sparse.csr_array:
    """An (items, rows) matrix, for items numbered from 0.

    Generalised max pooling (Murray and Perronnin 2014) solves (K + I)w = 1 with K the cosines
    between an item's descriptors, so that many alike regions count little more than one.
    """
    count = len(item_of_row)
    shape = int(item_of_row.max(initial=-1)) + 1, count
    weights = sparse.csr_array((np.ones(count), (item_of_row, np.arange(count))), shape)
    if pooling == "gmp":
        for start, stop in zip(weights.indptr, weights.indptr[1:], strict=False):
            regions = descriptors[weights.indices[start:stop]].astype(float)
            regions /= np.maximum(norms(regions), np.finfo(float).tiny)[:, None]
            weights.data[start:stop] = _equalising_weights(regions)
    return weights


def _equalising_weights(regions: Array) -> Array:
    """(RRᵀ + I)⁻¹1, through whichever of the two Gram matrices is smaller."""
    count, dim = regions.shape
    if count <= dim:
        return np.asarray(np.linalg.solve(regions @ regions.T + np.eye(count), np.ones(count)))
    pooled = np.linalg.solve(regions.T @ regions + np.eye(dim), regions.sum(axis=0))
    return np.asarray(1 - regions @ pooled)
