from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from benchmarks.harness import settle
from examples.custom_manifold import Torus
from manifold_milvus import (
    HPD,
    SPD,
    DuplicateIdError,
    Elastic,
    Euclidean,
    Grassmann,
    Hyperbolic,
    InvalidInputError,
    Kendall,
    ManifoldClient,
    Sphere,
    Stiefel,
)
from manifold_milvus.testing import random_points
from tests import oracles
from tests.oracles import assert_brute_force

POINTS, QUERIES = np.split(oracles.covariances(412), [400])
DISTANCES = oracles.spd(QUERIES, POINTS)
GROUPS = np.arange(400) % 4


def fill(client, name, **options):
    client.create_collection(name, SPD(n=3), sample=POINTS, **options)
    client.insert(name, POINTS, ids=range(400), metadata={"group": GROUPS})


def only(mask):
    return np.where(mask, DISTANCES, np.inf)


def test_search_and_its_options(client, name):
    fill(client, name)
    results = client.search(name, QUERIES, limit=5, output_fields=["group", "point"])
    assert_brute_force(results, DISTANCES, 5)
    hit = results[0][0]
    assert list(hit) == ["id", "distance", "entity"]
    assert hit["entity"]["group"] == GROUPS[hit["id"]]
    np.testing.assert_array_equal(hit["entity"]["point"], POINTS[hit["id"]])
    np.testing.assert_array_equal(results.ids, np.argsort(DISTANCES)[:, :5])
    assert results.distances.shape == (12, 5)
    assert 5 <= results.n_geodesics.mean() < 15

    assert_brute_force(client.search(name, QUERIES[0].tolist()), DISTANCES[:1], 10)
    assert_brute_force(client.search(name, QUERIES, "group != 3"), only(GROUPS != 3), 10)
    assert_brute_force(client.search(name, QUERIES, limit=10**9), DISTANCES, 400)
    assert_brute_force(client.search(name, QUERIES, "group == 9"), only(False), 10)
    assert len(client.search(name, [])) == 0

    within = client.search(name, QUERIES, radius=1.5)
    assert_brute_force(within, only(DISTANCES <= 1.5), 400)
    assert [len(row) for row in within.ids] == (DISTANCES <= 1.5).sum(axis=1).tolist()
    assert_brute_force(client.search(name, QUERIES, radius=1.0, limit=3), only(DISTANCES <= 1), 3)

    narrow = client.search(name, QUERIES, limit=5, candidates=5)
    assert (narrow.n_geodesics == 5).all()
    assert not narrow.certified.any()
    assert_brute_force(client.search(name, QUERIES, limit=5, candidates=100), DISTANCES, 5)

    own = np.arange(12) % 4
    apart = client.search(name, QUERIES, "group != {own}", filter_params=[{"own": g} for g in own])
    assert_brute_force(apart, only(own[:, None] != GROUPS), 10)

    among_stored = oracles.spd(POINTS[[7, 2, 7]], POINTS)
    among_stored[[0, 1, 2], [7, 2, 7]] = np.inf
    assert_brute_force(client.search(name, ids=[7, 2, 7], limit=4), among_stored, 4)
    with pytest.raises(InvalidInputError, match=r"id -5 is not in '\w+'$"):
        client.search(name, ids=[7, -5])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"limit": 0}, "limit must be a whole number"),
        ({"limit": 2.5}, "limit must be a whole number"),
        ({"radius": float("nan")}, "radius"),
        ({"limit": 5, "candidates": 4}, "at least limit"),
        ({"candidates": 20_000}, "16384"),
        ({"ids": [1]}, "either"),
        ({"filter": ["id > 0"]}, "1 filters for 12 queries"),
        ({"filter": "id > {low}"}, "filter_params"),
        ({"partition_names": ["absent"]}, "create_partition"),
        ({"consistency_level": "Firm"}, "Strong"),
        ({"rerank": "cosine"}, "geodesic"),
        ({"radius": "1"}, "radius"),
        ({"offset": -1}, "offset"),
        ({"offset": 8, "candidates": 12}, "18 with its offset"),
        ({"group_by_field": "id"}, "metadata key"),
        ({"timeout": 0}, "timeout"),
        ({"search_params": {"offset": 3}}, "pass offset= to search"),
        ({"search_params": {"params": {"radius": 0.3}}}, "pass radius= to search"),
        ({"search_params": {"ignore_growing": True}}, "ignore_growing"),
        ({"search_params": {"ef": 64}}, "FLAT index can hold nothing"),
    ],
)
def test_bad_arguments_are_named(lite, arguments, message):
    lite.create_collection("c", SPD(n=3))
    with pytest.raises(InvalidInputError, match=message):
        lite.search("c", QUERIES, **arguments)


