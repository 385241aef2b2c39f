"""Ids and metadata as users pass them, checked and turned into what JSON and Milvus can hold."""

import json
import math
import secrets
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.errors import DuplicateIdError, InvalidInputError
from manifold_milvus.manifolds import Manifold

ID, POINT = "id", "point"
# Fields, string ids, partitions and collections that start with this belong to the library.
RESERVED_PREFIX = "_mm_"
# The integer ids below this hold a collection's spec.
LOWEST_INT_ID = -(2**63) + 2**16
LOWEST_GENERATED_ID = 2**61
LONGEST_ID_BYTES = 512
LARGEST_METADATA_BYTES = 65_536

IdType = Literal["int", "str"]
# Columns by name, a DataFrame, or one dict a row.
Metadata = Any


def as_id_type(value: Any) -> IdType:
    name = str(getattr(value, "__name__", getattr(value, "name", value))).lower()
    if name in ("int", "int64"):
        return "int"
    if name in ("str", "string", "varchar"):
        return "str"
    raise InvalidInputError(f"id_type must be int or str, not {value!r}")


def id_array(ids: Iterable[Any], id_type: IdType) -> Array:
    return np.fromiter(ids, np.int64 if id_type == "int" else object)


def reusable(values: Any) -> Any:
    """A call may be repeated, and must not find its generator spent."""
    return list(values) if isinstance(values, Iterator) else values


def is_reserved(id_: int | str) -> bool:
    return id_ < LOWEST_INT_ID if isinstance(id_, int) else id_.startswith(RESERVED_PREFIX)


def as_ids(ids: Any, id_type: IdType | None = None) -> Array:
    """One id or many as an array. Without ``id_type``, the first id sets it."""
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        ids = [ids]
    values = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    id_type = id_type or ("str" if values and isinstance(values[0], str) else "int")
    find_problem = _int_id_problem if id_type == "int" else _str_id_problem
    for row, value in enumerate(values):
        if problem := find_problem(value):
            raise InvalidInputError(f"row {row} has the id {value!r:.80}, which {problem}")
    return id_array(values, id_type)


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
    if "\0" in value or not _is_unicode(value):
        return "holds a NUL or a lone surrogate; remove it"
    if len(value.encode()) > LONGEST_ID_BYTES:
        return f"is longer than {LONGEST_ID_BYTES} bytes; shorten it"
    return None


def _is_unicode(text: str) -> bool:
    return text.isascii() or text.encode(errors="ignore").decode() == text


def distinct(ids: Array, count: int) -> Array:
    """``ids``, if there is one for each of ``count`` points and none repeats."""
    if len(ids) != count:
        raise InvalidInputError(f"there are {len(ids)} ids for {count} points")
    first_rows: dict[Any, int] = {}
    for row, id_ in enumerate(ids.tolist()):
        if (first := first_rows.setdefault(id_, row)) != row:
            raise DuplicateIdError(f"rows {first} and {row} share the id {id_!r}; keep one of them")
    return ids


def new_ids(count: int, id_type: IdType) -> Array:
    """Random ids, far above those that people count out, so that writers need not confer."""
    if id_type == "str":
        return id_array((uuid.uuid4().hex for _ in range(count)), "str")
    return LOWEST_GENERATED_ID + secrets.randbits(62) + np.arange(count)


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
    if not isinstance(key, str) or not _is_unicode(key):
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
        if not _is_unicode(value):
            raise ValueError("the text holds a lone surrogate; remove it")
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {_plain_key(key): _plain(item) for key, item in value.items()}
    raise ValueError(f"JSON cannot hold a {type(value).__name__}; convert it to text or a number")


@dataclass(frozen=True)
class Batch:
    """Rows that are valid throughout, ready to be written."""

    points: Array
    ids: Array
    metadata: Sequence[dict[str, Any]]

    @classmethod
    def of(
        cls, manifold: Manifold, id_type: IdType, data: Any, ids: Any, metadata: Metadata
    ) -> tuple[Self, bool]:
        """The batch, and whether its ids were given. ``data`` is points or Milvus-style rows."""
        rows = [data] if isinstance(data, Mapping) else data
        if isinstance(rows, list | tuple) and rows and isinstance(rows[0], Mapping):
            if metadata is not None or (ids is not None and ID in rows[0]):
                raise InvalidInputError(
                    "rows carry their own ids and metadata; pass them only once"
                )
            data, row_ids, metadata = _split_rows(rows)
            ids = ids if row_ids is None else row_ids
        points = manifold.validate(data)
        count = len(points)
        keys = new_ids(count, id_type) if ids is None else distinct(as_ids(ids, id_type), count)
        return cls(points, keys, as_metadata(metadata, count)), ids is not None

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Array) -> Self:
        return type(self)(self.points[rows], self.ids[rows], [self.metadata[row] for row in rows])


def _split_rows(rows: Sequence[Any]) -> tuple[list[Any], list[Any] | None, list[dict[str, Any]]]:
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping) or POINT not in row:
            raise InvalidInputError(
                f'row {index} has no "{POINT}"; each row is a dict with that key'
            )
        if (ID in row) != (ID in rows[0]):
            raise InvalidInputError(
                f'only one of rows 0 and {index} has an "{ID}"; give all or none'
            )
    rest = [{key: value for key, value in row.items() if key not in (ID, POINT)} for row in rows]
    return [row[POINT] for row in rows], [row[ID] for row in rows] if ID in rows[0] else None, rest


@dataclass(frozen=True)
class Projection:
    """What ``output_fields`` asks for. ``keys`` is None for all metadata."""

    point: bool = False
    keys: tuple[str, ...] | None = ()

    @classmethod
    def of(cls, output_fields: Sequence[str] | None) -> Self:
        fields = [output_fields] if isinstance(output_fields, str) else list(output_fields or ())
        if "*" in fields:
            return cls(point=True, keys=None)
        return cls(POINT in fields, tuple(name for name in fields if name not in (ID, POINT)))

    def __bool__(self) -> bool:
        return self.point or self.metadata

    @property
    def metadata(self) -> bool:
        return self.keys != ()

    def select(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """The wanted keys, as a copy: one row may be a hit of several queries."""
        keys = metadata if self.keys is None else [key for key in self.keys if key in metadata]
        return {key: deepcopy(metadata[key]) for key in keys}
