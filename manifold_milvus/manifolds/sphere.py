"""Directions."""

import numpy as np
from pydantic import Field

from manifold_milvus.arrays import Array, norms
from manifold_milvus.kernels.frames import Complement
from manifold_milvus.manifolds.base import Manifold
from manifold_milvus.manifolds.bounds import chords, curved_search_radius
from manifold_milvus.manifolds.canonical import on_canonical
from manifold_milvus.manifolds.validation import refuse


def unit_vectors(vectors: Array) -> Array:
    # Scaling first keeps the squares of tiny entries from underflowing.
    scaled = vectors / np.maximum(vectors.max(axis=-1), -vectors.min(axis=-1))[..., None]
    return np.asarray(np.divide(scaled, norms(scaled)[..., None], out=scaled))


def arcs(x: Array, y: Array) -> Array:
    """Angles between unit vectors, accurate near 0 and near π."""
    return np.asarray(2 * np.arctan2(norms(x - y), norms(x + y)))


def with_lengths(vectors: Array, lengths: Array) -> Array:
    """Each vector at the given length. A zero vector, as at an antipode, takes the first axis."""
    directions = vectors.copy()
    directions[..., 0] += ~vectors.any(axis=-1)
    return np.asarray(unit_vectors(directions) * lengths[..., None])


def great_circle_log(base: Array, tangents: Complement, x: Array) -> Array:
    return with_lengths(tangents.coordinates((x - base).T).T, arcs(base, x))


def great_circle_exp(base: Array, tangents: Complement, coords: Array) -> Array:
    angles = norms(coords)[:, None]
    moved = np.cos(angles) * base + np.sinc(angles / np.pi) * tangents.vectors(coords.T).T
    return unit_vectors(moved)


class Sphere(Manifold):
    """Vectors of length ``n``, each standing for its direction. The distance is the angle."""

    kind = "sphere"
    axes = ("n",)
    n: int = Field(ge=2)

    @property
    def dim(self) -> int:
        return self.n - 1

    def origin(self) -> Array:
        return np.eye(1, self.n).ravel()

    @on_canonical
    def log(self, base: Array, x: Array) -> Array:
        return great_circle_log(base, Complement.of(base[:, None]), x)

    @on_canonical
    def exp(self, base: Array, coords: Array) -> Array:
        return great_circle_exp(base, Complement.of(base[:, None]), coords)

    @on_canonical
    def distance(self, x: Array, y: Array) -> Array:
        return arcs(x, y)

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        return curved_search_radius(distance, query_norm, 1, np.pi)

    def vector_names(self) -> tuple[str, ...]:
        return ("log", "point")

    def embedding_radius(self, distance: Array) -> Array:
        return chords(distance)

    def stretch(self, vector: str) -> float:
        return 1.0 if vector == "point" else np.inf

    def check(self, points: Array, rounding: float) -> None:
        refuse(~points.any(axis=-1), "is the zero vector, which has no direction; drop that row")

    def canonical(self, points: Array) -> Array:
        return unit_vectors(points)
