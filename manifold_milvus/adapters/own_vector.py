"""The vectors of a collection that someone else made, which are its points."""

from math import prod
from typing import Literal

import numpy as np

from manifold_milvus.adapters.base import (
    FLOAT32_ROUNDING,
    LARGEST_NORM,
    Adapter,
    Nearest,
    Probes,
    Shortlists,
)
from manifold_milvus.arrays import Array
from manifold_milvus.kernels.dispatch import call, compiled
from manifold_milvus.manifolds import Sphere
from manifold_milvus.manifolds.bounds import chords

# A score stands for a distance only if it gives that to within this, in radians or relatively.
_TOLERANCE = 1e-5
# Some servers give a hit the score of another that ties with it, which moves its cost this far.
_TIE = 2.4e-8
# The square of a longer distance may overflow float32.
_LONGEST_DISTANCE = 1e18
# Places beyond the last hit, for near ties. A shortlist of any great length is widened instead.
_SPARE_PLACES, _LONGEST_FIRST_SHORTLIST = 3, 2**20


class OwnVectorAdapter(Adapter):
    """``is_bounded`` says that the index's order follows the distance, and ``is_proved`` that it
    does so whatever rows are stored. ``precision`` is how a query is rounded on its way in.
    ``is_unquantised`` says that the index compares the stored vectors themselves.
    """

    # Milvus leaves out a row whose cost overflows float32.
    ranks_every_row = False
    kind: Literal["own"] = "own"
    is_bounded: bool
    is_proved: bool
    precision: float
    is_unquantised: bool = False

    @property
    def dim(self) -> int:
        return prod(self.manifold.point_shape)

    def shortlists(
        self, nearest: Nearest, probes: Probes, count: int, cutoffs: Array, exact: bool
    ) -> Shortlists:
        lists = super().shortlists(nearest, probes, count, cutoffs, exact)
        return lists._replace(
            frontier=np.where(self._bounds(probes.sizes), lists.frontier, -np.inf)
        )

    @property
    def has_true_scores(self) -> bool:
        return self.is_proved and self.is_unquantised and not self.precision

    def enough_for(self, limit: int) -> int | None:
        is_tight = self.is_bounded and not self.precision and limit < _LONGEST_FIRST_SHORTLIST
        return limit + _SPARE_PLACES + limit // 64 if is_tight else None

    def known_distances(
        self, costs: Array, probes: Probes, radius: float, keeps_order: bool
    ) -> Array:
        """A cost tells its distance unless rounding could move it too far, or past the radius.

        With ``keeps_order`` it must not be able to pass another row either.
        A sum of D products errs by about √D roundings. A proof allows for the worst, which is D.
        """
        likely = (self.dim + 16) ** 0.5 * FLOAT32_ROUNDING
        is_angle = isinstance(self.manifold, Sphere)
        radius_cost = float(chords(np.array(radius)) if is_angle else radius) ** 2
        roundings = likely, 2 * self._slack, _TIE, _TOLERANCE
        kernel = compiled("bookkeeping").known_distances
        distances: Array = call(
            kernel, costs, probes.sizes, is_angle, keeps_order, radius_cost, roundings
        )
        distances[~self._bounds(probes.sizes)] = np.nan
        return distances

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        is_angle = isinstance(self.manifold, Sphere)
        radius = chords(distance) if is_angle else distance
        radius = np.where(self._bounds(query_norm) & (radius < _LONGEST_DISTANCE), radius, np.inf)
        if not self.precision:
            return radius
        # Narrow floats also have little range, and some engines normalise in them.
        moved = radius + 2 * self.precision * query_norm + 2.0**-24 * self.dim**0.5
        return np.asarray(np.sqrt(moved**2 + 8 * self.precision) if is_angle else moved)

    def _bounds(self, query_norm: Array) -> Array:
        """A very long query is pulled in on its way to the index, and the owner's rows are not."""
        return np.asarray(self.is_bounded & (query_norm < LARGEST_NORM / 2))

    def _encode_block(self, points: Array) -> Array:
        given = points if self.is_bounded else self.manifold.from_canonical(points)
        return given.reshape(len(points), self.dim)
