"""Means, tangent vectors and principal components of landmarks and outlines."""

import numpy as np
import pytest
from sklearn.decomposition import PCA

from manifold_milvus import (
    Elastic,
    Euclidean,
    Grassmann,
    InvalidInputError,
    Kendall,
    Product,
    align,
    descriptors,
    karcher_mean,
    recentre,
    tangent_pca,
)
from manifold_milvus.sklearn import (
    ManifoldNearestMean,
    ManifoldNearestNeighbors,
    ManifoldTangentSpace,
)
from manifold_milvus.testing import random_points
from tests.geometry.test_laws import MANIFOLDS
from tests.geometry.test_means import blob

ELASTIC = Elastic(n_points=32)
OUTLINES = descriptors.elastic_shape([blob(np.random.default_rng(n)) for n in range(12)], 32)


def turned(points, rng):
    angles = rng.uniform(0, 2 * np.pi, len(points))
    return (
        points @ np.array([[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]]).T
    )


def test_tangent_vectors_of_outlines_follow_the_warp():
    space = ManifoldTangentSpace(ELASTIC).fit(OUTLINES)
    tangents, distances = space.transform(OUTLINES), ELASTIC.distance(space.reference_, OUTLINES)
    np.testing.assert_allclose(np.linalg.norm(tangents, axis=1), distances, atol=1e-9)
    assert np.linalg.norm(tangents.mean(axis=0)) < 0.25 * distances.mean()


def test_aligned_outlines_are_not_warped():
    facing = align(ELASTIC, OUTLINES, OUTLINES[0])
    assert ELASTIC.distance(facing, OUTLINES).max() < 1e-6


@pytest.mark.parametrize("place", [None, "lite_uri"])
def test_estimators_are_exact_on_outlines_unless_given_a_shortlist(request, place):
    manifold, uri = Elastic(n_points=8), place and request.getfixturevalue(place)
    queries, points = np.split(random_points(manifold, 410, 2.0), [10])
    expected = np.sort(manifold.distance(queries[:, None], points))[:, :10]
    model = ManifoldNearestNeighbors(manifold, 10, uri=uri).fit(points)
    np.testing.assert_allclose(model.kneighbors(queries)[0], expected)
    rough = model.set_params(candidates=20).kneighbors(queries)[0]
    assert rough.mean() > expected.mean()


@pytest.mark.parametrize(
    "manifold",
    [Kendall(n_landmarks=6), Kendall(n_landmarks=6, size=True), Grassmann(n=6, k=2)],
    ids=repr,
)
def test_class_means_face_one_way(manifold, rng):
    points = turned(rng.normal(size=(6, 2)) + 0.02 * rng.normal(size=(40, 6, 2)), rng)
    first, *others = ManifoldNearestMean(manifold).fit(points, np.arange(40) % 4).means_
    gaps = np.linalg.norm(others - first, axis=(1, 2))
    np.testing.assert_allclose(gaps, manifold.distance(first, np.array(others)), rtol=1e-3)


def test_a_collections_group_means_face_one_way(lite, rng):
    manifold = Kendall(n_landmarks=6)
    points = turned(rng.normal(size=(6, 2)) + 0.02 * rng.normal(size=(40, 6, 2)), rng)
    lite.create_collection("c", manifold, sample=points)
    lite.insert("c", points, metadata={"group": np.arange(40) % 4})
    first, *others = lite.mean("c", group_by="group").values()
    gaps = np.linalg.norm(others - first, axis=(1, 2))
    np.testing.assert_allclose(gaps, manifold.distance(first, np.array(others)), rtol=1e-3)


def test_means_of_outlines_and_of_products_face_one_way(rng):
    means = ManifoldNearestMean(ELASTIC).fit(turned(OUTLINES[[0] * 4], rng), [0, 0, 1, 1]).means_
    np.testing.assert_allclose(means[0], means[1], atol=1e-6)
    both = Product(factors=[Kendall(n_landmarks=6), Euclidean(n=1)])
    points = turned(np.tile(rng.normal(size=(6, 2)), (4, 1, 1)), rng), np.arange(4.0)[:, None]
    shapes, numbers = ManifoldNearestMean(both).fit(points, [0, 0, 1, 1]).means_
    np.testing.assert_allclose(shapes[0], shapes[1], atol=1e-9)
    np.testing.assert_allclose(numbers, [[0.5], [2.5]])


@pytest.mark.parametrize("manifold", [Kendall(n_landmarks=4), ELASTIC], ids=repr)
def test_shapes_are_not_recentred(manifold):
    with pytest.raises(InvalidInputError, match="recentre their tangent vectors"):
        recentre(manifold, random_points(manifold, 3, 0.2))


@pytest.mark.parametrize("manifold", [*MANIFOLDS, ELASTIC], ids=repr)
def test_tangent_pca_equals_scikit_learns_of_the_tangent_vectors(manifold):
    points = OUTLINES if manifold == ELASTIC else random_points(manifold, 12, 0.3)
    ours = tangent_pca(manifold, points)
    tangents = ManifoldTangentSpace(manifold).fit_transform(manifold.validate(points))
    peer = PCA(min(manifold.dim, 11)).fit(tangents)
    np.testing.assert_allclose(ours.shares, peer.explained_variance_ratio_, atol=1e-9)
    np.testing.assert_allclose(ours.scores, peer.transform(tangents), atol=1e-7)
    np.testing.assert_allclose(ours.transform(points), ours.scores, atol=1e-9)


def test_the_ends_of_an_axis_score_on_that_axis_alone():
    manifold = Kendall(n_landmarks=5)
    points = random_points(manifold, 30, 0.2)
    pca = tangent_pca(manifold, points)
    ends = pca.along(1, [-2, 0, 2])
    expected = np.zeros((3, manifold.dim))
    expected[:, 1] = np.array([-2, 0, 2]) * pca.scores[:, 1].std(ddof=1)
    np.testing.assert_allclose(pca.transform(ends), expected, atol=1e-9)
    np.testing.assert_allclose(ends[1], karcher_mean(manifold, points), atol=1e-9)
    with pytest.raises(InvalidInputError, match="axis must be from 0 to 5"):
        pca.along(6, [1])
