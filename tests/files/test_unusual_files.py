"""Small files that are damaged or unusual."""

import json
from functools import partial

import nibabel
import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook
from scipy.io import savemat
from scipy.spatial.transform import Rotation as Turn

from manifold_milvus import (
    SPD,
    Elastic,
    Euclidean,
    InvalidInputError,
    Kendall,
    Pose,
    Rotation,
    admin,
    descriptors,
)
from manifold_milvus.formats import ReadOptions

PLANE, SHAPE, POSE = Euclidean(n=2), Kendall(n_landmarks=3), Pose()
QUATERNION = Rotation(form="quaternion")
TRIANGLE, LINES = [[0, 0], [1, 0], [0, 2]], "0 0\n1 0\n0 2\n"
MOVED = np.c_[np.eye(3), [1, 2, 3]]
COLMAP = "# IMAGE_ID, QW, QX, QY, QZ, TX, TY, TZ, CAMERA_ID, NAME\n"
MORPHOLOGIKA = f"[individuals]\n1\n[landmarks]\n3\n[dimensions]\n2\n[rawpoints]\n{LINES}"
ANGLES = "roll,pitch,yaw\n"
# The message, and the file's suffix, text, manifold and options.
REFUSED = {
    "has no column 'q'": (".csv", "a,b\n1.5,2.5", PLANE, {"columns": ["q"]}),
    "two columns named": (".csv", "a,b,c,c\n1.5,2.5,x,y", PLANE, {}),
    "to take ids from": (".csv", "a,b\n1.5,2.5", PLANE, {"id_column": "q"}),
    "cut short by": (".csv", 'v\n"[1. 2. ... 3.]"', PLANE, {}),
    "known suffix": (".doc", "1", PLANE, {}),
    "is empty": (".json", "[]", PLANE, {}),
    "row 1 has no 'id'": (".jsonl", '{"id":1,"v":[1,2]}\n{"v":[1,2]}', PLANE, {}),
    "among a": (".json", '[{"a": "b"}]', PLANE, {}),
    "ends within row": (".fvecs", "\2\0\0\0abc", PLANE, {}),
    "is not 1 numbers long": (".fvecs", "\1\0\0\0abcd\2\0\0\0abcd", Euclidean(n=1), {}),
    "repeats a landmark": (".csv", "id,lm,x,y\na,1,0,0\na,1,1,0\na,2,0,2", SHAPE, {}),
    "--curves": (".tps", "LM=0\nCURVES=1\nPOINTS=1\n1 2", SHAPE, {}),
    "no image for": (".tps", f"LM=3\n{LINES}IMAGE=a\nLM=3\n{LINES}", SHAPE, {"id_column": "image"}),
    "missing the landmarks": (".nts", "1 1 6 1 -5 dim=2\n0 0 -5 -5 0 2", SHAPE, {}),
    "no fitting dim=": (".nts", "1 1 5 0\n0 0 1 0 0", SHAPE, {}),
    "a line for each of 1": (".txt", f"{MORPHOLOGIKA}[names]\na\nb", SHAPE, {}),
    "has no landmarks": (".json", '{"markups": []}', SHAPE, {}),
    "lacks its camera": (".txt", f"{COLMAP}1 1 0 0 0 0 0 0", POSE, {}),
    "has no line VERTEX": (".g2o", "EDGE 1 2", POSE, {}),
    "seven numbers": (".g2o", "VERTEX_SE3:QUAT 1 2", POSE, {}),
    "holds poses": (".g2o", "VERTEX_SE3:QUAT 1 2", PLANE, {}),
    "its quaternion's order": (".csv", "a,b,c,d\n.5,.5,.5,.5", QUATERNION, {}),
    "hold the position": (".csv", "qx,qy,qz,qw\n0,0,0,1", POSE, {}),
    "several rotations": (".csv", "ax,ay,az,aw,bx,by,bz,bw\n0,0,0,1,0,0,0,1", QUATERNION, {}),
    "leave --quaternion out": (".csv", "x,y,z,w\n0,0,0,1", QUATERNION, {"quaternion": "wxyz"}),
    "takes an order": (".csv", f"{ANGLES}0,0,1", Rotation(), {"euler": "xyx"}),
    "--quaternion does not apply": (
        ".csv",
        f"{ANGLES}0,0,1",
        QUATERNION,
        {"euler": "xyz", "quaternion": "wxyz"},
    ),
    "`--columns a.roll,a.pitch,a.yaw` or": (
        ".csv",
        f"a.roll,a.pitch,a.yaw,{ANGLES}0,0,0,0,0,1",
        Rotation(),
        {"euler": "xyz"},
    ),
    "beyond 2π": (".csv", f"{ANGLES}0,0,90", Rotation(), {"euler": "xyz"}),
    "not of unit length": (".csv", "x,y,z,w\n0,0,0,2", QUATERNION, {}),
    "form=quaternion": (".json", "[[0, 0, 0, 1]]", Rotation(), {}),
    "share few landmarks": (
        ".csv",
        "id,lm,x,y\n" + "".join(f"s{n // 2},{n},0,1\n" for n in range(80)),
        SHAPE,
        {},
    ),
    "takes .3, 3.": (".json", "[[[1, 0], [0, 1]]]", Rotation(), {}),
    "0 0 0 1": (".json", json.dumps([[*MOVED.ravel(), 1, 0, 0, 1]]), POSE, {}),
}
PLACED = {"position": dict(x=1, y=2, z=3), "orientation": dict(x=0, y=0, z=0, w=1)}  # noqa: C408
# The file's suffix, text, manifold and options, and its one point.
READ = [
    (".csv", "A,B,region\n0.5,2,b\n1,0.5,a", SPD(n=2), {}, [[1, 0.5], [0.5, 2]]),
    (".csv", ",0,1\n7,1,2", PLANE, {}, [1, 2]),
    (
        ".csv",
        "id,a,b,c\nx,2,1,3",
        SPD(n=2),
        {"id_column": "id", "triangle": "upper"},
        [[2, 1], [1, 3]],
    ),
    (".csv", "x,y\n0,0\n1,0\n0,2", SHAPE, {}, TRIANGLE),
    (".nts", f"1 3 2 0\n{LINES}", SHAPE, {}, TRIANGLE),
    (".nts", "1 1B 6 0 dim=2\na 0 0 1 0 0 2", SHAPE, {}, TRIANGLE),
    (".nts", "1 1E 6 0 dim=2\n0 0 1 0 0 2 a", SHAPE, {}, TRIANGLE),
    (".txt", "1 0 0\n2 1 0\n3 0 2", SHAPE, {}, TRIANGLE),
    (".csv", "who,x,y\na,0,0\na,1,0\na,0,2", SHAPE, {"id_column": "who"}, TRIANGLE),
    (".json", json.dumps([PLACED]), POSE, {}, MOVED),
    (".json", json.dumps([[*MOVED.ravel(), 0, 0, 0, 1]]), POSE, {}, MOVED),
    (".csv", "ax,ay,az,qx,qy,qz,qw\n1,2,3,0,0,0,1", POSE, {"columns": ["ax..qw"]}, MOVED),
    (".csv", f"{ANGLES}0,0,1", QUATERNION, {"euler": "xyz"}, Turn.from_rotvec([0, 0, 1]).as_quat()),
]


