"""Metadata as users pass it, turned into what JSON and Milvus can hold."""

import json
import math
from collections.abc import Callable, Mapping, Sized
from datetime import date
from typing import Any

import numpy as np

from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.ids import ID, POINT, RESERVED_PREFIX, is_unicode, listed, require_order

LARGEST_METADATA_BYTES = 65_536
# Columns by name, a DataFrame, an Arrow table, or one dict a row.
Metadata = Any
# For each declared field: gives a value in its plain form, or raises ValueError. None is missing.
Checks = Mapping[str, Callable[[Any], Any]]


def as_metadata(
    metadata: Metadata, count: int, declared: Checks | None = None
) -> list[dict[str, Any]]:
    """One dict for each of ``count`` points, of plain JSON values and declared fields."""
    if metadata is None and not declared:
        return [{}] * count
    rows = as_rows({} if metadata is None else metadata, count)
    return [_plain_row(row, index, declared or {}) for index, row in enumerate(rows)]


def as_rows(metadata: Metadata, count: int) -> list[Mapping[Any, Any]]:
    """One mapping for each of ``count`` points, with its values as they came."""
    if isinstance(metadata, str) or not np.iterable(metadata):
        raise InvalidInputError("metadata is columns by name, a DataFrame, or one dict a row")
    rows = _transpose(metadata, count) if hasattr(metadata, "items") else listed(metadata)
    if len(rows) != count:
        raise InvalidInputError(f"there are {len(rows)} metadata rows for {count} points")
    for index, row in enumerate(rows):
        if not isinstance(row, dict | Mapping):
            raise InvalidInputError(
                f"row {index} of the metadata is a {type(row).__name__}, not a dict"
            )
    return list(rows)


def _transpose(columns: Any, count: int) -> list[dict[Any, Any]]:
    rows: list[dict[Any, Any]] = [{} for _ in range(count)]
    for name, column in columns.items():
        if not is_column(column):
            raise InvalidInputError(
                f"the metadata column {name!r} needs one value a point, "
                f"such as [{column!r}] * {count}"
            )
        values = column_values(column, f"the metadata column {name!r}")
        if len(values) != count:
            raise InvalidInputError(
                f"the metadata column {name!r} has {len(values)} values for {count} points"
            )
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return rows


def is_column(given: Any) -> bool:
    is_one_value = isinstance(given, str | bytes | Mapping)
    return not is_one_value and isinstance(given, Sized) and np.iterable(given)


def column_values(column: Any, what: str) -> list[Any]:
    require_order(column, what)
    is_of_times = isinstance(column, np.ndarray) and column.dtype.kind in "mM"
    values = list(column) if is_of_times else listed(column)  # tolist() would make them integers
    if hasattr(column, "isna"):  # pandas writes NaN, NaT or NA for None
        return [None if gap else value for value, gap in zip(values, column.isna(), strict=True)]
    return values


def _plain_row(row: Mapping[Any, Any], index: int, declared: Checks) -> dict[str, Any]:
    plain, fields, may_be_large = {}, {}, len(row) > 64
    if declared:  # a field that is left out is checked too
        row = dict.fromkeys(declared) | dict(row)
    for key, value in row.items():
        try:
            if key in declared:
                fields[key] = declared[key](value)
                continue
            if is_reserved_key(_plain_key(key)):
                raise ValueError("that name is reserved; rename it")
            plain[key] = value = plain_json(value)
        except ValueError as error:
            raise InvalidInputError(f"row {index} has the metadata {key!r}: {error}") from None
        except RecursionError:
            raise InvalidInputError(f"row {index} nests {key!r} too deeply; flatten it") from None
        may_be_large |= len(key) > 64 or isinstance(value, list | dict)
        may_be_large |= isinstance(value, str) and len(value) > 64
    if may_be_large:
        size = len(json.dumps(plain, ensure_ascii=False, separators=(",", ":")).encode())
        if size > LARGEST_METADATA_BYTES:
            raise InvalidInputError(
                f"row {index} has {size} bytes of metadata, and Milvus holds "
                f"{LARGEST_METADATA_BYTES}; store large values elsewhere"
            )
    return fields | plain


def is_reserved_key(key: str) -> bool:
    return key in (ID, POINT, "$meta") or key.startswith(RESERVED_PREFIX)


def _plain_key(key: Any) -> str:
    if not isinstance(key, str) or not is_unicode(key):
        raise ValueError(f"the key {key!r} is not valid text; rename it")
    return key


def plain_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind not in "mM":
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"{value} does not fit into 64 bits; store it as text")
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(
                f"JSON cannot hold {value}; use None for a missing value, or pass a DataFrame"
            )
        return value
    if isinstance(value, str):
        if not is_unicode(value):
            raise ValueError("the text holds a lone surrogate; remove it")
        return value
    if isinstance(value, list | tuple):
        return [plain_json(item) for item in value]
    if isinstance(value, Mapping):
        return {_plain_key(key): plain_json(item) for key, item in value.items()}
    remedy = "convert it to text or a number"
    if isinstance(value, date | np.datetime64):
        remedy = (
            "declare the key as a datetime in create_collection(fields=), or convert it to text"
        )
    raise ValueError(f"JSON cannot hold a {type(value).__name__}; {remedy}")
