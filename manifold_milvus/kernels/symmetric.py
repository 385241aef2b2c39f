"""Stacks of symmetric or Hermitian matrices, shape (..., n, n)."""

from collections.abc import Callable
from functools import cache

import numpy as np

from manifold_milvus.arrays import Array, sum_of_squares
from manifold_milvus.kernels import dispatch


def adjoint(matrices: Array) -> Array:
    transposed = matrices.swapaxes(-1, -2)
    return transposed.conj() if matrices.dtype.kind == "c" else transposed


def symmetrize(matrices: Array) -> Array:
    """(X + Xᴴ)/2, which may be ``matrices`` itself."""
    is_real_stack = matrices.ndim == 3 and dispatch.suits(matrices)
    if is_real_stack and dispatch.call(dispatch.compiled().all_symmetric, matrices):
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
    if not dispatch.suits(matrices, largest=48):
        if with_vectors:
            return np.linalg.eigh(matrices)
        return np.linalg.eigvalsh(matrices), matrices[..., :0]
    width = n if with_vectors else 0
    values, rows = np.empty((count, n)), np.empty((count, n, width))
    seconds = dispatch.eigen_seconds(n)
    dispatch.run(dispatch.compiled().eigh, count, seconds, matrices, out=(values, rows))
    vectors = rows.swapaxes(1, 2) if with_vectors else rows
    if not sum_of_squares(values) < 1e200:  # the kernel's squares overflow sooner than LAPACK's
        redo = ~(np.abs(values) < 1e100).all(axis=1)
        values[redo], found = np.linalg.eigh(matrices[redo])
        vectors[redo] = found[..., :width]
    return values, vectors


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


@cache
def _weights(n: int, off_diagonal: float) -> Array:
    return np.where(_layout(n)[1], off_diagonal, 1.0)


def to_triangle(matrices: Array, off_diagonal: float = 2**0.5) -> Array:
    """The upper triangle row by row, then any imaginary parts above the diagonal.

    The default weight keeps the Frobenius norm, and is pyRiemann's tangent order.
    """
    n = matrices.shape[-1]
    positions, strict, _ = _layout(n)
    upper = matrices.reshape(*matrices.shape[:-2], n * n).take(positions, axis=-1)
    values: Array = upper.real * _weights(n, off_diagonal)
    if matrices.dtype.kind == "c":
        return np.concatenate([values, upper.imag[..., strict] * off_diagonal], axis=-1)
    return values


def from_triangle(values: Array, n: int, off_diagonal: float = 2**0.5) -> Array:
    """Undo ``to_triangle``. The length of ``values`` tells real from complex."""
    positions, _, source = _layout(n)
    real = values[..., : len(positions)] / _weights(n, off_diagonal)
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
