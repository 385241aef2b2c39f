import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples.custom_manifold import Torus
from manifold_milvus import (
    HPD,
    SPD,
    Correlation,
    Elastic,
    Euclidean,
    Grassmann,
    Hyperbolic,
    InvalidInputError,
    Kendall,
    Manifold,
    Pose,
    Product,
    Rotation,
    SpecError,
    Sphere,
    Stiefel,
    cumulative_mean,
    karcher_mean,
)
from manifold_milvus.adapters import fit_adapter, projections
from manifold_milvus.testing import check_manifold, random_points

METRICS = ["riemann", "logeuclid", "logchol", "wasserstein", "euclid"]
MANIFOLDS = [
    Euclidean(n=1),
    Euclidean(n=4),
    Sphere(n=2),
    Sphere(n=5),
    Hyperbolic(n=3),
    Grassmann(n=3, k=1),
    Grassmann(n=5, k=2),
    Grassmann(n=5, k=4),
    Stiefel(n=3, k=1),
    Stiefel(n=3, k=2),
    Stiefel(n=5, k=3),
    Stiefel(n=5, k=2, metric="chordal"),
    Kendall(n_landmarks=3),
    Kendall(n_landmarks=6),
    Kendall(n_landmarks=5, reflections=True),
    Kendall(n_landmarks=4, n_dims=3),
    Kendall(n_landmarks=6, n_dims=3, reflections=True),
    SPD(n=1),
    SPD(n=3, shrinkage=0.1),
    *[family(n=3, metric=metric) for family in (SPD, HPD) for metric in METRICS],
    Grassmann(n=5, k=2, metric="chordal"),
    Kendall(n_landmarks=5, size=True),
    Kendall(n_landmarks=5, n_dims=3, size=True, reflections=True),
    Rotation(),
    Rotation(form="quaternion"),
    Pose(rotation_weight=3),
    Correlation(n=4),
    Correlation(n=3, shrinkage=0.1),
    Product(factors=[SPD(n=2)] * 3, weights=[1, 4, 0.25]),
    Product(factors=[HPD(n=2), Sphere(n=3), Hyperbolic(n=2), Kendall(n_landmarks=4), Torus(n=2)]),
    Product(factors=[Product(factors=[Rotation(), Euclidean(n=2)]), Stiefel(n=4, k=2)]),
    Torus(n=2),
]


@pytest.mark.parametrize(
    "manifold", [*MANIFOLDS, Elastic(n_points=8), Elastic(n_points=8, reflections=True)], ids=repr
)
def test_every_manifold_passes_the_public_check(manifold):
    check_manifold(manifold)


@pytest.mark.parametrize("manifold", MANIFOLDS, ids=repr)
@given(seed=st.integers(0, 10**6), spread=st.floats(0.01, 3), step=st.floats(1e-7, 1))
def test_float32_distances_stay_under_the_cutoff(manifold, seed, spread, step):
    """Close pairs far from the pole are where a radius is tight and rounding matters most."""
    rng, rows = np.random.default_rng(seed), np.arange(20)
    pole, query = manifold.validate(random_points(manifold, 2, spread, seed))
    query = manifold.prepare(query)
    near = manifold.canonical_exp(
        query[0], step * rng.normal(size=(20, manifold.dim)) / manifold.dim**0.5
    )
    distances = manifold.pair_distances(query, 0 * rows, near, rows)
    for name in set(manifold.vector_names()) - {"inner", "bands"}:
        adapter, _ = fit_adapter(manifold, pole, name)
        probes = adapter.probes(query[0 * rows])
        q, v = probes.vectors[0], adapter.index_vectors(near)
        expanded = q @ q + np.sum(v * v, axis=1) - 2 * (v @ q)
        assert expanded.dtype == np.float32
        assert (expanded <= adapter.cutoffs(distances, probes)).all()


