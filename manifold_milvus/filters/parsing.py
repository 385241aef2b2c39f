"""Milvus's expression language to a tree. Users' values never become a filter's text."""

import math
import operator
import re
import reprlib
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from datetime import date
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

import numpy as np
from lark import Lark, Token, Tree, UnexpectedInput

from manifold_milvus.errors import InvalidInputError
from manifold_milvus.filters import tree
from manifold_milvus.filters.tree import EVERYTHING, KINDS, NOTHING, Filter, Key, all_of, any_of

# Gives a value in the form in which its key is stored, or raises ValueError if it cannot be.
Binding = Callable[[Key, Any], Any]

_MIRRORED = {"==": "==", "!=": "!=", "<": ">", ">": "<", "<=": ">=", ">=": "<="}
_ESCAPES = dict(zip("\"'\\abfnrtv", "\"'\\\a\b\f\n\r\t\v", strict=True)) | {"%": "\\%", "_": "\\_"}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": math.fmod,
    "**": math.pow,
}
_LONGEST_CACHED_TEXT = 1024

# With these limits, a filter's time and memory are bounded for each row.
_LONGEST_TEXT = 100_000
_DEEPEST_NESTING = 100
_MOST_TESTS = 1000
_LONGEST_PATTERN = 256
# In its parameters. One that is named twice counts twice.
_MOST_VALUES, _MOST_CHARACTERS = 200_000, 8_000_000


def parse(text: str | None, params: Mapping[str, Any] | None, bind: Binding) -> Filter:
    """The filter that ``text`` spells, with ``params`` for each ``{name}``."""
    if text is not None and not isinstance(text, str):
        raise InvalidInputError(f"a filter is a string, not {type(text).__name__}")
    if params is not None and not isinstance(params, Mapping):
        raise InvalidInputError(f"filter_params is a dict, not {type(params).__name__}")
    if not text or text.isspace():
        return EVERYTHING
    reader = _Reader(params or {}, bind)
    try:
        syntax = _cached_syntax(text) if len(text) <= _LONGEST_CACHED_TEXT else _syntax(text)
        filter = reader.condition(reader.read(syntax))
        if len(tree.leaves(filter)) > _MOST_TESTS:
            raise ValueError(
                f"it has more than {_MOST_TESTS:,} tests; join them with 'key in [...]'"
            )
        return filter
    except UnexpectedInput as error:
        at_end = getattr(getattr(error, "token", None), "type", "") == "$END"
        problem = "it ends too early" if at_end else f"column {error.column} is unexpected"
        problem += """; write it like 'subject == 3 and site in ["a", "b"]'"""
    except (ValueError, ArithmeticError) as error:
        problem = str(error)
    raise InvalidInputError(f"the filter {text[:200]!r} cannot be used: {problem}")


def undeclared(key: Key, value: Any) -> Any:
    """The binding of a key that is no declared field."""
    if isinstance(value, date):
        raise ValueError(f"{key.name} is not declared as a date; compare it with what it holds")
    return value


def refuse_native_tests(filter: Filter) -> None:
    for test in tree.leaves(filter):
        if isinstance(test, tree.Native):
            raise InvalidInputError(
                f"the filter has a test like {test.form.replace('{}', '…')}, which only an "
                "attached collection passes on to Milvus; there are comparisons, in, like, "
                "exists, array_length and the array_contains and json_contains families"
            )


@cache
def _parser() -> Lark:
    """It gives literals their values, so that they are cached with the syntax."""
    literals = {
        "NUMBER": lambda token: token.update(value=_number(token)),
        "TEXT": lambda token: token.update(value=_text(token[1:-1])),
        "RAW_TEXT": lambda token: token.update(value=_plain(token[2:-1])),
        "BOOLEAN": lambda token: token.update(value=token.lower() == "true"),
    }
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr", lexer_callbacks=literals)


def _number(text: str) -> Any:
    if text[:2].lower() == "0x":
        return _plain(int(text, 16))
    return _plain(int(text) if text.isdecimal() else float(text))


