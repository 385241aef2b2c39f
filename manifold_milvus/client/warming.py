"""Loading the compiled kernels ahead of the first request."""

import gc

import numpy as np

from manifold_milvus.adapters import fit_adapter
from manifold_milvus.adapters.own_vector import OwnVectorAdapter
from manifold_milvus.arrays import Array
from manifold_milvus.manifolds import (
    SPD,
    Elastic,
    Euclidean,
    Grassmann,
    Hyperbolic,
    Kendall,
    Manifold,
    Rotation,
)
from manifold_milvus.search.memory import MemoryCorpus
from manifold_milvus.snapshot import Snapshot
from manifold_milvus.spectral.building import BuildRequest
from manifold_milvus.spectral.scores import load_kernels

# Together they call every kernel that a geodesic search can need.
_MANIFOLDS = (
    SPD(n=2),
    Grassmann(n=20, k=2),
    Kendall(n_landmarks=4),
    Elastic(n_points=8),
    Hyperbolic(n=2),
    Rotation(),
)


def warm_up(*manifolds: Manifold) -> None:
    """Load the kernels that these manifolds need, or all, so that no later request waits for them.

    The first call on a machine compiles them, which takes some seconds.
    """
    for manifold in manifolds or _MANIFOLDS:
        points = _points(manifold, 24)
        Snapshot.of(manifold, points).search(points, limit=2)
    if not manifolds:
        _warm_up_spectral()
        _warm_up_attached()
    gc.collect()  # Numba leaves so many new objects that an early request would pause for this


def _warm_up_spectral() -> None:
    adapter, _ = fit_adapter(Euclidean(n=2), None)
    rows = MemoryCorpus.of_points(adapter, _points(adapter.manifold, 24))
    load_kernels(BuildRequest({}).build(adapter, rows.batch, rows.digests, None))


def _warm_up_attached() -> None:
    adapter = OwnVectorAdapter(
        manifold=Euclidean(n=2), is_bounded=True, is_proved=True, precision=0, is_unquantised=True
    )
    adapter.known_distances(
        np.ones((1, 2)), adapter.probes(np.ones((1, 2))), np.inf, keeps_order=True
    )


def _points(manifold: Manifold, count: int) -> Array:
    tangents = np.random.default_rng(0).normal(size=(count, manifold.dim))
    return manifold.exp(manifold.origin(), tangents / (9 * manifold.dim**0.5))
