"""A filter as the text that makes any Milvus give the tree's answer.

Servers disagree on what ``!=`` and ``not`` make of a value that is missing, null or of another
kind. So every negation here stands beside a positive test that settles those rows.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from manifold_milvus.engine.capabilities import Capabilities
from manifold_milvus.engine.model import MISPLACED_PROPERTY, Description
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.filters import tree
from manifold_milvus.filters.tree import Filter, Key

# Where ``exists`` is true of null, a row lists the paths of its nulls under this key.
NULL_PATHS = "_mm_null"

# Every engine reads these escapes, and takes each other character as it is.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
_KEYWORDS = {"and", "or", "not", "in", "is", "null", "like", "exists", "true", "false"}
_KIND_TESTS = {
    "number": "({0} >= 0 or {0} < 0)",
    "text": '{0} >= ""',
    "bool": "({0} == true or {0} == false)",
}
_MOST_SPELT_LENGTHS = 64


def null_paths(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[str]:
    if value is None:
        yield json.dumps(path)
    elif isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from null_paths(item, (*path, step))


class Expression:
    """``text``, and the values of its templates."""

    def __init__(self, filter: Filter, collection: Description, capabilities: Capabilities) -> None:
        self._collection, self._capabilities = collection, capabilities
        self._never = f"{collection.key.name} in []"
        self.templates: dict[str, Any] = {}
        self.text = "" if filter == tree.EVERYTHING else self._spell(filter)

    def _spell(self, node: Filter) -> str:
        match node:
            case tree.All(parts):
                return self._all(map(self._spell, parts))
            case tree.AnyOf(parts):
                return self._any(map(self._spell, parts))
            case tree.Member():
                return self._member(node)
            case tree.Compare():
                return self._compare(node)
            case tree.CompareKeys(key, op, other):
                if not (self._type(key) and self._type(other)):
                    raise InvalidInputError(
                        f"{self._capabilities.name} compares two keys only if both are declared "
                        f"fields; declare {key.name} and {other.name}, or compare with a value"
                    )
                return f"{self._name(key)} {op} {self._name(other)}"
            case tree.Remainder(key, op, divisor, value):
                self._require_order(op, "a remainder")
                test = f"{self._name(key)} % {divisor} {op} {value}"
                return self._all([*self._kind_test(key, "number"), test])
            case tree.Length():
                return self._length(node)
            case tree.Contains():
                return self._contains(node)
            case tree.Like():
                return self._like(node)
            case tree.Present(key, negated):
                return f"not ({self._present(key)})" if negated else self._present(key)

    def _member(self, node: tree.Member) -> str:
        key, name = node.key, self._name(node.key)
        if self._type(key):
            tests = [self._in(key, values) for values in self._lists(key, node.values)]
            if not node.negated:
                return self._in_every_partition(key, self._any(tests))
            return self._all([self._present(key), *(f"not ({test})" for test in tests)])
        if not node.negated:
            return self._any(self._in(key, values) for values in self._lists(key, node.values))
        cases = []
        for kind, values in node.by_kind.items():
            if kind == "number" and len(values) == 1:
                cases += [f"{name} {op} {self._value(*values)}" for op in "<>"]
            else:
                lists = self._lists(key, list(values))
                others = [f"not ({self._in(key, part)})" for part in lists]
                cases.append(self._all([*self._kind_test(key, kind), *others]))
        return self._any(cases)

    def _in_every_partition(self, key: Key, test: str) -> str:
        """A server narrows a read to the partition of a key, unless the test is under ``not``."""
        collection = self._collection
        is_misplaced = MISPLACED_PROPERTY in collection.properties
        if key.name == collection.partition_key and (
            is_misplaced or self._capabilities.misplaces_upserts
        ):
            return f"not (not ({test}))"
        return test

    def _in(self, key: Key, values: list[Any]) -> str:
        if len(values) == 1 or not (self._type(key) or self._capabilities.filter_json_in):
            return self._any(f"{self._name(key)} == {self._value(value)}" for value in values)
        return f"{self._name(key)} in {self._value(values)}"

    def _lists(self, key: Key, values: Sequence[Any]) -> list[list[Any]]:
        """Lists of one type each, which is all that a server takes."""
        stored, types = self._type(key) or "", set(map(type, values))
        if stored.startswith("INT") and types != {int}:
            values = [int(value) for value in values if value % 1 == 0 and abs(value) < 2**63]
        elif stored in ("FLOAT", "DOUBLE"):
            values = list(map(float, values))
        elif len(types) > 1:
            return [[value for value in values if type(value) is kind] for kind in types]
        return [list(values)] if values else []

    def _compare(self, node: tree.Compare) -> str:
        name, op, value = self._name(node.key), node.op, node.value
        if (self._type(node.key) or "").startswith("INT") and isinstance(value, float):
            value = math.ceil(value) if op in ("<", ">=") else math.floor(value)
            if abs(value) >= 2**63:
                return self._present(node.key) if tree.OPERATORS[op](0, value) else self._never
        return f"{name} {op} {self._value(value)}"

    def _length(self, node: tree.Length) -> str:
        key, op, value = node.key, node.op, node.value
        length = f"array_length({self._name(key)})"
        if value > _MOST_SPELT_LENGTHS:
            self._require_order(op, f"a length above {_MOST_SPELT_LENGTHS}")
        if op in ("==", "!=") or value > _MOST_SPELT_LENGTHS:
            test = f"{length} {op} {value}"
        else:
            shorter = range(value + (op in ("<=", ">")))
            if op in ("<", "<="):
                test = self._any(f"{length} == {count}" for count in shorter)
            else:
                test = self._all(f"{length} != {count}" for count in shorter)
        return self._or_absent(key, test) if node.holds(None) else test

    def _contains(self, node: tree.Contains) -> str:
        key, element = node.key, Key(node.key.name, (*node.key.path, 0))
        values = node.values
        if not self._type(element):  # in JSON, a float finds both 3 and 3.0
            values = tuple(float(v) if type(v) is int and abs(v) < 2**53 else v for v in values)
        function = "array_contains_any" if self._type(element) else "json_contains_any"
        test = self._any(
            f"{function}({self._name(key)}, {self._value(part)})"
            for part in self._lists(element, values)
        )
        return self._or_absent(key, f"not ({test})") if node.negated else test

    def _like(self, node: tree.Like) -> str:
        if not self._capabilities.filter_patterns:
            raise InvalidInputError(
                f"{self._capabilities.name} matches only prefixes, such as 'ab%', and "
                f"{node.pattern!r} is none; write a plain underscore as \\_"
            )
        test = f"{self._name(node.key)} like {_literal(node.pattern)}"
        if node.negated:
            return self._all([*self._kind_test(node.key, "text"), f"not ({test})"])
        return test

    def _present(self, key: Key) -> str:
        name, found = self._name(key), self._collection.by_name.get(key.name)
        if found and not key.path:
            return f"{name} is not null" if found.nullable else self._all([])
        if found and found.element:
            return self._length(tree.Length(Key(key.name), ">", int(key.path[0])))
        if not self._capabilities.exists_counts_null or not self._collection.dynamic:
            return f"exists {name}"
        path = _literal(json.dumps((key.name, *key.path)))
        return f"(exists {name}) and not json_contains({NULL_PATHS}, {path})"

    def _or_absent(self, key: Key, test: str) -> str:
        return self._any([test, f"not ({self._present(key)})"])

    def _kind_test(self, key: Key, kind: str) -> list[str]:
        return [] if self._type(key) else [_KIND_TESTS[kind].format(self._name(key))]

    def _require_order(self, op: str, subject: str) -> None:
        if op not in ("==", "!=") and not self._capabilities.filter_ordered_arithmetic:
            raise InvalidInputError(
                f"{self._capabilities.name} compares {subject} only by == and !=, not by {op}"
            )

    def _type(self, key: Key) -> str | None:
        """The declared type, or None within JSON."""
        found = self._collection.by_name.get(key.name)
        if found is None or found.type == "JSON":
            return None
        return found.element if key.path else found.type

    def _name(self, key: Key) -> str:
        is_word = re.fullmatch(r"[A-Za-z_]\w*", key.name, re.ASCII)
        plain = is_word and key.name.lower() not in _KEYWORDS
        head = key.name if plain else f"$meta[{_literal(key.name)}]"
        return head + "".join(f"[{_literal(step)}]" for step in key.path)

    def _value(self, value: Any) -> str:
        """Newer servers cache each text, and misread Han characters above U+FFFF within one."""
        is_wide = isinstance(value, str) and max(value, default="") > "\uffff"
        if self._capabilities.filter_templates and (isinstance(value, list) or is_wide):
            self.templates[name := f"v{len(self.templates)}"] = value
            return f"{{{name}}}"
        return _literal(value)

    def _all(self, tests: Iterable[str]) -> str:
        always = f"not ({self._never})"
        return _joined("and", [test for test in tests if test != always]) or always

    def _any(self, tests: Iterable[str]) -> str:
        return _joined("or", list(tests)) or self._never


def _joined(word: str, tests: list[str]) -> str:
    return tests[0] if len(tests) == 1 else f" {word} ".join(f"({test})" for test in tests)


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, list) and any(isinstance(item, str) for item in value):
        return f"[{', '.join(map(_literal, value))}]"
    return json.dumps(value)
