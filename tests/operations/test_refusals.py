"""Milvus refuses one request of a call, or holds something that an administrator has changed."""

import errno
import json
import uuid
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from pymilvus import DataType, MilvusClient

from manifold_milvus import (
    SPD,
    AccessDeniedError,
    CollectionBusyError,
    CollectionError,
    InvalidInputError,
    ManifoldClient,
    PartialWriteError,
    SpecError,
    StoreError,
    admin,
)
from manifold_milvus.engine import Scope
from manifold_milvus.errors import DamagedSpecError, RefusedError, StaleError
from manifold_milvus.filters.parsing import parse, undeclared
from manifold_milvus.store import spec_storage, swap
from manifold_milvus.store.build_table import table_in_service
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.spec import Spec
from manifold_milvus.store.swap import ReindexLock
from manifold_milvus.store.writer import confirmed_ids
from tests import faults, oracles, proxy

POINTS = oracles.covariances(60)


def fill(client):
    client.create_collection("c", SPD(n=3), POINTS)
    client.insert("c", POINTS, range(60))
    return client


@pytest.fixture
def filled(lite):
    return fill(lite)


@pytest.fixture
def served(simulated):
    server, client = simulated("2.6.12")
    return server, fill(client)


def make_plain(milvus, metric="L2", **fields):
    schema = MilvusClient.create_schema()
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("v", DataType.FLOAT_VECTOR, dim=2)
    for name, kind in fields.items():
        schema.add_field(name, kind)
    milvus.create_collection("plain", schema=schema)
    values = {name: {} if kind == DataType.JSON else 1 for name, kind in fields.items()}
    milvus.insert("plain", [{"id": 1, "v": [3.0, 4.0]} | values])
    if metric:
        indexes = MilvusClient.prepare_index_params()
        indexes.add_index("v", "FLAT", metric_type=metric)
        milvus.create_index("plain", indexes)


def test_a_refused_drop_is_raised(served):
    _, client = served
    with faults.failing("DropCollection"), pytest.raises(RefusedError):
        client.drop_collection("c")
    assert client.count("c") == 60


def test_a_refused_partition_is_raised(filled):
    with faults.failing("CreatePartition"), pytest.raises(RefusedError):
        filled.create_partition("c", "p")
    assert not filled.has_partition("c", "p")
    assert not filled.has_partition("c", "no name")


def test_too_many_replicas_are_refused_by_name(simulated):
    _, client = simulated("2.6.12")
    with (
        faults.failing("LoadCollection"),
        pytest.raises(InvalidInputError, match="replica_number=3"),
    ):
        client.create_collection("c", SPD(n=3), replica_number=3)
    assert client.milvus.list_collections() == []


def test_a_large_write_outlasts_the_rate_limit_of_flushes_and_reports_any_other(lite):
    lite.create_collection("c", SPD(n=3))
    many = np.resize(POINTS, (1000, 3, 3))
    with faults.failing("Flush", RefusedError("Flush", "rate limit", proxy.RATE_LIMIT)):
        lite.insert("c", many, range(1000))
    with faults.failing("Flush"), pytest.raises(PartialWriteError, match="not flushed") as raised:
        lite.insert("c", many, range(1000, 2000))
    assert len(raised.value.stored) == 1000
    assert lite.count("c") == 2000


def test_a_write_is_repeated_but_not_for_ever(filled):
    stale = StaleError("try again")
    with faults.failing("Delete", stale, times=2):
        filled.delete("c", 0)
    with faults.failing("Delete", stale, times=99), pytest.raises(CollectionBusyError):
        filled.delete("c", 1)
    assert filled.count("c") == 59


def test_a_writer_says_so_if_it_cannot_end_a_dead_reindex(filled, monkeypatch):
    filled.catalog.open("c").set_properties(ReindexLock("dead", "c", True).as_property())
    monkeypatch.setattr(swap, "release", lambda *_: None)
    with pytest.raises(CollectionBusyError, match="was interrupted"):
        filled.delete("c", 0)


def test_a_reindex_that_cannot_clean_up_says_so(filled):
    with (
        faults.failing("RenameCollection"),
        faults.failing("DropCollection"),
        pytest.raises(RefusedError, match="Its copy is left"),
    ):
        admin.reindex(filled, "c")
    admin.abort_reindex(filled, "c")
    assert filled.milvus.list_collections() == ["c"]
    assert filled.count("c") == 60


def test_a_reindex_gives_up_on_a_copy_that_never_matches(filled, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Collection, "count", lambda *_: 61)
        with pytest.raises(StoreError, match="has 61 rows where 60"):
            admin.reindex(filled, "c")
    assert filled.count("c") == 60


