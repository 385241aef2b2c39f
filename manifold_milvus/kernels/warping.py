"""Elastic matching of closed curves, given as n complex steps of unit total norm."""

from functools import cache

import numpy as np

from manifold_milvus.arrays import Array

# The slopes that a warp may take, as steps along the first and the second curve.
_MOVES = np.array([(1, 1), (1, 2), (2, 1), (2, 3), (3, 2), (1, 3), (3, 1)])
_STARTS = 3
_ROUNDS = 3


def rigid_overlaps(x: Array, y: Array) -> Array:
    """Σₜ x̄[t]·y[t + s] for every shift s. Its size is the cosine at the best rotation."""
    return np.fft.ifft(np.fft.fft(x).conj() * np.fft.fft(y))


def rolled(curves: Array, shifts: Array) -> Array:
    n = curves.shape[-1]
    return np.take_along_axis(curves, (np.arange(n) + shifts[:, None]) % n, axis=-1)


def elastic_cosines(x: Array, y: Array) -> Array:
    """The best inner product found over rotations, starting points and warps, for each pair.

    From each of the best rigid fits, a warp by dynamic programming alternates with a rotation.
    Each round restarts from the middle of the last warp, which frees the starting point.
    """
    overlaps = rigid_overlaps(x, y)
    sizes = np.abs(overlaps)
    peaks = (sizes >= np.roll(sizes, 1, -1)) & (sizes >= np.roll(sizes, -1, -1))
    best: Array = sizes.max(axis=-1)
    for shifts in np.argsort(-sizes * peaks, axis=-1)[:, :_STARTS].T:
        first, second = x, rolled(y, shifts)
        overlap = overlaps[np.arange(len(x)), shifts]
        for _ in range(_ROUNDS):
            second = second * np.exp(-1j * np.angle(overlap))[:, None]
            overlap, middle = _best_warp(first, second)
            best = np.maximum(best, np.abs(overlap))
            first, second = rolled(first, middle[0]), rolled(second, middle[1])
    return best


@cache
def _cells(rows: int, columns: int) -> list[tuple[int, int, float]]:
    """The pairs of steps that one move crosses, each with its weight in the inner product."""
    shares = {
        (i, j): min((i + 1) / rows, (j + 1) / columns) - max(i / rows, j / columns)
        for i in range(rows)
        for j in range(columns)
    }
    return [
        (i, j, share * (rows * columns) ** 0.5) for (i, j), share in shares.items() if share > 0
    ]


def _best_warp(x: Array, y: Array) -> tuple[Array, Array]:
    """The complex inner product along the warp with the largest real one, and its middle node."""
    count, n = x.shape
    first, second = x.conj().T, y.T
    products = np.ascontiguousarray((first[:, None] * second).real)
    totals = np.full((n + 1, n + 1, count), -np.inf)
    totals[0, 0] = 0
    choices = np.zeros(totals.shape, np.int8)
    for end in range(1, n + 1):
        for move, (rows, columns) in enumerate(_MOVES.tolist()):
            if rows > end:
                continue
            start, width = end - rows, n + 1 - columns
            trial = totals[start, :width].copy()
            for i, j, weight in _cells(rows, columns):
                trial += weight * products[start + i, j : j + width]
            np.putmask(choices[end, columns:], trial > totals[end, columns:], move)
            np.maximum(totals[end, columns:], trial, out=totals[end, columns:])

    node, middle = np.full((2, count), n), np.zeros((2, count), int)
    overlap, pairs = np.zeros(count, complex), np.arange(count)
    while (going := node[0] > 0).any():
        moves = choices[node[0], node[1], pairs]
        node -= _MOVES[moves].T * going
        middle = np.where(node[0] >= n // 2, node, middle)
        for move in np.unique(moves[going]):
            took = np.flatnonzero(going & (moves == move))
            for i, j, weight in _cells(*_MOVES[move].tolist()):
                overlap[took] += (
                    weight * first[node[0, took] + i, took] * second[node[1, took] + j, took]
                )
    return overlap, middle
