"""Inputs that break other libraries, each through the manifold and through the client."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

from manifold_milvus import (
    HPD,
    SPD,
    Euclidean,
    Grassmann,
    Hyperbolic,
    InvalidInputError,
    InvalidPointError,
    Kendall,
    Manifold,
    ManifoldClient,
    Snapshot,
    Sphere,
    descriptors,
    karcher_mean,
)
from tests import faults, oracles
from tests.oracles import assert_brute_force

STRETCH = np.diag([np.e**2, 1])
A, B = oracles.covariances(2)
UNITS = np.outer([1e-6, 1e-13, 1], [1e-6, 1e-13, 1])
REFERENCE = np.eye(3) - 1 / 3
TRIANGLE = np.array([[0, 0], [4, 0], [0, 3]])
E1, E2 = np.eye(2)[:, :, None]
TIME = np.linspace(0, 1, 9)

KNOWN = {
    **{f"scaled by {s:g}": (SPD(n=2), s * np.eye(2), s * STRETCH, 2) for s in (1e-12, 1e-26, 1e12)},
    "mixed units": (SPD(n=3), UNITS * A, UNITS * B, oracles.spd([A], [B])[0, 0]),
    "shrunk in mixed units": (
        SPD(n=3, shrinkage=0.2),
        UNITS * A,
        UNITS * B,
        oracles.spd(*[[0.8 * m + 0.2 * np.diag(np.diag(m))] for m in (A, B)])[0, 0],
    ),
    "hermitian": (HPD(n=2), [[2, 1j], [-1j, 2]], np.eye(2), np.log(3)),
    "perpendicular lines": (Grassmann(n=2, k=1), E1, E2, np.pi / 2),
    "opposite bases": (Grassmann(n=2, k=1), E1, -E1, 0),
    "close lines": (Grassmann(n=2, k=1), E1, E1 + 1e-9 * E2, 1e-9),
    "skewed basis": (Grassmann(n=3, k=2), np.eye(3, 2), [[2, 1e-20], [0, 3e-20], [0, 0]], 0),
    "cut locus": (Sphere(n=3), [1, 0, 0], [-1, 0, 0], np.pi),
    "mirror image": (Kendall(n_landmarks=3), TRIANGLE, TRIANGLE * [-1, 1], 0.9816),
    "reflections": (Kendall(n_landmarks=3, reflections=True), TRIANGLE, TRIANGLE * [-1, 1], 0),
    "time warp": (
        Sphere(n=8),
        *descriptors.warp_to_sphere([TIME, (2 * TIME - 1).clip(0)]),
        np.pi / 4,
    ),
    "near the rim": (Hyperbolic(n=2), [0, 0], [1 - 1e-6, 0], 14.509),
    "nearer the rim": (Hyperbolic(n=2), [0, 0], [1 - 1e-9, 0], 21.416),
    "beyond float32": (Euclidean(n=2), [0, 0], [3e60, 4e60], 5e60),
}


@pytest.mark.parametrize("fitted", [True, False], ids=["sample", "no sample"])
@pytest.mark.parametrize("case", KNOWN)
def test_known_distances(lite, case, fitted):
    manifold, x, y, distance = KNOWN[case]
    expected = pytest.approx(distance, rel=5e-5, abs=1e-14)
    assert manifold.distance(x, y) == expected
    lite.create_collection("c", manifold, sample=[x] if fitted else None)
    lite.insert("c", y, ids=1)
    results = lite.search("c", x)
    assert results[0][0]["distance"] == expected
    assert results.certified.all()
    np.testing.assert_array_equal(lite.get("c", 1)[0]["point"], y)


@pytest.mark.parametrize("scale", [1e-26, 1e26, UNITS], ids=["tiny", "huge", "mixed"])
@pytest.mark.parametrize("metric", ["riemann", "euclid"])
def test_units_change_neither_answers_nor_effort(client, name, scale, metric):
    points, queries = np.split(oracles.covariances(305), [300])
    client.create_collection(name, SPD(n=3, metric=metric), sample=scale * points)
    client.insert(name, scale * points, ids=range(300))
    results = client.search(name, scale * queries, limit=3)
    if metric == "riemann":
        expected = oracles.spd(queries, points)
    else:
        expected = np.linalg.norm(scale * (queries[:, None] - points), axis=(-2, -1))
    assert_brute_force(results, expected, 3, atol=0)
    assert results.n_geodesics.mean() < 15


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("units", [1, UNITS], ids=["plain", "mixed units"])
def test_average_referenced_covariances_work_in_their_shared_range(client, name, dtype, units):
    sample = (units * (REFERENCE @ oracles.covariances(20) @ REFERENCE)).astype(dtype)
    description = client.create_collection(name, SPD(n=3), sample=sample)
    assert description["manifold"]["shared_range"] == {"rank": 2}
    client.insert(name, 4 * units * REFERENCE, ids=1)
    found = client.search(name, units * REFERENCE)[0][0]["distance"]
    assert found == pytest.approx(2**0.5 * np.log(4))
    with pytest.raises(InvalidPointError, match="row 1 has variance outside"):
        client.insert(name, units * np.stack([REFERENCE, np.eye(3)]))


def test_a_bad_row_in_an_average_referenced_sample_is_the_one_named():
    sample = REFERENCE @ oracles.covariances(20) @ REFERENCE
    sample[12] = np.nan
    with pytest.raises(InvalidPointError, match="row 12"):
        SPD(n=3).fit(sample)


@pytest.mark.parametrize(
    ("manifold", "good", "bad", "message"),
    [
        (SPD(n=2), np.eye(2), [[1, 1], [1, 1]], "smallest eigenvalue is 0.*shrinkage"),
        (SPD(n=2), np.eye(2), [[1, 2], [2, 1]], "smallest eigenvalue is -1.*floor_eigenvalues"),
        (SPD(n=2, shrinkage=0.1), np.eye(2), np.zeros((2, 2)), "not positive definite"),
        (SPD(n=2), np.eye(2), [[2, 1], [0, 2]], "not symmetric"),
        (SPD(n=2), np.eye(2), [[2, 1j], [-1j, 2]], "imaginary.*HPD"),
        (SPD(n=2), np.eye(2), np.eye(3), r"shape \(3, 3\)"),
        (Grassmann(n=3, k=2), np.eye(3, 2), [[1, 2], [2, 4], [3, 6]], "rank 1"),
        (Sphere(n=2), [1, 0], [0, 0], "zero vector"),
        (Hyperbolic(n=2), [0, 0], [1, 0], "unit ball"),
        (Kendall(n_landmarks=3), TRIANGLE, np.ones((3, 2)), "one place"),
        (Euclidean(n=1), [0], [np.inf], "infinity"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_points_are_refused_by_row(lite, manifold, good, bad, message):
    points = [good, good, bad, bad]
    lite.create_collection("c", manifold)
    for attempt in (
        lambda: manifold.distance(good, points),
        lambda: lite.create_collection("d", manifold, sample=points),
        lambda: lite.insert("c", points),
        lambda: lite.search("c", points),
    ):
        with pytest.raises(InvalidPointError, match=f"row 2 .*{message}") as refusal:
            attempt()
        assert refusal.value.index == 2
    assert (lite.list_collections(), lite.count("c")) == (["c"], 0)


def test_the_first_bad_row_is_named_and_nothing_is_written(client, name):
    points = oracles.covariances(10_000)
    points[9000, 0, 1] = np.nan
    client.create_collection(name, SPD(n=3))
    with pytest.raises(InvalidPointError) as refusal:
        client.insert(name, points)
    assert refusal.value.index == 9000
    points[77] *= -1
    with pytest.raises(InvalidPointError, match="row 77"):
        client.insert(name, points)
    assert client.count(name) == 0


def test_float32_asymmetry_is_rounding(lite, rng):
    basis = np.linalg.qr(rng.normal(size=(8, 8))).Q.astype(np.float32)
    matrix = (basis * np.arange(1, 9, dtype=np.float32)) @ basis.T
    assert (matrix != matrix.T).any()
    lite.create_collection("c", SPD(n=8))
    lite.insert("c", matrix, ids=0)
    np.testing.assert_allclose(lite.get("c", 0)[0]["point"], matrix, atol=1e-6)
    assert lite.search("c", matrix).distances == 0


def test_the_mean_is_exactly_symmetric():
    mean = karcher_mean(SPD(n=2), [np.eye(2), STRETCH])
    np.testing.assert_allclose(mean, np.diag([np.e, 1]), atol=1e-14)
    mean = karcher_mean(SPD(n=3), [A, B])
    np.testing.assert_array_equal(mean, mean.T)


@pytest.mark.parametrize("sample", [None, 1e9 * A], ids=["none", "one far matrix"])
def test_a_poor_pole_costs_only_time(client, name, sample):
    points, queries = np.split(oracles.covariances(505) * 1e-12, [500])
    client.create_collection(name, SPD(n=3), sample=sample)
    client.insert(name, points, ids=range(500))
    assert_brute_force(client.search(name, queries), oracles.spd(queries, points), 10)


def test_copies_end_the_search_at_once(client, name):
    client.create_collection(name, SPD(n=3), sample=[A, A])
    client.insert(name, np.broadcast_to(A, (20_000, 3, 3)), ids=range(20_000))
    results = client.search(name, A, limit=10)
    assert results.distances.tolist() == [[0] * 10]
    assert results.certified.all()
    assert results.n_geodesics[0] < 500


@pytest.mark.parametrize("manifold", [Euclidean(n=4), Hyperbolic(n=4)], ids=repr)
@pytest.mark.parametrize("scale", [1e-150, 1e-165, 1e-300])
def test_squares_that_underflow_change_no_answer(manifold, scale, rng):
    points = rng.normal(size=(100, 4))
    found = Snapshot.of(manifold, scale * points).search(scale * points[50], limit=3)
    assert (
        found.ids[0].tolist()
        == np.argsort(np.linalg.norm(points - points[50], axis=1))[:3].tolist()
    )


@pytest.mark.parametrize("gap", [1e-7, 1e-12, 1e-14, 4e-16])
def test_the_edge_of_the_ball_is_ranked_as_exact_fractions_rank_it(lite, gap, rng):
    def rising(x, y):
        x, y = (np.array(list(map(Fraction, side))) for side in (x, y))
        return (x - y) @ (x - y) / (1 - y @ y)

    points = rng.normal(size=(100, 3))
    points *= (1 - gap * rng.uniform(1, 9, (100, 1))) / np.linalg.norm(points, axis=1)[:, None]
    lite.create_collection("c", Hyperbolic(n=3), points)
    lite.insert("c", points, range(100))
    found = lite.search("c", points[:10], limit=5)
    assert found.certified.all()
    for query, ids in zip(points, found.ids, strict=False):
        assert set(ids) == set(np.argsort([rising(query, point) for point in points])[:5])


class Plane(Manifold):
    """The complex numbers, with a distance that fails for some."""

    kind = "test_plane"
    dtype = np.complex128
    point_shape = property(lambda self: (1,))
    dim = property(lambda self: 2)

    def origin(self):
        return np.zeros(1, complex)

    def log(self, base, x):
        return (x - base).view(float)

    def exp(self, base, coords):
        return base + coords.view(complex)

    def distance(self, x, y):
        return np.where(y[..., 0] == 7j, np.nan, np.abs(x - y)[..., 0])

    def search_radius(self, distance, query_norm):
        return distance


def test_complex_points_are_kept_and_a_nan_distance_is_never_certified(lite):
    points = 1j * np.arange(20)[:, None]
    lite.create_collection("c", Plane(), points)
    lite.insert("c", points, range(20))
    assert lite.get("c", 3)[0]["point"] == 3j
    found = lite.search("c", [[1.1j], [7.1j]], limit=1)
    assert (found.ids[0], found.certified.tolist()) == (1, [True, False])


def test_pages_among_many_copies_give_each_id_once(client, name):
    points = np.where(np.arange(700)[:, None] % 7, 0.0, np.arange(700)[:, None] + 1)
    client.create_collection(name, Euclidean(n=1))
    client.insert(name, points, range(700))
    for search in (partial(client.search, name), client.snapshot(name).search):
        pages = [search([0.0], limit=100, offset=start).ids[0] for start in range(0, 600, 100)]
        assert np.concatenate(pages).tolist() == np.flatnonzero(points == 0).tolist()


def test_a_row_rewritten_during_a_search_is_not_shown_with_its_old_distance(client, name):
    client.create_collection(name, Euclidean(n=1))
    client.insert(name, np.arange(100.0)[:, None], range(100))
    with faults.after_first("Search", lambda: client.upsert(name, [50.5], 0)):
        (hits,) = client.search(name, [0.0], radius=80, output_fields=["point"])
    assert [hit["distance"] for hit in hits] == [hit["entity"]["point"][0] for hit in hits]
    assert len(hits) == 81


def test_the_cache_keeps_within_its_bound_and_serves_no_stale_point(uri, client, name):
    points = oracles.covariances(400)
    client.create_collection(name, SPD(n=3))
    client.insert(name, points, range(400))
    with ManifoldClient(uri, cache_bytes=20_000) as reader:
        for _ in range(2):
            with ThreadPoolExecutor(4) as pool:
                parts = pool.map(partial(reader.search, name), np.split(points[:40], 8))
            for found, queries in zip(parts, np.split(points[:40], 8), strict=True):
                oracles.assert_brute_force(found, oracles.spd(queries, points), 10)
            assert 0 < reader.catalog.stores.rows.used_bytes <= 20_000
            client.upsert(name, points := 1.01 * points, range(400))


def test_matlab_order_names_both_shapes():
    with pytest.raises(InvalidInputError, match=r"\(N, 3, 3\), got \(3, 3, 7\).*moveaxis"):
        SPD(n=3).validate(np.moveaxis(oracles.covariances(7), 0, -1))
    assert SPD(n=2).distance([[1, 0], [0, 1]], np.float32([[4, 0], [0, 1]])) == pytest.approx(
        np.log(4)
    )
