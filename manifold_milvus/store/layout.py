"""The fields of a collection, and rows to and from them. See docs/format.md."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Any, Self

import numpy as np

from manifold_milvus.arrays import Array, Id, digests, spans
from manifold_milvus.errors import InvalidInputError, SpecError
from manifold_milvus.filters.parsing import undeclared
from manifold_milvus.filters.tree import Key
from manifold_milvus.manifolds import Manifold
from manifold_milvus.schema import METADATA, Columns, Description, Field, objects
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.ids import (
    ID,
    LONGEST_ID_BYTES,
    POINT,
    RESERVED_PREFIX,
    IdType,
    as_id_type,
)
from manifold_milvus.search.projection import Projection, Record
from manifold_milvus.store import codec
from manifold_milvus.store.fields import Scalar
from manifold_milvus.store.spec import Spec
from manifold_milvus.store.versions import UNKNOWN

PARTITION = f"{RESERVED_PREFIX}partition"
STAMP = f"{RESERVED_PREFIX}stamp"
BUCKETS = f"{RESERVED_PREFIX}buckets"
# 43 of a server's 64 fields: SPD(723), HPD(512) or Grassmann(16384, 16).
LARGEST_POINT = 2**18

_VECTOR_FIELD = re.compile(rf"{RESERVED_PREFIX}vector_([0-9a-f]{{16}})")
_POINT_PREFIX = f"{RESERVED_PREFIX}point_"


def stored_width(manifold: Manifold) -> int:
    """How many doubles a point takes, or an error if that is too many."""
    width = numbers = int(np.prod(manifold.point_shape, dtype=float))
    if numbers <= 2 * LARGEST_POINT:
        width = manifold.pack(np.zeros((1, *manifold.point_shape), manifold.dtype)).shape[1]
    if width > LARGEST_POINT:
        raise InvalidInputError(
            f"a point of {manifold!r} takes more than the {LARGEST_POINT} numbers that a row "
            "holds; reduce its dimension first"
        )
    return width


def padded_dim(dim: int) -> int:
    """A server scans vectors up to twice as fast when they fill whole SIMD registers."""
    return 4 * ceil(dim / 4)


def id_field(id_type: IdType) -> Field:
    if id_type == "int":
        return Field(name=ID, type="INT64", primary=True)
    return Field.of(ID, "VARCHAR", max_length=LONGEST_ID_BYTES).replaced(primary=True)


@dataclass(frozen=True)
class Fields:
    """What the schema alone tells, which is enough to read points when the spec is damaged.

    Names carry the spec's checksum, so a client with an outdated pole fails instead of mixing it
    with new vectors.
    """

    checksum: str
    id_type: IdType
    point_count: int
    # The rows of format 1 and of other people's collections have none.
    has_stamps: bool = True

    @classmethod
    def found_in(cls, description: Description) -> Self | None:
        names = description.by_name
        for name in names:
            if match := _VECTOR_FIELD.fullmatch(name):
                point_count = sum(name.startswith(_POINT_PREFIX) for name in names)
                return cls(match[1], as_id_type(description.key.type), point_count, STAMP in names)
        return None

    @classmethod
    def for_spec(cls, spec: Spec, checksum: str) -> Self:
        width = stored_width(spec.adapter.manifold)
        return cls(checksum, spec.id_type, ceil(width / codec.DOUBLES_PER_FIELD))

    @property
    def vector(self) -> str:
        return f"{RESERVED_PREFIX}vector_{self.checksum}"

    @cached_property
    def points(self) -> list[str]:
        return [f"{_POINT_PREFIX}{self.checksum}_{part}" for part in range(self.point_count)]

    def point_texts(self, columns: Columns) -> Sequence[str]:
        parts = [columns[name].tolist() for name in self.points]
        return parts[0] if len(parts) == 1 else list(map("".join, zip(*parts, strict=True)))


class Layout:
    """``text`` is the spec as it is stored, and ``scalars`` are the users' fields."""

    def __init__(self, spec: Spec, text: str, fields: Fields, scalars: dict[str, Scalar]) -> None:
        self.spec, self.text, self.fields, self.scalars = spec, text, fields, scalars
        self.manifold = spec.adapter.manifold
        self.checks = {name: scalar.checked for name, scalar in scalars.items()}
        self._typed = {ID: Scalar(id_field(spec.id_type))} | scalars

        self.width = stored_width(self.manifold)
        id_bytes = 64 if spec.id_type == "int" else LONGEST_ID_BYTES
        # What a point and its id take in a message.
        self.point_bytes = self.width * 32 // 3 + id_bytes
        self.point_names = fields.points
        self.stamp_names = [STAMP] if fields.has_stamps else []

        # Whether an index by inner product stands in for one by distance.
        self._folds_norms = spec.metric != spec.adapter.metric
        self.vector_dim = padded_dim(spec.adapter.dim + self._folds_norms)

    def schema(self) -> tuple[Field, ...]:
        parts = spans(self.width, codec.DOUBLES_PER_FIELD)
        lengths = (codec.text_length(part.stop - part.start) for part in parts)
        points = zip(self.fields.points, lengths, strict=True)
        own = [
            id_field(self.spec.id_type),
            Field.of(self.fields.vector, "FLOAT_VECTOR", dim=self.vector_dim),
            *(Field.of(name, "VARCHAR", max_length=n) for name, n in points),
            Field.of(PARTITION, "VARCHAR", max_length=255),
            Field.of(STAMP, "INT64"),
        ]
        if self.spec.hashes:
            capacity = {"max_capacity": str(self.spec.hashes.tables)}
            own.append(Field(name=BUCKETS, type="ARRAY", element="INT64", params=capacity))
        return (*own, *(scalar.field for scalar in self.scalars.values()))

    def bound(self, key: Key, value: Any) -> Any:
        """A filter's value in the form in which ``key`` is stored."""
        scalar = self._typed.get(key.name)
        return scalar.bound(key, value) if scalar else undeclared(key, value)

    def names(self, projection: Projection) -> list[str]:
        """The columns that hold what a projection asks for."""
        keys = [*self.scalars, METADATA] if projection.keys is None else projection.keys
        held = [key if key in self.scalars else METADATA for key in keys if key not in (ID, POINT)]
        return list(dict.fromkeys([*self.point_names, *held] if projection.point else held))

    def index_vectors(self, points: Array) -> Array:
        return self.spec.adapter.index_vectors(self.manifold.canonical(points))

    def stored_vectors(self, vectors: Array) -> Array:
        """[v, −‖v‖²/2]·[q, 1] ranks as the distance from q to v does."""
        if self._folds_norms:
            return self._extended(vectors, -np.square(vectors, dtype=float).sum(axis=1) / 2)
        return self._extended(vectors, 0)

    def query_vectors(self, vectors: Array) -> Array:
        return self._extended(vectors, 1 if self._folds_norms else 0)

    def costs(self, queries: Array, scores: Array) -> Array:
        if not self._folds_norms:
            return scores if self.spec.metric == "L2" else -scores
        return np.asarray(np.square(queries, dtype=float).sum(axis=1)[:, None] - 2 * scores)

    def point_columns(self, points: Array) -> Columns:
        vectors = self.index_vectors(points)
        columns = {self.fields.vector: self.stored_vectors(vectors)}
        packed = self.manifold.pack(points).astype("<f8", copy=False)
        parts = spans(self.width, codec.DOUBLES_PER_FIELD)
        for name, part in zip(self.fields.points, parts, strict=True):
            columns[name] = objects(list(map(codec.encode, packed[:, part])))
        if self.spec.hashes:
            columns[BUCKETS] = objects(self.spec.hashes.buckets(vectors).tolist())
        return columns

    def metadata_columns(self, rows: Sequence[dict[str, Any]]) -> Columns:
        scalars = self.scalars
        columns = {
            name: scalar.column([row.get(name) for row in rows]) for name, scalar in scalars.items()
        }
        if scalars:
            rows = [{key: row[key] for key in row if key not in scalars} for row in rows]
        return columns | {METADATA: objects(rows)}

    def metadata(
        self, columns: Columns, projection: Projection | None = None
    ) -> list[dict[str, Any]]:
        """One dict a row, of whichever of the users' columns are present."""
        if METADATA in columns:
            rows = list(map(dict, columns[METADATA].tolist()))
        else:
            rows = [{} for _ in range(len(columns[ID]))]
        for name, values in self._declared_values(columns, projection).items():
            for row, value in zip(rows, values, strict=True):
                row[name] = value
        return rows

    def _declared_values(
        self, columns: Columns, projection: Projection | None
    ) -> dict[str, list[Any]]:
        present = (name for name in self.scalars if name in columns)
        return {name: self.scalars[name].values(columns[name]) for name in present}

    def values(self, columns: Columns, key: str) -> list[Any]:
        """Each row's value of one key, or None."""
        declared = self._declared_values(columns, Projection(keys=(key,)))
        if key in declared:
            return declared[key]
        rows = columns[METADATA].tolist() if METADATA in columns else [{}] * len(columns[ID])
        return [row.get(key) for row in rows]

    def entities(self, columns: Columns, projection: Projection) -> list[Record]:
        """What a projection asks for of each row. A field called "point" goes before the point."""
        entities = list(map(projection.select, self.metadata(columns, projection)))
        if projection.point:
            for entity, point in zip(entities, self.points(columns), strict=True):
                entity.setdefault(POINT, self.manifold.present(point))
        return entities

    def record(self, id_: Id, entity: Record, projection: Projection) -> Record:
        """A row as ``get`` and ``query`` give it."""
        entity.pop(ID, None)
        point = {POINT: entity.pop(POINT)} if POINT in entity else {}
        return {ID: id_, **point, **entity}

    def packed_points(self, columns: Columns) -> Array:
        """One row of doubles each, which is NaN where the stored text is damaged."""
        return codec.decode_rows(self.fields.point_texts(columns), self.width)

    def points(self, columns: Columns) -> Array:
        packed = self.packed_points(columns)
        if (damaged := ~np.isfinite(packed).all(axis=1)).any():
            raise SpecError(
                f"the stored point of id {columns[ID].tolist()[damaged.argmax()]!r} is damaged; "
                "upsert or delete it, and run verify to find any others"
            )
        return self.manifold.unpack(packed.copy())

    def keyed(self, columns: Columns) -> Columns:
        """What the engine has returned, with an id and a stamp for each row under our names."""
        if self.fields.has_stamps:
            return columns
        for row in columns.get(METADATA, ()):
            row.pop(STAMP, None)  # earlier releases put it there during a reindex
        return columns | {STAMP: np.full(len(columns[ID]), UNKNOWN)}

    def stamps(self, columns: Columns) -> Array:
        """What changes whenever a row's point does. Without stamps, only the point shows that."""
        if self.fields.has_stamps or self.point_names[0] not in columns:
            return columns[STAMP]
        return self.digests(columns)

    def showing_changes(self, projection: Projection) -> Projection:
        """With whatever ``stamps`` needs."""
        return projection if self.fields.has_stamps else Projection(True, projection.keys)

    def usable(self, columns: Columns) -> Columns:
        """The rows that hold a point. Ours all do."""
        return columns

    def digests(self, columns: Columns) -> Array:
        return digests(self.packed_points(columns))

    def batch(self, columns: Columns) -> Batch:
        return Batch(self.points(columns), columns[ID], self.metadata(columns))

    def _extended(self, vectors: Array, last: Array | int) -> Array:
        if vectors.shape[1] == self.vector_dim:
            return vectors
        extended = np.zeros((len(vectors), self.vector_dim), np.float32)
        extended[:, : vectors.shape[1]], extended[:, -1] = vectors, last
        return extended
