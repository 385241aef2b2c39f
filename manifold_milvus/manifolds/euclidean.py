"""Flat space, which also carries every metric that is flat in some coordinates."""

import numpy as np
from pydantic import PositiveInt

from manifold_milvus.arrays import Array, norms
from manifold_milvus.manifolds.base import Manifold
from manifold_milvus.manifolds.canonical import on_canonical


class Flat(Manifold):
    """Straight lines between canonical points, which are vectors."""

    @on_canonical
    def log(self, base: Array, x: Array) -> Array:
        return np.asarray(x - base)

    @on_canonical
    def exp(self, base: Array, coords: Array) -> Array:
        return np.asarray(base + coords)

    @on_canonical
    def distance(self, x: Array, y: Array) -> Array:
        return norms(x - y)

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        return distance

    def stretch(self, vector: str) -> float:
        return 1.0

    def rounding(self, base: Array) -> float:
        # A difference of two doubles has only relative error, which float32's slack covers.
        return 0.0


class Euclidean(Flat):
    """Vectors of length ``n`` with the distance ‖x − y‖."""

    kind = "euclidean"
    axes = ("n",)
    n: PositiveInt

    @property
    def dim(self) -> int:
        return self.n

    def origin(self) -> Array:
        return np.zeros(self.n)
