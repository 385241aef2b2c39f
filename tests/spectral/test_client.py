import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, product
from threading import current_thread

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from benchmarks import spectral_quality
from manifold_milvus import (
    SPD,
    CollectionError,
    Euclidean,
    InvalidInputError,
    ManifoldClient,
    Snapshot,
    Sphere,
    admin,
)
from manifold_milvus.spectral import scores
from manifold_milvus.store import builds as build
from manifold_milvus.store.build_table import table_in_service
from tests import faults, oracles
from tests.spectral.test_mathematics import dense_adjacency


def rings(count, seed):
    """Points on circles of radius 1 and 2; odd rows are on the outer one."""
    rng = np.random.default_rng(seed)
    angles = 2 * np.pi * (np.arange(count) + rng.random(count)) / count
    radii = 1 + np.arange(count) % 2 + 0.02 * rng.normal(size=count)
    return radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])


POINTS, QUERIES = rings(400, 0), rings(6, 1)
OUTER = np.arange(400) % 2


def fill(client, name, **options):
    client.create_collection(name, Euclidean(n=2), sample=POINTS, **options)
    client.insert(name, POINTS, range(400), {"outer": OUTER, "tenth": np.arange(400) % 10})


def observations(distances):
    fifth = np.sort(distances)[:, [4]]
    return np.where(distances <= fifth, np.exp(-((distances / fifth) ** 2)), 0)


def direct_solve(between, to_queries):
    system = np.eye(len(between)) - 0.99 * dense_adjacency(between, 10)
    return np.linalg.solve(system, 0.01 * observations(to_queries).T).T


def spectral_order(between, ranking, known=None):
    """The manual's rule, on dense matrices: the rows of a ``ranking`` anew, with their scores.

    ``between`` has the distances among the build's rows, which are the ids from 0.
    """
    step, size = dense_adjacency(between, 10), len(between)
    places = [i for i, row in enumerate(ranking) if (row < size if known is None else known[row])]
    rows, ranks = np.array(ranking)[places], np.array(places) + 1
    y, hubs = np.zeros(size), step.sum(axis=1)
    y[rows[ranks <= 30]] = ranks[ranks <= 30] ** -1.75
    diffused = sum(
        (1 - a) * np.linalg.solve(np.eye(size) - a * step, y / hubs) for a in (0.9, 0.99)
    )
    diffused = (diffused / hubs)[rows]
    scores = diffused / diffused[ranks <= 30].max()
    scores /= (1 + np.log(np.where(ranks <= 30, ranks, 100))) ** 2

    by_score = np.argsort(-scores.round(12), kind="stable").tolist()
    head = [place for place in by_score if ranks[place] <= 30][:10]
    order = head + [place for place in by_score if place not in head]
    result = np.array(ranking)
    result[places] = rows[order]
    return result, np.minimum.accumulate(scores[order])


def assert_spectral(results, between, to_queries, limit):
    """``to_queries`` is infinite for a row that is not to be found."""
    for hits, distances in zip(results, to_queries, strict=True):
        ranking = np.argsort(distances, kind="stable")[: np.isfinite(distances).sum()]
        ids, scores = spectral_order(between, ranking)
        np.testing.assert_allclose([hit["score"] for hit in hits], scores[:limit], atol=2e-6)
        clear = np.abs(np.diff(scores, prepend=9) * np.diff(scores, append=-9))[:limit] > 1e-9
        assert np.array([hit["id"] for hit in hits])[clear].tolist() == ids[:limit][clear].tolist()
        for hit in hits:
            assert hit["distance"] == pytest.approx(distances[hit["id"]], abs=1e-5)
    assert not results.certified.any()


def assert_ranked(results, expected, limit):
    for hits, row in zip(results, expected, strict=True):
        best = -np.sort(-row[np.isfinite(row)])[:limit]
        np.testing.assert_allclose([hit["score"] for hit in hits], best, atol=2e-6)
        np.testing.assert_allclose(row[[hit["id"] for hit in hits]], best, atol=2e-6)
    assert not results.certified.any()


