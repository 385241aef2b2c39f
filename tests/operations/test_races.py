"""Another client acts between two requests of a call."""

import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from manifold_milvus import (
    SPD,
    CollectionBusyError,
    CollectionError,
    CollectionExistsError,
    DuplicateIdError,
    InvalidInputError,
    ManifoldClient,
    ManifoldMilvusError,
    StoreError,
    admin,
)
from manifold_milvus.admin import reindexing
from manifold_milvus.admin.mirror import Mirror
from manifold_milvus.schema import Field, IndexInfo
from manifold_milvus.store import builds, catalog, spec_storage, swap
from manifold_milvus.store.blueprint import Blueprint
from manifold_milvus.store.creation import UNFINISHED_PROPERTY
from manifold_milvus.store.names import retired_name
from manifold_milvus.store.process import Claims
from manifold_milvus.store.swap import ReindexLock
from tests import faults, oracles

POINTS = oracles.covariances(60)


def fill(client, name="c", rows=60):
    client.create_collection(name, SPD(n=3), POINTS)
    client.insert(name, POINTS[:rows], range(rows))


@pytest.fixture
def other(lite, lite_uri):
    """A second client of a database that holds the collection "c"."""
    fill(lite)
    with ManifoldClient(lite_uri) as opened:
        yield opened


@pytest.mark.parametrize("verb", ["ListAliases", "DropAlias", "DropCollection"])
def test_two_clients_drop_one_collection(server_uri, verb):
    name = f"test_{uuid.uuid4().hex}"
    with ManifoldClient(server_uri) as client:
        client.create_collection(name, SPD(n=3))
        client.milvus.create_alias(name, f"{name}_alias")
        with faults.before_first(verb, partial(client.drop_collection, name)):
            client.drop_collection(name)
        assert not client.has_collection(name)


def test_two_clients_of_lite_drop_one_collection(lite, other):
    with faults.before_first("DropCollection", partial(other.drop_collection, "c")):
        lite.drop_collection("c")
    assert lite.milvus.list_collections() == []


def test_two_clients_create_one_name(lite, other):
    theirs = partial(fill, other, "d")
    with faults.before_first("CreateCollection", theirs), pytest.raises(CollectionExistsError):
        lite.create_collection("d", SPD(n=2))
    assert lite.count("d") == 60


def test_a_collection_that_is_renamed_during_a_listing_is_listed(simulated):
    _, client = simulated("2.6.12")
    fill(client)
    with faults.after_first("ShowCollections", partial(client.milvus.rename_collection, "c", "d")):
        assert client.list_collections() == ["d"]


def test_a_read_outlasts_several_replacements(lite, other):
    sizes = [5, 6, 7, 8]

    def count_and_replace(collection):
        count = collection.count()
        if sizes:
            other.drop_collection("c")
            fill(other, rows=sizes.pop(0))
        return count

    assert lite.catalog.read("c", count_and_replace) == 8


@pytest.mark.parametrize(
    ("verb", "write"),
    [
        ("Delete", lambda client: client.delete("c", [1])),
        ("Insert", lambda client: client.upsert("c", POINTS[:1], [1])),
        ("Insert", lambda client: client.insert("c", POINTS[:1], [99])),
    ],
    ids=["delete", "upsert", "insert"],
)
def test_a_write_is_not_repeated_on_a_collection_that_takes_the_name(lite, other, verb, write):
    fill(lite, "green")

    def swap_names():
        other.milvus.rename_collection("c", "backup")
        other.milvus.rename_collection("green", "c")

    with faults.after_first(verb, swap_names), pytest.raises(StoreError):
        write(lite)
    rows = other.query("c")
    assert [row["id"] for row in rows] == list(range(60))
    np.testing.assert_allclose([row["point"] for row in rows], POINTS)


