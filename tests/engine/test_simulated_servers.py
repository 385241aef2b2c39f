"""The paths that depend on a server's version, against the simulation in ``tests/proxy.py``."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from manifold_milvus import (
    SPD,
    AccessDeniedError,
    InvalidInputError,
    ManifoldClient,
    StoreError,
    admin,
    cli,
)
from manifold_milvus.cli.options import Session
from manifold_milvus.engine.server import ServerEngine
from manifold_milvus.schema import METADATA, MISPLACED_PROPERTY
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.layout import STAMP
from tests import faults, oracles, proxy
from tests.oracles import assert_brute_force

POINTS, QUERIES = np.split(oracles.covariances(1230), [1200])
DISTANCES = oracles.spd(QUERIES, POINTS)


def fill(client, rows=1200, **options):
    client.create_collection("c", SPD(n=3), POINTS, **options)
    client.insert("c", POINTS[:rows], range(rows))


def statuses(report):
    return {line["check"]: line["status"] for line in report["checks"]}


@pytest.mark.parametrize(
    "version", ["v2.4.23", "v2.5.14", "2.6.12", "3.0.5", "master-20260330-31a01c8", proxy.HOSTED]
)
def test_the_life_cycle_passes(simulated, version):
    free_plan = {"most_queries": 10, "most_hits": 1024, "most_collections": 5}
    _, client = simulated(version, **(free_plan if version == proxy.HOSTED else {}))
    report = admin.check(client)
    assert report["ok"], report["checks"]
    lacking = {
        "v2.4.23": ["optional fields"],
        "v2.5.14": ["reindex with an alias"],
        proxy.HOSTED: ["proof"],
    }.get(version, [])
    assert [check for check, status in statuses(report).items() if status != "ok"] == lacking
    assert client.milvus.list_collections() == []


def test_a_hosted_service_proves_nothing_and_keeps_within_its_plan(simulated):
    _, client = simulated(proxy.HOSTED, most_queries=10, most_hits=1024)
    fill(client)
    assert_brute_force(client.search("c", QUERIES), DISTANCES, 10, certified=False)
    assert [row["id"] for row in client.query("c", output_fields=["id"])] == list(range(1200))


def test_lower_quotas_are_learnt_from_refusals(simulated):
    _, client = simulated("2.6.12", most_queries=7, most_hits=100)
    fill(client, 300)
    assert_brute_force(client.search("c", QUERIES, limit=120), DISTANCES[:, :300], 120)
    assert [row["id"] for row in client.query("c", output_fields=["id"])] == list(range(300))


def test_requests_that_are_refused_at_once_all_learn_the_quota(simulated):
    server, client = simulated("2.6.12", most_queries=7)
    fill(client, 300)
    together = threading.Barrier(4)

    def hook(verb, send):
        if verb == "Search" and len(server.requests["Search"]) == 0:
            together.wait(10)
        return send()

    with faults.intercepted(hook), ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: client.search("c", QUERIES), range(4)):
            assert_brute_force(found, DISTANCES[:, :300], 10)


@pytest.mark.parametrize("version", ["2.6.11", "3.0.5"])
def test_a_reindex_keeps_grants_and_the_properties_that_can_be_set(simulated, version):
    server, client = simulated(version)
    fill(client, 50)
    client.milvus.alter_collection_properties("c", {"team": "eeg"})
    server.grants["c"] = grants = {("analyst", "Search"), ("loader", "Insert")}
    admin.reindex(client, "c")
    assert server.grants["c"] == grants
    assert client.milvus.describe_collection("c")["properties"]["team"] == "eeg"


def test_a_quantised_autoindex_is_refined_and_proves_nothing(simulated):
    server, client = simulated("2.6.10")
    fill(client, 50, index_type="AUTOINDEX")
    assert not client.search("c", QUERIES).certified.any()
    params = {pair.key: pair.value for pair in server.requests["Search"][0].search_params}
    assert json.loads(params["params"])["refine_k"] >= 8


@pytest.mark.parametrize("version", ["v2.4.23", "v2.5.0", "3.0.5", "milvus_lite-3.2.2"])
def test_text_that_a_server_would_misread_is_found(simulated, version):
    _, client = simulated(version)
    ids = ["\U00020bb7", *map(str, range(40))]
    client.create_collection("c", SPD(n=3), id_type=str)
    client.insert("c", POINTS[:41], ids, {"name": ids})
    assert [row["id"] for row in client.get("c", ids)] == ids
    assert client.count("c", "name not in {two}", filter_params={"two": ids[:2]}) == 39
    assert client.count("c", "name like {p}", filter_params={"p": f"%{ids[0]}"}) == 1
    with pytest.raises(InvalidInputError, match="rename it"):
        client.count("c", "$meta[{key}] == 1", filter_params={"key": ids[0]})
    assert client.delete("c", ids[0]) == {"delete_count": 1}
    assert client.count("c") == 40


def test_creating_and_inserting_need_no_rename_and_no_delete(simulated):
    server, client = simulated("v2.5.15")
    server.denied = {"RenameCollection", "Upsert", "Delete"}
    client.create_collection("c", SPD(n=3))
    client.insert("c", POINTS[:5])
    assert client.count("c") == 5
    with pytest.raises(AccessDeniedError, match="RenameCollection"):
        admin.reindex(client, "c")
    assert client.milvus.list_collections() == ["c"]


def test_a_flush_waits_out_the_rate_limit(simulated):
    server, client = simulated("2.6.12")
    fill(client, 5)
    server.flush_seconds = 0.5
    client.flush("c")
    client.flush("c")
    assert len(server.requests["Flush"]) > 2


def test_a_reader_that_has_not_written_has_a_bounded_lag(simulated, monkeypatch):
    monkeypatch.setattr("manifold_milvus.engine.sessions._SESSION_SECONDS", float("inf"))
    server, client = simulated("2.6.12")
    fill(client, 5)
    client.count("c")
    client.count("c")
    monkeypatch.setattr("manifold_milvus.engine.sessions._SESSION_SECONDS", 0)
    client.count("c")
    levels = [request.consistency_level for request in server.requests["Query"][-2:]]
    assert list(map(proxy.common_pb2.ConsistencyLevel.Name, levels)) == ["Session", "Bounded"]


def test_check_names_each_missing_privilege(simulated, capsys):
    server, client = simulated("3.0.5")
    server.denied = {"CreatePartition", "CreateAlias"}
    assert cli.main(["check", "--uri", server.uri, "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["missing_privileges"] == ["CreateAlias", "CreatePartition"]
    assert (statuses(report)["partitions"], statuses(report)["search"]) == ("denied", "ok")
    assert client.milvus.list_collections() == []


def test_the_token_is_sent_and_never_printed(simulated, monkeypatch, capsys):
    server, _ = simulated("3.0.5")
    monkeypatch.setenv("MILVUS_TOKEN", "user:hunter2")
    with Session(server.uri).open() as client:
        assert client.milvus._config.token == "user:hunter2"
    assert cli.main(["describe", "user:hunter2", "--uri", server.uri]) == 1
    assert "hunter2" not in capsys.readouterr().err


def test_lite_in_another_process_passes_too(simulated):
    _, client = simulated("milvus_lite-3.2.2")
    report = admin.check(client)
    assert report["ok"], report["checks"]


@pytest.mark.parametrize("level", ["Strong", "Session", "Bounded", "Eventually"])
@pytest.mark.parametrize("version", ["v2.4.23", "v2.5.0", "3.0.5"])
def test_a_scan_finds_the_rows_of_every_writer(simulated, version, level):
    server, client = simulated(version)
    fill(client, 30)
    with ManifoldClient(server.uri.replace("127.0.0.1", "localhost")) as other:
        other.insert("c", POINTS[30:60], range(30, 60))
    rows = client.query("c", output_fields=["id"], consistency_level=level)
    assert [row["id"] for row in rows] == list(range(60))


@pytest.mark.parametrize("version", ["v2.5.0", "2.6.15"])
def test_a_negated_list_spares_its_rows(simulated, version):
    _, client = simulated(version)
    client.create_collection("c", SPD(n=3))
    client.insert("c", POINTS[:20], range(20), {"n": [n % 4 for n in range(20)]})
    assert set(client.search("c", QUERIES[0], "n not in [1, 2]").ids[0] % 4) == {0, 3}
    assert client.delete("c", filter="n not in [1, 2]") == {"delete_count": 10}
    assert {row["n"] for row in client.query("c")} == {1, 2}


def test_a_reindex_keeps_the_aliases_that_it_has_moved(simulated):
    _, client = simulated("2.6.12")
    fill(client, 20)
    client.milvus.create_alias("c", "live")
    admin.reindex(client, "c")
    assert client.count("live") == 20


@pytest.mark.parametrize(
    ("act", "verb"), [(admin.reindex, "AlterAlias"), (ManifoldClient.drop_collection, "DropAlias")]
)
def test_an_alias_may_move_while_the_others_are_dealt_with(simulated, act, verb):
    _, client = simulated("2.6.12")
    fill(client, 20)
    client.create_collection("new", SPD(n=3))
    for alias in ("a", "b"):
        client.milvus.create_alias("c", alias)
    with faults.after_first(verb, lambda: client.milvus.alter_alias("new", "b")):
        act(client, "c")
    assert client.milvus.describe_collection("b")["collection_name"] == "new"


def test_a_drop_leaves_an_alias_that_has_moved_away(simulated):
    _, client = simulated("2.6.12")
    fill(client, 20)
    client.create_collection("old", SPD(n=3))
    client.milvus.create_alias("old", "live")
    client.count("live")
    client.milvus.alter_alias("c", "live")
    client.drop_collection("old")
    assert client.count("live") == 20


@pytest.mark.parametrize("has_roles", [False, True])
def test_a_hosted_service_is_reindexed_on_any_plan(simulated, has_roles):
    server, client = simulated(proxy.HOSTED)
    fill(client, 20)
    server.has_roles, server.grants["c"] = has_roles, {("analyst", "Search")}
    assert admin.reindex(client, "c")["count"] == 20
    assert bool(server.grants["c"]) == has_roles


def test_the_release_that_loses_renamed_collections_renames_none(simulated):
    _, client = simulated("v2.5.14")
    fill(client, 20)
    for rename in (lambda: admin.reindex(client, "c"), lambda: client.rename_collection("c", "d")):
        with pytest.raises(InvalidInputError, match="upgrade Milvus"):
            rename()
    assert (client.milvus.list_collections(), client.count("c")) == (["c"], 20)


@pytest.mark.parametrize("key", ["iso", "interval", "threshold", "ISO"])
def test_a_key_may_be_a_newer_servers_keyword(simulated, key):
    _, client = simulated("3.0.5")
    client.create_collection("c", SPD(n=3))
    client.insert("c", POINTS[:4], range(4), {key: [100, 200, 400, 800]})
    assert client.count("c", f"{key} > 200") == 2


def test_an_optional_field_is_filtered_before_null_tests_came(simulated):
    _, client = simulated("v2.5.3")
    client.create_collection("c", SPD(n=3), fields={"price": float | None})
    client.insert("c", POINTS[:3], range(3), {"price": [1.0, 2.0, None]})
    assert (client.count("c", "price != 1"), client.count("c", "exists price")) == (1, 2)
    with pytest.raises(InvalidInputError, match="cannot use the filter"):
        client.count("c", "price is null")


def test_a_write_follows_a_failover(simulated):
    server, client = simulated("2.6.12")
    fill(client, 5)
    server.is_demoted = True
    client.insert("c", POINTS[5:9])
    assert client.count("c") == 9


def test_an_insert_whose_reply_is_lost_is_repeated_as_an_upsert(simulated):
    server, client = simulated("2.6.12")
    fill(client, 5)
    server.lose_reply = "Insert"
    client.insert("c", POINTS[5:9])
    assert [len(server.requests[verb]) for verb in ("Insert", "Upsert")] == [1, 2]
    assert client.count("c") == 9


def test_a_collection_with_isolated_tenants_is_attached_and_detached(simulated):
    _, client = simulated("2.6.12")
    isolated = {proxy.ISOLATION: "true"}
    client.milvus.create_collection("c", dimension=4, properties=isolated)
    assert client.attach("c")["attached"]
    client.detach("c")
    properties = client.milvus.describe_collection("c")["properties"]
    assert {key: value for key, value in properties.items() if value} == isolated


def test_a_delete_that_the_server_misreads_removes_nothing(simulated):
    server, client = simulated("3.0.5")
    client.create_collection("c", SPD(n=3))
    client.insert("c", POINTS[:20], range(20), {"n": range(20)})
    server.misread = lambda text: text.replace("n < 5", "n < 6")
    with pytest.raises(StoreError, match="1 rows that do not pass"):
        client.delete("c", filter="n < 5")
    assert client.count("c") == 20
    assert server.requests["Delete"] == []


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
def test_a_scan_that_lacks_a_hit_of_the_search_proves_nothing(simulated, cache_bytes):
    server, client = simulated("3.0.5", most_hits=16)
    fill(client, 100)
    hidden = int(DISTANCES[0, :100].argmin())
    server.misread = lambda text: f"({text or 'id >= 0'}) and id != {hidden}"
    with (
        ManifoldClient(server.uri, cache_bytes=cache_bytes) as reader,
        pytest.raises(StoreError, match="nothing can be proved"),
    ):
        reader.search("c", QUERIES[0], limit=30)


def test_check_notices_scans_and_negations_that_go_wrong(simulated):
    server, client = simulated("3.0.5")
    server.misread = lambda text: text.replace("not (id in [1,2])", "id >= 0")
    assert statuses(admin.check(client))["filters"] == "failed"
    answer = server.Query

    def empty_when_bounded(request):
        if request.consistency_level == proxy.common_pb2.Bounded and not request.expr:
            request.expr = "id < 0"
        return answer(request)

    server.Query = empty_when_bounded
    assert statuses(admin.check(client))["scans"] == "failed"


@pytest.mark.parametrize("version", ["v2.4.23", "v2.5.14"])
def test_a_scan_in_pages_passes_over_no_id(tmp_path, monkeypatch, version):
    ids = [
        *range(-9, 40),
        *range(45, 70, 2),
        *range(1000, 1030),
        2**62,
        *range(2**63 - 20, 2**63 - 1),
    ]
    monkeypatch.setattr(ServerEngine, "_rows_per_reply", lambda *_: 8)
    monkeypatch.setattr(ServerEngine, "_likely_rows_per_reply", lambda *_: 8)
    with (
        proxy.pretending(tmp_path / "a", version) as server,
        ManifoldClient(server.uri) as client,
    ):
        client.create_collection("c", SPD(n=3))
        client.insert("c", [POINTS[0]] * len(ids), ids)
        assert [row["id"] for row in client.query("c", output_fields=["id"])] == ids
        assert sum("id > " in request.expr for request in server.requests["Query"]) > 10


def test_an_upgraded_collection_finds_a_tenant_whose_name_needs_an_escape(simulated):
    _, client = simulated("v2.5.10")
    client.create_collection("c", SPD(n=3), fields={"tenant": str}, partition_key="tenant")
    client.milvus.alter_collection_properties("c", {MISPLACED_PROPERTY: "true"})
    client.catalog.forget("c")
    client.insert("c", POINTS[:30], range(30), {"tenant": ["\U00020bb7", "a", "b"] * 10})
    assert client.count("c", 'tenant in ["\U00020bb7", "a"]') == 20


def test_a_reindex_copies_again_what_a_lagging_replica_gave_it(simulated, monkeypatch):
    _, client = simulated("2.6.12")
    fill(client, 30)
    client.update("c", 3, {"version": ["new"]})
    real, lags = Collection.fetch, [True]

    def fetch(collection, ids, *arguments, **options):
        rows = real(collection, ids, *arguments, **options)
        if collection.name == "c" and collection.lock and lags:
            lags.pop()
            rows[METADATA][3] = {"version": "old"}
            rows[STAMP] = rows[STAMP] - (rows["id"] == 3)
        return rows

    monkeypatch.setattr(Collection, "fetch", fetch)
    admin.reindex(client, "c")
    assert not lags
    assert client.get("c", 3, ["version"]) == [{"id": 3, "version": "new"}]


def test_the_largest_id_is_not_passed_over_in_silence(simulated):
    server, client = simulated("2.6.12")
    fill(client, 5)
    client.insert("c", POINTS[5], 2**63 - 1)
    query, search = server.Query, server.Search

    def without_it(request):
        if "count(*)" not in request.output_fields:
            request.expr = f"({request.expr or 'id >= 0'}) and id < 9"
        return query(request)

    server.Query = without_it
    server.Search = lambda request: setattr(request, "dsl", "id < 0") or search(request)
    with pytest.raises(StoreError, match="does not return its row"):
        client.query("c", output_fields=["id"])


def test_lite_in_another_process_passes_no_value_that_a_filter_excludes(simulated):
    _, client = simulated("milvus_lite-3.2.2")
    client.create_collection("c", SPD(n=3))
    client.insert("c", POINTS[:4], range(4), {"n": [0, 1, 2, 0], "flag": [True, False] * 2})
    for text, ids in {"n != 0": [1, 2], "n not in [1, 2]": [0, 3], "flag != true": [1, 3]}.items():
        assert [row["id"] for row in client.query("c", text)] == ids


@pytest.mark.parametrize("version", ["milvus_lite-3.2.2", "2.6.12"])
def test_a_count_keeps_to_its_partitions(simulated, version):
    _, client = simulated(version)
    client.create_collection("c", SPD(n=3))
    client.create_partition("c", "few")
    client.insert("c", oracles.covariances(10), range(-2, 8))
    client.insert("c", oracles.covariances(3), range(8, 11), partition_name="few")
    assert (client.count("c", partition_names=["few"]), client.count("c")) == (3, 13)
    assert admin.verify(client, "c")["ok"]


def test_numbers_come_with_the_hits_of_a_long_shortlist(simulated):
    server, client = simulated("2.6.12")
    client.create_collection("c", SPD(n=3), POINTS, fields={"label": int})
    client.insert("c", POINTS, range(len(POINTS)), {"label": np.arange(len(POINTS)) % 7})
    client.search("c", QUERIES, candidates=400)  # which caches the points
    server.requests["Query"].clear()
    results = client.search("c", QUERIES, output_fields=["label"], candidates=400)
    assert all(hit["entity"] == {"label": hit["id"] % 7} for hits in results for hit in hits)
    assert not any("label" in request.output_fields for request in server.requests["Query"])


def test_many_ids_are_looked_up_in_two_halves(simulated):
    server, client = simulated("2.6.12")
    client.create_collection("c", SPD(n=3))
    client.insert("c", [POINTS[0]] * 3000, range(0, 6000, 2))
    server.requests["Query"].clear()
    rows = client.get("c", range(5998, -1, -2), ["point"])
    assert [row["id"] for row in rows] == list(range(5998, -1, -2))
    assert [request.expr.count(",") + 1 for request in server.requests["Query"]] == [1500, 1500]


def test_an_import_ends_with_one_flush(simulated, tmp_path):
    server, client = simulated("2.6.12")
    np.save(path := tmp_path / "points.npy", np.random.default_rng(0).normal(size=(12_000, 2)))
    admin.import_files(client, "c", [path], "euclidean")
    assert len(server.requests["Flush"]) == 1
