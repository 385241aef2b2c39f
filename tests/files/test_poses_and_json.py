"""Trajectories and nested JSON that were once misread. Each gives its right result, or asks."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from manifold_milvus import Euclidean, admin
from manifold_milvus.formats import FileError
from tests.files.test_readers import read
from tests.files.test_samples import SAMPLES, load, stored  # noqa: F401

CASES = Path(__file__).parent / "cases"
POSES = np.load(CASES / "poses_expected.npy")
VECTORS = POSES[:, :, 3]
OTHER_POSES = np.load(SAMPLES / "poses_expected.npy")


@pytest.mark.parametrize(
    ("line", "advice", "expected"),
    [
        ("pose_ns_w_first.csv pose", "--quaternion wxyz", POSES),
        ("pose_format_comment_w_first.txt pose", "", POSES),
        ("pose_seven_w_first.txt pose", "--quaternion wxyz", POSES),
        ("pose_format_comment_extra.txt pose", "", POSES),
        ("pose_with_velocity.csv pose", "--columns 2..8 --quaternion wxyz", POSES),
        ("graph_as.txt pose", "", POSES),
        ("colmap_bare/images.txt pose", "", POSES),
        ("colmap_bare/images.txt pose --quaternion wxyz-first", "", POSES),
        ("frames.json pose", "", POSES),
        ("frames.json pose --key frames", "", POSES),
        ("frames.json pose --key frames.transform_matrix", "", POSES),
        ("pose_tum_trailing_tab.tsv pose", "--quaternion xyzw", None),
        ("pose_under_a_note.tum pose", "", POSES),
        ("vectors_by_id.json sphere", "", VECTORS),
        ("vectors_by_id.json sphere --key w0", "", VECTORS),
        ("vectors_nested_by_id.json sphere --key embedding_dict", "", VECTORS),
        ("vectors_under_key.json sphere --key data", "", VECTORS),
        ("vectors_object_texts.npz sphere --key vectors", "", VECTORS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_gives_its_points(load, lite_uri, tmp_path, line, advice, expected):  # noqa: F811
    file, *options = line.split()
    arguments = [CASES / file, "--manifold", *options]
    if expected is None:
        (tmp_path / file).write_text((CASES / file).read_text().replace("\t\n", "\n"))
        expected = read(tmp_path / file, "pose", quaternion="xyzw")[0]
    if advice:
        status, printed = load(*arguments)
        assert (status, f"`{advice}`" in printed) == (1, True)
    status, printed = load(*arguments, *shlex.split(advice))
    assert status == 0, printed
    points = [row["point"] for row in stored(lite_uri).values()]
    assert len(points) == 6
    np.testing.assert_allclose(points, expected, atol=2e-4)


def test_a_time_is_no_coordinate():
    for order in (None, "xyzw"):
        with pytest.raises(FileError, match="time in column 1"):
            read(CASES / "pose_no_z.txt", "pose", quaternion=order)


def test_an_id_may_be_a_character_that_python_takes_for_a_space(lite):
    admin.import_files(lite, "c", [CASES / "vecs.tsv"], "sphere", ids=CASES / "words_nel.tsv")
    assert lite.count("c") == 6
    np.testing.assert_allclose(lite.get("c", "\x85")[0]["point"], VECTORS[2])


def test_the_plan_states_a_quaternions_order(load):  # noqa: F811
    arguments = "--manifold", "pose", "--dry-run", "--json"
    assert "quaternion as xyzw" in load(SAMPLES / "pose.tum", *arguments)[1]
    given = CASES / "pose_seven_w_first.txt", "--quaternion", "wxyz"
    assert "quaternion as wxyz" in load(*given, *arguments)[1]


@pytest.mark.parametrize("words", range(1, 11))
def test_a_note_of_any_length_costs_no_pose(tmp_path, words):
    note = " ".join(["#", *"one more run on the roof of our old building".split()[:words]])  # noqa: SIM905
    (tmp_path / "a.tum").write_text(f"{note}\n{(SAMPLES / 'pose.tum').read_text()}")
    np.testing.assert_allclose(read(tmp_path, "pose")[0], OTHER_POSES, atol=1e-5)


def test_names_in_a_tum_file_go_before_its_suffix(tmp_path):
    (tmp_path / "a.tum").write_text((CASES / "pose_format_comment_w_first.txt").read_text())
    np.testing.assert_allclose(read(tmp_path, "pose")[0], POSES, atol=2e-4)


def test_a_key_reaches_through_several_objects(tmp_path):
    by_id = {"a": [1, 0], "point": [0, 1]}
    (tmp_path / "a.json").write_text(json.dumps({"run": {"n": 2, "out": by_id}, "more": {}}))
    points, ids, _ = read(tmp_path, "sphere", key="run.out")
    assert (points.tolist(), ids) == ([[1, 0], [0, 1]], ["a", "point"])


def test_a_record_is_not_taken_for_points_by_id(tmp_path):
    (path := tmp_path / "a.json").write_text('{"id": "a", "mean": [1, 0], "spread": [0, 1]}')
    assert read(path, "sphere", key="spread")[0].tolist() == [[0, 1]]
    with pytest.raises(FileError, match="`--key mean` or `--key spread`"):
        admin.read_points([path], Euclidean(n=2))


def test_two_lists_alone_are_one_record(tmp_path):
    (tmp_path / "a.json").write_text('{"mean": [1, 0], "std": [0, 1]}')
    with pytest.raises(FileError, match="`--key mean` or `--key std`"):
        read(tmp_path, "sphere")
    assert read(tmp_path, "sphere", key="std")[0].tolist() == [[0, 1]]
