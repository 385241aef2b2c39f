import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from pymilvus import MilvusClient

from manifold_milvus import (
    SPD,
    CollectionExistsError,
    CollectionNotFoundError,
    DuplicateIdError,
    Euclidean,
    InvalidInputError,
    ManifoldClient,
    SpecError,
    admin,
)
from manifold_milvus.store.spec import Spec
from tests import oracles

POINTS = oracles.covariances(20)
AWKWARD = [
    '" or id != "',
    "back\\slash\\",
    "new\nline\r",
    "it's",
    "é😀\u2028",
    "\t\x01",
    "",
    "{x}",
    " 7",
]


def ids_of(rows):
    return [row["id"] for row in rows]


def test_every_way_to_insert(client, name):
    client.create_collection(name, SPD(n=3), sample=POINTS)
    assert client.insert(
        name, POINTS[:2], ids=np.array([0, 1]), metadata={"a": np.array([0, 1])}
    ) == {
        "insert_count": 2,
        "ids": [0, 1],
    }
    client.insert(name, POINTS[2:4], pd.Series([2, 3]), pd.DataFrame({"a": [2, 3]}, index=[9, 8]))
    client.insert(name, list(POINTS[4:6]), range(4, 6), [{"a": 4}, {"a": 5}])
    client.insert(name, [{"id": i, "point": POINTS[i].tolist(), "a": i} for i in (6, 7)])
    client.insert(name, {"id": 8, "point": POINTS[8], "a": 8})
    client.insert(name, POINTS[9], ids=9, metadata={"a": [9]})
    assert client.insert(name, [], ids=[])["insert_count"] == 0

    rows = client.get(name, [9, 404, *range(9)])
    assert ids_of(rows) == [row["a"] for row in rows] == [9, *range(9)]
    assert all(row["point"].tobytes() == POINTS[row["id"]].tobytes() for row in rows)
    assert list(rows[0]) == ["id", "point", "a"]
    assert client.get(name, 3, output_fields=["a"]) == [{"id": 3, "a": 3}]
    assert client.query(name, "a > 2", ["a"], offset=1, limit=2) == [
        {"id": 4, "a": 4},
        {"id": 5, "a": 5},
    ]
    assert client.query(name, "id < 3", ["count(*)"]) == [{"count(*)": 3}]

    generated = client.insert(name, POINTS[10:15])["ids"] + client.insert(name, POINTS[15:])["ids"]
    assert client.search(name, POINTS[10:], limit=1).ids.ravel().tolist() == generated
    assert client.count(name) == 20
    assert client.delete(name, filter="id < 5") == {"delete_count": 5}
    assert client.count(name, "id < 100") == 5


def test_an_id_is_never_overwritten_or_doubled(uri, name, client):
    client.create_collection(name, SPD(n=3))
    client.insert(name, POINTS[:3], ids=[1, 2, 3], metadata={"old": [True] * 3})
    with pytest.raises(DuplicateIdError, match="rows 0 and 2 share the id 7"):
        client.insert(name, POINTS[:3], ids=[7, 8, 7])
    with ManifoldClient(uri) as other, pytest.raises(DuplicateIdError, match="row 1 has the id 2"):
        other.insert(name, POINTS[3:5], ids=[9, 2])
    assert client.upsert(name, POINTS[3:5], ids=[9, 2])["upsert_count"] == 2
    assert ids_of(client.query(name)) == [1, 2, 3, 9]
    assert client.count(name) == 4
    (replaced,) = client.get(name, [2])
    assert "old" not in replaced
    np.testing.assert_array_equal(replaced["point"], POINTS[4])


def test_text_stays_text(client, name):
    count = len(AWKWARD)
    client.create_collection(name, SPD(n=3), id_type=str)
    client.insert(name, POINTS[:count], ids=AWKWARD, metadata={"note": AWKWARD})
    assert ids_of(client.get(name, AWKWARD)) == AWKWARD
    assert ids_of(client.query(name)) == sorted(AWKWARD)
    assert client.search(name, POINTS[:count], limit=1).ids.ravel().tolist() == AWKWARD
    for text in AWKWARD:
        assert ids_of(client.query(name, "note == {t}", filter_params={"t": text})) == [text]
    assert ids_of(client.query(name, 'note == "{x}"')) == ["{x}"]
    with pytest.raises(DuplicateIdError):
        client.insert(name, POINTS[0], ids=AWKWARD[2])
    assert client.delete(name, ids=AWKWARD[0]) == {"delete_count": 1}
    assert client.count(name) == count - 1
    assert isinstance(client.insert(name, POINTS[0])["ids"][0], str)


