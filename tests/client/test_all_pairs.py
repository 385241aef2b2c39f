"""``neighbour_graph`` and ``duplicates`` against brute force."""

import json
import tracemalloc

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN, HDBSCAN, SpectralClustering
from sklearn.metrics import adjusted_rand_score

import manifold_milvus as mm
from manifold_milvus import Euclidean, InvalidInputError, Snapshot, cli
from manifold_milvus.testing import random_points
from tests import oracles, plain

MANIFOLDS = [
    mm.SPD(n=3),
    mm.SPD(n=3, metric="wasserstein"),
    mm.HPD(n=2),
    mm.Correlation(n=4),
    mm.Euclidean(n=3),
    mm.Sphere(n=4),
    mm.Grassmann(n=5, k=2),
    mm.Stiefel(n=4, k=2),
    mm.Hyperbolic(n=3),
    mm.Kendall(n_landmarks=5),
    mm.Elastic(n_points=12),
    mm.Rotation(),
    mm.Pose(),
    mm.Product(factors=[mm.Sphere(n=3), mm.SPD(n=2)]),
]


def nearest_pairs(distances, limit):
    apart = distances + np.diag([np.inf] * len(distances))
    marks = np.zeros(apart.shape, bool)
    np.put_along_axis(marks, np.argsort(apart, kind="stable")[:, :limit], True, 1)
    return marks | marks.T


def assert_graph(graph, marks, distances):
    entries = graph.tocoo()
    assert sorted(zip(*entries.coords, strict=True)) == list(zip(*np.nonzero(marks), strict=True))
    np.testing.assert_allclose(entries.data, distances[entries.coords], atol=1e-7)
    assert (graph.toarray() == graph.toarray().T).all()


def near_copies(distances, radius):
    labels = connected_components(distances <= radius)[1]
    sets = (np.flatnonzero(labels == label).tolist() for label in np.unique(labels))
    return sorted(own for own in sets if len(own) > 1)


@pytest.mark.parametrize("manifold", MANIFOLDS, ids=repr)
def test_every_manifold(manifold):
    count = 120 if manifold.kind == "elastic" else 50
    points = manifold.validate(random_points(manifold, count, 0.5))
    distances = manifold.distance(points[:, None], points[None])
    others = np.sort(distances[np.triu_indices(count, 1)])
    local, radius = Snapshot.of(manifold, points), others[20:22].mean()
    assert_graph(local.neighbour_graph(4)[1], nearest_pairs(distances, 4), distances)
    is_near = (distances <= radius) & ~np.eye(count, dtype=bool)
    assert_graph(local.neighbour_graph(radius=radius)[1], is_near, distances)
    assert local.duplicates(radius) == near_copies(distances, radius)


def test_a_collection_under_a_filter(client, name):
    points = oracles.covariances(90)
    points[[20, 41, 60]] = points[0]
    client.create_collection(name, mm.SPD(n=3), points, id_type=str)
    ids = [f"row {n:02}" for n in range(90)]
    client.insert(name, points, ids, {"odd": np.arange(90) % 2})
    distances = oracles.spd(points[::2], points[::2]).round(10)
    options = {"filter": "odd == {odd}", "filter_params": {"odd": 0}}
    local = client.snapshot(name)
    for found, graph in (
        client.neighbour_graph(name, limit=5, **options),
        local.neighbour_graph(limit=5, **options),
    ):
        assert found.tolist() == ids[::2]
        assert_graph(graph, nearest_pairs(distances, 5), distances)
    expected = [["row 00", "row 20", "row 60"]]
    assert client.duplicates(name, **options) == local.duplicates(**options) == expected
    assert client.duplicates(name, filter="odd == 7") == []
    assert client.neighbour_graph(name, filter="odd == 7", connected=True)[1].shape == (0, 0)
    with pytest.raises(InvalidInputError, match="radius"):
        client.duplicates(name, radius=-1)


def test_a_collection_that_pymilvus_made_and_the_command(lite_uri, rng, capsys):
    vectors = rng.normal(size=(40, 6))
    vectors[7], vectors[30] = 3 * vectors[2], vectors[11] + 1e-4
    with mm.ManifoldClient(lite_uri) as client:
        plain.create(client.milvus, "c", 6, "COSINE")
        plain.insert(client.milvus, "c", vectors)
    command = ["duplicates", "c", "--radius", "0.01", "--uri", lite_uri]
    assert cli.main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == [[2, 7], [11, 30]]
    assert cli.main([*command, "--filter", "id != 7"]) == 0
    assert "11, 30" in capsys.readouterr().out


def test_crowds_of_near_copies_that_only_one_pair_joins(rng):
    crowds = rng.normal(size=(3, 400, 2)) * 0.001 + [[[0, 0]], [[0.1, 0]], [[5, 5]]]
    points = np.vstack([*crowds, [[9, 9]]])
    distances = cdist(points, points)
    gap = distances[:400, 400:800].min()
    for radius in (0.999 * gap, 1.00001 * gap):
        found = Snapshot.of(Euclidean(n=2), points).duplicates(radius)
        assert found == near_copies(distances, radius)
    assert list(map(len, found)) == [800, 400]


def test_one_point_stored_fifty_thousand_times(rng):
    points = np.vstack([np.ones((50_000, 3)), rng.normal(size=(100, 3))])
    local = Snapshot.of(Euclidean(n=3), points)
    local.duplicates(0.01, filter="id < 5")  # so that no compiling is measured
    tracemalloc.start()
    sets, (_, graph) = local.duplicates(1e-6), local.neighbour_graph(5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sets == [list(range(50_000))]
    assert graph[[49_999]].indices.tolist() == [0, 1, 2, 3, 4]
    assert peak < 100 * 2**20


def test_the_graph_goes_straight_into_clustering(rng):
    labels = np.arange(300) % 3
    points = 10 * np.eye(3)[labels] + rng.normal(size=(300, 3)) / 2
    points[3] = points[0]
    local = Snapshot.of(Euclidean(n=3), points)
    _, graph = local.neighbour_graph(limit=15)
    _, joined = local.neighbour_graph(limit=15, connected=True)
    bridges = np.sort(minimum_spanning_tree(cdist(points, points)).data)[-2:]
    assert joined.nnz == graph.nnz + 4
    np.testing.assert_allclose(np.unique(joined.data)[-2:], bridges)
    for model, given in (
        (DBSCAN(eps=2, metric="precomputed"), graph),
        (HDBSCAN(min_cluster_size=10, metric="precomputed", copy=True), joined),
        (SpectralClustering(3, affinity="precomputed_nearest_neighbors", random_state=0), graph),
    ):
        assert adjusted_rand_score(labels, model.fit_predict(given)) > 0.98
