"""Sets of images and landmarks as points of ``Grassmann``."""

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array
from manifold_milvus.descriptors.inputs import finite_items, leading_directions
from manifold_milvus.kernels.symmetric import adjoint


def image_set_subspace(images: ArrayLike, k: int) -> Array:
    """The ``k`` leading directions of sets of images, shape (..., images, height, width).

    They are points of ``Grassmann(n=height * width, k=k)``. Images are not centred, so the subspace
    contains their common appearance.

    Examples
    --------
    >>> image_set_subspace(np.random.default_rng(0).random((15, 8, 8)), k=3).shape
    (64, 3)
    """
    values = finite_items(images, ("images", "height", "width"))
    pixels = values.reshape(*values.shape[:-2], values.shape[-2] * values.shape[-1])
    return leading_directions(adjoint(pixels), k, "lower k or add different images")


def affine_shape(landmarks: ArrayLike) -> Array:
    """The span of centred (..., landmarks, dims) coordinates, which no affine map changes.

    It is a point of ``Grassmann(n=landmarks, k=dims)``.

    Examples
    --------
    >>> affine_shape(np.array([[0, 0], [4, 0], [0, 3], [5, 5]])).shape
    (4, 2)
    """
    values = finite_items(landmarks, ("landmarks", "dims"))
    centred = values - np.mean(values, axis=-2, keepdims=True)
    return leading_directions(centred, values.shape[-1], "its landmarks lie in a line or a plane")
