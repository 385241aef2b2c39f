"""Orthonormal frames."""

from typing import Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator
from scipy.linalg import expm

from manifold_milvus.arrays import Array, blocks, norms
from manifold_milvus.kernels.frames import Complement, polar_factor, principal_angles
from manifold_milvus.kernels.rotations import shortest_generators
from manifold_milvus.kernels.symmetric import adjoint
from manifold_milvus.manifolds.base import Manifold
from manifold_milvus.manifolds.canonical import on_canonical
from manifold_milvus.manifolds.validation import SLOPPINESS, refuse

# Curvature is at most 5/4 and no geodesic loop is shorter than 2π, so by Klingenberg's lemma every
# geodesic shorter than this is the shortest.
INJECTIVITY_RADIUS = (4 / 5) ** 0.5 * np.pi


class Stiefel(Manifold):
    """(n, k) matrices with orthonormal columns, where order and signs of the columns matter.

    The default ``metric="canonical"`` is the geodesic distance. Beyond 0.894π it is the length of
    the shortest geodesic that was found, which a search never certifies. ``metric="chordal"`` is
    ‖X − Y‖.
    """

    kind = "stiefel"
    axes = ("n", "k")
    n: PositiveInt
    k: PositiveInt
    metric: Literal["canonical", "chordal"] = "canonical"

    @model_validator(mode="after")
    def _is_connected(self) -> Self:
        if self.k > self.n:
            raise ValueError(f"k={self.k} must not exceed n={self.n}: a frame has shape (n, k)")
        if self.k == self.n and self.metric == "canonical":
            raise ValueError(
                "no geodesic joins square frames of opposite determinant: for rotations pass "
                f'the first k={self.n - 1} columns, or use metric="chordal"'
            )
        return self

    @property
    def dim(self) -> int:
        return self.n * self.k - (0 if self._is_flat else self.k * (self.k + 1) // 2)

    @property
    def _is_flat(self) -> bool:
        """The chordal metric joins frames by straight lines, with frames flattened row by row."""
        return self.metric == "chordal"

    def origin(self) -> Array:
        return np.eye(self.n, self.k)

    @on_canonical
    def log(self, base: Array, x: Array) -> Array:
        if self._is_flat:
            return np.asarray(x - base)
        k = self.k
        directions, outside = np.linalg.qr(Complement.of(base).coordinates(x))
        generators = shortest_generators(np.concatenate([base.T @ x, outside], axis=-2))
        rows, columns = np.triu_indices(k, 1)
        normal = (directions @ generators[:, k:, :k]).reshape(len(x), (self.n - k) * k)
        return np.concatenate([generators[:, rows, columns], normal], axis=-1)

    @on_canonical
    def exp(self, base: Array, coords: Array) -> Array:
        if self._is_flat:
            return np.asarray(base + coords)
        k = self.k
        rows, columns = np.triu_indices(k, 1)
        directions, normal = np.linalg.qr(coords[:, len(rows) :].reshape(-1, self.n - k, k))
        half = np.zeros((len(coords), k + normal.shape[1], k + normal.shape[1]))
        half[:, rows, columns], half[:, k:, :k] = coords[:, : len(rows)], normal
        moved = expm(half - adjoint(half))[:, :, :k]
        return polar_factor(
            base @ moved[:, :k] + Complement.of(base).vectors(directions @ moved[:, k:])
        )

    @on_canonical
    def distance(self, x: Array, y: Array) -> Array:
        """The tangent X·A + X⊥·B has the squared canonical length ‖A‖²/2 + ‖B‖²."""
        if self._is_flat:
            return norms(x - y)
        inside = adjoint(x) @ (y - x)
        _, singular, right = np.linalg.svd(y - x - x @ inside, full_matrices=False)
        outside = (singular[..., None] * right)[..., : self.n - self.k, :]
        frames = np.concatenate([np.eye(self.k) + inside, outside], axis=-2)
        generators = shortest_generators(frames.reshape(-1, *frames.shape[-2:]))
        return np.asarray(norms(generators, (-2, -1)).reshape(frames.shape[:-2]) / 2**0.5)

    def vector_names(self) -> tuple[str, ...]:
        # The iterative logarithm is not proved shortest, so it cannot carry a bound.
        return ("point",)

    def embedding_radius(self, distance: Array) -> Array:
        if self._is_flat:
            return distance
        # Frames lie on a sphere of radius √k, where a path of length d covers at most √2·d.
        half_angle = np.minimum(distance / (2 * self.k) ** 0.5, np.pi / 2)
        return np.asarray(2 * self.k**0.5 * np.sin(half_angle))

    def stretch(self, vector: str) -> float:
        return 1.0 if self._is_flat else 2**0.5

    def proved_floors(
        self, x: Array, x_rows: Array, y: Array, y_rows: Array, distances: Array
    ) -> Array:
        if self._is_flat or self.k in (1, self.n - 1):  # nothing is iterated for these
            return distances
        floors = distances.copy()
        doubtful = np.flatnonzero(distances >= INJECTIVITY_RADIUS)
        for block in blocks(len(doubtful), self.n * self.k):
            pairs = doubtful[block]
            floors[pairs] = self._floor(x[x_rows[pairs]], y[y_rows[pairs]])
        return floors

    def _floor(self, x: Array, y: Array) -> Array:
        """d² is half the embedded length squared plus half the squared length between the spans."""
        chord = norms(x - y, (-2, -1)) / (2 * self.k**0.5)
        arc = 2 * self.k**0.5 * np.arcsin(np.minimum(chord, 1))
        return np.asarray(np.hypot(arc, norms(principal_angles(x, y))) / 2**0.5)

    def check(self, points: Array, rounding: float) -> None:
        errors = np.abs(adjoint(points) @ points - np.eye(self.k)).max(axis=(-2, -1))
        refuse(
            errors > SLOPPINESS,
            lambda row: (
                f"is not orthonormal: XᵀX is {errors[row]:.2g} away from the identity; "
                "orthonormalise it, or use Grassmann if only the span matters"
            ),
        )

    def canonical(self, points: Array) -> Array:
        frames = polar_factor(points)
        return self.pack(frames) if self._is_flat else frames

    def from_canonical(self, points: Array) -> Array:
        return polar_factor(self.unpack(np.ascontiguousarray(points)))
