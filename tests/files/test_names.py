"""Names decide, a reading must pass the geometry's test, and every offered option works."""

import csv
import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation

from manifold_milvus import InvalidInputError, Kendall, Pose, admin, cli
from manifold_milvus.formats import FileError, ReadOptions
from tests.files.test_readers import read
from tests.files.test_samples import SAMPLES, load, stored  # noqa: F401

POSES, VECTORS = (np.load(SAMPLES / f"{name}_expected.npy") for name in ("poses", "vectors"))
NAMED = [
    "pose_quat_first_named.csv",
    "pose_qw_first_named.csv",
    "pose_sorted_columns.csv",
    "pose_w_first_camel.csv",
    "pose_euroc.csv",
    "pose_ros_echo.csv",
]


@pytest.mark.parametrize(
    "file", [*NAMED, "pose.tum", "pose.g2o", "pose_cameras.json", "pose_w_first_comment.txt"]
)
def test_poses(file):
    np.testing.assert_allclose(read(SAMPLES / file, "pose")[0], POSES, atol=1e-5)
    np.testing.assert_allclose(read(SAMPLES / file, "rotation")[0], POSES[..., :3], atol=1e-5)


@pytest.mark.parametrize("file", NAMED)
def test_the_order_of_named_columns_does_not_matter(tmp_path, rng, file):
    frame = pd.read_csv(SAMPLES / file, skipinitialspace=True)
    shuffled = frame[rng.permutation(frame.columns)]
    shuffled.to_csv(tmp_path / "a.csv", index=False)
    shuffled.to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(read(path, "pose")[0], POSES, atol=1e-5)


@pytest.mark.parametrize(
    ("file", "right"),
    [
        ("pose_quat_first_bare.txt", "--quaternion xyzw-first"),
        ("pose_q0_q3.csv", "--quaternion wxyz"),
        ("pose_euler.csv", "--euler xyz"),
        ("pose_euler_time.csv", "--euler xyz"),
    ],
)
def test_each_offered_option_works_and_one_is_right(load, lite_uri, file, right):  # noqa: F811
    arguments = SAMPLES / file, "--manifold", "pose"
    status, printed = load(*arguments)
    offers = re.findall("`(--.*?)`", printed)
    assert (status, len(offers), right in offers) == (1, 2, True)
    for offer in offers:
        assert load(*arguments, *shlex.split(offer), "--dry-run")[0] == 0
    load(*arguments, *shlex.split(right))
    np.testing.assert_allclose([row["point"] for row in stored(lite_uri).values()], POSES, 0, 1e-5)


def test_colmaps_poses_are_inverted_and_its_keypoints_left_out(tmp_path):
    text = (SAMPLES / "pose_colmap_images.txt").read_text()
    keypoints = text.replace(".png\n\n", ".png\n" + "12.5 40.25 -1 " * 4 + "\n")
    (tmp_path / "images.txt").write_text("# Image list\n" + keypoints)
    for path in (SAMPLES / "pose_colmap_images.txt", tmp_path / "images.txt"):
        points, ids, metadata = read(path, "pose")
        whole = np.hstack([POSES, np.tile([0, 0, 0, 1], (6, 1, 1))])
        np.testing.assert_allclose(points, np.linalg.inv(whole)[:, :3], atol=1e-4)
        assert (ids[0], metadata[0]) == ("1", {"camera_id": 1, "name": "im0.png"})


@pytest.mark.parametrize("file", ["rot_wxyz_named.csv", "rot_wxyz_letters.csv", "pose_euroc.csv"])
def test_quaternions_are_stored_with_their_scalar_last(load, lite_uri, file):  # noqa: F811
    assert load(SAMPLES / file, "--manifold", "rotation", "--set", "form=quaternion")[0] == 0
    turns = Rotation.from_quat([row["point"] for row in stored(lite_uri).values()])
    np.testing.assert_allclose(turns.as_matrix(), POSES[..., :3], atol=1e-5)


