"""A server finds no rows in a collection that is being released or dropped, with no error."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from manifold_milvus import (
    DuplicateIdError,
    Euclidean,
    ManifoldClient,
    admin,
)
from tests import faults

POINTS = np.random.default_rng(0).normal(size=(60, 4))
STRONG = {"consistency_level": "Strong"}


@pytest.fixture
def uri(server_uri):
    return server_uri


def plain(client, name, **options):
    client.create_collection(name, Euclidean(n=4), POINTS, **options)
    client.insert(name, POINTS, range(60), {"tenant": ["a"] * 60})


def keyed(client, name):
    plain(client, name, fields={"tenant": str}, partition_key="tenant")


def attached(client, name):
    client.milvus.create_collection(name, 4, metric_type="L2")
    client.milvus.insert(name, [{"id": n, "vector": row} for n, row in enumerate(POINTS.tolist())])
    client.attach(name)


@pytest.mark.parametrize("make", [plain, keyed, attached])
def test_a_read_that_waits_through_a_release_is_repeated(client, name, make):
    def insert_again():
        with suppress(DuplicateIdError):
            client.insert(name, -POINTS[:1], [0], [{"tenant": "a"}])
            return 0
        return 60

    calls = [
        lambda: client.count(name, **STRONG),
        lambda: len(client.get(name, range(60), **STRONG)),
        lambda: len(client.query(name, **STRONG)),
        lambda: len(client.search(name, POINTS[:1], limit=60, **STRONG)[0]),
    ]
    if make is not attached:
        calls.append(insert_again)
    make(client, name)
    # These end on a tick of the server's clock, so the next reads wait for a whole one.
    assert [call() for call in calls] == [60] * len(calls)
    with ThreadPoolExecutor(len(calls)) as pool:
        waiting = [pool.submit(call) for call in calls]
        time.sleep(0.08)
        client.milvus.release_collection(name)
    assert [outcome.result() for outcome in waiting] == [60] * len(calls)
    assert client.count(name, **STRONG) == 60


def test_an_export_that_waits_through_a_swap_is_whole(client, uri, name, tmp_path):
    plain(client, name)
    pending = [True]

    def swap_during_first_query(verb, send):
        reply = send()
        if verb == "Query" and pending and pending.pop():
            with ManifoldClient(uri) as other:
                admin.reindex(other, name)
            for column in reply.fields_data:
                column.scalars.Clear()
        return reply

    with faults.intercepted(swap_during_first_query):
        assert admin.export_collection(client, name, tmp_path / "c.npz")["count"] == 60
