"""Manifolds that users derive from ours claim only what still holds."""

import numpy as np
import pytest

from manifold_milvus import (
    SPD,
    Elastic,
    Euclidean,
    InvalidInputError,
    Manifold,
    Snapshot,
    Sphere,
)
from manifold_milvus.testing import random_points
from tests import oracles
from tests.oracles import assert_brute_force


class Stein(SPD):
    kind = "test_stein"

    def distance(self, x, y):
        logs = [np.linalg.slogdet(side)[1] for side in ((x + y) / 2, x, y)]
        return np.sqrt(np.maximum(logs[0] - (logs[1] + logs[2]) / 2, 0))


class Halved(SPD):
    kind = "test_halved"

    def distance(self, x, y):
        return super().distance(x, y) / 2


class Bounded(Halved):
    kind = "test_bounded"

    def search_radius(self, distance, query_norm):
        return 2 * distance


@pytest.mark.parametrize("family", [Stein, Halved, Bounded])
@pytest.mark.parametrize("metric", ["riemann", "logeuclid"])
def test_an_overridden_distance_is_honoured_without_its_parents_bound(lite, family, metric):
    manifold, (points, queries) = (
        family(n=3, metric=metric),
        np.split(oracles.covariances(205), [200]),
    )
    lite.create_collection("c", manifold, points)
    lite.insert("c", points, range(200))
    expected = oracles.spd(queries, points, metric) / 2
    found = lite.search("c", queries)
    assert_brute_force(
        found, manifold.distance(queries[:, None], points) if family is Stein else expected, 10
    )
    assert (found.n_geodesics == 200).all() == (family is not Bounded)


class Squeezed(Sphere):
    kind = "squeezed"

    def embed(self, x):
        return x * [30, 1, 1, 1]


def test_an_overridden_vector_loses_its_parents_radius(lite):
    points, queries = np.split(np.random.default_rng(0).normal(size=(305, 4)), [300])
    lite.create_collection("c", Squeezed(n=4), points, vector="point")
    lite.insert("c", points, range(300))
    assert_brute_force(lite.search("c", queries), oracles.sphere(queries, points), 10)


class Wrapped(SPD):
    kind = "wrapped"

    def distance(self, x, y):
        return super().distance(x, y)

    def log(self, base, x):
        return super().log(base, x)

    def exp(self, base, coords):
        return super().exp(base, coords)


@pytest.mark.parametrize("options", [{"metric": "wasserstein"}, {"shrinkage": 0.3}])
def test_three_plain_maps_get_the_points_that_users_give(options):
    points, queries = np.split(oracles.covariances(64), [60])
    found = Snapshot.of(Wrapped(n=3, **options), points).search(queries)
    assert_brute_force(found, SPD(n=3, **options).distance(queries[:, None], points), 10)


def test_a_canonical_form_needs_marked_maps():
    with pytest.raises(InvalidInputError, match="on_canonical"):

        class Weighted(Euclidean):
            def canonical(self, points):
                return 2 * points

            def distance(self, x, y):
                return super().distance(x, y)


class Doubled(Elastic):
    kind = "doubled"

    def distance(self, x, y):
        return 2 * super().distance(x, y)


def test_a_subclass_does_not_certify_what_its_parent_could_not():
    points = random_points(Elastic(n_points=8), 12)
    assert not Snapshot.of(Doubled(n_points=8), points).search(ids=[0], limit=3).certified.any()


def test_a_class_of_the_same_name_cannot_take_a_built_in_kind():
    with pytest.raises(InvalidInputError, match="the kind 'sphere' is Sphere's"):
        type("Sphere", (Sphere,), {"kind": "sphere", "__module__": "__main__"})
    assert type(Manifold.from_spec(Sphere(n=3).to_spec())) is Sphere
