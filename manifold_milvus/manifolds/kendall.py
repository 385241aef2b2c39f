"""Shapes of landmarks, without position or rotation."""

from itertools import combinations
from typing import Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from manifold_milvus.arrays import Array, norms
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.kernels import dispatch
from manifold_milvus.kernels.frames import Complement, aligned
from manifold_milvus.kernels.symmetric import adjoint, to_triangle
from manifold_milvus.manifolds import sphere
from manifold_milvus.manifolds.base import Manifold, in_blocks
from manifold_milvus.manifolds.bounds import chords, curved_search_radius
from manifold_milvus.manifolds.canonical import on_canonical
from manifold_milvus.manifolds.validation import refuse

SHAPES_ARE_NOT_RECENTRED = (
    "shapes that are moved to the origin no longer look like their objects; recentre their "
    "tangent vectors, from ManifoldTangentSpace or tangent_pca, as points of Euclidean"
)


def _flat(shapes: Array) -> Array:
    return shapes.reshape(*shapes.shape[:-2], shapes.shape[-2] * shapes.shape[-1])


class Kendall(Manifold):
    """Raw landmarks, shape (n_landmarks, n_dims), under Kendall's (1984) Procrustes distance.

    ``n_dims`` is 2 (the default) or 3, and there must be more landmarks than that.

    With ``reflections=True`` a shape equals its mirror image. With ``size=True`` it keeps its size,
    and the distance is ‖X − Y·R‖ of centred landmarks at the best rotation R, in their own unit.
    """

    kind = "kendall"
    axes = ("n_landmarks", "n_dims")
    n_landmarks: PositiveInt
    n_dims: Literal[2, 3] = 2
    reflections: bool = False
    size: bool = False

    @model_validator(mode="after")
    def _has_enough_landmarks(self) -> Self:
        if self.n_landmarks <= self.n_dims:
            raise ValueError(
                f"a shape in {self.n_dims}-D needs {self.n_dims + 1} landmarks or more"
            )
        return self

    @property
    def dim(self) -> int:
        turns = self.n_dims * (self.n_dims - 1) // 2
        with_size = (self.n_landmarks - 1) * self.n_dims - turns
        return with_size if self.size else with_size - 1

    def origin(self) -> Array:
        return self._contrasts.vectors(np.eye(self.n_landmarks - 1, self.n_dims) / self.n_dims**0.5)

    @on_canonical
    def log(self, base: Array, x: Array) -> Array:
        facing = _flat(aligned(x, base, proper=not self.reflections))
        if self.size:
            return self._horizontal(base).coordinates((facing - _flat(base)).T).T
        return sphere.great_circle_log(_flat(base), self._horizontal(base), facing)

    @on_canonical
    def exp(self, base: Array, coords: Array) -> Array:
        if self.size:
            points = _flat(base) + self._horizontal(base).vectors(coords.T).T
        else:
            points = sphere.great_circle_exp(_flat(base), self._horizontal(base), coords)
        return np.reshape(points, (len(coords), *base.shape))

    @on_canonical
    def distance(self, x: Array, y: Array) -> Array:
        return self._distances(x, y)

    def pair_distances(self, x: Array, x_rows: Array, y: Array, y_rows: Array) -> Array:
        if not self._is_planar:
            return in_blocks(self._distances, x, x_rows, y, y_rows)
        gaps, kernel = np.empty(len(x_rows)), dispatch.compiled("planar").fitted_gaps
        pairs = _flat(x), x_rows, _flat(y), y_rows
        dispatch.run(kernel, len(gaps), 3e-9 * self.n_landmarks, *pairs, out=(gaps,))
        return self._from_gaps(gaps)

    def _distances(self, x: Array, y: Array) -> Array:
        return self._from_gaps(norms(_flat(x - aligned(y, x, proper=not self.reflections))))

    def _from_gaps(self, gaps: Array) -> Array:
        """Fitted shapes are at most a right angle apart, so their chord gives their arc well."""
        return gaps if self.size else np.asarray(2 * np.arcsin(gaps / 2))

    def facing(self, base: Array, x: Array) -> Array:
        return aligned(x, base, proper=not self.reflections)

    def recentred(self, points: Array, mean: Array) -> Array:
        raise InvalidInputError(SHAPES_ARE_NOT_RECENTRED)

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        if self._is_planar and not self.size:
            return curved_search_radius(distance, query_norm, 4, np.pi / 2)
        return super().search_radius(distance, query_norm)

    def search_radius_at(self, pole: Array, distance: Array, query_norm: Array) -> Array:
        """With size, a shape fitted to the query is turned by little more to fit the pole.

        Its step from the query turns nothing, so that angle is at most d·(r/p)/(p − r − d).
        """
        if not (self.size and self._is_planar):
            return self.search_radius(distance, query_norm)
        p, r, d = np.linalg.norm(pole), query_norm, distance
        with np.errstate(all="ignore"):
            angle = d * (r / p) / (p - r - d)
            tight = np.hypot(d, angle * (p + r + d))
        return np.asarray(np.fmin(np.where(r + d < p, tight, np.inf), 2 * r + d))

    def vector_names(self) -> tuple[str, ...]:
        return ("log", "root") if self._is_planar else ("root",)

    def gram_factor(self, x: Array) -> Array:
        left, singular, _ = np.linalg.svd(x, full_matrices=False)
        return np.asarray(left * np.sqrt(singular)[:, None, :])

    def embed(self, x: Array) -> Array:
        factor = self.gram_factor(x)
        return to_triangle(factor @ adjoint(factor))

    def embedding_radius(self, distance: Array) -> Array:
        # ‖(XXᵀ)^½ − (YYᵀ)^½‖ ≤ √2·‖X − YR‖ for every orthogonal R (Araki and Yamagami 1981).
        return np.asarray(2**0.5 * (distance if self.size else chords(distance)))

    def stretch(self, vector: str) -> float:
        return 2**0.5 if vector == "root" else np.inf

    def check(self, points: Array, rounding: float) -> None:
        extent = np.abs(_flat(points - points[:, :1])).max(axis=-1)
        refuse(
            extent <= 4 * rounding * np.abs(_flat(points)).max(axis=-1),
            "has all its landmarks in one place, so it has no shape; drop that row",
        )

    def canonical(self, points: Array) -> Array:
        centred = self._contrasts.coordinates(points - points[:, :1])
        return centred if self.size else sphere.unit_vectors(_flat(centred)).reshape(centred.shape)

    def from_canonical(self, points: Array) -> Array:
        return self._contrasts.vectors(points)

    @property
    def _is_planar(self) -> bool:
        """Only planar shapes without reflections have a log map with a bound."""
        return self.n_dims == 2 and not self.reflections

    @property
    def _contrasts(self) -> Complement:
        return Complement.of(np.ones((self.n_landmarks, 1)))

    def _horizontal(self, base: Array) -> Complement:
        """The directions at ``base`` that do not rotate it, nor scale it unless size counts."""
        excluded = [] if self.size else [base]
        for first, second in combinations(range(self.n_dims), 2):
            turn = np.zeros_like(base)
            turn[:, first], turn[:, second] = -base[:, second], base[:, first]
            excluded.append(turn)
        return Complement.of(_flat(np.stack(excluded)).T)
