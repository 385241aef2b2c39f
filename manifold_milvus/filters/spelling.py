"""A filter as the text that makes any Milvus give the tree's answer.

Servers disagree on what ``!=`` and ``not`` make of a value that is missing, null or of another
kind. So every negation here stands beside a positive test that settles those rows.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from manifold_milvus.errors import InvalidInputError
from manifold_milvus.filters import nulls, tree
from manifold_milvus.filters.tree import Filter, Key
from manifold_milvus.schema import MISPLACED_PROPERTY, NUMBER_TYPES, Description

# Every engine reads these escapes, and takes each other character as it is.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
# Newer servers misread Han characters above U+FFFF, and every server reads their escapes.
_RARE_HAN = re.compile("[\U00016fe2-\U00016ff1\U00020000-\U0003ffff]")
# A server reads no escapes in a key, and splits a path at its brackets.
_UNSPELLABLE = re.compile(rf'["\\\n\r]|\]\[|^$|{_RARE_HAN.pattern}')
# Some servers misread a plain backslash, or a plain % at the end (milvus-io/milvus#50661).
_MISREAD_ESCAPE = re.compile(r"\\\\|\\%+\Z")
_WORD = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# Of any release so far. Such a key is written as $meta["key"].
_KEYWORD = re.compile(
    r"and|or|not|in|is|null|like|exists|true|false|iso|interval|threshold|minimum_should_match"
    r"|(text|phrase)_match|match_(all|any|least|most|exact)|random_sample|element_filter"
    r"|array_length|(array|json)_contains(_all|_any)?|st_\w+",
    re.IGNORECASE,
)
_KIND_TESTS = {
    "number": "({0} >= 0 or {0} < 0)",
    "text": '{0} >= ""',
    "bool": "({0} == true or {0} == false)",
}
_KINDS = dict.fromkeys(NUMBER_TYPES, "number") | {"BOOL": "bool", "VARCHAR": "text"}
# Milvus 2.3 compares a length only by == and !=.
_MOST_SPELT_LENGTHS = 64
_LARGEST_INTEGER = 2**63 - 1
_to_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class Dialect:
    """What the filters of the engine called ``name`` can say."""

    name: str
    patterns: bool = True  # like, beyond prefixes
    escapes: bool = True  # of a wildcard in a pattern, and of a character by its number
    json_in: bool = True  # in [...] on a value that may itself be a list
    true_is_one: bool = False
    # Whether an upsert places a row by its id, where a filter on the partition key will not look.
    misplaces_upserts: bool = False


def _beyond_doubles(key: Key) -> Filter:
    """The rows whose number a server would round before it takes a remainder."""
    return tree.any_of(tree.Compare(key, ">", 2**53), tree.Compare(key, "<", -(2**53)))


def doubtful_rows(test: tree.Test | tree.Native, collection: Description) -> Filter | None:
    """The rows that a server may misjudge in any spelling, as it rounds an integer to a double."""
    match test:
        case tree.Remainder(key):
            return _beyond_doubles(key)
        case tree.CompareKeys(key, _, other):
            for whole, real in ((key, other), (other, key)):
                is_whole = _declared_type(collection, whole) == "INT64"
                if is_whole and _declared_type(collection, real) in ("FLOAT", "DOUBLE"):
                    return tree.all_of(tree.CompareKeys(whole, "==", real), _beyond_doubles(whole))
        case tree.Contains(key, _, values) if not _declared_type(collection, key):
            # An integer finds no double, and a double finds all integers that round to it.
            large = [v for v in values if _is_large(v) and float(v) == v]
            if large:
                rounded = tree.Contains(key, False, tuple(map(float, large)))
                integers = tuple(value for value in large if type(value) is int)
                return tree.all_of(rounded, tree.Contains(key, True, integers))
        case tree.Compare(key, _, value) if not _declared_type(collection, key):
            return _at_the_limit(key, [value])
        case tree.Member(key, _, values) if not _declared_type(collection, key):
            return _at_the_limit(key, values)
    return None


def _at_the_limit(key: Key, values: Sequence[Any]) -> Filter | None:
    """The double 2⁶³ has no integer to stand for it, and the largest integer none to follow it."""
    limits = [value for value in values if _is_large(value) and abs(value) >= _LARGEST_INTEGER]
    if not limits:
        return None
    rounded = tree.Member(key, False, tuple(map(float, limits)))
    if float in map(type, limits):
        return rounded
    # Two integers compare rightly, and many rows may hold the largest for "never".
    return tree.all_of(rounded, tree.Member(key, True, (_LARGEST_INTEGER, -_LARGEST_INTEGER)))


class Expression:
    """A filter as ``text`` for one collection and engine."""

    def __init__(self, filter: Filter, collection: Description, dialect: Dialect) -> None:
        self._collection, self._dialect = collection, dialect
        self._type = partial(_declared_type, collection)
        self._never = f"{collection.key.name} in []"
        is_misplaced = dialect.misplaces_upserts or MISPLACED_PROPERTY in collection.properties
        self.text = "" if filter == tree.EVERYTHING else self._spell(filter, not is_misplaced)
        if dialect.escapes and not self.text.isascii():
            self.text = _RARE_HAN.sub(lambda found: f"\\U{ord(found[0]):08x}", self.text)

    def _spell(self, node: Filter, may_prune: bool = False) -> str:
        """``may_prune`` lets a server read only the partitions whose keys the node names."""
        match node:
            case tree.All(parts):
                return self._all(self._spell(part, may_prune) for part in parts)
            case tree.AnyOf(parts):
                # Up to 2.5.13, one side's keys prune for both (milvus-io/milvus#42903).
                may_prune = may_prune and self._names_its_partitions(node)
                return self._any(self._spell(part, may_prune) for part in parts)
            case tree.Member():
                return self._member(node, may_prune)
            case tree.Compare():
                return self._compare(node)
            case tree.CompareKeys(key, op, other):
                if not (self._type(key) and self._type(other)):
                    raise InvalidInputError(
                        f"{self._dialect.name} compares two keys only if both are declared "
                        f"fields; declare {key.name} and {other.name}, or compare with a value"
                    )
                return f"{self._name(key)} {op} {self._name(other)}"
            case tree.Remainder(key, op, divisor, value):
                test = f"{self._name(key)} % {divisor} {op} {value}"
                return self._all([self._spell(~_beyond_doubles(key)), test])
            case tree.Length():
                return self._length(node)
            case tree.Contains():
                return self._contains(node)
            case tree.Like():
                return self._like(node)
            case tree.Present(key, negated):
                return self._absent(key) if negated else self._present(key)
            case tree.Native(form, operands, negated):
                test = form.format(*map(self._operand, operands))
                return f"not ({test})" if negated else test

    def _member(self, node: tree.Member, may_prune: bool) -> str:
        key = node.key
        if not node.negated:
            tests = self._equalities(key, node.values)
            if key.name == self._collection.partition_key and not may_prune:
                # From this form, a server cannot tell which partition to read.
                tests = [f"not (not ({test}))" for test in tests]
            return self._any(tests)
        if self._type(key):
            return self._all([self._present(key), *self._inequalities(key, node.values)])
        if self._dialect.true_is_one:  # or an excluded value would pass as one of the other kind
            twins = [twin for twin in (False, True, 0, 1) if twin in node.values]
            node = replace(node, values=(*node.values, *twins))
        name, cases = self._name(key), []
        for kind, values in node.by_kind.items():
            is_of_kind = _KIND_TESTS[kind].format(name)
            if not values:
                cases.append(is_of_kind)
            elif kind == "number" and len(values) == 1:
                cases += [self._compare(tree.Compare(key, op, *values)) for op in "<>"]
            else:
                cases.append(self._all([is_of_kind, *self._inequalities(key, list(values))]))
        return self._any(cases)

    def _equalities(self, key: Key, values: Sequence[Any]) -> list[str]:
        return [self._in(key, part) for part in self._lists(key, values)]

    def _inequalities(self, key: Key, values: Sequence[Any]) -> list[str]:
        return [f"not ({test})" for test in self._equalities(key, values)]

    def _names_its_partitions(self, node: Filter) -> bool:
        """Whether every row that passes has a partition key which the node names."""
        match node:
            case tree.All(parts):
                return any(map(self._names_its_partitions, parts))
            case tree.AnyOf(parts):
                return all(map(self._names_its_partitions, parts))
            case tree.Member(key, negated):
                return key.name == self._collection.partition_key and not negated
        return False

    def _in(self, key: Key, values: list[Any]) -> str:
        name = self._name(key)
        is_single = len(values) == 1 and key.name != self._collection.key.name
        # In JSON, == rounds a large integer to compare it with a double, and a list does not.
        is_single = is_single and not (_is_large(values[0]) and not self._type(key))
        if is_single:
            return f"{name} == {_literal(values[0])}"
        if self._type(key) or self._dialect.json_in:
            return f"{name} in {_literal(values)}"
        return self._any(f"{name} == {_literal(value)}" for value in values)

    def _lists(self, key: Key, values: Sequence[Any]) -> list[list[Any]]:
        """Lists of one type each, which is all that a server takes."""
        stored, types = self._type(key) or "", set(map(type, values))
        if stored.startswith("INT") and types != {int}:
            values = [int(value) for value in values if value % 1 == 0 and abs(value) < 2**63]
        elif stored == "FLOAT":
            values = [
                float(value) for value in values if _to_float(np.float32, value, up=True) == value
            ]
        elif stored == "DOUBLE":
            values = [float(value) for value in values if float(value) == value]
        elif len(types) > 1:
            return [[value for value in values if type(value) is kind] for kind in types]
        return [list(values)] if values else []

    def _compare(self, node: tree.Compare) -> str:
        name, op, value = self._name(node.key), node.op, node.value
        # A server rounds the value to the field's type, so it is rounded the harmless way first.
        stored, up = self._type(node.key) or "", op in ("<", ">=")
        if stored == "FLOAT":
            value = _to_float(np.float32, value, up=up)
        elif stored == "DOUBLE":
            value = _to_float(np.float64, value, up=up)
        elif not stored and _is_large(value) and abs(value) != _LARGEST_INTEGER:
            op, value = _safe_from_rounding(op, value)
        elif stored.startswith("INT") and isinstance(value, float):
            value = math.ceil(value) if up else math.floor(value)
            if abs(value) >= 2**63:
                return self._present(node.key) if tree.OPERATORS[op](0, value) else self._never
        return f"{name} {op} {_literal(value)}"

    def _length(self, node: tree.Length) -> str:
        key, op, value = node.key, node.op, node.value
        length = f"array_length({self._name(key)})"
        if op in ("==", "!=") or value > _MOST_SPELT_LENGTHS:
            test = f"{length} {op} {value}"
        else:
            shorter = range(value + 1 if op in ("<=", ">") else value)
            if op in ("<", "<="):
                test = self._any(f"{length} == {count}" for count in shorter)
            else:
                test = self._all(f"{length} != {count}" for count in shorter)
        return self._or_no_list(key, test) if node.holds(None) else test

    def _contains(self, node: tree.Contains) -> str:
        key, element = node.key, Key(node.key.name, (*node.key.path, 0))
        values = node.values
        if not self._type(element):  # in JSON, a float finds both 3 and 3.0
            values = tuple(float(v) if type(v) is int and abs(v) < 2**53 else v for v in values)
        function = "array_contains_any" if self._type(element) else "json_contains_any"
        test = self._any(
            f"{function}({self._name(key)}, {_literal(part)})"
            for part in self._lists(element, values)
        )
        return self._or_no_list(key, f"not ({test})") if node.negated else test

    def _like(self, node: tree.Like) -> str:
        if not self._dialect.patterns:
            raise InvalidInputError(
                f"{self._dialect.name} matches only prefixes, such as 'ab%', and "
                f"{node.pattern!r} is none; write a plain underscore as \\_"
            )
        has_unknown_escape = "\\" in node.pattern and not self._dialect.escapes
        if has_unknown_escape or _MISREAD_ESCAPE.search(node.pattern):
            raise InvalidInputError(
                f"{self._dialect.name} may misread a backslash in {node.pattern!r}; "
                "match that character with _, or match only a prefix"
            )
        name = self._name(node.key)
        test = f"{name} like {_literal(node.pattern)}"
        if not node.negated:
            return test
        is_text = [] if self._type(node.key) else [_KIND_TESTS["text"].format(name)]
        return self._all([*is_text, f"not ({test})"])

    def _present(self, key: Key) -> str:
        name, field = self._name(key), self._collection.by_name.get(key.name)
        if field and not key.path:
            if not field.nullable:
                return self._all([])
            # ``is not null`` came only with Milvus 2.5.4.
            return _KIND_TESTS.get(_KINDS.get(field.type, ""), "{0} is not null").format(name)
        if field and field.element:
            return self._length(tree.Length(Key(key.name), ">", int(key.path[0])))
        path = key.name, *key.path
        is_null = self._marked(nulls.null_mark(path))
        is_empty = self._marked(nulls.empty_mark(path))
        return f"((exists {name}) and not ({is_null})) or ({is_empty})"

    def _absent(self, key: Key) -> str:
        field = self._collection.by_name.get(key.name)
        if field and field.nullable and not key.path:
            return f"{self._name(key)} is null"
        if field and field.element and key.path:
            return self._length(tree.Length(Key(key.name), "<=", int(key.path[0])))
        return f"not ({self._present(key)})"

    def _or_no_list(self, key: Key, test: str) -> str:
        """From Milvus 2.6.20, a test of a list is neither true nor false of anything else."""
        if self._type(key):
            return self._any([test, self._absent(key)])
        path = key.name, *key.path, 0
        is_marked = self._marked(nulls.null_mark(path), nulls.empty_mark(path))
        return self._any([test, f"not ((exists {self._name(key)}[0]) or ({is_marked}))"])

    def _marked(self, *marks: str) -> str:
        if not self._collection.dynamic:
            return self._never
        name = self._name(Key(nulls.NULL_PATHS))
        return f"(exists {name}) and json_contains_any({name}, {_literal(list(marks))})"

    def _name(self, key: Key) -> str:
        text, steps = key
        field = self._collection.field_of(text)
        if field.name != text and (not _WORD.fullmatch(text) or _KEYWORD.fullmatch(text)):
            text, steps = field.name, (text, *steps)
        for step in steps:
            if isinstance(step, str) and _UNSPELLABLE.search(step):
                raise InvalidInputError(f"a server cannot filter by the key {step!r}; rename it")
            text += f"[{_literal(step)}]"
        return text

    def _operand(self, operand: Any) -> str:
        return self._name(operand) if isinstance(operand, Key) else _literal(operand)

    def _all(self, tests: Iterable[str]) -> str:
        always = f"not ({self._never})"
        return _joined("and", [test for test in tests if test != always]) or always

    def _any(self, tests: Iterable[str]) -> str:
        return _joined("or", list(tests)) or self._never


def _declared_type(collection: Description, key: Key) -> str | None:
    """None within JSON."""
    found = collection.by_name.get(key.name)
    if found is None or found.type == "JSON":
        return None
    return found.element if key.path else found.type


def _joined(word: str, tests: list[str]) -> str:
    return tests[0] if len(tests) == 1 else f" {word} ".join(f"({test})" for test in tests)


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, list) and str in set(map(type, value)):
        return f"[{','.join(map(_literal, value))}]"
    return _to_json(value)


def _is_large(value: Any) -> bool:
    """Whether it is a number that several 64-bit integers may round to."""
    return type(value) in (int, float) and 2**53 <= abs(value) <= 2**63


def _safe_from_rounding(op: str, value: int) -> tuple[str, int]:
    """The same test, in a form that stays right for a stored double if ``value`` is rounded."""
    rounded, holds = float(value), tree.OPERATORS[op]
    if holds(rounded, rounded) == holds(rounded, value):
        return op, value
    return {
        ">": (">=", value + 1),
        ">=": (">", value - 1),
        "<": ("<=", value - 1),
        "<=": ("<", value + 1),
    }[op]


def _to_float(kind: type[np.floating[Any]], value: float, *, up: bool) -> float:
    if abs(value) > float(np.finfo(kind).max):
        return value
    nearest = kind(value)
    if float(nearest) != value and (float(nearest) < value) == up:
        nearest = np.nextafter(nearest, kind(np.inf if up else -np.inf))
    return float(nearest)