def test_search_stays_exact_after_deletes_upserts_and_reopening(uri, name):
    points = POINTS.copy()
    points[100:150] = oracles.covariances(50, seed=1)
    with ManifoldClient(uri) as client:
        fill(client, name)
        client.flush(name)
        assert client.delete(name, ids=[*range(50), 999]) == {"delete_count": 50}
        assert client.delete(name, filter="group == 1 and id >= 200") == {"delete_count": 50}
        client.upsert(name, points[100:150], ids=range(100, 150))
        ids = np.arange(400)
        alive = (ids >= 50) & ~((GROUPS == 1) & (ids >= 200))
        expected = np.where(alive, oracles.spd(QUERIES, points), np.inf)
        assert_brute_force(client.search(name, QUERIES), expected, 10)
    with ManifoldClient(uri) as client:
        assert client.count(name) == 300
        assert_brute_force(client.search(name, QUERIES), expected, 10)


def test_search_is_exact_past_the_top_k_limit(client, name, rng):
    points = rng.normal(size=(17_000, 2))
    client.create_collection(name, Euclidean(n=2), sample=points)
    client.insert(name, points, ids=range(len(points)), metadata={"kept": points[:, 0] > -2.5})
    with pytest.raises(DuplicateIdError, match="id 16999"):
        client.insert(name, points, ids=range(16_999, 33_999))
    distances = np.linalg.norm(points[:1, None] - points, axis=-1)
    assert_brute_force(client.search(name, points[0], limit=16_900), distances, 16_900)
    kept = np.where(points[:, 0] > -2.5, distances, np.inf)
    assert_brute_force(client.search(name, points[0], "kept == true", radius=100), kept, 17_000)
    assert [row["id"] for row in client.query(name, output_fields=["id"])] == list(range(17_000))


def test_a_proof_that_outgrows_every_shortlist_ends_in_a_scan(lite, monkeypatch):
    engine = lite.catalog.engine
    monkeypatch.setattr(engine, "_capabilities", replace(engine.capabilities, most_hits=8))
    fill(lite, "c")
    results = lite.search("c", QUERIES, limit=7)
    assert_brute_force(results, DISTANCES, 7)
    assert results.n_geodesics.mean() < 40


@pytest.mark.parametrize("index_type", ["HNSW", "IVF_FLAT", "AUTOINDEX"])
def test_approximate_indexes_find_neighbours_and_claim_no_proof(client, name, index_type):
    points = oracles.covariances(5000, seed=2)
    client.create_collection(name, SPD(n=3), sample=points, index_type=index_type)
    client.insert(name, points, ids=range(5000))
    client.flush(name)
    client.milvus.release_collection(name)  # so that the search meets the built index
    results = client.search(name, QUERIES)
    truth = np.argsort(oracles.spd(QUERIES, points))[:, :10]
    assert np.mean([np.isin(a, b) for a, b in zip(results.ids, truth, strict=True)]) >= 0.95
    assert not results.certified.any()
    assert client.describe_collection(name)["index_type"] == index_type
    assert client.search(name, QUERIES, "id < 12").ids.shape == (12, 10)
    assert client.search(name, QUERIES[0], limit=3000).ids.shape == (1, 3000)


