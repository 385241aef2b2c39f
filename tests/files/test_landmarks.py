import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manifold_milvus import Grassmann, InvalidPointError, Kendall, admin
from manifold_milvus.formats import FileError
from manifold_milvus.formats.landmarks import read_pts, read_tps
from manifold_milvus.formats.options import WantedPoints
from tests.files.test_readers import read

PTS = "version: 1\nn_points: 3\n{\n0.5 -1\n4 0.25\n-1.5 3e1\n}\n"
TPS = (
    "LM=3\n0.5 -1\n4 0.25\n-1.5 3e1\nCURVES=1\nPOINTS=2\n7 7\n8 8\nIMAGE=a b\nID=first\nSCALE=0.5\n"
    "LM=3\n1 1\n2 1\n1 2\nCURVES=1\nPOINTS=2\n5 5\n6 6\nID=007\nSCALE=\n"
)
TRIANGLE = [[0.5, -1], [4, 0.25], [-1.5, 30]]
FORMS = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "decimal commas": lambda text: text.replace(".", ","),
    "tabs": lambda text: text.replace(" ", "\t"),
    "semicolons": lambda text: text.replace(" ", ";"),
    "empty lines": lambda text: text.replace("\n", " \n\n"),
    "title": lambda text: "Digitised in 2024\n" + text,
    "other case": str.swapcase,
    "spaced": lambda text: text.replace("=", " = "),
    "dos end": lambda text: text + "\x1a",
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("suffix", "text"), [("pts", PTS), ("tps", TPS)], ids=["pts", "tps"])
def test_landmark_files_as_people_save_them(tmp_path, suffix, text, form):
    (tmp_path / f"a.{suffix}").write_bytes(FORMS[form](text).encode())
    assert read(tmp_path, "kendall")[0][0].tolist() == TRIANGLE


def test_tps_fields_curves_and_three_dimensions(tmp_path):
    path = tmp_path / "a.tps"
    path.write_text(TPS)
    points, ids, metadata = read(path, "kendall", curves=True)
    assert (points.shape, ids, metadata) == (
        (2, 5, 2),
        ["first", "007"],
        [{"image": "a b", "scale": 0.5}, {}],
    )
    path.write_text("LM3=1\n1 2 3\nID=0\n" * 2)
    points, ids, metadata = read(path, "kendall")
    assert (points.tolist(), ids, metadata) == ([[[1, 2, 3]]] * 2, [], [{"specimen": "0"}] * 2)


@pytest.mark.parametrize("mark", ["-1 -1", "-1.00000 -1.00000", "nan nan", "NA NA"])
def test_missing_landmarks_are_named(tmp_path, mark):
    (tmp_path / "a.tps").write_text(TPS.replace("2 1\n", mark + "\n"))
    with pytest.raises(InvalidPointError, match=r"row 1 .*line 12.*missing the landmarks \[2\]"):
        admin.read_points([tmp_path], Kendall(n_landmarks=3))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tps", TPS.replace("4 0.25\n", ""), "line 4 comes 1 points too early for LM=3"),
        ("a.tps", TPS.replace("LM=3", "LM=2", 1), "line 4.*past the end"),
        ("a.tps", TPS.replace("4 0.25", "4 0.25 1"), "line 3.*not 2 numbers"),
        ("a.tps", TPS.replace("LM=3", "LM=three"), "line 1 needs a count"),
        ("a.pts", PTS.replace("}", ""), "cut short"),
        ("a.pts", PTS.replace("4 0.25", "4,25"), "line 5"),
        ("a.pts", PTS + PTS, "one shape a file"),
    ],
)
def test_broken_landmark_files_name_the_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(FileError, match=message):
        read(tmp_path, "kendall")


@given(st.lists(st.tuples(*[st.floats(0, 1e30)] * 2), min_size=1, max_size=9))
def test_written_coordinates_come_back_bit_for_bit(tmp_path_factory, landmarks):
    path, body = (
        tmp_path_factory.getbasetemp() / "written",
        "".join(f"{x!r} {y!r}\n" for x, y in landmarks),
    )
    for reader, text in ((read_pts, f"{{\n{body}}}"), (read_tps, f"LM={len(landmarks)}\n{body}")):
        path.write_text(text)
        np.testing.assert_array_equal(next(reader(path, WantedPoints())).points, [landmarks])


def test_the_real_files(data, lite):
    shapes = admin.read_points(
        [data.folder() / "fgnet"], Grassmann(n=68, k=2), descriptor="affine-shape"
    )
    np.testing.assert_allclose(shapes, data.fgnet()[0])
    path = data.folder() / "landmarks/data_landmark_trilobite_cephala.tps"
    report = admin.import_files(lite, "c", [path], "kendall", skip_invalid=True)
    assert (report["imported"], len(report["skipped"])) == (285, 15)
    np.testing.assert_array_equal(lite.get("c", "1020_Liu_1977")[0]["point"], data.trilobites()[0])
