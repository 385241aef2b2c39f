"""Collections that plain pymilvus made, and goes on writing."""

import json
from copy import deepcopy
from functools import partial
from itertools import chain

import numpy as np
import pytest
from pymilvus import DataType, MilvusClient
from scipy.spatial.distance import cdist

from manifold_milvus import (
    SPD,
    CollectionError,
    InvalidInputError,
    ManifoldClient,
    StoreError,
    admin,
    cli,
)
from manifold_milvus.engine import Engine
from tests import faults, oracles, proxy
from tests.oracles import assert_brute_force
from tests.spectral.test_client import assert_spectral

VECTORS, QUERIES = np.split(np.random.default_rng(0).normal(size=(305, 4)).astype("f4"), [300])
KEYS = [f'key "{n:03}"' for n in range(300)]
ANGLES = oracles.sphere(QUERIES.astype(float), VECTORS.astype(float))


def make(milvus, name, metric, vectors=VECTORS, *, partition_key=False, second_vector=False):
    schema = MilvusClient.create_schema(enable_dynamic_field=True)
    schema.add_field("pk", DataType.VARCHAR, is_primary=True, max_length=20)
    schema.add_field("id", DataType.INT64, is_partition_key=partition_key)
    indexes = MilvusClient.prepare_index_params()
    fields = ["embedding", "other"] if second_vector else ["embedding"]
    for field in fields:
        schema.add_field(field, DataType.FLOAT_VECTOR, dim=4)
        indexes.add_index(field, "FLAT", metric_type=metric)
    milvus.create_collection(name, schema=schema, index_params=indexes)
    rows = [
        {"pk": KEYS[n], "id": n % 3, "title": f"t{n}"} | dict.fromkeys(fields, vector.tolist())
        for n, vector in enumerate(vectors)
    ]
    milvus.insert(name, rows)


def contents(milvus, name):
    rows = milvus.query(name, 'pk != ""', ["*"], consistency_level="Strong")
    return milvus.describe_collection(name)["fields"], {row["pk"]: dict(row) for row in rows}


def make_plain(milvus, vectors, metric="L2", index="FLAT", nullable=False, **columns):
    schema = MilvusClient.create_schema(enable_dynamic_field=True)
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("v", DataType.FLOAT_VECTOR, dim=vectors.shape[1], nullable=nullable)
    indexes = MilvusClient.prepare_index_params()
    indexes.add_index("v", index, metric_type=metric)
    milvus.create_collection("c", schema=schema, index_params=indexes)
    milvus.insert("c", rows_of(range(len(vectors)), vectors, **columns))
    milvus.flush("c")


def rows_of(ids, vectors, **columns):
    return [
        {"id": id_, "v": vectors[n].tolist()} | {key: own[n] for key, own in columns.items()}
        for n, id_ in enumerate(ids)
    ]


def test_a_short_reply_of_an_approximate_index_proves_nothing(lite):
    make_plain(lite.milvus, VECTORS, "IP", "IVF_FLAT")
    lite.attach("c", manifold="sphere")
    assert_brute_force(lite.search("c", QUERIES, limit=100), ANGLES, 100, atol=1e-6)


def test_very_long_vectors_are_found(lite):
    vectors = VECTORS * np.float32([1e8, 1, 1, 1]) + np.float32([1.7e9, 0, 0, 0])
    make_plain(lite.milvus, vectors)
    lite.attach("c")
    assert_brute_force(lite.search("c", vectors[:5]), cdist(vectors[:5], vectors), 10)


@pytest.mark.parametrize("options", [{"limit": 9}, {"radius": 1e30}, {"limit": 9, "candidates": 9}])
def test_rows_that_milvus_cannot_rank_are_found_or_nothing_is_certified(client, name, options):
    vectors = np.concatenate([VECTORS[:5], 1e25 * VECTORS[5:8]])
    make(client.milvus, name, "L2", vectors)
    client.attach(name)
    found = client.search(name, QUERIES[:1], **options)
    expected = [KEYS[row] for row in cdist(QUERIES[:1], vectors)[0].argsort()]
    assert found.certified[0] == ("candidates" not in options)
    assert found.ids[0].tolist() == expected or not found.certified[0]


def test_a_short_reply_of_directions_calls_for_no_scan(lite, monkeypatch):
    make_plain(lite.milvus, VECTORS[:5], "COSINE")
    lite.attach("c")
    monkeypatch.delattr("manifold_milvus.store.rows.StoredRows.scan")
    assert_brute_force(lite.search("c", QUERIES), ANGLES[:, :5], 5, atol=1e-5)


def test_a_field_that_may_be_null_is_refused(lite):
    make_plain(lite.milvus, VECTORS, nullable=True)
    with pytest.raises(InvalidInputError, match="null"):
        lite.attach("c")


