"""What a release stored must open for ever. ``verify`` also pins every tangent basis."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from manifold_milvus import ManifoldClient, admin


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/format1.zip", tmp_path / "stored")
    return tmp_path / "stored"


def test_a_database_of_format_1_opens_whole(stored):
    expected = dict(np.load(stored / "expected.npz"))
    scores, item_scores = expected.pop("scores"), expected.pop("item_scores")
    with ManifoldClient(stored / "lite.db") as client:
        assert client.list_collections() == sorted(expected)
        for name, points in expected.items():
            rows = client.query(name)
            np.testing.assert_array_equal([row["point"] for row in rows], points)
            assert admin.verify(client, name)["ok"], name
            assert client.search(name, points, limit=1).ids.ravel().tolist() == [
                r["id"] for r in rows
            ]
        points = expected["whole"]
        np.testing.assert_allclose(
            client.search("whole", points[0], rerank="spectral").scores, scores, 1e-5
        )
        np.testing.assert_allclose(
            client.search_items("whole", [points[:2]]).scores, item_scores, 1e-5
        )


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_an_export_of_format_1_imports_whole(client, name, stored, suffix):
    admin.import_files(client, name, [stored / f"export.{suffix}"])
    rows = client.query(name)
    np.testing.assert_array_equal(
        [row["point"] for row in rows], np.load(stored / "expected.npz")["whole"]
    )
    assert [(row["id"], row["item"]) for row in rows] == list(
        zip("abcdef", [0, 0, 1, 1, 2, 2], strict=True)
    )
    assert client.count(name, partition_names=["late"]) == 1
