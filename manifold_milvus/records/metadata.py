"""Metadata as users pass it, turned into what JSON and Milvus can hold."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from manifold_milvus.errors import InvalidInputError
from manifold_milvus.records.ids import ID, POINT, RESERVED_PREFIX, is_unicode

LARGEST_METADATA_BYTES = 65_536
# Columns by name, a DataFrame, or one dict a row.
Metadata = Any


def as_metadata(metadata: Metadata, count: int) -> list[dict[str, Any]]:
    """One dict of plain JSON values for each of ``count`` points."""
    if metadata is None:
        return [{}] * count
    rows = _transpose(metadata, count) if hasattr(metadata, "items") else list(metadata)
    if len(rows) != count:
        raise InvalidInputError(f"there are {len(rows)} metadata rows for {count} points")
    return [_plain_row(row, index) for index, row in enumerate(rows)]


def _transpose(columns: Any, count: int) -> list[dict[Any, Any]]:
    rows: list[dict[Any, Any]] = [{} for _ in range(count)]
    for name, column in columns.items():
        # tolist() would turn NumPy's dates into integers.
        as_list = hasattr(column, "tolist") and column.dtype.kind not in "mM"
        values = column.tolist() if as_list else column
        if isinstance(values, str | Mapping) or not hasattr(values, "__len__"):
            raise InvalidInputError(
                f"the metadata column {name!r} needs one value a point, "
                f"such as [{values!r}] * {count}"
            )
        if len(values) != count:
            raise InvalidInputError(
                f"the metadata column {name!r} has {len(values)} values for {count} points"
            )
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return rows


def _plain_row(row: Any, index: int) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise InvalidInputError(
            f"row {index} of the metadata is a {type(row).__name__}, not a dict"
        )
    plain, may_be_large = {}, len(row) > 64
    for key, value in row.items():
        try:
            if _plain_key(key) in (ID, POINT, "$meta") or key.startswith(RESERVED_PREFIX):
                raise ValueError("that name is reserved; rename it")
            plain[key] = value = _plain(value)
        except ValueError as error:
            raise InvalidInputError(f"row {index} has the metadata {key!r}: {error}") from None
        may_be_large |= len(key) > 64 or isinstance(value, list | dict)
        may_be_large |= isinstance(value, str) and len(value) > 64
    if may_be_large:
        size = len(json.dumps(plain, ensure_ascii=False, separators=(",", ":")).encode())
        if size > LARGEST_METADATA_BYTES:
            raise InvalidInputError(
                f"row {index} has {size} bytes of metadata, and Milvus holds "
                f"{LARGEST_METADATA_BYTES}; store large values elsewhere"
            )
    return plain


def _plain_key(key: Any) -> str:
    if not isinstance(key, str) or not is_unicode(key):
        raise ValueError(f"the key {key!r} is not valid text; rename it")
    return key


def _plain(value: Any) -> Any:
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
                f"JSON cannot hold {value}; use None for a missing value, as "
                "frame.astype(object).where(frame.notna(), None) does"
            )
        return value
    if isinstance(value, str):
        if not is_unicode(value):
            raise ValueError("the text holds a lone surrogate; remove it")
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {_plain_key(key): _plain(item) for key, item in value.items()}
    raise ValueError(f"JSON cannot hold a {type(value).__name__}; convert it to text or a number")
