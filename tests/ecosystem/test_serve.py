import asyncio
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient

from manifold_milvus import HPD, SPD, AsyncManifoldClient, Euclidean, ManifoldClient, cli, telemetry
from manifold_milvus.errors import UnreachableError
from manifold_milvus.serve import create_app
from manifold_milvus.serve.batching import Batcher
from manifold_milvus.serve.replies import reply
from manifold_milvus.testing import random_points
from tests import faults, oracles

POINTS, QUERIES = np.split(oracles.covariances(72), [40])
NEAREST = oracles.spd(QUERIES, POINTS).argsort()
QUERY = {"data": QUERIES[0].tolist()}
JSON = {"Content-Type": "application/json"}
SHARED_LIST = {"filter": ["id in {x}"] * 100, "filter_params": {"x": list(range(9000))}}


def wait_until_ready(http):
    for _ in range(1200):
        with suppress(httpx.TransportError):
            if http.get("/ready").status_code == 200:
                return
        time.sleep(0.1)
    pytest.fail("the service never became ready")


def fill(uri, name="c"):
    with ManifoldClient(uri) as client:
        client.create_collection(name, SPD(n=3))
        client.insert(name, POINTS, range(40), {"label": ["rest"] * 40})


@contextmanager
def serving(uri, **options):
    with TestClient(create_app(uri, **options), "http://localhost") as http:
        wait_until_ready(http)
        yield http


@pytest.fixture
def http(lite_uri):
    fill(lite_uri)
    with serving(lite_uri) as opened:
        yield opened


def test_every_verb(uri, name):
    fill(uri, name)
    with serving(uri, allow_writes=True, collections=[name]) as http:

        def post(verb, **body):
            reply = http.post(f"/collections/{name}/{verb}", json=body)
            assert reply.status_code == 200, reply.text
            return reply.json()

        hit = {"id": 3, "distance": 0, "entity": {"label": "rest"}}
        found = post("search", data=[POINTS[3].tolist()], limit=1, output_fields=["label"])
        assert found == {"results": [[hit]], "certified": [True]}
        (hits,) = post("rerank", **QUERY, candidate_ids=[list(range(40))], limit=5)["results"]
        assert [hit["id"] for hit in hits] == NEAREST[0, :5].tolist()
        label = '" or label != "'
        post("upsert", **QUERY, ids=[99], metadata=[{"label": label}])
        (hits,) = post("search", ids=[0], filter="label == {l}", filter_params={"l": label})[
            "results"
        ]
        assert [hit["id"] for hit in hits] == [99]
        assert post("get", ids=[99]) == {
            "rows": [{"id": 99, "point": QUERY["data"], "label": label}]
        }
        assert post("delete", ids=[99, 100]) == {"delete_count": 1}
        assert http.get(f"/collections/{name}").json()["count"] == 40
        assert http.get("/collections/other").status_code == 404
        assert "/collections/{name}/rerank" in http.get("/openapi.json").json()["paths"]


def test_complex_points_travel_as_pairs(lite, lite_uri):
    points = random_points(HPD(n=2), 5)
    lite.create_collection("c", HPD(n=2))
    lite.insert("c", points, range(5))
    with serving(lite_uri) as http:
        (row,) = http.post("/collections/c/get", json={"ids": [3]}).json()["rows"]
        np.testing.assert_allclose(np.array(row["point"]) @ [1, 1j], points[3])
        found = http.post("/collections/c/search", json={"data": row["point"]}).json()
    assert found["results"][0][0]["id"] == 3


