"""The laws that search relies on, as a check for any manifold."""

import json
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.adapters import fit_adapter
from manifold_milvus.arrays import Array, draw, norms
from manifold_milvus.errors import InvalidPointError
from manifold_milvus.manifolds import Manifold

__all__ = ["check_manifold", "random_points"]

_POINTS = 24


def random_points(manifold: Manifold, count: int, spread: float = 1.0, seed: int = 0) -> Any:
    """A stack of valid points about ``spread`` away from the origin, in Gaussian directions."""
    tangents = np.random.default_rng(seed).normal(size=(count, manifold.dim))
    tangents *= spread / manifold.dim**0.5
    for _ in range(30 * count):
        try:
            return manifold.present(manifold.validate(manifold.exp(manifold.origin(), tangents)))
        except InvalidPointError as error:
            tangents[error.index] /= 2  # some geodesics run off the manifold
    raise AssertionError("the manifold breaks a law: exp must give valid points")


def check_manifold(manifold: Manifold, points: ArrayLike | None = None, *, seed: int = 0) -> None:
    """Raise ``AssertionError``, naming the law, if ``manifold`` breaks one on a stack of points.

    Without ``points``, tight, medium and wide clouds around the origin are used. A pass is
    evidence and no proof: ``certified`` is only as sound as the manifold's ``search_radius``.
    """
    spec = json.loads(json.dumps(manifold.to_spec()))
    _require(Manifold.from_spec(spec) == manifold, "its fields must survive a trip through JSON")
    if points is None:
        clouds = [random_points(manifold, _POINTS, spread, seed) for spread in (0.05, 0.5, 2.0)]
    else:
        stack = manifold.validate(points)
        clouds = [stack[draw(len(stack), _POINTS, seed)]]
    for cloud in map(manifold.validate, clouds):
        _check_storage(manifold, cloud)
        distances, floors = _check_metric(manifold, cloud)
        _check_maps(manifold, manifold.prepare(cloud), distances, floors)
        _check_radii(manifold, cloud, distances)


def _require(holds: Array | np.bool_ | bool, law: str) -> None:
    if not np.all(holds):
        raise AssertionError(f"the manifold breaks a law: {law}")


def _check_storage(manifold: Manifold, points: Array) -> None:
    packed = manifold.pack(points)
    _require(packed.ndim == 2 and packed.dtype == np.float64, "pack must give rows of float64")
    error = np.abs(manifold.unpack(packed) - points).max()
    _require(error <= 1e-6 * np.abs(points).max(), "unpack must undo pack")
    spoiled = points.copy()
    spoiled[-1] = np.nan
    try:
        manifold.validate(spoiled)
    except InvalidPointError as refusal:
        _require(refusal.index == len(points) - 1, "validate must name the bad row")
    else:
        _require(False, "validate must refuse NaN")


def _check_metric(manifold: Manifold, cloud: Array) -> tuple[Array, Array]:
    """All distances within the cloud, and the proved lower bounds on them."""
    count, points = len(cloud), manifold.prepare(cloud)
    # One side is reversed, since a table of a stack with itself is made symmetric.
    distances = np.asarray(manifold.distance(cloud[:, None], cloud[None, ::-1]))
    _require(distances.shape == (count, count), "distance must broadcast over leading axes")
    distances = distances[:, ::-1]
    _require(np.isfinite(distances) & (distances >= 0), "distances must be finite and not negative")
    slack = 1e-7 * distances.max()
    _require(np.diag(distances) <= slack, "d(x, x) must be 0")
    _require(np.abs(distances - distances.T) <= slack, "d(x, y) must equal d(y, x)")
    first, second = np.indices((count, count)).reshape(2, -1)
    floors = manifold.proved_floors(points, first, points, second, distances.ravel())
    floors = floors.reshape(count, count)
    detours = (distances[:, :, None] + distances[None]).min(axis=1)
    _require(floors <= detours + slack, "d(x, z) must not exceed d(x, y) + d(y, z)")
    return distances, floors


def _check_maps(manifold: Manifold, points: Array, distances: Array, floors: Array) -> None:
    base, slack, rows = points[0], 1e-7 * distances.max(), np.arange(len(points))
    tangents = manifold.canonical_log(base, points)
    _require(tangents.shape == (len(points), manifold.dim), "log must give dim coordinates a point")
    proved = floors[0] == distances[0]
    if manifold.is_geodesic:
        gaps = np.abs(norms(tangents) - distances[0])
        _require(gaps[proved] <= slack, "‖log(b, x)‖ must be d(b, x)")
    gaps = manifold.pair_distances(manifold.canonical_exp(base, tangents), rows, points, rows)
    _require(gaps[proved] <= slack, "exp must undo log")
    step = 1e-4
    near = manifold.canonical_exp(base, step * tangents)
    error = manifold.pair_distances(near, rows[1:], near, rows[:-1]) / step
    error -= norms(np.diff(tangents, axis=0))
    _require(np.abs(error) <= 1e-3 * distances.max(), "log's coordinates must be orthonormal")


def _check_radii(manifold: Manifold, cloud: Array, distances: Array) -> None:
    """With the pole at the mean, at one of the points, and at the origin."""
    for name in manifold.vector_names():
        for sample in (cloud, cloud[:1], None):
            adapter, _ = fit_adapter(manifold, sample, name)
            points = adapter.manifold.prepare(cloud)
            probes = adapter.probes(points)
            costs = adapter.costs(probes, adapter.index_vectors(points))
            for column in range(len(points)):
                cutoffs = adapter.cutoffs(distances[:, column] + 1e-7 * distances.max(), probes)
                _require(
                    costs[:, column] <= cutoffs,
                    f"two {name} vectors must lie within the search radius of their distance",
                )
