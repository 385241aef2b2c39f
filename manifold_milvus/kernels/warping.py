"""Elastic matching of closed curves, given as n complex steps of unit total norm."""

from functools import cache

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.kernels import dispatch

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


def elastic_matches(x: Array, y: Array) -> tuple[Array, Array]:
    """The best inner product found over rotations, starting points and warps, for each pair.

    With it comes y so moved, on x's steps. The search starts from the best rigid fits.
    """
    overlaps = rigid_overlaps(x, y)
    sizes = np.abs(overlaps)
    peaks = (sizes >= np.roll(sizes, 1, -1)) & (sizes >= np.roll(sizes, -1, -1))
    merits = sizes + 2 * peaks  # sizes are at most 1, so every peak comes first
    starts = np.argsort(-merits, axis=-1)[:, :_STARTS]
    turns = np.exp(-1j * np.angle(np.take_along_axis(overlaps, starts, -1)))
    cosines, moved = np.zeros(len(x)), np.zeros(x.shape, complex)
    inputs = x, y, starts, turns, _ROUNDS, _MOVES, _cell_weights()
    dispatch.run(
        dispatch.compiled("warps").match,
        len(x),
        3e-8 * x.shape[1] ** 2,
        *inputs,
        out=(cosines, moved),
    )
    return cosines, moved


@cache
def _cell_weights() -> Array:
    """For each move, the weight in the inner product of each pair of steps that it crosses."""
    weights = np.zeros((len(_MOVES), _MOVES.max(), _MOVES.max()))
    for move, (rows, columns) in enumerate(_MOVES):
        i, j = np.ogrid[:rows, :columns]
        shares = np.minimum((i + 1) / rows, (j + 1) / columns) - np.maximum(i / rows, j / columns)
        weights[move, :rows, :columns] = shares.clip(0) * (rows * columns) ** 0.5
    return weights
