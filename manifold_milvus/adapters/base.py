"""What every adapter does: points to vectors, and geodesic distances to the index's costs.

A *cost* is what an index orders rows by: a squared distance, or minus an inner product.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import PositiveFloat
from scipy.spatial.distance import cdist

from manifold_milvus.arrays import Array, FrozenModel, blocks, sum_of_squares
from manifold_milvus.kernels.dispatch import call, compiled
from manifold_milvus.manifolds import refuse
from manifold_milvus.manifolds.base import ManifoldField

# Index vectors are pulled into this ball so that float32 never overflows. Projecting onto a ball
# brings no two vectors further apart, so every bound survives.
LARGEST_NORM = 2.0**30
FLOAT32_ROUNDING = 2.0**-24
UNDERFLOW = 1e-30
# An allowance for the relative float64 error of a distance.
LENIENCE = 1 + 1e-9

# As ``RowSource.nearest``: from vectors, a count and any cutoffs, to tables of slots and costs.
Nearest = Callable[[Array, int, Array | None], tuple[Array, Array]]


class Probes(NamedTuple):
    """Queries as an index takes them, with what their cutoffs depend on.

    ``gap`` is the cost of even a perfect match. At infinity the vectors say nothing.
    """

    vectors: Array
    sizes: Array
    gap: float = 0.0

    def take(self, rows: Array | slice) -> "Probes":
        return Probes(self.vectors[rows], self.sizes[rows], self.gap)


class Shortlists(NamedTuple):
    """A row for each query, cheapest first. No row outside it costs less than its ``frontier``."""

    slots: Array
    costs: Array
    frontier: Array


class Adapter(FrozenModel):
    """Maps points to vectors whose costs bound the geodesic distance from below.

    ``unit`` is the length that becomes 1 in the index, which keeps data in volts² or tesla²
    within float32's range. ``stops_early`` says that on the sample, a search which trusted the
    usual ratio of vector distance to geodesic missed next to nothing.
    """

    metric: ClassVar[Literal["L2", "IP"]] = "L2"
    # Whether an exact index that returns fewer rows than it was asked for has no more.
    ranks_every_row: ClassVar[bool] = True
    manifold: ManifoldField
    unit: PositiveFloat = 1
    stops_early: bool = False
    kind: str

    @property
    def name(self) -> str:
        """The vector's name, as ``create_collection(vector=)`` takes it."""
        return self.kind

    @property
    @abstractmethod
    def dim(self) -> int:
        """The length of a vector."""

    @abstractmethod
    def _encode_block(self, points: Array) -> Array: ...

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        """The furthest that the vector of a point within ``distance`` lies from the query's."""
        return np.full(np.shape(distance), np.inf)

    @cached_property
    def rounding(self) -> float:
        """An allowance for float64 error in a vector or a distance."""
        return 0.0

    def encode_canonical(self, points: Array) -> Array:
        if len(points) == 1:
            vectors = np.asarray(self._encode_block(points), float)
        else:
            vectors = np.empty((len(points), self.dim))
            for block in blocks(len(points), 4 * max(points[:1].size, self.dim)):
                vectors[block] = self._encode_block(points[block])
        if not sum_of_squares(vectors) < np.inf:
            refuse(
                ~np.isfinite(vectors).all(axis=1),
                f"has no finite {self.name} vector; mend the manifold's map, or drop that row",
            )
        return vectors

    def index_vectors(self, canonical: Array) -> Array:
        """Rows as an index holds them."""
        return self._scaled(self.encode_canonical(canonical)).vectors

    def probes(self, queries: Array) -> Probes:
        return self._scaled(self.encode_canonical(queries), self.manifold.query_gap(queries))

    def shortlists(
        self, nearest: Nearest, probes: Probes, count: int, cutoffs: Array, exact: bool
    ) -> Shortlists:
        slots, costs = nearest(probes.vectors, count, cutoffs)
        return Shortlists(slots, costs, costs[:, -1])

    @property
    def has_true_scores(self) -> bool:
        """Whether the index's scores are the manifold's own distances, but for rounding."""
        return False

    def enough_for(self, limit: int) -> int | None:
        """A length of shortlist that nearly always proves ``limit`` hits, if one is known."""
        return None

    def known_distances(
        self, costs: Array, probes: Probes, radius: float, keeps_order: bool
    ) -> Array:
        """A table of the distances that true scores tell, with NaN for the rest."""
        return np.full(costs.shape, np.nan)

    def costs(self, probes: Probes, stored: Array) -> Array:
        """What an index would report for each query and each of some index vectors."""
        return np.asarray(cdist(probes.vectors, stored, "sqeuclidean"))

    def cutoffs(self, distance: Array, probes: Probes) -> Array:
        """The highest cost that an index can report for a point within ``distance`` of each query.

        With R the search radius and r the query's norm, such a point's vector is no longer than
        r + R. Rounding both vectors to float32, and summing D products in any order, expanded
        into dot products or not, then errs by less than (D + 16)·2⁻²⁴·(2r + R)².
        """
        rounding = self.rounding
        radii = self.search_radius(distance * LENIENCE + rounding, probes.sizes + rounding)
        allowances = float(self.unit), rounding, probes.gap, self._slack, UNDERFLOW
        kernel = compiled("bookkeeping").squared_cutoffs
        return np.asarray(call(kernel, np.asarray(radii, float), probes.sizes, allowances))

    @cached_property
    def _slack(self) -> float:
        return 1.02 * (self.dim + 16) * FLOAT32_ROUNDING

    def _scaled(self, vectors: Array, gap: float = 0.0) -> Probes:
        """In ``unit``s, bounded, and float32."""
        kernel = compiled("bookkeeping").scaled
        scaled, lengths = call(kernel, vectors, float(self.unit), LARGEST_NORM)
        return Probes(scaled, lengths, gap)
