"""What a filter means.

There is no node for "not": ``~filter`` pushes it down to the tests. As in SQL, a test and its
negation are therefore both false where the value is missing or None.
"""

import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
# Values compare only within their kind, so True is not 1 and "3" is not 3.
KINDS: dict[type, str] = {bool: "bool", int: "number", float: "number", str: "text"}


class Key(NamedTuple):
    """A field or metadata key, and the way into its JSON or list."""

    name: str
    path: tuple[str | int, ...] = ()

    def within(self, value: Any) -> Any:
        for step in self.path:
            if isinstance(step, str):
                value = value.get(step) if isinstance(value, dict) else None
            else:
                value = value[step] if isinstance(value, list) and step < len(value) else None
        return value


@dataclass(frozen=True)
class All:
    parts: tuple["Filter", ...]

    def __invert__(self) -> "Filter":
        return any_of(*(~part for part in self.parts))


@dataclass(frozen=True)
class AnyOf:
    parts: tuple["Filter", ...]

    def __invert__(self) -> "Filter":
        return all_of(*(~part for part in self.parts))


@dataclass(frozen=True)
class _Negatable:
    key: Key
    negated: bool

    def __invert__(self) -> Self:
        return replace(self, negated=not self.negated)


@dataclass(frozen=True)
class _Relation:
    key: Key
    op: str

    def __invert__(self) -> Self:
        return replace(self, op=_OPPOSITES[self.op])


@dataclass(frozen=True)
class Member(_Negatable):
    """Equality with any of some numbers, texts or booleans."""

    values: tuple[Any, ...]

    @cached_property
    def by_kind(self) -> dict[str, set[Any]]:
        groups: dict[str, set[Any]] = {kind: set() for kind in KINDS.values()}
        for value in self.values:
            groups[KINDS[type(value)]].add(value)
        return groups

    def holds(self, value: Any) -> bool:
        kind = KINDS.get(type(value))
        return kind is not None and (value in self.by_kind[kind]) != self.negated


@dataclass(frozen=True)
class Compare(_Relation):
    """Order against a number or a text."""

    value: Any

    def holds(self, value: Any) -> bool:
        comparable = KINDS.get(type(value)) == KINDS[type(self.value)]
        return comparable and OPERATORS[self.op](value, self.value)


@dataclass(frozen=True)
class CompareKeys(_Relation):
    other: Key

    def holds(self, value: Any, other: Any) -> bool:
        comparable = KINDS.get(type(value), 0) == KINDS.get(type(other))
        return comparable and OPERATORS[self.op](value, other)


@dataclass(frozen=True)
class Remainder(_Relation):
    """As in Milvus, a remainder is whole and has the sign of the value."""

    divisor: int
    value: int

    def holds(self, value: Any) -> bool:
        if KINDS.get(type(value)) != "number":
            return False
        remainder = abs(int(value)) % abs(self.divisor)
        return OPERATORS[self.op](-remainder if value < 0 else remainder, self.value)


@dataclass(frozen=True)
class Length(_Relation):
    """A value that is not a list has the length 0."""

    value: int

    def holds(self, value: Any) -> bool:
        return OPERATORS[self.op](len(value) if isinstance(value, list) else 0, self.value)


@dataclass(frozen=True)
class Contains(_Negatable):
    """A list that holds any of the values. A value that is not a list holds nothing."""

    values: tuple[Any, ...]

    @cached_property
    def _wanted(self) -> Member:
        return Member(self.key, False, self.values)

    def holds(self, value: Any) -> bool:
        return (isinstance(value, list) and any(map(self._wanted.holds, value))) != self.negated


@dataclass(frozen=True)
class Like(_Negatable):
    """``%`` is any text and ``_`` any character. A backslash makes the next one plain."""

    pattern: str

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        pieces = [""]  # of fixed length, between the % signs
        for mark in re.findall(r"\\?.", self.pattern, re.DOTALL):
            if mark == "%":
                pieces.append("")
            else:
                pieces[-1] += "." if mark == "_" else re.escape(mark[-1])
        if len(pieces) == 1:
            return re.compile(pieces[0], re.DOTALL)
        # A piece's first match is always the best, so atomic groups can rule out backtracking.
        first, *inner, last = pieces
        searches = "".join(f"(?>.*?{piece})" for piece in inner)
        return re.compile(f"{first}{searches}.*{last}", re.DOTALL)

    def holds(self, value: Any) -> bool:
        return isinstance(value, str) and bool(self._regex.fullmatch(value)) != self.negated


@dataclass(frozen=True)
class Present(_Negatable):
    """A value that is neither missing nor None."""

    def holds(self, value: Any) -> bool:
        return (value is not None) != self.negated


@dataclass(frozen=True)
class Native:
    """A test that only an engine can evaluate, such as ``text_match``.

    ``form`` is its syntax, with ``{}`` for each of the keys and values in ``operands``.
    """

    form: str
    operands: tuple[Any, ...]
    negated: bool = False

    def __invert__(self) -> Self:
        return replace(self, negated=not self.negated)


Test = Member | Compare | CompareKeys | Remainder | Length | Contains | Like | Present
Filter = All | AnyOf | Test | Native

EVERYTHING: Filter = All(())
NOTHING: Filter = AnyOf(())


def all_of(*parts: Filter) -> Filter:
    return _joined(All, parts)


def any_of(*parts: Filter) -> Filter:
    return _joined(AnyOf, parts)


def one_of(name: str, values: Iterable[Any]) -> Member:
    return Member(Key(name), False, tuple(values))


def leaves(filter: Filter) -> list[Test | Native]:
    if isinstance(filter, All | AnyOf):
        return [test for part in filter.parts for test in leaves(part)]
    return [filter]


def keys_of(test: Test | Native) -> list[Key]:
    if isinstance(test, Native):
        return [operand for operand in test.operands if isinstance(operand, Key)]
    return [test.key, test.other] if isinstance(test, CompareKeys) else [test.key]


def rewritten(filter: Filter, rewrite: Callable[[Test | Native], Filter]) -> Filter:
    """With ``rewrite(test)`` in the place of each test."""
    if isinstance(filter, All):
        return all_of(*(rewritten(part, rewrite) for part in filter.parts))
    if isinstance(filter, AnyOf):
        return any_of(*(rewritten(part, rewrite) for part in filter.parts))
    return rewrite(filter)


def _joined(kind: type[All | AnyOf], parts: Iterable[Filter]) -> Filter:
    flat: list[Filter] = []
    for part in parts:
        if isinstance(part, kind):
            flat += part.parts
        elif isinstance(part, All | AnyOf) and not part.parts:  # it decides alone
            return part
        else:
            flat.append(part)
    return flat[0] if len(flat) == 1 else kind(tuple(flat))