@pytest.mark.parametrize(
    ("manifold", "vector", "oracle"),
    [(Sphere(n=3), "point", oracles.sphere), (Euclidean(n=3), "log", cdist)],
)
def test_a_narrow_probe_leaves_no_query_short(client, name, rng, manifold, vector, oracle):
    points = rng.normal(size=(6000, 3))
    client.create_collection(name, manifold, points, vector=vector, index_type="IVF_FLAT")
    client.insert(name, points, range(6000))
    settle(client.milvus, name)
    search = partial(client.search, name, points[:3], "id < 20", search_params={"nprobe": 1})
    distances = oracle(points[:3], points[:20])
    assert_brute_force(search(), distances, 10, certified=False)
    assert_brute_force(search(radius=100), distances, 20, certified=False)


def test_a_short_reply_that_has_every_row_is_not_followed_up(lite, monkeypatch):
    fill(lite, "c", index_type="HNSW")
    monkeypatch.delattr("manifold_milvus.store.rows.StoredRows.scan")
    assert_brute_force(lite.search("c", QUERIES, "id < 4"), DISTANCES[:, :4], 4, certified=False)


def test_an_index_replaced_by_an_administrator_ends_certification(client, name):
    fill(client, name)
    assert client.search(name, QUERIES).certified.all()
    old = client.milvus.describe_index(name, client.milvus.list_indexes(name)[0])
    client.milvus.release_collection(name)
    client.milvus.drop_index(name, old["index_name"])
    new = client.milvus.prepare_index_params()
    new.add_index(
        old["field_name"], "IVF_FLAT", metric_type=old["metric_type"], params={"nlist": 4}
    )
    client.milvus.create_index(name, new)
    client.milvus.load_collection(name)
    assert not client.search(name, QUERIES).certified.any()


@pytest.mark.parametrize(
    "params", [{"K": 6, "L": 3}, {"K": 3, "L": 2, "family": "pstable", "width": 2.0}], ids=str
)
def test_lsh_reranks_exactly_the_union_of_the_buckets(client, name, params):
    fill(client, name, index_type="LSH", index_params=params)
    spec = client.catalog.open(name).spec
    digits = [
        (spec.adapter.encode_canonical(side) @ spec.hashes.directions.array).reshape(
            -1, params["L"], params["K"]
        )
        for side in (QUERIES, POINTS)
    ]
    if "width" in params:
        digits = [np.floor(side / 2.0 + spec.hashes.offsets.array) for side in digits]
    else:
        digits = [np.sign(side) for side in digits]
    union = (digits[0][:, None] == digits[1][None]).all(axis=-1).any(axis=-1) & (GROUPS != 0)
    results = client.search(name, QUERIES, "group != 0", limit=3)
    assert_brute_force(results, only(union), 3, certified=False)
    np.testing.assert_array_equal(results.n_geodesics, union.sum(axis=1))
    assert 0 < union.mean() < 0.5


@pytest.mark.parametrize(
    ("manifold", "vector"),
    [
        (Sphere(n=4), "log"),
        (Sphere(n=4), "point"),
        (Euclidean(n=1), "auto"),
        (Grassmann(n=5, k=2), "log"),
        (Grassmann(n=5, k=2), "projector"),
        (Hyperbolic(n=3), "auto"),
        (Kendall(n_landmarks=5), "auto"),
        (Kendall(n_landmarks=5, n_dims=3, reflections=True), "auto"),
        (Stiefel(n=4, k=2), "auto"),
        (Stiefel(n=4, k=2, metric="chordal"), "auto"),
        (HPD(n=2), "auto"),
        (SPD(n=3, metric="wasserstein"), "auto"),
        (SPD(n=3, metric="logchol", shrinkage=0.2), "auto"),
        (Torus(n=3), "auto"),
    ],
    ids=repr,
)
def test_every_manifold_is_stored_whole_and_searched_exactly(client, name, manifold, vector):
    points, queries = np.split(random_points(manifold, 206, spread=1.2), [200])
    client.create_collection(name, manifold, sample=points[:50], vector=vector)
    client.insert(name, points, ids=range(200))
    assert_brute_force(
        client.search(name, queries, limit=4), manifold.distance(queries[:, None], points), 4
    )
    np.testing.assert_array_equal([row["point"] for row in client.get(name, range(200))], points)