def test_metadata_comes_back_as_given(client, name):
    given = {
        "count": np.int16(3),
        "gain": np.float32(0.5),
        "flag": np.bool_(True),
        "text": np.str_("007"),
        "none": None,
        "nested": {"list": [1, 2.0, None], "big": 2**63 - 1},
        "odd key": 1.0,
        "vector": np.arange(2),
        "distance": 1e-300,
    }
    expected = json.loads(json.dumps(given, default=lambda value: value.tolist()))
    client.create_collection(name, Euclidean(n=2))
    client.insert(name, [[0, 0]], ids=[-(2**62)], metadata=[given])
    entity = client.search(name, [0, 0], output_fields=list(given))[0][0]["entity"]
    assert json.dumps(entity, sort_keys=True) == json.dumps(expected, sort_keys=True)


def test_a_data_frames_gaps_are_none(lite):
    frame = pd.DataFrame(
        {
            "text": ["a", None],
            "real": [0.5, np.nan],
            "whole": pd.array([1, None], "Int64"),
            "flag": pd.array([True, None], "boolean"),
            "kind": pd.Categorical(["x", None]),
        }
    )
    lite.create_collection("c", SPD(n=3))
    lite.insert("c", POINTS[:2], [0, 1], frame)
    lite.insert("c", POINTS[:2], [2, 3], {name: frame[name] for name in frame})
    given = {"text": "a", "real": 0.5, "whole": 1, "flag": True, "kind": "x"}
    rows = lite.query("c", output_fields=list(frame))
    assert rows == [{"id": n} | (dict.fromkeys(given) if n % 2 else given) for n in range(4)]


def test_rows_with_large_metadata_are_split_under_the_message_limit(client, name):
    client.create_collection(name, Euclidean(n=2))
    client.insert(name, np.zeros((1200, 2)), range(1200), {"text": ["x" * 60_000] * 1200})
    assert sum(len(row["text"]) for row in client.query(name)) == 72_000_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metadata": {"a": [1, np.nan]}}, "row 1 has the metadata 'a'.*None"),
        ({"metadata": {"point": [1, 2]}}, "'point'.*reserved"),
        ({"metadata": {"_mm_partition": [1, 2]}}, "reserved"),
        ({"metadata": {"a": np.array(["2020", "2021"], "M8[ns]")}}, "'a'.*datetime64"),
        ({"metadata": {"a": [1, 2**64]}}, "row 1.*64 bits"),
        ({"metadata": {"a": ["x", "é" * 40_000]}}, "row 1 has 80008 bytes"),
        ({"metadata": {"a": "xy"}}, "one value a point"),
        ({"metadata": {"a": [1]}}, "1 values for 2 points"),
        ({"metadata": [{1: 2}, {}]}, "row 0.*not valid text"),
        ({"ids": [1]}, "1 ids for 2 points"),
        ({"ids": [1, "2"]}, "row 1.*id_type=str"),
        ({"ids": [1.5, 2]}, "row 0.*not an integer"),
        ({"ids": [1, 2**63]}, "row 1.*outside"),
        ({"ids": [1, -(2**63) + 1]}, "row 1.*outside"),
        ({"partition_name": "absent"}, "create_partition"),
    ],
)
def test_a_bad_batch_is_refused_whole(lite, arguments, message):
    lite.create_collection("c", SPD(n=3))
    with pytest.raises(InvalidInputError, match=message):
        lite.insert("c", POINTS[:2], **arguments)
    assert lite.count("c") == 0


def test_partitions(client, name):
    client.create_collection(name, SPD(n=3))
    for partition in ("a", "b"):
        client.create_partition(name, partition)
    client.insert(name, POINTS[:5], range(5), partition_name="a")
    client.insert(name, POINTS[5:9], range(5, 9))
    client.flush(name)
    assert sorted(client.list_partitions(name)) == ["_default", "a", "b"]
    assert client.count(name, partition_names=["a"]) == 5

    client.upsert(name, POINTS[10], ids=0)
    client.upsert(name, POINTS[11], ids=1, partition_name="b")
    assert sorted(client.search(name, POINTS[1], partition_names=["a"]).ids[0]) == [0, 2, 3, 4]
    assert ids_of(client.get(name, range(9), partition_names=["b"])) == [1]
    assert client.count(name) == 9
    with pytest.raises(DuplicateIdError):
        client.insert(name, POINTS[0], ids=2, partition_name="b")
    assert client.delete(name, ids=[2, 5], partition_name="a") == {"delete_count": 1}

    client.drop_partition(name, "b")
    assert not client.has_partition(name, "b")
    assert ids_of(client.query(name)) == [0, 3, 4, 5, 6, 7, 8]