def tables_of(client, name):
    return [table_in_service(client.catalog.open(name).properties)]


def test_at_full_rank_scores_equal_a_direct_solve(client, name):
    points, queries = np.split(oracles.covariances(155), [150])
    client.create_collection(name, SPD(n=3), sample=points)
    client.insert(name, points, range(150))
    with pytest.raises(CollectionError, match="build_spectral"):
        client.search(name, queries, rerank="fsr")
    assert "rank is full" in client.build_spectral(name)["summary"]
    between, distances = oracles.spd(points, points), oracles.spd(queries, points)
    for limit in (7, 20, 40, 1000):
        found = client.search(name, queries, limit=limit, rerank="spectral")
        assert_spectral(found, between, distances, limit)
        for method in ("fsr", "diffusion"):
            found = client.search(name, queries, limit=limit, rerank=method)
            assert_ranked(found, direct_solve(between, distances), limit)


def test_at_low_rank_the_index_finds_the_top_of_the_formula(client, name, rng):
    points, queries = np.split(rng.normal(size=(620, 6)), [600])
    client.create_collection(name, Euclidean(n=6), sample=points)
    client.insert(name, points, range(600))
    client.build_spectral(name, rank=4, nearest_weight=0, alpha=0.8)
    adjacency, distances = dense_adjacency(cdist(points, points), 10), cdist(queries, points)
    step, hubs = 0.8 * adjacency, adjacency.sum(axis=1)
    values, vectors = (part[..., -4:] for part in np.linalg.eigh(step))
    low_pass = vectors * 0.2 / (1 - values)
    paper = observations(distances) @ low_pass @ vectors.T
    assert_ranked(client.search(name, queries, rerank="fsr"), paper, 10)

    ranks = distances.argsort().argsort() + 1.0
    y = np.where(ranks <= 30, ranks**-1.75, 0) / hubs
    diffused = 0.2 * (y + y @ step + y @ step @ step) + y @ low_pass * values**3 @ vectors.T
    seeds = np.where(ranks <= 30, diffused / hubs, -np.inf)
    expected = seeds / seeds.max(axis=1, keepdims=True)
    assert_ranked(client.search(name, queries, rerank="spectral"), expected, 10)


def test_options_hold_as_in_geodesic_search(uri, name):
    between, distances, rows = cdist(POINTS, POINTS), cdist(QUERIES, POINTS), np.arange(400)
    with ManifoldClient(uri) as client:
        fill(client, name)
        assert client.build_spectral(name, rank=400)["components"] == 2
    with ManifoldClient(uri) as client:

        def search(**options):
            return client.search(name, QUERIES, rerank="spectral", **options)

        def assert_among(marks, found, limit=10):
            assert_spectral(found, between, np.where(marks, distances, np.inf), limit)

        along = search(limit=200, output_fields=["outer"])
        assert [{hit["entity"]["outer"] for hit in hits} for hits in along] == [{0}, {1}] * 3
        assert_among(True, along, 200)
        assert_among(rows % 10 < 2, search(filter="tenth < 2"))
        assert_among(rows % 10 < 2, search(filter="tenth < 2", limit=35), 35)
        assert_among(rows < 3, search(filter="id < 3"))
        assert_among(distances.argsort().argsort() < 12, search(candidates=12))
        others = client.search(name, ids=[5], limit=50, rerank="spectral").ids[0]
        assert len(others) == 50
        assert 5 not in others

        pages = [search(offset=start, limit=7).ids for start in range(0, 49, 7)]
        assert np.hstack(pages).tolist() == along.ids[:, :49].tolist()
        whole = search(limit=400, output_fields=["tenth"])
        for radius, limit in [(0.1, None), (0.3, 5), (0.8, 40), (1.3, None), (0, None)]:
            expected = [[hit["id"] for hit in hits if hit["distance"] <= radius] for hits in whole]
            found = search(radius=radius, limit=limit).ids
            assert list(map(list, found)) == [ids[:limit] for ids in expected]
        for hits, grouped in zip(whole, search(group_by_field="tenth", limit=7), strict=True):
            firsts = {hit["entity"]["tenth"]: hit["id"] for hit in reversed(hits)}
            expected = [hit["id"] for hit in hits if hit["id"] in firsts.values()]
            assert [hit["id"] for hit in grouped] == expected[:7]

        deleted = along.ids[:, [8, 40]].ravel()
        client.delete(name, deleted)
        assert_among(~np.isin(rows, deleted), search(limit=60), 60)
        assert client.describe_collection(name)["spectral"]["rows_removed"] == len(set(deleted))


