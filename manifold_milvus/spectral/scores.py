"""The scores that a batch of queries gives the nodes: at some, or at the best of all.

A query is a line of ``seeds``, which are nodes padded with −1, and of their ``weights`` in y.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array, blocks, sorted_positions
from manifold_milvus.kernels import dispatch
from manifold_milvus.search.neighbours import as_table
from manifold_milvus.spectral.index import SpectralIndex, transfer

# Up to this many numbers in φ, or from this share of the nodes, scoring all costs no more.
_SMALL_INDEX, _LARGE_SHARE = 2**20, 0.01
# A wider climb loses fewer nodes that only a lower one leads to.
_NARROWEST_CLIMB = 24


class Scores(Protocol):
    def at(self, nodes: Array) -> Array:
        """For a table of nodes, with 0 for the node −1."""

    def top(self, count: int) -> tuple[Array, Array]:
        """Tables of the best nodes and their scores, best first."""


class LowPass(NamedTuple):
    """The filter S·((g₀I + g₁𝒲 + g₂𝒲²) + φ·diag(tails)·φᵀ)·S, where S is diag(``scales``)."""

    gains: Array
    tails: Array
    scales: Array

    @classmethod
    def of_paper(cls, index: SpectralIndex) -> Self:
        tails = np.ones(index.array("eigenvalues").shape, np.float32)
        return cls(np.zeros(3), tails, np.ones(index.settings.nodes, np.float32))

    @classmethod
    def with_hops(cls, index: SpectralIndex, alphas: Sequence[float]) -> Self:
        """The sum of diffusions with these ``alphas``, each exact for its first two hops."""
        values = index.array("eigenvalues")
        gains = sum((1 - alpha) * alpha ** np.arange(3) for alpha in alphas)
        tails = sum((alpha * values) ** 3 * transfer(alpha, values) for alpha in alphas)
        tails /= transfer(index.settings.alpha, values)  # which φ holds already
        return cls.of_paper(index)._replace(gains=np.asarray(gains), tails=np.asarray(tails, "f4"))


@dataclass(frozen=True)
class TableScores:
    """Every node's score is at hand."""

    table: Array

    def at(self, nodes: Array) -> Array:
        return np.where(nodes >= 0, np.take_along_axis(self.table, nodes, 1), 0).astype(float)

    def top(self, count: int) -> tuple[Array, Array]:
        queries, size = self.table.shape
        costs = np.empty((queries, min(count, size)))
        nodes, nothing = np.empty(costs.shape, int), np.empty((0, 0), np.float32)
        kernel, out = dispatch.compiled("scans").cheapest_by_floors, (-self.table, costs, nodes)
        dispatch.run(kernel, queries, 3e-10 * size, nothing, nothing, out=out)
        return nodes, -costs


