"""What studies do around a search: recentring, mending tensors, and passing what they have."""

from itertools import combinations

import numpy as np
import pytest
from scipy.spatial import transform
from scipy.spatial.distance import squareform

from manifold_milvus import (
    SPD,
    Correlation,
    InvalidInputError,
    Pose,
    Product,
    Rotation,
    Snapshot,
    descriptors,
    karcher_mean,
    recentre,
)
from manifold_milvus.sklearn import ManifoldNearestNeighbors
from manifold_milvus.testing import random_points
from tests import oracles
from tests.geometry.test_laws import MANIFOLDS, METRICS

SHRUNK = [*(SPD(n=12, metric=m, shrinkage=0.1) for m in METRICS), Correlation(n=12, shrinkage=0.1)]


def connectomes():
    random = np.random.default_rng(0)
    series = random.normal(size=(12, 3)) @ random.normal(size=(9, 3, 6))
    return np.array([np.corrcoef(one + 0.1 * random.normal(size=one.shape)) for one in series])


@pytest.mark.parametrize("manifold", [m for m in MANIFOLDS if m.kind != "torus"], ids=repr)
def test_a_table_of_distances_is_exactly_symmetric(manifold):
    points = manifold.validate(random_points(manifold, 7, 0.5))
    table = manifold.distance(points[:, None], points)
    pairs = [manifold.distance(x, y) for x, y in combinations(points, 2)]
    np.testing.assert_allclose(squareform(table), pairs, atol=1e-9)


@pytest.mark.parametrize("manifold", [m for m in MANIFOLDS if "Kendall" not in repr(m)], ids=repr)
def test_recentring_gives_points(manifold):
    assert len(manifold.validate(recentre(manifold, random_points(manifold, 8, 0.3)))) == 8


@pytest.mark.parametrize("manifold", SHRUNK, ids=repr)
def test_with_shrinkage_nothing_comes_back_indefinite(manifold):
    points, plain = connectomes(), manifold.replaced(shrinkage=0)
    moved = recentre(manifold, points)
    assert np.linalg.eigvalsh(moved).min() > 0
    assert np.linalg.eigvalsh(karcher_mean(manifold, points)).min() > -1e-9
    if getattr(manifold, "metric", "") not in ("euclid", "wasserstein"):
        assert plain.distance(karcher_mean(plain, moved), plain.origin()) < 1e-7
        before, after = manifold.distance(points[0], points), plain.distance(moved[0], moved)
        np.testing.assert_allclose(after, before, atol=1e-7)


@pytest.mark.parametrize("manifold", [Pose(rotation_weight=2), Rotation()], ids=repr)
def test_recentred_poses_do_not_depend_on_the_world_frame(manifold):
    points, turn = random_points(manifold, 9, 0.5), random_points(Rotation(), 1, 2, seed=1)[0]
    elsewhere = turn @ points
    elsewhere[..., 3:] += 5
    np.testing.assert_allclose(recentre(manifold, elsewhere), recentre(manifold, points), atol=1e-9)


@pytest.mark.skipif(not hasattr(transform, "RigidTransform"), reason="it came with SciPy 1.16")
def test_poses_and_rotations_come_in_scipys_forms():
    poses = random_points(Pose(), 5)
    turns = transform.Rotation.from_matrix(poses[:, :, :3])
    rigid = transform.RigidTransform.from_components(poses[:, :, 3], turns)
    forms = [(Pose(), rigid), (Pose(), rigid.as_matrix()), (Pose(), list(rigid))]
    for manifold, given in [*forms, (Rotation(), turns), (Rotation(form="quaternion"), turns)]:
        assert Snapshot.of(manifold, given).search(given[3], limit=1).ids == 3
        assert manifold.distance(given, given[3]).argmin() == 3
        assert ManifoldNearestNeighbors(manifold, 1).fit(given).kneighbors(given)[1][3] == 3
    with pytest.raises(InvalidInputError, match="transpose"):
        Pose().validate(rigid.as_matrix().swapaxes(1, 2))


def test_the_remedy_for_negative_eigenvalues_works(rng):
    noise = rng.normal(size=(200, 3, 3))
    tensors = 1e-3 * (np.diag([2, 0.3, 0.2]) + 0.15 * (noise + noise.swapaxes(1, 2)))
    bad = SPD(n=3).problems(tensors)
    assert len(bad) > 50
    assert all("floor_eigenvalues" in problem for problem in bad.values())
    mended = SPD(n=3).validate(descriptors.floor_eigenvalues(tensors))
    values = np.linalg.eigvalsh(tensors)
    np.testing.assert_allclose(np.linalg.eigvalsh(mended), values.clip(1e-3 * values[:, 2:]))
    pairwise = [[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]]
    assert Correlation(n=3).problems(descriptors.floor_eigenvalues([pairwise])) == {}


def test_a_mask_is_refused_beside_rows_that_were_reordered():
    points, mask = oracles.covariances(12), np.arange(12) % 2 == 1
    with pytest.raises(InvalidInputError, match="either order"):
        Snapshot.of(SPD(n=3), points, [f"t{n}" for n in range(12)]).search(points[0], mask=mask)
    local = Snapshot.of(SPD(n=3), points[:11], range(1, 12))
    assert local.search(points[1], mask=mask[:11]).ids[0, 0] == 2
    local.add(points[11], 0)
    with pytest.raises(InvalidInputError, match="either order"):
        local.search(points[0], mask=mask)


def test_a_list_that_fits_a_product_in_two_ways_is_refused():
    bank = Product(factors=[SPD(n=2)] * 3)
    points = random_points(bank, 9)
    local = Snapshot.of(bank, points[3:], range(3, 9))
    local.add([{"id": row, "point": points[row]} for row in range(3)])
    with pytest.raises(InvalidInputError, match="3 points or as many factors"):
        local.search([points[:3, band] for band in range(3)])
    for given in (points[:3].tolist(), [points[:4, band] for band in range(3)]):
        assert local.search(given, limit=1).ids[:3, 0].tolist() == [0, 1, 2]


def test_a_group_key_that_no_row_has_is_refused(client, name):
    points = oracles.covariances(6)
    client.create_collection(name, SPD(n=3))
    client.insert(name, points, range(6), [{}] * 5 + [{"run": 1}])
    for search in (client.snapshot(name).search, lambda *a, **k: client.search(name, *a, **k)):
        assert search(points[0], limit=1, group_by_field="run").ids == 0
        with pytest.raises(InvalidInputError, match="no row has the key 'runs'"):
            search(points[0], group_by_field="runs")
    with pytest.raises(InvalidInputError, match="no row has the key 'runs'"):
        client.mean(name, group_by="runs")


@pytest.mark.parametrize("gain", [1e-12, 100])
def test_recentring_whitens_beside_a_flat_channel(gain):
    live, padding = oracles.covariances(12), ((0, 0), (0, 1), (0, 1))
    moved = recentre(SPD(n=4), gain * np.pad(live, padding))
    np.testing.assert_allclose(moved, np.pad(recentre(SPD(n=3), live), padding), atol=1e-9)
