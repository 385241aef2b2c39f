"""Declared fields: Python types to Milvus's, and values each way."""

import math
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any, Literal

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.engine import declared_field
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.filters.parsing import undeclared
from manifold_milvus.filters.tree import Key
from manifold_milvus.schema import LARGEST_VALUE_BYTES, NUMBER_TYPES, Field
from manifold_milvus.search.ids import is_unicode
from manifold_milvus.search.metadata import as_metadata, is_reserved_key
from manifold_milvus.store.codec import LONGEST_TEXT

# Milvus has no such types before 2.6, so they are stored as microseconds since 1970.
TimeType = Literal["datetime", "date"]

_STORED = {
    "int": "INT64",
    "float": "DOUBLE",
    "bool": "BOOL",
    "str": "VARCHAR",
    "datetime": "INT64",
    "date": "INT64",
}
_SPELLING = re.compile(rf"(list\[)?({'|'.join(_STORED)})(?(1)\])(\?|\|None)?")
_LONGEST_LIST = 4096
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_FILTER_WORDS = ("and", "or", "not", "in", "is", "null", "like", "exists", "true", "false")


@dataclass(frozen=True)
class Scalar:
    """A user's field."""

    field: Field
    time: TimeType | None = None

    @property
    def kind(self) -> str:
        """Of a value, or of a list's elements."""
        stored = self.field.element or self.field.type
        names = {"DOUBLE": "float", "FLOAT": "float", "BOOL": "bool", "VARCHAR": "str"}
        return self.time or ("int" if stored.startswith("INT") else names.get(stored, stored))

    def __str__(self) -> str:
        text = f"list[{self.kind}]" if self.field.element else self.kind
        return f"{text} | None" if self.field.nullable else text

    def checked(self, value: Any) -> Any:
        """A value as it will be read back, or a ValueError that says what is wrong with it."""
        if self._is_missing(value):
            if self.field.default is None and not self.field.nullable:
                raise ValueError(f"it needs a {self}; give one, or declare the field optional")
            return self.field.default
        if not self.field.element:
            return self._single(value)
        if not isinstance(value, list | tuple | np.ndarray):
            raise ValueError(f"{value!r:.60} is no list, and the field is a {self}")
        items, most = list(map(self._single, value)), int(self.field.params["max_capacity"])
        if len(items) > most:
            raise ValueError(f"its {len(items)} elements are more than {most}; shorten it")
        if self.kind == "str" and sum(len(i.encode()) for i in items) > LARGEST_VALUE_BYTES:
            raise ValueError(f"its texts take over {LARGEST_VALUE_BYTES} bytes; shorten it")
        return items

    def column(self, values: list[Any]) -> Array:
        """Checked values as they are stored."""
        return self.field.column(self.stored(values))

    def stored(self, values: list[Any]) -> list[Any]:
        return self._each(values, _microseconds)

    def values(self, column: Array) -> list[Any]:
        def restored(count: int) -> date:
            moment = _EPOCH + count * _MICROSECOND
            return moment.date() if self.time == "date" else moment

        return self._each(column.tolist(), restored)

    def bound(self, key: Key, value: Any) -> Any:
        """A filter's value as it compares with what is stored. An empty list asks for a list."""
        if self.kind == "JSON":
            if not key.path and value != []:
                raise ValueError(f'{key.name} is JSON; name a key, as in {key.name}["key"]')
            return undeclared(key, value)
        # A path leads only into a list, by one position.
        is_list = bool(self.field.element) and not key.path
        is_element = bool(self.field.element) and list(map(type, key.path)) == [int]
        if is_list != (value == []) or (key.path and not is_element):
            raise ValueError(f"{key.name} is a {self}, which this test does not suit")
        if is_list:
            return value
        if self.time:
            return _microseconds(_moment(value))
        if self.kind in ("int", "float") and type(value) in (int, float):
            is_single = "FLOAT" in (self.field.type, self.field.element) and abs(value) < 3e38
            return float(np.float32(value)) if is_single else value
        if self.kind != type(value).__name__ and self.kind in _STORED:
            raise ValueError(f"{key.name} is a {self}, and {value!r:.60} is not")
        return undeclared(key, value)

    def _each(self, values: list[Any], convert: Any) -> list[Any]:
        if not self.time:
            return values
        if self.field.element:
            return [items and list(map(convert, items)) for items in values]
        return [None if value is None else convert(value) for value in values]

    def _is_missing(self, value: Any) -> bool:
        """Data frames write NaN, NaT or NA for None."""
        if value is None or type(value).__name__ in ("NaTType", "NAType"):
            return True
        return isinstance(value, float | np.floating | np.datetime64) and bool(value != value)

    def _single(self, value: Any) -> Any:
        kind, stored = self.kind, self.field.element or self.field.type
        if self.time:
            moment = _moment(value)
            if kind == "date" and moment.time() != datetime.min.time():
                raise ValueError(f"{value} has a time of day; drop it, or declare a datetime")
            return moment.date() if kind == "date" else moment
        value = value.item() if isinstance(value, np.generic) else value
        if kind == "JSON" and isinstance(value, Mapping):
            return as_metadata([{"value": value}], 1)[0]["value"]
        if isinstance(value, str) and kind not in ("int", "float", "bool", "JSON"):
            longest = int(self.field.params.get("max_length", LONGEST_TEXT))
            if not is_unicode(value) or "\0" in value or len(value.encode()) > longest:
                raise ValueError(f"it takes valid text of up to {longest} bytes, without a NUL")
            return str(value)
        if kind == "bool" and type(value) is bool:
            return value
        # A data frame holds whole numbers as floats once one of them is missing.
        if kind == "int" and self.field.nullable and type(value) is float and value.is_integer():
            value = int(value)
        if kind == "int" and type(value) is int:
            limits = np.iinfo(NUMBER_TYPES[stored])
            if not limits.min <= value <= limits.max:
                raise ValueError(f"{value} does not fit into {limits.bits} bits")
            return value
        if kind == "float" and type(value) in (int, float):
            if math.isnan(value) or abs(value) > float(np.finfo(NUMBER_TYPES[stored]).max):
                raise ValueError(f"{value} is not a finite number of that size")
            return float(NUMBER_TYPES[stored](value))
        raise ValueError(f"{value!r:.60} is a {type(value).__name__}, and the field is a {self}")