def test_distances_that_are_only_upper_bounds_are_not_certified(lite, rng):
    frames = np.linalg.qr(rng.normal(size=(21, 20, 5))).Q
    lite.create_collection("frames", Stiefel(n=20, k=5), sample=frames)
    lite.insert("frames", frames[1:], ids=range(20))
    far = Stiefel(n=20, k=5).distance(frames[:1, None], frames[1:])
    assert far.min() > 2.82
    assert_brute_force(lite.search("frames", frames[0], limit=3), far, 3, certified=False)

    curves = random_points(Elastic(n_points=12), 22)
    lite.create_collection("curves", Elastic(n_points=12), sample=curves)
    lite.insert("curves", curves[2:], ids=range(20))
    warped = Elastic(n_points=12).distance(curves[:2, None], curves[2:])
    assert_brute_force(lite.search("curves", curves[:2], limit=3), warped, 3, certified=False)


@pytest.mark.parametrize("manifold", [SPD(n=400), Grassmann(n=1024, k=9)], ids=repr)
def test_large_points(client, name, manifold, rng):
    if isinstance(manifold, SPD):
        points, oracle = oracles.covariances(10, 400), oracles.spd
    else:
        points, oracle = rng.normal(size=(4, 1024, 9))[np.arange(42) % 4], oracles.grassmann
        points = points + 0.5 * rng.normal(size=points.shape)
    client.create_collection(name, manifold, sample=points[2:6])
    client.insert(name, points[2:], ids=range(len(points) - 2))
    assert_brute_force(client.search(name, points[:2], limit=3), oracle(points[:2], points[2:]), 3)
    np.testing.assert_array_equal(client.get(name, 3)[0]["point"], points[5])


def test_points_past_the_stated_size_are_refused_at_creation(lite):
    for manifold in (SPD(n=724), SPD(n=10**6), Grassmann(n=10**5, k=9)):
        with pytest.raises(InvalidInputError, match="262144"):
            lite.create_collection("c", manifold)


def test_results_vote_convert_and_print(lite):
    lite.create_collection("c", Euclidean(n=1))
    labels = ["<a>", "<a>", "b", "c"]
    lite.insert(
        "c", [[0], [1], [5], [9]], ids=range(4), metadata={"label": labels, "rank": range(4)}
    )
    results = lite.search("c", [[0.1], [5.3], [0.9], [5.2], [8.9]], limit=1, output_fields=["*"])
    assert results.vote("label", groups=[0, 0, 0, 1, 1]) == {0: "<a>", 1: "c"}
    assert results.vote("label") == "<a>"
    frame = results.to_dataframe()
    assert frame["id"].tolist() == frame["entity.rank"].tolist() == [0, 2, 1, 2, 3]
    assert "5 certified" in repr(results)
    assert "&lt;a&gt;" in results._repr_html_()
    assert "0 hits" in repr(lite.search("c", [[0]], "id > 9"))
    with pytest.raises(InvalidInputError, match="output_fields"):
        lite.search("c", [[0]]).vote("label")


def test_a_snapshot_answers_as_the_collection_did(client, name):
    fill(client, name)
    local = client.snapshot(name, "group != 0")
    client.delete(name, filter="id >= 0")
    results = local.search(QUERIES, limit=6, output_fields=["group"])
    assert_brute_force(results, only(GROUPS != 0), 6)
    assert all(hit["entity"] == {"group": hit["id"] % 4} for hits in results for hit in hits)
    assert_brute_force(
        local.search(QUERIES, radius=1.5), only((GROUPS != 0) & (DISTANCES <= 1.5)), 400
    )
    assert_brute_force(local.search(QUERIES, limit=1000), only(GROUPS != 0), 400)
    among = oracles.spd(local.points, local.points) + np.diag(np.full(300, np.inf))
    assert_brute_force(local.search(ids=local.ids, limit=2), among, 2, ids=local.ids)
    assert_brute_force(client.snapshot(name).search(QUERIES), only(False), 10)