def test_a_row_that_the_build_does_not_know_keeps_its_place(uri, client, name, rng):
    fill(client, name)
    client.build_spectral(name, rank=400)
    client.update(name, range(0, 400, 3), {"note": ["only the metadata is new"] * 134})
    assert client.describe_collection(name)["spectral"]["staleness"] == 0

    points = np.vstack([POINTS, rings(60, 2), [4, 0] + 0.3 * rng.normal(size=(40, 2))])
    points[:400:25] = -1.001 * POINTS[::25]
    changed = [*range(0, 400, 25), *range(400, 500)]
    client.upsert(name, points[changed], changed)
    known = ~np.isin(np.arange(500), changed)
    with ManifoldClient(uri) as other:
        for query, limit in product(QUERIES, (10, 90)):
            found = client.search(name, query, limit=limit, rerank="spectral")
            ranking = cdist([query], points)[0].argsort()
            expected, _ = spectral_order(cdist(POINTS, POINTS), ranking, known)
            assert found.ids[0].tolist() == expected[:limit].tolist()
            assert (np.diff(found.scores) <= 0).all()
            assert other.search(name, query, limit=limit, rerank="spectral") == found
    local, spectral = (client.search(name, [4, 0], rerank=r).ids for r in ("local", "spectral"))
    assert spectral.tolist() == local.tolist()

    state = client.describe_collection(name)["spectral"]
    assert (state["rows_added"], state["rows_replaced"], state["rows_removed"]) == (100, 16, 0)
    assert "23% stale: rebuild now" in state["summary"]
    assert admin.verify(client, name)["ok"]


def test_copies_change_no_score(lite):
    lite.create_collection("c", Euclidean(n=2), id_type=str)
    nearest = cdist(QUERIES, POINTS).argmin(axis=1)
    lite.insert(
        "c", np.concatenate([POINTS, POINTS[nearest.repeat(40)]]), [f"{n:03}" for n in range(640)]
    )
    assert lite.build_spectral("c", rank=400)["nodes"] == 400
    results = lite.search("c", QUERIES, 'id < "400"', 40, rerank="spectral")
    for hit in chain.from_iterable(results):
        hit["id"] = int(hit["id"])
    assert_spectral(results, cdist(POINTS, POINTS), cdist(QUERIES, POINTS), 40)


def test_a_rebuild_disturbs_no_one_and_leaves_nothing_behind(uri, client, name, monkeypatch):
    fill(client, name)
    client.build_spectral(name, rank=16)
    first, before = tables_of(client, name), client.search(name, QUERIES, rerank="spectral")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(build, "_put_in_service", interrupt)
        client.build_spectral(name, rank=8)
    assert client.search(name, QUERIES, rerank="spectral") == before

    switch = build._put_in_service

    def write_then_switch(*arguments):
        client.insert(name, QUERIES[0], ids=400)
        client.delete(name, 7)
        switch(*arguments)

    monkeypatch.setattr(build, "_put_in_service", write_then_switch)
    rebuilding, searched_after = current_thread(), []

    def search_after_each_change(verb, send):
        reply = send()
        if verb not in faults.READS and current_thread() is rebuilding:
            found = pool.submit(other.search, name, QUERIES[1], rerank="spectral").result()
            assert found.ids.shape == (1, 10)
            assert (found.ids % 2 == 1).all()
            searched_after.append(verb)
        return reply

    with ManifoldClient(uri) as other, ThreadPoolExecutor() as pool:  # noqa: SIM117
        with faults.intercepted(search_after_each_change):
            report = client.build_spectral(name, 24)
    assert {"CreateCollection", "AlterCollection", "DropCollection"} <= set(searched_after)
    assert (report["rank"], report["rows_added"]) == (24, 1)
    assert admin.verify(client, name)["ok"]

    def remains():
        return [
            n for n in client.milvus.list_collections() if n.startswith(first[0].rpartition("_")[0])
        ]

    assert remains() == tables_of(client, name)
    client.rename_collection(name, f"{name}_b")
    admin.reindex(client, f"{name}_b")
    assert 400 in client.search(f"{name}_b", QUERIES[0], rerank="spectral").ids
    assert remains() == tables_of(client, f"{name}_b") != first
    client.drop_collection(f"{name}_b")
    assert remains() == []


