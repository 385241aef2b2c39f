"""Ids, metadata and votes in forms that are right, or could pass for right."""

from array import array

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from manifold_milvus import Euclidean, InvalidInputError, Snapshot

LINE = Euclidean(n=1)
POINTS = np.arange(4.0)[:, None]
COLUMNS = {"n": [1, None, 3, 2**60 + 1], "tags": [["a"], [], None, ["b", "c"]]}
ROWS = pa.table(COLUMNS).to_pylist()

IN_ORDER = {
    "insert": lambda c, ids: c.insert("c", POINTS[:2], ids),
    "upsert": lambda c, ids: c.upsert("c", POINTS[:2], ids),
    "update": lambda c, ids: c.update("c", ids, {"n": [1, 2]}),
    "search": lambda c, ids: c.search("c", ids=ids),
    "Snapshot.of": lambda c, ids: Snapshot.of(LINE, POINTS[:2], ids),
    "Snapshot.add": lambda c, ids: c.snapshot("c").add(POINTS[:2], ids),
    "Snapshot.search": lambda c, ids: c.snapshot("c").search(ids=ids),
}
VERBS = IN_ORDER | {
    "get": lambda c, ids: c.get("c", ids),
    "query": lambda c, ids: c.query("c", ids=ids),
    "delete": lambda c, ids: c.delete("c", ids),
}


@pytest.fixture
def filled(lite):
    lite.create_collection("c", LINE)
    lite.insert("c", POINTS, range(4))
    return lite


def ids_in(rows):
    return [row["id"] for row in rows]


@pytest.mark.parametrize("verb", VERBS)
def test_what_is_no_list_of_ids_is_refused(filled, verb):
    for ids, message in [
        ({0: "a", 1: "b"}, "not a dict"),
        (pd.DataFrame({0: [2, 3], 1: [2, 3]}), "not a DataFrame"),
        (np.array([False, True]), "mask"),
        ([False, True], "mask"),
        (pa.array([1, None]), "row 1 has the id None"),
        (range(10**12), "100,000,000"),
        (range(10**30), "100,000,000"),
        (iter(range(10**12)), "100,000,000"),
        (pd.RangeIndex(10**12), "100,000,000"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            VERBS[verb](filled, ids)
    assert filled.count("c", "0 <= id < 1000") == 4


@pytest.mark.parametrize("verb", IN_ORDER)
def test_a_set_is_refused_where_the_order_of_ids_matters(filled, verb):
    with pytest.raises(InvalidInputError, match="no order"):
        IN_ORDER[verb](filled, {3, 1})


def test_ids_may_be_a_set_keys_or_an_arrow_column(filled):
    assert filled.insert("c", POINTS[:2], {9: "a", 8: "b"}.keys())["ids"] == [9, 8]
    assert ids_in(filled.get("c", pa.chunked_array([[9], [2]]))) == [9, 2]
    assert sorted(ids_in(filled.get("c", {8, 1}))) == [1, 8]
    assert filled.delete("c", {8, 9}) == {"delete_count": 2}


@pytest.mark.parametrize(
    "metadata",
    [
        pa.table(COLUMNS),
        pa.record_batch(COLUMNS),
        {name: pa.array(values) for name, values in COLUMNS.items()},
        {name: pa.chunked_array([values]) for name, values in COLUMNS.items()},
    ],
    ids=["table", "batch", "arrays", "chunked arrays"],
)
def test_metadata_from_arrow(client, name, metadata):
    client.create_collection(name, LINE)
    client.insert(name, POINTS, range(4), metadata)
    rows = client.query(name, output_fields=list(COLUMNS))
    assert rows == [{"id": id_} | row for id_, row in enumerate(ROWS)]


def test_a_column_needs_no_dtype():
    snapshot = Snapshot.of(LINE, POINTS, metadata={"n": array("i", [5, 6, 7, 8])})
    assert snapshot.search([2], limit=1, output_fields=["n"])[0][0]["entity"] == {"n": 7}


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"n": {1, 2, 3, 4}}, "no order"),
        ({"n": b"abcd"}, "one value a point"),
        ({"n": range(10**12)}, "100,000,000"),
        (range(10**12), "100,000,000"),
    ],
)
def test_what_is_no_column_is_refused(metadata, message):
    with pytest.raises(InvalidInputError, match=message):
        Snapshot.of(LINE, POINTS, metadata=metadata)


def test_rows_without_a_value_do_not_vote():
    snapshot = Snapshot.of(LINE, POINTS, metadata=[{"y": None}, {"y": None}, {"y": 0}, {}])
    found = snapshot.search([0], output_fields=["y"])
    assert (found.vote("y"), found.vote_proportions("y")) == (0, {0: 1.0})
    nearest = snapshot.search(POINTS, limit=1, output_fields=["y"])
    assert nearest.vote("y", groups=range(4)) == {0: None, 1: None, 2: 0, 3: None}
    assert nearest.vote_proportions("y", groups=range(4))[0] == {}


@pytest.mark.parametrize("field", ["tags", "notes", "point"])
def test_a_vote_needs_single_values(field):
    snapshot = Snapshot.of(LINE, POINTS, metadata={"tags": [["a"]] * 4, "notes": [{"a": 1}] * 4})
    with pytest.raises(InvalidInputError, match=f"id 2 has .* in '{field}'"):
        snapshot.search([2], output_fields=["*"]).vote(field)


def test_the_groups_of_a_vote():
    snapshot = Snapshot.of(LINE, POINTS, metadata={"y": list("abcd")})
    found = snapshot.search(POINTS[:2], limit=1, output_fields=["y"])
    assert found.vote("y", groups=[("s", 1), ("s", 2)]) == {("s", 1): "a", ("s", 2): "b"}
    assert found.vote("y", groups=pa.array([7, 8])) == {7: "a", 8: "b"}
    for groups in ({1, 2}, [[1], [2]], 5, "ab"):
        with pytest.raises(InvalidInputError, match="groups"):
            found.vote("y", groups=groups)


@pytest.mark.parametrize("timeout", ["soon", -1, 0, float("nan")])
def test_a_snapshot_checks_its_timeout(timeout):
    with pytest.raises(InvalidInputError, match="timeout must be"):
        Snapshot.of(LINE, POINTS).search([0], timeout=timeout)


def test_a_limit_of_minus_one_is_no_limit_as_in_pymilvus(filled):
    assert ids_in(filled.query("c", limit=-1)) == [0, 1, 2, 3]
    assert ids_in(filled.query("c", limit=-1, offset=3)) == [3]
    assert filled.query("c", output_fields=["count(*)"], limit=-1) == [{"count(*)": 4}]
    with pytest.raises(InvalidInputError, match="limit"):
        filled.query("c", limit=-2)


def test_a_masked_id_is_refused_by_its_row(filled):
    assert ids_in(filled.get("c", np.ma.array([1, 2]))) == [1, 2]
    with pytest.raises(InvalidInputError, match="row 1"):
        filled.delete("c", np.ma.array([1, 2], mask=[False, True]))