def read(folder, suffix, text, manifold, options):
    (path := folder / f"file{suffix}").write_text(text)
    return admin.read_points([path], manifold, ReadOptions(**options))


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_is_refused_with_its_cause(tmp_path, message):
    with pytest.raises(InvalidInputError, match=message):
        read(tmp_path, *REFUSED[message])


@pytest.mark.parametrize("case", READ, ids=range(len(READ)))
def test_an_unusual_file_gives_its_point(tmp_path, case):
    np.testing.assert_allclose(read(tmp_path, *case[:4]), [case[4]], atol=1e-12)


def test_outlines_may_differ_in_length(tmp_path):
    (path := tmp_path / "a.tps").write_text(f"LM=3\n{LINES}LM=4\n0 0\n1 0\n1 1\n0 3\n")
    found = admin.read_points([path], Elastic(n_points=64), descriptor="elastic-shape")
    outlines = [TRIANGLE, [[0, 0], [1, 0], [1, 1], [0, 3]]]
    np.testing.assert_allclose(found, descriptors.elastic_shape(outlines), atol=1e-9)


@pytest.mark.parametrize("writer", ["to_csv", "to_excel", "to_parquet"])
def test_a_table_of_metadata_gives_ids_by_order(lite, tmp_path, writer):
    np.save(tmp_path / "points.npy", np.eye(2))
    table = tmp_path / f"rows.{writer[3:].replace('excel', 'xlsx')}"
    getattr(pd.DataFrame({"id": ["a", "b"], "n": [17, 18]}), writer)(table, index=False)
    options = {"metadata": table, "fields": {"n": str}}
    admin.import_files(lite, "c", [tmp_path / "points.npy"], "euclidean", **options)
    assert lite.query("c", output_fields=["n"]) == [{"id": "a", "n": "17"}, {"id": "b", "n": "18"}]


