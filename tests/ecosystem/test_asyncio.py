import asyncio
import threading

import pytest

from manifold_milvus import (
    SPD,
    AsyncManifoldClient,
    CollectionError,
    DuplicateIdError,
    ManifoldClient,
)
from tests import faults, oracles
from tests.spectral.test_without_a_build import QUERIES, VECTORS, by_angle, owners, reranked

POINTS = oracles.covariances(40)


def test_the_async_client_has_every_verb():
    verbs = {
        name for name, value in vars(ManifoldClient).items() if callable(value) and name[0] != "_"
    }
    for verb in verbs:
        is_awaited = asyncio.iscoroutinefunction(getattr(AsyncManifoldClient, verb))
        assert is_awaited != verb.endswith("_iterator")


def test_concurrent_calls_never_touch_the_loops_thread(uri, name):
    threads = set()

    def note(verb, send):
        threads.add(threading.current_thread())
        return send()

    async def scenario():
        async with AsyncManifoldClient(uri) as client:
            await client.create_collection(name, SPD(n=3), sample=POINTS)
            await asyncio.gather(
                *(client.insert(name, POINTS[n::4], range(n, 40, 4)) for n in range(4))
            )
            with pytest.raises(DuplicateIdError):
                await client.insert(name, POINTS[0], 0)
            return await asyncio.gather(client.count(name), client.search(name, 2 * POINTS[:5]))

    with faults.intercepted(note):
        count, results = asyncio.run(scenario())
    assert count == 40
    oracles.assert_brute_force(results, oracles.spd(2 * POINTS[:5], POINTS), 10)
    assert threads
    assert threading.current_thread() not in threads


def test_iterators_and_updates(uri, name):
    async def scenario():
        async with AsyncManifoldClient(uri) as client:
            await client.create_collection(name, SPD(n=3), sample=POINTS)
            await client.insert(name, POINTS, range(40))
            await client.update(name, 3, {"note": ["new"]})
            rows = [row async for page in client.query_iterator(name, 7) for row in page]
            pages = await client.search_iterator(name, POINTS[0], 25)
            return rows, [await pages.next() for _ in range(3)]

    rows, pages = asyncio.run(scenario())
    assert [row.get("note") for row in rows] == [None] * 3 + ["new"] + [None] * 36
    assert [len(page) for page in pages] == [25, 15, 0]
    assert [hit["id"] for page in pages for hit in page] == list(
        oracles.spd(POINTS[:1], POINTS)[0].argsort()
    )


def test_a_collection_that_pymilvus_made_is_reranked_and_never_written(client, uri, name):
    owners(client, name)
    order = by_angle(QUERIES[0])

    async def scenario():
        async with AsyncManifoldClient(uri) as client:
            with pytest.raises(CollectionError, match="only read"):
                await client.delete(name, 0)
            return await asyncio.gather(
                client.search(name, QUERIES[0], rerank="spectral"),
                client.rerank(name, QUERIES[0], order[:64], "local", limit=10),
            )

    for found in asyncio.run(scenario()):
        assert found.ids.tolist() == [reranked(order, VECTORS)[:10]]


def test_reads_do_not_queue_behind_writes(uri, name):
    read, waited = threading.Event(), []

    def stall(verb, send):
        if verb in ("Insert", "Upsert"):
            waited.append(read.wait(30))
        return send()

    async def scenario():
        async with AsyncManifoldClient(uri) as client:
            await client.create_collection(name, SPD(n=3), sample=POINTS)
            await client.insert(name, POINTS, range(40))
            with faults.intercepted(stall):
                writes = asyncio.gather(*(client.insert(name, POINTS[0]) for _ in range(80)))
                await asyncio.sleep(0.1)
                found = await client.search(name, POINTS[5], limit=1)
                read.set()
                await writes
            return found

    assert asyncio.run(scenario()).ids == 5
    assert waited == [True] * 80


def test_a_closed_iterator_has_no_more_pages(lite, lite_uri):
    lite.create_collection("c", SPD(n=3))
    lite.insert("c", POINTS)

    async def scenario():
        async with AsyncManifoldClient(lite_uri) as client:
            pages = await client.query_iterator("c", 7)
            first = await pages.next()
            await pages.close()
            return len(first), await pages.next()

    assert asyncio.run(scenario()) == (7, [])
