"""Means, recentring and alignment, against independent oracles."""

import numpy as np
import pytest
from pyriemann.geometry.mean import mean_riemann
from pyriemann.transfer import TLCenter, encode_domains
from scipy.linalg import orthogonal_procrustes

from manifold_milvus import (
    SPD,
    Elastic,
    Euclidean,
    Grassmann,
    Hyperbolic,
    InvalidInputError,
    Kendall,
    Rotation,
    Sphere,
    align,
    descriptors,
    karcher_mean,
    recentre,
)
from manifold_milvus.client import means
from manifold_milvus.testing import random_points
from tests import oracles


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