@pytest.mark.parametrize("key", ["subject", "shape"])
def test_a_subject_or_a_shape_with_several_points_is_metadata(lite, tmp_path, key):
    np.save(tmp_path / "points.npy", np.eye(2))
    np.save(tmp_path / "ids.npy", [5, 6])
    (tmp_path / "rows.csv").write_text(f"{key},n\ns1,1\ns1,2\n")
    files = {"ids": tmp_path / "ids.npy", "metadata": tmp_path / "rows.csv"}
    admin.import_files(lite, "c", [tmp_path / "points.npy"], "euclidean", **files)
    assert lite.get("c", 6, [key, "n"]) == [{"id": 6, key: "s1", "n": 2}]


@pytest.mark.parametrize(
    ("message", "option", "text"),
    [
        ("two rows for the id", "metadata", "id,n\na,1\na,2"),
        ("3 rows for 2 points", "metadata", "m,n\n1,1\n1,2\n1,3"),
        ("3 ids for 2 points", "ids", "a\nb\nc"),
        ("counting from row 0", "ids", "a\n_mm_b"),
    ],
)
def test_a_companion_file_is_refused_with_its_cause(lite, tmp_path, message, option, text):
    np.save(tmp_path / "points.npy", [np.eye(2)] * 2)
    (path := tmp_path / "other.csv").write_text(text)
    with pytest.raises(InvalidInputError, match=message):
        admin.import_files(lite, "c", [tmp_path / "points.npy"], SPD(n=2), **{option: path})
    assert not lite.has_collection("c")


def workbook(path, **sheets):
    book = Workbook()
    for name, row in sheets.items():
        book.create_sheet(name).append(row)
    book.save(path)


def nifti(path, shape, intent=None):
    image = nibabel.Nifti1Image(np.resize([2.0, 1, 3, 0, 0, 4], shape), np.eye(4))
    if intent:
        image.header.set_intent(intent, (3,))
    nibabel.save(image, path)


@pytest.mark.parametrize(
    ("message", "name", "write"),
    [
        ("is empty", "a.xlsx", workbook),
        ("needs its sheet named", "a.xlsx", partial(workbook, one=[1.5, 2], two=[3.5, 4])),
        ("one number a voxel", "a.nii", partial(nifti, shape=(2, 2, 2))),
        ("not numbers", "a.npy", partial(np.save, arr=[["a", "b"]])),
        ("has id of shape", "a.npz", partial(np.savez, points=np.eye(2), id=np.arange(3))),
        ("above 1000", "a.npz", lambda path: np.savez(path, *np.ones((1001, 2)))),
    ],
)
def test_a_binary_file_is_refused_with_its_cause(tmp_path, message, name, write):
    write(tmp_path / name)
    with pytest.raises(InvalidInputError, match=message):
        admin.read_points([tmp_path / name], PLANE)


def test_no_files_are_refused(lite):
    with pytest.raises(InvalidInputError, match="no file was given"):
        admin.read_points([], PLANE)
    with pytest.raises(InvalidInputError, match="list of files"):
        admin.import_files(lite, "c", "points.npy", PLANE)


def test_a_named_sheet_is_read(tmp_path):
    workbook(path := tmp_path / "a.xlsx", one=[1.5, 2], two=[3.5, 4])
    assert admin.read_points([path], PLANE, ReadOptions(key="two")).tolist() == [[3.5, 4]]


def test_a_nifti_file_may_say_that_it_holds_lower_triangles(tmp_path):
    nifti(path := tmp_path / "a.nii", (1, 1, 1, 1, 6), "symmetric matrix")
    assert admin.read_points([path], SPD(n=3)).tolist() == [[[2, 1, 0], [1, 3, 0], [0, 0, 4]]]


