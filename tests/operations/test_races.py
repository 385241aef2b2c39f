"""Another client acts between two requests of a call."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from manifold_milvus import (
    SPD,
    CollectionBusyError,
    CollectionError,
    CollectionExistsError,
    ManifoldClient,
    admin,
)
from manifold_milvus.store import builds, catalog, spec_storage, swap
from manifold_milvus.store.creation import UNFINISHED_PROPERTY
from manifold_milvus.store.names import retired_name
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
