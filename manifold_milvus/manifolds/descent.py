"""Gradient descent to the Karcher mean, from a log and an exp map."""

from collections.abc import Callable

import numpy as np

from manifold_milvus.arrays import Array, blocks

Map = Callable[[Array, Array], Array]


def descend_to_mean(
    log: Map, exp: Map, start: Array, points: Array, weights: Array, tolerance: float, steps: int
) -> Array:
    """It stops when the mean tangent is below ``tolerance`` times the points' spread."""

    def pull_and_variance(base: Array) -> tuple[Array, float]:
        pull, variance = np.zeros(()), 0.0
        for block in blocks(len(points), base.size):
            tangents = log(base, points[block])
            pull = pull + weights[block] @ tangents
            variance += float(weights[block] @ np.sum(tangents**2, axis=1))
        return pull, variance

    mean, rate = np.array(start), 1.0
    pull, variance = pull_and_variance(mean)
    for _ in range(steps):
        strength = float(pull @ pull)
        if strength <= tolerance**2 * variance or rate < 1e-4:
            break
        trial = exp(mean, rate * pull[None])[0]
        trial_pull, trial_variance = pull_and_variance(trial)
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
