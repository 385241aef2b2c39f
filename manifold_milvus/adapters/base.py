"""What every adapter does: points to vectors, and geodesic distances to vector distances."""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import PositiveFloat, field_serializer, field_validator

from manifold_milvus.arrays import Array, FrozenModel, PackedArray, blocks, norms
from manifold_milvus.manifolds import Manifold, refuse

# Index vectors are pulled into this ball so that float32 never overflows. Projecting onto a ball
# brings no two vectors further apart, so every bound survives.
LARGEST_NORM = 2.0**30
_FLOAT32_ROUNDING = 2.0**-24
_UNDERFLOW = 1e-30


class Adapter(FrozenModel):
    """Maps points to vectors whose distances bound the geodesic distance from below.

    ``unit`` is the length that becomes 1 in the index, which keeps data in volts² or tesla²
    within float32's range.
    """

    manifold: Manifold
    pole: PackedArray
    unit: PositiveFloat = 1

    @field_validator("manifold", mode="before")
    @classmethod
    def _read_manifold(cls, value: Any) -> Any:
        return Manifold.from_spec(value) if isinstance(value, dict) else value

    @field_serializer("manifold")
    def _write_manifold(self, manifold: Manifold) -> dict[str, Any]:
        return manifold.to_spec()

    @property
    @abstractmethod
    def name(self) -> str:
        """The vector's name, as ``create_collection(vector=)`` takes it."""

    @property
    @abstractmethod
    def dim(self) -> int:
        """The length of a vector."""

    @abstractmethod
    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        """The furthest that the vector of a point within ``distance`` lies from the query's."""

    @abstractmethod
    def _encode_block(self, points: Array) -> Array: ...

    @abstractmethod
    def _estimate_rounding(self) -> float: ...

    @cached_property
    def rounding(self) -> float:
        """An allowance for float64 error in a vector or a distance."""
        return self._estimate_rounding()

    def encode(self, points: ArrayLike) -> Array:
        """The float64 vectors of points as users hold them, shape (count, dim)."""
        return self.encode_canonical(self.manifold.prepare(points))

    def encode_canonical(self, points: Array) -> Array:
        vectors = np.empty((len(points), self.dim))
        for block in blocks(len(points), max(points[:1].size, self.dim)):
            vectors[block] = self._encode_block(points[block])
        if not np.isfinite(vectors.sum()):
            refuse(
                ~np.isfinite(vectors).all(axis=1),
                f"has no finite {self.name} vector; mend the manifold's map, or drop that row",
            )
        return vectors

    def to_index(self, vectors: Array) -> Array:
        """Vectors as an index holds them: in ``unit``s, bounded, and float32."""
        divisors = np.maximum(self.unit, norms(vectors) / LARGEST_NORM)
        return np.asarray(vectors / divisors[:, None], np.float32)

    def index_vectors(self, canonical: Array) -> Array:
        return self.to_index(self.encode_canonical(canonical))

    def index_cutoff(self, distance: Array, query_norm: Array) -> Array:
        """The largest squared distance that an index can report for a point within ``distance``.

        With R the search radius and r the query's norm, such a point's vector is no longer than
        r + R. Rounding both vectors to float32, and summing D products in any order, expanded
        into dot products or not, then errs by less than (D + 16)·2⁻²⁴·(2r + R)².
        """
        rounding = self.rounding
        with np.errstate(over="ignore"):
            radius = self.search_radius(distance * (1 + 1e-9) + rounding, query_norm + rounding)
            radius, norm = (radius + rounding) / self.unit, query_norm / self.unit
            slack = 1.01 * (self.dim + 16) * _FLOAT32_ROUNDING * (2 * norm + radius) ** 2
            cutoff = radius**2 + slack + _UNDERFLOW
        return np.where(cutoff >= 0, cutoff, np.inf)  # a radius of NaN bounds nothing
