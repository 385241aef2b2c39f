"""Loading the compiled kernels ahead of the first request."""

import numpy as np

from manifold_milvus.manifolds import SPD, Elastic, Grassmann, Kendall, Manifold
from manifold_milvus.snapshot import Snapshot


def warm_up(*manifolds: Manifold) -> None:
    """Load the kernels that these manifolds need, or all, so that no later request waits for them.

    The first call on a machine compiles them, which takes some seconds.

    Parameters
    ----------
    *manifolds
        Those that will be searched.
    """
    for manifold in manifolds or (
        SPD(n=2),
        Grassmann(n=20, k=2),
        Kendall(n_landmarks=4),
        Elastic(n_points=8),
    ):
        tangents = np.random.default_rng(0).normal(size=(24, manifold.dim)) / (
            9 * manifold.dim**0.5
        )
        points = manifold.exp(manifold.origin(), tangents)
        Snapshot.of(manifold, points).search(points, limit=2)
