"""The service over collections that pymilvus made."""

import json
import time

import numpy as np
import pytest
from pymilvus import DataType

from manifold_milvus import InvalidInputError
from manifold_milvus.serve import create_app
from tests import plain
from tests.ecosystem.test_serve import serving
from tests.spectral.test_without_a_build import QUERIES, VECTORS, by_angle, owners, reranked

QUERY = {"data": QUERIES[0].tolist()}
RERANKED = reranked(by_angle(QUERIES[0]), VECTORS)[:10]
BODIES = {
    "search": QUERY | {"rerank": "spectral"},
    "rerank": QUERY | {"candidate_ids": [1, 2]},
    "get": {"ids": [1]},
    "upsert": QUERY | {"ids": [1]},
    "delete": {"ids": [1]},
}


def answers(http, name):
    """The status and text of each route, without the collection's name."""
    replies = [http.post(f"/collections/{name}/{verb}", json=body) for verb, body in BODIES.items()]
    replies.append(http.get(f"/collections/{name}"))
    return [(reply.status_code, reply.text.replace(name, "NAME")) for reply in replies]


def ids_of(reply):
    assert reply.status_code == 200, reply.text
    return [int(hit["id"]) for hit in reply.json()["results"][0]]


def wait_out_the_lease(client):
    time.sleep(client.catalog.engine.capabilities.lease_seconds)


def test_one_that_is_not_named_is_like_one_that_does_not_exist(client, uri, name):
    owners(client, name)
    client.milvus.create_alias(name, f"{name}_alias")
    # It has no index, so opening it would fail with an error that names its field.
    schema = client.milvus.create_schema()
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("private", DataType.FLOAT_VECTOR, dim=16)
    client.milvus.create_collection(f"{name}_bare", schema=schema)
    for named in ([], ["another"]):
        with serving(uri, allow_writes=True, collections=named) as http:
            missing = answers(http, f"{name}_missing")
            assert {status for status, _ in missing} == {404}
            for suffix in ("", "_alias", "_bare"):
                assert answers(http, name + suffix) == missing
            assert name not in http.get("/collections").text


def test_one_name_is_not_taken_for_a_list_of_its_parts(lite_uri):
    with pytest.raises(InvalidInputError, match="a list of names"):
        create_app(lite_uri, collections="docs_public")


def test_a_detach_ends_the_service_of_a_collection(client, uri, name):
    owners(client, name)
    client.milvus.create_alias(name, alias := f"{name}_alias")
    client.attach(name)
    with serving(uri, allow_writes=True) as http:
        for own in (name, alias):
            assert [status for status, _ in answers(http, own)] == [200, 200, 200, 409, 409, 200]
        client.detach(name)
        wait_out_the_lease(client)
        assert answers(http, name) == answers(http, alias) == answers(http, f"{name}_missing")
        assert name not in http.get("/collections").text


@pytest.mark.parametrize("by", ["spectral", "local"])
def test_one_that_is_named_is_reranked_and_never_written(client, uri, name, by):
    owners(client, name)
    with serving(uri, allow_writes=True, collections=[name]) as http:
        found = http.post(f"/collections/{name}/search", json=QUERY | {"rerank": by})
        assert ids_of(found) == RERANKED
        assert http.get("/collections").json() == {"collections": [name]}
        assert http.get(f"/collections/{name}").json()["attached"] is False
        for verb in ("upsert", "delete"):
            refusal = http.post(f"/collections/{name}/{verb}", json=BODIES[verb])
            assert (refusal.status_code, "only read" in refusal.text) == (409, True)


@pytest.mark.parametrize("is_named", [False, True])
def test_an_alias_moves_to_a_collection_without_a_build(client, uri, name, is_named):
    alias, newer = f"{name}_alias", f"{name}_2"
    owners(client, name)
    owners(client, newer)
    client.build_spectral(name)
    client.milvus.create_alias(name, alias)
    with serving(uri, collections=[alias] if is_named else []) as http:

        def search():
            return http.post(f"/collections/{alias}/search", json=BODIES["search"])

        assert ids_of(search()) != RERANKED
        client.milvus.alter_alias(newer, alias)
        if not is_named:
            assert (search().status_code, newer in search().text) == (404, False)
            client.attach(newer)
        assert ids_of(search()) == RERANKED


@pytest.mark.parametrize("key", ["id", "pk"])
def test_rerank_takes_hits_as_milvus_returns_them(client, uri, name, key):
    large, milvus = 2**60, client.milvus
    milvus.create_collection(name, 16, key, consistency_level="Strong")
    rows = [{key: large + n, "vector": vector, "id": large + n} for n, vector in enumerate(VECTORS)]
    milvus.insert(name, rows if key == "id" else [row | {"id": 7} for row in rows])
    found = milvus.search(name, QUERIES[:1], limit=64, output_fields=["id"])[0]
    ids = [hit.id for hit in found]
    expected = [large + n for n in reranked(np.array(ids) - large, VECTORS)[:10]]
    forms = {
        "pymilvus": json.loads(json.dumps([dict(hit) for hit in found])),
        "REST": [{"id": 7, key: id_, "distance": 0.5} for id_ in ids],
        "REST with text": [{key: str(id_), "distance": 0.5} for id_ in ids],
        "under id": [{"id": str(id_), "distance": 0.5} for id_ in ids],
    }
    with serving(uri, collections=[name]) as http:

        def rerank(candidates):
            body = QUERY | {"candidate_ids": candidates, "by": "spectral", "limit": 10}
            return http.post(f"/collections/{name}/rerank", json=body)

        for form, hits in forms.items():
            assert ids_of(rerank(hits)) == ids_of(rerank([hits])) == expected, form
        refusal = rerank([ids[0], {"distance": 0.5}])
        assert refusal.status_code == 422
        assert f"candidate 1 has no id; give it under {key!r}" in refusal.json()["detail"]


def test_rerank_gives_one_hit_for_each_document(lite, lite_uri):
    plain.create(lite.milvus, "c", 16, "COSINE", dynamic=True)
    plain.insert(lite.milvus, "c", VECTORS, doc=[n % 24 for n in range(600)])
    body = QUERY | {"candidate_ids": by_angle(QUERIES[0])[:64].tolist(), "by": "local"}
    expected = lite.search("c", QUERIES[0], limit=5, rerank="local", group_by_field="doc")
    with serving(lite_uri, collections=["c"]) as http:
        found = http.post(
            "/collections/c/rerank", json=body | {"group_by_field": "doc", "limit": 5}
        )
    assert ids_of(found) == expected.ids[0].tolist()
    assert len({hit["entity"]["doc"] for hit in found.json()["results"][0]}) == 5
