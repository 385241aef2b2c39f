"""Products, rotations, correlations and the tools around them, against independent oracles."""

import mpmath
import numpy as np
import pytest
from pyriemann.geometry.mean import mean_riemann
from pyriemann.transfer import TLCenter, encode_domains
from scipy.linalg import logm, orthogonal_procrustes, sqrtm, subspace_angles
from scipy.spatial import transform
from scipy.spatial.distance import cdist

from manifold_milvus import (
    SPD,
    Correlation,
    Elastic,
    Euclidean,
    Grassmann,
    Hyperbolic,
    InvalidInputError,
    InvalidPointError,
    Kendall,
    Manifold,
    Pose,
    Product,
    Rotation,
    Snapshot,
    Sphere,
    admin,
    align,
    descriptors,
    karcher_mean,
    recentre,
)
from manifold_milvus.adapters import fit_adapter
from manifold_milvus.client import means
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


class Stein(SPD):
    kind = "test_stein"

    def distance(self, x, y):
        logs = [np.linalg.slogdet(side)[1] for side in ((x + y) / 2, x, y)]
        return np.sqrt(np.maximum(logs[0] - (logs[1] + logs[2]) / 2, 0))


class Halved(SPD):
    kind = "test_halved"

    def distance(self, x, y):
        return super().distance(x, y) / 2


class Bounded(Halved):
    kind = "test_bounded"

    def search_radius(self, distance, query_norm):
        return 2 * distance


@pytest.mark.parametrize("family", [Stein, Halved, Bounded])
@pytest.mark.parametrize("metric", ["riemann", "logeuclid"])
def test_an_overridden_distance_is_honoured_without_its_parents_bound(lite, family, metric):
    manifold, (points, queries) = (
        family(n=3, metric=metric),
        np.split(oracles.covariances(205), [200]),
    )
    lite.create_collection("c", manifold, points)
    lite.insert("c", points, range(200))
    expected = oracles.spd(queries, points, metric) / 2
    found = lite.search("c", queries)
    assert_brute_force(
        found, manifold.distance(queries[:, None], points) if family is Stein else expected, 10
    )
    assert (found.n_geodesics == 200).all() == (family is not Bounded)


class Squeezed(Sphere):
    kind = "squeezed"

    def embed(self, x):
        return x * [30, 1, 1, 1]


def test_an_overridden_vector_loses_its_parents_radius(lite):
    points, queries = np.split(np.random.default_rng(0).normal(size=(305, 4)), [300])
    lite.create_collection("c", Squeezed(n=4), points, vector="point")
    lite.insert("c", points, range(300))
    assert_brute_force(lite.search("c", queries), oracles.sphere(queries, points), 10)


class Wrapped(SPD):
    kind = "wrapped"

    def distance(self, x, y):
        return super().distance(x, y)

    def log(self, base, x):
        return super().log(base, x)

    def exp(self, base, coords):
        return super().exp(base, coords)


@pytest.mark.parametrize("options", [{"metric": "wasserstein"}, {"shrinkage": 0.3}])
def test_three_plain_maps_get_the_points_that_users_give(options):
    points, queries = np.split(oracles.covariances(64), [60])
    found = Snapshot.of(Wrapped(n=3, **options), points).search(queries)
    assert_brute_force(found, SPD(n=3, **options).distance(queries[:, None], points), 10)


def test_a_canonical_form_needs_marked_maps():
    with pytest.raises(InvalidInputError, match="on_canonical"):

        class Weighted(Euclidean):
            def canonical(self, points):
                return 2 * points

            def distance(self, x, y):
                return super().distance(x, y)


class Doubled(Elastic):
    kind = "doubled"

    def distance(self, x, y):
        return 2 * super().distance(x, y)


def test_a_subclass_does_not_certify_what_its_parent_could_not():
    points = random_points(Elastic(n_points=8), 12)
    assert not Snapshot.of(Doubled(n_points=8), points).search(ids=[0], limit=3).certified.any()


