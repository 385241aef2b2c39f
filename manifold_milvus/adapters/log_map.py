"""The tangent-space vector of Turaga and Chellappa (2010)."""

from functools import cached_property
from typing import Literal, Self

import numpy as np

from manifold_milvus.adapters.base import Adapter, Probes
from manifold_milvus.adapters.projections import KeptCoordinates
from manifold_milvus.arrays import Array, PackedArray
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.means import mean_of


class LogMapAdapter(Adapter):
    """A point's log map at the ``pole``, which is held in canonical form."""

    kind: Literal["log"] = "log"
    pole: PackedArray
    coordinates: KeptCoordinates | None = None

    @classmethod
    def fit(cls, manifold: Manifold, sample: Array) -> Self:
        """Put the pole at the Karcher mean of canonical points."""
        # Any pole keeps the proof, so more digits would buy nothing.
        pole = mean_of(manifold, sample, tolerance=1e-4, steps=20)
        coordinates = KeptCoordinates.fit(manifold.canonical_log(pole, sample))
        return cls(manifold=manifold, pole=PackedArray.of(pole), coordinates=coordinates)

    @property
    def dim(self) -> int:
        return self.coordinates.dim if self.coordinates else self.manifold.dim

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        return self.manifold.search_radius_at(self.pole.array, distance, query_norm)

    def probes(self, queries: Array) -> Probes:
        if self.manifold.query_gap(queries):  # they are no points, and so have no log map
            return self._scaled(np.zeros((len(queries), self.dim)), np.inf)
        return super().probes(queries)

    def _encode_block(self, points: Array) -> Array:
        vectors = self.manifold.canonical_log(self.pole.array, points)
        return self.coordinates.project(vectors) if self.coordinates else vectors

    @cached_property
    def rounding(self) -> float:
        return float(self.manifold.rounding(self.pole.array))
