import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import current_thread

import numpy as np
import pytest
from pymilvus import DataType

from manifold_milvus import (
    HPD,
    SPD,
    InvalidInputError,
    ManifoldClient,
    SpecError,
    admin,
)
from manifold_milvus.testing import random_points
from tests import faults, oracles
from tests.oracles import assert_brute_force

POINTS, QUERIES = np.split(oracles.covariances(305), [300])
DISTANCES = oracles.spd(QUERIES, POINTS)


def contents(client, name):
    rows = {p: client.query(name, partition_names=[p]) for p in client.list_partitions(name)}
    return {
        p: [repr(sorted((row | {"point": row["point"].tobytes()}).items())) for row in rows[p]]
        for p in rows
    }


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_an_export_restores_the_collection_on_either_engine(client, name, tmp_path, suffix):
    points = random_points(HPD(n=2), 6)
    ids = ["1", "007", "=cmd()", 'a"\n', "é ", ""]
    metadata = [
        {"a": 1},
        {"a": 1.0, "b": None},
        {"a": "1"},
        {},
        {"l": [1, {"x": "\u2028\n"}]},
        {"z": -0.0},
    ]
    with ManifoldClient(tmp_path / "source.db") as source:
        source.create_collection(
            "c", HPD(n=2, shrinkage=0.1), points, id_type=str, index_type="LSH"
        )
        for partition in ("used", "empty"):
            source.create_partition("c", partition)
        source.insert("c", points[:4], ids[:4], metadata[:4])
        source.insert("c", points[4:], ids[4:], metadata[4:], partition_name="used")
        assert admin.export_collection(source, "c", tmp_path / f"out.{suffix}")["count"] == 6
        for expected in (6, 0):
            assert (
                admin.import_files(client, name, [tmp_path / f"out.{suffix}"])["imported"]
                == expected
            )
        assert contents(client, name) == contents(source, "c")
        client.upsert(name, points[0], ids[0], metadata[:1], partition_name="empty")
        admin.import_files(client, name, [tmp_path / f"out.{suffix}"], upsert=True)
        assert contents(client, name) == contents(source, "c")
        restored, original = client.catalog.open(name).spec, source.catalog.open("c").spec
        assert (restored.adapter, restored.hashes) == (original.adapter, original.hashes)


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_an_empty_collection_exports_too(lite, tmp_path, suffix):
    lite.create_collection("c", SPD(n=3), id_type=str)
    admin.export_collection(lite, "c", tmp_path / f"out.{suffix}")
    admin.import_files(lite, "d", [tmp_path / f"out.{suffix}"])
    assert lite.describe_collection("d") == lite.describe_collection("c") | {"collection_name": "d"}


def test_an_ordinary_collection_is_copied(client, name, rng):
    vectors = rng.normal(size=(40, 4)).astype(np.float32)
    schema = client.milvus.create_schema(enable_dynamic_field=True)
    schema.add_field("key", DataType.VARCHAR, is_primary=True, max_length=8)
    schema.add_field("embedding", DataType.FLOAT_VECTOR, dim=4)
    schema.add_field("tags", DataType.ARRAY, element_type=DataType.INT64, max_capacity=2)
    index = client.milvus.prepare_index_params()
    index.add_index("embedding", "FLAT", metric_type="L2")
    client.milvus.create_collection(f"{name}_plain", schema=schema, index_params=index)
    rows = [
        {"key": str(n), "embedding": v, "tags": [n, 1], "free": "x"} for n, v in enumerate(vectors)
    ]
    client.milvus.insert(f"{name}_plain", rows)
    assert admin.import_collection(client, name, f"{name}_plain", "sphere")["imported"] == 40
    (row,) = client.get(name, "7")
    np.testing.assert_array_equal(row.pop("point"), vectors[7])
    assert row == {"id": "7", "tags": [7, 1], "free": "x"}


def tamper(client, name, id_, change):
    (row,) = client.milvus.get(name, id_, consistency_level="Strong")
    client.milvus.upsert(name, [row | change(client.catalog.open(name).layout.fields, row)])


def test_verify_names_damaged_rows_and_reindex_mends_vectors(client, name):
    client.create_collection(name, SPD(n=3), sample=POINTS)
    client.insert(name, POINTS, range(300))
    assert admin.verify(client, name)["ok"]
    tamper(
        client,
        name,
        5,
        lambda fields, row: {fields.vector: np.float32(1.001) * np.array(row[fields.vector], "f4")},
    )
    tamper(client, name, 9, lambda fields, row: {fields.points[0]: row[fields.points[0]][:-8]})
    damaged = {line["id"]: line["problem"] for line in admin.verify(client, name)["damaged"]}
    assert damaged.keys() == {5, 9}
    assert "unreadable" in damaged[9]
    with pytest.raises(SpecError, match="id 9"):
        admin.reindex(client, name)
    client.upsert(name, POINTS[9], 9)
    admin.reindex(client, name)
    assert admin.verify(client, name)["ok"]


