"""What a release stored must open for ever. ``verify`` also pins every tangent basis."""

import json
import shutil
import uuid
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from manifold_milvus import AccessDeniedError, InvalidInputError, ManifoldClient, StoreError, admin
from manifold_milvus.engine import Scope
from manifold_milvus.schema import take
from manifold_milvus.store.names import SPECTRAL_PROPERTY
from tests import faults


@pytest.fixture(params=[1, 2], ids="format {}".format)
def stored(tmp_path, request):
    archive = Path(__file__).parents[1] / f"fixtures/format{request.param}.zip"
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
        new.put(copy, take(rows, rows["_mm_partition"] == partition), partition, new=True)
    new.load(name)


@pytest.mark.parametrize("stored", [1], indirect=True)
def test_format_1_is_written_kept_safe_and_brought_up_to_date(uri, client, name, stored):
    points = np.load(stored / "expected.npz")["whole"]
    with ManifoldClient(stored / "lite.db") as source:
        transplant(source, client, name)
    if not uri.endswith(".db"):
        client.milvus.release_partitions(name, ["late"])
    assert client.search(name, points[5], limit=1).ids == [["f"]]
    client.upsert(name, points[0], "a", partition_name="late")
    client.update(name, "b", {"item": [7]})
    client.delete(name, "c")
    client.milvus.delete(name, filter='id < "a"')
    with ManifoldClient(uri) as other:
        assert other.describe_collection(name)["format"] == 1
        with faults.after_first("Flush", lambda: other.upsert(name, 2 * points[3], "d")):
            assert admin.reindex(client, name)["format"] == 2
    rows = client.query(name)
    assert [(row["id"], row.get("item")) for row in rows] == [
        ("a", None),
        ("b", 7),
        ("d", None),
        ("e", 2),
        ("f", 2),
    ]
    np.testing.assert_array_equal(rows[2]["point"], 2 * points[3])
    assert client.count(name, partition_names=["late"]) == 2


def test_a_stored_spectral_build_outlasts_a_reindex(stored):
    expected = np.load(stored / "expected.npz")
    with ManifoldClient(stored / "lite.db") as client:
        admin.reindex(client, "whole")
        assert_ranks_as_a_new_build(client, expected["whole"])


@pytest.mark.parametrize("stored", [2], indirect=True)
def test_stored_fields_and_attachments_open(stored):
    with ManifoldClient(stored / "more.db") as client:
        assert client.get("typed", 1, ["tenant", "seen", "tags"]) == [
            {"id": 1, "tenant": "b", "seen": datetime(2026, 1, 2, tzinfo=UTC), "tags": [1]}
        ]
        assert client.search("attached", [0, 1, 0, 0], limit=1, rerank="spectral").ids == [[1]]


@pytest.mark.parametrize("stored", [1], indirect=True)
def test_a_build_of_format_1_is_repeated_with_its_settings_once_it_is_lost(stored):
    points = np.load(stored / "expected.npz")["whole"]
    with ManifoldClient(stored / "lite.db") as client:
        old = json.loads(client.catalog.open("whole").properties[SPECTRAL_PROPERTY])
        client.milvus.drop_collection(old["table"])
        with pytest.raises(StoreError, match="build is gone"):
            client.search("whole", points, rerank="spectral")
        client.build_spectral("whole")
        assert client.search_items("whole", [points[:2]]).ids[0, 0] == 0


@pytest.mark.parametrize("stored", [1], indirect=True)
def test_format_1_is_written_by_a_role_that_may_not_alter_it(stored, caplog):
    point = np.load(stored / "expected.npz")["whole"][0]
    with ManifoldClient(stored / "lite.db") as client:
        with faults.failing("AlterCollection", AccessDeniedError("AlterCollection")):
            client.upsert("whole", point, "g", [{"text": "x" * 20_000}])
        assert client.count("whole") == 7
        with pytest.raises(InvalidInputError, match="bytes"):
            client.upsert("whole", point, "g", [{"text": "x" * 65_520}])
    assert "stays in its rows alone" in caplog.text


@pytest.mark.parametrize("stored", [1], indirect=True)
def test_format_1_opens_with_the_partition_of_its_spec_released(server_uri, stored):
    name = f"test_{uuid.uuid4().hex}"
    with ManifoldClient(stored / "lite.db") as source, ManifoldClient(server_uri) as client:
        transplant(source, client, name)
        client.milvus.release_partitions(name, ["_mm_spec"])
        assert client.count(name) == 6
        client.drop_collection(name)
