"""Subspaces."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator
from scipy.sparse.linalg import LinearOperator, eigsh

from manifold_milvus.arrays import Array, blocks, norms
from manifold_milvus.kernels.frames import Complement, aligned, paired_angles, principal_angles
from manifold_milvus.kernels.symmetric import adjoint, compose, to_triangle
from manifold_milvus.manifolds.base import Manifold
from manifold_milvus.manifolds.bounds import curved_search_radius
from manifold_milvus.manifolds.canonical import on_canonical
from manifold_milvus.manifolds.validation import as_numbers, refuse

_LARGEST_DENSE_PROJECTOR = 2048


class Grassmann(Manifold):
    """``k``-dimensional subspaces of ℝⁿ, each given by any (n, k) basis.

    With principal angles θ, the default ``metric="geodesic"`` is ‖θ‖ (Edelman, Arias and Smith
    1998), and ``metric="chordal"`` is ‖sin θ‖. A query may have fewer columns, down to one vector,
    and as few angles.
    """

    kind = "grassmann"
    axes = ("n", "k")
    n: PositiveInt
    k: PositiveInt
    metric: Literal["geodesic", "chordal"] = "geodesic"

    @model_validator(mode="after")
    def _is_proper(self) -> Self:
        if self.k >= self.n:
            raise ValueError(f"k={self.k} must be below n={self.n}: a basis has shape (n, k)")
        return self

    @property
    def dim(self) -> int:
        return (self.n - self.k) * self.k

    @property
    def is_geodesic(self) -> bool:
        return self.metric == "geodesic"

    def origin(self) -> Array:
        return np.eye(self.n, self.k)

    @on_canonical
    def log(self, base: Array, x: Array) -> Array:
        # Principal vectors need no inverse of baseᵀx, so this also holds at the cut locus.
        left, cosines, right = np.linalg.svd(base.T @ x)
        outside = Complement.of(base).coordinates(x @ adjoint(right))
        angles = np.arctan2(norms(outside, -2), cosines)
        tangents = (outside / np.sinc(angles / np.pi)[:, None, :]) @ adjoint(left)
        return np.asarray(tangents.reshape(len(x), self.dim))

    @on_canonical
    def exp(self, base: Array, coords: Array) -> Array:
        tangents = coords.reshape(len(coords), self.n - self.k, self.k)
        squares, axes = np.linalg.eigh(adjoint(tangents) @ tangents)
        angles = np.sqrt(squares.clip(0))
        outward = Complement.of(base).vectors(tangents) @ compose(axes, np.sinc(angles / np.pi))
        return np.asarray(np.linalg.qr(base @ compose(axes, np.cos(angles)) + outward).Q)

    @on_canonical
    def distance(self, x: Array, y: Array) -> Array:
        return self._length(principal_angles(x, y))

    def pair_distances(self, x: Array, x_rows: Array, y: Array, y_rows: Array) -> Array:
        return self._length(paired_angles(x, x_rows, y, y_rows))

    def facing(self, base: Array, x: Array) -> Array:
        return aligned(x, base)

    def _length(self, angles: Array) -> Array:
        return norms(angles if self.metric == "geodesic" else np.sin(angles))

    def canonical_mean(self, points: Array, weights: Array, tolerance: float, steps: int) -> Array:
        """The chordal mean spans the leading eigenvectors of the mean projector."""
        if self.is_geodesic:
            return super().canonical_mean(points, weights, tolerance, steps)

        def project(vectors: Array) -> Array:
            image = np.zeros(vectors.shape)
            for block in blocks(len(points), self.n * self.k):
                scaled = points[block] * np.sqrt(weights[block])[:, None, None]
                columns = scaled.transpose(1, 0, 2).reshape(self.n, -1)
                image += columns @ (columns.T @ vectors)
            return image

        if self.n <= _LARGEST_DENSE_PROJECTOR:
            return np.asarray(np.linalg.eigh(project(np.eye(self.n)))[1][:, -self.k :])
        operator = LinearOperator((self.n, self.n), project, dtype=float)
        return np.asarray(eigsh(operator, self.k, v0=points[weights.argmax()].sum(axis=1))[1])

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        if not self.is_geodesic:
            return super().search_radius(distance, query_norm)
        return curved_search_radius(distance, query_norm, 2, np.pi / 2)

    def vector_names(self) -> tuple[str, ...]:
        return ("log", "projector") if self.is_geodesic else ("projector",)

    def gram_factor(self, x: Array) -> Array:
        return np.asarray(x / 2**0.25)

    def embed(self, x: Array) -> Array:
        return to_triangle(x @ adjoint(x) / 2**0.5)

    def embedding_radius(self, distance: Array) -> Array:
        if not self.is_geodesic:
            return distance
        # The projectors are ‖sin θ‖ apart, which for a given ‖θ‖ is largest at equal angles.
        return np.asarray(self.k**0.5 * np.sin(np.minimum(distance / self.k**0.5, np.pi / 2)))

    def stretch(self, vector: str) -> float:
        return 1.0 if vector == "projector" else np.inf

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

    def prepare_queries(self, points: Any) -> Array:
        if not hasattr(points, "shape") and len({np.shape(point) for point in points or ()}) > 1:
            return self.prepare(points)  # which names the odd row
        bases = as_numbers(points)
        if bases.ndim in (1, 2) and bases.shape[-1] == self.n:
            bases = bases[..., None]
        if bases.ndim > 1 and bases.shape[-2] == self.n and 0 < bases.shape[-1] < self.k:
            return Grassmann(n=self.n, k=bases.shape[-1]).prepare(bases)
        return self.prepare(bases)

    def query_gap(self, queries: Array) -> float:
        return float(self.k - queries.shape[-1]) / 2


def _balanced(bases: Array) -> Array:
    """Columns scaled by powers of two to a like size, which changes no span and rounds nothing."""
    _, exponents = np.frexp(np.ones((1, bases.shape[-2])) @ np.abs(bases))
    return np.asarray(bases * np.ldexp(1.0, -exponents.clip(-1000)))
