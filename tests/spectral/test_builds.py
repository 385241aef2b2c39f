"""A build's life: its settings, its staleness, its trials and its end."""

import json

import numpy as np
import pytest

from manifold_milvus import (
    CollectionError,
    Euclidean,
    InvalidInputError,
    ManifoldClient,
    Snapshot,
    Sphere,
    admin,
    cli,
)
from tests.spectral.test_attached import VECTORS, make, make_plain, rows_of
from tests.spectral.test_client import OUTER, POINTS, fill, rings

ASKED = rings(40, 5)
SAME_RING = [np.flatnonzero(query % 2 == OUTER).tolist() for query in range(40)]


def settings_of(report):
    return report["partition_by"], report["alpha"], report["neighbours"], report["rank"]


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_rebuild_keeps_what_was_given_and_waits_until_it_is_due(lite, in_memory):
    fill(lite, "c")
    local = lite.snapshot("c")

    def build(**options):
        local.refresh()
        return local.build_spectral(**options) if in_memory else lite.build_spectral("c", **options)

    assert build(partition_by="outer", alpha=0.9, neighbours=7, rank=8, if_stale=0.1)["rebuilt"]
    assert settings_of(build(rank=9)) == ("outer", 0.9, 7, 9)
    lite.insert("c", 1.01 * POINTS[:30:2], range(400, 415), {"outer": [0] * 15})
    waiting = build(if_stale=0.1)
    assert (waiting["rebuilt"], waiting["rows"], waiting["rows_added"]) == (False, 400, 15)
    assert build(if_stale=0.1, rank=10)["rows"] == 415
    lite.delete("c", range(1, 60, 2))  # 7% of the rows, and 15% of one tenant's
    assert settings_of(due := build(if_stale=0.1)) == ("outer", 0.9, 7, 10)
    assert (due["rebuilt"], due["rows"], due["staleness"]) == (True, 385, 0)
    assert settings_of(build(partition_by=None, alpha=None)) == (None, 0.99, 7, 10)
    with pytest.raises(InvalidInputError, match="if_stale"):
        build(if_stale=10)


