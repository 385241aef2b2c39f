"""The tangent-space vector of Turaga and Chellappa (2010)."""

from typing import Literal, Self

from manifold_milvus.adapters.base import Adapter
from manifold_milvus.adapters.projections import KeptCoordinates
from manifold_milvus.arrays import Array, PackedArray
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.means import descend_to_mean


class LogMapAdapter(Adapter):
    """A point's log map at the ``pole``, which is held in canonical form."""

    kind: Literal["log"] = "log"
    coordinates: KeptCoordinates | None = None

    @classmethod
    def fit(cls, manifold: Manifold, sample: Array) -> Self:
        """Put the pole at the Karcher mean of canonical points."""
        # Any pole keeps the proof, so more digits would buy nothing.
        pole = descend_to_mean(manifold.geometry, sample, tolerance=1e-4, max_steps=20)
        return cls.at(manifold, pole, sample)

    @classmethod
    def at(cls, manifold: Manifold, pole: Array, sample: Array) -> Self:
        coordinates = KeptCoordinates.fit(manifold.geometry.log(pole, sample))
        return cls(manifold=manifold, pole=PackedArray.of(pole), coordinates=coordinates)

    @property
    def name(self) -> str:
        return "log"

    @property
    def dim(self) -> int:
        return self.coordinates.dim if self.coordinates else self.manifold.geometry.dim

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        return self.manifold.geometry.search_radius(distance, query_norm)

    def _encode_block(self, points: Array) -> Array:
        vectors = self.manifold.geometry.log(self.pole.array, points)
        return self.coordinates.project(vectors) if self.coordinates else vectors

    def _estimate_rounding(self) -> float:
        return self.manifold.geometry.rounding(self.pole.array)
