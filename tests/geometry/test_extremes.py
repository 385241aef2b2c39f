"""Points of extreme size, number or form."""

import os

import numpy as np
import pytest
from scipy.linalg import logm

import manifold_milvus as mm
from manifold_milvus import SPD, Grassmann, Product, Snapshot, Sphere, plot
from manifold_milvus.kernels import definite, symmetric
from manifold_milvus.testing import random_points
from manifold_milvus.threads import thread_count
from tests import oracles

POINTS, EYE, ONES = oracles.covariances(20), np.eye(3), np.ones
MIXED = Product(factors=[SPD(n=3), Sphere(n=2)])


@pytest.mark.parametrize(
    "manifold",
    [SPD(n=3), Grassmann(n=5, k=2), mm.Kendall(n_landmarks=4), MIXED],
    ids=lambda manifold: manifold.kind,
)
def test_the_plain_distance_equals_the_batched_one(manifold):
    points, rows = manifold.prepare(random_points(manifold, 6)), np.arange(6)
    plain = type(manifold).distance.unchecked(manifold, points, points[::-1].copy())
    assert plain == pytest.approx(manifold.pair_distances(points, rows, points, rows[::-1]))


def test_a_product_takes_its_points_in_every_form():
    expected = MIXED.validate((EYE, ONES(2)))
    for given in ([EYE.tolist(), [1, 1]], [(EYE, ONES(2))], expected.tolist()):
        assert np.array_equal(MIXED.validate(given), expected)


def test_complex_numbers_without_an_imaginary_part_are_real():
    assert np.array_equal(SPD(n=3).validate(POINTS + 0j), POINTS)


def test_shapes_face_their_mean_by_default():
    shapes = mm.Kendall(n_landmarks=5)
    points = random_points(shapes, 6, 0.3)
    expected = mm.align(shapes, points, mm.karcher_mean(shapes, points))
    np.testing.assert_allclose(mm.align(shapes, points), expected, atol=1e-9)


def test_extreme_matrices_keep_their_digits():
    values, vectors = symmetric.eigh(1e150 * POINTS)
    np.testing.assert_allclose(symmetric.compose(vectors, values), 1e150 * POINTS, rtol=1e-9)
    graded = POINTS[0] * np.outer([1, 1e-2, 1e-4], [1, 1e-2, 1e-4])
    np.testing.assert_allclose(definite.matrix_logs(graded[None])[0], logm(graded), atol=1e-6)


def test_very_large_subspaces_have_a_mean_and_a_proof(rng):
    manifold, points = Grassmann(n=2100, k=2, metric="chordal"), rng.normal(size=(200, 2100, 2))
    bases = np.linalg.qr(points).Q
    expected = np.linalg.svd(np.hstack(bases[:5]), full_matrices=False).U[:, :2]
    assert manifold.distance(mm.karcher_mean(manifold, points[:5]), expected) < 1e-6
    found = Snapshot.of(manifold, points).search(points[:2] + points[2:4], limit=3)
    distances = manifold.distance((points[:2] + points[2:4])[:, None], points)
    oracles.assert_brute_force(found, distances, 3)


def test_long_vectors_in_few_rows_are_searched_exactly(rng):
    vectors = rng.normal(size=(400, 3)) @ rng.normal(size=(3, 800))
    found = Snapshot.of(mm.Euclidean(n=800), vectors).search(vectors[:3] + 0.1)
    oracles.assert_brute_force(found, np.linalg.norm(vectors[:3, None] + 0.1 - vectors, axis=2), 10)


@pytest.mark.parametrize("factor", [Grassmann(n=4, k=2), mm.Pose()], ids=["grassmann", "pose"])
def test_an_embedding_stretches_no_more_than_it_says(factor):
    points, rows = factor.prepare(random_points(factor, 40)), np.arange(40)
    chords = np.linalg.norm(factor.embed(points) - factor.embed(points[::-1]), axis=1)
    stretch = factor.stretch({*factor.vector_names()}.difference(["log"]).pop())
    assert stretch == 1
    assert (chords <= factor.pair_distances(points, rows, points, rows[::-1]) + 1e-12).all()


@pytest.mark.parametrize("manifold", [mm.Rotation(), mm.Pose()], ids=["rotation", "pose"])
def test_no_rotations_are_converted_to_none(manifold):
    assert manifold.from_canonical(manifold.prepare([])).shape == (0, *manifold.point_shape)


def test_all_cores_are_used_unless_openmp_is_limited(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert thread_count() == 3
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert 1 <= thread_count() <= os.cpu_count()


def test_labels_that_are_text_get_a_legend():
    ax = plot.tangent_pca(SPD(n=3), POINTS, labels=["a", "b"] * 10)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a", "b"]
