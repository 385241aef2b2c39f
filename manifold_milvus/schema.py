"""A collection's fields and indexes, and its rows as columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from manifold_milvus.arrays import Array, FrozenModel
from manifold_milvus.errors import InvalidInputError

DEFAULT_PARTITION = "_default"
# The column of the dynamic field: one dict a row.
METADATA = "$meta"
# Among the names of a read: every field but the vectors. A server leaves out of this the fields
# that are not loaded, while it refuses a read that names one.
ALL_FIELDS = "*"
LARGEST_VALUE_BYTES = 65_536
# On a collection that was made by a server which misplaces upserts. It outlasts an upgrade.
MISPLACED_PROPERTY = "manifold_milvus.misplaced"
# The engine writes these itself, and a server refuses its own at creation.
_ENGINE_PROPERTIES = (
    "max_field_id",
    "namespace.",
    "dynamicfield.enabled",
    "cipher.ez",
    "cipher.key",
    MISPLACED_PROPERTY,
)
NUMBER_TYPES: dict[str, type] = {
    "BOOL": np.bool_,
    "INT8": np.int8,
    "INT16": np.int16,
    "INT32": np.int32,
    "INT64": np.int64,
    "FLOAT": np.float32,
    "DOUBLE": np.float64,
}

DENSE_TYPES = ("FLOAT_VECTOR", "FLOAT16_VECTOR", "BFLOAT16_VECTOR")

# One array a field, with a row of each for each row. Text, lists, JSON and None are objects.
Columns = dict[str, Array]


def objects(values: Collection[Any]) -> Array:
    return np.fromiter(values, object, len(values))


def take(columns: Columns, rows: Array | slice) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def joined(parts: Sequence[Columns]) -> Columns:
    # An empty part may have columns that a server has left out of the others.
    parts = [part for part in parts if any(map(len, part.values()))] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def settable(properties: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in properties.items() if not k.startswith(_ENGINE_PROPERTIES)}


class Field(FrozenModel):
    """``type`` and ``element`` are names of pymilvus's ``DataType``."""

    name: str
    type: str
    element: str | None = None
    params: dict[str, str] = {}  # noqa: RUF012
    primary: bool = False
    partition_key: bool = False
    clustering_key: bool = False
    nullable: bool = False
    default: bool | int | float | str | None = None
    description: str = ""

    @classmethod
    def of(cls, name: str, type: str, **params: int) -> Self:
        return cls(name=name, type=type, params={key: str(n) for key, n in params.items()})

    @property
    def is_vector(self) -> bool:
        return "VECTOR" in self.type

    @property
    def dim(self) -> int:
        return int(self.params.get("dim", 0))

    @cached_property
    def most_bytes(self) -> int:
        """What a value can take in a message."""
        if self.type in NUMBER_TYPES:
            return 10
        if self.element in NUMBER_TYPES:
            return 8 + 10 * int(self.params.get("max_capacity", 4096))
        if self.type == "VARCHAR":
            return 4 + int(self.params.get("max_length", LARGEST_VALUE_BYTES))
        return 4 * self.dim or LARGEST_VALUE_BYTES

    def column(self, values: Any) -> Array:
        """Values in the array that ``Columns`` holds for this field."""
        if self.type in DENSE_TYPES:
            return np.asarray(values, np.float32).reshape(-1, self.dim)
        if self.type in NUMBER_TYPES and not self.nullable:
            return np.asarray(values, NUMBER_TYPES[self.type])
        return objects(values)


DYNAMIC_FIELD = Field(name=METADATA, type="JSON")


class IndexInfo(FrozenModel):
    field: str
    type: str
    metric: str | None = None
    params: dict[str, Any] = {}  # noqa: RUF012
    name: str = ""


@dataclass(frozen=True)
class Description:
    """A collection. Requests go to its ``name``, never to an alias, which may move."""

    name: str
    fields: tuple[Field, ...]
    id: int = 0
    dynamic: bool = False
    properties: Mapping[str, str] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    shards: int = 1
    partition_count: int = 1
    consistency: str = "Session"
    functions: tuple[str, ...] = ()

    @cached_property
    def key(self) -> Field:
        return next(found for found in self.fields if found.primary)

    @cached_property
    def by_name(self) -> dict[str, Field]:
        dynamic = (DYNAMIC_FIELD,) if self.dynamic else ()
        return {found.name: found for found in self.fields + dynamic}

    @cached_property
    def partition_key(self) -> str | None:
        return next((found.name for found in self.fields if found.partition_key), None)

    def with_key(self, names: Sequence[str]) -> list[str]:
        """The columns that a read of ``names`` gives."""
        if ALL_FIELDS in names:
            scalars = [name for name, found in self.by_name.items() if not found.is_vector]
            names = [*(name for name in names if name != ALL_FIELDS), *scalars]
        return list(dict.fromkeys([self.key.name, *names]))

    def row_bytes(self, names: Sequence[str]) -> int:
        sent = self.by_name if ALL_FIELDS in names else self.with_key(names)
        return sum(self.by_name[name].most_bytes for name in sent)

    def empty(self, names: Sequence[str]) -> Columns:
        return {name: self.by_name[name].column([]) for name in self.with_key(names)}

    def field_of(self, name: str) -> Field:
        """The field that holds a filter's key."""
        if name not in self.by_name and not self.dynamic:
            raise InvalidInputError(f"the filter names {name!r}, which is no field")
        return self.by_name.get(name, DYNAMIC_FIELD)
