"""Spectral ranking over the shortlist's own graph, on collections that nobody has prepared."""

import logging

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from manifold_milvus import (
    SPD,
    CollectionError,
    Hyperbolic,
    InvalidInputError,
    ManifoldClient,
    Snapshot,
    Sphere,
    admin,
)
from manifold_milvus.testing import random_points
from tests import faults, plain


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def topics(count, seed):
    """Directions in twelve loose clusters."""
    centres = np.random.default_rng(0).normal(size=(12, 16))
    noise = np.random.default_rng(seed).normal(size=(count, 16))
    return unit(centres[np.arange(count) % 12] + noise).astype("f4").astype(float)


VECTORS, QUERIES = topics(600, 1), topics(8, 2)
LENGTHS = np.random.default_rng(3).uniform(1, 1.5, (600, 1))


def formula(vectors):
    """The manual's scores for a shortlist, best first."""
    centred = vectors - vectors.mean(axis=0)
    apart = cdist(centred, centred, "cosine") + np.diag([np.inf] * len(vectors))
    ranks = rankdata(apart, axis=1)
    edges = np.exp(-np.sqrt(ranks * ranks.T) / 1.5) * (1 - np.eye(len(vectors)))
    roots = np.diag(edges.sum(axis=1) ** -0.5)
    adjacency, i = roots @ edges @ roots, np.arange(1, len(vectors) + 1)
    s = np.diag(1 / adjacency.sum(axis=1))
    diffused = s @ np.linalg.inv(np.eye(len(i)) - 0.9 * adjacency) @ s @ i**-1.5
    return diffused / (1 + np.log(i)) ** 2


def reranked(order, vectors, length=64):
    first = order[:length]
    return [*first[np.argsort(-formula(vectors[first]), kind="stable")], *order[length:]]


def by_angle(query):
    return np.argsort(-VECTORS @ query)


