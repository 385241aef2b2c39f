"""Which rows pass a filter, by our own evaluator."""

from collections.abc import Callable
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.filters.tree import (
    OPERATORS,
    All,
    AnyOf,
    Compare,
    CompareKeys,
    Filter,
    Key,
    Member,
    Native,
    Test,
    keys_of,
)
from manifold_milvus.schema import Columns, Description, Field


class Column:
    """A key's value in each of some rows, ready for many tests."""

    def __init__(self, values: list[Any]) -> None:
        # To Python, 1 equals true. Lists and dicts each count as distinct.
        keys = [id(v) if isinstance(v, list | dict) else (type(v), v) for v in values]
        distinct = dict(zip(keys, values, strict=True))
        codes = {key: code for code, key in enumerate(distinct)}
        self._distinct = list(distinct.values())
        self._codes = np.fromiter(map(codes.__getitem__, keys), int, len(keys))
        # Numbers of one type, which NumPy compares exactly with one of the same.
        types = set(map(type, self._distinct))
        self._type = types.pop() if types in ({int}, {float}) else None
        numbers = np.array(values if self._type else [])
        # JSON may hold an integer of 2⁶³ or more, for which NumPy would round them all.
        self._numbers = numbers if self._type and numbers.dtype == self._type else None

    @property
    def values(self) -> list[Any]:
        return [self._distinct[code] for code in self._codes.tolist()]

    def passing(self, test: Test) -> Array:
        if self._numbers is not None:
            if isinstance(test, Compare) and self._is_exact(test.value):
                return np.asarray(OPERATORS[test.op](self._numbers, test.value))
            if isinstance(test, Member) and all(map(self._is_exact, test.values)):
                return np.isin(self._numbers, test.values, invert=test.negated)
        return np.asarray(mask_of(test, lambda _: self._distinct)[self._codes])

    def _is_exact(self, value: Any) -> bool:
        is_small_int = type(value) is int and abs(value) < 2**53
        return type(value) is self._type or is_small_int


def mask_by_columns(column_of: Callable[[Key], Column], test: Test) -> Array:
    """Which rows pass a test, given a way to get a key's column."""
    if isinstance(test, CompareKeys):
        return mask_of(test, lambda key: column_of(key).values)
    return column_of(test.key).passing(test)


def passing(filter: Filter, collection: Description, rows: Columns) -> Array:
    """A mask of some rows, which hold the fields that the filter names."""

    def values(key: Key) -> list[Any]:
        return values_of(key, collection, lambda field: rows[field.name])

    return combined(filter, len(rows[collection.key.name]), lambda test: mask_of(test, values))


def combined(filter: Filter, count: int, evaluate: Callable[[Test], Array]) -> Array:
    """A mask of ``count`` rows, given a way to get the mask of a single test."""
    if isinstance(filter, Native):
        raise TypeError("only an engine evaluates a native test")
    if not isinstance(filter, All | AnyOf):
        return evaluate(filter)
    combine = np.logical_and if isinstance(filter, All) else np.logical_or
    mask = np.full(count, isinstance(filter, All))
    for part in filter.parts:
        combine(mask, combined(part, count, evaluate), out=mask)
    return mask


def mask_of(test: Test, read: Callable[[Key], list[Any]]) -> Array:
    """Which rows pass a test, given a way to read a key's value in each."""
    return np.fromiter(map(test.holds, *map(read, keys_of(test))), bool)


def values_of(key: Key, collection: Description, read: Callable[[Field], Array]) -> list[Any]:
    """A key's value in each row, given a way to read a field's column."""
    field = collection.field_of(key.name)
    values = read(field).tolist()
    if field.name != key.name:
        values = [row.get(key.name) for row in values]
    return list(map(key.within, values) if key.path else values)
