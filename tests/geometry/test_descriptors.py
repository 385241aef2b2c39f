import doctest
import importlib

import numpy as np
import pytest
from scipy.linalg import subspace_angles

from manifold_milvus import Elastic, InvalidInputError, InvalidPointError, Sphere, descriptors


@pytest.mark.parametrize("module", ["densities", "outlines", "regions", "signals", "subspaces"])
def test_the_examples_in_docstrings(module):
    outcome = doctest.testmod(importlib.import_module(f"manifold_milvus.descriptors.{module}"))
    assert outcome.attempted
    assert not outcome.failed


def test_region_covariances_equal_direct_ones_even_on_a_large_offset(rng):
    features = descriptors.texture_features(rng.integers(0, 256, (2, 60, 80)) + 1e7)
    windows = descriptors.random_windows((60, 80), 20, sides=(4, 100))
    found = descriptors.region_covariances(features, windows, ridge=0.5)
    for image, covariances in zip(features, found, strict=True):
        for (top, left, height, width), covariance in zip(windows, covariances, strict=True):
            pixels = image[top : top + height, left : left + width].reshape(-1, 5)
            np.testing.assert_allclose(covariance, np.cov(pixels.T) + np.eye(5) / 2, atol=1e-7)
    with pytest.raises(InvalidPointError, match=r"row 1 .* leaves"):
        descriptors.region_covariances(features, [(0, 0, 8, 8), (55, 0, 8, 8)])


def test_texture_features_of_a_parabola_do_not_wrap_around_in_bytes():
    image = np.tile(np.arange(9, -1, -1, dtype=np.uint8) ** 2, (5, 1))
    assert descriptors.texture_features(image)[2, 4].tolist() == [25, 20, 0, 2, 0]


def test_signal_covariances_equal_numpys(rng):
    signals = rng.normal(size=(3, 4, 50)) + 1j * rng.normal(size=(3, 4, 50))
    for values in (signals.real, signals):
        np.testing.assert_allclose(
            descriptors.signal_covariances(values), [np.cov(s) for s in values]
        )
    signals[2, 1, 7] = np.nan
    with pytest.raises(InvalidPointError, match="row 2"):
        descriptors.signal_covariances(signals)


def test_arma_recovers_the_observability_subspace_of_a_known_system(rng):
    angle = 2 * np.pi / 20
    transition = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    output = rng.normal(size=(5, 2))
    series = np.array(
        [output @ np.linalg.matrix_power(transition, t) @ [1, 2] for t in range(200)]
    ).T
    truth = np.vstack([output @ np.linalg.matrix_power(transition, t) for t in range(3)])
    assert subspace_angles(descriptors.arma_subspace(series, 2, horizon=3), truth).max() < 1e-9
    with pytest.raises(InvalidPointError, match="lower the order"):
        descriptors.arma_subspace(series, 3)


def test_subspaces_ignore_what_they_should(rng):
    basis = rng.normal(size=(3, 6, 6))
    images = np.tensordot(rng.normal(size=(10, 3)), basis, 1)
    assert (
        subspace_angles(descriptors.image_set_subspace(images, 3), basis.reshape(3, -1).T).max()
        < 1e-9
    )
    landmarks = rng.normal(size=(9, 2))
    shapes = descriptors.affine_shape([landmarks, landmarks @ [[2, 1], [-3, 0.5]] + 40])
    assert subspace_angles(*shapes).max() < 1e-9
    with pytest.raises(InvalidPointError, match="line"):
        descriptors.affine_shape([[0, 0], [1, 1], [2, 2]])


def test_histograms_and_warps_give_fisher_rao_distances():
    p, q = descriptors.histogram_to_sphere([[1, 1, 2], [30, 10, 0]])
    assert Sphere(n=3).distance(p, q) == pytest.approx(np.arccos((3 / 16) ** 0.5 + 0.25))
    time = np.linspace(0, 1, 101)
    late, even = descriptors.warp_to_sphere([np.maximum(0, 2 * time - 1), time])
    assert Sphere(n=100).distance(late, even) == pytest.approx(np.pi / 4)
    with pytest.raises(InvalidPointError, match="backwards"):
        descriptors.warp_to_sphere([0, 0.6, 0.5, 1])
    with pytest.raises(InvalidPointError, match="row 1 is an empty"):
        descriptors.histogram_to_sphere([[1, 2], [0, 0]])


def blob(time, bump=0.3):
    curve = (1 + bump * np.cos(3 * time) + 0.2 * np.sin(2 * time + 0.4)) * np.exp(1j * time)
    return np.column_stack([curve.real, curve.imag])


def test_elastic_distance_ignores_pose_start_direction_and_speed():
    time = np.linspace(0, 2 * np.pi, 600, endpoint=False)
    moved = 7 * blob(time + 0.6 * np.sin(time) + 2)[::-1] @ [[0.6, 0.8], [-0.8, 0.6]] + 50
    same, again, other = descriptors.elastic_shape([blob(time), moved, blob(time, bump=0.05)])
    manifold = Elastic(n_points=64)
    assert manifold.distance(same, again) < 0.02
    assert manifold.distance(same, np.roll(same, 17, axis=0)) < 1e-12
    assert manifold.distance(same, other) > 0.2
    with pytest.raises(InvalidInputError, match="elastic_shape"):
        manifold.validate(blob(time)[:64])


def test_elastic_distance_between_rectangles_has_its_closed_form():
    """Matching side to side gives the cosine Σ√(share·share′)."""
    square, oblong = descriptors.elastic_shape(
        [[(0, 0), (1, 0), (1, 1), (0, 1)], [(0, 0), (3, 0), (3, 1), (0, 1)]], n_points=48
    )
    expected = np.arccos(2 * (3 / 32) ** 0.5 + 2 * (1 / 32) ** 0.5)
    assert Elastic(n_points=48).distance(square, oblong) == pytest.approx(expected, abs=1e-9)


def test_a_constant_channel_has_no_variance_at_all(rng):
    signals = np.vstack([rng.normal(size=77), np.full(77, 0.1)])
    assert not descriptors.signal_covariances(signals)[1].any()
    features = rng.random((40, 40, 2))
    features[20:, 20:, 1] = 0.1
    covariances = descriptors.region_covariances(features, [(20 + n, 25, 9, 11) for n in range(9)])
    assert not covariances[:, 1].any()
    assert covariances[:, 0, 0].all()
