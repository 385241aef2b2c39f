"""Histograms and time warps as points of ``Sphere``, where the arc is the Fisher–Rao distance."""

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array
from manifold_milvus.descriptors.inputs import finite_items
from manifold_milvus.manifolds.validation import refuse


def histogram_to_sphere(counts: ArrayLike) -> Array:
    """Points of ``Sphere``: the square roots of the shares of (..., bins) counts, none negative.

    Examples
    --------
    >>> histogram_to_sphere([9, 16, 0]).round(3).tolist()
    [0.6, 0.8, 0.0]
    """
    values = finite_items(counts, ("bins",))
    return _root_shares(values, "has a negative count", "is an empty histogram")


def warp_to_sphere(warps: ArrayLike) -> Array:
    """Points of ``Sphere``, shape (..., times − 1): the square-root slopes of time warps.

    A warp is given by its rising values at even steps, shape (..., times).

    Examples
    --------
    >>> warp_to_sphere([0, 0, 0, 0.5, 1]).round(3).tolist()
    [0.0, 0.0, 0.707, 0.707]
    """
    values = finite_items(warps, ("times",))
    steps = np.diff(values)
    # Interpolation leaves dips at rounding level in a flat stretch.
    steps[np.abs(steps) <= 4 * np.spacing(np.abs(values[..., 1:]))] = 0
    return _root_shares(steps, "runs backwards, and a warp never does", "never advances")


def _root_shares(masses: Array, if_negative: str, if_empty: str) -> Array:
    totals = masses.sum(axis=-1, keepdims=True)
    refuse((masses < 0).any(axis=-1).reshape(-1), f"{if_negative}; mend or drop it")
    refuse(totals.reshape(-1) == 0, f"{if_empty}; drop it")
    return np.asarray(np.sqrt(masses / totals))
