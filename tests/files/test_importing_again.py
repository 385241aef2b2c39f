"""A file is known by its checksum or its path, and never by its points."""

import shutil

import numpy as np
import pytest

from manifold_milvus import DuplicateIdError, Euclidean, InvalidInputError, admin

PLANE = Euclidean(n=2)
POINTS = np.arange(40.0).reshape(20, 2)


@pytest.fixture
def save(lite, tmp_path):
    """Saves some of the points under a name, imports them, and gives all that are stored."""

    def run(name, rows, **settings):
        np.save(tmp_path / name, POINTS[rows])
        admin.import_files(lite, "c", [tmp_path / name], PLANE, **settings)
        return [int(row["point"][0]) // 2 for row in lite.query("c")]

    return run


def test_a_file_that_shares_points_with_another_replaces_none_of_its_rows(save):
    save("monday.npy", [0, 1, 2, 3])
    assert save("tuesday.npy", [0, 1, 2, 9], upsert=True) == [0, 1, 2, 3, 0, 1, 2, 9]


def test_a_file_may_grow_after_another_was_imported(save):
    save("a.npy", [0, 1])
    save("b.npy", [5, 6])
    assert save("a.npy", [0, 1, 2]) == [0, 1, 5, 6, 2]
    assert save("a.npy", [0, 8, 9, 10], upsert=True) == [0, 8, 5, 6, 9, 10]


def test_a_changed_file_is_refused_before_anything_is_written(save, lite):
    save("a.npy", [0, 1])
    for settings in ({}, {"dry_run": True}):
        with pytest.raises(DuplicateIdError, match="id 1 is stored with another point"):
            save("a.npy", [0, 7, 8], **settings)
    assert lite.count("c") == 2


def test_a_shorter_file_leaves_no_row_behind(save, lite):
    save("a.npy", [0, 1, 2, 3])
    with pytest.raises(DuplicateIdError, match="delete the 2 ids from 2 to 3"):
        save("a.npy", [0, 3], upsert=True)
    lite.delete("c", [2, 3])
    assert save("a.npy", [0, 3], upsert=True) == [0, 3]


def test_a_copy_doubles_nothing_and_once_changed_replaces_nothing(save, lite, tmp_path):
    save("a.npy", [0, 1])
    shutil.copy(tmp_path / "a.npy", tmp_path / "b.npy")
    assert admin.import_files(lite, "c", [tmp_path / "b.npy"])["already_stored"] == 2
    assert save("b.npy", [0, 5], upsert=True) == [0, 1, 0, 5]


def test_an_earlier_version_may_be_appended(save):
    save("a.npy", [0, 1])
    save("a.npy", [0, 2], upsert=True)
    assert save("a.npy", [0, 1], append=True) == [0, 2, 0, 1]
    with pytest.raises(InvalidInputError, match="choose one"):
        save("a.npy", [0, 1], append=True, upsert=True)


def test_a_files_own_ids_replace_no_counted_row(save, lite, tmp_path):
    save("a.npy", [0, 1])
    np.savez(tmp_path / "b.npz", points=POINTS[5:7], ids=[0, 1])
    with pytest.raises(DuplicateIdError, match="counted for a row of another file"):
        admin.import_files(lite, "c", [tmp_path / "b.npz"], upsert=True)