def _text(escaped: str) -> str:
    def unescaped(match: re.Match[str]) -> str:
        if len(match[1]) > 1:
            return chr(int(match[1][1:], 16))
        if match[1] not in _ESCAPES:
            raise ValueError(f"{match[0]} is no escape; pass the text in filter_params")
        return _ESCAPES[match[1]]

    units = re.sub(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", unescaped, escaped)
    return units.encode("utf-16", "surrogatepass").decode("utf-16")  # joins JSON's pairs


def _syntax(text: str) -> Tree[Token]:
    if len(text) > _LONGEST_TEXT:
        raise ValueError(
            f"it has more than {_LONGEST_TEXT:,} characters; pass long lists in filter_params"
        )
    return _parser().parse(text)


_cached_syntax = lru_cache(256)(_syntax)


@dataclass(frozen=True)
class _Linear:
    """scale·key + shift. Solving for the key leaves no arithmetic for engines to differ on."""

    key: Key
    scale: Fraction | int = 1
    shift: Fraction | int = 0

    @property
    def is_plain(self) -> bool:
        return self.scale == 1 and self.shift == 0


@dataclass(frozen=True)
class _Measure:
    """A key's remainder after ``divisor``, or without one its length."""

    key: Key
    divisor: int | None = None


@dataclass(frozen=True)
class _Phrase:
    """A part of a ``Native`` test: a moment, a period, or an argument that is given by name."""

    form: str
    operands: tuple[Any, ...]


@dataclass
class _Reader:
    """One method for each rule of the grammar."""

    params: Mapping[str, Any]
    bind: Binding
    values_left: int = _MOST_VALUES
    characters_left: int = _MOST_CHARACTERS

    def read(self, node: Tree[Token] | Token, depth: int = 0) -> Any:
        if isinstance(node, Token):
            return node.value
        if depth > _DEEPEST_NESTING:
            raise ValueError(f"it is nested more than {_DEEPEST_NESTING} deep; flatten it")
        terms = [self.read(child, depth + 1) for child in node.children]
        return getattr(self, node.data)(*terms)

    def condition(self, term: Any) -> Filter:
        if isinstance(term, Filter):
            return term
        if isinstance(term, bool):
            return EVERYTHING if term else NOTHING
        if isinstance(term, _Linear) and term.is_plain:
            return self.member(term, [True])
        raise ValueError("a value stands where a test belongs; compare it with something")

    def either(self, *terms: Any) -> Filter:
        return any_of(*map(self.condition, terms))

    def both(self, *terms: Any) -> Filter:
        return all_of(*map(self.condition, terms))

    def negate(self, term: Any) -> Filter:
        return ~self.condition(term)

    def chain(self, *terms: Any) -> Filter:
        return all_of(*map(self._relation, terms[::2], terms[1::2], terms[2::2]))

    def member(self, subject: Any, values: Any) -> Filter:
        key = _key(subject)
        return tree.Member(key, False, self._bound(key, values))

    def non_member(self, subject: Any, values: Any) -> Filter:
        return ~self.member(subject, values)

    def like(self, subject: Any, pattern: Any) -> Filter:
        key = _key(subject)
        if not isinstance(pattern, str) or self.bind(key, "") != "":
            raise ValueError("like takes text on both sides")
        if "\\" in re.sub(r"\\[%_\\]", "", pattern):
            raise ValueError(
                "in a pattern, a backslash stands only before %, _ or another backslash; "
                "double it to match one, and double both again inside quotes"
            )
        simple = re.fullmatch(r"((?:\\.|[^%_])*+)(%*)", pattern)
        if not simple:
            if len(pattern) > _LONGEST_PATTERN:
                raise ValueError(f"a pattern is over {_LONGEST_PATTERN} characters; shorten it")
            return tree.Like(key, False, pattern)
        stem = re.sub(r"\\(.)", r"\1", simple[1])
        return _starting_with(key, stem) if simple[2] else self.member(subject, [stem])

    def unlike(self, subject: Any, pattern: Any) -> Filter:
        return ~self.like(subject, pattern)

    def regex(self, subject: Any, op: str, pattern: Any) -> Filter:
        if not isinstance(pattern, str):
            raise ValueError(f"{op} takes a regular expression, as text")
        return tree.Native("{} =~ {}", (_key(subject), pattern), negated=op == "!~")

    def present(self, subject: Any) -> Filter:
        return tree.Present(_key(subject), False)

    def absent(self, subject: Any) -> Filter:
        return ~self.present(subject)

    def arithmetic(self, left: Any, op: str, right: Any) -> Any:
        if isinstance(right, _Phrase) and op in ("+", "-"):
            return _Phrase(f"{{}} {op} {right.form}", (_key(left), *right.operands))
        if _is_number(left) and _is_number(right):
            return _plain(_folded(left, op, right))
        if isinstance(right, _Linear) and _is_number(left) and op in ("+", "-", "*"):
            turned = self.sign("-", right) if op == "-" else right
            return self.arithmetic(turned, "*" if op == "*" else "+", left)
        if not isinstance(left, _Linear) or not _is_number(right) or op == "**":
            raise ValueError("arithmetic takes one field and numbers, as in 'price * 2 > 3'")
        self.bind(left.key, 0)
        if right == 0 and op in ("*", "/", "%"):
            raise ValueError(f"{op} 0 leaves nothing to compare")
        if op == "%":
            return _Measure(_key(left), _whole(right))
        # By its decimal text, so that 0.1 + 0.2 is 0.3.
        apply, number = _ARITHMETIC[op], Fraction(str(right))
        scale = apply(left.scale, number) if op in ("*", "/") else left.scale
        return _Linear(left.key, scale, apply(left.shift, number))

    def sign(self, op: str, term: Any) -> Any:
        return self.arithmetic(term, "*", -1) if op == "-" else term

    def time(self, word: str, text: str) -> _Phrase:
        return _Phrase(f"{word.upper()} {{}}", (text,))

    def option(self, name: str, value: Any) -> _Phrase:
        phrase = _phrase(value)
        return _Phrase(f"{name}={phrase.form}", phrase.operands)

    def parameter(self, name: str) -> Any:
        if name not in self.params:
            raise ValueError(f"it names {{{name}}}, which is not in filter_params")
        value = self.params[name]
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value[()]
        is_list = isinstance(value, list | tuple | Set | range | np.ndarray)
        values = value if is_list else [value]
        self.values_left -= len(values)
        if self.values_left >= 0:
            self.characters_left -= sum(len(text) for text in values if isinstance(text, str))
        if self.values_left < 0 or self.characters_left < 0:
            raise ValueError(
                f"its parameters have more than {_MOST_VALUES:,} values or "
                f"{_MOST_CHARACTERS:,} characters; split it over several calls"
            )
        return list(map(_plain, values)) if is_list else _plain(value)

    def items(self, *values: Any) -> list[Any]:
        return list(values)

    def key(self, name: str, *path: Any) -> _Linear:
        for step in path:
            if not (type(step) is str or (type(step) is int and step >= 0)):
                raise ValueError(f"the way into {name} is by texts and positions from 0")
        if name.lower() in ("null", "none") and not path:
            raise ValueError(f"{name} is no value; write 'key is null' or 'key is not null'")
        if name != "$meta":
            return _Linear(Key(name, path))
        if not path or not isinstance(path[0], str):
            raise ValueError('$meta needs a key, as in $meta["my key"]')
        return _Linear(Key(path[0], path[1:]))

    def call(self, name: str, subject: Any, *arguments: Any) -> Any:
        known = re.fullmatch(r"(?:array|json)_contains(_any|_all|)", name.lower())
        if not known and name.lower() != "array_length":
            places = ", ".join(["{}"] * (1 + len(arguments)))
            return _native(f"{name}({places})", subject, *arguments)
        if len(arguments) != (1 if known else 0):
            raise ValueError(
                f"{name} takes other arguments; write array_length(key), "
                "array_contains(key, value), or array_contains_any or _all(key, list)"
            )
        key = _key(subject)
        self.bind(key, [])  # which refuses a field that is no list
        if not known:
            return _Measure(key)
        element = Key(key.name, (*key.path, 0))
        values = self._bound(element, arguments[0] if known[1] else [arguments[0]])
        if known[1] == "_all":
            return all_of(*(tree.Contains(key, False, (value,)) for value in values))
        return tree.Contains(key, False, values)

    def _bound(self, key: Key, values: Any) -> tuple[Any, ...]:
        if not isinstance(values, list) or not all(map(_is_single, values)):
            raise ValueError(f"{key.name} is compared with numbers, texts, booleans or dates")
        return tuple(self.bind(key, value) for value in values)

    def _relation(self, left: Any, op: str, right: Any) -> Filter:
        if isinstance(left, _Phrase) or isinstance(right, _Phrase):
            return _native(f"{{}} {op} {{}}", left, right)
        if isinstance(left, _Measure):
            if left.divisor is None:
                return tree.Length(left.key, op, _whole(right))
            return tree.Remainder(left.key, op, left.divisor, _whole(right))
        if isinstance(left, _Linear):
            return self._key_relation(left, op, right)
        if isinstance(right, _Linear | _Measure):
            return self._relation(right, _MIRRORED[op], left)
        if type(left) not in KINDS or KINDS[type(left)] != KINDS.get(type(right)):
            raise ValueError("only fields and values of one kind can be compared")
        return self.condition(tree.OPERATORS[op](left, right))

    def _key_relation(self, left: _Linear, op: str, right: Any) -> Filter:
        key = left.key
        if isinstance(right, _Linear):
            return tree.CompareKeys(_key(left), op, _key(right))
        if not left.is_plain:
            return _solved(left, op, right)
        if isinstance(right, list) and right and op in ("==", "!="):
            self.bind(key, [])
            return _whole_list(key, op, self._bound(Key(key.name, (*key.path, 0)), right))
        (value,) = self._bound(key, [right])
        return _comparison(key, op, value)


def _comparison(key: Key, op: str, value: Any) -> Filter:
    if op in ("==", "!="):
        return tree.Member(key, op == "!=", (value,))
    if isinstance(value, bool):
        raise ValueError("booleans have no order; use == or !=")
    return tree.Compare(key, op, value)


def _solved(left: _Linear, op: str, right: Any) -> Filter:
    """The solution is not rounded to the key's type, which would change the answer."""
    if not _is_number(right):
        raise ValueError("the result of arithmetic is compared with a number")
    solution = (Fraction(str(right)) - left.shift) / left.scale
    op = op if left.scale > 0 else _MIRRORED[op]
    if not float(solution).is_integer():
        return _comparison(left.key, op, float(solution))

    # No integer and no double lies between the solution and the nearest integer.
    nearest = _plain(round(solution))
    if nearest != solution:
        if op in ("==", "!="):
            return tree.Member(left.key, op == "!=", ())
        takes_nearest = tree.OPERATORS[op](nearest, solution)
        op = op[0] + ("=" if takes_nearest else "")
    return _comparison(left.key, op, nearest)


def _folded(left: Any, op: str, right: Any) -> Any:
    """Integers stay out of floats where they can, since those would round a large one."""
    if type(left) is int and type(right) is int:
        if op == "%":
            return abs(left) % abs(right) * (-1 if left < 0 else 1)
        if op == "/" and left % right == 0:
            return left // right
        if op == "**" and 0 <= right < 64:
            return left**right
    result = _ARITHMETIC[op](left, right)
    return int(result) if op in ("%", "**") and result.is_integer() else result


def _native(form: str, *terms: Any) -> tree.Native:
    """``form`` has ``{}`` for each term."""
    phrases = list(map(_phrase, terms))
    operands = tuple(operand for phrase in phrases for operand in phrase.operands)
    return tree.Native(form.format(*(phrase.form for phrase in phrases)), operands)


def _phrase(term: Any) -> _Phrase:
    if isinstance(term, _Phrase):
        return term
    return _Phrase("{}", (term if type(term) in KINDS else _key(term),))


def _whole_list(key: Key, op: str, values: tuple[Any, ...]) -> Filter:
    """Element by element, because a server compares whole lists without converting numbers."""
    elements = (
        tree.Member(Key(key.name, (*key.path, place)), False, (value,))
        for place, value in enumerate(values)
    )
    equal = all_of(tree.Length(key, "==", len(values)), *elements)
    return equal if op == "==" else all_of(tree.Present(key, False), ~equal)


def _starting_with(key: Key, stem: str) -> Filter:
    """A range, which every engine and index can answer."""
    start, head = tree.Compare(key, ">=", stem), stem.rstrip("\U0010ffff")
    if not head:
        return start
    following = 0xE000 if head[-1] == "\ud7ff" else ord(head[-1]) + 1
    return all_of(start, tree.Compare(key, "<", head[:-1] + chr(following)))


def _key(term: Any) -> Key:
    if not isinstance(term, _Linear) or not term.is_plain:
        raise ValueError("this test needs a field's plain name")
    return term.key


def _is_number(term: Any) -> bool:
    return KINDS.get(type(term)) == "number"


def _is_single(term: Any) -> bool:
    return type(term) in KINDS or isinstance(term, date)


def _whole(term: Any) -> int:
    if type(term) is not int:
        raise ValueError("remainders and lengths take whole numbers")
    return term


def _plain(value: Any) -> Any:
    if isinstance(value, np.datetime64):
        value = value.astype("M8[us]")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | date):
        return value
    if isinstance(value, str):
        return value.encode().decode()  # a plain str, without lone surrogates
    if isinstance(value, int) and abs(value) < 2**63:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        # The same number. A server would round each stored integer to compare it with a float.
        return int(value) if 2**53 <= abs(value) < 2**63 else float(value)
    raise ValueError(
        "it can hold text, dates, finite numbers within 64 bits and flat lists of those, "
        f"not {reprlib.repr(value)}"
    )
