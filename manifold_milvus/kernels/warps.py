"""The compiled search for the warp between two closed curves. Only ``warping`` imports this."""

import math

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.kernels.jit import kernel


@kernel
def _fill(x: Array, y: Array, moves: Array, weights: Array, products: Array, totals: Array) -> None:
    """``totals[i, j]`` is the best real inner product of the first i and j steps."""
    n, steepest = len(x), weights.shape[1]
    trial = np.empty(n + 1)
    real, imaginary = y.real.copy(), y.imag.copy()
    for i in range(n):
        row = products[i]
        for j in range(n):
            row[j] = x[i].real * real[j] + x[i].imag * imaginary[j]
    totals[:] = -np.inf
    totals[0, 0] = 0
    for end in range(1, n + 1):
        # No path from corner to corner leaves the band that the steepest slopes span.
        remaining = n - end
        low = max(math.ceil(end / steepest), n - steepest * remaining)
        high = min(steepest * end, n - math.ceil(remaining / steepest)) + 1
        for move in range(len(moves)):
            rows, columns = moves[move, 0], moves[move, 1]
            first = max(low, columns)
            if rows > end or first >= high:
                continue
            width = high - first
            before = totals[end - rows, first - columns :]
            for j in range(width):
                trial[j] = before[j]
            for i in range(rows):
                for offset in range(columns):
                    weight = weights[move, i, offset]
                    if weight > 0:
                        crossed = products[end - rows + i, first - columns + offset :]
                        for j in range(width):
                            trial[j] += weight * crossed[j]
            best = totals[end, first:]
            for j in range(width):
                best[j] = trial[j] if trial[j] > best[j] else best[j]


@kernel
def _trace(
    y: Array, moves: Array, weights: Array, products: Array, totals: Array, side: int, warped: Array
) -> tuple[int, int]:
    """Put y along the best warp into ``warped``, and return the node halfway along one ``side``."""
    row = column = middle_row = middle_column = len(y)
    warped[:] = 0
    while row > 0:
        best, chosen = -np.inf, 0
        for move in range(len(moves)):
            top, left = row - moves[move, 0], column - moves[move, 1]
            if top >= 0 and left >= 0:
                total = totals[top, left]
                for i in range(row - top):
                    for j in range(column - left):
                        total += weights[move, i, j] * products[top + i, left + j]
                if total > best:
                    best, chosen = total, move
        rows, columns = moves[chosen, 0], moves[chosen, 1]
        row, column = row - rows, column - columns
        for i in range(rows):
            for j in range(columns):
                warped[row + i] += weights[chosen, i, j] * y[column + j]
        if (column if side else row) >= len(y) // 2:
            middle_row, middle_column = row, column
    return middle_row, middle_column


@kernel
def match(
    start: int,
    stop: int,
    x: Array,
    y: Array,
    shifts: Array,
    turns: Array,
    rounds: int,
    moves: Array,
    weights: Array,
    cosines: Array,
    moved: Array,
) -> None:
    """From each start, a warp by dynamic programming alternates with a rotation.

    Each round restarts from the middle of the last warp, which frees the starting point.
    """
    n = x.shape[1]
    products, totals = np.empty((n, n)), np.empty((n + 1, n + 1))
    first, second, warped = np.empty(n, x.dtype), np.empty(n, x.dtype), np.empty(n, x.dtype)
    for pair in range(start, stop):
        for trial in range(2 * shifts.shape[1]):
            # A warp keeps the first node of one curve fixed, so each curve takes its turn.
            shift, turn = shifts[pair, trial // 2], turns[pair, trial // 2]
            x_start, y_start = (0, shift) if trial % 2 == 0 else (n - shift, 0)
            for _ in range(rounds):
                for step in range(n):
                    first[step] = x[pair, (x_start + step) % n]
                    second[step] = turn * y[pair, (y_start + step) % n]
                _fill(first, second, moves, weights, products, totals)
                middle = _trace(second, moves, weights, products, totals, trial % 2, warped)
                overlap = 0j
                for step in range(n):
                    overlap += first[step].conjugate() * warped[step]
                size = abs(overlap)
                correction = overlap.conjugate() / size if size else 1 + 0j
                if size > cosines[pair]:
                    cosines[pair] = size
                    for step in range(n):
                        moved[pair, (x_start + step) % n] = correction * warped[step]
                turn *= correction
                x_start, y_start = x_start + middle[0], y_start + middle[1]