def test_the_life_of_a_collection(client, name):
    with pytest.raises(CollectionNotFoundError, match="create_collection"):
        client.search(name, POINTS[0])
    description = client.create_collection(name, SPD(n=3, shrinkage=0.1), sample=POINTS)
    assert description == json.loads(json.dumps(client.describe_collection(name)))
    assert (description["count"], description["vector"], description["exact"]) == (0, "log", True)
    assert client.get_manifold(name) == SPD(n=3, shrinkage=0.1)
    assert name in client.list_collections()
    assert client.search(name, POINTS[:2]) == [[], []]
    with pytest.raises(CollectionExistsError):
        client.create_collection(name, SPD(n=3))
    with pytest.raises(InvalidInputError, match="ids or a filter"):
        client.delete(name)
    with pytest.raises(InvalidInputError, match="ends too early"):
        client.search(name, POINTS[0], "a ==")
    client.drop_collection(name)
    client.drop_collection(name)
    assert not client.has_collection(name)


def test_another_process_needs_only_the_name(uri, name):
    with ManifoldClient(uri) as client:
        client.create_collection(name, SPD(n=3), sample=POINTS)
        client.insert(name, POINTS, ids=range(20))
    program = (
        "import sys, manifold_milvus as m;"
        "client = m.ManifoldClient(sys.argv[1]);"
        f"print(client.search(sys.argv[2], {POINTS[13].tolist()})[0][0]['id'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, uri, name], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("13\n", "")


def test_foreign_and_newer_collections_get_clear_errors(client, name, monkeypatch):
    client.milvus.create_collection(f"{name}_plain", dimension=4)
    assert f"{name}_plain" not in client.list_collections()
    with pytest.raises(SpecError, match="not a manifold_milvus collection"):
        client.drop_collection(f"{name}_plain")
    assert client.count(f"{name}_plain") == 0
    monkeypatch.setattr(Spec, "text", lambda spec: '{"format": 3}')
    with pytest.raises(SpecError, match=r"format 3.*upgrade"):
        client.create_collection(name, SPD(n=3))
    with pytest.raises(SpecError, match="format 3"):
        admin.reindex(client, name, "spd")


def test_a_repeated_call_still_has_its_generator(lite):
    lite.create_collection("c", SPD(n=3))
    lite.insert("c", POINTS, range(20))
    lite.milvus.release_collection("c")
    assert lite.delete("c", (n for n in range(3))) == {"delete_count": 3}


def test_a_callers_milvus_client_stays_open(lite_uri):
    milvus = MilvusClient(lite_uri)
    with ManifoldClient(milvus) as borrowed, ManifoldClient(lite_uri) as beside:
        assert borrowed.milvus is milvus
        beside.create_collection("c", SPD(n=3))
    assert milvus.list_collections() == ["c"]
    with pytest.raises(InvalidInputError, match="db_name cannot change"):
        ManifoldClient(milvus, db_name="other")
    with pytest.raises(InvalidInputError, match="'tokn' is no option"):
        ManifoldClient(lite_uri, tokn="secret")
    milvus.close()


def test_a_collection_survives_a_rename_and_an_alias_swap(client, name):
    first, second, alias = f"{name}_first", f"{name}_second", f"{name}_alias"
    for collection, scale in ((name, 1), (second, 1000)):
        client.create_collection(collection, SPD(n=3), sample=scale * POINTS)
        client.insert(collection, scale * POINTS, ids=range(scale, scale + 20))
    client.milvus.rename_collection(name, first)
    client.milvus.create_alias(first, alias)
    assert client.search(alias, POINTS[3], limit=1).ids == 4
    client.milvus.alter_alias(second, alias)
    expected = oracles.spd(1000 * POINTS[:3], 1000 * POINTS)
    oracles.assert_brute_force(
        client.search(alias, 1000 * POINTS[:3]), expected, 10, range(1000, 1020), atol=1e-6
    )
    client.milvus.alter_alias(first, alias)
    client.insert(alias, 2 * POINTS[0], ids=77)
    assert client.search(first, 2 * POINTS[0], limit=1, candidates=1).ids == 77
    with pytest.raises(InvalidInputError, match="alias"):
        client.drop_collection(alias)


def test_threads_that_insert_at_once_each_learn_of_their_own_ids(client, name):
    points = oracles.covariances(32)
    client.create_collection(name, SPD(n=3))
    client.insert(name, points[::2], range(0, 32, 2))

    def is_refused(id_):
        with suppress(DuplicateIdError):
            return not client.insert(name, points[id_], id_)
        return True

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(is_refused, range(32))) == [True, False] * 16
