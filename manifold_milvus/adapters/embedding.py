"""Vectors for data on which the log map fails: the projector, the point itself, the square root."""

from typing import Literal, Self, cast

import numpy as np

from manifold_milvus.adapters.base import Adapter
from manifold_milvus.adapters.projections import KeptCoordinates, LeadingDirections
from manifold_milvus.arrays import Array, PackedArray
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.geometry import GramGeometry


class EmbeddingAdapter(Adapter):
    """The geometry's own embedding, less ``pole``: the sample's mean vector.

    Centring changes no distance, and shorter vectors lose less to float32.
    """

    kind: Literal["embedding"] = "embedding"
    coordinates: KeptCoordinates | None = None
    directions: LeadingDirections | None = None

    @classmethod
    def fit(cls, manifold: Manifold, sample: Array) -> Self:
        geometry, coordinates, directions = manifold.geometry, None, None
        if isinstance(geometry, GramGeometry):
            directions = LeadingDirections.fit(geometry.factor(sample))
        else:
            coordinates = KeptCoordinates.fit(geometry.embed(sample))
        uncentred = cls(
            manifold=manifold,
            pole=PackedArray.of(np.zeros(1)),
            coordinates=coordinates,
            directions=directions,
        )
        mean = uncentred._encode_block(sample).mean(axis=0)
        return uncentred.model_copy(update={"pole": PackedArray.of(mean)})

    @property
    def name(self) -> str:
        return self.manifold.geometry.vector_names()[-1]

    @property
    def dim(self) -> int:
        return self.pole.shape[0]

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        return self.manifold.geometry.embedding_radius(distance)

    def _encode_block(self, points: Array) -> Array:
        geometry = self.manifold.geometry
        if self.directions:
            vectors = self.directions.project(cast(GramGeometry, geometry).factor(points))
        else:
            vectors = geometry.embed(points)
        if self.coordinates:
            vectors = self.coordinates.project(vectors)
        return np.asarray(vectors - self.pole.array)

    def _estimate_rounding(self) -> float:
        return 1e-10 * float(np.linalg.norm(self.pole.array))