@dataclass(frozen=True)
class FilteredScores:
    """A ``LowPass`` applied to y, only where it is asked for."""

    index: SpectralIndex
    low_pass: LowPass
    seeds: Array
    weights: Array

    def at(self, nodes: Array) -> Array:
        index, kernels = self.index, dispatch.compiled("diffusing")
        scores, count = np.zeros(nodes.shape), len(nodes)
        seconds = 3e-6 + 3e-10 * nodes.shape[1] * index.settings.rank
        y = self.seeds, self._scaled_weights
        dispatch.run(kernels.add_hops, count, seconds, y, self._graph, nodes, out=(scores,))

        seeds, wanted, starts = self.seeds, nodes, index.array("starts")
        if index.remote:  # the rows of φ that are fetched get numbers of their own
            fetched = np.union1d(seeds[seeds >= 0], nodes[nodes >= 0])
            seeds, wanted = sorted_positions(fetched, seeds), sorted_positions(fetched, nodes)
            starts, vectors = fetched.searchsorted(starts), index.remote.at(fetched)
        else:
            vectors = index.array("vectors")
        y, spectrum = (seeds, y[1]), (starts, vectors, self.low_pass.tails)
        dispatch.run(kernels.add_tails, count, seconds, y, spectrum, wanted, out=(scores,))
        return np.asarray(scores * self.low_pass.scales[nodes])

    def top(self, count: int) -> tuple[Array, Array]:
        settings = self.index.settings
        if self.index.remote:
            return self._top_inside_milvus(count)
        is_small = settings.nodes * settings.rank <= _SMALL_INDEX
        is_cheap = is_small or count > _LARGE_SHARE * settings.nodes
        # Without exact hops, the paper's ranking can peak far from the seeds.
        can_climb = self.low_pass.gains.any() and settings.options.index_type != "FLAT"
        if can_climb and not is_cheap:
            return self._top_by_climbing(count)
        parts = map(self._take, blocks(len(self.seeds), settings.nodes // 4))
        nodes, scores = zip(*(part._everywhere().top(count) for part in parts), strict=True)
        return np.vstack(nodes), np.vstack(scores)

    def _everywhere(self) -> TableScores:
        observed = observations(self.index, self.seeds, self._scaled_weights)
        table, gains = np.zeros(observed.shape, np.float32), self.low_pass.gains
        if gains.any():
            adjacency = self.index.adjacency
            spread = gains[1] * observed + gains[2] * (observed @ adjacency)
            table += (gains[0] * observed + spread @ adjacency).toarray()
        for tenant, start, stop in self._tenants():
            vectors = self.index.array("vectors")[start:stop]
            embedded = (observed[:, start:stop] @ vectors) * self.low_pass.tails[tenant]
            table[:, start:stop] += embedded @ vectors.T
        return TableScores(table * self.low_pass.scales)

    def _top_by_climbing(self, count: int) -> tuple[Array, Array]:
        index, shape = self.index, (len(self.seeds), max(count, _NARROWEST_CLIMB))
        costs, nodes = np.full(shape, np.inf), np.full(shape, -1)
        spectrum = index.array("starts"), index.array("vectors"), self.low_pass.tails
        inputs = (self.seeds, self._scaled_weights), self._graph, spectrum, self.low_pass.scales
        seconds = 3e-9 * shape[1] * index.settings.rank
        kernel = dispatch.compiled("diffusing").climb
        dispatch.run(kernel, len(nodes), seconds, *inputs, out=(costs, nodes))
        return nodes[:, :count], -costs[:, :count]

    def _top_inside_milvus(self, count: int) -> tuple[Array, Array]:
        """Of the seeds, their neighbours, and the nodes that Milvus finds best by dot product."""
        index, observed = self.index, observations(self.index, self.seeds, self._scaled_weights)
        assert index.remote
        hopeful = observed + observed @ index.adjacency
        for tenant, start, stop in self._tenants():
            seeds = np.unique(self.seeds[(start <= self.seeds) & (self.seeds < stop)])
            embedded = (observed[:, seeds] @ index.remote.at(seeds)) * self.low_pass.tails[tenant]
            best = index.remote.top(embedded, 2 * count, start, stop)
            hopeful += observations(index, best, np.ones(best.shape))
        nodes = as_table(np.diff(hopeful.indptr), hopeful.indices.astype(int))
        nodes = np.pad(nodes, ((0, 0), (0, 1)), constant_values=-1)  # so that there is a column
        scores = np.where(nodes >= 0, self.at(nodes), -np.inf)
        order = np.argsort(-scores, axis=1)[:, :count]
        return np.take_along_axis(nodes, order, 1), np.take_along_axis(scores, order, 1)

    def _take(self, queries: slice) -> Self:
        return replace(self, seeds=self.seeds[queries], weights=self.weights[queries])

    @property
    def _scaled_weights(self) -> Array:
        return np.asarray(self.weights * self.low_pass.scales[self.seeds])

    @property
    def _graph(self) -> tuple[Array, ...]:
        return *map(self.index.array, ("indptr", "links", "link_weights")), self.low_pass.gains

    def _tenants(self) -> Iterator[tuple[int, int, int]]:
        """Each that has a seed, with its range of nodes."""
        starts = self.index.array("starts")
        for tenant in np.unique(starts.searchsorted(self.seeds[self.seeds >= 0], "right") - 1):
            yield tenant, int(starts[tenant]), int(starts[tenant + 1])


def observations(index: SpectralIndex, seeds: Array, weights: Array) -> sparse.csr_array:
    """Each query's y, as a row."""
    entries = weights[seeds >= 0], (np.nonzero(seeds >= 0)[0], seeds[seeds >= 0])
    return sparse.csr_array(entries, (len(seeds), index.settings.nodes), np.float32)


def load_kernels(index: SpectralIndex) -> None:
    """Score in every way, also in that which only a large index would choose."""
    seeds, low_pass = np.zeros((1, 1), int), LowPass.with_hops(index, [index.settings.alpha])
    scores = FilteredScores(index, low_pass, seeds, np.ones(seeds.shape))
    scores.at(seeds)
    scores._everywhere().top(1)
    scores._top_by_climbing(1)
