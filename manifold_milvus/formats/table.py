"""A table of cells, and the numbers, vectors, ids and metadata in it."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.formats.cells import CODE, MISSING, NUMERIC, column_kind
from manifold_milvus.formats.chunks import FileError
from manifold_milvus.formats.header import Header
from manifold_milvus.formats.limits import LARGEST_TEXT_BYTES, checked_chunk_rows, require_size
from manifold_milvus.formats.options import ReadOptions
from manifold_milvus.formats.text import Row, Rows, is_number
from manifold_milvus.search.ids import WHOLE

_HEAD_ROWS, _HEAD_CELLS = 50, 2**17
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", re.ASCII),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?", re.ASCII),
}
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
_WHOLE_FLOAT = re.compile(r"(0|-?[1-9]\d{0,14})\.0+")


class Table:
    """The first rows tell the header, the decimal mark and the kind of each column."""

    def __init__(self, path: Path, rows: Rows, options: ReadOptions, separator: str = "") -> None:
        """A sheet has no ``separator``."""
        self.path, self._all_rows, self._options = path, rows, options
        self.spaced = separator == " "
        top = list(islice(rows(), _HEAD_ROWS))
        if not top:
            raise FileError(path, "is empty")
        header = Header(path, top, self.spaced, options.header)
        self.names, self.width, self.has_words = header.names, header.width, header.is_word2vec
        self.left_out = ["the lines above the table"] if header.has_title else []
        self._skip = header.first_data_row
        self.head = list(islice(self.rows(), max(_HEAD_ROWS, _HEAD_CELLS // self.width)))
        if not self.head:
            raise FileError(path, "has a header and no rows")

        self.kinds = [column_kind(self.cells(self.head, column)) for column in range(self.width)]
        self.numeric = [column for column, kind in enumerate(self.kinds) if kind in NUMERIC]
        self._decimal = options.decimal or self._decimal_mark()

    def rows(self) -> Iterator[Row]:
        """Each as wide as the table."""
        width, row = self.width, None
        for row in islice(self._all_rows(), self._skip, None):
            extra = len(row.cells) - width
            if (
                row.cells[0].startswith("#")
                and (extra or self.spaced)
                and not is_number(row.cells[-1])
            ):
                continue
            if extra == 0:
                yield row
            elif extra < 0 or not any(row.cells[width:]):
                yield Row(row.line, (row.cells + [""] * -extra)[:width])
            elif self.spaced and not self.names and not is_number(row.cells[extra]):
                yield Row(row.line, [" ".join(row.cells[: extra + 1]), *row.cells[extra + 1 :]])
            else:
                raise FileError(
                    self.path, f"line {row.line} has more than {width} cells; remove the others"
                )
        if row and self.names and _SUMMARY.fullmatch(label := row.cells[0]):
            raise FileError(
                self.path,
                f"line {row.line} has {label!r}, so it sums up the others; remove or rename it",
            )

    def all_rows(self) -> list[Row]:
        require_size(self.path, self.path.stat().st_size, LARGEST_TEXT_BYTES)
        return list(self.rows())

    def blocks(self, numbers_a_row: int = 0) -> Iterator[list[Row]]:
        size = checked_chunk_rows(self.path, (max(numbers_a_row, self.width),)) // 8 + 1
        rows = self.rows()
        return iter(lambda: list(islice(rows, size)), [])

    @staticmethod
    def cells(block: Sequence[Row], column: int) -> list[str]:
        return [cells[column] for _, cells in block]

    def require_ids(self, block: Sequence[Row], column: int) -> None:
        for line, cells in block:
            if not cells[column] or (not self.names and "\n" in cells[column]):
                cause = "an unmatched quote" if cells[column] else "no id"
                raise FileError(self.path, f"line {line} has {cause}; mend or remove the line")

    def ids(self, block: Sequence[Row], column: int) -> list[str]:
        """Data frames write whole numbers as 7.0, which is the id 7."""
        self.require_ids(block, column)
        cells = self.cells(block, column)
        if not all(map(_WHOLE_FLOAT.fullmatch, self.cells(self.head, column))):
            return cells
        return [cell.partition(".")[0] if _WHOLE_FLOAT.fullmatch(cell) else cell for cell in cells]

    def numbers(self, block: Sequence[Row], columns: Sequence[int]) -> Array:
        """Missing cells become NaN, which validation then names by row."""
        chosen = np.array([cells for _, cells in block], object)[:, columns]
        if self._decimal == ".":
            try:
                return chosen.astype(float)
            except ValueError:
                pass  # the slow way knows more spellings, and names the line
        rows = zip(block, chosen.tolist(), strict=True)
        return np.array([[self._number(cell, row.line) for cell in cells] for row, cells in rows])

    def vectors(self, block: Sequence[Row], column: int) -> list[Array]:
        """Cells such as [1, 2], or as NumPy prints them, [1 2]."""

        def vector(line: int, cell: str) -> Array:
            try:
                if cell[:1] == "[" and "," in cell:
                    return np.array(json.loads(cell), float)
            except ValueError:
                pass
            numbers = re.sub(r"^(array|tensor)|, *dtype=.*|[\[\](){},;|]", " ", cell).split()
            if "..." in numbers:
                raise FileError(self.path, f"line {line} has a vector cut short by '...'")
            return np.array([self._number(number, line, ".") for number in numbers])

        return [vector(line, cells[column]) for line, cells in block]

    def values(self, block: Sequence[Row], column: int) -> list[Any]:
        """A column of metadata: numbers if its first cells all are, and otherwise text."""
        head = [cell for cell in self.cells(self.head, column) if cell.lower() not in MISSING]
        if self.kinds[column] == "code" or not all(map(is_number, head)):
            return [cell or None for cell in self.cells(block, column)]

        def value(line: int, cell: str) -> Any:
            if cell.lower() in MISSING:
                return None
            if self.kinds[column] != "real" and WHOLE.fullmatch(cell):
                return int(cell)
            is_real = is_number(cell) and not CODE.fullmatch(cell)
            return self._number(cell, line) if is_real else cell

        return [value(line, cells[column]) for line, cells in block]

    def _number(self, cell: str, line: int, decimal: str = "") -> float:
        decimal, plain = decimal or self._decimal, cell.replace("−", "-")
        other = "." if decimal == "," else ","
        if other in plain and _GROUPED[decimal].fullmatch(plain):
            if decimal not in plain and not self._options.decimal:
                raise FileError(
                    self.path,
                    f"line {line} has {cell!r}; if {other!r} groups thousands, pass "
                    f"`--decimal {decimal}`",
                )
            plain = plain.replace(other, "")
        try:
            if other not in plain:
                return float(plain.replace(",", "."))
        except ValueError:
            if cell.lower() in MISSING:
                return np.nan
        raise FileError(
            self.path,
            f"line {line} has {cell[:40]!r} where a plain number with the decimal mark {decimal!r} "
            "belongs; remove units and notes",
        )

    def _decimal_mark(self) -> str:
        cells = (cell for column in self.numeric for cell in self.cells(self.head, column))
        marked = [cell for cell in cells if ("," in cell or "." in cell) and is_number(cell)]
        if not (commas := [cell for cell in marked if "," in cell]):
            return "."
        if not all(map(_GROUPED["."].fullmatch, commas)):
            return ","
        if not any("." in cell for cell in marked):
            raise FileError(
                self.path,
                f"has numbers such as {commas[0]!r}, whose comma may mark decimals or thousands; "
                "pass `--decimal ,` or `--decimal .`",
            )
        return "."
