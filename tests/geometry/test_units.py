"""No check and no search depends on the unit of the data."""

import numpy as np
import pytest

from manifold_milvus import (
    HPD,
    SPD,
    Euclidean,
    Grassmann,
    InvalidPointError,
    Kendall,
    Pose,
    Product,
    Rotation,
    Snapshot,
    Sphere,
    admin,
)
from manifold_milvus.manifolds.spd_range import SharedRange
from manifold_milvus.testing import check_manifold, random_points
from tests import oracles
from tests.geometry.test_laws import METRICS

SCALES = [1e-30, 1e-10, 1e10, 1e30]
# The points of the other manifolds have no unit.
WITH_UNITS = [
    Euclidean(n=4),
    Sphere(n=5),
    Grassmann(n=5, k=2),
    Kendall(n_landmarks=5),
    Kendall(n_landmarks=5, size=True),
    Kendall(n_landmarks=5, n_dims=3, size=True),
    Rotation(form="quaternion"),
    HPD(n=3),
    SPD(n=3, shrinkage=0.1),
    *[SPD(n=3, metric=metric) for metric in METRICS if metric != "logchol"],
    Product(factors=[SPD(n=2)] * 2),
]
FLAT, AVERAGE = np.diag([0.0, 1, 1]), np.eye(3) - 1 / 3
POINTS = oracles.covariances(40)


def assert_searches_alike(manifold, points, scaled_manifold, scaled):
    expected = Snapshot.of(manifold, points).search(points[:8], limit=5)
    found = Snapshot.of(scaled_manifold, scaled).search(scaled[:8], limit=5)
    np.testing.assert_array_equal(found.ids, expected.ids)
    np.testing.assert_array_equal(found.certified, expected.certified)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("manifold", WITH_UNITS, ids=repr)
def test_laws_and_searches_hold_at_every_scale(manifold, scale):
    points = random_points(manifold, 40, 0.5)
    check_manifold(manifold, scale * points)
    assert_searches_alike(manifold, points, manifold, scale * points)


@pytest.mark.parametrize("scale", SCALES)
def test_poses_at_every_scale(scale):
    poses, weighted = random_points(Pose(), 40, 0.5), Pose(rotation_weight=scale)
    check_manifold(weighted, poses * [1, 1, 1, scale])
    assert_searches_alike(Pose(), poses, weighted, poses * [1, 1, 1, scale])


@pytest.mark.parametrize("scale", SCALES)
def test_log_cholesky_is_exact_though_its_distance_mixes_units(scale):
    manifold, points = SPD(n=3, metric="logchol"), scale * POINTS
    found = Snapshot.of(manifold, points).search(points[:8])
    expected = np.sort(manifold.distance(points[:8, None], points))[:, :10]
    np.testing.assert_allclose(found.distances, expected)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("metric", ["riemann", "logeuclid"])
@pytest.mark.parametrize("projection", [FLAT, AVERAGE], ids=["flat", "average"])
def test_a_shared_range_refuses_what_leaves_it(projection, metric, scale):
    singular, manifold = projection @ POINTS @ projection, SPD(n=3, metric=metric)
    assert_searches_alike(manifold, singular, manifold, scale * singular)
    fitted = manifold.fit(scale * singular)
    check_manifold(fitted, scale * singular)
    assert len(fitted.problems(scale * POINTS)) == len(POINTS)


@pytest.mark.parametrize("scale", SCALES)
def test_bad_matrices_are_refused_at_every_scale(scale):
    bad = np.array([[[1, 2], [2, 1]], [[1, 1], [1, 1]], [[1, 0.1], [0.2, 1]]])
    problems = SPD(n=2).problems(scale * bad).values()
    for problem, remedy in zip(problems, ["floor_eigen", "shrinkage", "X.T"], strict=True):
        assert remedy in problem


def test_rows_that_were_stored_past_a_flat_channel_are_named_and_can_be_mended(
    lite, monkeypatch, tmp_path
):
    volts = 1e-10 * POINTS
    volts[:37] = FLAT @ volts[:37] @ FLAT
    lite.create_collection("c", SPD(n=3), sample=volts[:37])
    with pytest.raises(InvalidPointError, match="row 37"):
        lite.insert("c", volts, range(40))
    with monkeypatch.context() as as_in_0_2:
        as_in_0_2.setattr(SharedRange, "leaves", lambda _, points: np.zeros(len(points), bool))
        lite.insert("c", volts, range(40))

    assert [row["id"] for row in admin.verify(lite, "c")["damaged"]] == [37, 38, 39]
    np.testing.assert_array_equal([row["point"] for row in lite.query("c")], volts)
    assert admin.export_collection(lite, "c", tmp_path / "c.npz")["count"] == 40
    assert len(lite.snapshot("c")) == 40
    lite.update("c", 39, {"note": ["live"]})
    admin.reindex(lite, "c", manifold=SPD(n=3, shrinkage=0.05))
    assert admin.verify(lite, "c")["ok"]
