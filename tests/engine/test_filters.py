"""A filter means the same on every engine, and what SQL would make of it."""

import operator
import random
import re

import numpy as np
import pytest
from pymilvus import DataType, FieldSchema

from manifold_milvus import SPD, InvalidInputError, ManifoldClient, ManifoldMilvusError
from manifold_milvus.filters import tree
from tests import faults, oracles

VALUES = [-2, 0, 1, 3, 3.0, 2.5, "", "3", "a", "ab", 'q"\\', "é", True, False]
ODD = [None, [], [3], ["a", 1], [None], [None, 3], {}, {"x": 3}, {"x": None}]
ROWS = [
    {"n": id_ % 7, "word": "abc"[: id_ % 4]} | first | second
    for id_, (first, second) in enumerate(
        (first, second)
        for first in [{}, *({"a": value} for value in VALUES + ODD)]
        for second in [{}, {"b": 3}, {"b": "a"}]
    )
]
POINTS = oracles.covariances(len(ROWS))
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def kind(value):
    return {bool: bool, int: float, float: float, str: str}.get(type(value))


def equals_any(value, choices):
    if kind(value):
        return any(kind(choice) is kind(value) and choice == value for choice in choices)
    return None


def random_test(draw, params):
    """A text, and its truth for a row: True, False, or None for unknown."""

    def given(value):
        params[name := f"p{len(params)}"] = value
        return f"{{{name}}}"

    key, read, pool = draw.choice(
        [
            ("a", lambda row: row.get("a"), VALUES),
            ("b", lambda row: row.get("b"), VALUES),
            ('a["x"]', lambda row: row["a"].get("x") if type(row.get("a")) is dict else None, [3]),
            ("n", lambda row: row["n"], [0, 3, 2.5, 6]),
            ("word", lambda row: row["word"], ["", "a", "ab"]),
        ]
    )
    value, values, op = draw.choice(pool), draw.choices(pool, k=3), draw.choice(list(ORDERS))

    def ordered(row):
        return ORDERS[op](read(row), value) if kind(read(row)) is kind(value) else None

    def contained(row):
        return type(read(row)) is list and any(equals_any(item, [value]) for item in read(row))

    def long(row):
        return ORDERS[op](len(read(row)) if type(read(row)) is list else 0, 1)

    def prefixed(row):
        return read(row).startswith("a") if type(read(row)) is str else None

    tests = [
        (lambda: f"{key} == {given(value)}", lambda row: equals_any(read(row), [value])),
        (lambda: f"{key} in {given(values)}", lambda row: equals_any(read(row), values)),
        (lambda: f"exists {key}", lambda row: read(row) is not None),
        *[(lambda: f"{key} {op} {given(value)}", ordered)] * (type(value) is not bool),
        *[(lambda: f"json_contains({key}, {given(value)})", contained)] * (key == "a"),
        *[(lambda: f"array_length({key}) {op} 1", long)] * (key == "a"),
        *[(lambda: f'{key} like "a%"', prefixed)] * (key != "n"),
    ]
    text, truth = draw.choice(tests)
    return text(), truth


def random_filter(draw, params, depth=2):
    word = draw.choice(["and", "or", "not", ""]) if depth else ""
    if not word:
        return random_test(draw, params)
    left, first = random_filter(draw, params, depth - 1)
    if word == "not":
        return f"not ({left})", lambda row: None if first(row) is None else not first(row)
    right, second = random_filter(draw, params, depth - 1)

    def truth(row):
        sides, deciding = (first(row), second(row)), word == "or"
        return deciding if deciding in sides else None if None in sides else not deciding

    return f"({left}) {word} ({right})", truth


def fill(client, name):
    fields = {"n": int, "word": str}
    client.create_collection(name, SPD(n=3), fields=fields, partition_key="word")
    client.insert(name, POINTS[::2], range(0, len(ROWS), 2), ROWS[::2])
    client.flush(name)
    client.insert(name, POINTS[1::2], range(1, len(ROWS), 2), ROWS[1::2])
    return client


@pytest.fixture
def filled(client, name):
    return fill(client, name)


def compare_random_filters(client, name, count):
    draw, sizes = random.Random(0), set()
    for _ in range(count):
        text, truth = random_filter(draw, params := {})
        expected = [id_ for id_, row in enumerate(ROWS) if truth(row)]
        rows = client.query(name, text, ["id"], filter_params=params)
        assert [row["id"] for row in rows] == expected, (text, params)
        sizes.add(len(expected))
    assert len(sizes) > 30


def test_random_filters_keep_the_rows_that_sql_would(filled, name):
    compare_random_filters(filled, name, 400)


@pytest.mark.parametrize("version", ["2.6.4", "2.6.20"])
def test_random_filters_mean_the_same_on_newer_servers(simulated, version):
    compare_random_filters(fill(simulated(version)[1], "c"), "c", 150)


