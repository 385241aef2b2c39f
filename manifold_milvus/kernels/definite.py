"""Logarithms of one positive-definite matrix relative to another.

Whitening the difference, L⁻¹(Y − X)L⁻ᴴ with X = LLᴴ, keeps tiny distances accurate. It loses
eigenvalues far below the largest, so those pairs are redone from the other side
or, past that, by an SVD of L⁻¹·chol(Y).
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.linalg import lapack

from manifold_milvus.arrays import Array, blocks, norms, sum_of_squares
from manifold_milvus.errors import ConvergenceError
from manifold_milvus.kernels import dispatch
from manifold_milvus.kernels.symmetric import adjoint, compose, eigh

# A value this far below the largest keeps about eleven digits.
TRUSTED_SPREAD = 1e5
_NO_SHIFTS = np.empty((0, 0))


def are_definite(matrices: Array, margin: float) -> Array:
    """Which matrices, scaled to a unit diagonal, have every eigenvalue above ``margin``."""
    lowered = matrices * (1 - margin * np.eye(matrices.shape[-1]))
    try:
        np.linalg.cholesky(lowered)
    except np.linalg.LinAlgError:
        cholesky = lapack.get_lapack_funcs("potrf", (lowered,))
        return np.array([cholesky(matrix, lower=True)[1] == 0 for matrix in lowered])
    return np.ones(len(matrices), bool)


def quickly_cleared(matrices: Array, asymmetry: float, margin: float, floor: float) -> bool:
    """Whether a compiled pass finds all matrices symmetric and definite. False decides nothing."""
    if not dispatch.suits(matrices, largest=64):
        return False
    cleared = np.array([True])
    seconds = dispatch.eigen_seconds(matrices.shape[-1]) / 4
    inputs = matrices, asymmetry, margin, floor
    dispatch.run(dispatch.compiled().check, len(matrices), seconds, *inputs, out=(cleared,))
    return bool(cleared[0])


def inverse_cholesky(matrices: Array) -> Array:
    factors = np.linalg.cholesky(matrices)
    # Rows of unit length keep the pivoting independent of each channel's unit.
    lengths = norms(factors)
    return np.tril(np.linalg.inv(factors / lengths[..., :, None])) / lengths[..., None, :]


def cholesky_frame(matrix: Array) -> tuple[Array, Array]:
    """L and the unitary Q with X^½ = L·Qᴴ, for one matrix whose channels may differ in scale."""
    factor = np.linalg.cholesky(matrix)
    left, values, right = np.linalg.svd(factor)
    if values[0] > TRUSTED_SPREAD * values[-1]:
        left, _, right = _jacobi_svd(factor)
    return factor, left @ right


def relative_logs(base: Array, matrices: Array) -> Array:
    """log(B^−½ X B^−½) for one base B and a stack of X."""
    rotation, triangular, whitener = _whitening(base.tobytes(), base.dtype, len(base))
    if dispatch.suits(matrices, largest=48):
        logs = np.empty(matrices.shape)
        seconds = 4 * dispatch.eigen_seconds(len(base))
        inputs = whitener, base, matrices, TRUSTED_SPREAD
        dispatch.run(dispatch.compiled().relative_logs, len(logs), seconds, *inputs, out=(logs,))
        untrusted = np.isnan(logs[:, 0, 0])
    else:
        shifts, vectors = eigh(whitener @ (matrices - base) @ adjoint(whitener))
        logs, untrusted = _log1p(shifts)
        logs = compose(vectors, logs)
    if np.count_nonzero(untrusted):
        # Rotating first would mix rows of very different size.
        factors = triangular @ np.linalg.cholesky(matrices[untrusted])
        logs[untrusted] = rotation @ gram_logs(factors) @ adjoint(rotation)
    return logs


@lru_cache(maxsize=8)
def _whitening(base: bytes, dtype: np.dtype[Any], n: int) -> tuple[Array, Array, Array]:
    """Q, L⁻¹ and their product. Every search of a collection starts from the same pole."""
    matrix = np.frombuffer(base, dtype).reshape(n, n)
    rotation, triangular = cholesky_frame(matrix)[1], inverse_cholesky(matrix)
    return rotation, triangular, rotation @ triangular


def relative_log_norms(x: Array, x_rows: Array, y: Array, y_rows: Array) -> Array:
    """‖log eig(X⁻¹Y)‖ for the pairs ``x[x_rows]``, ``y[y_rows]``."""
    count, n = len(x_rows), x.shape[-1]
    result = np.empty(count)
    if dispatch.suits(x):
        kernel, seconds = dispatch.compiled().relative_log_norms, dispatch.eigen_seconds(n)
        dispatch.run(
            kernel, count, seconds, x, x_rows, y, y_rows, TRUSTED_SPREAD, out=(result, _NO_SHIFTS)
        )
        if not math.isnan(sum_of_squares(result)):
            return result
        rough = np.flatnonzero(np.isnan(result))
        for block in blocks(len(rough), 8 * n):
            result[rough[block]] = _from_both_sides(
                x, x_rows[rough[block]], y, y_rows[rough[block]]
            )
    else:
        for block in blocks(count, n * n):
            distinct, position = np.unique(x_rows[block], return_inverse=True)
            whiteners = inverse_cholesky(x[distinct])[position]
            steps = whiteners @ (y[y_rows[block]] - x[x_rows[block]]) @ adjoint(whiteners)
            logs, untrusted = _log1p(np.linalg.eigvalsh(steps))
            result[block] = np.where(untrusted, np.nan, norms(logs))
    (unsettled,) = np.isnan(result).nonzero()
    for block in blocks(len(unsettled), n * n):
        redo = unsettled[block]
        factors = inverse_cholesky(x[x_rows[redo]]) @ np.linalg.cholesky(y[y_rows[redo]])
        result[redo] = norms(gram_logs(factors), (-2, -1))
    return result


def _from_both_sides(x: Array, x_rows: Array, y: Array, y_rows: Array) -> Array:
    """Large eigenvalues from X⁻¹Y and small ones from Y⁻¹X, which squares the trusted spread."""
    kernel = dispatch.compiled().relative_log_norms
    count, n = len(x_rows), x.shape[-1]
    unused, shifts = np.empty(count), np.empty((2, count, n))
    for pairs, out in zip([(x, x_rows, y, y_rows), (y, y_rows, x, x_rows)], shifts, strict=True):
        dispatch.run(kernel, count, dispatch.eigen_seconds(n), *pairs, 0.0, out=(unused, out))
    values = 1 + np.sort(shifts[0])
    inverses = 1 + np.sort(shifts[1])[:, ::-1]  # each beside the value that it inverts
    high, low = np.maximum(values[:, -1:], 1), np.maximum(inverses[:, :1], 1)
    with np.errstate(all="ignore"):
        # The norm ignores signs, so an inverse stands for its value.
        logs = np.log(np.where(values / high >= inverses / low, values, inverses))
        return np.where((high * low < TRUSTED_SPREAD**2)[:, 0], norms(logs), np.nan)


def matrix_logs(matrices: Array) -> Array:
    """By eigenvalues where they are all trusted, and otherwise by an SVD of the Cholesky factor."""
    values, vectors = eigh(matrices)
    untrusted = ~(values.min(axis=-1) * TRUSTED_SPREAD > values.max(axis=-1))
    logs = compose(vectors, np.log(np.where(untrusted[:, None], 1, values)))
    if untrusted.any():
        logs[untrusted] = gram_logs(np.linalg.cholesky(matrices[untrusted]))
    return logs


def _log1p(shifts: Array) -> tuple[Array, Array]:
    """The logs, and which rows of them must not be used."""
    low, high = shifts.min(axis=-1), shifts.max(axis=-1)
    untrusted = (1 + low) * TRUSTED_SPREAD <= np.maximum(1 + high, 1)
    return np.log1p(np.where(untrusted[:, None], 0, shifts)), untrusted


def gram_logs(factors: Array) -> Array:
    """log(FFᴴ) for a stack of F."""
    left, values, _ = np.linalg.svd(factors)
    graded = values[:, 0] > TRUSTED_SPREAD * values[:, -1]
    logs = compose(left, 2 * np.log(np.where(graded[:, None], 1.0, values)))
    for row in np.flatnonzero(graded):
        vectors, singular, _ = _jacobi_svd(factors[row])
        logs[row] = compose(vectors, 2 * np.log(singular))
    return logs


def _jacobi_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """U, σ, Vᴴ with small relative error in every σ, however rows and columns are scaled.

    SciPy wraps the real routine only. A complex matrix goes through its real form, and each
    singular triple then comes back twice at half weight, which leaves U·f(σ)·Vᴴ unchanged.
    """
    if np.iscomplexobj(matrix):
        n = len(matrix)
        left, values, right = _jacobi_svd(
            np.block([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])
        )
        half = 0.5**0.5
        return (left[:n] + 1j * left[n:]) * half, values, (right[:, :n] - 1j * right[:, n:]) * half
    values, left, right, work, _, failure = lapack.dgejsv(matrix, joba=2, jobr=0, jobp=0)
    if failure:
        raise ConvergenceError(f"the Jacobi SVD failed (LAPACK code {failure})")
    return left, values * (work[0] / work[1]), right.T
