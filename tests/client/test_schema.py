"""Typed fields, partition keys, TTLs and the spec's place."""

import time
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from pymilvus import DataType, FieldSchema

from manifold_milvus import SPD, InvalidInputError, ManifoldClient, admin, cli
from tests import oracles
from tests.oracles import assert_brute_force

POINTS, QUERIES = np.split(oracles.covariances(64), [60])
DISTANCES = oracles.spd(QUERIES, POINTS)
MOMENT = datetime(2026, 3, 1, 12, 0, 0, 7, UTC)
FIELDS = {
    "tenant": str,
    "price": float,
    "stock": int,
    "new": bool,
    "seen": datetime,
    "born": date,
    "tags": list[str],
    "small": FieldSchema("small", DataType.INT8),
}
ROWS = [
    {
        "tenant": f"t{n % 3}",
        "price": n / 4,
        "stock": n,
        "new": n < 5,
        "seen": MOMENT + timedelta(hours=n),
        "born": date(1960, 1, 1 + n % 28),
        "tags": ["all", f"tag{n % 2}"],
        "small": -n,
        "undeclared": [n, None],
    }
    for n in range(60)
]


def metadata(client, name):
    return [
        {k: v for k, v in row.items() if k not in ("id", "point")} for row in client.query(name)
    ]


def test_declared_fields_are_typed_indexed_and_kept_by_every_copy(client, name, tmp_path):
    client.create_collection(name, SPD(n=3), fields=FIELDS, partition_key="tenant", ttl=3600)
    client.insert(name, POINTS, range(60), pd.DataFrame(ROWS))
    types = {f["name"]: f["type"] for f in client.milvus.describe_collection(name)["fields"]}
    assert (types["price"], types["tags"]) == (DataType.DOUBLE, DataType.ARRAY)
    assert {"tenant", "price", "stock", "seen"} <= set(client.milvus.list_indexes(name))

    when = (MOMENT + timedelta(hours=30)).astimezone(timezone(timedelta(hours=-5)))
    condition = 'seen >= {when} and tenant == "t1" and array_contains(tags, "tag0")'
    found = client.search(name, QUERIES, condition, filter_params={"when": when})
    passing = (np.arange(60) >= 30) & (np.arange(60) % 6 == 4)
    assert_brute_force(found, np.where(passing, DISTANCES, np.inf), 10)

    for key, value in [("stock", 1.5), ("seen", 3), ("tags", "a"), ("small", 300), ("new", None)]:
        with pytest.raises(InvalidInputError, match=f"row 1 has the metadata '{key}'"):
            client.upsert(name, POINTS[:2], [0, 1], [ROWS[2], ROWS[2] | {key: value}])

    kept = ("fields", "partition_key", "ttl", "count")
    before = [client.describe_collection(name)[key] for key in kept]
    indexes = len(client.milvus.list_indexes(name))
    for suffix in ("npz", "parquet"):
        admin.export_collection(client, name, tmp_path / f"out.{suffix}")
        admin.import_files(client, f"{name}_{suffix}", [tmp_path / f"out.{suffix}"])
    admin.reindex(client, name)
    for copy in (name, f"{name}_npz", f"{name}_parquet"):
        assert [client.describe_collection(copy)[key] for key in kept] == before
        assert len(client.milvus.list_indexes(copy)) == indexes
        assert metadata(client, copy) == ROWS


def test_optional_fields_hold_none(lite):
    lite.create_collection("c", SPD(n=3), fields={"price": float | None, "seen": datetime | None})
    lite.insert("c", POINTS[:2], [0, 1], [{"price": np.nan}, {"price": 2, "seen": MOMENT}])
    assert metadata(lite, "c") == [{"price": None, "seen": None}, {"price": 2.0, "seen": MOMENT}]
    assert (lite.count("c", "price is null"), lite.count("c", "price != 2")) == (1, 0)


def test_what_an_engine_lacks_is_refused_by_name(client, name):
    capabilities = client.catalog.engine.capabilities
    lacking = {
        "mmap": {"mmap": True} if not capabilities.mmap else None,
        "num_shards": {"num_shards": 2} if not capabilities.distributed else None,
        "optional": {"fields": {"a": int | None}} if not capabilities.nullable_fields else None,
        "NO_SUCH": {"index_type": "NO_SUCH"},
        "partition_key": {"partition_key": "undeclared"},
    }
    for word in filter(lacking.get, lacking):
        with pytest.raises(InvalidInputError, match=word):
            client.create_collection(name, SPD(n=3), **lacking[word])
        assert not client.has_collection(name)


def test_rows_expire_and_the_spec_does_not(uri, client, name):
    client.create_collection(name, SPD(n=3), ttl=timedelta(seconds=3))
    client.insert(name, POINTS[:30], range(30))
    time.sleep(3.1)
    client.insert(name, POINTS[:30:-1], range(29))
    assert client.count(name) == 29
    assert client.delete(name, 29) == {"delete_count": 0}
    client.milvus.alter_collection_properties(name, {"collection.ttl.seconds": "600"})
    with ManifoldClient(uri) as later:
        assert later.get(name, 29) == []
        assert later.get_manifold(name) == SPD(n=3)


