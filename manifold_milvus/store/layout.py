"""The fields of a collection, and rows to and from them. See docs/format.md."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from pymilvus import CollectionSchema, DataType, MilvusClient

from manifold_milvus.adapters.base import LARGEST_NORM
from manifold_milvus.arrays import Array, Id, spans
from manifold_milvus.errors import InvalidInputError, SpecError, StoreError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.records.batch import Batch
from manifold_milvus.records.ids import ID, LONGEST_ID_BYTES, RESERVED_PREFIX, IdType
from manifold_milvus.store import codec
from manifold_milvus.store.spec import Spec
from manifold_milvus.store.table import Row

PARTITION = f"{RESERVED_PREFIX}partition"
BUCKETS = f"{RESERVED_PREFIX}buckets"
METADATA = "$meta"
SPEC_PARTITION = f"{RESERVED_PREFIX}spec"
DEFAULT_PARTITION = "_default"
# 43 of a server's 64 fields: SPD(723), HPD(512) or Grassmann(16384, 16).
LARGEST_POINT = 2**18

_VECTOR_FIELD = re.compile(rf"{RESERVED_PREFIX}vector_([0-9a-f]{{16}})")
_POINT_PREFIX = f"{RESERVED_PREFIX}point_"


class StaleError(StoreError):
    """The collection changed under a call, which should be made again."""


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
    return dim + -dim % 4


def add_id_field(schema: CollectionSchema, id_type: IdType) -> None:
    if id_type == "int":
        schema.add_field(ID, DataType.INT64, is_primary=True)
    else:
        schema.add_field(ID, DataType.VARCHAR, is_primary=True, max_length=LONGEST_ID_BYTES)


@dataclass(frozen=True)
class Fields:
    """What the schema alone tells, which is enough to read points when the spec is damaged.

    Names carry the spec's checksum, so a client with an outdated pole fails instead of mixing it
    with new vectors.
    """

    checksum: str
    id_type: IdType
    point_count: int

    @classmethod
    def found_in(cls, description: dict[str, Any]) -> Self | None:
        types = {field["name"]: field["type"] for field in description["fields"]}
        for name in types:
            if match := _VECTOR_FIELD.fullmatch(name):
                id_type: IdType = "int" if types[ID] == DataType.INT64 else "str"
                return cls(match[1], id_type, sum(name.startswith(_POINT_PREFIX) for name in types))
        return None

    @classmethod
    def for_spec(cls, spec: Spec, checksum: str) -> Self:
        width = stored_width(spec.adapter.manifold)
        return cls(checksum, spec.id_type, -(-width // codec.DOUBLES_PER_FIELD))

    @property
    def vector(self) -> str:
        return f"{RESERVED_PREFIX}vector_{self.checksum}"

    @cached_property
    def points(self) -> list[str]:
        return [f"{_POINT_PREFIX}{self.checksum}_{part}" for part in range(self.point_count)]

    def spec_id(self, part: int) -> Id:
        return -(2**63) + 1 + part if self.id_type == "int" else f"{SPEC_PARTITION}_{part}"

    def point_texts(self, rows: Sequence[Row]) -> list[str]:
        try:
            if self.point_count == 1:
                return [row[self.points[0]] for row in rows]
            return ["".join([row[name] for name in self.points]) for row in rows]
        except KeyError:
            raise StaleError("the collection was replaced during the call; try again") from None


@dataclass(frozen=True)
class Layout:
    spec: Spec
    fields: Fields
    spec_parts: int

    @property
    def manifold(self) -> Manifold:
        return self.spec.adapter.manifold

    @cached_property
    def width(self) -> int:
        return stored_width(self.manifold)

    @property
    def point_bytes(self) -> int:
        """What a point and its id take in a message."""
        return self.width * 32 // 3 + (64 if self.spec.id_type == "int" else LONGEST_ID_BYTES)

    @cached_property
    def vector_dim(self) -> int:
        return padded_dim(self.spec.adapter.dim + (self.spec.metric == "IP"))

    @cached_property
    def spec_ids(self) -> list[Id]:
        return [self.fields.spec_id(part) for part in range(self.spec_parts)]

    def schema(self) -> CollectionSchema:
        schema = MilvusClient.create_schema(auto_id=False, enable_dynamic_field=True)
        add_id_field(schema, self.spec.id_type)
        schema.add_field(self.fields.vector, DataType.FLOAT_VECTOR, dim=self.vector_dim)
        for name in self.fields.points:
            schema.add_field(name, DataType.VARCHAR, max_length=codec.LONGEST_TEXT)
        schema.add_field(PARTITION, DataType.VARCHAR, max_length=255)
        if self.spec.hashes:
            capacity = self.spec.hashes.tables
            schema.add_field(
                BUCKETS, DataType.ARRAY, element_type=DataType.INT64, max_capacity=capacity
            )
        return schema

    def spec_rows(self, parts: Sequence[str]) -> list[Row]:
        """Rows that hold the spec, with vectors so far out that every search ranks them last."""
        vector = np.zeros(self.vector_dim, np.float32)
        vector[-1] = -((8 * LARGEST_NORM) ** 2) if self.spec.metric == "IP" else 8 * LARGEST_NORM
        blank: Row = dict.fromkeys(self.fields.points, "") | {self.fields.vector: vector}
        blank |= {PARTITION: SPEC_PARTITION} | ({BUCKETS: [-1]} if self.spec.hashes else {})
        return [
            blank | {ID: id_, self.fields.points[0]: part}
            for id_, part in zip(self.spec_ids, parts, strict=True)
        ]

    def index_vectors(self, points: Array) -> Array:
        return self.spec.adapter.index_vectors(self.manifold.canonical(points))

    def stored_vectors(self, vectors: Array) -> Array:
        """[v, −‖v‖²/2]·[q, 1] ranks as the distance from q to v does."""
        if self.spec.metric == "IP":
            return self._extended(vectors, -np.square(vectors, dtype=float).sum(axis=1) / 2)
        return self._extended(vectors, 0)

    def query_vectors(self, vectors: Array) -> Array:
        return self._extended(vectors, int(self.spec.metric == "IP"))

    def squared_distances(self, queries: Array, scores: Array) -> Array:
        if self.spec.metric == "L2":
            return scores
        return np.asarray(np.square(queries, dtype=float).sum(axis=1)[:, None] - 2 * scores)

    def rows(self, batch: Batch, partition: str) -> list[Row]:
        vectors = self.index_vectors(batch.points)
        columns: dict[str, Any] = {
            ID: batch.ids.tolist(),
            self.fields.vector: self.stored_vectors(vectors),
            PARTITION: [partition] * len(batch),
        }
        packed = self.manifold.pack(batch.points).astype("<f8", copy=False)
        parts = spans(self.width, codec.DOUBLES_PER_FIELD)
        for name, part in zip(self.fields.points, parts, strict=True):
            columns[name] = map(codec.encode, packed[:, part])
        if self.spec.hashes:
            columns[BUCKETS] = self.spec.hashes.buckets(vectors).tolist()
        return [
            metadata | dict(zip(columns, values, strict=True))
            for metadata, *values in zip(batch.metadata, *columns.values(), strict=True)
        ]

    def packed_points(self, rows: Sequence[Row]) -> Array:
        """One row of doubles each, which is NaN where the stored text is damaged."""
        return codec.decode_rows(self.fields.point_texts(rows), self.width)

    def points(self, rows: Sequence[Row]) -> Array:
        return self.decode(self.fields.point_texts(rows), [row[ID] for row in rows])

    def decode(self, texts: Sequence[str], ids: Sequence[Id]) -> Array:
        packed = codec.decode_rows(texts, self.width)
        if (damaged := ~np.isfinite(packed).all(axis=1)).any():
            raise SpecError(
                f"the stored point of id {ids[int(damaged.argmax())]!r} is damaged; "
                "upsert or delete it, and run verify to find any others"
            )
        return self.manifold.unpack(packed.copy())

    def _extended(self, vectors: Array, last: Array | int) -> Array:
        if vectors.shape[1] == self.vector_dim:
            return vectors
        extended = np.zeros((len(vectors), self.vector_dim), np.float32)
        extended[:, : vectors.shape[1]], extended[:, -1] = vectors, last
        return extended


def metadata_of(row: Row) -> dict[str, Any]:
    return {
        key: value
        for key, value in row.items()
        if key != ID and not key.startswith(RESERVED_PREFIX)
    }