def test_a_quaternion_far_from_unit_length_is_never_normalised(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z,qx,qy,qz,qw\n1,2,3,0,0,0,1\n1,2,3,0,0,0.5,2\n")
    with pytest.raises(InvalidInputError, match=r"row 1 .* is no rotation"):
        admin.read_points([tmp_path], Pose())


def test_a_json_quaternion_needs_its_order_unless_it_is_named(tmp_path):
    path, place = tmp_path / "a.json", {"position": [1, 2, 3]}
    path.write_text(json.dumps([place | {"rotation": [1, 0, 0, 0]}]))
    with pytest.raises(FileError, match="`--quaternion wxyz`"):
        read(path, "pose")
    expected = [np.c_[np.eye(3), [1, 2, 3]]]
    np.testing.assert_array_equal(read(path, "pose", quaternion="wxyz")[0], expected)
    path.write_text(json.dumps([place | {"orientation": {"w": 1, "x": 0, "y": 0, "z": 0}}]))
    np.testing.assert_array_equal(read(path, "pose")[0], expected)


@pytest.mark.parametrize(
    ("file", "first_id"),
    [
        ("vectors_bars_in_cell.csv", "0"),
        ("vectors_spaces_in_cell.csv", "0"),
        ("vectors_commas_after_tab.tsv", "w0"),
        ("vectors_commas_after_tab_bare.tsv", "w0"),
    ],
)
def test_a_vector_in_a_cell_with_another_separator(file, first_id):
    points, ids, _ = read(SAMPLES / file, "sphere")
    np.testing.assert_allclose(points, VECTORS, atol=1e-4)
    assert ids[0] == first_id


def test_a_tab_goes_before_the_spaces_within_a_vector(tmp_path):
    text = (SAMPLES / "vectors_spaces_in_cell.csv").read_text()
    (tmp_path / "a.txt").write_text(text.replace(",", "\t"))
    np.testing.assert_allclose(read(tmp_path, "sphere")[0], VECTORS, atol=1e-4)


def test_an_id_holds_no_coordinate(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes((SAMPLES / "vectors_commas_after_tab_bare.tsv").read_bytes())
    np.testing.assert_allclose(read(path, "sphere")[0], VECTORS, atol=1e-4)
    path.write_text("id,x,y\nmodel 1.5,1,2\nmodel 2.5,3,4\n")
    assert read(path, "sphere")[1] == ["model 1.5", "model 2.5"]


def test_scale_is_applied_where_size_counts(tmp_path):
    sized, text = (
        Kendall(n_landmarks=3, size=True),
        (SAMPLES / "two_magnifications.tps").read_text(),
    )
    assert sized.distance(*admin.read_points([SAMPLES / "two_magnifications.tps"], sized)) < 1e-9
    (tmp_path / "a.tps").write_text(text.replace("SCALE=0.1", ""))
    with pytest.raises(FileError, match=r"line 7.*`--unscaled`"):
        admin.read_points([tmp_path], sized)
    assert admin.read_points([tmp_path], sized, ReadOptions(unscaled=True))[1].max() == 100
    with pytest.raises(InvalidInputError, match="--unscaled does not apply"):
        admin.read_points([tmp_path], Kendall(n_landmarks=3), ReadOptions(unscaled=True))


def test_matrices_by_their_labels():
    points = read(SAMPLES / "corr_labels_last.csv", "correlation")[0]
    assert points.tolist() == [[[1, 0.35, -0.15], [0.35, 1, 0.25], [-0.15, 0.25, 1]]]
    with pytest.raises(FileError, match="line 3 has more than 5 cells"):
        read(SAMPLES / "corr_side_note.xlsx", "correlation")


def test_morphometric_column_names():
    points, ids, metadata = read(SAMPLES / "shapes_geomorph.csv", "kendall")
    assert (points.shape, ids[0], metadata[0]) == ((6, 4, 2), "s0", {"Csize": 3.5})
    morphoj = read(SAMPLES / "shapes_morphoj.txt", "kendall", shape=(4, 2))[0]
    np.testing.assert_array_equal(points, morphoj)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pose_llff_bounds.npy pose", "a position and a quaternion, or a 3 × 4"),
        ("corr_missing_parcel.tsv correlation", "missing the region c"),
        (f"projector_vecs.tsv sphere --metadata {SAMPLES}/projector_meta.tsv", "for a header"),
    ],
)
def test_a_refusal_names_the_cause(load, line, message):  # noqa: F811
    file, *options = line.split()
    status, printed = load(SAMPLES / file, "--manifold", *options)
    assert status == 1
    assert message in printed


