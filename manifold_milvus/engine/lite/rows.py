"""A Lite collection at one moment, as columns.

Lite's own reads make a dict of every row that they pass, at each request. Its segments are Arrow
tables already, so they are read as such, and which rows are alive is worked out once a write.
"""

import json
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache

from manifold_milvus.arrays import Array, norms, positions
from manifold_milvus.engine.model import Scope
from manifold_milvus.filters import evaluation, tree
from manifold_milvus.filters.nulls import NULL_PATHS
from manifold_milvus.filters.tree import Key
from manifold_milvus.schema import (
    METADATA,
    NUMBER_TYPES,
    Columns,
    Description,
    Field,
    joined,
    objects,
    take,
)

_CACHED_MASKS = 16
_CACHED_KEYS = 8
_ARROW_ORDERS = {"<": pc.less, "<=": pc.less_equal, ">": pc.greater, ">=": pc.greater_equal}


class Part:
    """An immutable table: a segment, or the rows that are not yet flushed."""

    def __init__(self, table: pa.Table, key: str, segment: Any = None) -> None:
        self.table, self.segment = table, segment
        self.ids: Array = table[key].to_numpy()
        self._cache: LRUCache[Any, Any] = LRUCache(_CACHED_MASKS + _CACHED_KEYS)
        self._lock = threading.Lock()
        self._vectors: dict[str, Array] = {}

    @cached_property
    def row_of(self) -> Mapping[Any, int]:
        if self.segment:
            return self.segment.pk_to_row  # type: ignore[no-any-return]
        return {id_: row for row, id_ in enumerate(self.ids.tolist())}

    def vectors(self, field: Field) -> Array:
        if field.name not in self._vectors:
            if self.segment:
                found = self.segment.vector_data(field.name)[0]
            else:
                found = self.table[field.name].combine_chunks().flatten().to_numpy()
            self._vectors[field.name] = field.column(found)
        return self._vectors[field.name]

    def column(self, field: Field, rows: Array | None = None) -> Array:
        chosen = slice(None) if rows is None else rows
        if field.type == "FLOAT_VECTOR":
            return self.vectors(field)[chosen]
        stored = self.table[field.name]
        if field.type in NUMBER_TYPES and not field.nullable:
            return field.column(stored.to_numpy()[chosen])
        stored = stored if rows is None else stored.take(rows)
        if field.type == "VARCHAR":
            return np.asarray(stored.to_numpy(), object)
        values = stored.to_pylist()
        if field.name == METADATA:
            values = json.loads(f"[{','.join([text or '{}' for text in values])}]")
            for row in values:  # written while another process served this folder
                row.pop(NULL_PATHS, None)
        elif field.type == "JSON":
            values = list(map(_json_value, values))
        elif field.type == "TIMESTAMPTZ":
            values = [value and value.isoformat() for value in values]
        return objects(values)

    def mask(self, collection: Description, test: tree.Test) -> Array:
        """The rows, dead or alive, that pass one test."""
        field = collection.field_of(test.key.name)
        is_whole = field.type == "INT64" and not field.nullable
        if is_whole and isinstance(test, tree.Compare) and type(test.value) is int:
            stored = self.table[field.name].to_numpy()
            return np.asarray(tree.OPERATORS[test.op](stored, test.value))
        if field.type == "VARCHAR" and not field.nullable and isinstance(test, tree.Compare):
            return np.asarray(_ARROW_ORDERS[test.op](self.table[field.name], test.value), bool)

        def column_of(key: Key) -> Any:
            values = partial(evaluation.values_of, key, collection, self.column)
            return self._remembered(key, lambda: evaluation.Column(values()))

        # By its text, because to Python a test for 1 equals one for true.
        evaluate = partial(evaluation.mask_by_columns, column_of, test)
        return np.asarray(self._remembered(repr(test), evaluate))

    def directions(self, field: Field) -> Array:
        if (name := f"{field.name} of unit length") not in self._vectors:
            lengths = norms(self.vectors(field).astype(float))[:, None]
            self._vectors[name] = field.column(self.vectors(field) / np.where(lengths, lengths, 1))
        return self._vectors[name]

    def _remembered(self, key: Any, make: Any) -> Any:
        with self._lock:
            found = self._cache.get(key)
        if found is None:
            found = make()
            with self._lock:
                self._cache[key] = found
        return found


