import gc
import pickle
import subprocess
import sys
from copy import deepcopy

import numpy as np
import pytest
from pyriemann.classification import MDM, KNearestNeighbor
from pyriemann.estimation import Covariances
from pyriemann.tangentspace import TangentSpace
from sklearn.base import clone
from sklearn.cluster import DBSCAN
from sklearn.manifold import TSNE, Isomap
from sklearn.model_selection import (
    GridSearchCV,
    LeaveOneGroupOut,
    cross_val_predict,
    cross_val_score,
)
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from manifold_milvus import SPD, Euclidean, ManifoldClient, Product
from manifold_milvus.sklearn import (
    ManifoldKNeighborsClassifier,
    ManifoldKNeighborsRegressor,
    ManifoldKNeighborsTransformer,
    ManifoldNearestMean,
    ManifoldNearestNeighbors,
    ManifoldRecentre,
    ManifoldTangentSpace,
)
from manifold_milvus.testing import random_points
from tests import oracles
from tests.geometry.test_laws import MANIFOLDS

POINTS, QUERIES = np.split(oracles.covariances(90), [80])
LABELS = np.array(list("abc"))[np.arange(80) % 3]


class RecentreAsOneGroup(ManifoldRecentre):
    """scikit-learn's checks pass no groups."""

    def partial_fit(self, X, y=None, groups=None):
        return super().partial_fit(X, y, 0)

    def transform(self, X, groups=None):
        return super().transform(X, 0)