@pytest.mark.parametrize("pooling", ["sum", "gmp"])
def test_regional_scores_are_pooled_diffusion(client, name, pooling, rng):
    regions, queries = np.split(rng.normal(size=(247, 4)), [240])
    item = np.arange(240) // 4
    client.create_collection(name, Euclidean(n=4))
    client.insert(name, regions, range(240), {"image": item, "first": np.arange(240) < 78})
    client.build_spectral(name, group_by="image", pooling=pooling)
    by_region = direct_solve(cdist(regions, regions), cdist(queries, regions))
    weights = np.ones((60, 4))
    if pooling == "gmp":
        units = (regions / np.linalg.norm(regions, axis=1, keepdims=True)).reshape(60, 4, 4)
        weights = np.array([np.linalg.solve(u @ u.T + np.eye(4), np.ones(4)) for u in units])
    expected = (np.add.reduceat(by_region, [0, 3]).reshape(2, 60, 4) * weights).sum(axis=-1)
    sets = np.split(queries, [3])
    assert_ranked(client.search_items(name, sets, limit=5), expected, 5)
    passing = np.where(np.arange(240) < 78, cdist(queries, regions), np.inf)
    by_region = direct_solve(cdist(regions, regions), passing)
    weights[19] = [1, 1, 0, 0]  # only its first two regions pass
    if pooling == "gmp":
        weights[19, :2] = 1 / (2 + units[19, 0] @ units[19, 1])
    filtered = (np.add.reduceat(by_region, [0, 3]).reshape(2, 60, 4) * weights).sum(axis=-1)
    filtered[:, 20:] = -np.inf
    assert_ranked(client.search_items(name, sets, "first == true"), filtered, 10)

    best = int(expected[0].argmax())
    client.delete(name, filter=f"image == {best}")
    client.insert(name, np.concatenate([sets[0]] * 2), metadata={"image": ['new "one"'] * 6})
    found = client.search_items(name, sets[:1], limit=100).ids[0].tolist()
    assert set(found) == {*range(60), 'new "one"'} - {best}
    assert found[0] == 'new "one"'
    client.insert(name, regions[0])
    with pytest.raises(InvalidInputError, match="image=None"):
        client.build_spectral(name, group_by="image")


@pytest.mark.parametrize("how", ["climbing", "inside Milvus"])
def test_each_way_to_rank_finds_the_top_of_a_full_scan(uri, client, name, rng, monkeypatch, how):
    points, queries = np.split(rng.normal(size=(1520, 3)), [1500])
    client.create_collection(name, Euclidean(n=3), sample=points)
    client.insert(name, points, range(1500), {"tenth": np.arange(1500) % 10})
    client.build_spectral(name, rank=64)
    asked = [{"limit": 45}, {"filter": "tenth < 5", "limit": 20}, {"filter": "id < 9"}]
    expected = [client.search(name, queries, rerank="spectral", **options) for options in asked]
    monkeypatch.setattr(scores, "_SMALL_INDEX", 0)
    monkeypatch.setattr(scores, "_LARGE_SHARE", 1)
    with ManifoldClient(uri, spectral_bytes=2**30 * (how == "climbing")) as other:
        for options, wanted in zip(asked, expected, strict=True):
            found = other.search(name, queries, rerank="spectral", **options)
            np.testing.assert_allclose(found.scores, wanted.scores, atol=1e-6)


