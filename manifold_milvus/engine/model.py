"""What goes into an engine and comes out of it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from manifold_milvus.arrays import Array, FrozenModel
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.filters import EVERYTHING, Filter, Key, all_of, tree

DEFAULT_PARTITION = "_default"
# The column of the dynamic field: one dict a row.
METADATA = "$meta"
LARGEST_VALUE_BYTES = 65_536
# A quarter of the 64 MB that a server accepts, which also keeps each side's buffers small.
MESSAGE_BYTES = 16 * 2**20
MOST_ROWS = 16_384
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
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def requests_for(sizes: Array) -> list[Array]:
    """Row numbers in runs that each fit into one message, given each row's bytes."""
    if not len(sizes):
        return []
    messages = np.cumsum(sizes) // MESSAGE_BYTES
    return np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(messages)) + 1)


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


class Replicas(NamedTuple):
    number: int = 1
    resource_groups: tuple[str, ...] = ()


class Grant(NamedTuple):
    role: str
    privilege: str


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

    def row_bytes(self, names: Sequence[str]) -> int:
        return sum(self.by_name[name].most_bytes for name in {self.key.name, *names})

    def empty(self, names: Sequence[str]) -> Columns:
        return {name: self.by_name[name].column([]) for name in (self.key.name, *names)}

    def values(self, key: Key, read: Callable[[Field], Array]) -> list[Any]:
        """A filter's key in each row, given a way to ``read`` a field's column."""
        field = self.field_of(key)
        values = read(field).tolist()
        if field.name != key.name:
            values = [row.get(key.name) for row in values]
        return list(map(key.within, values) if key.path else values)

    def passing(self, filter: Filter, rows: Columns) -> Array:
        """Which rows pass, by our own evaluator. They hold the fields that the filter names."""

        def values(key: Key) -> list[Any]:
            return self.values(key, lambda field: rows[field.name])

        count = len(rows[self.key.name])
        return tree.passing(filter, count, lambda test: tree.mask_of(test, values))

    def field_of(self, key: Key) -> Field:
        if key.name not in self.by_name and not self.dynamic:
            raise InvalidInputError(f"the filter names {key.name!r}, which is no field")
        return self.by_name.get(key.name, DYNAMIC_FIELD)

    def with_lengths(self, lengths: Mapping[str, int]) -> Self:
        """Knowing that some texts are shorter than declared lets a reply hold more rows."""
        fields = (
            Field.of(found.name, found.type, max_length=lengths[found.name])
            if found.name in lengths
            else found
            for found in self.fields
        )
        return replace(self, fields=tuple(fields))


@dataclass(frozen=True)
class Scope:
    """The rows of a collection that pass ``filter``.

    A server refuses to read named ``partitions`` that are released, and passes over unnamed ones.
    """

    collection: Description
    filter: Filter = EVERYTHING
    partitions: tuple[str, ...] = ()

    def where(self, *conditions: Filter) -> Self:
        # The user's filter stays last, where a server wants any random_sample.
        return replace(self, filter=all_of(*conditions, self.filter))


@dataclass(frozen=True)
class VectorQuery:
    """The ``count`` best rows for each of ``vectors``, with the key and ``fields``."""

    index: IndexInfo
    vectors: Array
    count: int
    params: Mapping[str, Any]
    fields: Sequence[str] = ()


@dataclass(frozen=True)
class Hits:
    """The hits of all queries end to end, best first. A score is L2 squared or inner product."""

    counts: Array
    scores: Array
    columns: Columns

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([part.counts for part in parts]),
            np.concatenate([part.scores for part in parts]),
            joined([part.columns for part in parts]),
        )