def test_a_remainder_of_large_numbers_is_exact(client, name):
    large = [1_798_000_000_000_000_000 + n for n in range(10)]
    client.create_collection(name, SPD(n=3), fields={"ns": int})
    client.insert(name, POINTS[:10], range(-5, 5), {"ns": large, "free": large})
    assert [row["id"] for row in client.query(name, "id % 3 == -1")] == [-4, -1]
    for key in ("ns", "free"):
        assert set(client.search(name, POINTS[0], f"{key} % 2 == 0").ids[0]) == {-5, -3, -1, 1, 3}
    assert client.delete(name, filter="not (ns % 5 == 0)") == {"delete_count": 8}
    assert [row["id"] for row in client.query(name)] == [-5, 0]


def test_a_server_is_refused_the_remainders_of_too_many(simulated, monkeypatch):
    monkeypatch.setattr("manifold_milvus.engine.server._MOST_LARGE_NUMBERS", 5)
    _, client = simulated("3.0.5")
    client.create_collection("c", SPD(n=3))
    client.insert("c", POINTS[:6])
    with pytest.raises(InvalidInputError, match="store the remainder"):
        client.count("c", "id % 2 == 0")


@pytest.mark.parametrize(("text", "count"), [("n % 3 < 2", 3), ("array_length(tags) < 99", 4)])
def test_the_order_of_a_remainder_or_length_is_answered_or_refused(client, name, text, count):
    client.create_collection(name, SPD(n=3))
    client.insert(name, POINTS[:4], range(4), {"n": range(4), "tags": [[1]] * 4})
    if "v2.3." in client.catalog.engine.capabilities.name:
        with pytest.raises(InvalidInputError, match="LessThan is not supported"):
            client.count(name, text)
    else:
        assert client.count(name, text) == count


def test_arithmetic_on_single_precision_is_exact(client, name):
    client.create_collection(name, SPD(n=3), fields=[FieldSchema("size", DataType.FLOAT)])
    client.insert(name, POINTS[:3], range(3), {"size": [500.0, 0.1, 501.0]})
    for text, expected in {
        "size * 60 > 29999.9999": [0, 2],
        "size * 60 < 30000.0001": [0, 1],
        "size * 60 == 30000.0001": [],
        "size * 60 == 30000": [0],
        "size == 0.1": [1],
    }.items():
        assert [row["id"] for row in client.query(name, text)] == expected, text


def test_a_key_with_odd_characters_is_matched_or_refused(client, name):
    keys = ["odd key", "é", "a/b~c", 'q"', "back\\slash", "a][b", "[x]", "it's", "exists", ""]
    client.create_collection(name, SPD(n=3))
    client.insert(name, POINTS[: len(keys)], range(len(keys)), [{key: 1} for key in keys])
    refused = set()
    for id_, key in enumerate(keys):
        try:
            rows = client.query(name, "$meta[{key}] == 1", filter_params={"key": key})
        except InvalidInputError:
            refused.add(key)
        else:
            assert [row["id"] for row in rows] == [id_], key
    assert refused.isdisjoint(keys[:3])


def test_a_rare_character_is_told_from_the_text_of_its_escape(client, name):
    texts = ["\U00020bb7", "\\U00020bb7", "\\\U00020bb7", '吉"\U00020bb7é', "\u0bb7"]
    client.create_collection(name, SPD(n=3), id_type=str, fields={"word": str})
    lists = [[text] for text in texts]
    client.insert(name, POINTS[:5], texts, {"word": texts, "free": texts, "tags": lists})
    tests = ["id == {t}", "word == {t}", "free in [{t}, 3]", "{t} <= word <= {t}"]
    for text in texts:
        for test in (*tests, "json_contains(tags, {t})"):
            rows = client.query(name, test, ["id"], filter_params={"t": text})
            assert [row["id"] for row in rows] == [text], test
            assert client.count(name, f"not ({test})", filter_params={"t": text}) == 4


def test_like_agrees_with_a_regular_expression():
    draw, matches = random.Random(0), 0
    for _ in range(3000):
        pattern, text = (
            "".join(draw.choices(marks, k=draw.randrange(7))) for marks in ("ab%_", "ab\n")
        )
        expected = re.fullmatch(pattern.replace("%", ".*").replace("_", "."), text, re.DOTALL)
        assert tree.Like(tree.Key("a"), False, pattern).holds(text) == bool(expected)
        matches += bool(expected)
    assert matches > 200


def test_like_does_not_backtrack(lite):
    lite.create_collection("c", SPD(n=3))
    lite.insert("c", POINTS[0], metadata=[{"text": "ab" * 30_000}])
    # With backtracking, this would not end.
    assert lite.count("c", "text like {p}", filter_params={"p": "%a_" * 80 + "%!"}) == 0