@pytest.mark.parametrize(("metric", "factor", "shift"), [("L2", 1, 100), ("COSINE", 0, 0)])
def test_rows_that_the_owner_moves_away_leave_the_ranking(lite, metric, factor, shift):
    make_plain(lite.milvus, VECTORS, metric)
    lite.attach("c")
    lite.build_spectral("c")
    moved = lite.search("c", QUERIES[0], limit=70, rerank="spectral").ids[0, 12:].tolist()
    lite.milvus.upsert("c", rows_of(moved, factor * VECTORS[moved] + shift))
    for limit in (20, 80):
        (found,) = lite.search("c", QUERIES[0], limit=limit, rerank="spectral").ids
        assert len(found) == limit
        assert set(found[:20]).isdisjoint(moved)


def test_items_follow_their_rows_and_stay_within_their_tenant(lite):
    items, tenants = [n % 150 // 3 for n in range(300)], [n // 150 for n in range(300)]
    make_plain(lite.milvus, VECTORS, item=items, tenant=tenants)
    lite.attach("c")
    lite.build_spectral("c", group_by="item", partition_by="tenant")
    before = lite.search_items("c", [VECTORS[:3]], "tenant == 0")
    lite.milvus.delete("c", filter="tenant == 1")
    after = lite.search_items("c", [VECTORS[:3]], "tenant == 0")
    np.testing.assert_allclose(after.scores, before.scores)
    lite.milvus.upsert("c", rows_of(range(3), VECTORS, item=[777] * 3, tenant=tenants))
    renamed = lite.search_items("c", [VECTORS[:3]], "tenant == 0").ids
    assert (0 in before.ids, 0 in renamed, 777 in renamed) == (True, False, True)


@pytest.mark.parametrize("metric", ["COSINE", "L2"])
def test_it_is_searched_exactly_and_left_as_it_was(uri, client, name, metric):
    make(client.milvus, name, metric, partition_key=metric == "L2")
    before, distances = (
        contents(client.milvus, name),
        ANGLES if metric == "COSINE" else cdist(QUERIES, VECTORS),
    )
    assert_brute_force(client.search(name, QUERIES), distances, 10, KEYS, atol=1e-6)
    assert name not in client.list_collections()
    assert cli.main(["attach", name, "--uri", uri]) == 0
    with ManifoldClient(uri) as later:
        assert name in later.list_collections()
        assert_brute_force(later.search(name, QUERIES), distances, 10, KEYS, atol=1e-6)
        assert_brute_force(later.snapshot(name).search(QUERIES), distances, 10, KEYS, atol=1e-6)
        found = later.search(name, QUERIES, "id == 1", output_fields=["*"])
        assert_brute_force(
            found, np.where(np.arange(300) % 3 == 1, distances, np.inf), 10, KEYS, atol=1e-6
        )
        hit = found[0][0]
        assert (hit["entity"]["id"], hit["entity"]["title"]) == (1, f"t{KEYS.index(hit['id'])}")
        assert later.get(name, KEYS[5], ["title"]) == [{"id": KEYS[5], "title": "t5"}]
        later.build_spectral(name, rank=16)
        assert admin.evaluate(later, name, queries=5)["searches"][-1]["recall"] == 1
        table = next(
            n for n in later.milvus.list_collections() if later.catalog.open(name).checksum in n
        )
        assert later.attach(name)["spectral"]["rank"] == 16

    for change in (
        lambda: client.drop_collection(name),
        lambda: client.upsert(name, VECTORS[0], KEYS[0]),
        lambda: client.delete(name, KEYS[0]),
        lambda: client.rename_collection(name, f"{name}_new"),
        lambda: admin.reindex(client, name),
    ):
        with pytest.raises(CollectionError, match="only attached"):
            change()
    client.detach(name)
    assert contents(client.milvus, name) == before
    assert not client.milvus.has_collection(table)
    assert not any(client.milvus.describe_collection(name)["properties"].values())
    assert name not in client.list_collections()


def test_spectral_ranking_follows_the_owners_writes(client, name):
    milvus = client.milvus
    make(milvus, name, "COSINE")
    client.attach(name)
    client.build_spectral(name, rank=300)
    between = oracles.sphere(VECTORS.astype(float), VECTORS.astype(float))
    found = client.search(name, QUERIES, limit=40, rerank="spectral", output_fields=["title"])
    numbered = deepcopy(found)
    for hit in chain.from_iterable(numbered):
        hit["id"] = KEYS.index(hit["id"])
    assert_spectral(numbered, between, ANGLES, 40)

    gone, moved = found.ids[0, [0, 20]].tolist(), found.ids[0, 15]
    milvus.delete(
        name, filter=f"title in {[hit['entity']['title'] for hit in found[0] if hit['id'] in gone]}"
    )
    milvus.upsert(name, [{"pk": moved, "id": 0, "embedding": (-QUERIES[0]).tolist()}])
    milvus.insert(name, [{"pk": "new", "id": 0, "embedding": QUERIES[0].tolist()}])
    milvus.insert(name, [{"pk": "zero", "id": 0, "embedding": [0.0] * 4}])
    ids = client.search(name, QUERIES[0], limit=40, rerank="spectral").ids[0].tolist()
    assert (ids[0], len(ids)) == ("new", 40)
    assert not {*gone, moved, "zero"} & set(ids)
    assert client.search(name, -QUERIES[0], limit=1, rerank="spectral").ids == [[moved]]

    hits = milvus.search(name, QUERIES.tolist(), limit=20, consistency_level="Strong")
    assert client.rerank(name, QUERIES, hits, by="spectral")[0][0]["id"] == "new"


def test_an_owners_fields_called_id_and_point_can_be_read(client, name):
    make(client.milvus, name, "L2")
    client.milvus.upsert(name, [{"pk": "a", "id": 7, "embedding": [9.0] * 4, "point": "north"}])
    client.attach(name)
    for source in (partial(client.search, name), client.snapshot(name).search):
        ((hit,),) = source([[9] * 4], "id == 7", output_fields=["id", "point"])
        assert (hit["id"], hit["entity"]) == ("a", {"id": 7, "point": "north"})
    assert client.get(name, "a", ["id", "point"]) == [{"pk": "a", "id": 7, "point": "north"}]
    assert client.query(name, "id == 7", ["id"]) == [{"pk": "a", "id": 7}]


def test_an_inner_product_is_searched_by_angle_at_any_length(lite):
    make(lite.milvus, "unit", "IP", VECTORS / np.linalg.norm(VECTORS, axis=1, keepdims=True))
    assert lite.attach("unit")["manifold"]["kind"] == "sphere"
    assert_brute_force(lite.search("unit", QUERIES), ANGLES, 10, KEYS, certified=False, atol=1e-6)
    make(lite.milvus, "any", "IP")
    lite.attach("any")
    assert_brute_force(lite.search("any", QUERIES), ANGLES, 10, KEYS, atol=1e-6)


def test_vectors_may_be_the_points_of_any_manifold(lite):
    points, queries = np.split(oracles.covariances(55, n=2).astype("f4"), [50])
    make(lite.milvus, "c", "L2", points.reshape(50, 4), second_vector=True)
    with pytest.raises(InvalidInputError, match="vector_field="):
        lite.attach("c")
    with pytest.raises(InvalidInputError, match="holds 4 numbers"):
        lite.attach("c", vector_field="other", manifold=SPD(n=3))
    lite.attach("c", vector_field="other", manifold=SPD(n=2))
    distances = oracles.spd(queries.astype(float), points.astype(float))
    assert_brute_force(lite.search("c", queries), distances, 10, KEYS[:50])


def test_the_owners_partitions_scope_reads(client, name):
    make(client.milvus, name, "L2")
    client.milvus.create_partition(name, "late")
    client.milvus.insert(
        name, [{"pk": "a", "id": 0, "embedding": [9.0] * 4}], partition_name="late"
    )
    assert client.attach(name)["count"] == 301
    assert client.search(name, QUERIES[0], partition_names=["late"]).ids == [["a"]]


def test_a_partition_that_the_owner_has_released_stays_released(server_uri, client, name):
    if not client.catalog.engine.capabilities.distributed:
        pytest.skip("Lite releases only whole collections")
    make(client.milvus, name, "L2")
    client.milvus.create_partition(name, "cold")
    client.milvus.insert(
        name, [{"pk": "a", "id": 0, "embedding": [9.0] * 4}], partition_name="cold"
    )
    client.milvus.release_partitions(name, ["cold"])
    assert client.attach(name)["count"] == 300
    assert_brute_force(client.search(name, QUERIES), cdist(QUERIES, VECTORS), 10, KEYS, atol=1e-6)
    with pytest.raises(StoreError, match="not loaded"):
        client.count(name, partition_names=["cold"])
    assert client.milvus.get_load_state(name, "cold")["state"].name == "NotLoad"


def test_an_owners_json_text_comes_back_as_text(lite):
    schema = MilvusClient.create_schema()
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("v", DataType.FLOAT_VECTOR, dim=2)
    schema.add_field("note", DataType.JSON)
    indexes = MilvusClient.prepare_index_params()
    indexes.add_index("v", "FLAT", metric_type="L2")
    lite.milvus.create_collection("c", schema=schema, index_params=indexes)
    notes = ["[draft] x", "{a}", "[1,2]", "plain", [1, 2], {"a": "é"}]
    lite.milvus.insert(
        "c", [{"id": n, "v": [0, n], "note": json.dumps(note)} for n, note in enumerate(notes)]
    )
    lite.attach("c")
    assert [row["note"] for row in lite.query("c")] == notes


@pytest.mark.parametrize("narrow_type", proxy.NARROW)
@pytest.mark.parametrize("metric", ["COSINE", "L2"])
def test_narrow_floats_on_a_simulated_server(tmp_path, narrow_type, metric):
    vectors = VECTORS.astype(proxy.NARROW[narrow_type]).astype(float)
    with proxy.pretending(tmp_path, "2.6.12") as server, ManifoldClient(server.uri) as client:
        make(client.milvus, "c", metric, vectors)
        server.narrow_type = narrow_type
        client.attach("c")
        distances = (oracles.sphere if metric == "COSINE" else cdist)(
            QUERIES.astype(float), vectors
        )
        assert_brute_force(client.search("c", QUERIES), distances, 10, KEYS)
        client.build_spectral("c", rank=8)
        assert client.search("c", vectors[7], limit=1, rerank="spectral").ids == [[KEYS[7]]]


@pytest.mark.parametrize("metric", ["L2", "COSINE"])
def test_scores_stand_for_distances_unless_rows_nearly_tie(lite, metric):
    rng = np.random.default_rng(1)
    vectors, query = np.split(rng.normal(size=(61, 16)).astype("f4"), [60])
    measure = cdist if metric == "L2" else oracles.sphere
    make_plain(lite.milvus, vectors, metric, title=[f"t{n}" for n in range(60)])
    lite.attach("c")

    def search():
        verbs = []
        with faults.intercepted(lambda verb, send: verbs.append(verb) or send()):
            found = lite.search("c", query, output_fields=["title"])
        assert_brute_force(
            found, measure(query.astype(float), vectors.astype(float)), 10, atol=1e-5
        )
        assert found.certified.all()
        assert [hit["entity"] for hit in found[0]] == [{"title": f"t{n}"} for n in found.ids[0]]
        return verbs, found

    verbs, found = search()
    assert verbs == ["Search"]
    assert found.n_geodesics == [0]

    # A copy of the nearest row, but for its last bit, is told from it only by its vector.
    close = vectors[found.ids[0, :1]]
    close[0, 0] = np.nextafter(close[0, 0], query[0, 0])
    vectors = np.vstack([vectors, close])
    lite.milvus.insert("c", rows_of([60], close, title=["t60"]))
    verbs, found = search()
    assert verbs == ["Search", "Query"]
    assert found.n_geodesics == [2]
    assert found.ids[0, 0] == measure(query.astype(float), vectors.astype(float)).argmin()


def test_the_owners_key_can_be_the_only_field_asked_for(lite):
    make(lite.milvus, "c", "L2")
    lite.attach("c")
    (hits,) = lite.search("c", QUERIES[0], output_fields=["pk"])
    assert [hit["entity"] for hit in hits] == [{"pk": hit["id"]} for hit in hits]


def test_a_build_that_two_collections_share_outlasts_a_rebuild(lite):
    make(lite.milvus, "a", "L2")
    make(lite.milvus, "b", "L2")
    lite.attach("a")
    lite.build_spectral("a")
    lite.milvus.alter_collection_properties("b", lite.milvus.describe_collection("a")["properties"])
    lite.build_spectral("a")
    assert admin.verify(lite, "b")["ok"]


def test_a_build_outlasts_renames_during_the_drop_of_another_collection(lite):
    for name in ("live", "built"):
        lite.create_collection(name, SPD(n=3))
    lite.insert("built", oracles.covariances(30))
    lite.build_spectral("built")
    lite.rename_collection("built", "staging")
    real, engine, pending = Engine.describe, lite.catalog.engine, [True]

    def describe(self, name):
        if name == "staging" and pending and pending.pop():
            engine.rename("live", "old")
            engine.rename("staging", "live")
        return real(self, name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "describe", describe)
        lite.drop_collection("other")
    assert not pending
    assert admin.verify(lite, "live")["ok"]


def test_fields_belong_to_the_version_of_a_row_that_was_measured(lite):
    vectors = np.float32(
        [[20 + 3 * n, 0] for n in range(9)] + [[0, 100 + n / 9] for n in range(50)]
    )
    make_plain(lite.milvus, vectors, version=[0] * 59)
    lite.attach("c")
    moved = rows_of([0], np.float32([[0, 99]]), version=[1])
    with faults.after_first("Search", lambda: lite.milvus.upsert("c", moved)):
        found = lite.search("c", [[0, 0], [0, 98.5]], radius=12, output_fields=["version"])
    assert found[1][0] == {"id": 0, "distance": pytest.approx(0.5), "entity": {"version": 1}}
