import mpmath
import numpy as np
import pymanopt.manifolds
import pytest
from pyriemann.geometry.distance import distance as pyriemann_distance
from pyriemann.geometry.mean import mean_riemann
from pyriemann.geometry.tangentspace import tangent_space
from scipy.linalg import eigh, expm, null_space
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from manifold_milvus import (
    HPD,
    SPD,
    Euclidean,
    Grassmann,
    Hyperbolic,
    Kendall,
    Sphere,
    Stiefel,
    embedding_report,
    karcher_mean,
)
from manifold_milvus.kernels import rotations
from tests import oracles


def all_pairs(manifold, x, y):
    return manifold.distance(x[:, None], y[None])


@pytest.mark.parametrize("metric", ["riemann", "logeuclid", "logchol", "wasserstein", "euclid"])
@pytest.mark.parametrize("family", [SPD, HPD])
def test_matrix_metrics_agree_with_pyriemann(family, metric, rng):
    signals = rng.normal(size=(12, 4, 9)) + (
        1j * rng.normal(size=(12, 4, 9)) if family is HPD else 0
    )
    x, y = np.split(signals @ signals.conj().transpose(0, 2, 1), 2)
    expected = oracles.table(lambda a, b: pyriemann_distance(a, b, metric), x, y)
    np.testing.assert_allclose(all_pairs(family(n=4, metric=metric), x, y), expected, rtol=1e-10)


def test_spd_agrees_with_scipy_and_with_pyriemanns_mean_and_tangents():
    points, spd = oracles.covariances(40, 5), SPD(n=5)
    expected = np.linalg.norm(np.log(eigh(points[0], points[1], eigvals_only=True)))
    assert spd.distance(points[0], points[1]) == pytest.approx(expected, rel=1e-12)
    mean = karcher_mean(spd, points)
    np.testing.assert_allclose(mean, mean_riemann(points, tol=1e-12), atol=1e-9)
    np.testing.assert_allclose(spd.log(mean, points), tangent_space(points, mean), atol=1e-11)


def exact_spd_distance(x, y):
    with mpmath.workdps(120):
        whitener = mpmath.inverse(mpmath.cholesky(mpmath.matrix(x.tolist())))
        values = mpmath.eigh(whitener * mpmath.matrix(y.tolist()) * whitener.H, eigvals_only=True)
        return float(mpmath.sqrt(sum(mpmath.log(value) ** 2 for value in values)))


@pytest.mark.parametrize("family", [SPD, HPD])
@pytest.mark.parametrize(
    ("step", "scales"),
    [(1e-13, 1), (1e-7, 1), (1, 1e-20), (1, [1e-4, 1, 1, 1e2]), (1, [1e-13, 1e-6, 1, 1e9])],
)
def test_tiny_and_huge_spd_distances_agree_with_mpmath(family, step, scales):
    x, other = oracles.covariances(2, 4)
    if family is HPD:
        x = x + 0.3j * (np.eye(4, k=1) - np.eye(4, k=-1))
    y = (x + step * other) * np.outer(np.ones(4) * scales, np.ones(4) * scales)
    manifold, expected = family(n=4), exact_spd_distance(x, y)
    assert manifold.distance(x, y) == pytest.approx(expected, rel=1e-10)
    assert manifold.distance(y, x) == pytest.approx(expected, rel=1e-10)
    assert np.linalg.norm(manifold.log(x, y)) == pytest.approx(expected, rel=1e-10)


def test_grassmann_agrees_with_scipy_and_pymanopt(rng):
    x, y = rng.normal(size=(2, 6, 7, 3))
    np.testing.assert_allclose(all_pairs(Grassmann(n=7, k=3), x, y), oracles.grassmann(x, y))
    a, b = np.linalg.qr(x[0]).Q, np.linalg.qr(y[0]).Q
    assert Grassmann(n=7, k=3).distance(a, b) == pytest.approx(
        pymanopt.manifolds.Grassmann(7, 3).dist(a, b)
    )