def test_plain_pymilvus_sees_only_the_users_rows(uri, client, name):
    client.create_collection(name, SPD(n=3), POINTS)
    client.insert(name, POINTS, range(60))
    (counted,) = client.milvus.query(name, "", ["count(*)"], consistency_level="Strong")
    assert counted["count(*)"] == 60
    client.milvus.delete(name, filter="id < 20")
    with ManifoldClient(uri) as later:
        found = later.search(name, QUERIES)
    assert_brute_force(found, np.where(np.arange(60) < 20, np.inf, DISTANCES), 10)


def test_a_long_spec_lives_in_a_side_collection_that_goes_with_it(uri, client, name):
    points = oracles.covariances(4, n=150)
    client.create_collection(name, SPD(n=150), points)
    client.insert(name, points, range(4))
    side = f"_mm_spec_{client.catalog.open(name).checksum}"
    client.rename_collection(name, f"{name}_new")
    with ManifoldClient(uri) as later:
        assert later.milvus.has_collection(side)
        assert later.search(f"{name}_new", points[2], limit=1).ids == [[2]]
        later.drop_collection(f"{name}_new")
        assert not later.milvus.has_collection(side)


def test_metadata_that_grows_too_large_when_stored_is_refused_by_row(uri, client, name):
    client.create_collection(name, SPD(n=3))
    rows = [{}, {"series": [None] * 5000}]
    if not uri.endswith(".db"):
        with pytest.raises(InvalidInputError, match="row 1 has metadata that takes"):
            client.insert(name, POINTS[:2], [0, 1], rows)
        rows = []
    else:
        client.insert(name, POINTS[:2], [0, 1], rows)
    assert metadata(client, name) == rows


def test_the_command_declares_a_schema(lite_uri, tmp_path):
    np.savez(tmp_path / "in.npz", points=POINTS, site=["a", "b"] * 30, day=["2026-01-02"] * 60)
    declared = "--field site=str --field day=date --partition-key site --ttl 600".split()  # noqa: SIM905
    command = ["import", "c", str(tmp_path / "in.npz"), "--manifold", "spd", "--uri", lite_uri]
    assert cli.main([*command, *declared]) == 0
    with ManifoldClient(lite_uri) as client:
        described = client.describe_collection("c")
        assert (described["partition_key"], described["ttl"]) == ("site", 600)
        assert metadata(client, "c")[0] == {"site": "a", "day": date(2026, 1, 2)}


def test_a_released_partition_hides_no_row(server_uri, client, name):
    if not client.catalog.engine.capabilities.distributed:
        pytest.skip("Lite releases only whole collections")
    client.create_collection(name, SPD(n=3), POINTS)
    client.create_partition(name, "p")
    client.insert(name, POINTS[:30], range(30))
    client.insert(name, POINTS[30:], range(30, 60), partition_name="p")
    for partition in ("p", "_default"):
        client.milvus.release_partitions(name, [partition])
        assert_brute_force(client.search(name, QUERIES), DISTANCES, 10)
    client.milvus.release_partitions(name, ["_default"])
    assert admin.reindex(client, name)["count"] == 60


def test_a_reindex_keeps_what_it_is_not_told_to_change(uri, client, name):
    database = f"{name}_database"
    client.milvus.create_database(database)
    with ManifoldClient(uri, db_name=database) as other:
        manifold, index = SPD(n=3, metric="logeuclid"), {"M": 8, "efConstruction": 50}
        other.create_collection("c", manifold, index_type="HNSW", index_params=index)
        other.insert("c", POINTS[:3], [0, 1, 2**63 - 1])
        other.milvus.create_alias("c", "alias")
        other.milvus.alter_collection_properties("c", {"team": "eeg"})
        described = admin.reindex(other, "alias", "spd")
        assert (described["manifold"]["metric"], described["index_params"]) == ("logeuclid", index)
        other.insert("c", POINTS[3], 3)
        assert [row["id"] for row in other.query("alias")] == [0, 1, 3, 2**63 - 1]
        assert other.milvus.describe_collection("c")["properties"]["team"] == "eeg"
        assert other.milvus.list_collections() == ["c"]
        other.drop_collection("c")
    client.milvus.drop_database(database)


def test_arguments_that_cannot_be_honoured_are_refused(lite):
    lite.create_collection("c", SPD(n=3))
    for word, call in {
        "db_name": lambda: ManifoldClient(lite.milvus, db_name="other"),
        "tokn": lambda: ManifoldClient("unused.db", tokn="x"),
        "offset": lambda: lite.search("c", QUERIES, search_params={"offset": 3}),
        "radius": lambda: lite.search("c", QUERIES, search_params={"params": {"radius": 1}}),
        "partition": lambda: lite.delete("c", 1, partition_name=0),
        "output_fields": lambda: lite.query("c", output_fields=3),
        "give one, or a list": lambda: lite.search("c", QUERIES[:2], {"id > 1", "id > 2"}),
        "call count": lambda: lite.query_iterator("c", output_fields=["count(*)"]),
        "greater than": lambda: SPD(n=-1),
    }.items():
        with pytest.raises(InvalidInputError, match=word):
            call()
