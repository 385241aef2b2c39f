"""A score across subjects is right, or it fails with the remedy."""

import pickle

import numpy as np
import pytest
from pyriemann.classification import MDM, KNearestNeighbor
from pyriemann.transfer import TLCenter, encode_domains
from sklearn import config_context
from sklearn.metrics import make_scorer, roc_auc_score
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    LeaveOneGroupOut,
    cross_val_predict,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline

from manifold_milvus import SPD, InvalidInputError, recentre
from manifold_milvus.sklearn import (
    ManifoldKNeighborsClassifier,
    ManifoldNearestMean,
    ManifoldRecentre,
)
from tests import oracles

SUBJECTS, LABELS = np.arange(80) // 20, np.arange(80) % 2
TRIALS = oracles.covariances(80) * (100.0**SUBJECTS * (1 + 0.7 * LABELS))[:, None, None]
FOLDS = LeaveOneGroupOut()


def pipeline():
    return make_pipeline(ManifoldRecentre(), ManifoldNearestMean())


def centred_by_pyriemann(trials, subjects):
    return TLCenter("").fit_transform(*encode_domains(trials, np.zeros(len(trials)), subjects))


def rounded_auc(labels, shares):
    """pyRiemann's unanimous votes miss 1 by a rounding, which would break their ties at random."""
    return roc_auc_score(labels, shares.round(12))


def assert_the_recipe_equals_pyriemanns(trials, labels, subjects):
    moved = recentre(SPD(n=trials.shape[1]), trials, subjects)
    centred, metrics = centred_by_pyriemann(trials, subjects), ["riemann", "logeuclid"]
    neighbours, counts = ManifoldKNeighborsClassifier(weights="softmax"), {"n_neighbors": [3, 9]}
    scoring = make_scorer(rounded_auc, response_method="predict_proba")
    for ours, our_grid, peer, peer_grid in [
        (ManifoldNearestMean(), {"manifold__metric": metrics}, MDM(), {"metric": metrics}),
        (neighbours, counts, KNearestNeighbor(), counts),
    ]:
        found = GridSearchCV(ours, our_grid, scoring=scoring, cv=FOLDS)
        expected = GridSearchCV(peer, peer_grid, scoring=scoring, cv=FOLDS)
        scores = found.fit(moved, labels, groups=subjects).cv_results_["mean_test_score"]
        expected.fit(centred, labels, groups=subjects)
        np.testing.assert_allclose(scores, expected.cv_results_["mean_test_score"], atol=5e-3)
        assert scores.min() > 0.55


def test_the_recipe_equals_pyriemanns_in_a_grid_search_by_roc_auc():
    assert_the_recipe_equals_pyriemanns(TRIALS, LABELS, SUBJECTS)


def test_the_recipe_equals_pyriemanns_on_ssvep(data):
    ssvep = data.ssvep()
    rows = np.isin(ssvep["label"], np.unique(ssvep["label"])[:2]) & (ssvep["subject"] <= 5)
    covs, labels, subjects = (ssvep[key][rows] for key in ("covs", "label", "subject"))
    assert_the_recipe_equals_pyriemanns(covs.astype(float), labels, subjects)


def test_routing_recentres_each_held_out_subject_apart():
    folds, centred = GroupKFold(2), centred_by_pyriemann(TRIALS, SUBJECTS)
    with config_context(enable_metadata_routing=True):
        scores = cross_val_score(pipeline(), TRIALS, LABELS, cv=folds, params={"groups": SUBJECTS})
    expected = cross_val_score(MDM(), centred, LABELS, groups=SUBJECTS, cv=folds)
    np.testing.assert_array_equal(scores, expected)


@pytest.mark.parametrize("scoring", ["accuracy", "balanced_accuracy", "roc_auc"])
def test_a_scorer_that_drops_the_groups_gives_no_figure(scoring):
    with config_context(enable_metadata_routing=True), pytest.warns(match="recentre"):
        scores = cross_val_score(
            pipeline(), TRIALS, LABELS, cv=FOLDS, params={"groups": SUBJECTS}, scoring=scoring
        )
    assert np.isnan(scores).all()


def test_other_ways_to_lose_the_groups_name_the_remedy():
    with pytest.raises(ValueError, match=r"recentre\(manifold, X, groups\)"):
        cross_val_score(pipeline(), TRIALS, LABELS, cv=FOLDS, groups=SUBJECTS)
    with config_context(enable_metadata_routing=True), pytest.raises(ValueError, match="recentre"):
        cross_val_predict(pipeline(), TRIALS, LABELS, cv=FOLDS, params={"groups": SUBJECTS})


def test_seen_new_and_registered_groups_move_as_in_pyriemann():
    expected = centred_by_pyriemann(TRIALS, SUBJECTS)
    ours = ManifoldRecentre().fit(TRIALS[:60], groups=SUBJECTS[:60])
    np.testing.assert_allclose(ours.transform(TRIALS, SUBJECTS), expected, atol=1e-6)
    np.testing.assert_allclose(ours.transform(TRIALS[:1], 0), expected[:1], atol=1e-6)
    ours.partial_fit(TRIALS[60:61], groups=[3]).partial_fit(TRIALS[61:], groups=3)
    one_by_one = [ours.transform(trial[None], [3])[0] for trial in TRIALS[60:]]
    np.testing.assert_allclose(one_by_one, expected[60:], atol=1e-6)


def test_a_fitted_mean_counts_for_all_its_points(rng):
    points = rng.normal(size=(30, 2))
    ours = ManifoldRecentre("euclidean").fit(points[:25], groups="a")
    moved = ours.partial_fit(points[25:], groups="a").transform(points, "a")
    np.testing.assert_allclose(moved, points - points.mean(axis=0))


def test_a_pickle_holds_no_training_trials():
    few, many = (ManifoldRecentre().fit(TRIALS[:count], groups=0) for count in (4, 80))
    assert len(pickle.dumps(many)) == len(pickle.dumps(few))


def test_a_lone_trial_never_becomes_the_origin():
    trials, groups = TRIALS[:4], [0, 0, 0, 1]
    for call in (
        lambda: recentre(SPD(n=3), trials, groups),
        lambda: ManifoldRecentre().fit_transform(trials, groups=groups),
        lambda: ManifoldRecentre().fit(trials, groups=0).transform(trials, groups),
    ):
        with pytest.raises(InvalidInputError, match="row 3 is alone in its group"):
            call()


@pytest.mark.parametrize(("known", "given"), [(5, "5"), ("5", 5), (5.0, "5"), (np.int8(5), "5")])
def test_a_group_is_not_taken_for_new_because_of_its_type(known, given):
    fitted = ManifoldRecentre().fit(TRIALS[:4], groups=known)
    for call in (
        lambda: fitted.transform(TRIALS[4:8], given),
        lambda: fitted.partial_fit(TRIALS[4:8], groups=given),
        lambda: recentre(SPD(n=3), TRIALS[:4], [known, known, given, given]),
    ):
        with pytest.raises(InvalidInputError, match="differ only in type"):
            call()