def test_recentring_equals_pyriemanns_and_keeps_distances():
    points, groups = oracles.covariances(30), np.arange(30) % 3
    encoded = encode_domains(points, np.zeros(30), groups)
    expected = TLCenter(target_domain="0").fit_transform(*encoded)
    np.testing.assert_allclose(recentre(SPD(n=3), points, groups), expected, atol=1e-7)
    for manifold in (Sphere(n=4), Grassmann(n=5, k=2), Hyperbolic(n=3), Rotation(), Euclidean(n=2)):
        centre = random_points(manifold, 1, seed=1)[0]
        points = manifold.exp(centre, 0.2 * np.random.default_rng(0).normal(size=(9, manifold.dim)))
        moved = recentre(manifold, points)
        assert manifold.distance(karcher_mean(manifold, moved), manifold.origin()) < 1e-7
        np.testing.assert_allclose(
            manifold.distance(moved[0], moved), manifold.distance(points[0], points), atol=1e-9
        )


def test_means_by_weight_filter_and_group(client, name, monkeypatch, rng):
    points, weights = oracles.covariances(60), rng.random(60)
    expected = mean_riemann(points, sample_weight=weights)
    np.testing.assert_allclose(karcher_mean(SPD(n=3), points, weights=weights), expected, atol=1e-7)
    with pytest.raises(InvalidInputError, match="weights"):
        karcher_mean(SPD(n=3), points, weights=-weights)
    client.create_collection(name, SPD(n=3))
    client.insert(name, points, range(60), {"label": list("abc") * 20})
    monkeypatch.setattr(means, "_MOST_HELD_BYTES", 100)
    np.testing.assert_allclose(client.mean(name, "id < 9"), mean_riemann(points[:9]), atol=1e-7)
    found = client.mean(name, group_by="label")
    assert list(found) == list("abc")
    np.testing.assert_allclose(found["b"], mean_riemann(points[1::3]), atol=1e-7)


def test_aligned_shapes_equal_a_procrustes_fit(rng):
    shapes = rng.normal(size=(5, 6, 3))
    centred = shapes - shapes.mean(axis=1, keepdims=True)
    centred /= np.linalg.norm(centred, axis=(1, 2), keepdims=True)
    expected = [shape @ orthogonal_procrustes(shape, centred[0])[0] for shape in centred]
    found = align(Kendall(n_landmarks=6, n_dims=3, reflections=True), shapes, shapes[0])
    np.testing.assert_allclose(found, expected, atol=1e-9)


def blob(random):
    angles = np.sort(random.uniform(0, 2 * np.pi, random.integers(60, 90)))
    radii = (
        1
        + 0.3 * np.cos(3 * angles + random.normal(0, 0.3))
        + 0.25 * np.sin(2 * angles + random.normal(0, 0.5))
    )
    curve = radii * np.exp(1j * (angles + random.uniform(0, 7)))
    return np.column_stack([curve.real, curve.imag])


def test_the_elastic_mean_is_closed_and_beats_every_member(rng):
    manifold, outlines = Elastic(n_points=32), [blob(rng) for _ in range(8)]
    points = descriptors.elastic_shape(outlines, 32)
    mean = karcher_mean(manifold, points)
    spreads = np.sum(manifold.distance(np.array([mean, *points])[:, None], points) ** 2, axis=1)
    assert spreads[0] < 0.9 * spreads[1:].min()
    drawn = descriptors.elastic_outline(mean)
    np.testing.assert_allclose(drawn[0], drawn[-1], atol=1e-12)
    assert manifold.distance(descriptors.elastic_shape(drawn, 32), mean) < 0.25

    mirrored = descriptors.elastic_shape(outlines[0] * [1, -1], 32)
    assert Elastic(n_points=32, reflections=True).distance(points[0], mirrored) < 1e-6
    assert manifold.distance(points[0], mirrored) > 0.05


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


def test_a_class_of_the_same_name_cannot_take_a_built_in_kind():
    with pytest.raises(InvalidInputError, match="the kind 'sphere' is Sphere's"):
        type("Sphere", (Sphere,), {"kind": "sphere", "__module__": "__main__"})
    assert type(Manifold.from_spec(Sphere(n=3).to_spec())) is Sphere
