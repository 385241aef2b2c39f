"""Principal components in the tangent space at the mean."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds.base import Manifold
from manifold_milvus.manifolds.means import mean_of


@dataclass(frozen=True, eq=False)
class TangentPCA:
    """What ``tangent_pca`` finds. The axes are in order of falling variance.

    Attributes
    ----------
    scores : ndarray, shape (n_points, n_axes)
        Each point's place on each axis, in the unit of the distance.
    shares : ndarray, shape (n_axes,)
        Each axis's share of the variance.
    """

    manifold: Manifold
    scores: Array = field(repr=False)
    shares: Array
    _pole: Array = field(repr=False)
    _centre: Array = field(repr=False)
    _directions: Array = field(repr=False)

    def transform(self, points: Any) -> Array:
        """The scores of other points, of shape (n_points, n_axes)."""
        tangents = self.manifold.canonical_log(self._pole, self.manifold.prepare(points))
        return np.asarray((tangents - self._centre) @ self._directions.T)

    def along(self, axis: int, deviations: ArrayLike) -> Any:
        """The points that lie so many standard deviations along an axis, which counts from 0."""
        if axis not in range(len(self.shares)):
            raise InvalidInputError(f"axis must be from 0 to {len(self.shares) - 1}, not {axis!r}")
        step = self.scores[:, axis].std(ddof=1) * self._directions[axis]
        tangents = self._centre + np.reshape(deviations, (-1, 1)) * step
        points = self.manifold.canonical_exp(self._pole, tangents)
        return self.manifold.present(self.manifold.from_canonical(points))


def tangent_pca(manifold: Manifold, points: Any) -> TangentPCA:
    """The principal components of two or more points' log maps at their Karcher mean."""
    manifold = manifold.fit(points)
    canonical = manifold.prepare(points)
    if len(canonical) < 2:
        raise InvalidInputError("principal components need two or more points")
    pole = mean_of(manifold, canonical)
    tangents = manifold.canonical_log(pole, canonical)
    # At a chordal or an elastic mean, the tangent vectors do not average to zero.
    centre = tangents.mean(axis=0)
    centred = tangents - centre
    directions = np.linalg.svd(centred, full_matrices=False).Vh[: len(centred) - 1]
    # As in scikit-learn, each direction's largest entry is positive.
    largest = np.abs(directions).argmax(axis=1, keepdims=True)
    directions *= np.sign(np.take_along_axis(directions, largest, axis=1))
    scores = centred @ directions.T
    variances = scores.var(axis=0)
    shares = variances / (variances.sum() or 1)
    return TangentPCA(manifold, scores, shares, pole, centre, directions)
