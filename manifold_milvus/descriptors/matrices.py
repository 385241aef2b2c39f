"""Mending matrices: blank parts of correlations, and eigenvalues that noise has made negative."""

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array
from manifold_milvus.descriptors.inputs import finite_items
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.kernels.symmetric import asymmetries, compose, diagonals, symmetrize
from manifold_milvus.manifolds.validation import SLOPPINESS, as_numbers, refuse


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


def floor_eigenvalues(matrices: ArrayLike, floor: float = 1e-3) -> Array:
    """Raise each eigenvalue to at least ``floor``, a share of the matrix's largest.

    The (..., n, n) matrices must be symmetric or Hermitian, and have a positive eigenvalue. They
    become points of ``SPD``, ``HPD`` or ``Correlation``. A matrix that needs no change gets none,
    and a correlation matrix keeps its unit diagonal.

    Examples
    --------
    >>> floor_eigenvalues(np.diag([2.0, -1.0]), floor=0.1).diagonal()
    array([2. , 0.2])
    """
    given = finite_items(matrices, ("n", "n"), complex_ok=True)
    if given.shape[-1] != given.shape[-2]:
        raise InvalidInputError(f"expected square matrices, got shape {given.shape}")
    if not 0 < floor <= 1:
        raise InvalidInputError(f"floor is a share above 0 and up to 1, not {floor!r}")
    stack = given.reshape(-1, *given.shape[-2:])
    refuse(asymmetries(stack) > SLOPPINESS, "is not symmetric; pass (X + X.T) / 2")
    values, vectors = np.linalg.eigh(symmetrize(stack))
    refuse(values[:, -1] <= 0, "has no positive eigenvalue; drop it")

    lowest = floor * values[:, -1:]
    mended = symmetrize(compose(vectors, np.maximum(values, lowest)))
    is_correlation = (np.abs(diagonals(stack) - 1) <= SLOPPINESS).all(axis=1)
    scales = np.sqrt(diagonals(mended[is_correlation]))
    mended[is_correlation] /= scales[:, :, None] * scales[:, None]
    needs_it = (values < lowest).any(axis=1)
    return np.where(needs_it[:, None, None], mended, stack).reshape(given.shape)
