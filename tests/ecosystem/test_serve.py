import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient

from manifold_milvus import HPD, SPD, ManifoldClient, cli
from manifold_milvus.errors import UnreachableError
from manifold_milvus.serve import create_app
from manifold_milvus.testing import random_points
from tests import faults, oracles

POINTS, QUERIES = np.split(oracles.covariances(72), [40])
NEAREST = oracles.spd(QUERIES, POINTS).argsort()
QUERY = {"data": QUERIES[0].tolist()}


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
        ("c/search", {"json": QUERY | {"rerank": "spectral"}}, 409, "no spectral build"),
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


def test_the_command_serves_and_counts_for_prometheus(lite_uri):
    fill(lite_uri)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "manifold_milvus",
        "serve",
        "--uri",
        lite_uri,
        f"--port={port}",
    ]
    with (
        subprocess.Popen(command) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
    ):
        try:
            wait_until_ready(http)
            assert http.post("/collections/c/search", json=QUERY).json()["certified"] == [True]
            text = http.get("/metrics").text
        finally:
            process.terminate()
    for part in ('certified="true"', "manifold_milvus_geodesics_total", 'stage="milvus"'):
        assert part in text
