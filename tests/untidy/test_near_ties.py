"""A server that merges segments takes scores within 1.19·10⁻⁸ for ties, and the lower id wins."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from manifold_milvus import Euclidean, Sphere
from tests import plain
from tests.oracles import assert_brute_force


def in_two_segments(client, name, points, insert):
    half = len(points) // 2
    insert(points[:half], range(half))
    client.milvus.flush(name)
    insert(points[half:], range(half, len(points)))


def assert_exact_and_quick(results, distances, certified=True):
    assert_brute_force(results, distances, 10, certified=certified, atol=1e-13)
    assert results.n_geodesics.mean() < 200


def test_places_in_one_city(client, name, rng):
    latitudes, longitudes = (np.radians([48.85, 2.35]) + rng.normal(size=(4030, 2)) / 6371).T
    rings = np.cos(latitudes)
    places = np.c_[rings * np.cos(longitudes), rings * np.sin(longitudes), np.sin(latitudes)]
    queries, points = np.split(places, [30])
    client.create_collection(name, Sphere(n=3), points)
    in_two_segments(client, name, points, lambda *rows: client.insert(name, *rows))
    assert_exact_and_quick(client.search(name, queries), 2 * np.arcsin(cdist(queries, points) / 2))


@pytest.mark.parametrize("index_type", ["FLAT", "HNSW"])
def test_a_tight_cluster_beside_distant_rows_without_a_sample(client, name, rng, index_type):
    queries, points = np.split(rng.normal(size=(3030, 4)) * 2e-5, [30])
    points[::10] *= 5e4
    client.create_collection(name, Euclidean(n=4), index_type=index_type)
    in_two_segments(client, name, points, lambda *rows: client.insert(name, *rows))
    results = client.search(name, queries)
    assert_exact_and_quick(results, cdist(queries, points), certified=index_type == "FLAT")


def test_tiny_vectors_of_an_attached_collection(client, name, rng):
    queries, points = np.split((rng.normal(size=(3030, 8)) * 2e-5).astype("f4"), [30])
    plain.create(client.milvus, name, 8)
    in_two_segments(client, name, points, lambda *rows: plain.insert(client.milvus, name, *rows))
    client.attach(name)
    results, distances = client.search(name, queries), cdist(queries, points)
    assert results.ids.tolist() == np.argsort(distances)[:, :10].tolist()
    assert results.certified.all()
    assert results.n_geodesics.mean() < 200
