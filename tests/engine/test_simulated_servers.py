"""The paths that depend on a server's version, against the simulation in ``tests/proxy.py``."""

import json
from contextlib import ExitStack

import numpy as np
import pytest

from manifold_milvus import SPD, AccessDeniedError, ManifoldClient, admin, cli
from tests import oracles, proxy
from tests.oracles import assert_brute_force

POINTS, QUERIES = np.split(oracles.covariances(1230), [1200])
DISTANCES = oracles.spd(QUERIES, POINTS)


@pytest.fixture
def simulated(tmp_path):
    with ExitStack() as stack:

        def start(version, **limits):
            server = stack.enter_context(proxy.pretending(tmp_path / "served", version, **limits))
            return server, stack.enter_context(ManifoldClient(server.uri))

        yield start


def fill(client, rows=1200, **options):
    client.create_collection("c", SPD(n=3), POINTS, **options)
    client.insert("c", POINTS[:rows], range(rows))


def statuses(report):
    return {line["check"]: line["status"] for line in report["checks"]}


@pytest.mark.parametrize("version", ["v2.4.23", "v2.5.14", "2.6.12", "3.0.5", proxy.HOSTED])
def test_the_life_cycle_passes(simulated, version):
    free_plan = {"most_queries": 10, "most_hits": 1024, "most_collections": 5}
    _, client = simulated(version, **(free_plan if version == proxy.HOSTED else {}))
    report = admin.check(client)
    assert report["ok"], report["checks"]
    lacking = {"v2.4.23": ["optional fields"], proxy.HOSTED: ["proof"]}.get(version, [])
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


def test_ids_travel_in_templates(simulated):
    server, client = simulated("v2.5.0")
    ids = ["\U00020bb7", *map(str, range(40))]
    client.create_collection("c", SPD(n=3), id_type=str)
    client.insert("c", POINTS[:41], ids)
    assert [row["id"] for row in client.get("c", ids)] == ids
    assert client.delete("c", ids[0]) == {"delete_count": 1}
    assert client.count("c") == 40
    assert max(len(request.expr) for request in server.requests["Query"]) < 20


def test_creating_and_inserting_need_no_rename_and_no_delete(simulated):
    server, client = simulated("v2.5.14")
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
    server, client = simulated("2.6.12")
    fill(client, 5)
    client.count("c")
    client.count("c")
    monkeypatch.setattr("manifold_milvus.engine.server._SESSION_SECONDS", 0)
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
    with cli.options.connect(server.uri, None, 5) as client:
        assert client.milvus._config.token == "user:hunter2"
    assert cli.main(["describe", "user:hunter2", "--uri", server.uri]) == 1
    assert "hunter2" not in capsys.readouterr().err


def test_lite_in_another_process_passes_too(simulated):
    _, client = simulated("milvus_lite-3.2.2")
    report = admin.check(client)
    assert report["ok"], report["checks"]


def test_a_scan_in_ranges_passes_over_no_id(tmp_path, monkeypatch):
    ids = [
        *range(-9, 40),
        *range(45, 70, 2),
        *range(1000, 1030),
        2**62,
        *range(2**63 - 20, 2**63 - 1),
    ]
    monkeypatch.setattr("manifold_milvus.engine.server.MOST_ROWS", 8)
    with (
        proxy.pretending(tmp_path / "a", "v2.5.14") as server,
        ManifoldClient(server.uri) as client,
    ):
        client.create_collection("c", SPD(n=3))
        client.insert("c", [POINTS[0]] * len(ids), ids)
        assert [row["id"] for row in client.query("c", output_fields=["id"])] == ids
        assert any("<=" in request.expr for request in server.requests["Query"])
