"""Correlation matrices as laboratories save them."""

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds.validation import as_numbers


def correlation_matrices(matrices: ArrayLike, *, fisher_z: bool = False) -> Array:
    """Points of ``Correlation`` or ``SPD`` from real (..., n, n) matrices with blank parts.

    The diagonal becomes 1, whatever it held. A triangle that is all 0 or NaN is mirrored from the
    other. With ``fisher_z``, the entries are atanh r.

    Examples
    --------
    >>> correlation_matrices([[np.nan, 0.5], [0, np.nan]]).tolist()
    [[1.0, 0.5], [0.5, 1.0]]
    """
    values = as_numbers(matrices)
    if values.ndim < 2 or values.shape[-1] != values.shape[-2] or np.iscomplexobj(values):
        raise InvalidInputError(f"expected real matrices of shape (..., n, n), got {values.shape}")
    values = np.tanh(values) if fisher_z else values + 0.0
    lower = np.tri(values.shape[-1], k=-1, dtype=bool)
    for side in (lower, lower.T):
        is_blank = ((values == 0) | ~np.isfinite(values) | ~side).all(axis=(-2, -1), keepdims=True)
        values = np.where(is_blank & side, values.swapaxes(-1, -2), values)
    return np.where(lower | lower.T, values, 1)
