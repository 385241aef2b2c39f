"""What the geometry refuses, and what it declines to claim."""

import numpy as np
import pytest
from scipy import sparse

import manifold_milvus as mm
from manifold_milvus import SPD, Grassmann, InvalidInputError, Product, Snapshot, Sphere, plot
from manifold_milvus import descriptors as d
from manifold_milvus import sklearn as estimators
from manifold_milvus.adapters import fit_adapter
from manifold_milvus.kernels import definite, rotations
from manifold_milvus.manifolds import refuse
from manifold_milvus.spectral import diffusion, eigen
from manifold_milvus.testing import check_manifold, random_points
from tests import oracles


class Pinched(mm.Euclidean):
    kind = "pinched"

    def log(self, base, x):
        return np.where(x > 0, x - base, np.nan)


POINTS, EYE, ONES = oracles.covariances(20), np.eye(3), np.ones
MIXED = Product(factors=[SPD(n=3), Sphere(n=2)])
REFUSED = {
    "the sample is empty": lambda: fit_adapter(SPD(n=3), []),
    "does not suit SPD": lambda: fit_adapter(SPD(n=3), POINTS, "projector"),
    "two different points": lambda: mm.embedding_report(SPD(n=3), [EYE, EYE]),
    "n: Field required": lambda: SPD(),
    "do not form an array": lambda: Sphere(n=2).validate([[[1], [1, 2]]]),
    "has no finite log vector": lambda: Snapshot.of(Pinched(n=1), [[1], [2]]).add([[-1]]),
    "real matrices": lambda: d.correlation_matrices(ONES(3)),
    "expected shape": lambda: d.signal_covariances(ONES(3)),
    "descriptor is real": lambda: d.histogram_to_sphere([1j, 2]),
    "span at most": lambda: d.image_set_subspace(ONES((2, 3, 3)), 3),
    "3 or more": lambda: d.elastic_shape(ONES((2, 2))),
    "row 1 is no outline": lambda: d.elastic_shape([EYE[:, :2], ONES((2, 2))]),
    "n_points, 2": lambda: d.elastic_outline(EYE),
    "no window": lambda: d.random_windows((4, 4), 1),
    "four integers": lambda: d.region_covariances(ONES((4, 4, 2)), [0.5]),
    "horizon must": lambda: d.arma_subspace(EYE, 1, 0),
    "two samples": lambda: d.signal_covariances(ONES((3, 1))),
    "square matrices": lambda: d.floor_eigenvalues(ONES((2, 3))),
    "floor is a share": lambda: d.floor_eigenvalues(EYE, 0),
    "frozen": lambda: setattr(SPD(n=3), "n", 4),
    "float64 or complex128": lambda: type(SPD)(
        "Narrow", (SPD,), {"dtype": np.float32, "__module__": __name__}
    ),
    "the base must be one": lambda: SPD(n=3).log(POINTS, POINTS),
    "6 coordinates": lambda: SPD(n=3).exp(EYE, [1]),
    "must be below": lambda: Grassmann(n=2, k=2),
    "row 1 has shape": lambda: Grassmann(n=3, k=2).prepare_queries([EYE[:, :2], EYE]),
    "3 landmarks": lambda: mm.Kendall(n_landmarks=2),
    "must not exceed": lambda: mm.Stiefel(n=2, k=3),
    "at least one point": lambda: mm.cumulative_mean(SPD(n=3), []),
    "a mean needs": lambda: mm.karcher_mean(SPD(n=3), []),
    "20 weights": lambda: mm.karcher_mean(SPD(n=3), POINTS, [1]),
    "not negative": lambda: mm.karcher_mean(SPD(n=3), POINTS, -ONES(20)),
    "reference must be one": lambda: mm.align(SPD(n=3), POINTS, POINTS),
    "a group for each": lambda: mm.recentre(SPD(n=3), POINTS, [1]),
    "group nan": lambda: mm.recentre(SPD(n=3), POINTS, [np.nan] * 20),
    "do not suit": lambda: Product(factors=[SPD(n=3)], weights=[1, 2]),
    "factors=3": lambda: Product(factors=3),
    "as many of each": lambda: MIXED.validate((POINTS, ONES((3, 2)))),
    "a part for each": lambda: MIXED.validate([(EYE, ONES(2)), (EYE,)]),
    "raise shrinkage above": lambda: SPD(n=3, shrinkage=1e-15).validate(ONES((3, 3))),
    "holds NaN": lambda: Sphere(n=2).validate(np.ma.array([1, 2], mask=[0, 1])),
    "rescale": lambda: Sphere(n=2).validate([1e200, 1]),
    "two or more points": lambda: plot.tangent_pca(SPD(n=3), EYE),
    "not shapes, outlines or matrices": lambda: plot.hits(Sphere(n=3), EYE[0], EYE),
    "for each of 20": lambda: plot.hits(SPD(n=3), EYE, POINTS, labels=["a"]),
    "cannot save": lambda: plot.save(plot.hits(SPD(n=3), EYE, EYE), "picture.unknown"),
    "1 targets": lambda: estimators.ManifoldNearestMean().fit(POINTS, [0]),
    "or a kind": lambda: estimators.ManifoldNearestMean(3).fit(POINTS, [0] * 20),
    "from 1 to 19": lambda: neighbours().kneighbors(n_neighbors=20),
    "mode must": lambda: neighbours().kneighbors_graph(mode="other"),
    "weights must be .uniform": lambda: estimators.ManifoldKNeighborsRegressor(weights="").fit(
        POINTS, ONES(20)
    ),
    "got no groups": lambda: (
        estimators.ManifoldRecentre().fit(POINTS, groups=[0] * 20).partial_fit(POINTS)
    ),
}


