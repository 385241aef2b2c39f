"""How well vectors stand for geodesics on given data (Turaga and Chellappa 2010, section 4)."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.adapters.fitting import fit_adapter
from manifold_milvus.arrays import Array, draw, norms
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold

_MOST_POINTS = 500


@dataclass(frozen=True)
class EmbeddingReport:
    """Geodesic distances d and vector distances e of random pairs of different points."""

    vector: str
    geodesic: Array = field(repr=False)
    euclidean: Array = field(repr=False)

    @property
    def mean_error(self) -> float:
        """The mean of d² − e², which the paper argues is near zero (its equation 7)."""
        return float(np.mean(self.geodesic**2 - self.euclidean**2))

    @property
    def ratios(self) -> Array:
        """e / d of each pair."""
        return np.asarray(self.euclidean / self.geodesic)

    def __str__(self) -> str:
        low, median, high = np.quantile(self.ratios, [0, 0.5, 1])
        share = self.mean_error / np.mean(self.geodesic**2)
        return (
            f"{self.vector} vector on {len(self.geodesic)} pairs: e/d runs from {low:.3f} to "
            f"{high:.3f} with median {median:.3f}; mean d² − e² is {self.mean_error:.3g}, "
            f"{share:.1%} of mean d²"
        )


def embedding_report(
    manifold: Manifold, points: ArrayLike, *, vector: str = "auto", pairs: int = 2000
) -> EmbeddingReport:
    """Fit an adapter on a stack as a collection would, and compare its distances on random pairs.

    ``vector`` is one of the manifold's ``vector_names()``, or "auto" to choose by trial.
    """
    adapter, _ = fit_adapter(manifold, points, vector, "euclidean")
    valid = adapter.manifold.validate(points)
    canonical = adapter.manifold.canonical(valid[draw(len(valid), _MOST_POINTS)])
    first, second = np.triu_indices(len(canonical), 1)
    chosen = draw(len(first), pairs)
    first, second = first[chosen], second[chosen]
    geodesic = adapter.manifold.pair_distances(canonical, first, canonical, second)
    if not (apart := geodesic > 0).any():
        raise InvalidInputError("a report needs at least two different points")
    vectors = adapter.encode_canonical(canonical)
    euclidean = np.array(
        [norms(vectors[i] - vectors[j]) for i, j in zip(first, second, strict=True)]
    )
    return EmbeddingReport(adapter.name, geodesic[apart], euclidean[apart])
