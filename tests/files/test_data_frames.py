"""Tables as pandas, NumPy and spreadsheets save them, whose top may not show all that they hold."""

import json

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook

from manifold_milvus import InvalidInputError, admin
from manifold_milvus.formats import ReadOptions

# A table of this width is judged by about 340 rows.
LONG, WIDE = 600, 384


def frame(rows, width=3, **columns):
    numbers = np.random.default_rng(0).random((width, rows)).round(4)
    return pd.DataFrame(columns | {f"f{column}": own for column, own in enumerate(numbers)})


@pytest.fixture
def load(lite, tmp_path, monkeypatch):
    """Imports a file, and gives what the plan leaves out, with the rows but for their points."""
    monkeypatch.chdir(tmp_path)

    def load(path, manifold="euclidean", **settings):
        lite.drop_collection("c")
        plan = admin.import_files(lite, "c", [path], manifold, **settings)["plan"]
        rows = [{key: row[key] for key in row if key != "point"} for row in lite.query("c")]
        return plan["left out"], rows

    return load


def column(rows, key):
    return [row[key] for row in rows]


@pytest.mark.parametrize(
    "cells",
    [
        ["10001"] * (LONG - 2) + ["02134", "K1A 0B1"],
        [None] * (LONG - 3) + ["a3f9c21", "1234e56", "8812345"],
        ["+4915112345678"] * LONG,
    ],
    ids=["postcodes", "hashes", "telephones"],
)
def test_a_column_of_text_is_text_in_every_row(load, cells):
    frame(LONG, WIDE, code=cells).to_csv("a.csv", index=False)
    assert column(load("a.csv")[1], "code") == cells


@pytest.mark.parametrize("missing", [5, 500])
def test_row_names_are_ids_wherever_their_count_breaks(load, missing):
    kept = frame(LONG, WIDE).drop(index=missing)
    kept.to_csv("a.csv")
    assert column(load("a.csv")[1], "id") == kept.index.tolist()


@pytest.mark.parametrize(
    "lines", [["1.01e+02", "1.000000000000000000e+05"], ["101.0", "100000.0"], ["101", "1e+05"]]
)
def test_whole_ids_may_be_written_as_floats(load, tmp_path, lines):
    frame(2, id=lines).to_csv("a.csv", index=False)
    frame(2).to_csv("b.csv", index=False)
    (tmp_path / "ids.txt").write_text("\n".join(lines))
    for _, rows in (load("a.csv"), load("b.csv", ids="ids.txt")):
        assert column(rows, "id") == [101, 100_000]


def test_parquet_keeps_an_evenly_spaced_index(load):
    frame(3).set_axis(pd.RangeIndex(1, 4, name="id")).to_parquet("a.parquet")
    pd.DataFrame({"who": list("cba")}, pd.RangeIndex(3, 0, -1, name="id")).to_parquet("m.parquet")
    _, rows = load("a.parquet", metadata="m.parquet")
    assert rows == [{"id": 1, "who": "a"}, {"id": 2, "who": "b"}, {"id": 3, "who": "c"}]


@pytest.mark.parametrize(
    ("path", "index", "key"),
    [("m.csv", None, "column_1"), ("m.csv", "image", "image"), ("m.parquet", "image", "image")],
)
def test_a_table_with_the_ids_in_another_order_is_not_joined_by_order(load, path, index, key):
    frame(3, id=[101, 205, 307]).to_csv("a.csv", index=False)
    table = pd.DataFrame({"who": list("cab")}, pd.Index([307, 101, 205], name=index))
    (table.to_csv if path.endswith("csv") else table.to_parquet)(path)
    with pytest.raises(InvalidInputError, match=f"`--id-column {key}`"):
        load("a.csv", metadata=path)
    _, rows = load("a.csv", metadata=path, options=ReadOptions(id_column=key))
    assert column(rows, "who") == list("abc")


def test_a_table_that_contradicts_the_points_is_not_joined_by_order(load):
    frame(3, image=["x", "y", "z"]).to_csv("a.csv", index=False)
    pd.DataFrame({"image": ["z", "x", "y"], "who": list("cab")}).to_csv("m.csv", index=False)
    with pytest.raises(InvalidInputError, match="`--id-column image`"):
        load("a.csv", metadata="m.csv")
    _, rows = load("a.csv", metadata="m.csv", options=ReadOptions(id_column="image"))
    assert rows == [{"id": "x", "who": "a"}, {"id": "y", "who": "b"}, {"id": "z", "who": "c"}]


