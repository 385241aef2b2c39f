"""Covariances with a direction that holds nothing, or only rounding noise."""

import warnings

import numpy as np
import pytest

from manifold_milvus import SPD, Correlation, InvalidPointError, Snapshot, descriptors, karcher_mean

CHANNELS = 16
AVERAGE_REFERENCE = np.eye(CHANNELS) - 1 / CHANNELS


def recordings(projection):
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.normal(size=(CHANNELS, CHANNELS))).Q * np.logspace(0, -1, CHANNELS)
    gains = np.exp(0.15 * rng.normal(size=(40, CHANNELS, 1)))
    return projection @ mixing @ (gains * rng.normal(size=(40, CHANNELS, 500)))


def as_integers(signals, bits=(16, 14)):
    """Every other recording comes from a file with fewer bits."""
    steps = np.abs(signals).max() / 2.0 ** (np.resize(bits, len(signals)) - 1)[:, None, None]
    return np.round(signals / steps) * steps


def without_components(count, projection):
    kept = np.linalg.qr(np.random.default_rng(1).normal(size=(CHANNELS, CHANNELS - count))).Q
    return projection @ kept @ kept.T


def neighbours(manifold, signals):
    return Snapshot.of(manifold, descriptors.signal_covariances(signals)).search(ids=range(40))


@pytest.mark.parametrize("metric", ["riemann", "logeuclid"])
@pytest.mark.parametrize("bits", [(16, 14), (16, 11)])
@pytest.mark.parametrize("removed", [0, 3])
def test_rounding_after_an_average_reference_picks_no_neighbours(metric, bits, removed):
    signals = recordings(without_components(removed, AVERAGE_REFERENCE))
    manifold = SPD(n=CHANNELS, metric=metric)
    found, expected = (
        neighbours(manifold, as_integers(signals, bits)),
        neighbours(manifold, signals),
    )
    np.testing.assert_allclose(found.distances, expected.distances, rtol=0.01)


@pytest.mark.parametrize("bits", [(16, 14), (16, 10)])
def test_another_direction_of_noise_is_reported_and_its_remedy_works(bits):
    signals = recordings(without_components(2, np.eye(CHANNELS)))
    with pytest.warns(UserWarning, match=r"2 of the 16 directions.*shrinkage"):
        neighbours(SPD(n=CHANNELS), as_integers(signals, bits))
    shrunk = SPD(n=CHANNELS, shrinkage=0.01)
    found, expected = neighbours(shrunk, as_integers(signals, bits)), neighbours(shrunk, signals)
    np.testing.assert_allclose(found.distances, expected.distances, rtol=0.01)


def test_matrices_of_full_rank_are_left_alone():
    covariances = descriptors.signal_covariances(as_integers(recordings(np.eye(CHANNELS))))
    with warnings.catch_warnings(action="error"):
        assert SPD(n=CHANNELS).fit(covariances) == SPD(n=CHANNELS)


def test_a_mean_finds_the_shared_range_and_a_distance_names_fit():
    covariances = descriptors.signal_covariances(recordings(AVERAGE_REFERENCE))
    manifold = SPD(n=CHANNELS)
    fitted = manifold.fit(covariances)
    tangents = fitted.log(karcher_mean(manifold, covariances), covariances)
    np.testing.assert_allclose(tangents.mean(axis=0), 0, atol=1e-9)
    with pytest.raises(InvalidPointError, match=r"manifold\.fit\(matrices\)"):
        manifold.distance(covariances[0], covariances)
    assert "fit" not in Correlation(n=2).problems(np.ones((1, 2, 2)))[0].replace("definite", "")