def test_a_client_loads_a_build_once_and_notices_a_newer_one(uri, client, name, tmp_path):
    fill(client, name)
    client.build_spectral(name, rank=8)
    with ManifoldClient(uri, cache_dir=tmp_path / "cache") as reader:
        before = reader.search(name, QUERIES, rerank="spectral")
    (path,) = tmp_path.glob("cache/*/vectors.npy")
    written = path.stat().st_mtime_ns
    os.truncate(path.with_name("links.npy"), 200)
    for damaged in ("node_of_row.npy", "link_weights.npy"):
        whole = path.with_name(damaged).read_bytes()
        path.with_name(damaged).write_bytes(whole[:200] + bytes(len(whole) - 200))
    with ManifoldClient(uri, cache_dir=tmp_path / "cache") as reader:
        assert reader.search(name, QUERIES, rerank="spectral") == before
        assert path.stat().st_mtime_ns == written
        client.build_spectral(name, rank=64)
        time.sleep(client.catalog.engine.capabilities.lease_seconds)
        newer = client.search(name, QUERIES, rerank="spectral")
        assert reader.search(name, QUERIES, rerank="spectral") == newer != before
        assert not path.exists()
    with ManifoldClient(uri, cache_dir=tmp_path / "cache" / os.devnull / "no") as without_disk:
        assert without_disk.search(name, QUERIES, rerank="spectral") == newer


def test_a_query_never_looks_for_new_rows_and_a_write_ignores_the_build(client, name):
    fill(client, name)
    client.build_spectral(name)
    client.insert(name, 3 * POINTS[:50], range(400, 450))
    client.search(name, POINTS, output_fields=["outer"], rerank="spectral")

    def requests(call, *arguments, **options):
        verbs = []
        with faults.intercepted(lambda verb, send: verbs.append(verb) or send()):
            call(name, *arguments, **options)
        return [verb for verb in verbs if not verb.startswith(("Describe", "Show"))]

    options = {"output_fields": ["outer"], "rerank": "spectral"}
    count = [] if client.catalog.engine.capabilities.has_unique_keys else ["Query"]
    assert requests(client.search, POINTS[7], **options) == ["Search", *count]
    assert requests(client.rerank, None, [[3, 5, 7]], "spectral") == ["Query"]
    assert requests(client.upsert, QUERIES[0], 0) in (["Upsert"], ["Insert"])


def test_each_tenant_ranks_as_if_it_were_alone(client, name):
    turned = POINTS @ np.array([[0.8, 0.6], [-0.6, 0.8]]) * 1.5
    tenants = {"tenant": ["a"] * 400 + ["b"] * 400}
    client.create_collection(name, Euclidean(n=2), fields={"tenant": str})
    client.insert(name, np.vstack([POINTS, turned]), range(800), tenants)
    assert client.build_spectral(name, 400, partition_by="tenant")["graphs"] == 2
    found = client.search(name, QUERIES, 'tenant == "b"', 45, rerank="spectral")
    for hit in chain.from_iterable(found):
        hit["id"] -= 400
    assert_spectral(found, cdist(turned, turned), cdist(QUERIES, turned), 45)
    assert client.search(name, QUERIES, rerank="spectral").ids.shape == (6, 10)

    client.insert(name, QUERIES, range(800, 806), {"tenant": list("bbbccc")})
    assert 800 in client.search(name, QUERIES[0], 'tenant == "b"', 3, rerank="spectral").ids
    plain, ranked = (
        client.search(name, QUERIES, 'tenant == "c"', rerank=r) for r in ("geodesic", "spectral")
    )
    assert ranked.ids.tolist() == plain.ids.tolist()
    state = client.describe_collection(name)["spectral"]
    assert state["stalest_tenant"] == "b"  # a shortlist holds all of the new tenant's rows
    client.insert(name, POINTS[:100], range(900, 1000), {"tenant": ["c"] * 100})
    state = client.describe_collection(name)["spectral"]
    assert (state["staleness"], state["stalest_tenant"]) == (1, "c")
    assert "'c'" in state["summary"]