def test_a_reindex_needs_to_read_the_grants_that_it_would_lose(served):
    server, client = served
    server.denied = {"SelectRole"}
    with pytest.raises(AccessDeniedError, match="SelectRole"):
        admin.reindex(client, "c")
    assert client.milvus.list_collections() == ["c"]


def test_an_old_build_is_left_if_another_collection_may_not_be_read(served, monkeypatch):
    _, client = served
    client.build_spectral("c")
    client.create_collection("secret", SPD(n=3))
    real = client.milvus.describe_collection

    def describe(name, **options):
        if name == "secret":
            raise AccessDeniedError("DescribeCollection")
        return real(name, **options)

    monkeypatch.setattr(client.milvus, "describe_collection", describe)
    client.build_spectral("c")
    assert len(client.milvus.list_collections()) == 4


def test_a_snapshot_needs_the_list_of_partitions_only_to_search_one(served):
    server, client = served
    client.create_partition("c", "p")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Collection, "partitions", property(lambda c: c.engine.partitions("c")))
        server.denied = {"ShowPartitions"}
        snapshot = client.snapshot("c")
    assert snapshot.search(POINTS[3], limit=1).ids == 3
    with pytest.raises(AccessDeniedError, match="ShowPartitions"):
        snapshot.search(POINTS[3], partition_names=["p"])


def test_a_released_collection_is_attached(served):
    _, client = served
    make_plain(client.milvus)
    client.milvus.release_collection("plain")
    client.attach("plain")
    (hits,) = client.search("plain", [0, 0], output_fields=["v"])
    assert hits == [{"id": 1, "distance": 5, "entity": {"v": [3, 4]}}]
    with pytest.raises(InvalidInputError, match="no row has the key"):
        client.search("plain", [0, 0], group_by_field="missing")
    with pytest.raises(InvalidInputError, match="which is no field"):
        client.count("plain", "missing == 1")


def test_a_refusal_of_a_loaded_collection_is_raised(filled):
    make_plain(filled.milvus)
    filled.milvus.load_collection("plain")
    with faults.failing("Query"), pytest.raises(RefusedError):
        filled.attach("plain")


def test_a_collection_without_an_index_is_not_attached(lite):
    make_plain(lite.milvus, metric=None)
    with pytest.raises(CollectionError, match="has no index"):
        lite.attach("plain")


def test_a_reserved_field_is_not_copied(lite):
    make_plain(lite.milvus, point=DataType.INT64)
    with pytest.raises(InvalidInputError, match="which is reserved"):
        admin.import_collection(lite, "copy", "plain", "euclidean")


@pytest.mark.parametrize(("metric", "message"), [(None, "has no index"), ("COSINE", "measures by")])
def test_an_index_that_an_administrator_has_spoilt_is_named(filled, metric, message):
    field = filled.catalog.open("c").layout.fields.vector
    filled.milvus.release_collection("c")
    filled.milvus.drop_index("c", field)
    if metric:
        indexes = MilvusClient.prepare_index_params()
        indexes.add_index(field, "FLAT", metric_type=metric)
        filled.milvus.create_index("c", indexes)
    with pytest.raises(StoreError, match=message):
        filled.search("c", POINTS[0])


def test_a_spec_that_is_lost_during_a_call_is_named(filled):
    opened = filled.catalog.open("c")
    filled.milvus.alter_collection_properties("c", {spec_storage.SPEC_PROPERTY: "lost"})
    with pytest.raises(DamagedSpecError):
        filled.catalog.afresh().reopen(opened)


def test_an_iterator_ends_with_an_error_once_its_collection_is_dropped(filled):
    pages = filled.query_iterator("c", 10)
    filled.drop_collection("c")
    with pytest.raises(StoreError, match="was dropped"):
        pages.next()


def test_a_spec_that_does_not_fit_names_the_place(filled):
    spec = json.loads(filled.catalog.open("c").layout.text) | {"id_type": "float"}
    with pytest.raises(SpecError, match="does not fit this code at id_type"):
        Spec.parse(json.dumps(spec), "c")


@pytest.mark.parametrize(
    ("rows", "manifold", "message"),
    [(0, "spd", "no rows to save"), (60, "kendall", "not settle"), (60, "rotation", "not settle")],
)
def test_a_lost_spec_that_cannot_be_replaced_is_refused(lite, lite_uri, rows, manifold, message):
    lite.create_collection("c", SPD(n=3))
    lite.insert("c", POINTS[:rows], range(rows))
    lite.milvus.alter_collection_properties("c", {spec_storage.SPEC_PROPERTY: "lost"})
    with ManifoldClient(lite_uri) as other, pytest.raises(InvalidInputError, match=message):
        admin.reindex(other, "c", manifold)