@pytest.mark.parametrize(
    ("text", "params", "cause"),
    [
        ("n > 1 or " * 20_000 + "n > 1", {}, "100,000 characters"),
        ("n > 1 or " * 1000 + "n > 1", {}, "1,000 tests"),
        ("(n == 1 or (n > 0 and " * 400 + "n > 1" + "))" * 400, {}, "100 deep"),
        ("not " * 5000 + "n", {}, "100 deep"),
        ("n == 1" + " + 1" * 5000, {}, "100 deep"),
        (" or ".join(["n in {x}"] * 7), {"x": list(range(30_000))}, "200,000 values"),
        ("n in {x}", {"x": range(10**15)}, "200,000 values"),
        (" or ".join(["n == {x}"] * 9), {"x": "a" * 10**6}, "8,000,000 characters"),
        ("array_contains_all(n, {x})", {"x": list(range(1001))}, "1,000 tests"),
        ("n like {x}", {"x": "%a" * 200}, "256 characters"),
        ("n in {x}", {"x": [[1]]}, "flat lists"),
        ("n == null", {}, "is null"),
        ("n != None", {}, "is null"),
        ('text_match(n, "a")', {}, "only an attached"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_filter_past_a_limit_is_refused_by_name(lite, text, params, cause):
    lite.create_collection("c", SPD(n=3))
    with pytest.raises(InvalidInputError, match=cause):
        lite.count("c", text, filter_params=params)


def test_a_filter_at_the_limits_is_answered(filled, name):
    deep = "(n == 1 or (n > 0 and " * 24 + "n > 5" + "))" * 24
    assert filled.count(name, deep) == filled.count(name, "n in [1, 6]") > 0
    assert filled.count(name, "id in {x}", filter_params={"x": range(20_000)}) == len(ROWS)


def test_delete_and_search_spare_rows_that_lack_the_key(filled, name):
    doomed = [id_ for id_, row in enumerate(ROWS) if row.get("b") == "a"]
    assert sorted(filled.search(name, POINTS[0], "b != 3", limit=99).ids[0]) == doomed
    assert filled.delete(name, filter="b != 3") == {"delete_count": len(doomed)}
    assert filled.count(name, "b is null") == filled.count(name, "b == 3") == len(ROWS) // 3


def test_lists_are_equal_whichever_way_their_numbers_are_written(client, name):
    client.create_collection(name, SPD(n=3), fields={"real": list[float], "whole": list[int]})
    lists = [[0, 0], [1, 2], [1], [1, 2, 3]]
    rows = [{"real": items, "whole": items, "free": list(map(float, items))} for items in lists]
    client.insert(name, POINTS[:4], range(4), rows)
    for key in ("real", "whole", "free"):
        for text, expected in {
            "== [1, 2]": [1],
            "== [1.0, 2.0]": [1],
            "!= [1, 2]": [0, 2, 3],
        }.items():
            assert [row["id"] for row in client.query(name, f"{key} {text}")] == expected


def test_an_iterator_keeps_the_arguments_that_it_was_given(filled, name):
    params, query = {"n": [1]}, POINTS[0].copy()
    expected = filled.search(name, query, "n in {n}", 99, filter_params=params).ids[0].tolist()
    pages = filled.search_iterator(name, query, 2, "n in {n}", filter_params=params)
    params["n"][0], query[:] = 2, POINTS[9]
    assert [hit["id"] for page in pages for hit in page] == expected


def test_a_malformed_filter_is_bad_input_and_deletes_nothing(filled, name):
    for text in ["a ==", "a = 3", "n == 'x'", "(a > 1", "a == {lost}", "shout(a)", "3"]:
        with pytest.raises(InvalidInputError):
            filled.delete(name, filter=text)
    assert filled.count(name) == len(ROWS)


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
def test_a_row_that_changes_hands_between_two_reads_is_not_shown(uri, name, cache_bytes):
    with ManifoldClient(uri, cache_bytes=cache_bytes) as client:
        client.create_collection(name, SPD(n=3))
        client.insert(name, POINTS[:20], range(20), {"tenant": ["mine"] * 20})

        def hand_over():
            client.upsert(name, POINTS[30], 0, {"tenant": ["theirs"], "secret": ["x"]})

        with faults.after_first("Search", hand_over):
            found = client.search(name, POINTS[0], 'tenant == "mine"', output_fields=["*"])
    distances = oracles.spd(POINTS[:1], POINTS[:20])
    if uri.endswith(".db"):  # a server has sent the row with its hit, as it was before
        distances[0, 0] = np.inf
    oracles.assert_brute_force(found, distances, 10)
    assert not any("secret" in hit["entity"] for hit in found[0])
    assert {hit["entity"]["tenant"] for hit in found[0]} == {"mine"}


def test_no_error_quotes_other_rows(client, name):
    client.create_collection(name, SPD(n=3), id_type=str)
    client.insert(name, POINTS[:2], ["secret_one", "mine"])
    with pytest.raises(ManifoldMilvusError) as refusal:
        client.search(name, ids=["mine"], filter='id > 3 or x like "%a_"')
    assert "secret" not in str(refusal.value)
