"""Ids and metadata that come in files of their own."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from manifold_milvus.formats.chunks import Chunk, FileError, as_file_ids, records
from manifold_milvus.formats.files import StrPath, read_columns, read_ids
from manifold_milvus.formats.landmark_rows import SPECIMEN
from manifold_milvus.formats.names import find_name
from manifold_milvus.formats.options import ReadOptions
from manifold_milvus.search.ids import is_whole

# A subject may have several points, and "shape" may be a label. Such a column is only metadata.
_MAY_REPEAT = re.compile(r"(subject|participant).*|individual|shape", re.IGNORECASE)
_HEADER_HINT = "; its first line is taken for a header, so add one if it has none"


class Companions:
    """The table is joined by id if both sides have ids, and otherwise by order."""

    def __init__(
        self,
        ids: StrPath | None = None,
        table: StrPath | None = None,
        options: ReadOptions | None = None,
    ) -> None:
        options = options or ReadOptions()
        self.paths = [Path(path) for path in (ids, table) if path]
        self._ids = as_file_ids(read_ids(self.paths[0])) if ids else None
        columns = read_columns(self.paths[-1], options) if table else {}
        self._count, self._has_table = len(next(iter(columns.values()), ())), bool(table)
        self.id_column = find_name(columns, options.id_column)
        key = self._key_column(columns)
        self._keys = as_file_ids(columns.pop(key)) if key else None
        self._rows = records(columns) or [{}] * self._count
        self._row_of = {str(id_): row for row, id_ in enumerate(self._keys or ())}
        # For each id: the file whose point it was joined to.
        self._joined_to: dict[str, str] = {}
        self._is_by_order = False

    def _key_column(self, columns: dict[str, list[Any]]) -> str | None:
        named = [name for name in columns if SPECIMEN.fullmatch(name.casefold())]
        key = self.id_column or find_name(columns, "id", "ids", *named)
        if key is None:
            return None
        ids = as_file_ids(columns[key])
        counts = Counter(map(str, ids))
        if len(counts) == len(ids):
            return key
        if not self.id_column and _MAY_REPEAT.fullmatch(key):
            columns[key] = ids
            return None
        again = next(id_ for id_ in ids if counts[str(id_)] > 1)
        raise FileError(
            self.paths[-1],
            f"has two rows for the id {again!r}; keep one, or if {key} holds no ids, rename it",
        )

    def joined(self, chunk: Chunk, file_name: str, position: int) -> Chunk:
        part = slice(position, position + len(chunk.points))
        if self._ids is not None:
            ids = _part_of(self.paths[0], self._ids, part)
            chunk = replace(chunk, ids=ids, local_ids=False, ids_from=str(self.paths[0]))
        if not self._has_table:
            return chunk

        is_named_by_file = chunk.single and (chunk.local_ids or not chunk.ids)
        names = [file_name] if is_named_by_file else chunk.ids
        if names and not self._keys and not self._is_by_order:
            self._find_keys(names)
        if self._keys and names:
            return _with_metadata(chunk, [self._row_for(name, file_name) for name in names])
        return self._joined_by_order(chunk, part)

    def _row_for(self, id_: Any, file_name: str) -> dict[str, Any]:
        path = self.paths[-1]
        if str(id_) not in self._row_of:
            raise FileError(path, f"has no row for the id {id_!r}; add one")
        first_file = self._joined_to.setdefault(str(id_), file_name)
        if first_file != file_name:
            raise FileError(
                path,
                f"has one row for the id {id_!r}, which both {first_file} and {file_name} "
                "have; import each file with a table of its own",
            )
        return self._rows[self._row_of[str(id_)]]

    def _joined_by_order(self, chunk: Chunk, part: slice) -> Chunk:
        path = self.paths[-1]
        if self._keys and any("specimen" in row for row in chunk.metadata or ()):
            raise FileError(path, "cannot be joined by id, as the specimens' ids repeat or lack")
        self._is_by_order = True
        chunk = _with_metadata(chunk, _part_of(path, self._rows, part, _HEADER_HINT))
        if self._keys:
            return replace(chunk, ids=self._keys[part], ids_from=f"{path}, by order")
        if chunk.ids:
            return replace(chunk, ids_from=f"{chunk.ids_from}; {path} is joined by order")
        return chunk

    def _find_keys(self, names: Sequence[Any]) -> None:
        """A column of any name will do if it holds the points' ids, and those are no numbers."""
        if not self._rows or all(map(is_whole, names)):
            return
        for column in self._rows[0]:
            row_of = {str(row[column]): number for number, row in enumerate(self._rows)}
            if len(row_of) == self._count and row_of.keys() >= set(map(str, names)):
                self._keys, self._row_of = list(row_of), row_of
                return

    def require_count(self, count: int) -> None:
        if self._ids is not None and len(self._ids) != count:
            raise FileError(self.paths[0], f"has {len(self._ids)} ids for {count} points")
        if self._is_by_order and self._count != count:
            raise FileError(self.paths[-1], f"has {self._count} rows for {count} points")


def _with_metadata(chunk: Chunk, added: Sequence[dict[str, Any]]) -> Chunk:
    own = chunk.metadata or [{}] * len(added)
    return replace(chunk, metadata=[row | more for row, more in zip(own, added, strict=True)])


def _part_of(path: Path, values: list[Any], part: slice, hint: str = "") -> list[Any]:
    if len(values) < part.stop:
        raise FileError(path, f"has {len(values)} rows, fewer than there are points{hint}")
    return values[part]
