"""Integers and floats compare exactly, also above 2⁵³, where doubles skip integers."""

import operator
from fractions import Fraction
from functools import partial

import numpy as np
import pytest

from manifold_milvus import Euclidean, InvalidInputError, ManifoldClient
from tests import plain

OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
BIG = 1_798_000_000_000_000_000  # a double, and the next one is 256 more
WHOLE = [3, 2**53, 2**53 + 1, BIG - 1, BIG, BIG + 1, BIG + 255, BIG + 256, -BIG, -BIG - 1]
WHOLE += [2**63 - 2, 2**63 - 1, -(2**63) + 1]
REAL = [0.5, 2.0**53, float(BIG), float(BIG + 256), -float(BIG), 2.0**63, -(2.0**63), 1e30]
NUMBERS = WHOLE + REAL
ROWS = [
    {"free": number, "frees": [number, "a"], "whole": whole, "wholes": [whole]}
    | {"real": float(whole), "reals": [float(whole)]}
    for number, whole in zip(NUMBERS, WHOLE * 2, strict=False)
]
KEYS = {key: [row[key] for row in ROWS] for key in ("free", "whole", "real")}


@pytest.fixture
def check(client, name):
    """Asserts that a filter passes exactly the marked rows, also in a snapshot."""
    fields = {"whole": int, "real": float, "wholes": list[int], "reals": list[float]}
    client.create_collection(name, Euclidean(n=2), fields=fields)
    client.insert(name, np.ones((len(ROWS), 2)), range(len(ROWS)), ROWS)
    snapshot = client.snapshot(name)

    def compare(text, marks, **params):
        stored = [row["id"] for row in client.query(name, text, ["id"], filter_params=params)]
        held = sorted(snapshot.search([0, 0], text, 99, filter_params=params).ids[0])
        assert stored == held == np.flatnonzero(marks).tolist(), (text, params)

    return compare


def test_comparisons(check):
    for key, stored in KEYS.items():
        for op, holds in OPERATORS.items():
            for value in NUMBERS:
                check(f"{key} {op} {{v}}", [holds(number, value) for number in stored], v=value)


def test_lists(check):
    lists = [[value] for value in NUMBERS] + [[value, 0.5, 3, BIG + 2] for value in NUMBERS]
    for key, stored in KEYS.items():
        for values in lists:
            marks = np.array([number in values for number in stored])
            for text in (f"{key} in {{v}}", f"array_contains_any({key}s, {{v}})"):
                check(text, marks, v=values)
                check(f"not ({text})", ~marks, v=values)


def test_two_fields(client, name):
    pairs = [(whole, real) for whole in WHOLE for real in REAL]
    rows = [{"whole": whole, "real": real} for whole, real in pairs]
    client.create_collection(name, Euclidean(n=2), fields={"whole": int, "real": float})
    client.insert(name, np.ones((len(rows), 2)), range(len(rows)), rows)
    for op, holds in OPERATORS.items():
        for text, step in ((f"whole {op} real", 1), (f"real {op} whole", -1)):
            expected = [id_ for id_, pair in enumerate(pairs) if holds(*pair[::step])]
            assert [row["id"] for row in client.query(name, text, ["id"])] == expected, text


def test_only_rows_that_a_server_would_round_count_against_the_limit(simulated, monkeypatch):
    monkeypatch.setattr("manifold_milvus.engine.server._MOST_LARGE_NUMBERS", 5)
    _, client = simulated("3.0.5")
    client.create_collection("c", Euclidean(n=2))
    row = {"real": 2.0**63, "free": BIG, "frees": [BIG], "until": 2**63 - 1}
    client.insert("c", np.ones((6, 2)), metadata=[row] * 6)
    for text in (f"free == {float(BIG)}", f"json_contains(frees, {BIG})", f"until == {2**63 - 1}"):
        assert client.count("c", text) == 6
    with pytest.raises(InvalidInputError, match="only integers or only floats"):
        client.count("c", f"real < {2.0**63}")


def test_arithmetic(check):
    sides = {
        f"{{}} * 2 {{}} {2 * BIG + 1}": BIG + Fraction(1, 2),
        f"{{}} * 3 {{}} {3 * BIG + 2}": BIG + Fraction(2, 3),
        f"{{}} + 0.5 {{}} {BIG + 256}": BIG + Fraction(511, 2),
        f"{{}} - 1 {{}} {float(BIG + 256)}": BIG + 257,
        f"{{}} + 1 {{}} {float(BIG + 256)}": BIG + 255,
        f"{{}} {{}} {float(BIG)} + 1": BIG + 1,
        f"{{}} {{}} {2 * BIG + 2} / 2": BIG + 1,
        f"{{}} {{}} {2 * BIG + 1} % {BIG + 2}": BIG - 1,
        f"{{}} {{}} 3 ** 39 - {3**39 - BIG}": BIG,
    }
    for key, stored in KEYS.items():
        for op, holds in OPERATORS.items():
            for form, solution in sides.items():
                check(form.format(key, op), [holds(number, solution) for number in stored])


def test_a_delete_by_a_float_removes_the_right_integers(client, name):
    times = [BIG + 10 * n for n in range(50)]
    client.create_collection(name, Euclidean(n=2))
    client.insert(name, np.ones((50, 2)), range(50), {"time": times})
    client.delete(name, filter="time > {v}", filter_params={"v": float(BIG + 256)})
    assert [row["time"] for row in client.query(name)] == times[:26]


def test_an_owners_integer_beyond_64_signed_bits_rounds_no_other(tmp_path):
    with ManifoldClient(tmp_path / "a.db") as client:
        plain.create(client.milvus, "c", 4, dynamic=True)
        plain.insert(client.milvus, "c", np.eye(4), hash=[2**63 + 1, -1, 2**60 + 1, 2**60])
        for search in (partial(client.search, "c"), client.snapshot("c").search):
            assert search(np.eye(4)[0], f"hash == {2**60}").ids.tolist() == [[3]]
            assert search(np.eye(4)[0], f"hash > {2**60}").ids.tolist() == [[0, 2]]
