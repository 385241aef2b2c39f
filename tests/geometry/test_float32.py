"""Rounding to float32 breaks neither a bound nor a point."""

import mpmath
import numpy as np
import pytest

from manifold_milvus import (
    SPD,
    Hyperbolic,
    Kendall,
    Rotation,
)
from manifold_milvus.adapters import fit_adapter
from manifold_milvus.testing import random_points


def exact_ball_distance(x, y):
    with mpmath.workdps(80):
        x, y = mpmath.matrix(x.tolist()), mpmath.matrix(y.tolist())
        depths = (1 - mpmath.norm(x) ** 2) * (1 - mpmath.norm(y) ** 2)
        return float(2 * mpmath.asinh(mpmath.norm(x - y) / mpmath.sqrt(depths)))


@pytest.mark.parametrize("vector", ["inner", "bands"])
@pytest.mark.parametrize("n", [1, 2, 10, 60])
def test_float32_costs_in_the_ball_stay_under_the_cutoff(vector, n, rng):
    """Near-copies at every depth, with the sums that an engine might take."""
    directions = rng.normal(size=(60, n))
    radii = np.concatenate([1 - 10.0 ** rng.uniform(-14, 0, 50), 10.0 ** rng.uniform(-30, 0, 10)])
    queries = directions / np.linalg.norm(directions, axis=1, keepdims=True) * radii[:, None]
    manifold = Hyperbolic(n=n)
    steps = rng.normal(size=(60, n)) * 10.0 ** rng.uniform(-9, 1, (60, 1))
    near = np.array([manifold.exp(query, step) for query, step in zip(queries, steps, strict=True)])
    adapter, _ = fit_adapter(manifold, queries, vector)
    probes, stored = adapter.probes(queries), adapter.index_vectors(near)
    cutoffs = adapter.cutoffs(np.array(list(map(exact_ball_distance, queries, near))), probes)

    for row, cutoff in enumerate(cutoffs):

        def nearest(vectors, count, _, v=stored[row]):
            costs = (
                -(vectors @ v)
                if vector == "inner"
                else (vectors**2).sum(1) + v @ v - 2 * vectors @ v
            )
            assert costs.dtype == np.float32
            return np.zeros((len(vectors), 1), int), costs[:, None].astype(float)

        assert (
            adapter.shortlists(nearest, probes.take([row]), 1, np.full(1, np.inf), True).costs.min()
            <= cutoff
        )


@pytest.mark.parametrize("metric", ["euclid", "wasserstein"])
def test_a_singular_point_that_came_as_float32_stays_valid(metric, rng):
    factors, manifold = rng.normal(size=(60, 3, 2)), SPD(n=3, metric=metric)
    stored = manifold.validate((factors @ factors.swapaxes(1, 2)).astype("f4"))
    assert manifold.problems(stored) == {}


def exact_size_and_shape(x, y):
    x, y = ([mpmath.mpc(*mark) for mark in side.tolist()] for side in (x, y))
    x, y = ([mark - sum(side) / len(side) for mark in side] for side in (x, y))
    overlap = abs(sum(a * b.conjugate() for a, b in zip(x, y, strict=True)))
    return mpmath.sqrt(abs(sum(abs(mark) ** 2 for mark in x + y) - 2 * overlap))


def exact_angle(x, y):
    x, y = (mpmath.matrix(side.tolist()) for side in (x, y))
    return 2 * mpmath.acos(min(1, abs((x.T * y)[0]) / mpmath.norm(x) / mpmath.norm(y)))


@pytest.mark.parametrize("spread", [1e-6, 0.1, 0.5, 3])
@pytest.mark.parametrize(
    ("manifold", "vector", "exact"),
    [
        (Kendall(n_landmarks=3, size=True), "log", exact_size_and_shape),
        (Kendall(n_landmarks=3, size=True), "root", exact_size_and_shape),
        (Rotation(form="quaternion"), "chordal", exact_angle),
    ],
)
def test_float32_costs_stay_within_the_cutoffs_of_exact_distances(
    manifold, vector, exact, spread, rng
):
    points = random_points(manifold, 10, spread)
    points = np.concatenate(
        [points * (1 + step * rng.normal(size=points.shape)) for step in (0, 1e-7, 1e-2)]
    )
    adapter, canonical = fit_adapter(manifold, points, vector)[0], manifold.prepare(points)
    probes = adapter.probes(canonical)
    costs = adapter.costs(probes, adapter.index_vectors(canonical))
    with mpmath.workdps(60):
        for column, point in enumerate(points):
            distances = np.array([float(exact(query, point)) for query in points])
            assert (costs[:, column] <= adapter.cutoffs(distances, probes)).all()
