"""An item is scored from those of its rows that pass the filter, and belongs to one tenant."""

from functools import partial

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from manifold_milvus import Euclidean
from tests.spectral.test_client import assert_ranked, direct_solve

POINTS = np.random.default_rng(0).normal(size=(243, 4))
REGIONS, QUERY = POINTS[:240], POINTS[240:]
ITEMS = np.arange(240) // 6


@pytest.fixture(params=["collection", "snapshot"])
def build(request, client, name):
    """Builds, and gives ``search_items``."""

    def built(**options):
        if request.param == "collection":
            client.build_spectral(name, group_by="item", **options)
            return partial(client.search_items, name)
        snapshot = client.snapshot(name)
        snapshot.build_spectral(group_by="item", **options)
        return snapshot.search_items

    return built


def pooled(by_region, counted, pooling):
    """Each item's score from its counted regions, by the formula."""
    scores = np.full(ITEMS.max() + 1, -np.inf)
    for item in np.unique(ITEMS[counted]):
        own = counted & (item == ITEMS)
        units = REGIONS[own] / np.linalg.norm(REGIONS[own], axis=1, keepdims=True)
        weights = np.ones(len(units))
        if pooling == "gmp":
            weights = np.linalg.solve(units @ units.T + np.eye(len(units)), weights)
        scores[item] = by_region[own] @ weights
    return scores[None]


@pytest.mark.parametrize("pooling", ["sum", "gmp"])
def test_only_rows_that_pass_are_pooled(client, name, build, pooling, rng):
    is_mine = rng.random(240) < 0.5
    client.create_collection(name, Euclidean(n=4))
    client.insert(name, REGIONS, range(240), {"item": ITEMS, "mine": is_mine})
    search_items = build(pooling=pooling)
    distances = np.where(is_mine, cdist(QUERY, REGIONS), np.inf)
    by_region = direct_solve(cdist(REGIONS, REGIONS), distances).sum(axis=0)
    for limit in (1, 5, 20):
        found = search_items([QUERY], filter="mine == true", limit=limit)
        assert_ranked(found, pooled(by_region, is_mine, pooling), limit)


def test_a_row_that_is_handed_to_another_tenant_stops_counting(client, name):
    client.create_collection(name, Euclidean(n=4))
    client.insert(name, REGIONS, range(240), {"item": ITEMS, "tenant": ["a"] * 240})
    client.build_spectral(name, group_by="item", partition_by="tenant")
    handed = cdist(QUERY, REGIONS).argmin(axis=1)
    client.update(name, handed, {"tenant": ["b"] * 3})
    is_kept = ~np.isin(np.arange(240), handed)
    distances = np.where(is_kept, cdist(QUERY, REGIONS), np.inf)
    by_region = direct_solve(cdist(REGIONS, REGIONS), distances).sum(axis=0)
    found = client.search_items(name, [QUERY], filter='tenant == "a"', limit=20)
    assert_ranked(found, pooled(by_region, is_kept, "gmp"), 20)


def test_items_of_one_name_are_told_apart_by_their_tenant(client, name, build):
    tenants = np.repeat(["near", "far"], 120)
    client.create_collection(name, Euclidean(n=4))
    points = REGIONS + 100 * (tenants == "far")[:, None]
    client.insert(name, points, range(240), {"item": np.arange(240) % 3, "tenant": tenants})
    (hits,) = build(partition_by="tenant")([QUERY], limit=6)
    assert [hit["entity"] for hit in hits] == [{"tenant": "near"}] * 3 + [{"tenant": "far"}] * 3
    assert sorted(hit["id"] for hit in hits) == [0, 0, 1, 1, 2, 2]
