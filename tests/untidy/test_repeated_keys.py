"""A server stores a key twice if it is inserted twice, and removes the copies from a cut reply."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from manifold_milvus import Euclidean, admin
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
