"""A server stores a key twice if it is inserted twice, and removes the copies from a cut reply."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from manifold_milvus import Euclidean, InvalidInputError, StoreError, admin
from manifold_milvus.engine import server
from tests import plain

VECTORS, OTHERS, QUERIES = np.split(
    np.random.default_rng(0).normal(size=(4030, 8)).astype("f4").astype(float), [2000, 4000]
)


@pytest.fixture
def uri(server_uri):
    return server_uri


def test_a_repeated_batch_hides_no_other_row(client, name):
    plain.create(client.milvus, name, 8)
    plain.insert(client.milvus, name, VECTORS)
    plain.insert(client.milvus, name, VECTORS[:400])
    client.attach(name)
    everything = list(range(2000))
    assert [row["id"] for row in client.get(name, everything)] == everything
    assert [row["id"] for row in client.query(name)] == everything
    assert [row["id"] for row in client.query(name, limit=500)] == everything[:500]
    assert client.snapshot(name).ids.tolist() == everything
    assert client.search(name, VECTORS, limit=1, output_fields=["point"]).ids.ravel().tolist() == (
        everything
    )
    assert client.build_spectral(name, rank=4)["rows"] == 2000
    assert admin.import_collection(client, f"{name}_copy", name, "euclidean")["count"] == 2000

    report = admin.verify(client, name)
    assert not report["ok"]
    assert report["damaged"] == [{"id": n, "problem": "is stored 2 times"} for n in range(400)]


@pytest.mark.parametrize("copies", [2, 30])
@pytest.mark.parametrize("is_attached", [False, True])
def test_copies_that_fill_a_shortlist_keep_no_row_out(client, name, copies, is_attached):
    milvus, points = client.milvus, VECTORS[:600]
    if is_attached:
        plain.create(milvus, name, 8)
        for _ in range(copies):
            plain.insert(milvus, name, points[:500])
        milvus.flush(name)
        plain.insert(milvus, name, points[500:], range(500, 600))
        client.attach(name)
    else:
        client.create_collection(name, Euclidean(n=8), points)
        client.insert(name, points[:500], range(500))
        rows = milvus.query(name, "id >= 0", ["*"], consistency_level="Strong")
        milvus.insert(name, [dict(row) for row in rows] * (copies - 1))
        milvus.flush(name)
        client.insert(name, points[500:], range(500, 600))
    for queries in (QUERIES, QUERIES[:1]):
        results = client.search(name, queries)
        assert results.ids.tolist() == np.argsort(cdist(queries, points))[:, :10].tolist()
        assert results.certified.all()


@pytest.mark.parametrize("fields", [["tenant"], ["tenant", "point"], ["*"]])
def test_tenants_who_number_their_rows_alike_get_only_their_own(client, name, fields):
    plain.create(client.milvus, name, 8, tenant=8)
    points = {"a": VECTORS[:300], "b": OTHERS[:300]}
    for tenant, own in points.items():
        plain.insert(client.milvus, name, own, tenant=[tenant] * 300)
    client.attach(name)
    for tenant, own in points.items():
        results = client.search(name, QUERIES, f'tenant == "{tenant}"', output_fields=fields)
        assert results.ids.tolist() == np.argsort(cdist(QUERIES, own))[:, :10].tolist()
        assert {hit["entity"]["tenant"] for hits in results for hit in hits} == {tenant}

    results = client.search(name, QUERIES, output_fields=fields)
    assert results.certified.all()
    for query, hits in zip(QUERIES, results, strict=True):
        copies = [points[hit["entity"]["tenant"]][hit["id"]] for hit in hits]
        distances = [hit["distance"] for hit in hits]
        np.testing.assert_allclose(distances, cdist([query], copies)[0], rtol=1e-5)


def test_an_iterator_gives_every_key_although_its_copies_differ(client, name):
    plain.create(client.milvus, name, 8)
    plain.insert(client.milvus, name, VECTORS[:400])
    plain.insert(client.milvus, name, OTHERS[:400])
    pages = client.search_iterator(name, QUERIES[0], 20, output_fields=["point"])
    assert sorted(hit["id"] for page in pages for hit in page) == list(range(400))


def test_a_snapshot_does_not_guess_which_partition_its_copy_came_from(client, name):
    plain.create(client.milvus, name, 8, tenant=8)
    client.milvus.create_partition(name, "b")
    for tenant, partition in (("a", "_default"), ("b", "b")):
        row = {"id": 0, "vector": VECTORS[0], "tenant": tenant}
        client.milvus.insert(name, [row], partition_name=partition)
    with pytest.raises(InvalidInputError, match="shares ids"):
        client.snapshot(name).search(QUERIES[0], partition_names=["b"])
    local = client.snapshot(name, partition_names=["b"])
    (hits,) = local.search(QUERIES[0], output_fields=["tenant"], partition_names=["b"])
    assert [hit["entity"] for hit in hits] == [{"tenant": "b"}]


def test_a_filtered_delete_spares_a_copy_that_does_not_pass(client, name):
    client.create_collection(name, Euclidean(n=8))
    client.insert(name, VECTORS[:3], range(3), {"tenant": ["a"] * 3})
    (row,) = client.milvus.get(name, [0], ["*"], consistency_level="Strong")
    client.milvus.insert(name, [dict(row) | {"tenant": "b"}])
    with pytest.raises(StoreError, match="nothing is deleted"):
        client.delete(name, filter='tenant == "b"')
    assert client.count(name, 'tenant == "a"') == 3


def test_a_gap_in_a_page_does_not_make_a_scan_read_everything(client, name, monkeypatch):
    plain.create(client.milvus, name, 8)
    plain.insert(client.milvus, name, VECTORS[[0, *range(2000)]], [0, *range(2000)])
    client.milvus.flush(name)
    client.milvus.release_collection(name)
    client.milvus.load_collection(name)
    plain.insert(client.milvus, name, OTHERS[:1], [10**6])
    all_rows, counts = server.ServerEngine._all_rows, []

    def counted(engine, scope, fields, count):
        counts.append(count)
        return all_rows(engine, scope, fields, count)

    monkeypatch.setattr(server.ServerEngine, "_all_rows", counted)
    assert [row["id"] for row in client.query(name, "", ["id"], limit=5)] == list(range(5))
    assert max(counts) <= 10


def test_the_largest_id_is_never_left_out_in_silence(client, name):
    plain.create(client.milvus, name, 8, text=8)
    plain.insert(client.milvus, name, VECTORS[:3], [0, 1, 2**63 - 1], text=["t"] * 3)
    for read in (lambda: client.search(name, VECTORS[2]), lambda: client.query(name)):
        with pytest.raises(StoreError, match="give that row another id"):
            read()
