"""Other tools read a row, edit its fields and write it back, stamp and all."""

import numpy as np
import pytest

from manifold_milvus import Euclidean, ManifoldClient, admin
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


@pytest.mark.parametrize(
    "moment", [(Mirror, "notice_edits"), (swap, "swap")], ids=["early", "late"]
)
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


def test_a_write_after_the_swap_wins_over_one_before_it(client, uri, name, monkeypatch):
    fill(client, name, 5)
    real_swap, catch_up = swap.swap, Mirror.catch_up

    def before(*arguments):
        for id_ in range(5):
            rewrite(client, name, id_, tenant="before")
        real_swap(*arguments)

    def after(*arguments):
        with ManifoldClient(uri) as other:
            other.update(name, 0, {"tenant": ["after"]})
            other.upsert(name, POINTS[1], 1, [{"tenant": "a", "note": "secret"}])
            other.delete(name, 2)
            rewrite(other, name, 3, tenant="plainly after")
        catch_up(*arguments)

    monkeypatch.setattr(swap, "swap", before)
    monkeypatch.setattr(Mirror, "catch_up", after)
    admin.reindex(client, name)
    assert tenants(client, name) == {0: "after", 1: "a", 3: "plainly after", 4: "before"}