def test_matlab_cells_of_unequal_size_are_passed_over(tmp_path):
    notes = np.array([np.ones(2), np.ones(3)], object)
    savemat(path := tmp_path / "a.mat", {"points": np.arange(6.0).reshape(3, 2), "notes": notes})
    assert admin.read_points([path], PLANE).tolist() == [[0, 1], [2, 3], [4, 5]]


def test_a_long_file_is_sampled_in_chunks(lite, tmp_path, monkeypatch, rng):
    monkeypatch.setattr("manifold_milvus.admin.importing.plan.sample_size", lambda _: 2)
    for number, point in enumerate(rng.normal(size=(40, 1, 2))):
        np.save(tmp_path / f"{number}.npy", point)
    assert admin.import_files(lite, "c", sorted(tmp_path.glob("*.npy")), PLANE)["imported"] == 40


def test_points_of_another_size_are_named(lite, tmp_path):
    np.save(tmp_path / "a.npy", [np.eye(2)] * 3)
    np.save(tmp_path / "b.npy", [np.eye(3)])
    with pytest.raises(InvalidInputError, match=r"b.npy.*has shape \(3, 3\)"):
        admin.import_files(lite, "c", [tmp_path / "a.npy", tmp_path / "b.npy"], "spd")
    with pytest.raises(InvalidInputError, match="no set of points"):
        admin.import_files(lite, "c", [tmp_path / "a.npy"], SPD(n=3))
    assert not lite.has_collection("c")


def test_a_file_without_rows_makes_no_collection(lite, tmp_path):
    np.save(tmp_path / "a.npy", np.empty((0, 2)))
    with pytest.raises(InvalidInputError, match="no points|is empty"):  # noqa: RUF043
        admin.import_files(lite, "c", [tmp_path / "a.npy"], "euclidean")


def test_a_table_of_metadata_may_name_its_rows_in_a_column_without_a_name(lite, tmp_path):
    (tmp_path / "points.csv").write_text("id,x,y\na,1.5,2\nb,3.5,4")
    (tmp_path / "rows.csv").write_text(",n\nb,18.0\na,17.0")
    options = {"metadata": tmp_path / "rows.csv", "fields": {"n": int}}
    admin.import_files(lite, "c", [tmp_path / "points.csv"], PLANE, **options)
    assert lite.query("c", output_fields=["n"]) == [{"id": "a", "n": 17}, {"id": "b", "n": 18}]


def test_only_the_table_of_metadata_needs_the_named_column_of_ids(lite, tmp_path):
    np.save(tmp_path / "points.npy", np.eye(2))
    (tmp_path / "rows.csv").write_text("who,n\na,1\nb,2")
    options = {"metadata": tmp_path / "rows.csv", "options": ReadOptions(id_column="who")}
    admin.import_files(lite, "c", [tmp_path / "points.npy"], PLANE, **options)
    assert lite.query("c", output_fields=["n"]) == [{"id": "a", "n": 1}, {"id": "b", "n": 2}]


@pytest.mark.parametrize(
    ("message", "texts"),
    [
        ("which both", [f"LM=3\n{LINES}ID=a\nLM=3\n{LINES}ID=b\n"] * 2),
        ("repeat or lack", [f"LM=3\n{LINES}ID=a\n" * 2]),
    ],
)
def test_specimens_that_share_an_id_are_not_joined(lite, tmp_path, message, texts):
    (tmp_path / "rows.csv").write_text("id,n\na,1\nb,2")
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.tps").write_text(text)
    files = sorted(tmp_path.glob("*.tps"))
    with pytest.raises(InvalidInputError, match=message):
        admin.import_files(lite, "c", files, SHAPE, metadata=tmp_path / "rows.csv")


def test_columns_that_only_count_are_taken_in_their_order(lite, tmp_path):
    (tmp_path / "a.csv").write_text("f1,f2\n1.5,2.5")
    (tmp_path / "b.csv").write_text("V1,V2\n3.5,4.5")
    for name in "ab":
        admin.import_files(lite, "c", [tmp_path / f"{name}.csv"], PLANE)
    assert [row["point"].tolist() for row in lite.query("c")] == [[1.5, 2.5], [3.5, 4.5]]


