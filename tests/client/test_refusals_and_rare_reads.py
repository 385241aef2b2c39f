"""What the client and a snapshot refuse, and their rarer paths."""

import time
from datetime import UTC, date, datetime

import numpy as np
import pytest
from pymilvus import DataType, FieldSchema

from manifold_milvus import (
    SPD,
    Euclidean,
    Grassmann,
    ManifoldClient,
    ManifoldMilvusError,
    Snapshot,
    admin,
    karcher_mean,
)
from manifold_milvus.client import means
from manifold_milvus.store.collection import Collection
from manifold_milvus.testing import random_points
from tests import faults, oracles

POINTS, SPACE = oracles.covariances(40), SPD(n=3)
P, NUMBER = POINTS[0], FieldSchema("a", DataType.INT64)
METADATA = [{"n": n, "m": 9, "odd": n % 2 == 1, "tags": [n % 3], "t": f"t{n}"} for n in range(40)]


def create(**options):
    return lambda c: c.create_collection("new", SPACE, **options)


def store(kind, value):
    return lambda c: create(fields={"a": kind})(c) and c.insert("new", P, 0, [{"a": value}])


def bind(kind, filter):
    return lambda c: create(fields={"a": kind})(c) and c.query("new", filter)


def lsh(**params):
    return create(index_type="LSH", index_params=params)


def built(c):
    c.build_spectral("c", group_by="m")
    return c


