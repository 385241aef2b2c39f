"""Untidy clouds of points, and distances that share no code with the manifolds.

Each formula stays accurate for distances as small as 10⁻⁷.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from manifold_milvus.arrays import Array
from manifold_milvus.manifolds import (
    SPD,
    Euclidean,
    Grassmann,
    Hyperbolic,
    Kendall,
    Manifold,
    Sphere,
)

_NARROWEST = 1e-7


class Space(NamedTuple):
    """``distances`` goes from one query to a stack. A cloud spreads no further than ``widest``."""

    manifold: Manifold
    distances: Callable[[Array, Array], Array]
    widest: float


def _euclidean(query: Array, points: Array) -> Array:
    return np.asarray(norm(points - query, axis=1))


def _angles(query: Array, points: Array) -> Array:
    query, points = query / norm(query), points / norm(points, axis=1, keepdims=True)
    return np.asarray(2 * np.arctan2(norm(points - query, axis=1), norm(points + query, axis=1)))


def affine_invariant(query: Array, points: Array) -> Array:
    whitening = np.linalg.inv(np.linalg.cholesky(query))
    excess = np.linalg.eigvalsh(whitening @ (points - query) @ whitening.T)
    return np.asarray(norm(np.log1p(excess), axis=1))


def _principal_angles(query: Array, points: Array) -> Array:
    basis, bases = np.linalg.qr(query).Q, np.linalg.qr(points).Q
    inside = basis.T @ bases
    cosines, sines = np.linalg.svdvals(inside), np.linalg.svdvals(bases - basis @ inside)
    return np.asarray(norm(np.arctan2(sines[:, ::-1], cosines), axis=1))


def _poincare(query: Array, points: Array) -> Array:
    depths = (1 - query @ query) * (1 - norm(points, axis=1) ** 2)
    return np.asarray(2 * np.arcsinh(norm(points - query, axis=1) / np.sqrt(depths)))


def _procrustes(query: Array, points: Array) -> Array:
    shapes = np.vstack([query[None], points]) @ [1, 1j]
    shapes -= shapes.mean(axis=1, keepdims=True)
    shapes /= norm(shapes, axis=1, keepdims=True)
    inside = shapes[1:] @ shapes[0].conj()
    return np.asarray(
        np.arctan2(norm(shapes[1:] - np.outer(inside, shapes[0]), axis=1), abs(inside))
    )


EUCLIDEAN = Space(Euclidean(n=8), _euclidean, 1e7)
SPHERE = Space(Sphere(n=3), _angles, 2)
SPACES = (
    EUCLIDEAN,
    SPHERE,
    Space(SPD(n=3), affine_invariant, 2),
    Space(Grassmann(n=5, k=2), _principal_angles, 1),
    Space(Hyperbolic(n=3), _poincare, 2),
    Space(Kendall(n_landmarks=5), _procrustes, 1),
)


class Cloud:
    """One cluster of any spread, perhaps beside distant points, and with some exact copies."""

    def __init__(self, space: Space, rng: np.random.Generator) -> None:
        self.space, self._rng = space, rng
        self.spread = np.exp(rng.uniform(np.log(_NARROWEST), np.log(space.widest)))
        self._far = min(space.widest, 1e5 * self.spread)
        self._far_share = rng.choice([0, 0.1, 0.7])
        offset = np.array([rng.choice([0, self._far])])
        (self._centre,) = self._around(space.manifold.origin(), offset)

    def points(self, count: int) -> Array:
        is_far = self._rng.random(count) < self._far_share
        points = self._around(self._centre, np.where(is_far, self._far, self.spread))
        points[self._rng.random(count) < 0.02] = points[0]
        return points

    def _around(self, centre: Array, spreads: Array) -> Array:
        manifold = self.space.manifold
        directions = self._rng.normal(size=(len(spreads), manifold.dim)) / manifold.dim**0.5
        return manifold.validate(manifold.exp(centre, spreads[:, None] * directions))
