"""Closed outlines as points of ``Elastic``."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array
from manifold_milvus.descriptors.inputs import finite_items
from manifold_milvus.errors import InvalidInputError, InvalidPointError
from manifold_milvus.manifolds.validation import refuse


def elastic_shape(outlines: Any, n_points: int = 64) -> Array:
    """Points of ``Elastic``, shape (..., n_points, 2), from closed (..., vertices, 2) outlines.

    Each is traced anticlockwise at even speed from the vertex furthest from its centre, so it does
    not matter where, in which direction or how densely it was digitised. The point is its
    square-root velocity. Outlines in a list may differ in their number of vertices.

    Examples
    --------
    >>> elastic_shape([(0, 0), (2, 0), (2, 1), (0, 1)], n_points=32).shape
    (32, 2)
    """
    is_list = isinstance(outlines, list | tuple) or getattr(outlines, "dtype", None) == "O"
    is_ragged = is_list and len({np.shape(outline) for outline in outlines}) > 1
    if is_ragged and np.ndim(outlines[0]) == 2:
        return np.array([_of_row(row, outline, n_points) for row, outline in enumerate(outlines)])
    values = finite_items(outlines, ("vertices", "2"))
    if values.shape[-1] != 2 or values.shape[-2] < 3 or n_points < 4:
        raise InvalidInputError(
            f"expected outlines of shape (..., 3 or more, 2) and n_points of 4 or more, "
            f"got {values.shape} and {n_points}"
        )
    curves = (values[..., 0] + 1j * values[..., 1]).reshape(-1, values.shape[-2])
    refuse((curves == curves[:, :1]).all(axis=-1), "is a single point, not an outline; drop it")
    steps = np.diff([_evenly(curve, n_points) for curve in curves]).reshape(-1, n_points)
    speeds = np.abs(steps)
    roots = np.sqrt(speeds / speeds.sum(axis=-1, keepdims=True)) * np.exp(1j * np.angle(steps))
    return np.stack([roots.real, roots.imag], axis=-1).reshape(*values.shape[:-2], n_points, 2)


def elastic_outline(points: ArrayLike) -> Array:
    """The way back from points of ``Elastic``: centred outlines of unit length, for drawing.

    They have the shape (..., n_points + 1, 2), since the last vertex closes the curve.

    Examples
    --------
    >>> elastic_outline(elastic_shape([(0, 0), (2, 0), (2, 1), (0, 1)], n_points=32)).shape
    (33, 2)
    """
    roots = finite_items(points, ("n_points", "2"))
    if roots.shape[-1] != 2:
        raise InvalidInputError(f"expected shape (..., n_points, 2), got {roots.shape}")
    ends = np.cumsum(roots * np.linalg.norm(roots, axis=-1, keepdims=True), axis=-2)
    vertices = np.concatenate([np.zeros_like(ends[..., :1, :]), ends], axis=-2)
    return np.asarray(vertices - ends.mean(axis=-2, keepdims=True))


def _of_row(row: int, outline: ArrayLike, n_points: int) -> Array:
    try:
        return elastic_shape(np.asarray(outline), n_points)
    except InvalidInputError as error:
        raise InvalidPointError(row, getattr(error, "problem", f"is no outline: {error}")) from None


def _evenly(curve: Array, n_points: int) -> Array:
    """``n_points`` + 1 vertices at even arc length, the last equal to the first."""
    following = np.roll(curve, -1)
    curve = curve - np.average((curve + following) / 2, weights=np.abs(following - curve))
    if np.sum(curve.conj() * np.roll(curve, -1)).imag < 0:
        curve = curve[::-1]
    curve = np.roll(curve, -int(np.abs(curve).argmax()))
    closed = np.append(curve, curve[0])
    travelled = np.append(0, np.abs(np.diff(closed)).cumsum())
    return np.asarray(np.interp(np.linspace(0, travelled[-1], n_points + 1), travelled, closed))