@parametrize_with_checks(
    [
        ManifoldKNeighborsClassifier("euclidean"),
        ManifoldKNeighborsRegressor("euclidean"),
        ManifoldNearestNeighbors("euclidean"),
        RecentreAsOneGroup("euclidean"),
        ManifoldTangentSpace("euclidean"),
        ManifoldNearestMean("euclidean"),
        ManifoldKNeighborsTransformer("euclidean"),
    ]
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_the_classifier_equals_scikit_learns_on_precomputed_distances(weights):
    ours = ManifoldKNeighborsClassifier(SPD(n=3), 4, weights=weights).fit(POINTS, LABELS)
    peer = KNeighborsClassifier(4, metric="precomputed", weights=weights).fit(
        oracles.spd(POINTS, POINTS), LABELS
    )
    np.testing.assert_allclose(
        ours.predict_proba(QUERIES), peer.predict_proba(oracles.spd(QUERIES, POINTS))
    )
    np.testing.assert_array_equal(ours.predict(QUERIES), peer.predict(oracles.spd(QUERIES, POINTS)))


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_the_regressor_equals_scikit_learns_on_precomputed_distances(weights, rng):
    targets = rng.normal(size=(80, 2))
    ours = ManifoldKNeighborsRegressor("spd", 4, weights=weights).fit(POINTS, targets)
    peer = KNeighborsRegressor(4, metric="precomputed", weights=weights)
    peer.fit(oracles.spd(POINTS, POINTS), targets)
    np.testing.assert_allclose(ours.predict(QUERIES), peer.predict(oracles.spd(QUERIES, POINTS)))


def test_softmax_weights_give_pyriemanns_probabilities():
    ours = ManifoldKNeighborsClassifier(weights="softmax").fit(POINTS, LABELS)
    peer = KNearestNeighbor(5).fit(POINTS, LABELS)
    np.testing.assert_allclose(ours.predict_proba(QUERIES), peer.predict_proba(QUERIES), atol=1e-9)


def test_a_unanimous_vote_has_a_share_of_exactly_one():
    fitted = ManifoldKNeighborsClassifier(weights="softmax").fit(POINTS, np.zeros(80))
    assert (fitted.predict_proba(POINTS) == 1).all()


def test_the_baselines_equal_pyriemanns():
    ours, peer = ManifoldTangentSpace().fit(POINTS), TangentSpace().fit(POINTS)
    np.testing.assert_allclose(ours.transform(QUERIES), peer.transform(QUERIES), atol=1e-6)
    ours, peer = ManifoldNearestMean().fit(POINTS, LABELS), MDM().fit(POINTS, LABELS)
    np.testing.assert_allclose(ours.predict_proba(QUERIES), peer.predict_proba(QUERIES), atol=1e-6)
    np.testing.assert_array_equal(ours.predict(QUERIES), peer.predict(QUERIES))


@pytest.mark.parametrize("manifold", MANIFOLDS, ids=repr)
def test_the_baselines_work_on_every_manifold(manifold):
    points = manifold.validate(random_points(manifold, 6, 0.3))
    tangents = ManifoldTangentSpace(manifold).fit(points)
    back = manifold.validate(tangents.inverse_transform(tangents.transform(points)))
    assert manifold.distance(points, back).max() < 1e-6
    nearest = ManifoldNearestMean(manifold).fit(points, range(6))
    assert nearest.predict(points).tolist() == list(range(6))


@pytest.mark.parametrize("manifold", ["spd", SPD(n=3)])
def test_a_grid_reaches_the_manifolds_arguments(manifold):
    metrics = ["riemann", "logeuclid", "euclid"]
    grid = GridSearchCV(ManifoldNearestMean(manifold), {"manifold__metric": metrics}, cv=2)
    expected = GridSearchCV(MDM(), {"metric": metrics}, cv=2).fit(POINTS, LABELS).cv_results_
    scores = grid.fit(POINTS, LABELS).cv_results_["mean_test_score"]
    np.testing.assert_array_equal(scores, expected["mean_test_score"])


def test_the_radius_graph():
    distances = oracles.spd(QUERIES, POINTS)
    fitted = ManifoldNearestNeighbors().fit(POINTS)
    graph = fitted.radius_neighbors_graph(QUERIES, 1.2, mode="distance").toarray()
    np.testing.assert_allclose(graph, np.where(distances <= 1.2, distances, 0))
    assert 0 < fitted.radius_neighbors_graph(QUERIES, 1.2).sum() == np.sum(distances <= 1.2)


def test_estimators_take_the_tuples_of_a_product(rng):
    places, manifold = rng.normal(size=(80, 2)), Product(factors=[SPD(n=3), Euclidean(n=2)])
    squares = oracles.spd(POINTS, POINTS) ** 2 + np.sum((places[:, None] - places) ** 2, axis=2)
    for form in ((POINTS, places), list(zip(POINTS, places, strict=True))):
        found = ManifoldNearestNeighbors(manifold, 3).fit(form).kneighbors(form)[1]
        np.testing.assert_array_equal(found, squares.argsort()[:, :3])


def test_predictions_equal_pyriemanns_across_ssvep_subjects(data):
    ssvep = data.ssvep()
    ours, peer = (
        cross_val_predict(
            model,
            ssvep["covs"].astype(float),
            ssvep["label"],
            groups=ssvep["subject"],
            cv=LeaveOneGroupOut(),
        )
        for model in (ManifoldKNeighborsClassifier(SPD(n=24), n_neighbors=5), KNearestNeighbor(5))
    )
    np.testing.assert_array_equal(ours, peer)


def test_neighbours_in_milvus_survive_pickling(uri):
    fitted = ManifoldNearestNeighbors("spd", 3, uri=uri).fit(POINTS)
    restored, distances = pickle.loads(pickle.dumps(fitted)), oracles.spd(QUERIES, POINTS)
    for model in (restored, clone(fitted).set_params(uri=None).fit(POINTS)):
        found, rows = model.kneighbors(QUERIES)
        np.testing.assert_array_equal(rows, distances.argsort()[:, :3])
        np.testing.assert_allclose(found, np.sort(distances)[:, :3])
        np.testing.assert_array_equal(
            model.kneighbors()[1], oracles.spd(POINTS, POINTS).argsort()[:, 1:4]
        )
        within = model.radius_neighbors(QUERIES, 1.5, return_distance=False)
        assert [len(row) for row in within] == (distances <= 1.5).sum(axis=1).tolist()
    fitted.drop()
    with ManifoldClient(uri) as client:
        assert not client.has_collection(fitted.collection_name_)


def test_cross_validation_leaves_no_collection(lite, lite_uri):
    classifier = ManifoldKNeighborsClassifier("spd", uri=lite_uri)
    cross_val_score(classifier, oracles.covariances(60), np.arange(60) % 2, cv=3)
    gc.collect()
    assert lite.list_collections() == []


@pytest.mark.parametrize("place", [None, "lite_uri"])
def test_a_parallel_grid_search_after_pyriemanns_covariances(request, place, rng):
    uri = place and request.getfixturevalue(place)
    labels = np.arange(40) % 2
    signals = rng.normal(size=(40, 3, 30)) * (1 + 0.4 * labels[:, None, None])

    def scores(model, parameter, jobs):
        search = GridSearchCV(
            make_pipeline(Covariances(), model),
            {parameter: [1, 5]},
            cv=2,
            n_jobs=jobs,
            error_score="raise",
        )
        return search.fit(signals, labels).cv_results_["mean_test_score"].tolist()

    ours = scores(
        ManifoldKNeighborsClassifier(SPD(n=3), uri=uri),
        "manifoldkneighborsclassifier__n_neighbors",
        2,
    )
    assert ours == scores(KNearestNeighbor(), "knearestneighbor__n_neighbors", 1)


def test_the_graph_feeds_isomap_dbscan_and_tsne():
    points = POINTS * np.where(np.arange(80) < 40, 1, 1e3)[:, None, None]
    graph = ManifoldKNeighborsTransformer(SPD(n=3), 45).fit_transform(points)
    dense = oracles.spd(points, points) * (1 - np.eye(80))
    clusters = DBSCAN(eps=4, metric="precomputed").fit_predict(graph)
    assert clusters.tolist() == [0] * 40 + [1] * 40
    ours, peer = (
        Isomap(n_neighbors=44, metric="precomputed").fit_transform(d) for d in (graph, dense)
    )
    np.testing.assert_allclose(np.abs(ours), np.abs(peer), atol=1e-6)
    plane = TSNE(perplexity=10, metric="precomputed", init="random", random_state=0).fit_transform(
        graph
    )
    assert KNeighborsClassifier().fit(plane, clusters).score(plane, clusters) == 1


@pytest.mark.parametrize(("package", "extra"), [("sklearn", "sklearn"), ("matplotlib", "plot")])
def test_a_missing_extra_says_what_to_install(package, extra):
    program = f"import sys; sys.modules[{package!r}] = None; import manifold_milvus.{extra}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f"[{extra}] extra" in done.stderr


def test_a_copy_shares_the_collection_of_its_original(lite, lite_uri):
    fitted = ManifoldNearestNeighbors("spd", 3, uri=lite_uri).fit(POINTS)
    expected, copied = fitted.kneighbors(POINTS[:2])[1], deepcopy(fitted)
    del fitted
    np.testing.assert_array_equal(copied.kneighbors(POINTS[:2])[1], expected)
    assert len(lite.list_collections()) == 1
