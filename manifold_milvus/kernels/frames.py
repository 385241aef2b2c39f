"""Stacks of tall matrices, shape (..., n, k): orthonormal bases and the angles between them."""

from functools import lru_cache

import numpy as np

from manifold_milvus.arrays import Array, blocks, norms
from manifold_milvus.kernels import dispatch
from manifold_milvus.kernels.symmetric import adjoint, eigh

# Cosines give squared sines to about 1e-15, and so resolve neither end of the range.
_SMALLEST_SQUARED_SINES, _STEEP = 1e-4, 1 - 1e-6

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

    @staticmethod
    def of(columns: Array) -> "Complement":
        """Remembered, because every search of a collection starts from the same pole."""
        return _complement(columns.astype(float, copy=False).tobytes(), len(columns))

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


@lru_cache(maxsize=16)
def _complement(columns: bytes, n: int) -> Complement:
    return Complement(np.frombuffer(columns).reshape(n, -1))


def polar_factor(matrices: Array, *, proper: bool = False) -> Array:
    """The nearest matrix with orthonormal columns; with ``proper``, the nearest rotation."""
    left, _, right = np.linalg.svd(matrices, full_matrices=False)
    if proper:
        left[..., -1] *= np.sign(np.linalg.det(left @ right))[..., None]
    return np.asarray(left @ right)


def aligned(moving: Array, fixed: Array, *, proper: bool = False) -> Array:
    """``moving``·R for the orthogonal R that brings it closest to ``fixed`` (Procrustes)."""
    if proper and moving.shape[-1] == 2:  # a turn of the plane is a complex number
        first, second = (np.ascontiguousarray(side).view(complex) for side in (moving, fixed))
        overlaps = np.einsum("...ij,...ij->...j", first.conj(), second)
        rotated = (first * np.exp(1j * np.angle(overlaps))[..., None]).view(float)
    else:
        rotated = moving @ polar_factor(adjoint(moving) @ fixed, proper=proper)
    # Copies must end at distance zero, not at rounding level: that ends a search among ties.
    return np.where((moving == fixed).all(axis=(-2, -1), keepdims=True), fixed, rotated)


def principal_angles(x: Array, y: Array) -> Array:
    """The angles of orthonormal bases x to the spans of y, which may be wider, smallest first.

    Sines resolve small angles and cosines resolve angles near π/2, so both are used.
    """
    difference = x - y if x.shape[-1] == y.shape[-1] else x  # copies end at exactly zero
    outside = difference - y @ (adjoint(y) @ difference)
    squared_sines = np.linalg.eigvalsh(adjoint(outside) @ outside).clip(0, 1)
    cosines = np.linalg.svd(adjoint(x) @ y, compute_uv=False)
    return np.asarray(np.arctan2(np.sqrt(squared_sines), cosines))


def paired_angles(x: Array, x_rows: Array, y: Array, y_rows: Array) -> Array:
    """``principal_angles(x[x_rows], y[y_rows])`` in any order, as exact in their norm."""
    _, n, width = x.shape
    k = y.shape[-1]
    angles = np.empty((len(x_rows), width))
    kernel = dispatch.compiled().cross_products
    for block in blocks(len(angles), width * k):
        cosines = np.empty((block.stop - block.start, width, k))
        pairs = x, x_rows[block], y, y_rows[block]
        dispatch.run(kernel, len(cosines), 2e-7 + 2e-10 * n * k * width, *pairs, out=(cosines,))
        squared_sines = 1 - eigh(cosines @ adjoint(cosines), with_vectors=False)[0].clip(0, 1)
        angles[block] = np.arcsin(np.sqrt(squared_sines))
        is_close = squared_sines.sum(axis=1) < _SMALLEST_SQUARED_SINES
        rough = block.start + np.flatnonzero(is_close | (squared_sines.max(axis=1) > _STEEP))
        for part in blocks(len(rough), n * k):
            angles[rough[part]] = principal_angles(x[x_rows[rough[part]]], y[y_rows[rough[part]]])
    return angles
