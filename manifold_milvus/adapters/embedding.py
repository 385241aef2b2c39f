"""Vectors for data on which the log map fails: the projector, the point itself, the square root."""

from functools import cached_property
from typing import Literal, Self

import numpy as np

from manifold_milvus.adapters.base import Adapter
from manifold_milvus.adapters.projections import KeptCoordinates, LeadingDirections
from manifold_milvus.arrays import Array, PackedArray
from manifold_milvus.manifolds import Manifold


class EmbeddingAdapter(Adapter):
    """The manifold's own embedding, less ``pole``: the sample's mean vector.

    Centring changes no distance, and shorter vectors lose less to float32.
    """

    kind: Literal["embedding"] = "embedding"
    pole: PackedArray
    coordinates: KeptCoordinates | None = None
    directions: LeadingDirections | None = None

    @classmethod
    def fit(cls, manifold: Manifold, sample: Array) -> Self:
        coordinates, directions = None, None
        if (factors := manifold.gram_factor(sample)) is not None:
            directions = LeadingDirections.fit(factors)
        else:
            coordinates = KeptCoordinates.fit(manifold.embed(sample))
        uncentred = cls(
            manifold=manifold,
            pole=PackedArray.of(np.zeros(1)),
            coordinates=coordinates,
            directions=directions,
        )
        mean = uncentred._encode_block(sample).mean(axis=0)
        return uncentred.replaced(pole=PackedArray.of(mean))

    @property
    def name(self) -> str:
        return next(name for name in self.manifold.vector_names() if name != "log")

    @property
    def dim(self) -> int:
        return self.pole.shape[0]

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        return self.manifold.embedding_radius(distance)

    def _encode_block(self, points: Array) -> Array:
        if self.directions and (factors := self.manifold.gram_factor(points)) is not None:
            vectors = self.directions.project(factors)
        else:
            vectors = self.manifold.embed(points)
        if self.coordinates:
            vectors = self.coordinates.project(vectors)
        return np.asarray(vectors - self.pole.array)

    @cached_property
    def rounding(self) -> float:
        return 1e-10 * float(np.linalg.norm(self.pole.array))
