"""The vectors of a collection that someone else made, which are its points."""

from math import prod
from typing import Literal

import numpy as np

from manifold_milvus.adapters.base import Adapter
from manifold_milvus.arrays import Array
from manifold_milvus.manifolds import Sphere
from manifold_milvus.manifolds.bounds import chords


class OwnVectorAdapter(Adapter):
    """``is_bounded`` says that the index's order follows the distance, and ``is_proved`` that it
    does so whatever rows are stored. ``precision`` is how a query is rounded on its way in.
    """

    kind: Literal["own"] = "own"
    is_bounded: bool
    is_proved: bool
    precision: float

    @property
    def name(self) -> str:
        return "own"

    @property
    def dim(self) -> int:
        return prod(self.manifold.point_shape)

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        if not self.is_bounded:
            return super().search_radius(distance, query_norm)
        is_angle = isinstance(self.manifold, Sphere)
        radius = chords(distance) if is_angle else distance
        if not self.precision:
            return radius
        # Narrow floats also have little range, and some engines normalise in them.
        moved = radius + 2 * self.precision * query_norm + 2.0**-24 * self.dim**0.5
        return np.asarray(np.sqrt(moved**2 + 8 * self.precision * is_angle))

    def _encode_block(self, points: Array) -> Array:
        given = points if self.is_bounded else self.manifold.from_canonical(points)
        return given.reshape(len(points), self.dim)