def test_the_command_rebuilds_on_a_schedule(lite, lite_uri, capsys):
    fill(lite, "c")

    def build(*options):
        assert cli.main(["build-spectral", "c", "--uri", lite_uri, "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    assert build("--partition-by", "outer", "--if-stale", "0.1")["rebuilt"]
    assert not build("--if-stale", "0.1")["rebuilt"]
    assert build()["partition_by"] == "outer"
    assert build("--reset", "partition-by")["partition_by"] is None


def test_a_new_client_sees_vectors_that_were_replaced_and_names_their_tenant(lite, lite_uri):
    tenants = ["small" if row < 20 else "large" for row in range(300)]
    make_plain(lite.milvus, VECTORS, tenant=tenants)
    lite.attach("c")
    lite.build_spectral("c", partition_by="tenant", rank=4)
    lite.milvus.upsert("c", rows_of(range(20), 2 * VECTORS, tenant=tenants))
    with ManifoldClient(lite_uri) as new:
        state = new.describe_collection("c")["spectral"]
    assert (state["rows_replaced"], state["staleness"], state["stalest_tenant"]) == (20, 1, "small")


def test_replaced_vectors_are_counted_from_a_sample(lite, rng):
    vectors = rng.normal(size=(4000, 3)).astype("f4")
    make_plain(lite.milvus, vectors)
    lite.attach("c")
    lite.build_spectral("c", rank=2, alpha=0.5)
    lite.milvus.upsert("c", rows_of(range(1000), 2 * vectors))
    assert lite.describe_collection("c")["spectral"]["staleness"] == pytest.approx(0.25, abs=0.04)


def test_evaluate_judges_by_the_users_queries_and_says_what_it_cannot_know(lite, rng):
    fill(lite, "c")
    lite.build_spectral("c")
    assert "cannot be told" in admin.evaluate(lite, "c", queries=3)["recommendation"]

    report = admin.evaluate(lite, "c", queries=3, data=ASKED, relevant=SAME_RING, limit=150)
    found = report["relevance"]
    assert found["spectral"] == pytest.approx({"ndcg": 100, "recall": 75, "mrr": 100})
    assert 0 < found["interval"]["ndcg"][0] < 100 - found["plain"]["ndcg"]
    assert report["recommendation"].startswith("Switch spectral ranking on")

    nearest = lite.search("c", ASKED, limit=3).ids
    found = admin.evaluate(lite, "c", queries=3, data=ASKED, relevant=nearest)["relevance"]
    assert (found["plain"]["ndcg"], found["helps"]) == (pytest.approx(100), False)


@pytest.mark.parametrize("form", ["list.json", "object.json", "pairs.csv"])
def test_judged_queries_may_be_files(lite, lite_uri, tmp_path, capsys, form):
    fill(lite, "c")
    np.save(queries := tmp_path / "queries.npy", ASKED)
    pairs = [f"{query},{id_}" for query, ids in enumerate(SAME_RING) for id_ in ids]
    texts = {
        "list.json": json.dumps(SAME_RING),
        "object.json": json.dumps(dict(reversed(list(enumerate(SAME_RING))))),
        "pairs.csv": "\r\n".join(["query,id", *reversed(pairs)]),
    }
    (relevant := tmp_path / form).write_text(texts[form], "utf-8-sig")
    options = ["--uri", lite_uri, "--data", str(queries), "--relevant", str(relevant), "--json"]
    assert cli.main(["build-spectral", "c", *options]) == 0
    assert json.loads(capsys.readouterr().out)["relevance"]["queries"] == 40
    assert cli.main(["evaluate", "c", "-k", "150", "--queries", "3", *options]) == 0
    expected = admin.evaluate(lite, "c", queries=3, data=ASKED, relevant=SAME_RING, limit=150)
    found = json.loads(capsys.readouterr().out)["relevance"]
    assert found["interval"] == expected["relevance"]["interval"]


def test_tuning_reports_no_gain_that_it_owes_to_its_own_choice(rng):
    """Relevance is random here, so whichever setting looks best on some queries is no better."""
    points, queries = np.split(rng.normal(size=(500, 8)), [400])
    local = Snapshot.of(Euclidean(n=8), points)
    relevant = [rng.choice(ids, 8, replace=False) for ids in local.search(queries, limit=30).ids]
    report = local.build_spectral(data=queries, relevant=relevant)
    assert report["relevance"]["gain"]["ndcg"] < 1
    assert not report["relevance"]["helps"]


def test_tuning_finds_a_better_graph_and_a_rebuild_keeps_it(rng):
    """Classes of six lie on lines that pass close by each other, which ten neighbours join."""
    labels = np.arange(600) // 6
    points = np.column_stack([labels % 10 * 7.5 + np.arange(600) % 6, labels // 10 * 2.2])
    local = Snapshot.of(Euclidean(n=2), points + 0.01 * rng.normal(size=(600, 2)))
    relevant = [np.flatnonzero(labels == label) for label in labels[::6]]
    tuned = local.build_spectral(data=points[::6] + 0.1, relevant=relevant)
    assert tuned["neighbours"] == 5
    assert tuned["relevance"]["helps"]
    assert settings_of(local.build_spectral()) == settings_of(tuned)


def test_attaching_another_field_does_not_discard_a_build(lite):
    make(lite.milvus, "c", "L2", second_vector=True)
    lite.attach("c", vector_field="embedding")
    lite.build_spectral("c", rank=4)
    with pytest.raises(CollectionError, match="detach it first"):
        lite.attach("c", vector_field="other")
    assert lite.describe_collection("c")["spectral"]["rank"] == 4


def test_a_reindex_to_another_manifold_builds_again(lite):
    fill(lite, "c")
    assert lite.build_spectral("c", rank=8)["components"] == 2
    rebuilt = admin.reindex(lite, "c", Sphere(n=2))["spectral"]
    assert (rebuilt["components"], rebuilt["rank"]) == (1, 8)


def test_the_build_and_cache_of_a_dropped_collection_go_with_the_next_build(lite_uri, tmp_path):
    with ManifoldClient(lite_uri, cache_dir=tmp_path / "cache") as client:
        for name in ("dropped", "renamed", "kept"):
            make(client.milvus, name, "L2")
            client.attach(name)
            client.build_spectral(name, rank=4)
        client.milvus.drop_collection("dropped")
        client.milvus.rename_collection("renamed", "moved")
        client.build_spectral("kept", if_stale=0.5)
        assert len(client.milvus.list_collections()) == 4
        assert len(list(tmp_path.glob("cache/*"))) == 2
        assert admin.verify(client, "moved")["ok"]


def test_merged_tenants_are_stale(lite):
    fill(lite, "c")
    lite.build_spectral("c", partition_by="outer")
    moved = np.flatnonzero(OUTER == 0).tolist()
    lite.update("c", moved, {"outer": [1] * len(moved)})
    assert lite.describe_collection("c")["spectral"]["staleness"] >= 0.5


def test_a_scheduled_rebuild_replaces_a_build_that_is_gone(lite):
    fill(lite, "c")
    lite.build_spectral("c")
    (table,) = set(lite.milvus.list_collections()) - {"c"}
    lite.milvus.drop_collection(table)
    assert lite.build_spectral("c", if_stale=0.1)["rebuilt"]


def test_a_copy_with_the_originals_properties_leaves_its_build_alone(lite):
    make(lite.milvus, "original", "L2")
    make(lite.milvus, "copy", "L2")
    lite.attach("original")
    lite.build_spectral("original")
    properties = lite.milvus.describe_collection("original")["properties"]
    lite.milvus.alter_collection_properties("copy", properties)
    lite.build_spectral("copy")
    assert admin.verify(lite, "original")["ok"]
    assert admin.verify(lite, "copy")["ok"]
