"""Flat space, which also carries every metric that is flat in some coordinates."""

from dataclasses import dataclass

import numpy as np
from pydantic import PositiveInt

from manifold_milvus.arrays import Array, norms
from manifold_milvus.manifolds.checked import CheckedManifold
from manifold_milvus.manifolds.geometry import Geometry


class Flat(Geometry):
    """Straight lines between vectors."""

    def log(self, base: Array, x: Array) -> Array:
        return np.asarray(x - base)

    def exp(self, base: Array, coords: Array) -> Array:
        return np.asarray(base + coords)

    def distance(self, x: Array, y: Array) -> Array:
        return norms(x - y)

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        return distance

    def rounding(self, base: Array) -> float:
        # A difference of two doubles has only relative error, which float32's slack covers.
        return 0.0


@dataclass(frozen=True)
class Cartesian(Flat):
    n: int

    @property
    def dim(self) -> int:
        return self.n

    def origin(self) -> Array:
        return np.zeros(self.n)


class Euclidean(CheckedManifold):
    """Vectors of length ``n`` with the distance ‖x − y‖."""

    kind = "euclidean"
    axes = ("n",)
    n: PositiveInt

    @property
    def geometry(self) -> Geometry:
        return Cartesian(self.n)
