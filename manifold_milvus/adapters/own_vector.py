"""The vectors of a collection that someone else made, which are its points."""

from math import prod
from typing import Literal

import numpy as np

from manifold_milvus.adapters.base import LARGEST_NORM, Adapter, Nearest, Probes, Shortlists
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

    def shortlists(self, nearest: Nearest, probes: Probes, count: int, exact: bool) -> Shortlists:
        lists = super().shortlists(nearest, probes, count, exact)
        return lists._replace(
            frontier=np.where(self._bounds(probes.sizes), lists.frontier, -np.inf)
        )

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        is_angle = isinstance(self.manifold, Sphere)
        radius = np.where(
            self._bounds(query_norm), chords(distance) if is_angle else distance, np.inf
        )
        if not self.precision:
            return radius
        # Narrow floats also have little range, and some engines normalise in them.
        moved = radius + 2 * self.precision * query_norm + 2.0**-24 * self.dim**0.5
        return np.asarray(np.sqrt(moved**2 + 8 * self.precision * is_angle))

    def _bounds(self, query_norm: Array) -> Array:
        """A very long query is pulled in on its way to the index, and the owner's rows are not."""
        return np.asarray(self.is_bounded & (query_norm < LARGEST_NORM / 2))

    def _encode_block(self, points: Array) -> Array:
        given = points if self.is_bounded else self.manifold.from_canonical(points)
        return given.reshape(len(points), self.dim)