def test_verify_checks_spectral_data(lite):
    lite.create_collection("c", SPD(n=3))
    lite.insert("c", POINTS, range(300))
    lite.build_spectral("c", rank=8)
    (table,) = [name for name in lite.milvus.list_collections() if "spectral" in name]
    assert admin.verify(lite, "c")["ok"]
    lite.milvus.upsert(table, [lite.milvus.get(table, 2)[0] | {"vector": [9.0] * 8}])
    assert "damaged" in admin.verify(lite, "c")["problems"][0]
    lite.milvus.drop_collection(table)
    assert "build-spectral" in admin.verify(lite, "c")["problems"][0]


def test_a_damaged_spec_is_rebuilt_from_the_manifold(uri, name):
    with ManifoldClient(uri) as client:
        client.create_collection(name, SPD(n=3), sample=POINTS)
        client.insert(name, POINTS, range(300), {"n": range(300)})
        before = contents(client, name)
        client.milvus.alter_collection_properties(name, {"manifold_milvus.spec": "lost"})
        assert "reindex" in admin.verify(client, name)["problems"][0]
    with ManifoldClient(uri) as client:
        with pytest.raises(SpecError, match="--manifold"):
            admin.reindex(client, name)
        with pytest.raises(InvalidInputError, match="--shape"):
            admin.reindex(client, name, "grassmann")
        admin.reindex(client, name, "spd")
        assert contents(client, name) == before
        assert_brute_force(client.search(name, QUERIES), DISTANCES, 10)


def test_evaluate_notices_a_drifted_pole_and_a_weak_index(lite):
    lite.create_collection("c", SPD(n=3), sample=np.diag([1e3, 1, 1e-3]))
    lite.insert("c", POINTS, range(300))
    before = admin.evaluate(lite, "c", queries=20)
    assert before["pole_drift"] > 2
    assert "reindex" in before["recommendation"]
    assert before["searches"][0]["recall"] < before["searches"][-1]["recall"] == 1
    admin.reindex(lite, "c")
    after = admin.evaluate(lite, "c", queries=20)
    assert after["pole_drift"] < 0.01
    assert after["searches"][-1]["geodesics"] < before["searches"][-1]["geodesics"] / 2
    assert "Keep the defaults" in after["recommendation"]
    admin.set_index(lite, "c", "LSH", {"K": 30, "L": 1})
    assert "FLAT" in admin.evaluate(lite, "c", queries=20)["recommendation"]


def test_whole_reads_end_although_a_row_arrives_after_each_request(client, name, tmp_path):
    client.create_collection(name, SPD(n=3))
    client.insert(name, POINTS, range(300))
    ids, is_writing = count(1000), []

    def append(verb, send):
        if verb == "Query" and not is_writing:
            is_writing.append(True)
            client.upsert(name, POINTS[0], id_ := next(ids))
            assert id_ < 1100
            is_writing.clear()
        return send()

    with faults.intercepted(append):
        assert admin.export_collection(client, name, tmp_path / "out.npz")["count"] >= 300
        assert admin.verify(client, name)["checked"] >= 300
        assert len(client.snapshot(name)) >= 300


def test_clients_carry_on_through_a_reindex(uri, client, name):
    client.create_collection(name, SPD(n=3), sample=1e3 * POINTS[:1])
    client.create_partition(name, "far")
    client.insert(name, POINTS, range(300))
    client.milvus.create_alias(name, f"{name}_alias")
    acknowledged, phases = [], set()

    def write(other):
        for id_ in count(1000):
            other.upsert(name, 1e6 * POINTS[id_ % 300], id_, partition_name="far")
            acknowledged.append(id_)
            phases.add(other.describe_collection(name)["reindexing"])
            if rebuild.done():
                return

    def await_a_write(verb, send):
        # Without this, a quick reindex could end before any write has met it.
        while verb == "Flush" and current_thread() is rebuilding[0] and True not in phases:
            time.sleep(0.01)
        return send()

    def reindex():
        rebuilding.append(current_thread())
        admin.reindex(client, f"{name}_alias")

    rebuilding = []
    with (
        ManifoldClient(uri) as other,
        ThreadPoolExecutor() as pool,
        faults.intercepted(await_a_write),
    ):
        rebuild = pool.submit(reindex)
        writing = pool.submit(write, other)
        while not rebuild.done():
            for target in (name, f"{name}_alias"):
                assert_brute_force(other.search(target, QUERIES), DISTANCES, 10)
        rebuild.result()
        writing.result()
        stored = other.query(f"{name}_alias", output_fields=["id"], partition_names=["far"])
    assert [row["id"] for row in stored] == acknowledged
    assert phases == {True, False}
    assert admin.verify(client, name)["ok"]