def declare(fields: Any) -> list[Scalar]:
    """From ``{name: type}``, where a type may be spelt as text or be a ``FieldSchema``."""
    if isinstance(fields, list | tuple) and all(map(declared_field, fields)):
        by_name = {schema.name: schema for schema in fields}
        if len(by_name) < len(fields):
            raise InvalidInputError("two of the fields have one name; rename one")
        fields = by_name
    if not isinstance(fields, Mapping | None):
        raise InvalidInputError('fields maps names to types, such as {"price": float}')
    return [_declared(name, kind) for name, kind in (fields or {}).items()]


def _declared(name: Any, kind: Any) -> Scalar:
    is_word = isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w{0,254}", name, re.ASCII)
    if not is_word or is_reserved_key(name) or name.lower() in _FILTER_WORDS:
        raise InvalidInputError(
            f"{name!r} cannot name a field: use letters, digits and underscores, and no word "
            "that is reserved, such as id, point or not"
        )
    if given := declared_field(kind):
        if given.name != name:
            raise InvalidInputError(f"the field {name!r} has the schema of {given.name!r}")
        if given.primary or (given.element or given.type) not in (*NUMBER_TYPES, "VARCHAR", "JSON"):
            raise InvalidInputError(
                f"the field {name!r} must hold numbers, booleans, text, arrays or JSON, and be no "
                "primary key; ids and vectors are the library's"
            )
        limits = _limits(given.element or given.type, is_list=bool(given.element))
        return Scalar(given.model_copy(update={"params": limits | given.params}))
    parts = _SPELLING.fullmatch(_spelt(kind).replace(" ", ""))
    if not parts:
        raise InvalidInputError(
            f"the field {name!r} cannot be a {kind!r}; use int, float, bool, str, datetime or "
            "date, a list of one such as list[str], either with | None, or a FieldSchema"
        )
    is_list, stored = bool(parts[1]), _STORED[parts[2]]
    field = Field(
        name=name,
        type="ARRAY" if is_list else stored,
        element=stored if is_list else None,
        params=_limits(stored, is_list=is_list),
        nullable=bool(parts[3]),
    )
    return Scalar(field, typing.cast(TimeType, parts[2]) if "date" in parts[2] else None)


def _limits(stored: str, *, is_list: bool) -> dict[str, str]:
    text = {"max_length": str(LONGEST_TEXT)} if stored == "VARCHAR" else {}
    return text | ({"max_capacity": str(_LONGEST_LIST)} if is_list else {})


def _spelt(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return "|".join(sorted(map(_spelt, arguments), key="None".__eq__))
    if origin is list:
        return f"list[{','.join(map(_spelt, arguments))}]"
    if kind in (int, float, bool, str, datetime, date, types.NoneType):
        return str(kind.__name__).removesuffix("Type")
    return kind if isinstance(kind, str) else ""


def _moment(value: Any) -> datetime:
    """In UTC, which a time without a zone is taken to be in."""
    given = value
    if isinstance(value, np.datetime64):
        value = value.astype("M8[us]").item() if value == value.astype("M8[us]") else None
    elif isinstance(value, str):
        try:
            value = datetime.fromisoformat(value)
        except ValueError:
            raise ValueError(f"{value!r:.60} is no date; write it as 2026-01-31T09:30Z") from None
    if value is None or getattr(value, "nanosecond", None):
        raise ValueError(f"{given} is finer than a microsecond; round it")
    if not isinstance(value, date):
        raise ValueError(f"{given!r:.60} is a {type(given).__name__}, and the field holds dates")
    clock = value.timetz() if isinstance(value, datetime) else datetime.min.time()
    moment = datetime.combine(date(value.year, value.month, value.day), clock)
    try:
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except OverflowError:
        raise ValueError(f"{given} is outside the years 1 to 9999 in UTC") from None


def _microseconds(value: date) -> int:
    return (_moment(value) - _EPOCH) // _MICROSECOND