def test_labels_choose_the_settings_and_tell_whether_it_helps(lite, rng):
    lite.create_collection("c", Euclidean(n=2))
    lite.insert("c", POINTS, range(400), {"outer": OUTER, "noise": rng.integers(4, size=400)})
    held_out = lite.build_spectral("c", label="outer")["held_out"]
    assert held_out["spectral"]["mean_average_precision"] > 99
    assert held_out["gain"] > 10
    assert admin.evaluate(lite, "c", queries=5)["spectral"]["helps"]
    assert "does not help" in admin.evaluate(lite, "c", queries=5, label="noise")["recommendation"]
    with pytest.raises(InvalidInputError, match="label='absent'"):
        lite.build_spectral("c", label="absent")


def test_the_rank_grows_with_the_number_of_clusters(rng):
    centres = rng.normal(size=(400, 8))
    local = Snapshot.of(
        Euclidean(n=8), centres.repeat(12, axis=0) + 0.01 * rng.normal(size=(4800, 8))
    )
    assert 400 <= local.build_spectral()["rank"] <= 480


def test_candidates_cap_the_geodesics_of_the_build_and_its_queries(monkeypatch):
    points, queries = np.split(oracles.covariances(305, n=8), [300])
    local, pairs, measure = Snapshot.of(SPD(n=8), points), [], SPD.pair_distances
    monkeypatch.setattr(SPD, "pair_distances", lambda *a: pairs.append(len(a[2])) or measure(*a))
    local.build_spectral(candidates=12)
    assert sum(pairs) <= 12 * 300 + 256
    assert local.search(queries, rerank="spectral").n_geodesics.max() <= 12
    assert local.search(queries).n_geodesics.mean() > 12


def test_a_snapshot_ranks_as_its_collection_does(client, name):
    fill(client, name)
    local = client.snapshot(name)
    assert local.build_spectral(32)["components"] == client.build_spectral(name, 32)["components"]
    client.insert(name, QUERIES[:3], range(400, 403), {"tenth": [0, 0, 0]})
    client.delete(name, 5)
    local.refresh()
    for filter, mask in [("", None), ("tenth == 0", (local.ids % 10 == 0) | (local.ids >= 400))]:
        stored = client.search(name, QUERIES, filter, 30, rerank="spectral")
        found = pickle.loads(pickle.dumps(local)).search(
            QUERIES, limit=30, mask=mask, rerank="spectral"
        )
        np.testing.assert_allclose(found.scores, stored.scores, atol=1e-6)


def test_rerank_orders_candidates_from_elsewhere(client, name, rng):
    fill(client, name)
    client.build_spectral(name, rank=400)
    distances = cdist(QUERIES, POINTS)
    candidates = distances.argsort()[:, np.sort(rng.choice(60, 30, replace=False))]
    listed = np.array([np.isin(np.arange(400), ids) for ids in candidates])
    given = [[*ids, ids[0], 999] for ids in candidates]
    by_distance = client.rerank(
        name, QUERIES, [ids[::-1] for ids in given], output_fields=["outer"]
    )
    oracles.assert_brute_force(
        by_distance, np.where(listed, distances, np.inf), 30, certified=False
    )
    assert all(hit["entity"] == {"outer": hit["id"] % 2} for hit in by_distance[0])

    options = {"by": "spectral", "limit": 18, "filter": "tenth != 3"}
    by_score = client.rerank(name, QUERIES, given, **options)
    for ids, found, values in zip(candidates, by_score.ids, by_score.scores, strict=True):
        expected = spectral_order(cdist(POINTS, POINTS), ids[ids % 10 != 3])
        assert found.tolist() == expected[0][:18].tolist()
        np.testing.assert_allclose(values, expected[1][:18], atol=2e-6)
    np.testing.assert_allclose(by_score.distances, np.take_along_axis(distances, by_score.ids, 1))
    blind = client.rerank(name, None, given, **options)
    assert blind.ids.tolist() == by_score.ids.tolist()
    assert "distance" not in blind[0][0]
    assert client.snapshot(name).rerank(QUERIES, given).ids.tolist() == by_distance.ids.tolist()

    paper = np.where(listed, direct_solve(cdist(POINTS, POINTS), distances), -np.inf)
    assert_ranked(client.rerank(name, QUERIES, given, by="fsr"), paper, 30)
    with pytest.raises(InvalidInputError, match="needs the queries"):
        client.rerank(name, None, given)
    assert client.rerank(name, QUERIES[0], [], by="spectral") == [[]]
    with pytest.raises(InvalidInputError, match="2 lists of candidates for 6"):
        client.rerank(name, QUERIES, given[:2])


