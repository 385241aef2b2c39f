"""Means on any manifold, from its log and exp maps."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array, blocks
from manifold_milvus.errors import InvalidInputError, InvalidPointError
from manifold_milvus.manifolds.base import Manifold
from manifold_milvus.manifolds.elastic import Elastic
from manifold_milvus.manifolds.geometry import Geometry


def karcher_mean(
    manifold: Manifold, points: ArrayLike, *, tolerance: float = 1e-12, max_steps: int = 200
) -> Array:
    """The point with the least sum of squared distances (Karcher 1977).

    Descent stops when the mean tangent is below ``tolerance`` times the points' spread. Widely
    spread points in positive curvature have several local means, and this is one of them.
    """
    _require_mean(manifold)
    mean = descend_to_mean(manifold.geometry, manifold.prepare(points), tolerance, max_steps)
    return np.asarray(manifold.from_canonical(mean[None])[0])


def cumulative_mean(manifold: Manifold, stream: Iterable[ArrayLike]) -> Array:
    """The one-pass mean of Turaga and Chellappa (2010, equation 11), in constant memory.

    ``stream`` yields points or stacks of them. The i-th point pulls the mean 1/i of the way.
    """
    _require_mean(manifold)
    geometry, mean, count = manifold.geometry, None, 0
    for batch in stream:
        try:
            points = manifold.prepare(batch)
        except InvalidPointError as error:
            raise InvalidPointError(count + error.index, error.problem) from None
        for point in points[:, None]:
            count += 1
            if mean is None:
                mean = point
            else:
                mean = geometry.exp(mean[0], geometry.log(mean[0], point) / count)
    if mean is None:
        raise InvalidInputError("a mean needs at least one point")
    return np.asarray(manifold.from_canonical(mean)[0])


def _require_mean(manifold: Manifold) -> None:
    manifold.require_usable()
    if isinstance(manifold, Elastic):
        raise InvalidInputError(
            "Elastic has no mean, as its log map neither aligns nor closes curves; take the member "
            "with the least sum of squared distances"
        )


def descend_to_mean(geometry: Geometry, points: Array, tolerance: float, max_steps: int) -> Array:
    """``karcher_mean`` on canonical points."""
    if not len(points):
        raise InvalidInputError("a mean needs at least one point")
    mean: Array = points[0]
    pull, variance = _pull_and_variance(geometry, mean, points)
    rate = 1.0
    for _ in range(max_steps):
        strength = float(pull @ pull)
        if strength <= tolerance**2 * variance or rate < 1e-4:
            break
        trial = geometry.exp(mean, rate * pull[None])[0]
        trial_pull, trial_variance = _pull_and_variance(geometry, trial, points)
        # Close to the mean the variance no longer resolves progress, but the pull does.
        if strength < 1e-10 * variance:
            improved = float(trial_pull @ trial_pull) < (1 - rate / 100) * strength
        else:
            improved = trial_variance < variance - rate * strength / 2
        if improved:
            mean, pull, variance = trial, trial_pull, trial_variance
            rate = min(1.0, 1.25 * rate)
        else:
            rate /= 2
    return mean


def _pull_and_variance(geometry: Geometry, base: Array, points: Array) -> tuple[Array, float]:
    total, squares = np.zeros(geometry.dim), 0.0
    for block in blocks(len(points), base.size):
        tangents = geometry.log(base, points[block])
        total += tangents.sum(axis=0)
        squares += float(np.sum(tangents**2))
    return total / len(points), squares / len(points)
