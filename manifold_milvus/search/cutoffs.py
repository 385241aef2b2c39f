"""For each query, the cost beyond which a row cannot enter its result."""

import numpy as np

from manifold_milvus.adapters import Adapter
from manifold_milvus.adapters.base import Probes
from manifold_milvus.arrays import Array

# An early stop waits for this many ratios, and allows for this many standard deviations.
_FEWEST_RATIOS, _DEVIATIONS = 20, 3


class Cutoffs:
    """Those that the adapter proves."""

    are_proved = True

    def __init__(self, adapter: Adapter, probes: Probes) -> None:
        self._adapter, self._probes = adapter, probes
        self._bounds: Array | None = None
        self.values = np.full(len(probes.sizes), np.inf)

    def observe(self, queries: Array, costs: Array, distances: Array) -> None:
        """Learn from some candidates that were measured."""

    def update(self, bounds: Array) -> None:
        """``bounds`` are the distances that a row must not exceed."""
        if bounds is not self._bounds:
            self._bounds, self.values = bounds, self._adapter.cutoffs(bounds, self._probes)


class LikelyCutoffs(Cutoffs):
    """Lower ones, for an approximate index, under which nothing can be proved anyway.

    A row is unlikely to win if its vector distance is far more of its geodesic than is usual.
    """

    are_proved = False

    def __init__(self, adapter: Adapter, probes: Probes) -> None:
        super().__init__(adapter, probes)
        self._counts, self._sums, self._squares = np.zeros((3, len(self.values)))

    def observe(self, queries: Array, costs: Array, distances: Array) -> None:
        usable = (distances > 0) & (distances < np.inf)
        ratios = np.sqrt(costs[usable].clip(0)) / distances[usable]
        queries, count = queries[usable], len(self.values)
        self._counts += np.bincount(queries, minlength=count)
        self._sums += np.bincount(queries, ratios, count)
        self._squares += np.bincount(queries, ratios**2, count)

    def update(self, bounds: Array) -> None:
        self.values = self._adapter.cutoffs(bounds, self._probes)
        ready = (self._counts >= _FEWEST_RATIOS) & (bounds > 0) & (bounds < np.inf)
        mean = self._sums[ready] / self._counts[ready]
        variance = self._squares[ready] / self._counts[ready] - mean**2
        highest_ratio = mean + _DEVIATIONS * np.sqrt(variance.clip(0))
        self.values[ready] = np.minimum(self.values[ready], (highest_ratio * bounds[ready]) ** 2)
