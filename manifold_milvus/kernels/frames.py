"""Stacks of tall matrices, shape (..., n, k): orthonormal bases and the angles between them."""

import numpy as np

from manifold_milvus.arrays import Array, norms
from manifold_milvus.kernels import dispatch
from manifold_milvus.kernels.symmetric import adjoint, eigh

_LARGEST_COMPILED_FRAME = 1024

# A reflector flips its sign where the pivot crosses this value. LAPACK flips at zero, where
# structured data sits, so rounding could give two machines different bases.
_SIGN_SWITCH = -1 / np.pi


class Complement:
    """A fixed orthonormal basis of everything perpendicular to the columns of one (n, k) matrix.

    It is a product of Householder reflections, so it costs O(nk) to hold and to apply. Stored
    vectors are written in this basis: changing it changes the stored format.
    """

    def __init__(self, columns: Array) -> None:
        n, self._k = columns.shape
        rest = columns.astype(float)
        reflectors = np.zeros((n, self._k))
        for j in range(self._k):
            direction = rest[j:, j].copy()
            length = norms(direction) or 1.0
            direction[0] += length if direction[0] > _SIGN_SWITCH * length else -length
            reflectors[j:, j] = direction / norms(direction)
            rest -= 2 * np.outer(reflectors[:, j], reflectors[:, j] @ rest)
        self._reflectors = reflectors
        # The compact WY form: the whole product is I − V·T·Vᵀ.
        self._mixing = np.linalg.inv(np.triu(reflectors.T @ reflectors, 1) + np.eye(self._k) / 2)

    def coordinates(self, vectors: Array) -> Array:
        """(..., n, c) to (..., n − k, c)."""
        weights = self._mixing.T @ (self._reflectors.T @ vectors)
        return np.asarray(vectors[..., self._k :, :] - self._reflectors[self._k :] @ weights)

    def vectors(self, coordinates: Array) -> Array:
        """(..., n − k, c) to (..., n, c)."""
        weights = self._mixing @ (self._reflectors[self._k :].T @ coordinates)
        vectors: Array = -self._reflectors @ weights
        vectors[..., self._k :, :] += coordinates
        return vectors


def polar_factor(matrices: Array, *, proper: bool = False) -> Array:
    """The nearest matrix with orthonormal columns; with ``proper``, the nearest rotation."""
    left, _, right = np.linalg.svd(matrices, full_matrices=False)
    if proper:
        left[..., -1] *= np.sign(np.linalg.det(left @ right))[..., None]
    return np.asarray(left @ right)


def aligned(moving: Array, fixed: Array, *, proper: bool = False) -> Array:
    """``moving``·R for the orthogonal R that brings it closest to ``fixed`` (Procrustes)."""
    rotated = moving @ polar_factor(adjoint(moving) @ fixed, proper=proper)
    # Copies must end at distance zero, not at rounding level: that ends a search among ties.
    return np.where((moving == fixed).all(axis=(-2, -1), keepdims=True), fixed, rotated)


def principal_angles(x: Array, y: Array) -> Array:
    """The angles between the spans of orthonormal bases, smallest first.

    Sines resolve small angles and cosines resolve angles near π/2, so both are used.
    """
    shape = np.broadcast_shapes(x.shape, y.shape)
    x, y = (np.broadcast_to(side, shape).reshape(-1, *shape[-2:]) for side in (x, y))
    squared_sines = np.sort(eigh(_outside_grams(x, y), with_vectors=False)[0]).clip(0, 1)
    cosines = np.sqrt(1 - squared_sines)
    if (steep := squared_sines[..., -1] > 0.999).any():
        cosines[steep] = np.linalg.svd((adjoint(x) @ y)[steep], compute_uv=False)
    return np.asarray(np.arctan2(np.sqrt(squared_sines), cosines).reshape(*shape[:-2], shape[-1]))


def _outside_grams(x: Array, y: Array) -> Array:
    """RᵀR for R, the part of Y outside the span of X. Starting from Y − X keeps small angles."""
    count, n, k = x.shape
    if n * k <= _LARGEST_COMPILED_FRAME and (compiled := dispatch.kernels_for(count, k, x)):
        grams = np.empty((count, k, k))
        dispatch.run(compiled.outside_grams, count, k, x, y, out=[grams])
        return grams
    difference = y - x
    outside = difference - x @ (adjoint(x) @ difference)
    return np.asarray(adjoint(outside) @ outside)