def test_a_collection_keeps_its_descriptor(lite, tmp_path):
    (path := tmp_path / "a.tps").write_text(f"LM=3\n{LINES}")
    admin.import_files(lite, "c", [path], Elastic(n_points=64), descriptor="elastic-shape")
    with pytest.raises(InvalidInputError, match="leave --descriptor out"):
        admin.import_files(lite, "c", [path], descriptor="affine-shape")


def test_a_file_that_is_named_twice_is_read_once(lite, tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "a.csv").write_text("id,x,y\na,1.5,2\nb,3.5,4")
    paths = [folder, folder / "a.csv", folder / ".." / "data" / "a.csv"]
    assert admin.import_files(lite, "c", paths, PLANE)["imported"] == 2


def test_an_export_keeps_its_fields_beside_a_readme(lite, tmp_path):
    (folder := tmp_path / "backup").mkdir()
    (folder / "README.txt").write_text("Our trials.")
    made = lite.create_collection("c", PLANE, fields={"n": int})
    lite.insert("c", [1, 2], 0, {"n": [3]})
    admin.export_collection(lite, "c", folder / "trials.parquet")
    admin.import_files(lite, "d", [folder])
    assert lite.describe_collection("d")["fields"] == made["fields"]


def test_true_replaces_1(lite, tmp_path):
    for flag in ([1], [True]):
        (path := tmp_path / "a.jsonl").write_text(json.dumps({"id": 0, "point": [1, 2], "f": flag}))
        admin.import_files(lite, "c", [path], PLANE, upsert=True)
    assert lite.get("c", 0)[0]["f"][0] is True


def test_a_data_frames_whole_floats_are_ids_in_a_table_of_landmarks_too(lite, tmp_path):
    (path := tmp_path / "a.csv").write_text("id,x,y\n7.0,0,0\n7.0,1,0\n7.0,0,2")
    admin.import_files(lite, "c", [path], SHAPE)
    assert lite.query("c", output_fields=["id"]) == [{"id": 7}]


def test_a_shape_that_the_manifold_does_not_take_is_refused(lite, tmp_path):
    np.save(tmp_path / "a.npy", [np.eye(2)] * 3)
    options = ReadOptions(shape=(2, 2))
    with pytest.raises(InvalidInputError, match=r"has shape \(2, 2\)"):
        admin.import_files(lite, "c", [tmp_path / "a.npy"], SPD(n=3), options=options)


def test_matrices_in_rows_may_have_a_named_column_of_ids(tmp_path):
    text = "who,a,b,c,d\nx,2,1,1,3\ny,4,1,1,5"
    found = read(tmp_path, ".csv", text, SPD(n=2), {"id_column": "who"})
    assert found.tolist() == [[[2, 1], [1, 3]], [[4, 1], [1, 5]]]


def test_every_integer_of_64_bits_is_read_as_one(lite, tmp_path):
    largest = [9 * 10**18, 2**63 - 1, -9 * 10**18]
    lines = [f"{number},{number},{2**63},1.5,{row}.5" for row, number in enumerate([5, *largest])]
    (path := tmp_path / "hashes.csv").write_text("\n".join(["id,owner,beyond,x,y", *lines]))
    admin.import_files(lite, "c", [path], PLANE)
    rows = lite.query("c", output_fields=["owner", "beyond"])
    assert rows == [{"id": n, "owner": n, "beyond": str(2**63)} for n in sorted([5, *largest])]


@pytest.mark.parametrize("has_header", [False, True])
def test_a_column_that_is_filled_only_far_down_is_not_lost_silently(lite, tmp_path, has_header):
    points = np.random.default_rng(0).normal(size=(210, 768))
    lines = [",".join(map(str, point)) + "," for point in points]
    lines[200:] = [f"{line}cat" for line in lines[200:]]
    header = [",".join(f"f{column}" for column in range(768)) + ","] * has_header
    (path := tmp_path / "late.csv").write_text("\n".join(header + lines))
    report = admin.import_files(lite, "c", [path], "euclidean")
    if has_header:
        assert report["plan"]["left out"] == "the unnamed column 769"
    else:
        assert lite.count("c", 'text_769 == "cat"') == 10