def neighbours():
    return estimators.ManifoldNearestNeighbors().fit(POINTS)


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused_with_its_cause(message):
    with pytest.raises(InvalidInputError, match=message):
        REFUSED[message]()


@pytest.mark.parametrize(
    "manifold",
    [
        SPD(n=3, metric="wasserstein"),
        Grassmann(n=4, k=2, metric="chordal"),
        mm.Kendall(n_landmarks=5, size=True),
    ],
    ids=lambda manifold: manifold.kind,
)
def test_a_log_map_without_a_bound_claims_none(manifold):
    assert manifold.search_radius(ONES(1), ONES(1)) == np.inf
    point = manifold.prepare(random_points(manifold, 1))
    assert np.abs(manifold.canonical_log(point[0], point)).max() <= manifold.rounding(point[0])


def test_a_vector_whose_costs_are_no_distances_has_no_radius():
    adapter, _ = fit_adapter(mm.Hyperbolic(n=2), [[0, 0.5], [0.5, 0]], "inner")
    assert adapter.search_radius(ONES(1), ONES(1)) == np.inf


def leading_eigenpairs():
    graph = sparse.random_array((3000, 3000), density=0.002, rng=0, dtype="f4")
    return eigen.leading_eigenpairs((graph + graph.T).tocsr() / 20, 4, 0.9)


def diffuse():
    pair = sparse.csr_array([[0, 1.0], [1, 0]])
    return diffusion.diffuse(pair, pair, 0.5)


def stiefel_generator():
    return rotations.sturdy_generator(np.linalg.qr(POINTS[0]).Q, 1)


@pytest.mark.parametrize(
    ("name", "value", "solve"),
    [
        ("spectral.eigen._MOST_ROUNDS", 0, leading_eigenpairs),
        ("spectral.diffusion.cg", lambda *_, **__: (0, 1), diffuse),
        ("kernels.rotations._STURDY_STEPS", 0, stiefel_generator),
        ("manifolds.correlation._MOST_STEPS", 0, lambda: mm.Correlation(n=2).exp(np.eye(2), [[1]])),
        (
            "kernels.definite.lapack.dgejsv",
            lambda *_, **__: (None,) * 5 + (1,),
            lambda: definite.cholesky_frame(np.diag([1, 1e-30])),
        ),
    ],
)
def test_a_solver_that_does_not_converge_raises(monkeypatch, name, value, solve):
    monkeypatch.setattr(f"manifold_milvus.{name}", value)
    with pytest.raises(mm.ConvergenceError):
        solve()


def test_check_manifold_notices_points_that_are_never_or_always_valid():
    class Nowhere(mm.Euclidean):
        def check(self, points, rounding):
            refuse(np.ones(len(points), bool), "is nowhere")

    class Careless(mm.Euclidean):
        kind = "careless"

        def check_finite(self, points):
            pass

    with pytest.raises(AssertionError, match="exp must give valid points"):
        random_points(Nowhere(n=2), 2)
    with pytest.raises(AssertionError, match="must refuse NaN"):
        check_manifold(Careless(n=2))