def test_the_first_writers_of_a_name_take_turns(lite, monkeypatch):
    lite.create_collection("new", SPD(n=3), POINTS)
    both, stored = threading.Barrier(2, timeout=10), []

    def meet(self, start=Claims.__init__):
        start(self)
        both.wait()

    def insert(row):
        with suppress(DuplicateIdError):
            stored.append(lite.insert("new", POINTS[row], 1))

    def slow_lookup(verb, send):
        reply = send()
        time.sleep(0.05)  # the other writer looks for the id before this one stores it
        return reply

    monkeypatch.setattr(Claims, "__init__", meet)
    with faults.intercepted(slow_lookup), ThreadPoolExecutor(2) as pool:
        list(pool.map(insert, range(2)))
    assert len(stored) == 1


def test_a_build_is_refused_if_the_metric_has_changed_meanwhile(lite, other, monkeypatch):
    real = builds._put_in_service

    def reindex_first(collection, build):
        admin.reindex(other, "c", SPD(n=3, metric="logeuclid"))
        real(collection, build)

    monkeypatch.setattr(builds, "_put_in_service", reindex_first)
    with pytest.raises(CollectionError, match="manifold was changed"):
        lite.build_spectral("c")
    assert lite.milvus.list_collections() == ["c"]


def test_old_builds_are_left_while_collections_keep_changing_names(simulated):
    _, client = simulated("2.6.12")
    fill(client)
    client.build_spectral("c")
    client.create_collection("x", SPD(n=3))
    names = ["x", "y"]

    def rename_after_each_listing(verb, send):
        reply = send()
        if verb == "ShowCollections":
            client.milvus.rename_collection(*names)
            names.reverse()
        return reply

    with faults.intercepted(rename_after_each_listing):
        client.build_spectral("c")
    assert len(client.milvus.list_collections()) == 4
    client.build_spectral("c")
    assert len(client.milvus.list_collections()) == 3


def test_a_build_leaves_the_disk_when_another_client_drops_its_collection(lite, lite_uri, tmp_path):
    fill(lite)
    with ManifoldClient(lite_uri, cache_dir=tmp_path / "cache") as reader:
        reader.build_spectral("c")
        assert list((tmp_path / "cache").iterdir())
        lite.drop_collection("c")
        with pytest.raises(CollectionError, match="no collection"):
            reader.count("c")
    assert not list((tmp_path / "cache").iterdir())


def test_a_reader_waits_for_the_spec_of_a_collection_in_the_making(lite, other, monkeypatch):
    monkeypatch.setattr(spec_storage, "_LONGEST_PROPERTY", 0)
    has_missed, real = threading.Event(), spec_storage.read
    monkeypatch.setattr(spec_storage, "read", lambda *given: real(*given) or has_missed.set())
    counts = []

    def start_reading():
        counts.append(pool.submit(other.count, "d"))
        assert has_missed.wait(60)

    with ThreadPoolExecutor() as pool, faults.after_first("CreateCollection", start_reading):
        lite.create_collection("d", SPD(n=3))
    assert counts[0].result() == 0


def test_a_reader_gives_up_on_a_spec_that_never_comes(lite, other, monkeypatch):
    monkeypatch.setattr(catalog, "_LONGEST_CREATION_SECONDS", -1)
    unfinished = {UNFINISHED_PROPERTY: "[]", spec_storage.SPEC_PROPERTY: "collection"}
    lite.milvus.alter_collection_properties("c", unfinished)
    with pytest.raises(CollectionBusyError, match="still being created"):
        other.count("c")


def test_a_collection_that_is_replaced_while_its_spec_is_read_is_opened_anew(
    lite, other, monkeypatch
):
    real = spec_storage.read

    def replace_first(*given):
        monkeypatch.setattr(spec_storage, "read", real)
        lite.drop_collection("c")
        fill(lite, rows=5)

    monkeypatch.setattr(spec_storage, "read", replace_first)
    assert other.count("c") == 5


def test_the_rows_of_an_interrupted_swap_outlast_a_stranger_of_the_same_name(lite, other):
    lite.milvus.rename_collection("c", retired_name("c"))
    lite.milvus.create_collection("c", dimension=2)
    with pytest.raises(CollectionError, match="rename one of them"):
        swap.finish(lite.catalog.engine, "c")
    lite.milvus.rename_collection("c", "stranger")
    assert other.count("c") == 60


