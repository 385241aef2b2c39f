import pickle

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from manifold_milvus import SPD, DuplicateIdError, Euclidean, InvalidInputError, Snapshot, admin
from manifold_milvus.store.layout import Layout
from tests import oracles
from tests.oracles import assert_brute_force

POINTS, QUERIES = np.split(oracles.covariances(205), [200])
DISTANCES = oracles.spd(QUERIES, POINTS)


def test_refresh_fetches_only_what_changed(client, name, monkeypatch):
    client.create_collection(name, SPD(n=3))
    client.insert(name, POINTS[:190], range(190), {"mine": [True] * 190})
    local = client.snapshot(name, "mine == true")
    client.upsert(name, POINTS[190:192], [0, 190], {"mine": [True, True]})
    client.update(name, 1, {"mine": [False]})
    client.delete(name, 2)

    decoded, decode = [], Layout.points
    monkeypatch.setattr(Layout, "points", lambda *a: decoded.extend(a[1]["id"]) or decode(*a))
    assert local.refresh() == {"written": 2, "removed": 2}
    assert sorted(decoded) == [0, 190]
    monkeypatch.undo()

    admin.reindex(client, name)
    assert local.refresh() == {"written": 0, "removed": 0}
    ids, numbers = [0, *range(3, 191)], [190, *range(3, 190), 191]
    assert_brute_force(local.search(QUERIES), DISTANCES[:, numbers], 10, ids)
    with pytest.raises(InvalidInputError, match="no collection"):
        pickle.loads(pickle.dumps(local)).refresh()


def test_added_rows_are_found():
    local = Snapshot.of(SPD(n=3), POINTS[:50])
    assert local.add(POINTS[50:]) == list(range(50, 200))
    assert_brute_force(local.search(QUERIES), DISTANCES, 10)
    with pytest.raises(DuplicateIdError, match="id 7"):
        local.add(POINTS[0], 7)


@pytest.mark.parametrize("share", [0, 0.02, 0.5])
def test_each_query_has_its_own_mask(rng, share):
    local, mask = Snapshot.of(SPD(n=3), POINTS), rng.random(DISTANCES.shape) < share
    assert_brute_force(local.search(QUERIES, mask=mask), np.where(mask, DISTANCES, np.inf), 10)
    assert_brute_force(
        local.search(QUERIES, mask=mask[0]), np.where(mask[0], DISTANCES, np.inf), 10
    )


@pytest.mark.parametrize("share", [0.05, 0.3, 0.9])
@pytest.mark.parametrize(
    ("dim", "decay", "index"), [(6, 1, "TreeIndex"), (70, 1, "Scan"), (150, 0.7, "OutlineScan")]
)
def test_every_kind_of_index_passes_over_masked_rows(rng, dim, decay, index, share):
    queries, points = np.split(rng.normal(size=(3005, dim)) * decay ** np.arange(dim), [5])
    local, distances = Snapshot.of(Euclidean(n=dim), points), cdist(queries, points)
    assert type(local._corpus.index).__name__ == index
    # The rows near the first query go, so its hits lie behind many that are masked.
    mask = distances[0] > np.quantile(distances[0], 1 - share)
    assert_brute_force(local.search(queries, mask=mask), np.where(mask, distances, np.inf), 10)
    assert_brute_force(local.search(queries), distances, 10)


def test_groups_and_offsets():
    local = Snapshot.of(SPD(n=3), POINTS, metadata={"doc": np.arange(200) // 20})
    nearest = np.sort(DISTANCES.reshape(5, 10, 20).min(axis=2))
    found = local.search(QUERIES, limit=4, offset=2, group_by_field="doc")
    np.testing.assert_allclose(found.distances, nearest[:, 2:6])
    assert found.certified.all()


def test_a_shortlist_under_a_mask_is_one_of_allowed_rows():
    points, queries = np.split(oracles.covariances(305), [300])
    mask, local = np.arange(300) % 10 == 0, Snapshot.of(SPD(n=3), points)
    found = local.search(queries, mask=mask, candidates=25)
    expected = np.where(mask, oracles.spd(queries, points), np.inf).argsort()[:, :10]
    np.testing.assert_array_equal(found.ids, expected)
    assert found.n_geodesics.max() <= 25


def test_it_takes_the_clients_filters_and_partitions(client, name):
    client.create_collection(name, SPD(n=3))
    client.create_partition(name, "late")
    client.insert(name, POINTS[:30], range(30), {"t": range(30)})
    client.insert(name, POINTS[30:60], range(30, 60), {"t": range(30, 60)}, partition_name="late")
    local, before = client.snapshot(name), np.linspace(12, 60, len(QUERIES))
    params = [{"before": moment} for moment in before]
    found = local.search(QUERIES, "t < {before}", filter_params=params)
    passing = np.arange(60) < before[:, None]
    assert_brute_force(found, np.where(passing, DISTANCES[:, :60], np.inf), 10)
    found = local.search(QUERIES, partition_names=["late"])
    assert_brute_force(found, np.where(np.arange(60) >= 30, DISTANCES[:, :60], np.inf), 10)


def test_it_may_start_empty():
    local = Snapshot.of(SPD(n=3))
    assert local.search(QUERIES[0])[0] == []
    for part in np.array_split(POINTS, 7):
        local.add(part)
    assert_brute_force(local.search(QUERIES), DISTANCES, 10)
