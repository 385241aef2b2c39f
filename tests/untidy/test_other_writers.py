"""Other tools read a row, edit its fields and write it back, stamp and all."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from manifold_milvus import Euclidean, StoreError, admin
from manifold_milvus.admin.mirror import Mirror
from manifold_milvus.store import swap

POINTS = np.random.default_rng(0).normal(size=(3000, 3))
STRONG = {"consistency_level": "Strong"}


def fill(client, name, count):
    client.create_collection(name, Euclidean(n=3), POINTS, fields={"tenant": str})
    client.insert(name, POINTS[:count], range(count), [{"tenant": "a", "note": "secret"}] * count)


def rewrite(client, name, source, **changes):
    (row,) = client.milvus.get(name, [source], ["*"], **STRONG)
    client.milvus.upsert(name, [dict(row) | changes])


def tenants(client, name):
    return {row["id"]: row["tenant"] for row in client.query(name, "", ["tenant"], **STRONG)}


@pytest.mark.parametrize("queries", [POINTS[:1], POINTS], ids=["one", "batch"])
def test_no_field_outlives_a_call(client, name, queries):
    fill(client, name, 3000)
    local, fields = client.snapshot(name), ["tenant", "note"]
    client.search(name, queries, output_fields=fields)
    rewrite(client, name, 0, tenant="b", note="redacted")
    assert local.refresh() == {"written": 1, "removed": 0}
    for search in (lambda *given: client.search(name, *given), local.search):
        (hit,) = search(queries, 'tenant == "b"', 10, fields)[0]
        assert hit["entity"] == {"tenant": "b", "note": "redacted"}


@pytest.mark.parametrize("moment", [(Mirror, "finish"), (swap, "swap")], ids=["early", "late"])
def test_a_reindex_keeps_their_writes(client, name, monkeypatch, moment):
    fill(client, name, 6)
    go_on = getattr(*moment)

    def write_first(*arguments):
        rewrite(client, name, 0, tenant="edited")
        rewrite(client, name, 1, id=10, tenant="added")
        rewrite(client, name, 5, id=2)  # another point, under the same stamp
        client.milvus.delete(name, [3])
        go_on(*arguments)

    monkeypatch.setattr(*moment, write_first)
    admin.reindex(client, name)
    assert tenants(client, name) == {0: "edited", 1: "a", 2: "a", 4: "a", 5: "a", 10: "added"}
    assert client.get(name, 2)[0]["point"].tolist() == POINTS[5].tolist()
    assert admin.verify(client, name)["ok"]
    assert [found for found in client.milvus.list_collections() if name in found] == [name]


def test_their_write_after_the_swap_wins_over_one_before_it(client, name, monkeypatch):
    fill(client, name, 3)
    real_swap = swap.swap

    def with_writes_around(*arguments):
        for id_ in range(3):
            rewrite(client, name, id_, tenant="before")
        real_swap(*arguments)
        rewrite(client, name, 0, tenant="after")
        client.milvus.delete(name, [1])

    monkeypatch.setattr(swap, "swap", with_writes_around)
    admin.reindex(client, name)
    assert tenants(client, name) == {0: "after", 2: "before"}


def test_our_delete_waits_until_their_last_edit_is_in_the_successor(client, name, monkeypatch):
    fill(client, name, 3)
    real_swap, deletes = swap.swap, []

    def with_writes_around(*arguments):
        rewrite(client, name, 0, tenant="b")
        real_swap(*arguments)
        deletes.append(pool.submit(client.delete, name, filter='tenant == "a"'))
        time.sleep(0.5)

    monkeypatch.setattr(swap, "swap", with_writes_around)
    with ThreadPoolExecutor(1) as pool:
        admin.reindex(client, name)
    assert deletes[0].result() == {"delete_count": 2}
    assert tenants(client, name) == {0: "b"}


def test_a_row_that_they_store_under_another_id_brings_its_own_point(client, name):
    fill(client, name, 3000)
    local = client.snapshot(name)
    client.search(name, POINTS)
    rewrite(client, name, 7, id=5)
    local.refresh()
    assert client.search(name, POINTS, limit=2).ids[7].tolist() == [5, 7]
    assert local.search(POINTS[7], limit=2).ids.tolist() == [[5, 7]]


def test_rows_in_a_partition_of_their_own_are_not_dropped_in_silence(client, name, tmp_path):
    fill(client, name, 3)
    client.milvus.create_partition(name, "theirs")
    (row,) = client.milvus.get(name, [0], ["*"], **STRONG)
    client.milvus.insert(name, [dict(row) | {"id": 9}], partition_name="theirs")
    client.catalog.forget(name)
    assert "'theirs'" in admin.verify(client, name)["problems"][0]
    with pytest.raises(StoreError, match="1 rows"):
        admin.export_collection(client, name, tmp_path / "c.npz")
    with pytest.raises(StoreError, match="1 rows"):
        admin.reindex(client, name)
    assert client.milvus.get(name, [9], ["id"], **STRONG)
