"""Search among products, rotations, correlations and hierarchies, against independent oracles."""

import numpy as np
import pytest
from scipy.linalg import logm, orthogonal_procrustes, sqrtm, subspace_angles
from scipy.spatial import transform
from scipy.spatial.distance import cdist

from manifold_milvus import (
    SPD,
    Correlation,
    Euclidean,
    Grassmann,
    Hyperbolic,
    InvalidPointError,
    Kendall,
    Pose,
    Product,
    Rotation,
    Snapshot,
    Sphere,
    admin,
    descriptors,
    karcher_mean,
)
from manifold_milvus.testing import random_points
from tests import oracles
from tests.oracles import assert_brute_force, table

RANDOM = np.random.default_rng(0)
TURNS = transform.Rotation.random(105, RANDOM)
BANDS = oracles.covariances(315, n=2).reshape(105, 3, 2, 2)
SIGNALS = RANDOM.normal(size=(105, 4, 12))
FACTORS = RANDOM.normal(size=(105, 4, 2))


def angle(x, y):
    return (transform.Rotation.from_matrix(x).inv() * transform.Rotation.from_matrix(y)).magnitude()


def off_log(matrix):
    return logm(matrix) * (1 - np.eye(len(matrix)))


def bures(x, y):
    """Of F·Fᵀ, from the factors."""
    return np.sqrt(np.sum(x**2) + np.sum(y**2) - 2 * orthogonal_procrustes(x, y)[1])


def size_and_shape(x, y):
    x, y = ((shape - shape.mean(axis=0)) @ [1, 1j] for shape in (x, y))
    return np.sqrt(np.vdot(x, x).real + np.vdot(y, y).real - 2 * abs(np.vdot(x, y)))


CASES = {
    "product": (
        Product(factors=[SPD(n=2)] * 3, weights=[1, 2, 0.5]),
        BANDS,
        lambda x, y: np.sqrt(np.diag(oracles.spd(x, y)) ** 2 @ [1, 2, 0.5]),
    ),
    "rotation": (Rotation(), TURNS.as_matrix(), angle),
    "quaternion": (
        Rotation(form="quaternion"),
        TURNS.as_quat() * RANDOM.choice([-1, 1], (105, 1)),
        lambda x, y: angle(*transform.Rotation.from_quat([x, y]).as_matrix()),
    ),
    "pose": (
        Pose(rotation_weight=2),
        np.dstack([TURNS.as_matrix(), RANDOM.normal(size=(105, 3))]),
        lambda x, y: np.hypot(2 * angle(x[:, :3], y[:, :3]), np.linalg.norm(x[:, 3] - y[:, 3])),
    ),
    "correlation": (
        Correlation(n=4),
        np.array([np.corrcoef(signal) for signal in SIGNALS]),
        lambda x, y: np.linalg.norm(off_log(x) - off_log(y)),
    ),
    "chordal": (
        Grassmann(n=4, k=2, metric="chordal"),
        FACTORS,
        lambda x, y: np.linalg.norm(np.sin(subspace_angles(x, y))),
    ),
    "size": (Kendall(n_landmarks=4, size=True), FACTORS, size_and_shape),
}


@pytest.mark.parametrize("case", CASES)
def test_search_equals_an_oracle(client, name, case):
    manifold, everything, oracle = CASES[case]
    points, queries = np.split(everything, [102])
    client.create_collection(name, manifold, points)
    client.insert(name, points, range(102))
    assert_brute_force(client.search(name, queries), table(oracle, queries, points), 10)
    np.testing.assert_allclose(client.get(name, 7)[0]["point"], points[7], atol=1e-15)
    local = client.snapshot(name)
    local.build_spectral()
    assert local.search(points[7], limit=1, rerank="spectral").ids == [[7]]


def test_known_values():
    turns = transform.Rotation.from_euler("z", [[179], [-179]], degrees=True)
    assert Rotation().distance(*turns.as_matrix()) == pytest.approx(np.radians(2))
    assert Rotation(form="quaternion").distance(turns[0].as_quat(), -turns[0].as_quat()) == 0
    for metric in ("wasserstein", "euclid"):
        found = SPD(n=2, metric=metric).distance(np.diag([1, 0]), np.diag([0, 1]))
        assert found == pytest.approx(2**0.5)
    assert Grassmann(n=3, k=2).distance([1, 1, 0], np.eye(3, 2)) == pytest.approx(0, abs=1e-15)
    with pytest.raises(InvalidPointError, match="reflection"):
        Rotation().validate(-np.eye(3))


def test_singular_matrices_are_searched_and_averaged():
    manifold, matrices = SPD(n=4, metric="wasserstein"), FACTORS @ FACTORS.swapaxes(1, 2)
    found = Snapshot.of(manifold, matrices[:100]).search(matrices[100:])
    assert_brute_force(found, table(bures, FACTORS[100:], FACTORS[:100]), 10)
    root = sqrtm(mean := karcher_mean(manifold, matrices))
    roots = [np.linalg.svd(root @ factor, full_matrices=False) for factor in FACTORS]
    np.testing.assert_allclose(
        np.mean([(u * s) @ u.T for u, s, _ in roots], axis=0), mean, atol=1e-8
    )
    with pytest.raises(InvalidPointError, match="not positive"):
        manifold.validate(np.diag([1, 1, 1, -0.01]))


