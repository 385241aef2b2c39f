"""Subspaces."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import PositiveInt, model_validator

from manifold_milvus.arrays import Array, norms
from manifold_milvus.kernels.frames import Complement, principal_angles
from manifold_milvus.kernels.symmetric import adjoint, compose
from manifold_milvus.manifolds.checked import CheckedManifold
from manifold_milvus.manifolds.geometry import Geometry, GramGeometry, curved_search_radius
from manifold_milvus.manifolds.validation import refuse


@dataclass(frozen=True)
class PrincipalAngles(GramGeometry):
    """The geometry of Edelman, Arias and Smith (1998), on orthonormal bases."""

    n: int
    k: int

    @property
    def dim(self) -> int:
        return (self.n - self.k) * self.k

    def origin(self) -> Array:
        return np.eye(self.n, self.k)

    def log(self, base: Array, x: Array) -> Array:
        # Principal vectors need no inverse of baseᵀx, so this also holds at the cut locus.
        left, cosines, right = np.linalg.svd(base.T @ x)
        outside = Complement(base).coordinates(x @ adjoint(right))
        angles = np.arctan2(norms(outside, -2), cosines)
        tangents = (outside / np.sinc(angles / np.pi)[:, None, :]) @ adjoint(left)
        return np.asarray(tangents.reshape(len(x), self.dim))

    def exp(self, base: Array, coords: Array) -> Array:
        tangents = coords.reshape(len(coords), self.n - self.k, self.k)
        squares, axes = np.linalg.eigh(adjoint(tangents) @ tangents)
        angles = np.sqrt(squares.clip(0))
        outward = Complement(base).vectors(tangents) @ compose(axes, np.sinc(angles / np.pi))
        return np.asarray(np.linalg.qr(base @ compose(axes, np.cos(angles)) + outward).Q)

    def distance(self, x: Array, y: Array) -> Array:
        return norms(principal_angles(x, y))

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        return curved_search_radius(distance, query_norm, 2, np.pi / 2)

    def vector_names(self) -> tuple[str, ...]:
        return ("log", "projector")

    def factor(self, x: Array) -> Array:
        return np.asarray(x / 2**0.25)

    def embedding_radius(self, distance: Array) -> Array:
        # The projectors are ‖sin θ‖ apart, which for a given ‖θ‖ is largest at equal angles.
        return np.asarray(self.k**0.5 * np.sin(np.minimum(distance / self.k**0.5, np.pi / 2)))


class Grassmann(CheckedManifold):
    """``k``-dimensional subspaces of ℝⁿ, each given by any (n, k) basis.

    The distance is the 2-norm of the principal angles.
    """

    kind = "grassmann"
    axes = ("n", "k")
    n: PositiveInt
    k: PositiveInt

    @model_validator(mode="after")
    def _is_proper(self) -> Self:
        if self.k >= self.n:
            raise ValueError(f"k={self.k} must be below n={self.n}: a basis has shape (n, k)")
        return self

    @property
    def geometry(self) -> Geometry:
        return PrincipalAngles(self.n, self.k)

    def check(self, points: Array, rounding: float) -> None:
        singular = np.linalg.svd(_balanced(points), compute_uv=False)
        ranks = np.sum(singular > 4 * self.n**0.5 * rounding * singular[:, :1], axis=-1)
        refuse(
            ranks < self.k,
            lambda row: (
                f"has rank {ranks[row]}, not {self.k}; give independent columns or a smaller k"
            ),
        )

    def canonical(self, points: Array) -> Array:
        return np.asarray(np.linalg.qr(_balanced(points)).Q)


def _balanced(bases: Array) -> Array:
    """Columns scaled by powers of two to a like size, which changes no span and rounds nothing."""
    _, exponents = np.frexp(np.abs(bases).max(axis=-2, keepdims=True))
    return np.asarray(np.ldexp(bases, -exponents))
