"""Choosing and fitting the adapter of a new collection."""

import logging
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from manifold_milvus.adapters.ball import BandAdapter, InnerProductAdapter
from manifold_milvus.adapters.base import Adapter
from manifold_milvus.adapters.embedding import EmbeddingAdapter
from manifold_milvus.adapters.factors import FactorsAdapter
from manifold_milvus.adapters.log_map import LogMapAdapter
from manifold_milvus.arrays import Array, draw, norms
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Hyperbolic, Manifold, Product

logger = logging.getLogger(__name__)

BuiltinAdapter = (
    LogMapAdapter | EmbeddingAdapter | FactorsAdapter | InnerProductAdapter | BandAdapter
)
# What will look at the vectors: an exact scan, an approximate index, or plain Euclidean geometry.
Use = Literal["scan", "approximate", "euclidean"]

_BALL_VECTORS: dict[str, tuple[type[InnerProductAdapter | BandAdapter], tuple[Use, ...]]] = {
    "inner": (InnerProductAdapter, ("scan",)),
    "bands": (BandAdapter, ("approximate", "scan")),
}
_SAMPLE_ROWS = 2000
_SAMPLE_NUMBERS = 2**23
_TRIAL_QUERIES = 16
_TRIAL_NEIGHBOURS = 10
# The first vector is the shorter one, so another must save a third of the geodesics to replace it.
_CLEAR_WIN = 2 / 3


def sample_size(point_shape: tuple[int, ...]) -> int:
    """How many points of a sample ``fit_adapter`` uses."""
    return int(np.clip(_SAMPLE_NUMBERS // np.prod(point_shape), 16, _SAMPLE_ROWS))


def usable_vectors(manifold: Manifold, use: Use) -> tuple[str, ...]:
    names = manifold.vector_names()
    if not isinstance(manifold, Hyperbolic):
        return names
    return tuple(
        name for name in names if name not in _BALL_VECTORS or use in _BALL_VECTORS[name][1]
    )


def drawn_sample(manifold: Manifold, sample: Any) -> tuple[Manifold, Array]:
    """The manifold as fitted on a sample, and as many canonical points of it as a fit needs."""
    if sample is None:
        return manifold, manifold.prepare(manifold.origin())
    manifold = manifold.fit(sample)
    points = manifold.validate(sample)
    if not len(points):
        raise InvalidInputError("the sample is empty; pass some points, or no sample at all")
    drawn = points[draw(len(points), sample_size(manifold.point_shape))]
    return manifold, manifold.canonical(drawn)


def fit_adapter(
    manifold: Manifold, sample: Any = None, vector: str = "auto", use: Use = "scan"
) -> tuple[BuiltinAdapter, dict[str, float]]:
    """The fitted adapter and, if there was a choice, each vector's mean geodesics on the sample."""
    names = usable_vectors(manifold, use)
    if str(vector) not in ("auto", *names):
        raise InvalidInputError(
            f"vector={vector!r} does not suit {manifold!r} under this index; use one of {names}"
        )
    if vector != "auto":
        names = (vector,)
    elif isinstance(manifold, Hyperbolic) and "bands" in names:
        names = ("bands", "log") if use == "approximate" else ("inner", "log")
    return _best(*drawn_sample(manifold, sample), names)


def _best(
    manifold: Manifold, points: Array, names: tuple[str, ...]
) -> tuple[BuiltinAdapter, dict[str, float]]:
    if len(names) == 1 or len(points) < 3:
        return _fit(manifold, points, names[0]), {}
    adapters = {name: _fit(manifold, points, name) for name in names}
    costs = geodesics_needed(adapters, points)
    best = min(names, key=costs.__getitem__)
    chosen = best if costs[best] < _CLEAR_WIN * costs[names[0]] else names[0]
    logger.info("chose the %r vector; mean geodesics a query on the sample: %s", chosen, costs)
    return adapters[chosen], costs


def _fit(manifold: Manifold, points: Array, name: str) -> BuiltinAdapter:
    if isinstance(manifold, Hyperbolic) and name in _BALL_VECTORS:
        return _BALL_VECTORS[name][0].fit(manifold, points)
    adapter: BuiltinAdapter
    if isinstance(manifold, Product) and name == "factors":
        factors = tuple(map(_fit_factor, manifold.factors, manifold.parts(points)))
        adapter = FactorsAdapter(manifold=manifold, factors=factors).shortened(points)
    else:
        adapter = (LogMapAdapter if name == "log" else EmbeddingAdapter).fit(manifold, points)
    spread = np.median(norms(adapter.encode_canonical(points[draw(len(points), 64)])))
    is_only_rounding = spread <= adapter.rounding or (points == points[0]).all()
    # Data of ordinary size keeps its own scale, so stored vectors are the plain log maps. Among
    # smaller vectors, a server would take too many costs for ties.
    if is_only_rounding or 0.1 < spread < 1e4:
        return adapter
    return adapter.replaced(unit=2.0 ** np.round(np.log2(spread)))


def _fit_factor(factor: Manifold, points: Array) -> Any:
    names = usable_vectors(factor, "euclidean")
    linear = tuple(name for name in names if factor.stretch(name) < np.inf)
    return _best(factor, points, linear or names)[0]


def geodesics_needed(adapters: Mapping[str, Adapter], points: Array) -> dict[str, float]:
    """Leave-one-out on the sample: how many rows fall within each vector's cutoff."""
    manifold = next(iter(adapters.values())).manifold
    queries, everything = draw(len(points), _TRIAL_QUERIES), np.arange(len(points))
    distances = manifold.pair_distances(
        points, np.repeat(queries, len(points)), points, np.tile(everything, len(queries))
    ).reshape(len(queries), -1)
    kth = np.sort(distances)[:, int(np.clip(len(points) // 10, 1, _TRIAL_NEIGHBOURS))]
    needed = {}
    for name, adapter in adapters.items():
        probes = adapter.probes(points[queries])
        costs = adapter.costs(probes, adapter.index_vectors(points))
        is_within = costs <= adapter.cutoffs(kth, probes)[:, None]
        needed[name] = float(is_within.sum(axis=1).mean() - 1)  # less the query itself
    return needed