def test_an_approximate_collection_gets_an_approximate_spectral_index(client, name):
    fill(client, name, index_type="HNSW")
    assert client.build_spectral(name, rank=32)["index_type"] == "IVF_FLAT"
    found = client.search(name, QUERIES, limit=50, rerank="spectral").ids
    assert (found % 2 == OUTER[:6, None]).all()


def test_the_later_of_two_overlapping_builds_stays_in_service(lite, monkeypatch):
    fill(lite, "c")
    switch = build._put_in_service

    def overtaken(*arguments):
        monkeypatch.setattr(build, "_put_in_service", switch)
        lite.build_spectral("c", rank=8)
        switch(*arguments)

    monkeypatch.setattr(build, "_put_in_service", overtaken)
    with pytest.raises(CollectionError, match="started later"):
        lite.build_spectral("c", rank=4)
    assert lite.describe_collection("c")["spectral"]["rank"] == 8
    assert admin.verify(lite, "c")["ok"]


def test_bad_builds_are_refused(lite):
    lite.create_collection("c", Euclidean(n=2))
    for _ in range(2):
        with pytest.raises(InvalidInputError, match="two different points"):
            lite.build_spectral("c")
        lite.insert("c", [[1, 1]] * 3)
    with pytest.raises(InvalidInputError, match="rank=0"):
        lite.build_spectral("c", rank=0)
    lite.insert("c", [1, 2])
    lite.build_spectral("c", rank=1)
    assert lite.search("c", [0, 0], rerank="spectral").ids.shape == (1, 7)
    with pytest.raises(CollectionError, match="group_by"):
        lite.search_items("c", [[0, 0]])


def test_coil20_comes_near_diffusion_and_keeps_some_gain_with_late_rows(client, name, data):
    points, labels, queries, query_labels = data.coil20()

    def quality(rerank):
        """mAP and precision at 1, in percent."""
        ids = client.search(name, queries, limit=len(points), rerank=rerank).ids
        average = spectral_quality.mean_average_precision(ids, labels, query_labels)
        return average, 100 * np.mean(labels[ids[:, 0]] == query_labels)

    late = np.random.default_rng(0).random(len(points)) < 0.1
    client.create_collection(name, Sphere(n=128), sample=points)
    client.insert(name, points[~late], np.flatnonzero(~late))
    client.build_spectral(name)
    client.insert(name, points[late], np.flatnonzero(late))
    stale, _ = quality("spectral")
    client.build_spectral(name)
    plain, diffusion, spectral = map(quality, ("geodesic", "diffusion", "spectral"))
    assert spectral[0] > diffusion[0] - 3.5 > plain[0] + 15
    assert spectral[1] > plain[1] - 0.5
    assert stale > plain[0] + 8


def test_questions_gain_over_plain_and_over_hybrid_search(data):
    documents, questions, relevant, hybrid = data.questions("cranfield")
    local = Snapshot.of(Sphere(n=384), documents)
    local.build_spectral()

    def ndcg(ids):
        return spectral_quality.top_measures(ids, relevant)[0]

    plain, spectral = (local.search(questions, rerank=r).ids for r in ("geodesic", "spectral"))
    assert ndcg(spectral) > ndcg(plain) + 2.4
    assert ndcg(local.rerank(None, hybrid, "spectral").ids) > ndcg(hybrid) + 2.4
