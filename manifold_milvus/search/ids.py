"""Ids, and the names that the library keeps for itself."""

import re
import secrets
import sys
import uuid
from collections.abc import Iterable, Mapping, Sequence
from operator import length_hint
from typing import Any, Literal

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.errors import DuplicateIdError, InvalidInputError

ID, POINT = "id", "point"
# Fields, string ids, partitions and collections that start with this belong to the library.
RESERVED_PREFIX = "_mm_"
# The integer ids below this are kept for the library.
LOWEST_INT_ID = -(2**63) + 2**16
# A server's queries use this key as a mark of their own, and never return its row.
LARGEST_ID = 2**63 - 1
LOWEST_GENERATED_ID = 2**61
LONGEST_ID_BYTES = 512
# As a list, so many take gigabytes. A range or an iterator can stand for far more.
TOO_MANY_VALUES = 10**8
# An integer as a program writes it. With a leading zero it is a code, and stays text.
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,18}")

IdType = Literal["int", "str"]


def as_id_type(value: Any) -> IdType:
    name = str(getattr(value, "__name__", getattr(value, "name", value))).lower()
    if name in ("int", "int64"):
        return "int"
    if name in ("str", "string", "varchar"):
        return "str"
    raise InvalidInputError(f"id_type must be int or str, not {value!r}")


def id_array(ids: Iterable[Any], id_type: IdType) -> Array:
    return np.fromiter(ids, np.int64 if id_type == "int" else object)


def listed(values: Iterable[Any]) -> list[Any]:
    """The plain values of a sequence, an iterator, or a column of NumPy, pandas or Arrow."""
    try:
        count = length_hint(values)
    except OverflowError:
        count = sys.maxsize
    if count >= TOO_MANY_VALUES:
        raise InvalidInputError(
            f"a call takes fewer than {TOO_MANY_VALUES:,} ids or rows; split it, or name a span of "
            'stored ids with a filter such as "0 <= id < 1000"'
        )
    if hasattr(values, "to_pylist"):
        return list(values.to_pylist())
    return list(values.tolist() if hasattr(values, "tolist") else values)


def require_order(values: Any, what: str = "the ids") -> None:
    """For values that are matched with points or queries by position."""
    if isinstance(values, set | frozenset) and len(values) > 1:
        raise InvalidInputError(f"a set has no order; pass {what} as a list")


def as_ids(ids: Any, id_type: IdType | None = None) -> Array:
    """One id or many as an array. Without ``id_type``, the first id sets it."""
    if isinstance(ids, Mapping) or hasattr(ids, "columns"):
        raise InvalidInputError(f"ids are one id or a list of them, not a {type(ids).__name__}")
    if isinstance(ids, str | bytes) or not np.iterable(ids):
        ids = [ids.tolist() if hasattr(ids, "tolist") else ids]
    is_whole = type(ids) is np.ndarray and ids.ndim == 1 and ids.dtype.kind == "i"
    if is_whole and id_type != "str" and ids.min(initial=0) >= LOWEST_INT_ID:
        return np.array(ids, np.int64)
    values = [value.item() if isinstance(value, np.generic) else value for value in listed(ids)]
    id_type = id_type or ("str" if values and isinstance(values[0], str) else "int")
    find_problem = _int_id_problem if id_type == "int" else _str_id_problem
    for row, value in enumerate(values):
        if isinstance(value, bool):
            raise InvalidInputError(
                f"row {row} has the id {value}; in place of a mask, pass the ids that it selects"
            )
        if problem := find_problem(value):
            raise InvalidInputError(f"row {row} has the id {value!r:.80}, which {problem}")
    return id_array(values, id_type)


def is_whole(id_: Any) -> bool:
    """Whether a value is an integer, or the plain text of one within 64 bits. "007" is text."""
    if isinstance(id_, str):
        return _WHOLE.fullmatch(id_) is not None and abs(int(id_)) < 2**63
    return type(id_) is int


def converted(ids: Sequence[Any], id_type: IdType) -> list[Any]:
    """Ids from a file or a command line, where 17 and "17" are one."""
    convert = int if id_type == "int" else str
    return [convert(id_) if is_whole(id_) else id_ for id_ in ids]


def ids_of_hits(given: Any, key: str) -> Any:
    """A list of hits as their ids, which pymilvus files under the name of the primary ``key``."""
    require_order(given)
    if not isinstance(given, list):
        return given
    return [hit.get(key, hit.get(ID)) if hasattr(hit, "get") else hit for hit in given]


def _int_id_problem(value: Any) -> str | None:
    if type(value) is not int:
        return "is not an integer; for text ids, create the collection with id_type=str"
    if not LOWEST_INT_ID <= value < 2**63:
        return "is outside −2⁶³ + 2¹⁶ to 2⁶³ − 1; use id_type=str"
    return None


def _str_id_problem(value: Any) -> str | None:
    if not isinstance(value, str):
        return "is not a string, and this collection has id_type=str"
    if value.startswith(RESERVED_PREFIX):
        return f"starts with the reserved {RESERVED_PREFIX!r}; rename it"
    if "\0" in value or not is_unicode(value):
        return "holds a NUL or a lone surrogate; remove it"
    if len(value.encode()) > LONGEST_ID_BYTES:
        return f"is longer than {LONGEST_ID_BYTES} bytes; shorten it"
    return None


def is_unicode(text: str) -> bool:
    return text.isascii() or text.encode(errors="ignore").decode() == text


def distinct(ids: Array, count: int) -> Array:
    """``ids``, if there is one for each of ``count`` points and none repeats."""
    if len(ids) != count:
        raise InvalidInputError(f"there are {len(ids)} ids for {count} points")
    first_rows: dict[Any, int] = {}
    for row, id_ in enumerate(ids.tolist()):
        first = first_rows.setdefault(id_, row)
        if first != row:
            raise DuplicateIdError(f"rows {first} and {row} share the id {id_!r}; keep one of them")
    return ids


def new_ids(count: int, id_type: IdType) -> Array:
    """Random ids, far above those that people count out, so that writers need not confer."""
    if id_type == "str":
        return id_array((uuid.uuid4().hex for _ in range(count)), "str")
    return LOWEST_GENERATED_ID + secrets.randbits(62) + np.arange(count)