REFUSED = {
    "expected a manifold": lambda c: c.create_collection("new", "spd"),
    "id_type must": create(id_type=float),
    "mmap is True": create(mmap="yes"),
    "reserves the name": create(fields={"_seq": int}),
    "room for": create(fields={f"f{n}": int for n in range(64)}),
    "index_params is a dict": create(index_type="HNSW", index_params=3),
    "index_type is a name": create(index_type="a b"),
    "the library's to set": create(index_type="HNSW_SQ", index_params={"dim": 3}),
    "M must be from": create(index_type="HNSW", index_params={"M": 1}),
    "go together": lsh(family="pstable"),
    "lower K or L": lambda c: c.create_collection(
        "new", SPD(n=20), index_type="LSH", index_params={"K": 256, "L": 256}
    ),
    "from buckets": lambda c: lsh()(c) and c.search("new", P, candidates=20),
    "have one name": create(fields=[NUMBER, NUMBER]),
    "fields maps names": create(fields=3),
    "cannot name a field": create(fields={"not": int}),
    "has the schema of": create(fields={"b": NUMBER}),
    "must hold numbers": create(fields=[FieldSchema("a", DataType.FLOAT_VECTOR, dim=2)]),
    "cannot be a <class": create(fields={"a": dict}),
    "more than 4096": store(list[int], [0] * 5000),
    "its texts take": store(list[str], ["x" * 40_000] * 2),
    "time of day": store(date, datetime(2026, 1, 1, 5)),
    "valid text": store(str, "a\0"),
    "not a finite": store(float, float("inf")),
    "is no date": store(datetime, "soon"),
    "finer than": store(datetime, np.datetime64("2026-01-01T00:00:00.000000001")),
    "holds dates": store(datetime, 3),
    "outside the years": store(datetime, "0001-01-01T00:00+05:00"),
    "is JSON; name a key": bind(FieldSchema("a", DataType.JSON), "a == 1"),
    "does not suit": bind(int, "a[0] == 1"),
    "like takes text": lambda c: c.query("c", "t like 3"),
    "only once": lambda c: c.insert("c", [{"point": P}], metadata=[{}]),
    'has no "point"': lambda c: c.insert("c", [{"point": P}, {}]),
    "all or none": lambda c: c.insert("c", [{"point": P}, {"point": P, "id": 77}]),
    "is not a string": lambda c: create(id_type=str)(c) and c.insert("new", P, 1),
    "metadata is columns": lambda c: c.insert("c", P, metadata="a"),
    "2 metadata rows": lambda c: c.insert("c", P, metadata=[{}, {}]),
    "not a dict": lambda c: c.insert("c", P, metadata=[1]),
    "lone surrogate": lambda c: c.insert("c", P, metadata=[{"a": "\ud800"}]),
    "too deeply": lambda c: c.insert("c", P, metadata=[{"a": nested(5000)}]),
    "reserves it": lambda c: c.insert("c", P, metadata=[{"_seq": 1}]),
    "upsert needs the ids": lambda c: c.upsert("c", P),
    "get needs ids": lambda c: c.get("c", None),
    "takes a filter alone": lambda c: c.query("c", "", ["count(*)"], limit=1),
    "takes one query": lambda c: c.search_iterator("c", POINTS),
    "search_params is a dict": lambda c: c.search("c", P, search_params=3),
    "candidate_ids holds a list": lambda c: c.rerank("c", P, 3),
    "no row passes": lambda c: c.mean("c", "n < 0"),
    "single values": lambda c: c.mean("c", group_by="tags"),
    "no row has the key": lambda c: c.mean("c", group_by="missing"),
    "both booleans": lambda c: c.update("c", 0, {"odd": [1]}) and c.mean("c", group_by="odd"),
    "default partition": lambda c: c.drop_partition("c", "_default"),
    "no named partitions": lambda c: (
        create(fields={"a": int}, partition_key="a")(c) and c.create_partition("new", "p")
    ),
    "rename that": lambda c: c.milvus.create_alias("c", "a") or c.rename_collection("a", "b"),
    "needs no attaching": lambda c: c.attach("c"),
    "client is closed": lambda c: c.close() or c.count("c"),
    "ends in .db": lambda c: ManifoldClient("localhost"),
    "2 groups": lambda c: c.search("c", P).vote("n", [0, 1]),
    "at least neighbours": lambda c: c.build_spectral("c", neighbours=9, candidates=3),
    "not on both": lambda c: c.build_spectral("c", label="odd", data=P, relevant=[[0]]),
    "give both": lambda c: c.build_spectral("c", data=POINTS),
    "1 of the 2 queries have judgements": lambda c: c.build_spectral(
        "c", data=POINTS[:2], relevant=[[0], []]
    ),
    "a stack of descriptors": lambda c: built(c).search_items("c", 3),
    "of query 1": lambda c: built(c).search_items("c", [POINTS, -POINTS]),
    "no descriptors": lambda c: built(c).search_items("c", [[]]),
    "not in the snapshot": lambda c: c.snapshot("c").search(ids=[99]),
    "is not in the": lambda c: Snapshot.of(SPACE).search(ids=["a"]),
    "searches exactly": lambda c: c.snapshot("c").search(P, search_params={"ef": 9}),
    "has no partition": lambda c: c.snapshot("c").search(P, partition_names=["p"]),
    "mask must be": lambda c: c.snapshot("c").search(P, mask=[True]),
    "holds a NUL": lambda c: create(id_type=str)(c) and c.insert("new", P, "a\0"),
    "shorten it": lambda c: create(id_type=str)(c) and c.insert("new", P, "a" * 70_000),
    "too few labelled": lambda c: Snapshot.of(
        SPACE, POINTS, metadata={"own": range(40), "label": [0, 1] * 20}
    ).build_spectral(label="label", partition_by="own"),
    "no spectral build": lambda c: c.snapshot("c").search(P, rerank="fsr"),
}
MALFORMED = {
    "a filter is a string": (3, None),
    "not declared as a date": ("n > {d}", {"d": np.datetime64("2026-01-01")}),
    "regular expression": ("t =~ 3", None),
    "nothing to compare": ("n * 0 > 1", None),
    "texts and positions": ("tags[1.5] == 1", None),
    "needs a key": ("$meta == 1", None),
    "other arguments": ("array_length(tags, 1) == 1", None),
    "is compared with numbers": ("n in 3", None),
    "one kind": ('1 < "a"', None),
    "no order": ("odd > true", None),
    "result of arithmetic": ('n + 1 == "a"', None),
    "plain name": ("n + 1 in [1]", None),
    "whole numbers": ("n % 1.5 == 1", None),
    "one field and numbers": ("n * m > 1", None),
    "is no escape": (r't == "\q"', None),
    "only an attached": ('text_match(t, "a", minimum_should_match=2)', None),
}
MEANINGS = {
    "true": lambda n: True,
    "1 > 2": lambda n: False,
    "n < m": lambda n: n < 9,
    "30 - n > 0x14": lambda n: n < 10,
    "5 > n or id >= 38": lambda n: n < 5 or n >= 38,
    't not like "%1%"': lambda n: "1" not in str(n),
    't like "%"': lambda n: True,
    't == "\\u00747"': lambda n: n == 7,
    "t % 2 == 0": lambda n: False,
    "odd": lambda n: n % 2 == 1,
}


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.fixture
def filled(lite):
    lite.create_collection("c", SPACE, POINTS)
    lite.insert("c", POINTS, range(40), METADATA)
    return lite