def owners(client, name, metric="COSINE", index_type="FLAT", vectors=VECTORS):
    plain.create(client.milvus, name, 16, metric, index_type, dynamic=True)
    plain.insert(client.milvus, name, vectors, doc=[n // 24 * 12 + n % 12 for n in range(600)])
    client.milvus.query(name, limit=1, consistency_level="Strong")


def stored_state(milvus, name):
    return milvus.describe_collection(name), sorted(
        found for found in milvus.list_collections() if found.startswith(name)
    )


@pytest.mark.parametrize("metric", ["COSINE", "L2", "IP"])
def test_one_line_reranks_the_owners_own_ranking_and_stores_nothing(client, name, metric):
    vectors = (VECTORS * LENGTHS).astype("f4").astype(float)
    owners(client, name, metric, vectors=vectors)
    before = stored_state(client.milvus, name)
    costs = {
        "COSINE": cdist(QUERIES, vectors, "cosine"),
        "L2": cdist(QUERIES, vectors),
        "IP": -QUERIES @ vectors.T,
    }[metric]
    nodes = vectors if metric == "L2" else unit(vectors)
    expected = [reranked(order, nodes)[:80] for order in np.argsort(costs)]
    distances = costs if metric == "L2" else np.arccos(unit(QUERIES) @ nodes.T)

    verbs = []
    with faults.intercepted(lambda verb, send: verbs.append(verb) or send()):
        results = client.search(name, QUERIES, limit=80, rerank="spectral", output_fields=["doc"])
        local = client.snapshot(name).search(QUERIES, limit=80, rerank="local")
    assert results.ids.tolist() == local.ids.tolist() == expected
    np.testing.assert_allclose(results.distances, np.take_along_axis(distances, results.ids, 1))
    assert (np.diff(results.scores) <= 0).all()
    assert not results.certified.any()
    assert set(verbs) <= faults.READS
    assert stored_state(client.milvus, name) == before
    assert name not in client.list_collections()


def test_the_other_reads_work_and_every_write_is_refused(client, name, tmp_path):
    owners(client, name)
    assert client.search(name, QUERIES[0]).ids.tolist() == [by_angle(QUERIES[0])[:10].tolist()]
    assert client.count(name, "doc == 3") == len(client.query(name, "doc == 3")) == 2
    assert client.get(name, 7)[0]["point"].tolist() == VECTORS[7].tolist()
    assert client.describe_collection(name)["attached"] is False
    for write in (
        lambda: client.insert(name, VECTORS[0]),
        lambda: client.upsert(name, VECTORS[0], 0),
        lambda: client.update(name, 0, {"doc": [1]}),
        lambda: client.delete(name, 0),
        lambda: client.flush(name),
        lambda: client.create_partition(name, "p"),
        lambda: client.rename_collection(name, f"{name}_2"),
        lambda: client.drop_collection(name),
        lambda: admin.reindex(client, name),
    ):
        with pytest.raises(CollectionError, match="only read"):
            write()
    assert client.count(name) == 600


def test_a_collection_that_is_made_anew_is_read_anew(lite):
    owners(lite, "c")
    lite.search("c", QUERIES, rerank="spectral")
    lite.milvus.drop_collection("c")
    owners(lite, "c", "L2")
    assert lite.get_manifold("c").kind == "euclidean"


def test_candidates_set_the_length_of_the_shortlist():
    local = Snapshot.of(Sphere(n=16), VECTORS)
    found = local.search(QUERIES[0], limit=20, candidates=30, rerank="local")
    assert found.ids.tolist() == [reranked(by_angle(QUERIES[0]), VECTORS, 30)[:20]]
    with pytest.raises(InvalidInputError, match="at most 2048"):
        local.search(QUERIES[0], candidates=5000, rerank="local")


@pytest.mark.parametrize("manifold", [SPD(n=3), Hyperbolic(n=3)], ids=repr)
@pytest.mark.parametrize("count", [0, 1, 2, 100])
def test_any_manifold_and_any_number_of_rows(manifold, count):
    points = random_points(manifold, 100)
    local = Snapshot.of(manifold, points[:count])
    found = local.search(points[:3], limit=64, rerank="spectral")
    assert np.sort(found.ids).tolist() == np.sort(local.search(points[:3], limit=64).ids).tolist()
    assert np.isfinite(found.scores).all()
    assert len(local.rerank(None, [list(range(5)), []], "spectral")[0]) == min(count, 5)


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("group", [None, "doc"])
def test_pages_neither_overlap_nor_skip(client, name, is_built, group):
    owners(client, name, index_type="HNSW")
    client.milvus.flush(name)
    if is_built:
        client.build_spectral(name)
    options = {"rerank": "spectral", "group_by_field": group, "search_params": {"ef": 1}}
    pages = [client.search(name, QUERIES, limit=15, offset=n, **options) for n in range(0, 90, 15)]
    whole = client.search(name, QUERIES, limit=90, **options)
    assert np.hstack([page.ids for page in pages]).tolist() == whole.ids.tolist()


def test_a_build_serves_the_queries_whose_seeds_it_knows(client, name):
    is_new = np.arange(600) % 12 == 0
    plain.create(client.milvus, name, 16, "COSINE")
    plain.insert(client.milvus, name, VECTORS[~is_new], np.flatnonzero(~is_new).tolist())
    client.build_spectral(name)
    queries = VECTORS
    built = client.search(name, queries, rerank="spectral")
    plain.insert(client.milvus, name, VECTORS[is_new], np.flatnonzero(is_new).tolist())

    seeds = np.argsort(-queries @ VECTORS.T)[:, :30]
    unknown = is_new[seeds].sum(axis=1)
    assert {0, 6, 7} <= set(unknown)
    for ranked in (
        lambda by: client.search(name, queries, rerank=by),
        lambda by: client.rerank(name, queries, seeds, by, limit=10),
    ):
        is_local = np.isclose(ranked("spectral").scores, ranked("local").scores).all(axis=1)
        assert is_local.tolist() == (unknown > 6).tolist()
    found = client.search(name, queries, rerank="spectral")
    assert found.ids[unknown == 0].tolist() == built.ids[unknown == 0].tolist()


def test_a_lost_build_fails_only_the_rankings_that_need_it(lite, lite_uri, tmp_path, caplog):
    owners(lite, "c")
    lite.build_spectral("c")
    (table,) = set(lite.milvus.list_collections()) - {"c"}
    lite.milvus.drop_collection(table)
    with (
        ManifoldClient(lite_uri, cache_dir=tmp_path / "empty") as new,
        caplog.at_level(logging.WARNING),
    ):
        for _ in range(2):
            found = new.search("c", QUERIES, rerank="spectral")
            assert found.ids.tolist() == new.search("c", QUERIES, rerank="local").ids.tolist()
        with pytest.raises(Exception, match="build is gone"):
            new.search("c", QUERIES, rerank="fsr")
    assert caplog.text.count("is ranked without its build") == 1


@pytest.mark.parametrize("group", [None, "doc"])
@pytest.mark.parametrize("has_queries", [False, True])
@pytest.mark.parametrize("by", ["local", "spectral"])
def test_a_hit_that_only_a_keyword_explains_keeps_its_place(by, has_queries, group):
    local = Snapshot.of(
        Sphere(n=16), VECTORS, metadata={"doc": np.arange(600) // 24 * 12 + np.arange(600) % 12}
    )
    local.build_spectral()
    given = [[*order[:2], order[-1], *order[2:63]] for order in map(by_angle, QUERIES)]
    found = local.rerank(QUERIES if has_queries else None, given, by, group_by_field=group)
    for ids, hits in zip(given, found.ids, strict=True):
        assert ids[2] in hits[:3]
    assert any(ids[:10] != hits[:10].tolist() for ids, hits in zip(given, found.ids, strict=True))


def test_a_document_is_scored_by_all_its_chunks_and_shown_by_its_best(client, name):
    owners(client, name)
    order = by_angle(QUERIES[0])[:64]
    scores, documents = formula(VECTORS[order]), order // 24 * 12 + order % 12
    best = np.argsort(-np.bincount(documents, scores))[:10]
    expected = [order[np.argmax(scores * (documents == document))] for document in best]
    hits = client.milvus.search(name, QUERIES[:1], limit=64)
    for found in (
        client.search(name, QUERIES[0], rerank="spectral", group_by_field="doc"),
        client.rerank(name, QUERIES[0], hits, "spectral", group_by_field="doc", limit=10),
    ):
        assert found.ids.tolist() == [expected]
        assert [hit["entity"]["doc"] for hit in found[0]] == best.tolist()

    nearest = client.rerank(name, QUERIES[0], order[::-1], group_by_field="doc", limit=10)
    assert (
        nearest.ids.tolist() == client.search(name, QUERIES[0], group_by_field="doc").ids.tolist()
    )
    with pytest.raises(InvalidInputError, match="no row has the key"):
        client.rerank(name, None, hits, "spectral", group_by_field="document")


@pytest.mark.parametrize("given", [{0: [5, 6]}, [{5: 0.9, 6: 0.1}]])
def test_a_dict_of_candidates_is_not_read_as_its_keys(given):
    with pytest.raises(InvalidInputError):
        Snapshot.of(Sphere(n=16), VECTORS).rerank(QUERIES[:1], given)


def test_a_first_build_keeps_the_tenants_of_a_partition_key_apart(lite):
    lite.create_collection("c", Sphere(n=16), fields={"tenant": int}, partition_key="tenant")
    lite.insert("c", VECTORS, range(600), {"tenant": np.arange(600) // 200})
    assert lite.snapshot("c").build_spectral()["graphs"] == lite.build_spectral("c")["graphs"] == 3
    lite.insert("c", VECTORS[0], 600, {"tenant": [77]})
    assert lite.describe_collection("c")["spectral"]["staleness"] == pytest.approx(1 / 601)
    assert lite.build_spectral("c", partition_by=None)["graphs"] == 1
    assert lite.build_spectral("c")["graphs"] == 1