def test_whole_numbers_stay_numbers_and_print_apart(load, lite_uri, tmp_path, capsys):  # noqa: F811
    assert read(SAMPLES / "pose_euroc.csv", "pose")[2][1]["timestamp"] == 1700000000005000000
    assert read(SAMPLES / "ids_with_point_zero.csv", "euclidean")[1] == ["1", "2"]
    load(SAMPLES / "pose.tum", "--manifold", "pose")
    cli.main(["search", "t", "--id", "0", "--field", "timestamp", "--uri", lite_uri])
    assert len(set(re.findall(r"1000\.\d5", capsys.readouterr().out))) == 5


def test_a_malformed_file_in_a_folder_is_an_error(tmp_path):
    np.save(tmp_path / "a.npy", VECTORS)
    (tmp_path / "README.txt").write_text("Made in May")
    assert len(read(tmp_path, "sphere")[0]) == 6
    (tmp_path / "b.json").write_text("[[1, 2")
    with pytest.raises(FileError, match=r"b\.json"):
        read(tmp_path, "sphere")


def test_a_long_cell_changes_no_setting_of_the_process(tmp_path, rng):
    vector, limit = rng.normal(size=20_000), csv.field_size_limit()
    (tmp_path / "a.csv").write_text(f'id,v\na,"{vector.tolist()}"\nb,"{vector.tolist()}"\n')
    np.testing.assert_array_equal(read(tmp_path, "sphere")[0], [vector] * 2)
    assert csv.field_size_limit() == limit == 131_072


@pytest.mark.parametrize("above", ["   \n", "Exported,today\nBy,hand\n\n"])
def test_lines_above_a_table_never_cost_a_coordinate(tmp_path, above):
    path = tmp_path / "a.csv"
    path.write_text(above + (SAMPLES / "vectors_bars_in_cell.csv").read_text())
    np.testing.assert_allclose(read(path, "sphere")[0], VECTORS, atol=1e-4)


ROWS = {
    "decimal commas between spaces": lambda row: " ".join(map(str, row)).replace(".", ","),
    "a printed list": str,
    "a printed list after a tab": lambda row: f"w{row[0]}x\t{row}",
    "a printed array": lambda row: str(np.array(row)),
    "a tab among spaces": lambda row: " ".join(map(str, row)).replace(" ", "\t", 1),
}


@pytest.mark.parametrize("form", ROWS)
def test_the_separator_cuts_no_number_and_no_vector(tmp_path, form):
    rows = VECTORS.round(4).tolist()
    (tmp_path / "a.txt").write_text("".join(ROWS[form](row) + "\n" for row in rows))
    assert read(tmp_path, "euclidean")[0].tolist() == rows


def test_quotes_that_first_come_late_in_a_tsv(tmp_path, rng):
    notes = ["plain"] * 999 + ['say "hi"\tand\nleave']
    frame = pd.DataFrame(rng.normal(size=(1000, 3)), columns=["f1", "f2", "f3"]).assign(note=notes)
    frame.to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    assert [row["note"] for row in read(tmp_path, "euclidean")[2]] == notes


def test_pose_columns_beside_others_that_look_like_them(tmp_path):
    path, frame = tmp_path / "a.csv", pd.read_csv(SAMPLES / "pose_euler.csv")
    frame.assign(roll_rate=1.5, pitch_rate=0.5, yaw_std=0.1).to_csv(path, index=False)
    np.testing.assert_allclose(read(path, "pose", euler="xyz")[0], POSES, atol=1e-5)
    frame.rename(columns=lambda name: f"{name} [deg]" if name[1:] else name).to_csv(path)
    with pytest.raises(FileError, match="`--degrees`"):
        read(path, "pose", euler="xyz")

    names = [f"r{row}{column}" for row in "123" for column in "123"] + ["tx", "ty", "tz"]
    values = np.c_[POSES[..., :3].reshape(6, 9), POSES[..., 3]]
    pd.DataFrame(values, columns=names).to_csv(path, index=False)
    np.testing.assert_allclose(read(path, "pose")[0], POSES)
    text = (SAMPLES / "pose_w_first_comment.txt").read_text()
    path.write_text(text.replace("time x y z", "time [s] x [m] y [m] z [m]"))
    np.testing.assert_allclose(read(path, "pose")[0], POSES, atol=1e-5)