@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused_with_its_cause(filled, message):
    with pytest.raises(ManifoldMilvusError, match=message):
        REFUSED[message](filled)


@pytest.mark.parametrize("message", MALFORMED)
def test_a_malformed_filter_is_refused_with_its_cause(filled, message):
    text, params = MALFORMED[message]
    with pytest.raises(ManifoldMilvusError, match=message):
        filled.query("c", text, filter_params=params)


@pytest.mark.parametrize("text", MEANINGS)
def test_a_rarer_filter_means_the_same_in_a_snapshot(filled, text):
    expected = list(filter(MEANINGS[text], range(40)))
    assert [row["id"] for row in filled.query("c", text)] == expected
    assert sorted(filled.snapshot("c").search(P, text, 40).ids[0]) == expected


@pytest.mark.parametrize("version", ["v2.5.14", "3.0.5"])
def test_rarer_filters_and_fields_on_a_simulated_server(simulated, version):
    _, client = simulated(version)
    fields = {"n": int, "m": int, "t": str, "price": float | None}
    client.create_collection("c", SPACE, fields=fields)
    client.insert("c", POINTS, range(40), [row | {"price": row["n"] or None} for row in METADATA])
    assert [row["price"] for row in client.get("c", [0, 1])] == [None, 1]
    counts = {"n < m": 9, "n < 1e30": 40, "n > 1e30": 0, 't not like "%1%"': 27}
    counts |= {'t like "%1%"': 13, "array_length(tags) < 5000": 40}
    assert {text: client.count("c", text) for text in counts} == counts
    for text, message in {"n < odd": "both are declared", 't like "%\\\\a%"': "backslash"}.items():
        with pytest.raises(ManifoldMilvusError, match=message):
            client.count("c", text)


def test_rarer_fields_come_back_as_they_went_in(lite):
    fields = {"days": list[date], "n": int | None, "at": datetime}
    fields["info"] = FieldSchema("info", DataType.JSON)
    fields["size"] = FieldSchema("size", DataType.INT64, default_value=7)
    lite.create_collection("c", SPACE, fields=fields)
    row = {"days": [date(2026, 1, 2)], "n": 3.0, "info": {"a": [1]}}
    lite.insert("c", P, 0, [row | {"at": np.datetime64("2026-01-02")}])
    expected = row | {"id": 0, "size": 7, "at": datetime(2026, 1, 2, tzinfo=UTC)}
    assert lite.query("c", 'info["a"][0] == 1', list(fields)) == [expected]


@pytest.mark.parametrize("most_bytes", [0, 2**20])
def test_means_by_group_in_memory_and_in_a_file(filled, monkeypatch, most_bytes):
    monkeypatch.setattr(means, "_MOST_HELD_BYTES", most_bytes)
    found = filled.mean("c", group_by="odd")
    for odd in (False, True):
        np.testing.assert_allclose(found[odd], karcher_mean(SPACE, POINTS[int(odd) :: 2]))


def test_lists_and_booleans_make_groups_and_votes(filled):
    found = filled.search("c", P, group_by_field="tags")
    assert sorted(hit["entity"]["tags"] for hit in found[0]) == [[0], [1], [2]]
    shares = filled.search("c", P, limit=40, output_fields=["odd"]).vote_proportions("odd")
    assert shares == {False: 0.5, True: 0.5}
    with pytest.raises(AttributeError, match="only distances"):
        _ = found.scores


def test_a_row_that_never_holds_still_is_read_in_one_piece(filled):
    def rewrite(verb, send):
        reply = send()
        if verb in ("Search", "Query"):
            filled.upsert("c", P, 0)
        return reply

    with faults.intercepted(rewrite):
        found = filled.search("c", P, limit=2, output_fields=["n"])
    assert (found.ids.shape, found.certified[0]) == ((1, 2), True)


def test_expired_rows_leave_the_disk_at_a_flush_or_a_delete(lite, monkeypatch):
    lite.create_collection("c", SPACE, ttl=100)
    lite.insert("c", POINTS, range(40))
    later = time.time_ns() + 200 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: later)
    lite.insert("c", P, 99)

    def stored():
        return lite.milvus.query("c", "", ["count(*)"])[0]["count(*)"]

    assert (lite.delete("c", filter="id < 10"), stored()) == ({"delete_count": 0}, 31)
    lite.flush("c")
    assert (lite.count("c"), stored()) == (1, 1)