def test_a_released_build_is_loaded_and_a_missing_row_is_named(served, tmp_path):
    server, client = served
    client.build_spectral("c")
    table = table_in_service(client.catalog.open("c").properties)
    client.milvus.release_collection(table)
    search = partial(ManifoldClient.search, collection_name="c", data=POINTS[3], rerank="spectral")
    with ManifoldClient(server.uri, cache_dir=tmp_path / "one") as other:
        assert search(other).ids[0, 0] == 3

    engine = client.catalog.engine
    ids = engine.scan(Scope(engine.describe(table)))["id"]
    client.milvus.delete(table, ids.tolist()[:1])
    with ManifoldClient(server.uri, cache_dir=tmp_path / "two") as other:
        with pytest.raises(StoreError, match="damaged"):
            search(other, rerank="fsr")
        assert search(other) == search(other, rerank="local")


def test_a_build_is_held_in_memory_if_the_disk_is_full(filled, lite_uri, tmp_path, monkeypatch):
    filled.build_spectral("c")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    with ManifoldClient(lite_uri, cache_dir=tmp_path / "full") as other:
        assert other.search("c", POINTS[3], rerank="spectral").ids[0, 0] == 3
    assert not list((tmp_path / "full").rglob("*.npy"))


def test_an_export_to_a_full_disk_leaves_no_file(filled, tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (folder := tmp_path / "exports").mkdir()
    monkeypatch.setattr("os.fsync", no_space)
    with pytest.raises(InvalidInputError, match="cannot be written: No space"):
        admin.export_collection(filled, "c", folder / "c.npz")
    monkeypatch.undo()
    assert not list(folder.iterdir())


def test_a_client_of_a_closed_connection_says_so(served):
    server, _ = served
    milvus = MilvusClient(server.uri)
    client = ManifoldClient(milvus)
    milvus.close()
    with pytest.raises(StoreError, match="is closed"):
        client.count("c")


def test_a_server_that_hides_its_version_is_an_error(served):
    server, _ = served
    server.denied = {"GetVersion"}
    with pytest.raises(AccessDeniedError, match="GetVersion"):
        ManifoldClient(server.uri)


@pytest.mark.parametrize(
    ("denied", "step", "status"),
    [("Insert", "search", "skipped"), ("DropCollection", "clean up", "denied")],
)
def test_check_says_what_a_denial_has_kept_it_from(served, denied, step, status):
    server, client = served
    server.denied = {denied, "Upsert"} if denied == "Insert" else {denied}
    lines = {line["check"]: line["status"] for line in admin.check(client)["checks"]}
    assert lines[step] == status


def test_check_notices_an_id_that_is_inserted_twice(lite, monkeypatch):
    monkeypatch.setattr(lite, "insert", lite.upsert)
    lines = {line["check"]: line["detail"] for line in admin.check(lite)["checks"]}
    assert lines["insert"] == "a stored id was inserted again"


def test_verify_counts_an_id_that_plain_pymilvus_has_doubled(server_uri):
    name = f"test_{uuid.uuid4().hex}"
    with ManifoldClient(server_uri) as client:
        client.create_collection(name, SPD(n=3))
        client.insert(name, POINTS[:3], range(3))
        client.milvus.flush(name)
        client.milvus.insert(name, list(client.milvus.get(name, 0, ["*"])))
        problems = admin.verify(client, name)["problems"]
        client.drop_collection(name)
    assert "Milvus counts 4 rows for 3 ids" in problems[0]


def test_a_reindex_refuses_to_lose_a_function_that_an_administrator_has_added(filled, monkeypatch):
    kind = type(filled.catalog.engine)
    real = kind.describe

    def with_a_function(engine, name):
        found = real(engine, name)
        return found and replace(found, functions=("bm25",))

    monkeypatch.setattr(kind, "describe", with_a_function)
    with pytest.raises(CollectionError, match="would lack 'bm25'"):
        admin.reindex(filled, "c")


def test_a_test_that_only_milvus_knows_confirms_no_deletion(served):
    _, client = served
    native = parse("random_sample(0.9)", None, undeclared)
    collection = client.catalog.open("c")
    with pytest.raises(TypeError, match="only an engine"):
        confirmed_ids(collection, Scope(collection.description, native))


def test_json_of_a_collection_without_dynamic_fields_is_tested_for_keys(served):
    _, client = served
    make_plain(client.milvus, info=DataType.JSON)
    client.milvus.insert("plain", [{"id": 2, "v": [1.0, 1.0], "info": {"a": 1}}])
    client.attach("plain")
    assert client.query("plain", 'exists info["a"]', ["id"]) == [{"id": 2}]
