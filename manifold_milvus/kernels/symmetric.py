"""Stacks of symmetric or Hermitian matrices, shape (..., n, n)."""

from collections.abc import Callable
from functools import cache

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.kernels import dispatch


def adjoint(matrices: Array) -> Array:
    transposed = np.swapaxes(matrices, -1, -2)
    return transposed.conj() if np.iscomplexobj(matrices) else transposed


def symmetrize(matrices: Array) -> Array:
    """(X + Xᴴ)/2, which may be ``matrices`` itself."""
    if matrices.ndim == 3:
        compiled = dispatch.kernels_for(len(matrices), 1, matrices)
        if compiled and compiled.all_symmetric(dispatch.read_only(matrices)):
            return matrices
    return np.asarray((matrices + adjoint(matrices)) / 2)


def diagonals(matrices: Array) -> Array:
    return np.asarray(np.diagonal(matrices, axis1=-2, axis2=-1).real)


def compose(vectors: Array, values: Array) -> Array:
    """U·diag(values)·Uᴴ."""
    return np.asarray((vectors * values[..., None, :]) @ adjoint(vectors))


def eigh(matrices: Array, *, with_vectors: bool = True) -> tuple[Array, Array]:
    """Eigenvalues of a stack, in any order, and eigenvectors as columns."""
    count, n, _ = matrices.shape
    if compiled := dispatch.kernels_for(count, n, matrices, largest=48):
        values, rows = np.empty((count, n)), np.empty((count, n, n * with_vectors))
        dispatch.run(compiled.eigh, count, n, matrices, out=[values, rows])
        if np.isfinite(values).all() and np.abs(values).max() < 1e100:
            return values, adjoint(rows)
    if with_vectors:
        return np.linalg.eigh(matrices)
    return np.linalg.eigvalsh(matrices), matrices[..., :0]


def matrix_function(matrices: Array, function: Callable[[Array], Array]) -> Array:
    values, vectors = eigh(matrices)
    return compose(vectors, function(values))


@cache
def _layout(n: int) -> tuple[Array, Array, Array]:
    """Flat positions of the upper triangle, which are off the diagonal, and the way back."""
    rows, columns = np.triu_indices(n)
    source = np.empty((n, n), np.intp)
    source[rows, columns] = source[columns, rows] = np.arange(len(rows))
    return rows * n + columns, rows != columns, source


def to_triangle(matrices: Array, off_diagonal: float = 2**0.5) -> Array:
    """The upper triangle row by row, then any imaginary parts above the diagonal.

    The default weight keeps the Frobenius norm, and is pyRiemann's tangent order.
    """
    n = matrices.shape[-1]
    positions, strict, _ = _layout(n)
    upper = np.take(matrices.reshape(*matrices.shape[:-2], n * n), positions, axis=-1)
    values: Array = upper.real * np.where(strict, off_diagonal, 1.0)
    if np.iscomplexobj(matrices):
        return np.concatenate([values, upper.imag[..., strict] * off_diagonal], axis=-1)
    return values


def from_triangle(values: Array, n: int, off_diagonal: float = 2**0.5) -> Array:
    """Undo ``to_triangle``. The length of ``values`` tells real from complex."""
    positions, strict, source = _layout(n)
    real = values[..., : len(positions)] / np.where(strict, off_diagonal, 1.0)
    matrices: Array = np.take(real, source, axis=-1)
    if values.shape[-1] == len(positions):
        return matrices
    matrices = matrices.astype(complex)
    rows, columns = np.triu_indices(n, 1)
    matrices.imag[..., rows, columns] = values[..., len(positions) :] / off_diagonal
    matrices.imag[..., columns, rows] = -matrices.imag[..., rows, columns]
    return matrices


def asymmetries(matrices: Array) -> Array:
    """The largest |Xᵢⱼ − Xⱼᵢ*| / √|Xᵢᵢ·Xⱼⱼ| of each matrix, a measure free of units."""
    gaps = np.abs(matrices - adjoint(matrices))
    if not gaps.any():
        return np.zeros(matrices.shape[:-2])
    roots = np.sqrt(np.abs(diagonals(matrices)))
    scales = np.maximum(roots[..., :, None] * roots[..., None, :], gaps)
    return np.asarray((gaps / np.where(scales > 0, scales, 1.0)).max(axis=(-2, -1)))