def test_two_clients_create_one_partition(simulated):
    _, client = simulated("2.6.12")
    fill(client)
    with faults.before_first("CreatePartition", partial(client.milvus.create_partition, "c", "p")):
        client.create_partition("c", "p")
    assert client.list_partitions("c") == ["_default", "p"]


@pytest.mark.parametrize(("size", "is_joined"), [(3, True), (2, False)])
def test_an_import_joins_a_collection_that_was_just_made(lite, other, tmp_path, size, is_joined):
    np.save(tmp_path / "points.npy", POINTS)
    theirs = partial(other.create_collection, "d", SPD(n=size))
    outcome = nullcontext() if is_joined else pytest.raises(CollectionExistsError)
    with faults.before_first("CreateCollection", theirs), outcome:
        admin.import_files(lite, "d", [tmp_path / "points.npy"], SPD(n=3))
    assert lite.count("d") == (60 if is_joined else 0)


def test_two_imports_that_claim_the_same_ids_both_arrive(lite, other, tmp_path):
    lite.create_collection("d", SPD(n=3))
    np.save(tmp_path / "a.npy", POINTS[:30])
    np.save(tmp_path / "b.npy", POINTS[30:])
    theirs = partial(admin.import_files, other, "d", [tmp_path / "b.npy"])
    with faults.before_first("AlterCollection", theirs):
        admin.import_files(lite, "d", [tmp_path / "a.npy"])
    assert lite.count("d") == 60


def during_the_copy(monkeypatch, *actions):
    """Each action comes before one round in which a reindex copies rows."""
    pending, real = list(actions), Mirror.follow

    def follow(*given):
        if pending:
            pending.pop(0)()
        return real(*given)

    monkeypatch.setattr(Mirror, "follow", follow)


def test_a_reindex_catches_up_with_a_busy_writer(lite, other, monkeypatch):
    monkeypatch.setattr(reindexing, "_FEW_CHANGES", 1)
    writes = [partial(other.upsert, "c", 2 * POINTS[:n], range(n)) for n in (1, 30, 29)]
    during_the_copy(monkeypatch, *writes)
    admin.reindex(lite, "c")
    stored = [row["point"] for row in lite.query("c")]
    np.testing.assert_array_equal(stored, [*2 * POINTS[:30], *POINTS[30:]])


def test_a_reindex_follows_a_dropped_partition(lite, other):
    lite.create_partition("c", "p")
    with faults.after_first("CreatePartition", partial(other.milvus.drop_partition, "c", "p")):
        admin.reindex(lite, "c")
    assert lite.list_partitions("c") == ["_default"]


def test_a_reindex_follows_a_new_index(lite):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Blueprint, "scalar_indexes", lambda *_: [])
        lite.create_collection("c", SPD(n=3), fields={"n": int})
    engine, index = lite.catalog.engine, IndexInfo(field="n", type="INVERTED", name="n")
    with faults.after_first("Flush", partial(engine.create_index, "c", index)):
        admin.reindex(lite, "c")
    assert engine.indexes("c", "n") == [index]


def test_a_reindex_stops_if_the_schema_changes(lite, other, monkeypatch):
    kind = type(lite.catalog.engine)
    real = kind.describe
    added = Field(name="added", type="INT64", nullable=True)

    def with_a_new_field(engine, name):
        found = real(engine, name)
        return replace(found, fields=(*found.fields, added)) if found and name == "c" else found

    add_field = partial(monkeypatch.setattr, kind, "describe", with_a_new_field)
    with faults.after_first("Flush", add_field), pytest.raises(CollectionBusyError, match="schema"):
        admin.reindex(lite, "c")
    assert lite.milvus.list_collections() == ["c"]


