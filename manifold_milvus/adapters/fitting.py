"""Choosing and fitting the adapter of a new collection."""

import logging

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.adapters.embedding import EmbeddingAdapter
from manifold_milvus.adapters.log_map import LogMapAdapter
from manifold_milvus.arrays import Array, draw, norms
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold

logger = logging.getLogger(__name__)

BuiltinAdapter = LogMapAdapter | EmbeddingAdapter

_SAMPLE_ROWS = 2000
_SAMPLE_NUMBERS = 2**23
_TRIAL_QUERIES = 16
_TRIAL_NEIGHBOURS = 10
# The log map is the shorter vector, so another must save a third of the geodesics to replace it.
_CLEAR_WIN = 2 / 3


def sample_size(point_shape: tuple[int, ...]) -> int:
    """How many points of a sample ``fit_adapter`` uses."""
    return int(np.clip(_SAMPLE_NUMBERS // np.prod(point_shape), 16, _SAMPLE_ROWS))


def fit_adapter(
    manifold: Manifold, sample: ArrayLike | None = None, vector: str = "auto"
) -> tuple[BuiltinAdapter, dict[str, float]]:
    """The fitted adapter and, if there was a choice, each vector's mean geodesics on the sample."""
    manifold.require_usable()
    names = manifold.geometry.vector_names()
    if str(vector) not in ("auto", *names):
        raise InvalidInputError(f"vector={vector!r} does not suit {manifold!r}; use one of {names}")
    if vector != "auto":
        names = (vector,)
    if sample is None:
        return _fit(manifold, manifold.geometry.origin()[None], names[0]), {}

    manifold = manifold.fit(sample)
    points = manifold.validate(sample)
    if not len(points):
        raise InvalidInputError("the sample is empty; pass some points, or no sample at all")
    points = manifold.canonical(points[draw(len(points), sample_size(manifold.point_shape))])
    if len(names) == 1 or len(points) < 3:
        return _fit(manifold, points, names[0]), {}

    adapters = {name: _fit(manifold, points, name) for name in names}
    costs = geodesics_needed(adapters, points)
    best = min(names, key=costs.__getitem__)
    chosen = best if costs[best] < _CLEAR_WIN * costs[names[0]] else names[0]
    logger.info("chose the %r vector; mean geodesics a query on the sample: %s", chosen, costs)
    return adapters[chosen], costs


def _fit(manifold: Manifold, points: Array, name: str) -> BuiltinAdapter:
    adapter = (LogMapAdapter if name == "log" else EmbeddingAdapter).fit(manifold, points)
    spread = np.median(norms(adapter.encode_canonical(points[draw(len(points), 64)])))
    is_only_rounding = spread <= adapter.rounding or (points == points[0]).all()
    # Data of ordinary size keeps its own scale, so stored vectors are the plain log maps.
    if is_only_rounding or 1e-4 < spread < 1e4:
        return adapter
    return adapter.model_copy(update={"unit": 2.0 ** np.round(np.log2(spread))})


def geodesics_needed(adapters: dict[str, BuiltinAdapter], points: Array) -> dict[str, float]:
    """Leave-one-out on the sample: how many rows fall within each vector's search radius."""
    geometry = next(iter(adapters.values())).manifold.geometry
    queries, everything = draw(len(points), _TRIAL_QUERIES), np.arange(len(points))
    distances = geometry.pair_distances(
        points, np.repeat(queries, len(points)), points, np.tile(everything, len(queries))
    ).reshape(len(queries), -1)
    kth = np.sort(distances)[:, int(np.clip(len(points) // 10, 1, _TRIAL_NEIGHBOURS))]
    costs = {}
    for name, adapter in adapters.items():
        vectors = adapter.encode_canonical(points)
        cutoffs = adapter.index_cutoff(kth, norms(vectors[queries]))
        gaps = np.array([norms(vectors - vectors[query]) for query in queries]) / adapter.unit
        costs[name] = float(np.mean(np.sum(gaps**2 <= cutoffs[:, None], axis=1)) - 1)
    return costs
