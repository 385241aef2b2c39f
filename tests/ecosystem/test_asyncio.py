import asyncio
import threading

import pytest
from fastapi.testclient import TestClient

from examples.service import app
from manifold_milvus import SPD, AsyncManifoldClient, DuplicateIdError, ManifoldClient
from manifold_milvus.store.connection import Connection
from tests import oracles

POINTS = oracles.covariances(40)


def test_the_async_client_has_every_verb():
    verbs = {
        name for name, value in vars(ManifoldClient).items() if callable(value) and name[0] != "_"
    }
    assert all(asyncio.iscoroutinefunction(getattr(AsyncManifoldClient, verb)) for verb in verbs)


def test_concurrent_calls_never_touch_the_loops_thread(uri, name, monkeypatch):
    threads, real_call = set(), Connection.call

    def call(*arguments, **options):
        threads.add(threading.current_thread())
        return real_call(*arguments, **options)

    async def scenario():
        async with AsyncManifoldClient(uri) as client:
            await client.create_collection(name, SPD(n=3), sample=POINTS)
            await asyncio.gather(
                *(client.insert(name, POINTS[n::4], range(n, 40, 4)) for n in range(4))
            )
            with pytest.raises(DuplicateIdError):
                await client.insert(name, POINTS[0], 0)
            return await asyncio.gather(client.count(name), client.search(name, 2 * POINTS[:5]))

    with monkeypatch.context() as patch:
        patch.setattr(Connection, "call", call)
        count, results = asyncio.run(scenario())
    assert count == 40
    oracles.assert_brute_force(results, oracles.spd(2 * POINTS[:5], POINTS), 10)
    assert threads
    assert threading.current_thread() not in threads


def test_the_example_service(lite, lite_uri, monkeypatch):
    lite.create_collection("trials", SPD(n=3))
    lite.insert("trials", POINTS, range(40), {"label": ["rest"] * 40})
    monkeypatch.setenv("MANIFOLD_MILVUS_URI", lite_uri)
    monkeypatch.setenv("COLLECTION", "trials")
    label, point = '" or label != "', POINTS[3].tolist()
    with TestClient(app) as http:
        assert (
            http.put("/rows/99", json={"point": POINTS[9].tolist(), "label": label}).status_code
            == 200
        )
        answer = http.post("/search", json={"points": [point], "limit": 1}).json()
        assert answer == {
            "hits": [[{"id": 3, "distance": 0, "entity": {"label": "rest"}}]],
            "certified": [True],
        }
        (hits,) = http.post("/search", json={"points": [point], "label": label}).json()["hits"]
        assert [hit["id"] for hit in hits] == [99]
        refusal = http.post("/search", json={"points": [point, (-POINTS[0]).tolist()]})
    assert refusal.status_code == 422
    assert "row 1" in refusal.json()["detail"]