def test_a_reindex_stops_if_another_takes_its_lock(lite, other, monkeypatch):
    theirs = ReindexLock("theirs", "c", False).as_property()
    during_the_copy(monkeypatch, partial(other.milvus.alter_collection_properties, "c", theirs))
    with pytest.raises(CollectionBusyError, match="took over"):
        admin.reindex(lite, "c")
    assert lite.catalog.open("c").lock.token == "theirs"


@pytest.mark.parametrize(
    "mistake", [{"manifold": SPD(n=4)}, {"vector": "projector"}, {"index_type": "NONE"}]
)
def test_a_mistyped_reindex_leaves_a_running_one_alone(lite, other, monkeypatch, mistake):
    def mistype():
        with pytest.raises(InvalidInputError):
            admin.reindex(other, "c", **mistake)

    during_the_copy(monkeypatch, mistype)
    assert admin.reindex(lite, "c", SPD(n=3, metric="euclid"))["manifold"]["metric"] == "euclid"


def test_a_reindex_does_not_undo_one_that_ended_while_it_was_planned(lite, other):
    theirs = partial(admin.reindex, other, "c", SPD(n=3, metric="euclid"))
    with faults.after_first("Query", theirs), pytest.raises(ManifoldMilvusError):
        admin.reindex(lite, "c")
    assert lite.get_manifold("c").metric == "euclid"


def retire(client, name="c"):
    """As the first rename of a reindex does."""
    client.milvus.rename_collection(name, retired_name(name))


def restore(client, name="c"):
    client.milvus.rename_collection(retired_name(name), name)


def test_a_reindex_outlasts_the_late_drop_of_an_earlier_one(lite, other):
    late_drop = partial(other.milvus.drop_collection, retired_name("c"))
    with faults.after_first("RenameCollection", late_drop):
        admin.reindex(lite, "c")
    assert [row["id"] for row in other.query("c")] == list(range(60))


def test_a_drop_catches_a_collection_that_a_reindex_renames_away(lite, other):
    with faults.before_first("DropCollection", partial(retire, other)):
        lite.drop_collection("c")
    assert lite.milvus.list_collections() == []


def test_a_drop_spares_a_new_collection_of_the_same_name(lite, other):
    with faults.after_first("DropCollection", partial(fill, other)):
        lite.drop_collection("c")
    assert lite.count("c") == 60


def test_a_drop_gives_up_on_a_collection_that_keeps_slipping_away(lite, other):
    def slip_away(verb, send):
        if verb == "DropCollection":
            retire(other)
        return send()

    with faults.intercepted(slip_away), pytest.raises(CollectionBusyError):
        lite.drop_collection("c")
    assert lite.count("c") == 60


def test_two_clients_undo_one_swap(lite, other):
    retire(lite)
    with faults.after_first("DescribeCollection", partial(restore, other)):
        swap.finish(lite.catalog.engine, "c")
    assert lite.count("c") == 60


def test_a_reindex_whose_new_copy_is_dropped_says_that_it_was_ousted(lite, other):
    abort = partial(admin.abort_reindex, other, "c")
    with (
        faults.after_first("AlterCollection", abort),
        pytest.raises(CollectionBusyError, match="took over"),
    ):
        admin.reindex(lite, "c")
    assert lite.count("c") == 60


@pytest.mark.parametrize("verb", ["CreateIndex", "LoadCollection", "AlterCollection"])
def test_a_reindex_whose_unfinished_copy_is_dropped_says_so_too(client, name, verb):
    fill(client, name)
    with (
        faults.before_first(verb, partial(admin.abort_reindex, client, name)),
        pytest.raises(CollectionBusyError, match="took over"),
    ):
        admin.reindex(client, name)
    assert client.count(name) == 60


def test_a_reindex_names_a_late_row_that_is_not_on_the_new_manifold(lite, monkeypatch):
    lite.create_collection("c", SPD(n=3, metric="euclid"))
    lite.insert("c", POINTS, range(60))
    during_the_copy(monkeypatch, partial(lite.insert, "c", np.zeros((3, 3)), 77))
    with pytest.raises(InvalidInputError, match="point of id 77"):
        admin.reindex(lite, "c", SPD(n=3))
    assert lite.count("c") == 61