class SealedRows:
    """The segments, each with a mask of the rows that no later one replaces or deletes."""

    def __init__(
        self,
        segments: tuple[Any, ...],
        deleted: Mapping[Any, int],
        key: str,
        former: "SealedRows | None",
    ) -> None:
        known = {id(part.segment): part for part in former.parts} if former else {}
        self.segments = segments
        self.parts: list[Part] = [
            known.get(id(segment)) or Part(segment.table, key, segment) for segment in segments
        ]
        self.alive: list[Array] = []
        if not segments:
            return
        ids = np.concatenate([part.ids for part in self.parts])
        numbers = np.concatenate([segment.seqs for segment in segments]).astype(np.int64)
        # ``positions`` finds an id's first place, so the newest write goes first.
        newest_first = np.argsort(numbers, kind="stable")[::-1]
        latest = newest_first[positions(ids[newest_first], ids)]
        alive = latest == np.arange(len(ids))
        if deleted:
            when = np.append(np.fromiter(deleted.values(), np.int64), -1)
            alive &= when[positions(np.fromiter(deleted, ids.dtype), ids)] <= numbers
        self.alive = np.split(alive, np.cumsum([len(part.ids) for part in self.parts])[:-1])


class Rows:
    """Sealed rows under the writes that are not yet flushed."""

    def __init__(self, id: int, sealed: SealedRows, memtable: Any, key: str) -> None:
        self.id, self.sealed, self.memtable, self._key = id, sealed, memtable, key
        recent = Part(memtable.to_arrow_table(), key)
        touched = [*recent.ids.tolist(), *memtable.delete_index_snapshot()]
        self._parts = [(recent, np.ones(len(recent.ids), bool))]
        for part, alive in zip(sealed.parts, sealed.alive, strict=True):
            if outdated := [part.row_of[id_] for id_ in touched if id_ in part.row_of]:
                alive = alive.copy()
                alive[outdated] = False
            self._parts.append((part, alive))

    def within(self, scope: Scope) -> list[tuple[Part, Array]]:
        """Each part that is not empty, with a mask of its rows in the scope."""
        parts = [(part, alive) for part, alive in self._parts if len(alive)]
        if scope.partitions and scope.collection.partition_count > 1:
            parts = [(part, alive & self._lie_in(part, scope.partitions)) for part, alive in parts]
        if scope.filter == tree.EVERYTHING:
            return parts
        return [(part, alive & self._pass(part, scope)) for part, alive in parts]

    def _pass(self, part: Part, scope: Scope) -> Array:
        return evaluation.combined(
            scope.filter, len(part.ids), partial(part.mask, scope.collection)
        )

    def _lie_in(self, part: Part, partitions: tuple[str, ...]) -> Array:
        if part.segment:
            return np.asarray(part.segment.partition in partitions)
        members = self.memtable.to_arrow_table(list(partitions))[self._key].to_numpy()
        return np.isin(part.ids, members)

    def count(self, scope: Scope) -> int:
        return sum(int(mask.sum()) for _, mask in self.within(scope))

    def scan(self, scope: Scope, fields: Sequence[str], limit: int | None) -> Columns:
        chosen = [(part, np.flatnonzero(mask)) for part, mask in self.within(scope)]
        columns = gather(scope.collection, chosen, fields)
        return take(columns, np.argsort(columns[scope.collection.key.name])[:limit])

    def lookup(self, scope: Scope, ids: Array, fields: Sequence[str]) -> Columns:
        wanted, chosen = ids.tolist(), []
        for part, mask in self.within(scope):
            rows = np.array([row for row in map(part.row_of.get, wanted) if row is not None], int)
            chosen.append((part, rows[mask[rows]]))
        return gather(scope.collection, chosen, fields)


def gather(
    collection: Description, chosen: Sequence[tuple[Part, Array]], fields: Sequence[str]
) -> Columns:
    """The key and ``fields`` of some rows of each part, end to end."""
    pieces = [
        {collection.key.name: part.ids[rows]}
        | {name: part.column(collection.by_name[name], rows) for name in fields}
        for part, rows in chosen
        if len(rows)
    ]
    return joined(pieces or [collection.empty(fields)])


def _json_value(text: str | None) -> Any:
    """Lite keeps a text without its quotes, and a list or dict as ``json.dumps`` writes it."""
    if not text or text[0] not in "[{":
        return text
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return value if json.dumps(value, ensure_ascii=False) == text else text
