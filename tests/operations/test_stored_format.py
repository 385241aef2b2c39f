"""What a release stored must open for ever. ``verify`` also pins every tangent basis."""

import json
import shutil
import uuid
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from manifold_milvus import CollectionError, ManifoldClient, StoreError, admin
from manifold_milvus.engine import Scope
from manifold_milvus.schema import METADATA, take
from manifold_milvus.store.names import SPECTRAL_PROPERTY


@pytest.fixture(params=["format1", "format2", "release0.3"])
def stored(tmp_path, request):
    archive = Path(__file__).parents[1] / f"fixtures/{request.param}.zip"
    shutil.unpack_archive(archive, tmp_path / "stored")
    return tmp_path / "stored"


def test_a_stored_database_opens_whole(stored):
    expected = dict(np.load(stored / "expected.npz"))
    del expected["scores"], expected["item_scores"]  # they are of another ranking
    with ManifoldClient(stored / "lite.db") as client:
        assert client.list_collections() == sorted(expected)
        for name, points in expected.items():
            rows = client.query(name)
            np.testing.assert_array_equal([row["point"] for row in rows], points)
            assert admin.verify(client, name)["ok"], name
            assert client.search(name, points, limit=1).ids.ravel().tolist() == [
                r["id"] for r in rows
            ]
        assert_ranks_as_a_new_build(client, expected["whole"])


def assert_ranks_as_a_new_build(client, points):
    """The stored build has the first five rows, and the sixth came after it."""
    fresh = client.snapshot("whole", 'id != "f"')
    fresh.build_spectral(group_by="item")
    fresh.add(points[5], "f", {"item": [2]})
    for method in ("spectral", "fsr", "diffusion"):
        found, expected = (
            client.search("whole", points, rerank=method),
            fresh.search(points, rerank=method),
        )
        np.testing.assert_allclose(found.scores, expected.scores, 1e-4)
    found, expected = client.search_items("whole", [points[:2]]), fresh.search_items([points[:2]])
    np.testing.assert_allclose(found.scores, expected.scores, 1e-4)
    assert found.ids.tolist() == expected.ids.tolist()


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_a_stored_export_imports_whole(client, name, stored, suffix):
    admin.import_files(client, name, [stored / f"export.{suffix}"])
    rows = client.query(name)
    np.testing.assert_array_equal(
        [row["point"] for row in rows], np.load(stored / "expected.npz")["whole"]
    )
    assert [(row["id"], row["item"]) for row in rows] == list(
        zip("abcdef", [0, 0, 1, 1, 2, 2], strict=True)
    )
    assert client.count(name, partition_names=["late"]) == 1


def transplant(source, client, name):
    """Copy a collection as it is stored, to have an old format on a server."""
    old, new = source.catalog.engine, client.catalog.engine
    found = old.describe("whole")
    copy = replace(found, name=name, id=0, properties={})
    new.create(copy)
    new.create_index(name, old.indexes("whole")[0])
    rows = old.scan(Scope(found), list(found.by_name))
    for partition in old.partitions("whole"):
        if partition != "_default":
            new.create_partition(name, partition)
        inside = take(rows, rows["_mm_partition"] == partition)
        records = [
            dict(zip(inside, row, strict=True))
            for row in zip(*(column.tolist() for column in inside.values()), strict=True)
        ]
        records = [record.pop(METADATA) | record for record in records]
        client.milvus.insert(name, records, partition_name=partition)
    new.load(name)


@pytest.mark.parametrize("stored", ["format1"], indirect=True)
def test_format_1_is_read_and_exported_and_a_write_asks_for_a_reindex(
    uri, client, name, stored, tmp_path
):
    points = np.load(stored / "expected.npz")["whole"]
    with ManifoldClient(stored / "lite.db") as source:
        transplant(source, client, name)
    if not uri.endswith(".db"):
        client.milvus.release_partitions(name, ["late"])
    assert client.search(name, points[5], limit=1).ids == [["f"]]
    before = [(row["id"], row["point"].tobytes(), row["item"]) for row in client.query(name)]
    for write in (
        lambda: client.insert(name, points[0], "g"),
        lambda: client.upsert(name, points[0], "a"),
        lambda: client.update(name, "b", {"item": [7]}),
        lambda: client.delete(name, "c"),
        lambda: client.delete(name, filter="item == 0"),
        lambda: client.drop_partition(name, "late"),
    ):
        with pytest.raises(CollectionError, match="manifold-milvus reindex"):
            write()
    assert admin.export_collection(client, name, tmp_path / "old.npz")["count"] == 6

    assert admin.reindex(client, name)["format"] == 2
    assert [
        (row["id"], row["point"].tobytes(), row["item"]) for row in client.query(name)
    ] == before
    client.upsert(name, points[0], "a", partition_name="late")
    assert client.count(name, partition_names=["late"]) == 2


@pytest.mark.parametrize("stored", ["release0.3"], indirect=True)
def test_a_build_of_version_3_gives_the_scores_that_it_gave(stored):
    expected = np.load(stored / "expected.npz")
    with ManifoldClient(stored / "lite.db") as client:
        build = json.loads(client.catalog.open("whole").properties[SPECTRAL_PROPERTY])
        assert build["settings"]["version"] == 3
        found = client.search("whole", expected["whole"][0], rerank="spectral")
        np.testing.assert_allclose(found.scores, expected["scores"], 1e-5)
        found = client.search_items("whole", [expected["whole"][:2]])
        np.testing.assert_allclose(found.scores, expected["item_scores"], 1e-5)


def test_a_stored_spectral_build_outlasts_a_reindex(stored):
    expected = np.load(stored / "expected.npz")
    with ManifoldClient(stored / "lite.db") as client:
        admin.reindex(client, "whole")
        assert_ranks_as_a_new_build(client, expected["whole"])


@pytest.mark.parametrize("stored", ["format2", "release0.3"], indirect=True)
def test_stored_fields_and_attachments_open(stored):
    with ManifoldClient(stored / "more.db") as client:
        assert client.get("typed", 1, ["tenant", "seen", "tags"]) == [
            {"id": 1, "tenant": "b", "seen": datetime(2026, 1, 2, tzinfo=UTC), "tags": [1]}
        ]
        assert client.search("attached", [0, 1, 0, 0], limit=1, rerank="spectral").ids == [[1]]


@pytest.mark.parametrize("stored", ["format1"], indirect=True)
def test_a_build_of_format_1_is_repeated_with_its_settings_once_it_is_lost(stored):
    points = np.load(stored / "expected.npz")["whole"]
    with ManifoldClient(stored / "lite.db") as client:
        old = json.loads(client.catalog.open("whole").properties[SPECTRAL_PROPERTY])
        client.milvus.drop_collection(old["table"])
        with pytest.raises(StoreError, match="build is gone"):
            client.search("whole", points, rerank="fsr")
        client.build_spectral("whole")
        assert client.search_items("whole", [points[:2]]).ids[0, 0] == 0


@pytest.mark.parametrize("stored", ["format1"], indirect=True)
def test_format_1_opens_with_the_partition_of_its_spec_released(server_uri, stored):
    name = f"test_{uuid.uuid4().hex}"
    with ManifoldClient(stored / "lite.db") as source, ManifoldClient(server_uri) as client:
        transplant(source, client, name)
        client.milvus.release_partitions(name, ["_mm_spec"])
        assert client.count(name) == 6
        client.drop_collection(name)
