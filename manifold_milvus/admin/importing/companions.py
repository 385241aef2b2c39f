"""Ids and metadata that come in files of their own."""

import shlex
from collections import Counter
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from manifold_milvus.formats.chunks import Chunk, FileError, as_file_ids, records
from manifold_milvus.formats.files import StrPath, read_columns, read_ids
from manifold_milvus.formats.layouts import SPECIMEN
from manifold_milvus.formats.names import ID_NAMES, find_name
from manifold_milvus.formats.options import ReadOptions


class Companions:
    """The table is joined by id if both sides have ids, and otherwise by order."""

    def __init__(self, ids: StrPath | None, table: StrPath | None, options: ReadOptions) -> None:
        self.paths = [Path(path) for path in (ids, table) if path]
        self._ids = as_file_ids(read_ids(self.paths[0])) if ids else None
        columns = read_columns(self.paths[-1], options) if table else {}
        self.id_column = find_name(columns, options.id_column)
        # A subject may have several points, and then its column is only metadata.
        named = (name for name in columns if SPECIMEN.fullmatch(name.lower()))
        distinct = [name for name in named if len(set(columns[name])) == len(columns[name])]
        key = self.id_column or find_name(columns, *ID_NAMES, *distinct)
        self._keys = as_file_ids(columns.pop(key)) if key else []
        self._rows = records(columns) or [{}] * len(self._keys)
        self._row_of = dict(zip(map(str, self._keys), self._rows, strict=False))
        # For each id: the file whose point it was joined to.
        self._joined_to: dict[str, str] = {}
        # For each word of the table: a column that has it.
        self._column_with = {v: name for name in columns for v in columns[name] if type(v) is str}
        # For each column, in a join by order: the points' own values of that name, or their ids.
        self._columns, self._of_points = columns, {name: list[str]() for name in columns}
        self.has_table, self._is_by_order = bool(table), False
        if len(self._row_of) < len(self._keys):
            again = Counter(self._keys).most_common(1)[0][0]
            problem = f"has two rows for the id {again!r}; keep one, or rename the column {key}"
            raise FileError(self.paths[-1], problem)

    def joined(self, chunk: Chunk, file_name: str, position: int) -> Chunk:
        part = slice(position, position + len(chunk.points))
        if self._ids is not None:
            ids = _part_of(self.paths[0], self._ids, part)
            if chunk.ids and not chunk.local_ids:
                chunk = replace(chunk, left_out=[*chunk.left_out, f"the ids from {chunk.ids_from}"])
            chunk = replace(chunk, ids=ids, local_ids=False, ids_from=str(self.paths[0]))
        if not self.has_table:
            return chunk

        is_named_by_file = chunk.single and (chunk.local_ids or not chunk.ids)
        path, names = self.paths[-1], [file_name] if is_named_by_file else chunk.ids or []
        own = chunk.metadata or [{}] * len(chunk.points)
        if self._keys and names:
            added = [self._row_for(str(name), file_name) for name in names]
        elif self._keys and any("specimen" in row for row in chunk.metadata or ()):
            raise FileError(path, "cannot be joined by id, as the specimens' ids repeat or lack")
        else:
            self._is_by_order = True
            added = _part_of(path, self._rows, part, "; its first line is taken for a header")
            for name, row in zip(names, added, strict=False):
                if name in self._column_with and name not in row.values():
                    option = f"--id-column {shlex.quote(self._column_with[str(name)])}"
                    raise FileError(path, f"has {name!r} in another point's row; pass `{option}`")
            for column, values in self._of_points.items():
                values[part] = [str(row.get(column, id_)) for row, id_ in zip_longest(own, names)]
            account = f"{chunk.ids_from if chunk.ids else ''} with {path} joined by order".strip()
            chunk = replace(chunk, ids=self._keys[part] or chunk.ids, ids_from=account)
        return replace(chunk, metadata=[row | more for row, more in zip(own, added, strict=True)])

    def _row_for(self, id_: str, file_name: str) -> dict[str, Any]:
        if id_ not in self._row_of:
            raise FileError(self.paths[-1], f"has no row for the id {id_!r}; add one")
        if (first := self._joined_to.setdefault(id_, file_name)) != file_name:
            problem = f"has one row for the id {id_!r}, which both {first} and {file_name} have"
            raise FileError(self.paths[-1], f"{problem}; give each file a table of its own")
        return self._row_of[id_]

    def require_match(self, count: int) -> None:
        if self._ids is not None and len(self._ids) != count:
            raise FileError(self.paths[0], f"has {len(self._ids)} ids for {count} points")
        if self._is_by_order and len(self._rows) != count:
            raise FileError(self.paths[-1], f"has {len(self._rows)} rows for {count} points")
        for name, own in self._of_points.items():
            given = list(map(str, as_file_ids(self._columns[name])))
            if own != given and len(set(own)) == count and set(own) == set(given):
                remedy = f"pass `--id-column {shlex.quote(name)}`, or add a column id to both files"
                raise FileError(self.paths[-1], f"lists the points in another order; {remedy}")


def _part_of(path: Path, values: list[Any], part: slice, hint: str = "") -> list[Any]:
    if len(values) < part.stop:
        raise FileError(path, f"has {len(values)} rows, fewer than there are points{hint}")
    return values[part]
