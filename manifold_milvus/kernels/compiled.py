"""Numba kernels that work on sixteen real matrices in lock step.

Each public kernel fills ``out[start:stop]``. A last, short group repeats its final matrix. Row
numbers are unsigned where that spares Numba's check for negative indices.

``a`` is a matrix with one lane for each of the sixteen, and ``t`` is its tridiagonal form.
"""

from typing import Any

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.kernels.jit import inlined_kernel, kernel
from manifold_milvus.kernels.lanes import (
    WIDTH,
    all_above,
    any_above,
    copysign,
    every,
    exponent,
    get,
    if_above,
    magnitude,
    mantissa,
    put,
    sqrt,
)

_EPSILON = 2.0**-52
_NOTHING = 1e-290
_MOST_SWEEPS = 40
# The rows of the scratch array that holds a tridiagonal matrix.
_DIAGONAL, _BESIDE, _WEIGHT, _WORK = range(4)


@kernel
def _scratch(rows: int, columns: int) -> Array:
    """Aligned to a cache line, so that no load straddles two."""
    space = np.empty(rows * columns * WIDTH + 8)
    skip = (-space.ctypes.data // 8) % 8
    return space[skip : skip + rows * columns * WIDTH].reshape(rows, columns, WIDTH)


@kernel
def _group(first: int, stop: int, rows: Array) -> Array:
    for lane in range(WIDTH):
        rows[lane] = min(first + lane, stop - 1)
    return rows


@kernel
def _gather(matrices: Array, rows: Array, a: Array) -> None:
    """The lower triangle of one matrix into each lane."""
    for i in range(len(a)):
        for j in range(i + 1):
            for lane in range(WIDTH):
                a[i, j, lane] = matrices[rows[lane], i, j]


@kernel
def _cholesky(a: Array) -> bool:
    """Factor the lower triangle in place, leaving reciprocals on the diagonal."""
    definite = True
    for i in range(len(a)):
        for j in range(i + 1):
            total = get(a, i, j)
            for k in range(j):
                total -= get(a, i, k) * get(a, j, k)
            if j < i:
                put(a, i, j, total * get(a, j, j))
            else:
                definite &= all_above(total, 0.0)
                put(a, i, i, 1.0 / sqrt(total))
    return definite


@kernel
def _whiten(factor: Array, a: Array) -> None:
    """A ← L⁻¹·A·L⁻ᵀ. Each solve needs only one triangle of the step before it."""
    n = len(a)
    for j in range(n):
        for i in range(j + 1):
            total = get(a, j, i)
            for k in range(i):
                total -= get(factor, i, k) * get(a, j, k)
            put(a, j, i, total * get(factor, i, i))
    for i in range(n):
        for j in range(i, n):
            total = get(a, j, i)
            for k in range(j):
                total -= get(factor, j, k) * get(a, i, k)
            total *= get(factor, j, j)
            put(a, i, j, total)
            put(a, j, i, total)


@kernel
def _tridiagonalize(a: Array, t: Array) -> None:
    """Householder reduction of the lower triangle. Row m of ``a`` is left holding reflector m."""
    n = len(a)
    for m in range(n - 1, 1, -1):
        squares = every(0.0)
        for k in range(m):
            squares += get(a, m, k) * get(a, m, k)
        last = get(a, m, m - 1)
        length = copysign(sqrt(squares), last)
        weight = if_above(squares, _NOTHING, 1.0 / (squares + last * length), 0.0)
        put(a, m, m - 1, last + length)
        put(t, _BESIDE, m - 1, 0.0 - length)
        put(t, _WEIGHT, m, weight)
        for i in range(m):
            own = get(a, m, i)
            total = get(a, i, i) * own
            for k in range(i):
                entry = get(a, i, k)
                total += entry * get(a, m, k)
                put(t, _WORK, k, get(t, _WORK, k) + entry * own)
            put(t, _WORK, i, total)
        along = every(0.0)
        for k in range(m):
            along += get(t, _WORK, k) * get(a, m, k)
        along *= 0.5 * weight
        for i in range(m):
            own = get(a, m, i)
            image = weight * (get(t, _WORK, i) - along * own)
            put(t, _WORK, i, image)
            for k in range(i + 1):
                put(a, i, k, get(a, i, k) - own * get(t, _WORK, k) - image * get(a, m, k))
    for i in range(n):
        put(t, _DIAGONAL, i, get(a, i, i))
    if n > 1:
        put(t, _BESIDE, 0, get(a, 1, 0))
    put(t, _BESIDE, n - 1, every(0.0))


@kernel
def _gather_reflectors(a: Array, t: Array, vectors: Array) -> None:
    """The basis in which the matrix is tridiagonal, one vector a row."""
    for i in range(len(a)):
        for k in range(len(a)):
            put(vectors, i, k, every(1.0 if i == k else 0.0))
    for m in range(2, len(a)):
        for i in range(m):
            along = every(0.0)
            for k in range(m):
                along += get(vectors, i, k) * get(a, m, k)
            along *= get(t, _WEIGHT, m)
            for k in range(m):
                put(vectors, i, k, get(vectors, i, k) - along * get(a, m, k))


@kernel
def _diagonalize(t: Array, vectors: Array) -> None:
    """QL sweeps until every lane has converged; one that does not gets NaN.

    The shift is explicit, because lanes cannot split their matrices at different places, and an
    implicit shift is lost at a zero beside the diagonal. ``vectors`` may have no columns.
    """
    n = t.shape[1]
    size = every(0.0)
    for i in range(n):
        row = magnitude(get(t, _DIAGONAL, i)) + magnitude(get(t, _BESIDE, i))
        size = if_above(row, size, row, size)
    # Distances sum a smooth function of the eigenvalues, which a dropped entry moves by its square.
    negligible = (1 if vectors.shape[1] else 256) * _EPSILON * size + 1e-140
    for top in range(n - 1):
        for _ in range(_MOST_SWEEPS):
            if not any_above(magnitude(get(t, _BESIDE, top)), negligible):
                break
            _sweep(t, vectors, top, negligible)
        residual = magnitude(get(t, _BESIDE, top))
        put(t, _DIAGONAL, top, if_above(residual, negligible, np.nan, get(t, _DIAGONAL, top)))


@kernel
def _sweep(t: Array, vectors: Array, top: int, negligible: Any) -> None:
    """A lane that has converged stays as it is, so no result depends on its neighbours."""
    coupling = get(t, _BESIDE, top)
    residual = magnitude(coupling)
    half_gap = 0.5 * (get(t, _DIAGONAL, top + 1) - get(t, _DIAGONAL, top))
    root = sqrt(half_gap * half_gap + coupling * coupling + _NOTHING)
    shift = get(t, _DIAGONAL, top) - coupling * coupling / (half_gap + copysign(root, half_gap))

    bottom = t.shape[1] - 1
    pivot, cosine, sine = get(t, _DIAGONAL, bottom) - shift, every(1.0), every(0.0)
    for i in range(bottom - 1, top - 1, -1):
        beside, diagonal = get(t, _BESIDE, i), get(t, _DIAGONAL, i) - shift
        carried, kept = cosine * beside, cosine * pivot
        squares = pivot * pivot + beside * beside
        length = sqrt(squares)
        _put_unless_done(t, _BESIDE, i + 1, sine * length, residual, negligible)
        inverse = length * (1.0 / squares)  # the division need not wait for the root
        sine = if_above(squares, _NOTHING, beside * inverse, 0.0)
        cosine = if_above(squares, _NOTHING, pivot * inverse, 1.0)
        pivot = cosine * diagonal - sine * carried
        settled = shift + kept + sine * (cosine * carried + sine * diagonal)
        _put_unless_done(t, _DIAGONAL, i + 1, settled, residual, negligible)
        turn = if_above(residual, negligible, sine, 0.0)
        keep = if_above(residual, negligible, cosine, 1.0)
        for k in range(vectors.shape[1]):
            upper, lower = get(vectors, i, k), get(vectors, i + 1, k)
            put(vectors, i, k, keep * upper - turn * lower)
            put(vectors, i + 1, k, turn * upper + keep * lower)
    _put_unless_done(t, _BESIDE, top, sine * pivot, residual, negligible)
    _put_unless_done(t, _DIAGONAL, top, shift + cosine * pivot, residual, negligible)


@inlined_kernel
def _put_unless_done(
    t: Array, row: int, column: int, value: Any, residual: Any, limit: Any
) -> None:
    put(t, row, column, if_above(residual, limit, value, get(t, row, column)))


@kernel
def _log1p(shift: Any) -> Any:
    """log(2ᵖ·m) = p·log 2 + 2·atanh((m − 1)/(m + 1)), with m near 1. The C library is scalar."""
    scaled = (1.0 + shift) * 2**0.5
    power, near_one = exponent(scaled), mantissa(scaled) * 0.5**0.5
    excess = if_above(magnitude(power), 0.5, near_one - 1.0, shift)
    ratio = excess / (2.0 + excess)
    series = every(0.0)
    for odd in range(21, 0, -2):
        series = series * (ratio * ratio) + 2.0 / odd
    return power * np.log(2.0) + ratio * series


@kernel
def _log_norm(t: Array, spread: float) -> Any:
    """‖log1p‖ of the diagonal, or NaN if its values are too far apart or too large to trust."""
    total, low, high = every(0.0), every(np.inf), every(0.0)
    for i in range(t.shape[1]):
        shift = get(t, _DIAGONAL, i)
        low = if_above(shift, low, low, shift)
        high = if_above(shift, high, shift, high)
        log = _log1p(shift)
        total += log * log + 0.0 * shift  # the second term carries a NaN along
    total = if_above(high, 1e100, np.nan, total)
    return if_above((1.0 + low) * spread, 1.0 + high, sqrt(total), np.nan)


@kernel
def relative_log_norms(
    start: int,
    stop: int,
    x: Array,
    x_rows: Array,
    y: Array,
    y_rows: Array,
    spread: float,
    out: Array,
    shifts: Array,
) -> None:
    """‖log eig(X⁻¹Y)‖ of each pair, or NaN where the eigenvalues exceed the trusted ``spread``.

    ``shifts`` gets the eigenvalues less 1, unless it has no columns.
    """
    n = x.shape[1]
    base, factor, a = _scratch(n, n), _scratch(n, n), _scratch(n, n)
    t, no_vectors = _scratch(4, n), _scratch(n, 0)
    left, right = np.empty(WIDTH, np.uintp), np.empty(WIDTH, np.uintp)
    factored = -1  # the row whose factor fills every lane, if one does
    for first in range(start, stop, WIDTH):
        shared = x_rows[first]  # the row of x in every lane, or −1 if they differ
        for lane in range(WIDTH):
            pair = min(first + lane, stop - 1)
            left[lane], right[lane] = x_rows[pair], y_rows[pair]
            shared = shared if x_rows[pair] == shared else -1
        if shared < 0 or shared != factored:
            _gather(x, left, base)
            for i in range(n):
                for j in range(i + 1):
                    put(factor, i, j, get(base, i, j))
            _cholesky(factor)
            factored = shared
        # Y − X keeps the digits that tell close matrices apart.
        _gather(y, right, a)
        for i in range(n):
            for j in range(i + 1):
                put(a, i, j, get(a, i, j) - get(base, i, j))
        _whiten(factor, a)
        _tridiagonalize(a, t)
        _diagonalize(t, no_vectors)
        put(t, _WORK, 0, _log_norm(t, spread))
        for lane in range(min(WIDTH, stop - first)):
            out[first + lane] = t[_WORK, 0, lane]
            for i in range(shifts.shape[1]):
                shifts[first + lane, i] = t[_DIAGONAL, i, lane]


@kernel
def eigh(start: int, stop: int, matrices: Array, values: Array, out: Array) -> None:
    """Unordered eigenvalues, and in ``out`` eigenvectors as rows, unless it has no columns."""
    n, columns = matrices.shape[1], out.shape[2]
    a, t, vectors = _scratch(n, n), _scratch(4, n), _scratch(n, columns)
    rows = np.empty(WIDTH, np.uintp)
    for first in range(start, stop, WIDTH):
        _gather(matrices, _group(first, stop, rows), a)
        _tridiagonalize(a, t)
        if columns:
            _gather_reflectors(a, t, vectors)
        _diagonalize(t, vectors)
        for lane in range(min(WIDTH, stop - first)):
            for i in range(n):
                values[first + lane, i] = t[_DIAGONAL, i, lane]
                for k in range(columns):
                    out[first + lane, i, k] = vectors[i, k, lane]


@kernel
def cross_products(
    start: int, stop: int, x: Array, x_rows: Array, y: Array, y_rows: Array, out: Array
) -> None:
    """XᵀY of each pair, without a copy of either."""
    for pair in range(start, stop):
        np.dot(x[x_rows[pair]].T, y[y_rows[pair]], out[pair])


@kernel
def check(
    start: int,
    stop: int,
    matrices: Array,
    asymmetry: float,
    margin: float,
    floor: float,
    out: Array,
) -> None:
    """Clear ``out`` for a group unless all are symmetric, definite and above ``floor``."""
    n = matrices.shape[1]
    a, rows = _scratch(n, n), np.empty(WIDTH, np.uintp)
    for first in range(start, stop, WIDTH):
        _gather(matrices, _group(first, stop, rows), a)
        for i in range(n):
            for j in range(i):
                for lane in range(WIDTH):
                    a[j, i, lane] = matrices[rows[lane], j, i]
        fine = True
        for i in range(n):
            variance = get(a, i, i)
            fine &= all_above(variance, floor)
            for j in range(i):
                gap = get(a, i, j) - get(a, j, i)
                fine &= all_above(asymmetry**2 * variance * get(a, j, j), gap * gap)
                put(a, i, j, get(a, i, j) - 0.5 * gap)
            put(a, i, i, variance * (1 - margin))
        if not (fine and _cholesky(a)):
            out[0] = False


@kernel
def all_symmetric(matrices: Array) -> bool:
    count, n, _ = matrices.shape
    for row in range(count):
        for i in range(n):
            for j in range(i):
                if matrices[row, i, j] != matrices[row, j, i]:
                    return False
    return True


@kernel
def relative_logs(
    start: int, stop: int, whitener: Array, base: Array, y: Array, spread: float, out: Array
) -> None:
    """log(I + W(Y − B)Wᵀ) of each Y, or NaN where the eigenvalues exceed the trusted ``spread``."""
    n = len(base)
    a, half, t, vectors = _scratch(n, n), _scratch(n, n), _scratch(4, n), _scratch(n, n)
    rows = np.empty(WIDTH, np.uintp)
    for first in range(start, stop, WIDTH):
        _gather(y, _group(first, stop, rows), a)
        for i in range(n):
            for j in range(i + 1):
                step = get(a, i, j) - base[i, j]
                put(a, i, j, step)
                put(a, j, i, step)

        # A ← W·A·Wᵀ, in two products.
        for i in range(n):
            for j in range(n):
                total = every(0.0)
                for k in range(n):
                    total += whitener[i, k] * get(a, j, k)
                put(half, i, j, total)
        for i in range(n):
            for j in range(i + 1):
                total = every(0.0)
                for k in range(n):
                    total += get(half, i, k) * whitener[j, k]
                put(a, i, j, total)

        _tridiagonalize(a, t)
        _gather_reflectors(a, t, vectors)
        _diagonalize(t, vectors)

        # Vᵀ·log(I + Λ)·V, again in two.
        nan_if_untrusted = 0.0 * _log_norm(t, spread)
        for k in range(n):
            log = _log1p(get(t, _DIAGONAL, k)) + nan_if_untrusted
            for i in range(n):
                put(half, i, k, log * get(vectors, k, i))
        for i in range(n):
            for j in range(i + 1):
                total = every(0.0)
                for k in range(n):
                    total += get(half, i, k) * get(vectors, k, j)
                put(a, i, j, total)
                for lane in range(min(WIDTH, stop - first)):
                    out[first + lane, i, j] = out[first + lane, j, i] = a[i, j, lane]
