"""Shapes of landmarks, without position, size or rotation."""

from dataclasses import dataclass
from itertools import combinations
from typing import Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from manifold_milvus.arrays import Array
from manifold_milvus.kernels.frames import Complement, aligned
from manifold_milvus.manifolds import sphere
from manifold_milvus.manifolds.checked import CheckedManifold
from manifold_milvus.manifolds.geometry import Geometry, GramGeometry, curved_search_radius
from manifold_milvus.manifolds.validation import refuse


def _flat(shapes: Array) -> Array:
    return shapes.reshape(*shapes.shape[:-2], shapes.shape[-2] * shapes.shape[-1])


@dataclass(frozen=True)
class Procrustes(GramGeometry):
    """Kendall's (1984) geometry on preshapes: (rows, n_dims) matrices of unit norm."""

    rows: int
    n_dims: int
    reflections: bool

    @property
    def dim(self) -> int:
        return self.rows * self.n_dims - 1 - self.n_dims * (self.n_dims - 1) // 2

    @property
    def _is_smooth(self) -> bool:
        """Only planar shapes without reflections have bounded curvature."""
        return self.n_dims == 2 and not self.reflections

    def origin(self) -> Array:
        return np.asarray(np.eye(self.rows, self.n_dims) / self.n_dims**0.5)

    def log(self, base: Array, x: Array) -> Array:
        facing = aligned(x, base, proper=not self.reflections)
        return sphere.great_circle_log(_flat(base), self._horizontal(base), _flat(facing))

    def exp(self, base: Array, coords: Array) -> Array:
        points = sphere.great_circle_exp(_flat(base), self._horizontal(base), coords)
        return points.reshape(len(coords), *base.shape)

    def distance(self, x: Array, y: Array) -> Array:
        return sphere.arcs(_flat(x), _flat(aligned(y, x, proper=not self.reflections)))

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        if self._is_smooth:
            return curved_search_radius(distance, query_norm, 4, np.pi / 2)
        return super().search_radius(distance, query_norm)

    def vector_names(self) -> tuple[str, ...]:
        return ("log", "root") if self._is_smooth else ("root",)

    def factor(self, x: Array) -> Array:
        left, singular, _ = np.linalg.svd(x, full_matrices=False)
        return np.asarray(left * np.sqrt(singular)[:, None, :])

    def embedding_radius(self, distance: Array) -> Array:
        # ‖(XXᵀ)^½ − (YYᵀ)^½‖ ≤ √2·‖X − YR‖ for every orthogonal R (Araki and Yamagami 1981).
        return np.asarray(2**0.5 * sphere.chords(distance))

    def _horizontal(self, base: Array) -> Complement:
        """The directions at ``base`` that neither scale nor rotate it."""
        excluded = [base]
        for first, second in combinations(range(self.n_dims), 2):
            turn = np.zeros_like(base)
            turn[:, first], turn[:, second] = -base[:, second], base[:, first]
            excluded.append(turn)
        return Complement(_flat(np.stack(excluded)).T)


class Kendall(CheckedManifold):
    """Raw landmarks, shape (n_landmarks, n_dims), under the Riemannian Procrustes distance.

    With ``reflections=True`` a shape equals its mirror image.
    """

    kind = "kendall"
    axes = ("n_landmarks", "n_dims")
    n_landmarks: PositiveInt
    n_dims: Literal[2, 3] = 2
    reflections: bool = False

    @model_validator(mode="after")
    def _has_enough_landmarks(self) -> Self:
        if self.n_landmarks <= self.n_dims:
            raise ValueError(
                f"a shape in {self.n_dims}-D needs {self.n_dims + 1} landmarks or more"
            )
        return self

    @property
    def geometry(self) -> Geometry:
        return Procrustes(self.n_landmarks - 1, self.n_dims, self.reflections)

    def check(self, points: Array, rounding: float) -> None:
        extent = np.ptp(points, axis=-2).max(axis=-1)
        refuse(
            extent <= 4 * rounding * np.abs(points).max(axis=(-2, -1)),
            "has all its landmarks in one place, so it has no shape; drop that row",
        )

    def canonical(self, points: Array) -> Array:
        centred = self._contrasts().coordinates(points - points[:, :1])
        return sphere.unit_vectors(_flat(centred)).reshape(centred.shape)

    def from_canonical(self, points: Array) -> Array:
        return self._contrasts().vectors(points)

    def _contrasts(self) -> Complement:
        return Complement(np.ones((self.n_landmarks, 1)))