@pytest.mark.parametrize(
    ("path", "request_", "status", "message"),
    [
        ("c/search", {"json": {"data": [QUERY["data"], (-POINTS[0]).tolist()]}}, 422, "row 1 "),
        ("c/search", {"json": {"data": [[1, "a"]]}}, 422, ""),
        ("c/search", {"json": QUERY | {"limt": 3}}, 422, "limt"),
        ("c/search", {"json": QUERY | {"limit": 1025}}, 422, "1024"),
        ("c/search", {"json": QUERY | {"filter": "label =="}}, 422, "filter"),
        ("c/search", {"json": {"data": [QUERY["data"]] * 1025}}, 422, "1024 queries"),
        ("c/search", {"json": {"ids": [1] * 200, "limit": 1000}}, 422, "100 queries"),
        ("c/search", {"content": '{"filter": "\\ud800"}', "headers": JSON}, 422, "JSON"),
        ("c/search", {"content": "[" * 300 + "]" * 300, "headers": JSON}, 422, "JSON"),
        ("c/search", {"json": {"ids": [1] * 100} | SHARED_LIST}, 422, "characters"),
        ("c/search", {"json": QUERY | {"rerank": "fsr"}}, 409, "no spectral build"),
        ("d/search", {"json": QUERY}, 404, "no collection"),
        ("c/delete", {"json": {"ids": [1]}}, 403, "read-only"),
        ("c/upsert", {"json": QUERY | {"ids": [1]}}, 403, "read-only"),
        ("c/search", {"content": "{}", "headers": {"Content-Type": "text/plain"}}, 415, "json"),
        ("c/search", {"json": QUERY, "headers": {"Origin": "https://a.example"}}, 403, "sites"),
        ("c/search", {"json": QUERY, "headers": {"Host": "a.example"}}, 403, "localhost"),
        ("c/search", {"json": {"filter": " " * 2**24}}, 413, "16 MB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(http, path, request_, status, message):
    reply = http.post(f"/collections/{path}", **request_)
    assert reply.status_code == status
    assert message in reply.json()["detail"]


def test_a_body_of_no_stated_length_is_capped_too(http):
    parts, headers = (b" " * 2**20 for _ in range(17)), {"Content-Type": "application/json"}
    assert http.post("/collections/c/search", content=parts, headers=headers).status_code == 413


def test_a_token_guards_all_but_health(lite_uri, capsys):
    fill(lite_uri)
    with serving(lite_uri, token="secret") as http:
        for header, status in {"": 401, "Bearer other": 401, "Bearer secret": 200}.items():
            for path in ("/collections/c", "/metrics"):
                assert http.get(path, headers={"Authorization": header}).status_code == status
    # No interface has this address, so nothing could listen even if the check were gone.
    assert cli.main(["serve", "--uri", lite_uri, "--host", "192.0.2.1"]) == 1
    assert "MANIFOLD_MILVUS_SERVE_TOKEN" in capsys.readouterr().err


def test_an_outage_is_a_503_that_names_no_address(http):
    def fail(verb, send):
        raise UnreachableError("Milvus at 10.1.2.3 did not answer")

    with faults.intercepted(fail):
        replies = http.post("/collections/c/search", json=QUERY), http.get("/ready")
        assert http.get("/health").status_code == 200
    assert [(reply.status_code, "10.1" in reply.text) for reply in replies] == [(503, False)] * 2
    assert http.post("/collections/c/search", json=QUERY).status_code == 200


def test_concurrent_queries_are_joined_and_each_gets_its_own_answer(http, monkeypatch):
    sizes, prepare = [], SPD.prepare_queries

    def slowly(manifold, points):
        sizes.append(len(points))
        time.sleep(0.1)
        return prepare(manifold, points)

    def ask(row):
        point = QUERIES[row] * (-1 if row == 20 else 1)
        return http.post("/collections/c/search", json={"data": [point.tolist()]}).json()

    monkeypatch.setattr(SPD, "prepare_queries", slowly)
    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(ask, range(32)))
    assert answers.pop(20)["detail"].startswith("row 0 ")
    found = [[hit["id"] for hit in answer["results"][0]] for answer in answers]
    np.testing.assert_array_equal(found, np.delete(NEAREST, 20, 0)[:, :10])
    assert max(sizes) > 1


def test_the_application_serves_our_metrics_and_its_own_pages(http):
    http.post("/collections/c/search", json=QUERY)
    for part in ('certified="true"', "manifold_milvus_geodesics_total", 'stage="milvus"'):
        assert part in http.get("/metrics").text
    assert http.get("/collections").json() == {"collections": ["c"]}
    links = re.findall(r'(?:src|href)="([^"]+)"', http.get("/docs").text)
    assert [link[:6] for link in links] == ["/docs/"] * 3
    assert {http.get(link).status_code for link in links} == {200}


def test_large_integers_go_out_as_text_and_come_in_either_way(lite, lite_uri):
    large = 2**60 + 1
    lite.create_collection("c", SPD(n=3))
    lite.insert("c", POINTS[:2], [large, 5], {"times": [[large], [5]]})
    with serving(lite_uri, allow_writes=True) as http:

        def post(verb, **body):
            return http.post(f"/collections/c/{verb}", json=body).json()

        rows = [{"id": str(large), "times": [str(large)]}, {"id": 5, "times": [5]}]
        for id_ in (large, str(large)):
            assert post("get", ids=[id_, "5"], output_fields=["times"]) == {"rows": rows}
            assert post("search", ids=[id_])["results"][0][0]["id"] == 5
            assert post("rerank", **QUERY, candidate_ids=[id_])["results"][0][0]["id"] == str(large)
        row = {"id": str(large), "point": QUERY["data"]}
        assert post("upsert", data=[row]) == {"upsert_count": 1, "ids": [str(large)]}
    assert lite.count("c") == 2


def test_options_that_json_writes_alike_do_not_share_a_batch(http, monkeypatch):
    prepare = SPD.prepare_queries

    def slowly(manifold, points):
        time.sleep(0.05)
        return prepare(manifold, points)

    def count_hits(options):
        body = f'{{"data": {QUERY["data"]}{options}}}'
        reply = http.post("/collections/c/search", content=body, headers=JSON).json()
        return len(reply["results"][0]) if "results" in reply else None

    monkeypatch.setattr(SPD, "prepare_queries", slowly)
    kinds = {"": 10, ', "radius": 1e999': 40, ', "radius": NaN': None}
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(count_hits, [*kinds] * 8)) == [*kinds.values()] * 8


def test_rows_that_python_stored_never_give_a_500(lite, lite_uri):
    lite.create_collection("c", SPD(n=3))
    notes = [json.loads("[" * 300 + "]" * 300), "x" * 60_000]
    lite.insert("c", POINTS[:2], [0, 1], {"note": notes})
    with serving(lite_uri) as http:
        deep = http.post("/collections/c/get", json={"ids": [0]})
        body = {"data": [QUERY["data"]] * 1000, "filter": "id == 1", "output_fields": ["note"]}
        assert http.post("/collections/c/search", json=body).status_code == 200
        lite.insert("c", POINTS[2], [2], {"note": notes[1:]})
        large = http.post("/collections/c/search", json=body | {"filter": "id > 0"})
    assert (deep.status_code, large.status_code) == (422, 422)
    assert "64 MB" in large.json()["detail"]


def test_work_stops_at_the_timeout(lite_uri, monkeypatch):
    fill(lite_uri)
    measure, calls = SPD.pair_distances, []

    def slowly(*arguments):
        calls.append(time.sleep(0.1))
        return measure(*arguments)

    body = {"data": [QUERY["data"]] * 200, "filter": [f"id != {n}" for n in range(200)]}
    with serving(lite_uri, client_options={"timeout": 1}) as http:
        monkeypatch.setattr(SPD, "pair_distances", slowly)
        assert http.post("/collections/c/search", json=body).status_code == 504
        time.sleep(1.5)
    assert len(calls) <= 12  # ten fit into the timeout


def test_readiness_does_not_queue_behind_searches(http, monkeypatch):
    prepare, started, may_end = SPD.prepare_queries, threading.Semaphore(0), threading.Event()

    def stuck(manifold, points):
        started.release()
        may_end.wait()
        return prepare(manifold, points)

    monkeypatch.setattr(SPD, "prepare_queries", stuck)
    with ThreadPoolExecutor(40) as pool:
        try:
            for limit in range(1, 41):
                pool.submit(http.post, "/collections/c/search", json=QUERY | {"limit": limit})
            assert all(started.acquire(timeout=30) for _ in range(32))
            assert [http.get(path).status_code for path in ("/health", "/ready")] == [200, 200]
        finally:
            may_end.set()


@pytest.fixture
def command(lite_uri):
    """The service as a process, over 3,000 rows with generated ids, and its address."""
    with ManifoldClient(lite_uri) as client:
        client.create_collection("c", Euclidean(n=2))
        client.insert("c", np.c_[np.arange(3000.0), np.zeros(3000)], metadata={"n": range(3000)})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = ["serve", "--uri", lite_uri, f"--port={port}", "--allow-writes"]
    with (
        Path(f"{lite_uri}.log").open("w") as log,
        subprocess.Popen([sys.executable, "-m", "manifold_milvus", *serve], stdout=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
    ):
        try:
            wait_until_ready(http)
            yield process, http.base_url
        finally:
            process.kill()


NODE_CLIENT = """
const post = async (verb, body) => {
  const request = {method: "POST", headers: {"content-type": "application/json"}};
  const url = `${process.argv[1]}/collections/c/${verb}`;
  return (await fetch(url, {...request, body: JSON.stringify(body)})).json();
};
const nearest = async () =>
  (await post("search", {data: [[1500.2, 0]], limit: 1, output_fields: ["n"]})).results[0][0];
const hit = await nearest();
const {rows} = await post("get", {ids: [hit.id]});
await post("delete", {ids: [hit.id]});
console.log(hit.entity.n, rows[0].n, (await nearest()).entity.n);
"""


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
def test_javascript_gets_and_deletes_the_row_that_it_found(command):
    node = ["node", "--input-type=module", "-e", NODE_CLIENT, str(command[1])]
    assert subprocess.check_output(node, text=True) == "1500 1500 1501\n"


def test_the_command_logs_requests_and_ends_beside_a_stalled_upload(command, lite_uri):
    process, url = command
    head = "POST /collections/c/search HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
    with socket.create_connection((url.host, url.port)) as upload:
        upload.sendall(f"{head}Content-Type: application/json\r\n\r\n{{".encode())
        time.sleep(0.5)
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    assert '"GET /ready HTTP/1.1" 200' in Path(f"{lite_uri}.log").read_text()


def test_schemathesis_finds_the_openapi_document_true(command, tmp_path):
    settings = 'parameters = { "path.name" = "c" }'
    (tmp_path / "schemathesis.toml").write_text(settings)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    done = subprocess.run(
        [
            Path(sys.executable).with_name("schemathesis"),
            *("run", f"{command[1]}/openapi.json", "--seed=0", "--max-examples=25"),
            *("--phases=coverage,fuzzing", f"--checks={checks},response_schema_conformance"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:]


def test_only_the_named_collections_are_listed_and_a_missing_one_delays_nothing(lite_uri, caplog):
    fill(lite_uri)
    fill(lite_uri, "hidden")
    with serving(lite_uri, collections=["c", "missing"]) as http:
        assert http.get("/collections").json() == {"collections": ["c"]}
    assert "'missing' is not warmed up" in caplog.text


def test_warming_up_outlasts_an_outage(lite_uri, monkeypatch, caplog):
    fill(lite_uri)
    monkeypatch.setattr("manifold_milvus.serve.backend._RETRY_SECONDS", 0)
    with faults.failing("Search", UnreachableError("away")), serving(lite_uri):
        assert "not ready: away" in caplog.text


def test_a_silent_milvus_holds_up_neither_readiness_nor_the_end(lite_uri, monkeypatch, caplog):
    async def never(*_, **__):
        await asyncio.Event().wait()

    with serving(lite_uri) as http:
        monkeypatch.setattr("manifold_milvus.serve.app._READY_SECONDS", 0.01)
        monkeypatch.setattr("manifold_milvus.serve.app._CLOSING_SECONDS", 0.01)
        close = AsyncManifoldClient.close

        async def close_and_hang(client):
            await asyncio.shield(close(client))
            await never()

        monkeypatch.setattr(AsyncManifoldClient, "has_collection", never)
        monkeypatch.setattr(AsyncManifoldClient, "close", close_and_hang)
        assert http.get("/ready").json() == {"detail": "Milvus does not answer"}
    assert "still under way" in caplog.text


def test_rarer_bodies(lite_uri):
    with ManifoldClient(lite_uri) as client:
        client.create_collection("c", Euclidean(n=1), id_type=str)
        client.insert("c", [[0], [1]], ["7", "8"], {"n": [0, 1], "list": [[0.5], [1.5]]})
    with serving(lite_uri, allow_writes=True) as http:

        def post(verb, **body):
            return http.post(f"/collections/c/{verb}", json=body)

        fields = ["point", "list"]
        ranked = post("rerank", data=[[1]], candidate_ids=["7", "8"], output_fields=fields)
        assert ranked.json()["results"][0][0]["entity"] == {"point": [1], "list": [1.5]}
        found = post(
            "search", data=[[0], [0]], filter="n == {n}", filter_params=[{"n": 0}, {"n": 1}]
        )
        assert [hits[0]["id"] for hits in found.json()["results"]] == ["7", "8"]
        assert post("upsert", data=[{"id": "9", "point": [2]}, [3]]).status_code == 422
        assert http.get("/collections", headers={"host": "[::1"}).status_code == 403


def test_large_integers_in_arrays_go_out_as_text():
    assert json.loads(reply({"n": np.array([1, 2**60])}).body) == {"n": [1, str(2**60)]}


def test_a_search_that_nobody_waits_for_is_not_made():
    async def scenario():
        batcher, search = Batcher(), AsyncMock()
        batcher.ask("kind", search, QUERIES, 8).cancel()
        await asyncio.gather(*batcher._workers)
        return search.await_count

    assert asyncio.run(scenario()) == 0


def test_one_broken_collection_keeps_no_other_from_being_served(lite, lite_uri):
    fill(lite_uri)
    fill(lite_uri, "broken")
    field = lite.catalog.open("broken").layout.fields.vector
    lite.milvus.release_collection("broken")
    lite.milvus.drop_index("broken", field)
    with serving(lite_uri) as http:
        assert http.post("/collections/c/search", json=QUERY).status_code == 200


def test_a_radius_with_candidates_and_an_offset_needs_no_limit(http):
    body = QUERY | {"radius": 99, "candidates": 20, "offset": 5}
    assert len(http.post("/collections/c/search", json=body).json()["results"][0]) == 15


def test_too_many_points_for_one_query_call_for_a_lower_limit(http, monkeypatch):
    monkeypatch.setattr("manifold_milvus.serve.limits.MOST_REPLY_BYTES", 2**12)
    body = QUERY | {"radius": 99, "output_fields": ["point"]}
    assert "pass a lower limit" in http.post("/collections/c/search", json=body).json()["detail"]


def test_replies_are_timed_by_their_status(http, monkeypatch):
    monkeypatch.setattr(telemetry, "DURATION", histogram := Mock())
    http.get("/collections/missing")
    http.get("/health")
    recorded = [call.args[1] for call in histogram.record.call_args_list]
    assert [own["status"] for own in recorded if own["stage"] == "http"] == [404, 200]
