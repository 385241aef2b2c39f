"""An open collection, and reading rows from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, Id, draw, spans
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.records.batch import Batch
from manifold_milvus.records.ids import (
    ID,
    LONGEST_ID_BYTES,
    POINT,
    RESERVED_PREFIX,
    id_array,
    is_reserved,
)
from manifold_milvus.records.metadata import LARGEST_METADATA_BYTES
from manifold_milvus.records.projection import Projection
from manifold_milvus.search.certified import ShortlistHistory
from manifold_milvus.store.connection import MESSAGE_BYTES, Connection
from manifold_milvus.store.filters import all_of, literal, one_of
from manifold_milvus.store.layout import METADATA, PARTITION, Layout, metadata_of
from manifold_milvus.store.spec import Spec
from manifold_milvus.store.table import Row, Table

# Collection properties hold the little that changes; everything else is in the spec.
FROZEN_PROPERTY = "manifold_milvus.reindex"
SPECTRAL_PROPERTY = "manifold_milvus.spectral"

# A mark for the latest write under each checksum and name, until a strong read has followed it.
_unseen_writes: dict[tuple[str, str], object] = {}


@dataclass(frozen=True)
class Collection:
    """A collection as it was when it was opened, seen through the settings of one call."""

    connection: Connection
    name: str
    layout: Layout
    properties: dict[str, str]
    index_type: str
    has_partitions: bool
    shortlists: ShortlistHistory

    @property
    def spec(self) -> Spec:
        return self.layout.spec

    @property
    def adapter(self) -> Adapter:
        return self.spec.adapter

    @property
    def manifold(self) -> Manifold:
        return self.adapter.manifold

    @property
    def is_exact(self) -> bool:
        """By the index that Milvus reports, which an administrator may have replaced.

        Zilliz Cloud applies its own approximate index whatever was asked for.
        """
        is_flat = self.index_type == "FLAT" and self.spec.index.type != "LSH"
        return is_flat and bool(self.connection.milvus.is_self_hosted)

    def set_properties(self, properties: dict[str, str]) -> None:
        self.connection.call("alter_collection_properties", self.name, properties)

    def note_write(self) -> None:
        _unseen_writes[self.layout.fields.checksum, self.name] = object()

    def see_own_writes(self) -> None:
        """pymilvus keeps a session for each name, so one under an alias would miss the others'."""
        checksum = self.layout.fields.checksum
        for key, mark in list(_unseen_writes.items()):
            if key[0] == checksum and key[1] != self.name:
                self.table().wait_for_writes()
                if _unseen_writes.get(key) is mark:
                    _unseen_writes.pop(key, None)

    def strongly(self) -> Self:
        """A view that sees every write that any client has had acknowledged."""
        return replace(self, connection=self.connection.using(consistency_level="Strong"))

    def table(self, filter: str = "", partitions: Sequence[str] | None = None) -> Table:
        if not partitions:
            return Table(self.connection, self.name, filter=filter)
        names = [partitions] if isinstance(partitions, str) else list(partitions)
        self.require_partitions(names)
        if self.connection.is_lite:
            # Within one partition, Lite still sees rows that an upsert has moved out of it.
            return Table(
                self.connection, self.name, filter=all_of(filter, one_of(PARTITION, names))
            )
        return Table(self.connection, self.name, filter=filter, partitions=names)

    def flush(self) -> None:
        self.table().flush(is_flat=self.index_type == "FLAT")

    def partitions(self) -> list[str]:
        names = self.connection.call("list_partitions", self.name)
        return [name for name in names if not name.startswith(RESERVED_PREFIX)]

    def require_partitions(self, names: Sequence[str]) -> None:
        if missing := set(names) - set(self.partitions()):
            raise InvalidInputError(
                f"{self.name!r} has no partition {min(missing)!r}; call create_partition first"
            )

    def count(self, table: Table | None = None) -> int:
        table = table or self.table()
        if not table.filter and not table.partitions:
            return table.count() - self.layout.spec_parts
        return table.count(f"{ID} not in {literal(self.layout.spec_ids)}")

    def id_pages(self, table: Table | None = None) -> Iterator[list[Id]]:
        """The ids of users' rows, in ascending order."""
        for page in (table or self.table()).id_pages():
            if ids := [id_ for id_ in page if not is_reserved(id_)]:
                yield ids

    def existing(self, ids: Sequence[Id], table: Table | None = None) -> dict[Id, str]:
        """The partition of each id that is stored."""
        rows = (table or self.table()).fetch(ids, [PARTITION], 2 * LONGEST_ID_BYTES)
        return {row[ID]: row[PARTITION] for row in rows}

    def fetch(
        self,
        ids: Sequence[Id],
        projection: Projection,
        table: Table | None = None,
        extra: Sequence[str] = (),
    ) -> list[Row]:
        """Stored rows as Milvus returns them, in the order of ``ids``."""
        fields, size = [PARTITION], 2 * LONGEST_ID_BYTES
        if extra:
            fields, size = [*fields, *extra], size + 4 * self.adapter.dim
        if projection.point:
            fields, size = fields + self.layout.fields.points, size + self.layout.point_bytes
        if projection.metadata:
            fields, size = [*fields, METADATA], size + LARGEST_METADATA_BYTES
        return (table or self.table()).fetch(ids, fields, size)

    def records(
        self, ids: Sequence[Id], projection: Projection, table: Table | None = None
    ) -> list[dict[str, Any]]:
        """Rows as users see them."""
        records = []
        for part in spans(len(ids), self.rows_per_page):
            rows = self.fetch(ids[part], projection, table)
            heads: list[Row] = [{ID: row[ID]} for row in rows]
            if projection.point:
                for head, point in zip(heads, self.layout.points(rows), strict=True):
                    head[POINT] = point
            records += [
                head | projection.select(metadata_of(row))
                for head, row in zip(heads, rows, strict=True)
            ]
        return records

    @property
    def rows_per_page(self) -> int:
        return max(1, MESSAGE_BYTES // (self.layout.point_bytes + 2048))

    def pages(
        self, projection: Projection, table: Table | None = None, extra: Sequence[str] = ()
    ) -> Iterator[list[Row]]:
        """Every stored row, in pages of bounded size."""
        for ids in self.id_pages(table):
            parts = (ids[part] for part in spans(len(ids), self.rows_per_page))
            fetch = partial(self.fetch, projection=projection, extra=extra)
            yield from filter(None, self.connection.pipelined(fetch, parts))

    def sample(self, count: int) -> Batch:
        """A repeatable random choice of rows."""
        ids = np.concatenate([self.ids([]), *map(self.ids, self.id_pages())])
        return self.batch(self.fetch(ids[draw(len(ids), count)].tolist(), Projection(point=True)))

    def batch(self, rows: Sequence[Row]) -> Batch:
        ids = self.ids(row[ID] for row in rows)
        return Batch(self.layout.points(rows), ids, [metadata_of(row) for row in rows])

    def ids(self, ids: Any) -> Array:
        return id_array(ids, self.spec.id_type)
