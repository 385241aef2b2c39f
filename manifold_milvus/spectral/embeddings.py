"""Spectral embeddings of rows, and of whatever is made of rows: queries, new rows and items.

Diffusion gives x = (1 − α)(I − α𝒲)⁻¹y. With 𝒲 ≈ UΛUᵀ, h(λ) = (1 − α)/(1 − αλ) and φ = U·h(Λ)^½,
the paper ranks by φ·φᵀy. A low rank blurs the nearest hits, so by default the first two hops are
exact and the eigenvectors carry the rest:

    x = (1 − α)(I + α𝒲 + α²𝒲²)y + φ(αΛ)³φᵀy
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array, FrozenModel, PackedArray
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.spectral.eigen import leading_eigenpairs
from manifold_milvus.spectral.graph import Graph


@dataclass(frozen=True)
class Embeddings:
    """For each row: φ, the graph nodes that it stands on, and its first two hops from there.

    All three are linear, so a weighted sum of rows is embedded by the same sum of theirs.
    """

    vectors: Array
    anchors: sparse.csr_array
    hops: sparse.csr_array

    def take(self, rows: Array) -> Self:
        return type(self)(self.vectors[rows], self.anchors[rows], self.hops[rows])

    def combine(self, weights: sparse.csr_array) -> Self:
        single = weights.astype(np.float32)
        return type(self)(single @ self.vectors, single @ self.anchors, single @ self.hops)


class Spectrum(FrozenModel):
    alpha: float
    eigenvalues: PackedArray

    def transfer(self) -> Array:
        """The low-pass filter h at the kept eigenvalues."""
        return np.asarray((1 - self.alpha) / (1 - self.alpha * self.eigenvalues.array))

    def queries(self, observed: Embeddings, *, exact_hops: bool) -> Embeddings:
        """Embedded observations y as queries: a row scores vectors·φ + hops·anchors."""
        if not exact_hops:
            return Embeddings(
                observed.vectors, observed.anchors, sparse.csr_array(observed.hops.shape)
            )
        tail = ((self.alpha * self.eigenvalues.array) ** 3).astype(np.float32)
        return Embeddings(observed.vectors * tail, observed.anchors, observed.hops)


@dataclass(frozen=True)
class Decomposition:
    graph: Graph
    spectrum: Spectrum
    node_vectors: Array

    @classmethod
    def of(cls, graph: Graph, rank: int, alpha: float) -> Self:
        values, vectors = leading_eigenpairs(graph.adjacency, rank, alpha)
        spectrum = Spectrum(alpha=alpha, eigenvalues=PackedArray.of(values))
        vectors *= np.sqrt(spectrum.transfer()).astype(np.float32)
        return cls(graph, spectrum, vectors)

    def embeddings(self, rows: Array) -> Embeddings:
        nodes, adjacency = self.graph.node_of_row[rows], self.graph.adjacency
        alpha, count = self.spectrum.alpha, len(nodes)
        anchors = sparse.csr_array(
            (np.ones(count), nodes, np.arange(count + 1)), (count, adjacency.shape[0])
        )
        first = alpha * adjacency[nodes]
        hops = (1 - alpha) * (anchors + first + alpha * first @ adjacency)
        return Embeddings(self.node_vectors[nodes], anchors, hops)


def closeness(found: Neighbours, width: int) -> sparse.csr_array:
    """Weights exp(−(d / dₗₐₛₜ)²) of each query's neighbours, whose ids are column numbers."""
    furthest = np.full(len(found.counts), np.finfo(float).tiny)
    np.maximum.at(furthest, found.queries, found.values)
    weights = np.exp(-((found.values / furthest[found.queries]) ** 2))
    return sparse.csr_array((weights, (found.queries, found.ids)), (len(found.counts), width))
