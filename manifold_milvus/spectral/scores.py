"""The scores of a batch of queries at the nodes: all at once, or only where they are asked for."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array, positions
from manifold_milvus.kernels import dispatch
from manifold_milvus.spectral.diffusion import diffuse
from manifold_milvus.spectral.index import SpectralIndex

METHODS = ("spectral", "fsr", "diffusion")
# Up to this many numbers in φ, or from this share of the nodes, scoring all costs no more.
_SMALL_INDEX, _LARGE_SHARE = 2**20, 0.01
# A wider climb loses fewer nodes that only a lower one leads to.
_NARROWEST_CLIMB = 24


class NodeScores(ABC):
    """``seeds`` is a table of nodes, padded with −1, and ``weights`` their entries in y."""

    def __init__(self, index: SpectralIndex, seeds: Array, weights: Array, method: str) -> None:
        alpha, has_hops = index.settings.alpha, method == "spectral"
        self._index, self._seeds, self._weights = index, seeds, weights
        self._tails = index.tails if has_hops else np.ones_like(index.tails)
        gains = has_hops * (1 - alpha) * alpha ** np.arange(3)
        graph = map(index.array, ("indptr", "links", "link_weights"))
        self._hops = seeds, weights, *graph, gains

    @abstractmethod
    def at(self, nodes: Array) -> Array:
        """The scores of a table of nodes, with 0 for the node −1."""

    @abstractmethod
    def top(self, count: int) -> tuple[Array, Array]:
        """Tables of the best nodes and their scores, best first, padded with −1 and −∞."""

    def _observations(self) -> sparse.csr_array:
        queries, columns = np.nonzero(self._seeds >= 0)
        entries = self._weights[queries, columns], (queries, self._seeds[queries, columns])
        return sparse.csr_array(entries, (len(self._seeds), self._index.settings.nodes), np.float32)

    def _tenants(self) -> Iterator[tuple[int, int, int]]:
        """Each that has a seed, with its range of nodes."""
        starts = self._index.array("starts")
        for tenant in np.unique(
            np.searchsorted(starts, self._seeds[self._seeds >= 0], "right") - 1
        ):
            yield tenant, int(starts[tenant]), int(starts[tenant + 1])


def scores_for(
    index: SpectralIndex, seeds: Array, weights: Array, method: str, count: int
) -> NodeScores:
    """In the cheapest way to come by about ``count`` nodes a query."""
    if wants_all(index, method, count):
        return AllScores(index, seeds, weights, method)
    return (RemoteScores if index.remote else ClimbedScores)(index, seeds, weights, method)


def wants_all(index: SpectralIndex, method: str, count: int) -> bool:
    settings = index.settings
    if method == "diffusion" or index.remote:
        return method == "diffusion"
    is_cheap = (
        settings.nodes * settings.rank <= _SMALL_INDEX or count > _LARGE_SHARE * settings.nodes
    )
    # Without its exact hops, the paper's ranking can peak far from the seeds.
    return is_cheap or method == "fsr" or settings.options.index_type == "FLAT"


class AllScores(NodeScores):
    def __init__(self, index: SpectralIndex, seeds: Array, weights: Array, method: str) -> None:
        super().__init__(index, seeds, weights, method)
        observed = self._observations()
        self._table = np.zeros(observed.shape, np.float32)
        if method == "diffusion":
            self._table[:] = diffuse(index.adjacency, observed, index.settings.alpha)
            return
        for tenant, start, stop in self._tenants():
            vectors = index.array("vectors")[start:stop]
            embedded = (observed[:, start:stop] @ vectors) * self._tails[tenant]
            self._table[:, start:stop] = embedded @ vectors.T
        if method == "spectral":
            dispatch.call(dispatch.compiled("diffusing").add_hops, *self._hops, out=(self._table,))

    def at(self, nodes: Array) -> Array:
        return np.where(nodes >= 0, np.take_along_axis(self._table, nodes, 1), 0).astype(float)

    def top(self, count: int) -> tuple[Array, Array]:
        shape = len(self._table), min(count, self._table.shape[1])
        costs, nodes, nothing = np.empty(shape), np.empty(shape, int), np.empty((0, 0), np.float32)
        kernel, seconds = (
            dispatch.compiled("scans").cheapest_by_floors,
            3e-10 * self._table.shape[1],
        )
        dispatch.run(
            kernel, len(nodes), seconds, nothing, nothing, out=(-self._table, costs, nodes)
        )
        return nodes, -costs


class ClimbedScores(NodeScores):
    def at(self, nodes: Array) -> Array:
        scores, kernel = np.empty(nodes.shape), dispatch.compiled("diffusing").scores_at
        seconds = 1e-5 + 3e-10 * nodes.shape[1] * self._index.settings.rank
        dispatch.run(kernel, len(nodes), seconds, *self._inputs(), nodes, out=(scores,))
        return scores

    def top(self, count: int) -> tuple[Array, Array]:
        shape = len(self._seeds), max(count, _NARROWEST_CLIMB)
        costs, nodes = np.empty(shape), np.empty(shape, int)
        kernel, seconds = (
            dispatch.compiled("diffusing").climb,
            3e-9 * shape[1] * self._index.settings.rank,
        )
        dispatch.run(kernel, len(nodes), seconds, *self._inputs(), out=(costs, nodes))
        return nodes[:, :count], -costs[:, :count]

    def _inputs(self) -> tuple[Array, ...]:
        return *self._hops, self._index.array("starts"), self._vectors(), self._tails

    def _vectors(self) -> Array:
        return self._index.array("vectors")


class RemoteScores(ClimbedScores):
    """Milvus ranks by dot product. Its best nodes and the seeds' neighbours get their hops here."""

    def __init__(self, index: SpectralIndex, seeds: Array, weights: Array, method: str) -> None:
        super().__init__(index, seeds, weights, method)
        assert index.remote
        self._remote, observed = index.remote, self._observations()
        self._known, self._rows = np.empty(0, int), np.empty((0, index.settings.rank), np.float32)
        self._fetch(seeds)
        self._embedded = []
        for tenant, start, stop in self._tenants():
            own = (start <= self._known) & (self._known < stop)
            vectors = (observed[:, self._known[own]] @ self._rows[own]) * self._tails[tenant]
            self._embedded.append((start, stop, vectors))

    def at(self, nodes: Array) -> Array:
        scores, rows = super().at(nodes), self._fetch(nodes)
        for start, stop, vectors in self._embedded:
            for query, own in enumerate((start <= nodes) & (nodes < stop)):
                scores[query, own] += self._rows[rows[query, own]] @ vectors[query]
        return scores

    def top(self, count: int) -> tuple[Array, Array]:
        observed = self._observations()
        around = (observed + observed @ self._index.adjacency).tocsr()
        lists = [self._remote.top(v, 2 * count, start, stop) for start, stop, v in self._embedded]
        found = [
            np.unique(
                [*around.indices[start:stop], *(n for best in lists for n in best[query] if n >= 0)]
            )
            for query, (start, stop) in enumerate(pairwise(around.indptr))
        ]
        nodes = np.full((len(found), max(count, *map(len, found))), -1)
        for query, own in enumerate(found):
            nodes[query, : len(own)] = own
        scores = np.where(nodes >= 0, self.at(nodes), -np.inf)
        order = np.argsort(-scores, axis=1)[:, :count]
        return np.take_along_axis(nodes, order, 1), np.take_along_axis(scores, order, 1)

    def _vectors(self) -> Array:
        return np.empty((self._index.settings.nodes, 0), np.float32)

    def _fetch(self, nodes: Array) -> Array:
        """Where each node's vector is among those fetched."""
        if len(new := np.setdiff1d(nodes[nodes >= 0], self._known)):
            self._known = np.append(self._known, new)
            self._rows = np.vstack([self._rows, self._remote.at(new)])
        return positions(self._known, nodes.ravel()).reshape(nodes.shape)
