"""A product's vector: those of its factors, weighted and end to end."""

from functools import cached_property
from typing import Annotated, Literal, Self, cast

import numpy as np
from pydantic import Field

from manifold_milvus.adapters.base import Adapter
from manifold_milvus.adapters.embedding import EmbeddingAdapter
from manifold_milvus.adapters.log_map import LogMapAdapter
from manifold_milvus.adapters.projections import KeptCoordinates
from manifold_milvus.arrays import Array
from manifold_milvus.manifolds import Product


class FactorsAdapter(Adapter):
    kind: Literal["factors"] = "factors"
    factors: tuple[
        Annotated["LogMapAdapter | EmbeddingAdapter | FactorsAdapter", Field(discriminator="kind")],
        ...,
    ]
    coordinates: KeptCoordinates | None = None

    def shortened(self, sample: Array) -> Self:
        return self.replaced(coordinates=KeptCoordinates.fit(self._encode_block(sample)))

    @property
    def dim(self) -> int:
        return self.coordinates.dim if self.coordinates else sum(f.dim for f in self.factors)

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        """Factors of known stretch share the distance. Any other may take all of it."""
        radius = distance if np.isfinite(self._stretches).any() else np.zeros_like(distance)
        for factor, scale, stretch in zip(self.factors, self._scales, self._stretches, strict=True):
            if stretch == np.inf:
                own = factor.search_radius(distance / scale, query_norm / scale)
                radius = np.hypot(radius, scale * own)
        return radius

    def _encode_block(self, points: Array) -> Array:
        parts = zip(self.factors, self._scales, self._product.parts(points), strict=True)
        scaled = [scale * factor.encode_canonical(part) for factor, scale, part in parts]
        vectors = np.hstack(scaled)
        return self.coordinates.project(vectors) if self.coordinates else vectors

    @cached_property
    def rounding(self) -> float:
        return float(np.dot(self._product.scales, [factor.rounding for factor in self.factors]))

    @property
    def _product(self) -> Product:
        return cast(Product, self.manifold)

    @cached_property
    def _stretches(self) -> list[float]:
        return [factor.manifold.stretch(factor.name) for factor in self.factors]

    @cached_property
    def _scales(self) -> list[float]:
        pairs = zip(self._product.scales, self._stretches, strict=True)
        return [scale / stretch if stretch < np.inf else scale for scale, stretch in pairs]
