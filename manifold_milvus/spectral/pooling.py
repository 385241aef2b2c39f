"""One score an item from the scores of its regions."""

from typing import Literal

import numpy as np

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, norms

Pooling = Literal["sum", "gmp"]
_PAGE_ROWS = 8192


def weights_of_rows(adapter: Adapter, points: Array, item_of_row: Array, pooling: Pooling) -> Array:
    """``pooling_weights`` for canonical points, in pages that split no item."""
    weights = np.ones(len(points))
    if pooling == "sum":
        return weights
    page_of_row = (np.cumsum(np.bincount(item_of_row)) // _PAGE_ROWS)[item_of_row]
    for page in np.unique(page_of_row):
        rows = np.flatnonzero(page_of_row == page)
        weights[rows] = pooling_weights(item_of_row[rows], adapter.encode_canonical(points[rows]))
    return weights


def pooling_weights(item_of_row: Array, descriptors: Array) -> Array:
    """Each row's weight in its item's score.

    Generalised max pooling (Murray and Perronnin 2014) solves (K + I)w = 1 with K the cosines
    between an item's descriptors, so that many alike regions count little more than one.
    """
    weights, order = np.ones(len(item_of_row)), np.argsort(item_of_row, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(item_of_row[order])) + 1):
        lengths = np.maximum(norms(descriptors[rows].astype(float)), np.finfo(float).tiny)
        weights[rows] = _equalising_weights(descriptors[rows] / lengths[:, None])
    return weights


def _equalising_weights(regions: Array) -> Array:
    """(RRᵀ + I)⁻¹1, through whichever of the two Gram matrices is smaller."""
    count, dim = regions.shape
    if count <= dim:
        return np.asarray(np.linalg.solve(regions @ regions.T + np.eye(count), np.ones(count)))
    pooled = np.linalg.solve(regions.T @ regions + np.eye(dim), regions.sum(axis=0))
    return np.asarray(1 - regions @ pooled)
