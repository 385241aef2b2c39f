"""Vectors for the Poincaré ball, where the log map folds distant branches onto each other."""

from typing import Literal, Self

import numpy as np

from manifold_milvus.adapters.base import (
    FLOAT32_ROUNDING,
    LENIENCE,
    UNDERFLOW,
    Adapter,
    Nearest,
    Probes,
    Shortlists,
)
from manifold_milvus.arrays import Array, norms
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.hyperbolic import depth
from manifold_milvus.manifolds.sphere import with_lengths

# A smaller factor only lowers a cost, and this one stays within float32.
_LARGEST_FACTOR = 2.0**60
_FURTHEST = 200.0
# Wider than the sphere of directions, so that a band's own rows come before any other's.
_BAND_SPACING = 2.5
_USUAL_BANDS, _MOST_BANDS = 16, 40


class InnerProductAdapter(Adapter):
    """With a = 1/(1 − ‖x‖²), the distance from a fixed q rises with

        a·‖x − q‖² = [a‖x‖², −2a·x, a] · [1, q, ‖q‖²].

    The outer terms are shrunk by more than float32 can add to the sum, so an engine's inner
    product is a proved lower bound. Only an exact scan finds its best rows.
    """

    metric = "IP"
    kind: Literal["inner"] = "inner"

    @classmethod
    def fit(cls, manifold: Manifold, sample: Array) -> Self:
        return cls(manifold=manifold)

    @property
    def dim(self) -> int:
        return self.manifold.dim + 2

    def _encode_block(self, points: Array) -> Array:
        # The terms' sizes sum to at most 2a(‖x‖² + ‖q‖²), and each is rounded dim + 2 times.
        shrunk = 1 - 2.02 * (self.dim + 4) * FLOAT32_ROUNDING
        terms = [shrunk * norms(points) ** 2, -2 * points, np.full(len(points), shrunk)]
        factors = np.minimum(1 / depth(points), _LARGEST_FACTOR)
        return np.asarray(-factors[:, None] * np.column_stack(terms))

    def index_vectors(self, canonical: Array) -> Array:
        return self.encode_canonical(canonical).astype(np.float32)

    def probes(self, queries: Array) -> Probes:
        vectors = np.ones((len(queries), self.dim), np.float32)
        vectors[:, 1:-1], vectors[:, -1] = queries, np.einsum("ij,ij->i", queries, queries)
        return Probes(vectors, depth(queries))

    def costs(self, probes: Probes, stored: Array) -> Array:
        return np.asarray(-probes.vectors.astype(float) @ stored.T)

    def cutoffs(self, distance: Array, probes: Probes) -> Array:
        half = np.where(distance < _FURTHEST, distance * LENIENCE / 2, np.inf)
        return np.asarray(probes.sizes * np.sinh(half) ** 2 * LENIENCE + UNDERFLOW)


class BandAdapter(Adapter):
    """A direction, and the band of width 1 in which the distance from the origin lies.

    Within a band the nearest rows are those nearest in direction, which an approximate index can
    find. So a query searches each band apart. Here a cost is a lower bound on the distance, from

        sinh²(d/2) = sinh²((r − s)/2) + sinh r · sinh s · ‖u − v‖²/4.
    """

    kind: Literal["bands"] = "bands"
    bands: int = _USUAL_BANDS

    @classmethod
    def fit(cls, manifold: Manifold, sample: Array) -> Self:
        if len(sample) < 3:
            return cls(manifold=manifold)
        return cls(manifold=manifold, bands=min(int(_radii(sample).max()) + 1, _MOST_BANDS))

    @property
    def dim(self) -> int:
        return self.manifold.dim + 1

    def _encode_block(self, points: Array) -> Array:
        bands = np.minimum(np.floor(_radii(points)), self.bands - 1)
        return np.column_stack([with_lengths(points, np.ones(len(points))), self._offsets(bands)])

    def probes(self, queries: Array) -> Probes:
        return Probes(self.index_vectors(queries), _radii(queries))

    def shortlists(
        self, nearest: Nearest, probes: Probes, count: int, cutoffs: Array, exact: bool
    ) -> Shortlists:
        bands, queries = np.arange(self.bands), len(probes.sizes)
        vectors = np.repeat(probes.vectors[:, None], self.bands, axis=1)
        vectors[:, :, -1] = self._offsets(bands)
        slots, squares = (
            side.reshape(queries, self.bands, count)
            for side in nearest(vectors.reshape(-1, self.dim), count, None)
        )
        own = squares < (4 + _BAND_SPACING**2) / 2
        floors = self._floors(
            probes.sizes[:, None, None], bands[:, None], np.where(own, squares, 0)
        )
        costs = np.where(own, floors, np.inf)
        frontier = costs[:, :, -1].min(axis=1)
        if not exact:  # the bound is loose, and without a proof to gain, one round is enough
            frontier = np.maximum(frontier, np.finfo(float).max)
        order = np.argsort(costs.reshape(queries, -1), axis=1, kind="stable")
        order += np.arange(0, costs.size, self.bands * count)[:, None]
        return Shortlists(np.where(own, slots, -1).take(order), costs.take(order), frontier)

    def costs(self, probes: Probes, stored: Array) -> Array:
        directions = probes._replace(vectors=probes.vectors[:, :-1])
        bands = np.rint(stored[:, -1] / _BAND_SPACING + self.bands // 2).astype(float)
        return self._floors(probes.sizes[:, None], bands, super().costs(directions, stored[:, :-1]))

    def cutoffs(self, distance: Array, probes: Probes) -> Array:
        return np.asarray(distance * LENIENCE + 1e-9)

    def _offsets(self, bands: Array) -> Array:
        return np.asarray(_BAND_SPACING * (bands - self.bands // 2))

    def _floors(self, radii: Array, bands: Array, squares: Array) -> Array:
        outer = np.where(bands < self.bands - 1, bands + 1, np.inf)
        gaps = np.maximum(bands - radii, radii - outer).clip(0)
        chords = (squares - 4 * self._slack * (1 + self._offsets(bands) ** 2)).clip(0)
        sideways = np.sinh(radii) * np.sinh(bands) * chords / 4
        return np.asarray(2 * np.arcsinh(np.sqrt(np.sinh(gaps / 2) ** 2 + sideways)))


def _radii(points: Array) -> Array:
    return np.asarray(2 * np.arcsinh(norms(points) / np.sqrt(depth(points))))
