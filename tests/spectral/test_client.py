from concurrent.futures import ThreadPoolExecutor
from itertools import chain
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
    Sphere,
    admin,
)
from manifold_milvus.service.spectral import build
from manifold_milvus.store.spectral import SpectralBuild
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


def assert_ranked(results, expected, limit):
    for hits, row in zip(results, expected, strict=True):
        best = -np.sort(-row[np.isfinite(row)])[:limit]
        np.testing.assert_allclose([hit["score"] for hit in hits], best, atol=2e-6)
        np.testing.assert_allclose(row[[hit["id"] for hit in hits]], best, atol=2e-6)
    assert not results.certified.any()


def tables_of(client, name):
    return SpectralBuild.in_service(client.catalog.open(name).properties).tables


def test_at_full_rank_scores_equal_a_direct_solve(client, name):
    points, queries = np.split(oracles.covariances(155), [150])
    client.create_collection(name, SPD(n=3), sample=points)
    client.insert(name, points, range(150))
    with pytest.raises(CollectionError, match="build_spectral"):
        client.search(name, queries, rerank="spectral")
    assert "rank is full" in client.build_spectral(name)["summary"]
    expected = direct_solve(oracles.spd(points, points), oracles.spd(queries, points))
    for method in ("spectral", "fsr", "diffusion"):
        for limit in (7, 1000):
            assert_ranked(client.search(name, queries, limit=limit, rerank=method), expected, limit)


def test_at_low_rank_the_index_finds_the_top_of_the_formula(client, name, rng):
    points, queries = np.split(rng.normal(size=(620, 6)), [600])
    client.create_collection(name, Euclidean(n=6), sample=points)
    client.insert(name, points, range(600))
    client.build_spectral(name, rank=4)
    step = 0.99 * dense_adjacency(cdist(points, points), 10)
    values, vectors = (part[..., -4:] for part in np.linalg.eigh(step))
    y = observations(cdist(queries, points))
    hops, low_pass = 0.01 * (y + y @ step + y @ step @ step), y @ vectors * 0.01 / (1 - values)
    assert_ranked(
        client.search(name, queries, rerank="spectral"), hops + low_pass * values**3 @ vectors.T, 10
    )
    assert_ranked(client.search(name, queries, rerank="fsr"), low_pass @ vectors.T, 10)


def test_options_hold_as_in_geodesic_search(uri, name):
    expected = direct_solve(cdist(POINTS, POINTS), cdist(QUERIES, POINTS))
    with ManifoldClient(uri) as client:
        fill(client, name)
        assert client.build_spectral(name, rank=400)["components"] == 2
    with ManifoldClient(uri) as client:

        def search(**options):
            return client.search(name, QUERIES, rerank="spectral", **options)

        along = search(limit=200, output_fields=["outer"])
        assert [{hit["entity"]["outer"] for hit in hits} for hits in along] == [{0}, {1}] * 3
        assert list(along[0][0]) == ["id", "score", "entity"]
        assert (np.diff(along.scores) <= 0).all()
        with pytest.raises(AttributeError, match="scores"):
            _ = along.distances

        assert_ranked(
            search(filter="tenth < 2"), np.where(np.arange(400) % 10 < 2, expected, -np.inf), 10
        )
        assert_ranked(search(filter="id < 3"), np.where(np.arange(400) < 3, expected, -np.inf), 10)
        near = cdist(QUERIES, POINTS).argsort().argsort() < 12
        assert_ranked(search(candidates=12), np.where(near, expected, -np.inf), 10)
        others = client.search(name, ids=[5], limit=20, candidates=20, rerank="spectral").ids[0]
        assert len(others) == 20
        assert 5 not in others

        deleted = along.ids[:, 8]
        client.delete(name, deleted)
        assert not np.isin(search(limit=30).ids, deleted).any()
        assert client.describe_collection(name)["spectral"]["rows_removed"] == 6
        with pytest.raises(InvalidInputError, match="radius"):
            search(radius=1)