def test_numbers_that_only_resemble_the_ids_do_not_hinder_a_join(load, tmp_path):
    frame(3, id=[0, 1, 2]).to_csv("a.csv", index=False)
    (tmp_path / "m.csv").write_text(",trial,label,\n0,1,2,x\n1,2,0,y\n2,3,0,z\n")
    _, rows = load("a.csv", metadata="m.csv")
    assert rows[0] == {"id": 0, "trial": 1, "label": 2, "column_4": "x"}


def test_json_by_column_keeps_all_its_columns(load, tmp_path):
    columns = {"id": [101, 205], "label": ["a", "b"], "embedding": [[0.5, 1.5], [2.5, 3.5]]}
    content = json.loads(pd.DataFrame(columns).to_json()) | {"model": "mini"}
    (tmp_path / "a.json").write_text(json.dumps(content))
    left_out, rows = load("a.json")
    assert rows == [{"id": 101, "label": "a"}, {"id": 205, "label": "b"}]
    assert left_out == "the key model"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (json.dumps(frame(5, id=range(5)).to_dict("list")), "a list for each column"),
        ('{"a": [1, 2], "b": [3, 4], "c": [5, 6], "a": [7, 8]}', "the key 'a' twice"),
    ],
)
def test_json_that_would_lose_points_is_refused(load, tmp_path, text, problem):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InvalidInputError, match=problem):
        load("a.json")


def test_row_names_may_name_the_specimens_of_landmarks(load):
    places = np.random.default_rng(0).random((12, 2))
    pd.DataFrame(places, np.repeat(list("abc"), 4), ["x", "y"]).to_csv("a.csv")
    with pytest.raises(InvalidInputError, match="`--id-column column_1`"):
        load("a.csv", "kendall")
    _, rows = load("a.csv", "kendall", options=ReadOptions(id_column="column_1"))
    assert column(rows, "id") == list("abc")


def test_a_column_that_names_whole_blocks_is_listed_as_left_out(load, tmp_path):
    blocks = [f"{name},0,0\n{name},1,0\n{name},0,{row + 2}\n" for row, name in enumerate("pq")]
    (tmp_path / "a.csv").write_text("who,a,b\n" + "\n".join(blocks))
    assert load("a.csv", "kendall")[0] == "the column who"


def test_a_row_that_starts_like_a_comment_is_kept(load, tmp_path):
    book = Workbook()
    for row in (["id", "f1", "f2", "label", "note"], ["#1", 0.1, 0.2, "a", "n"]):
        book.active.append(row)
    book.active.append(["#2", 0.3, 0.2, "b"])
    book.save("a.xlsx")
    (tmp_path / "a.txt").write_text("id f1 f2 lang\ncat .1 .2 en\n# a note\n#love .3 .2 en\n")
    assert column(load("a.xlsx")[1], "id") == ["#1", "#2"]
    assert column(load("a.txt")[1], "id") == ["#love", "cat"]


def test_a_gap_between_spaces_is_refused(load):
    frame(3, 0, f1=0.5, f2=1.5, sex=["f", None, "m"], site="x").to_csv(
        "a.txt", sep=" ", index=False
    )
    with pytest.raises(InvalidInputError, match="line 3 has fewer than 4 cells"):
        load("a.txt")


def test_ids_that_a_file_of_ids_replaces_are_listed_as_left_out(load, tmp_path):
    frame(2, id=[101, 205]).to_csv("a.csv", index=False)
    (tmp_path / "ids.txt").write_text("a\nb\n")
    assert load("a.csv", ids="ids.txt")[0] == "the ids from the column id"


@pytest.mark.parametrize(
    ("cell", "text"), [('"Heroes" live', '"Heroes" live'), ('"a ""b""\nc"', 'a "b"\nc')]
)
def test_quotes_far_down_between_tabs_are_read_as_at_the_top(load, tmp_path, cell, text):
    lines = ["title\tf1\tf2", *["plain words\t0.5\t1.5"] * 2000, f"{cell}\t0.5\t2.5"]
    (tmp_path / "a.tsv").write_text("\n".join(lines))
    assert load("a.tsv")[1][-1]["title"] == text


def test_a_first_record_without_its_point_makes_no_other_list_the_point(load, tmp_path):
    lines = '{"vector": null, "box": [1, 2, 3, 4]}\n{"vector": [0.5, 1], "box": [1, 2, 3, 5]}\n'
    (tmp_path / "a.jsonl").write_text(lines)
    with pytest.raises(InvalidInputError, match="`--key vector` or `--key box`"):
        load("a.jsonl")