def test_strong_reads_of_several_pages_are_whole(client, name, monkeypatch):
    monkeypatch.setattr(Collection, "rows_per_page", 7)
    client.create_collection(name, SPACE)
    client.insert(name, POINTS, range(40))
    assert [row["id"] for row in client.query(name, consistency_level="Strong")] == [*range(40)]


def test_a_snapshot_follows_a_new_metric_and_refuses_a_new_shape(filled):
    local = filled.snapshot("c")
    local.build_spectral()
    admin.reindex(filled, "c", SPD(n=3, metric="logeuclid"))
    found = local.search(P, rerank="spectral", consistency_level="Strong")
    assert found.distances[0] == pytest.approx(
        oracles.spd(P[None], POINTS, "logeuclid")[0, found.ids[0]], abs=1e-9
    )
    filled.drop_collection("c")
    filled.create_collection("c", SPD(n=2))
    with pytest.raises(ManifoldMilvusError, match="another kind"):
        local.refresh()


def test_a_wide_mask_that_hides_the_nearest_rows_is_exact():
    points = oracles.covariances(2000)
    distances = oracles.spd(P[None], points)
    is_far = distances[0] > np.median(distances)
    found = Snapshot.of(SPACE, points).search(P, mask=is_far)
    oracles.assert_brute_force(found, np.where(is_far, distances, np.inf), 10)


def test_a_line_searches_subspaces_that_have_log_maps(lite):
    planes = random_points(space := Grassmann(n=5, k=2), 30)
    lite.create_collection("c", space, planes, vector="log")
    lite.insert("c", planes, range(30))
    assert lite.search("c", planes[7, :, 0], limit=1).ids == 7
    with pytest.raises(ManifoldMilvusError, match="projector"):
        lite.search("c", planes[7, :, 0], candidates=20)


def test_a_parameter_may_be_an_array_without_axes(filled):
    assert filled.count("c", "n < {most}", filter_params={"most": np.array(3)}) == 3
    with pytest.raises(ManifoldMilvusError, match="filter_params is a dict"):
        filled.count("c", "n < {most}", filter_params=[3])


def test_what_an_old_server_cannot_test_is_refused(simulated):
    _, client = simulated("v2.3.5")
    client.create_collection("c", SPACE)
    with pytest.raises(ManifoldMilvusError, match="only prefixes"):
        client.count("c", 't like "%1%"')


def test_declared_lists_and_narrow_floats_are_tested_at_their_ends(simulated):
    _, client = simulated("v2.4.23")
    fields = {"tags": list[int], "x": FieldSchema("x", DataType.FLOAT)}
    client.create_collection("c", SPACE, fields=fields)
    client.insert("c", POINTS[:2], [0, 1], {"tags": [[1], [1, 2]], "x": [1.0, 2.0]})
    counts = {"tags[1] is null": 1, "not exists tags[1]": 1, "x < 1e39": 2, "x > 1e39": 0}
    assert {text: client.count("c", text) for text in counts} == counts


def test_a_snapshot_remembers_only_so_many_keys_and_limits():
    keys = [f"k{n}" for n in range(100)]
    snapshot = Snapshot.of(SPACE, POINTS, metadata={key: range(40) for key in keys})
    for limit, key in enumerate(keys, 1):
        assert snapshot.search(P, f"{key} < 1", limit).ids.tolist() == [[0]]
    assert len(snapshot._corpus.selection._columns) < 40
    assert len(snapshot._corpus.history._kinds) < 70


def test_a_row_without_an_item_is_no_item():
    items = [None] + [n // 4 for n in range(1, 40)]
    snapshot = Snapshot.of(SPACE, POINTS[1:], range(1, 40), {"item": items[1:]})
    snapshot.build_spectral(group_by="item")
    snapshot.add(P, 0)
    assert set(snapshot.search_items([[P]], limit=40).ids[0]) == set(items[1:])


def test_what_cannot_be_a_name_drops_nothing(filled):
    filled.drop_collection("c ")
    assert filled.count("c") == 40


def test_large_classes_are_judged_by_a_deep_ranking(rng):
    labels = np.arange(600) % 6
    points = rng.normal(size=(600, 2)) + 20 * labels[:, None]
    snapshot = Snapshot.of(Euclidean(n=2), points, metadata={"label": labels})
    snapshot.build_spectral(label="label")
    assert (snapshot.search(points[0], limit=50, rerank="spectral").ids % 6 == 0).all()
