"""Ids and metadata for imported rows: from the file, from a table beside it, or by numbering."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from manifold_milvus.arrays import Id
from manifold_milvus.formats import variables
from manifold_milvus.formats.files import StrPath, read_columns, read_ids
from manifold_milvus.formats.source import (
    WHOLE,
    Chunk,
    FileError,
    ReadOptions,
    Source,
    as_file_ids,
    records,
)
from manifold_milvus.records.ids import LOWEST_GENERATED_ID, IdType


def is_whole(id_: Any) -> bool:
    """Whether an id from a file is an integer, or the plain text of one. "007" is text."""
    return type(id_) is int or (isinstance(id_, str) and WHOLE.fullmatch(id_) is not None)


def converted(ids: Sequence[Any], id_type: IdType) -> list[Any]:
    convert = int if id_type == "int" else str
    return [convert(id_) if is_whole(id_) else id_ for id_ in ids]


@dataclass(frozen=True)
class Piece:
    """A chunk, and where in its source it starts."""

    source: Source
    start: int
    chunk: Chunk


class LabelledSources:
    """The chunks of all sources in turn, joined to the ids and metadata of other files."""

    def __init__(
        self,
        sources: Sequence[Source],
        options: ReadOptions,
        ids: StrPath | None = None,
        metadata: StrPath | None = None,
    ) -> None:
        self._sources = sources
        self._ids = (Path(ids), as_file_ids(read_ids(Path(ids)))) if ids else None
        self._table = _Table(Path(metadata), options) if metadata else None

    def __iter__(self) -> Iterator[Piece]:
        position, by_order = 0, False
        for source in self._sources:
            start = 0
            for chunk in source.chunks():
                rows = slice(position, position + len(chunk.points))
                if self._ids:
                    chunk = replace(chunk, ids=_rows_of(*self._ids, rows))
                if self._table:
                    by_order |= not self._table.joins(chunk)
                    chunk = self._table.attach(chunk, rows)
                if chunk.ids is None and chunk.own_id is not None:
                    chunk = replace(chunk, ids=[chunk.own_id])
                yield Piece(source, start, chunk)
                start, position = start + len(chunk.points), rows.stop
        if self._ids and len(self._ids[1]) != position:
            raise FileError(self._ids[0], f"has {len(self._ids[1])} ids for {position} points")
        if self._table and by_order and self._table.count != position:
            raise FileError(self._table.path, f"has {self._table.count} rows for {position} points")


def _rows_of(path: Path, values: list[Any], rows: slice) -> list[Any]:
    if len(values) < rows.stop:
        raise FileError(path, f"has {len(values)} rows, fewer than there are points")
    return values[rows]


class _Table:
    """Metadata that is joined by id if both sides have ids, and otherwise by order."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._columns = path, read_columns(path, options)
        self.count = len(next(iter(self._columns.values()), ()))
        names = list(self._columns)
        key = variables.find_name(names, options.id_column, "id", "ids")
        key = key or variables.specimen_name(names)
        self._keys = as_file_ids(self._columns.pop(key)) if key else None
        self._row_of = {str(id_): row for row, id_ in enumerate(self._keys or ())}
        if self._keys and len(self._row_of) < self.count:
            again = next(id_ for row, id_ in enumerate(self._keys) if self._row_of[str(id_)] != row)
            raise FileError(path, f"has two rows for the id {again!r}; keep one")

    def joins(self, chunk: Chunk) -> bool:
        return self._keys is not None and (chunk.ids is not None or chunk.own_id is not None)

    def attach(self, chunk: Chunk, rows: slice) -> Chunk:
        ids = chunk.ids
        if self.joins(chunk):
            try:
                chosen = [self._row_of[str(id_)] for id_ in ids or [chunk.own_id or ""]]
            except KeyError as error:
                raise FileError(self.path, f"has no row for the id {error}; add one") from None
            columns = {
                name: [values[row] for row in chosen] for name, values in self._columns.items()
            }
        else:
            if self._keys and any("specimen" in row for row in chunk.metadata or ()):
                raise FileError(
                    self.path, "cannot be joined by id, as the specimens' ids repeat or are missing"
                )
            columns = {
                name: _rows_of(self.path, values, rows) for name, values in self._columns.items()
            }
            ids = _rows_of(self.path, self._keys, rows) if self._keys else ids
        added = records(columns, len(chunk.points))
        own = chunk.metadata or [{}] * len(added)
        return replace(chunk, ids=ids, metadata=[a | b for a, b in zip(own, added, strict=True)])


def next_free(ids: Sequence[Id]) -> int:
    """The number after the largest of these ids, leaving generated ones aside."""
    numbers = (int(id_) for id_ in ids if is_whole(id_))
    return 1 + max((n for n in numbers if 0 <= n < LOWEST_GENERATED_ID), default=-1)
