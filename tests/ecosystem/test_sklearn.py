import gc
import pickle
import subprocess
import sys

import numpy as np
import pytest
from pyriemann.classification import KNearestNeighbor
from pyriemann.estimation import Covariances
from pyriemann.transfer import TLCenter, encode_domains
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

from manifold_milvus import SPD, Euclidean, InvalidInputError, ManifoldClient, Product
from manifold_milvus.sklearn import (
    ManifoldKNeighborsClassifier,
    ManifoldKNeighborsRegressor,
    ManifoldKNeighborsTransformer,
    ManifoldNearestNeighbors,
    ManifoldRecentre,
)
from tests import oracles

POINTS, QUERIES = np.split(oracles.covariances(90), [80])
LABELS = np.array(list("abc"))[np.arange(80) % 3]


@parametrize_with_checks(
    [
        ManifoldKNeighborsClassifier("euclidean"),
        ManifoldKNeighborsRegressor("euclidean"),
        ManifoldNearestNeighbors("euclidean"),
        ManifoldRecentre("euclidean"),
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


def test_recentring_equals_pyriemanns_for_seen_and_new_groups():
    ours, peer = ManifoldRecentre(), TLCenter("a")
    moved = peer.fit_transform(*encode_domains(POINTS, np.zeros(80, int), LABELS))
    np.testing.assert_allclose(ours.fit_transform(POINTS, groups=LABELS), moved, atol=1e-6)
    np.testing.assert_allclose(
        ours.transform(QUERIES, ["a"] * 10), peer.transform(QUERIES), 0, 1e-6
    )
    alone = peer.fit_transform(*encode_domains(QUERIES, np.zeros(10, int), ["a"] * 10))
    np.testing.assert_allclose(ours.transform(QUERIES), alone, atol=1e-6)
    with pytest.raises(InvalidInputError, match="alone in a group"):
        ours.transform(QUERIES[:1])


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