def test_late_rows_are_found_at_once(client, name, rng):
    fill(client, name)
    client.build_spectral(name, rank=32)
    client.upsert(name, POINTS[1], ids=1, metadata=[{"note": "only the metadata is new"}])
    assert client.describe_collection(name)["spectral"]["staleness"] == 0

    client.insert(name, QUERIES, range(400, 406))
    client.upsert(name, 2 * POINTS[0], ids=0)  # from the inner ring to the outer
    found = client.search(name, QUERIES, limit=5, rerank="spectral").ids
    assert all(400 + query in row for query, row in enumerate(found))
    outer = client.search(name, POINTS[201], limit=204, rerank="spectral").ids[0]
    assert set(outer) == {0, *range(1, 406, 2)}

    cloud = [4, 0] + 0.3 * rng.normal(size=(30, 2))
    client.insert(name, cloud, range(500, 530))
    for query in ([4, 0.1], [2.7, 0], POINTS[3]):
        plain, spectral = (
            client.search(name, query, limit=436, rerank=r).ids[0].tolist()
            for r in ("geodesic", "spectral")
        )
        assert all(spectral.index(id_) <= plain.index(id_) for id_ in range(500, 530))
    state = client.describe_collection(name)["spectral"]
    assert (state["rows_added"], state["rows_novel"], state["rows_removed"]) == (37, 30, 1)
    assert "9% stale" in state["summary"]
    assert admin.verify(client, name)["ok"]


def test_copies_change_no_score(lite):
    lite.create_collection("c", Euclidean(n=2), id_type=str)
    nearest = cdist(QUERIES, POINTS).argmin(axis=1)
    lite.insert(
        "c", np.concatenate([POINTS, POINTS[nearest.repeat(40)]]), [f"{n:03}" for n in range(640)]
    )
    assert lite.build_spectral("c", rank=400)["nodes"] == 400
    results = lite.search("c", QUERIES, 'id < "400"', rerank="spectral")
    for hit in chain.from_iterable(results):
        hit["id"] = int(hit["id"])
    assert_ranked(results, direct_solve(cdist(POINTS, POINTS), cdist(QUERIES, POINTS)), 10)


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
    assert_ranked(
        client.search_items(name, sets, "first == true"),
        np.where(np.arange(60) < 20, expected, -np.inf),
        10,
    )

    best = int(expected[0].argmax())
    client.delete(name, filter=f"image == {best}")
    client.insert(name, np.concatenate([sets[0]] * 2), metadata={"image": ['new "one"'] * 6})
    found = client.search_items(name, sets[:1], limit=100).ids[0].tolist()
    assert set(found) == {*range(60), 'new "one"'} - {best}
    if pooling == "sum":  # six copies of the query outweigh any item, unless GMP discounts them
        assert found[0] == 'new "one"'
    with pytest.raises(InvalidInputError, match="image=None"):
        client.insert(name, regions[0])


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


def test_coil20_reaches_diffusion_and_survives_late_rows(client, name, data):
    task = points, *_ = data.coil20()
    late = np.random.default_rng(0).random(len(points)) < 0.3
    client.create_collection(name, Sphere(n=128), sample=points)
    client.insert(name, points[~late], np.flatnonzero(~late))
    client.build_spectral(name)
    client.insert(name, points[late], np.flatnonzero(late))
    live, _ = spectral_quality.quality(
        client, name, (*task[:2], task[2][::2], task[3][::2]), "spectral"
    )
    client.build_spectral(name)
    rebuilt, _ = spectral_quality.quality(
        client, name, (*task[:2], task[2][::2], task[3][::2]), "spectral"
    )
    plain, diffusion, spectral = (
        spectral_quality.quality(client, name, task, m)
        for m in ("geodesic", "diffusion", "spectral")
    )
    assert spectral[0] > diffusion[0] - 1.5 > plain[0] + 15
    assert spectral[1] > plain[1] - 0.5
    assert live > 0.95 * rebuilt