@pytest.mark.parametrize(
    ("manifold", "vector"),
    [
        (SPD(n=6), "log"),
        (Sphere(n=30), "point"),
        (Grassmann(n=100, k=2), "projector"),
        (Kendall(n_landmarks=90, n_dims=3), "root"),
    ],
    ids=repr,
)
def test_projected_vectors_keep_the_bound(manifold, vector, monkeypatch):
    monkeypatch.setattr(projections, "LONGEST_VECTOR", 8)
    adapter, _ = fit_adapter(manifold, random_points(manifold, 5), vector)
    assert adapter.dim == (822 if vector in ("projector", "root") else 8)
    check_manifold(manifold)


class Boastful(Torus):
    kind = "boastful"

    def search_radius(self, distance, query_norm):
        return distance


class Stretched(Torus):
    kind = "stretched"

    def log(self, base, x):
        return 2 * super().log(base, x)


class Squared(Torus):
    kind = "squared"

    def distance(self, x, y):
        return super().distance(x, y) ** 2


@pytest.mark.parametrize(
    ("broken", "law"), [(Boastful, "search radius"), (Stretched, "‖log"), (Squared, r"d\(x, z\)")]
)
def test_the_check_names_a_broken_law(broken, law):
    with pytest.raises(AssertionError, match=law):
        check_manifold(broken(n=2))


def test_kinds_are_registered_once_and_never_imported():
    with pytest.raises(SpecError, match="import the module"):
        Manifold.from_spec({"kind": "os.system"})
    with pytest.raises(InvalidInputError, match="is SPD's"):

        class Impostor(Torus):
            kind = "spd"

    class Nameless(Torus):
        pass

    with pytest.raises(InvalidInputError, match="kind"):
        Nameless(n=2).to_spec()


@pytest.mark.parametrize("manifold", MANIFOLDS, ids=repr)
def test_means(manifold):
    points = manifold.validate(random_points(manifold, 30, 0.3))
    mean = karcher_mean(manifold, points)
    if getattr(manifold, "metric", None) != "chordal":  # its mean is projected back onto frames
        pull = manifold.canonical_log(manifold.prepare(mean)[0], manifold.prepare(points)).mean(
            axis=0
        )
        assert np.linalg.norm(pull) < 1e-8
    weighted = karcher_mean(manifold, points[:3], weights=[2, 1, 0])
    assert manifold.distance(weighted, karcher_mean(manifold, points[[0, 0, 1]])) < 1e-7
    streamed = cumulative_mean(manifold, iter([points[0], points[1:20], points[20:]]))
    assert manifold.distance(mean, streamed) < 0.02


def test_the_cumulative_mean_of_vectors_is_their_mean(rng):
    points = rng.normal(size=(50, 3))
    np.testing.assert_allclose(cumulative_mean(Euclidean(n=3), points), points.mean(axis=0))
    points[31] = np.nan
    with pytest.raises(ValueError, match="row 31"):
        cumulative_mean(Euclidean(n=3), points)


@pytest.mark.parametrize("manifold", MANIFOLDS, ids=repr)
@pytest.mark.parametrize("copies", [1, 7])
def test_a_sample_of_one_point_does_not_take_its_scale_from_rounding(manifold, copies):
    sample = np.repeat(manifold.validate(random_points(manifold, 1)), copies, axis=0)
    assert fit_adapter(manifold, sample)[0].unit == 1


def test_a_fitted_adapter_is_immutable_and_picklable():
    points = SPD(n=3).prepare(random_points(SPD(n=3), 10))
    adapter, _ = fit_adapter(SPD(n=3), points)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(adapter)).encode_canonical(points),
        adapter.encode_canonical(points),
    )
    with pytest.raises(ValueError, match="frozen"):
        adapter.unit = 2
    with pytest.raises(ValueError, match="read-only"):
        adapter.pole.array[0, 0] = 2


@pytest.mark.parametrize(
    ("manifold", "spread", "vector"),
    [
        (Grassmann(n=12, k=3), 0.03, "log"),
        (Grassmann(n=12, k=3), 3, "projector"),
        (Sphere(n=8), 0.2, "log"),
        (Sphere(n=8), 3, "point"),
    ],
    ids=repr,
)
def test_the_log_map_is_kept_unless_another_vector_clearly_wins(manifold, spread, vector):
    adapter, costs = fit_adapter(manifold, random_points(manifold, 300, spread))
    assert adapter.name == vector
    assert set(costs) == set(manifold.vector_names())
