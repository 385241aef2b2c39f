"""Region covariances of images (Tuzel, Porikli and Meer 2006)."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import correlate1d

from manifold_milvus.arrays import Array
from manifold_milvus.descriptors.inputs import finite_items
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.kernels.symmetric import diagonals, from_triangle
from manifold_milvus.manifolds.validation import refuse


def texture_features(image: ArrayLike) -> Array:
    """I, |Ix|, |Iy|, |Ixx| and |Iyy| of grey (..., height, width) images, along a new last axis.

    Examples
    --------
    >>> texture_features(np.eye(8)).shape
    (8, 8, 5)
    """
    grey = finite_items(image, ("height", "width"))
    derivatives = [
        np.abs(correlate1d(grey, stencil, axis=axis, mode="nearest"))
        for stencil in ([-1, 0, 1], [-1, 2, -1])
        for axis in (-1, -2)
    ]
    return np.stack([grey, *derivatives], axis=-1)


def random_windows(
    shape: tuple[int, ...], count: int, sides: tuple[int, int] = (16, 128), seed: int = 0
) -> Array:
    """Square windows inside an image of ``shape``, as rows of (top, left, height, width).

    ``sides`` are the shortest and the longest side.

    Examples
    --------
    >>> random_windows((64, 64), 3, sides=(8, 32)).shape
    (3, 4)
    """
    smallest, largest = sides[0], min(sides[1], *shape[:2])
    if not 2 <= smallest <= largest:
        raise InvalidInputError(f"no window with a side in {sides} fits into {shape[:2]}")
    random = np.random.default_rng(seed)
    side = random.integers(smallest, largest + 1, count)
    top, left = (random.integers(0, length - side + 1) for length in shape[:2])
    return np.column_stack([top, left, side, side])


def region_covariances(features: ArrayLike, windows: ArrayLike, ridge: float = 0) -> Array:
    """Points of ``SPD``, shape (..., windows, d, d): the covariance of features in each window.

    ``features``, such as ``texture_features``, have the shape (..., height, width, d), and
    ``windows`` are rows of (top, left, height, width).

    Integral images make a window's cost independent of its size. A flat window is singular: add
    ``ridge`` to the diagonal, in the features' squared units, or give ``SPD`` a shrinkage.

    Examples
    --------
    >>> features = texture_features(np.random.default_rng(0).random((64, 64)))
    >>> region_covariances(features, [(0, 0, 32, 32), (8, 8, 16, 40)]).shape
    (2, 5, 5)
    """
    values = finite_items(features, ("height", "width", "features"))
    top, left, bottom, right = _corners(windows, values.shape[-3:-1])
    # Centring keeps the running sums small, so that their differences keep their digits.
    values -= values.mean(axis=(-3, -2), keepdims=True)

    def window_sums(plane: Array) -> Array:
        sums = np.zeros((*plane.shape[:-2], plane.shape[-2] + 1, plane.shape[-1] + 1))
        sums[..., 1:, 1:] = plane.cumsum(axis=-1).cumsum(axis=-2)
        rows = sums[..., bottom, right] - sums[..., top, right]
        return np.asarray(rows - (sums[..., bottom, left] - sums[..., top, left]))

    planes, area = np.moveaxis(values, -1, 0), (bottom - top) * (right - left)
    totals = [window_sums(plane) for plane in planes]
    scatter = [
        (window_sums(planes[i] * planes[j]) - totals[i] * totals[j] / area) / (area - 1)
        for i, j in zip(*np.triu_indices(len(planes)), strict=True)
    ]
    covariances = from_triangle(np.stack(scatter, axis=-1), len(planes), off_diagonal=1)
    # A feature that is constant in a window is left with the rounding of the whole image's sums.
    noise = 64 * np.finfo(float).eps * np.sum(values**2, axis=(-3, -2))[..., None, :]
    varies = diagonals(covariances) * (area - 1)[:, None] > noise
    covariances *= varies[..., :, None] & varies[..., None, :]
    return np.asarray(covariances + ridge * np.eye(len(planes)))


def _corners(windows: ArrayLike, shape: tuple[int, ...]) -> tuple[Array, Array, Array, Array]:
    boxes = np.atleast_2d(windows)
    if boxes.shape[1:] != (4,) or boxes.dtype.kind not in "iu":
        raise InvalidInputError("windows must be rows of four integers: top, left, height, width")
    top, left, height, width = boxes.astype(int).T
    outside = (top < 0) | (left < 0) | (top + height > shape[0]) | (left + width > shape[1])
    refuse(outside, lambda row: f"is the window {boxes[row]}, which leaves the {shape} image")
    refuse((height < 1) | (height * width < 2), "is a window of under two pixels; enlarge it")
    return top, left, top + height, left + width
