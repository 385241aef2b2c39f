"""An option that a refusal advises then reads the file rightly."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from openpyxl import Workbook
from scipy.io import savemat
from scipy.spatial.transform import Rotation

import manifold_milvus
from tests.files.test_samples import load, stored  # noqa: F401

TRIANGLE, LINES = [[0, 0], [1, 0], [0, 2]], "0 0\n1 0\n0 2\n"
MOVED, HALF = np.c_[np.eye(3), [1, 2, 3]], [[1, 0.5], [0.5, 1]]
TURN = Rotation.from_euler("z", 90, degrees=True).as_matrix()
SMALL_TURN = Rotation.from_euler("z", 2, degrees=True).as_matrix()
Z = np.arctanh(0.5)


def two_sheets(path):
    book = Workbook()
    book.active.append(["Made in May"])
    book.create_sheet("data").append([1.5, 2.5])
    book.save(path)


def matlab(path):
    savemat(path, {"X": np.arange(6.0).reshape(2, 3)})


# The file, its content and its manifold; the right advice; the points.
CASES = [
    ("a.txt", f"{LINES}\n3 3\n", "kendall", "--shape 4,2", [[*TRIANGLE, [3, 3]]]),
    ("a.txt", "1 0 0\n2 1 0\n3 0 2\n4 3 3", "kendall", "--columns 2..3", [[*TRIANGLE, [3, 3]]]),
    ("a.csv", "a1,a2,b1,b2\n1,2,3,4", "euclidean", "--columns b1,b2", [[3, 4]]),
    ("a.txt", "5 1 2 3 1 0 0 0 9 9", "pose", "--columns 2..8 --quaternion wxyz", [MOVED]),
    ("a.csv", "0,1\n5,2", "euclidean", "--header", [[5, 2]]),
    ("a.csv", "0,1\n5,2", "euclidean", "--no-header", [[0, 1], [5, 2]]),
    (
        "a.csv",
        "who,x,y\na,0,0\na,1,0\na,0,2\nb,0,0\nb,1,0\nb,0,2",
        "kendall",
        "--id-column who",
        [TRIANGLE] * 2,
    ),
    ("a.txt", "7 0.5 1.5\n9 2.5 3.5", "euclidean", "--id-column 1", [[0.5, 1.5], [2.5, 3.5]]),
    ("a.txt", "0.5 1.5 7\n2.5 3.5 7", "euclidean", "--columns 1..2", [[0.5, 1.5], [2.5, 3.5]]),
    (
        "a.txt",
        "0.5 1.5 7\n2.5 3.5 8",
        "euclidean",
        "--columns 1..3",
        [[0.5, 1.5, 7], [2.5, 3.5, 8]],
    ),
    ("a.mat", matlab, "euclidean", "--shape 2", [[0, 3], [1, 4], [2, 5]]),
    ("a.jsonl", '{"id": 1, "a": [1, 2], "b": [3, 4]}', "euclidean", "--key b", [[3, 4]]),
    (
        "a.json",
        '{"a": [{"v": [1, 2]}], "b": {"p": [3, 4], "q": [5, 6]}}',
        "euclidean",
        "--key b",
        [[3, 4], [5, 6]],
    ),
    ("a.xlsx", two_sheets, "euclidean", "--key data", [[1.5, 2.5]]),
    ("a.nts", "1 1 6 0\n0 0 1 0 0 2", "kendall", "--shape 3,2", [TRIANGLE]),
    ("a.json", "[[0, 0, 1, 0, 0, 2]]", "kendall", "--shape 3,2", [TRIANGLE]),
    ("a.csv", "1,0.5,0.5,1\n" * 4, "spd", "--shape 2,2", [HALF] * 4),
    ("a.csv", "1,0,0,1,0,1", "spd", "--triangle upper", [np.eye(3)]),
    ("a.csv", "1,0.5,1", "spd", "--triangle upper", [HALF]),
    ("a.csv", "w,x,y,z\n1,0,0,0", "rotation", "--set form=quaternion", [[0, 0, 0, 1]]),
    ("a.tps", "LM=3\n0 0\n-1 -1\n0 2", "kendall", "--missing nan", [[[0, 0], [-1, -1], [0, 2]]]),
    ("a.csv", "0,0.5\n0.5,0", "spd", "--unit-diagonal", [HALF]),
    ("a.csv", f"inf,{Z}\n{Z},inf", "spd", "--fisher-z", [HALF]),
    ("a.csv", "1,1\n1,1", "spd", "--shrinkage 0.05", [np.ones((2, 2))]),
    ("a.csv", "x,y\n1,2\n3,NA", "euclidean", "--skip-invalid", [[1, 2]]),
    ("a.g2o", "VERTEX_SE3:QUAT 0 1 2 3 0 0 0 1", "sphere", "--manifold pose", [MOVED]),
    (
        "a.csv",
        "ax,ay,az,qx,qy,qz,qw\n1,2,3,0,0,0,1",
        "pose",
        "--columns ax,ay,az,qx,qy,qz,qw",
        [MOVED],
    ),
    (
        "a.csv",
        "ax,ay,az,aw,bx,by,bz,bw\n1,0,0,0,0,0,0,1",
        "rotation --set form=quaternion",
        "--columns bx,by,bz,bw",
        [[0, 0, 0, 1]],
    ),
    (
        "a.csv",
        "x,y,z,ax,ay,az,aw,bx,by,bz,bw\n1,2,3,1,0,0,0,0,0,0,1",
        "pose",
        "--columns x,y,z,bx,by,bz,bw",
        [MOVED],
    ),
    ("a.csv", f"roll,pitch,yaw\n0,0,{np.pi / 2}", "rotation", "--euler xyz", [TURN]),
    ("a.csv", "roll,pitch,yaw\n0,0,90", "rotation --euler xyz", "--degrees", [TURN]),
    (
        "a.csv",
        "roll_deg,pitch_deg,yaw_deg\n0,0,2",
        "rotation --euler xyz",
        "--degrees",
        [SMALL_TURN],
    ),
    ("a.txt", "1 2 3 1 0 0 0", "pose", "--quaternion wxyz", [MOVED]),
    ("a.txt", "1 0 0 0 1 2 3", "pose --quaternion xyzw", "--quaternion wxyz-first", [MOVED]),
    (
        "a.json",
        "[[1, 0, 0, 0]]",
        "rotation --set form=quaternion",
        "--quaternion wxyz",
        [[0, 0, 0, 1]],
    ),
    (
        "a.json",
        '[{"position": [1, 2, 3], "rotation": [1, 0, 0, 0]}]',
        "pose",
        "--quaternion wxyz",
        [MOVED],
    ),
    ("a.csv", "1,234;2,500", "euclidean", "--decimal ,", [[1.234, 2.5]]),
    ("a.csv", "1,234;2,500", "euclidean", "--decimal .", [[1234, 2500]]),
    ("a.csv", "1.234;2,5\n3,5;4,5", "euclidean", "--decimal ,", [[1234, 2.5], [3.5, 4.5]]),
    ("a.tps", f"LM=0\nCURVES=1\nPOINTS=3\n{LINES}", "kendall", "--curves", [TRIANGLE]),
    (
        "a.tps",
        f"LM=3\n{LINES}SCALE=2\nLM=3\n{LINES}",
        "kendall --set size=true",
        "--unscaled",
        [TRIANGLE] * 2,
    ),
    ("a.csv", "p,1,0.5\nq,0.5,1\n\nq,1,0.5\nr,0.5,1", "spd", "--ignore-labels", [HALF] * 2),
    ("a.csv", "id,x,y\n1,1,2\n1,3,4", "euclidean", "--renumber", [[1, 2], [3, 4]]),
]
# A file, and the one that is imported after it; the advice; the first coordinates by id.
LATER = [
    ("a.csv", "x,y 1,0 2,0", "a.csv", "x,y 1,0 5,0 6,0", "--upsert", [1, 5, 6]),
    ("a.csv", "x,y 1,0 2,0", "a.csv", "x,y 1,0 5,0", "--append", [1, 2, 1, 5]),
    ("a.csv", "x,y 1,0 2,0 3,0", "a.csv", "x,y 1,0 3,0", "--append", [1, 2, 3, 1, 3]),
    ("a.csv", "x,y 1,0 2,0", "b.csv", "id,x,y 1,5,0 2,6,0", "--renumber", [1, 2, 5, 6]),
    ("a.csv", "id,x,y 0,1,0 1,2,0", "a.csv", "id,x,y 0,1,0 1,5,0", "--upsert", [1, 5]),
    ("a.csv", "id,x,y 0,1,0 1,2,0", "b.csv", "id,x,y 0,5,0 1,6,0", "--renumber", [1, 2, 5, 6]),
]


def follow(load, arguments, advice):  # noqa: F811
    status, printed = load(*arguments)
    assert status == 1
    assert f"`{advice}`" in printed
    status, printed = load(*arguments, *shlex.split(advice))
    assert status == 0, printed
    assert json.loads(load(*arguments, *shlex.split(advice), "--json")[1])["imported"] == 0


@pytest.mark.parametrize("case", CASES, ids=[case[3] for case in CASES])
def test_advice_on_reading(load, lite_uri, tmp_path, case):  # noqa: F811
    name, content, manifold, advice, points = case
    path = tmp_path / name
    content(path) if callable(content) else path.write_text(content)
    follow(load, [path, "--manifold", *manifold.split()], advice)
    found = [row["point"] for row in stored(lite_uri).values()]
    np.testing.assert_allclose(found, points, atol=1e-12)


@pytest.mark.parametrize("case", LATER, ids=[case[4] for case in LATER])
def test_advice_on_stored_rows(load, lite_uri, tmp_path, case):  # noqa: F811
    first, first_text, second, second_text, advice, expected = case
    (tmp_path / first).write_text(first_text.replace(" ", "\n"))
    assert load(tmp_path / first, "--manifold", "euclidean")[0] == 0
    (tmp_path / second).write_text(second_text.replace(" ", "\n"))
    follow(load, [tmp_path / second], advice)
    assert [row["point"][0] for row in stored(lite_uri).values()] == expected


def test_advice_on_a_table_of_metadata(load, lite_uri, tmp_path):  # noqa: F811
    (tmp_path / "a.csv").write_text("id,x,y\ncat,1,2\ndog,3,4")
    (tmp_path / "b.csv").write_text("word,sound\ndog,woof\ncat,miaow")
    arguments = [tmp_path / "a.csv", "--manifold", "euclidean", "--metadata", tmp_path / "b.csv"]
    follow(load, arguments, "--id-column word")
    assert stored(lite_uri)["cat"]["sound"] == "miaow"


def test_advice_on_a_table_that_lists_files(load, lite_uri, tmp_path):  # noqa: F811
    (folder := tmp_path / "points").mkdir()
    for name in ("cat", "dog"):
        (folder / f"{name}.csv").write_text("x,y\n1,2")
    (table := tmp_path / "rows.csv").write_text("file,sound\ndog,woof\ncat,miaow")
    follow(load, [folder, "--manifold", "euclidean", "--metadata", table], "--id-column file")
    assert stored(lite_uri)["cat"]["sound"] == "miaow"


def test_every_option_that_a_message_advises_has_a_case():
    package = Path(manifold_milvus.__file__).parent
    sources = [*package.glob("formats/*.py"), *package.glob("admin/importing/*.py")]
    text = "".join(source.read_text("utf-8") for source in sources)
    advised = set(re.findall(r'(?:`|, ")(--[a-z-]+)\b(?!", spec)', text))
    assert advised <= {case[-2].split()[0] for case in [*CASES, *LATER]}