def test_vectors_agree_with_their_formulas(rng):
    x, y = rng.uniform(-0.5, 0.5, size=(2, 8, 4))
    np.testing.assert_allclose(all_pairs(Euclidean(n=4), x, y), cdist(x, y))
    np.testing.assert_allclose(all_pairs(Sphere(n=4), x, y), oracles.sphere(x, y))
    np.testing.assert_allclose(all_pairs(Hyperbolic(n=4), x, y), oracles.hyperbolic(x, y))


@pytest.mark.parametrize("angle", [1e-12, 1e-9, 1e-3, 1.0, np.pi / 2 - 1e-9])
def test_angles_keep_their_digits(angle):
    x, y = np.array([1.0, 0, 0]), np.array([np.cos(angle), np.sin(angle), 0])
    assert Sphere(n=3).distance(x, y) == pytest.approx(angle, rel=1e-12)
    assert Sphere(n=3).distance(-x, y) == pytest.approx(np.pi - angle, rel=1e-15)
    assert Grassmann(n=3, k=1).distance(x[:, None], y[:, None]) == pytest.approx(angle, rel=1e-12)
    assert Stiefel(n=3, k=1).distance(x[:, None], y[:, None]) == pytest.approx(angle, rel=1e-9)


@pytest.mark.parametrize("reflections", [False, True])
@pytest.mark.parametrize("n_dims", [2, 3])
def test_kendall_agrees_with_procrustes_analysis(n_dims, reflections, rng):
    x, y = rng.normal(size=(2, 8, 6, n_dims))
    manifold = Kendall(n_landmarks=6, n_dims=n_dims, reflections=reflections)
    np.testing.assert_allclose(
        all_pairs(manifold, x, 5 * y + 100), oracles.kendall(x, y, reflections)
    )


def stiefel_geodesic(n, k, length, rng):
    """The ends of a geodesic of this length, by the closed form of Edelman, Arias and Smith."""
    start = np.linalg.qr(rng.normal(size=(n, k))).Q
    generator = np.tril(rng.normal(size=(n, n)), -1)
    generator[:, k:] = 0
    generator *= length / np.linalg.norm(generator)
    return start, np.hstack([start, null_space(start.T)]) @ expm(generator - generator.T)[:, :k]


@pytest.mark.parametrize(("n", "k"), [(4, 2), (5, 3), (12, 3), (6, 5)])
@pytest.mark.parametrize("length", [1e-6, 0.5, 2.0, 2.8])
@pytest.mark.parametrize("fast_steps", [60, 0], ids=["fast", "sturdy"])
def test_stiefel_recovers_the_length_of_a_geodesic(n, k, length, fast_steps, rng, monkeypatch):
    monkeypatch.setattr(rotations, "_FAST_STEPS", fast_steps)
    x, y = stiefel_geodesic(n, k, length, rng)
    assert Stiefel(n=n, k=k).distance(x, y) == pytest.approx(length, rel=1e-8)
    assert Stiefel(n=n, k=k, metric="chordal").distance(x, y) == pytest.approx(
        np.linalg.norm(x - y)
    )


def test_stiefel_half_turns_and_rotations():
    frame = np.eye(5, 2)
    assert Stiefel(n=5, k=2).distance(frame, -frame) == pytest.approx(np.pi)
    assert Stiefel(n=5, k=1).distance(frame[:, :1], -frame[:, :1]) == pytest.approx(np.pi)
    turns = Rotation.random(20, random_state=0)
    found = Stiefel(n=3, k=2).distance(np.eye(3, 2), turns.as_matrix()[:, :, :2])
    np.testing.assert_allclose(found, turns.magnitude())
    with pytest.raises(ValueError, match="k=2"):
        Stiefel(n=3, k=3)


def test_the_embedding_report_measures_the_papers_error():
    points = oracles.covariances(30)
    report = embedding_report(SPD(n=3), points)
    vectors, pairs = tangent_space(points, mean_riemann(points)), np.triu_indices(30, 1)
    errors = oracles.spd(points, points) ** 2 - cdist(vectors, vectors) ** 2
    assert report.mean_error == pytest.approx(errors[pairs].mean(), rel=1e-3)
    assert report.ratios.max() <= 1
    assert "435 pairs" in str(report)