def test_unequal_factors_take_and_give_tuples(lite):
    manifold = Product(factors=[SPD(n=2), Sphere(n=3)], weights=[1, 4])
    parts = BANDS[:, 0], SIGNALS[:, :3, 0]
    lite.create_collection("c", manifold, parts)
    lite.insert("c", tuple(part[:100] for part in parts), range(100))
    queries = [part[100:] for part in parts]
    distances = np.hypot(
        oracles.spd(queries[0], parts[0][:100]), 2 * oracles.sphere(queries[1], parts[1][:100])
    )
    for given in (tuple(queries), list(zip(*queries, strict=True))):
        assert_brute_force(lite.search("c", given), distances, 10)
    matrix, direction = lite.get("c", 3)[0]["point"]
    assert (matrix.tolist(), direction.tolist()) == (parts[0][3].tolist(), parts[1][3].tolist())
    assert [part.shape for part in lite.mean("c")] == [(2, 2), (3,)]
    with pytest.raises(InvalidPointError, match="row 1 in factor 1 is the zero vector"):
        lite.insert("c", (parts[0][:2], [[1, 0, 0], [0, 0, 0]]))


@pytest.mark.parametrize("vector", ["log", "projector"])
@pytest.mark.parametrize("width", [1, 2])
def test_a_subspace_query_may_be_narrower(lite, rng, vector, width):
    points, queries = rng.normal(size=(200, 8, 3)), rng.normal(size=(4, 8, width))
    lite.create_collection("c", Grassmann(n=8, k=3), points, vector=vector)
    lite.insert("c", points, range(200))
    found = lite.search("c", queries[..., 0] if width == 1 else queries)
    assert_brute_force(found, oracles.grassmann(queries, points), 10)
    assert (found.n_geodesics < 100).all() == (vector == "projector")


@pytest.mark.parametrize(
    ("spoil", "word"),
    [
        (lambda x: x - np.eye(4), "diagonal"),
        (lambda x: x + np.diag([np.nan] * 4), "diagonal"),
        (lambda x: x + np.diag([np.inf] * 4), "diagonal"),
        (lambda x: np.triu(x, 1), "diagonal"),
        (np.tril, "triangle"),
    ],
)
def test_a_blanked_correlation_matrix_is_named_and_can_be_filled_in(spoil, word):
    matrix = np.corrcoef(SIGNALS[0])
    for manifold in (Correlation(n=4), SPD(n=4)):
        with pytest.raises(InvalidPointError, match=f"{word}|triangle"):
            manifold.validate(spoil(matrix))
    np.testing.assert_allclose(descriptors.correlation_matrices(spoil(matrix)), matrix)


def test_a_hierarchy_needs_few_geodesics_under_either_kind_of_index(client, name):
    manifold = Hyperbolic(n=8)
    points, queries = np.split(random_points(manifold, 2020, spread=7), [2000])
    client.create_collection(name, manifold, points)
    client.insert(name, points, range(2000))
    found = client.search(name, queries)
    assert_brute_force(found, oracles.hyperbolic(queries, points), 10)
    assert found.n_geodesics.mean() < 20
    assert admin.set_index(client, name, "HNSW")["vector"] == "bands"
    assert np.mean(client.search(name, queries).distances <= found.distances[:, -1:]) > 0.95


def test_an_approximate_search_stops_early_only_where_a_trial_allows(lite):
    points, queries = np.split(random_points(SPD(n=8), 1520, spread=8), [1500])
    lite.create_collection("c", SPD(n=8), points, index_type="HNSW")
    lite.insert("c", points, range(1500))
    found, exact = lite.search("c", queries), lite.snapshot("c").search(queries)
    assert found.n_geodesics.mean() < exact.n_geodesics.mean() / 2
    assert np.mean(found.distances <= exact.distances[:, -1:]) > 0.98
    tree = random_points(Hyperbolic(n=2), 500, spread=9)
    lite.create_collection("d", Hyperbolic(n=2), tree, index_type="HNSW", vector="log")
    assert not lite.catalog.open("d").adapter.stops_early


@pytest.mark.parametrize("spectrum", [0, 1, 3])
def test_long_vectors_are_scanned_exactly_by_their_outlines(rng, spectrum):
    points = rng.normal(size=(3010, 200)) * np.arange(1.0, 201) ** -spectrum + 1e3
    points[1:3000:2] = points[:3000:2] * (1 + 1e-9 * rng.normal(size=(1500, 200)))  # near-ties
    local, distances = (
        Snapshot.of(Euclidean(n=200), points[:3000]),
        cdist(points[3000:], points[:3000]),
    )
    assert_brute_force(local.search(points[3000:], limit=7), distances, 7, atol=0)
    assert (
        local.search(points[3000], limit=7).ids[0].tolist() == distances[0].argsort()[:7].tolist()
    )
