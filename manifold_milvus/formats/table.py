"""Finding the table among rows of cells, and the numbers in the table."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.formats.source import (
    LARGEST_TEXT_BYTES,
    FileError,
    ReadOptions,
    checked_chunk_rows,
    counts_up,
    require_size,
)
from manifold_milvus.formats.text import Row, Rows, is_number, is_vector, usual_width
from manifold_milvus.search.ids import WHOLE

_HEAD_ROWS, _HEAD_CELLS = 50, 2**17
_CODE = re.compile(r"[+-]?(0\d.*|\d{16,})", re.ASCII)
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", re.ASCII),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?", re.ASCII),
}
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
_UNIT = re.compile(r"[\[(]\D*[\])]")
_WHOLE_FLOAT = re.compile(r"(0|-?[1-9]\d{0,14})\.0+")
_MISSING = ("", "na", "n/a", "nan", "null", "#n/a")

# A code is made of digits, but is text, such as 007. A stray word makes no column text.
Kind = Literal["whole", "real", "code", "vector", "text", "empty"]
NUMERIC = ("whole", "real", "code")


class Table:
    """The first rows tell the header, the decimal mark and the kind of each column."""

    def __init__(self, path: Path, rows: Rows, options: ReadOptions, separator: str = "") -> None:
        """A sheet has no ``separator``."""
        self.path, self._all_rows, self._options = path, rows, options
        self.separator, self.spaced = separator, separator == " "
        self.left_out: list[str] = []
        top = list(islice(rows(), _HEAD_ROWS))
        if not top:
            raise FileError(path, "is empty")
        self.width = usual_width(top)
        self.has_words = self._starts_as_word2vec(top[0].cells)

        start = self._first_row(top)
        self.names = self._header(top[start], [cells for _, cells in top[start + 1 :]])
        self._skip = start if self.names is None else start + 1
        self.head = list(islice(self.rows(), max(_HEAD_ROWS, _HEAD_CELLS // self.width)))
        if not self.head:
            raise FileError(path, "has a header and no rows")

        self.kinds = [_kind(self.cells(self.head, column)) for column in range(self.width)]
        self.numeric = [column for column, kind in enumerate(self.kinds) if kind in NUMERIC]
        self._decimal = options.decimal or self._decimal_mark()

    def _starts_as_word2vec(self, cells: list[str]) -> bool:
        """Its first line has the number of words and of their coordinates."""
        if not self.spaced or len(cells) != 2 or not all(map(str.isdecimal, cells)):
            return False
        return self.width > 2 and int(cells[1]) == self.width - 1

    def _first_row(self, top: list[Row]) -> int:
        """The place of the header or, without one, of the first row of data."""
        start = 1 if self.has_words else 0
        while start + 1 < len(top) and self._is_title(top[start], top[start + 1]):
            self.left_out = ["the lines above the table"]
            start += 1
        return start

    def rows(self) -> Iterator[Row]:
        """Each as wide as the table."""
        width, row = self.width, None
        for row in islice(self._all_rows(), self._skip, None):
            if (extra := len(row.cells) - width) == 0:
                yield row
            elif row.cells[0].startswith("#") and not is_number(row.cells[-1]):
                continue
            elif extra < 0 or not any(row.cells[width:]):
                yield Row(row.line, (row.cells + [""] * -extra)[:width])
            elif self.names and _is_side_note(row.cells[width:]):
                self.left_out = list(dict.fromkeys([*self.left_out, "the notes beside the table"]))
                yield Row(row.line, row.cells[:width])
            elif self.spaced and not self.names and not is_number(row.cells[extra]):
                yield Row(row.line, [" ".join(row.cells[: extra + 1]), *row.cells[extra + 1 :]])
            else:
                raise FileError(self.path, f"line {row.line} has more than {width} cells")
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
        head = [cell for cell in self.cells(self.head, column) if cell.lower() not in _MISSING]
        if self.kinds[column] == "code" or not all(map(is_number, head)):
            return [cell or None for cell in self.cells(block, column)]

        def value(line: int, cell: str) -> Any:
            if cell.lower() in _MISSING:
                return None
            if self.kinds[column] != "real" and WHOLE.fullmatch(cell):
                return int(cell)
            is_real = is_number(cell) and not _CODE.fullmatch(cell)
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
            if cell.lower() in _MISSING:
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

    def _is_title(self, row: Row, following: Row) -> bool:
        cells, width = self._uncommented(row.cells), self.width
        if is_number(cells[0]) or 2 * sum(map(is_number, cells)) > len(cells):
            return False
        above_numbers = not any(map(is_number, cells)) and any(map(is_number, following.cells))
        if above_numbers and all(cells) and cells is row.cells and len(cells) == width - 1 > 1:
            return False  # R leaves out the name of the column of row names
        is_lone = sum(map(bool, cells)) == 1 < width and bool(cells[0])
        return is_lone or not (len(cells) == width or (above_numbers and _fills(cells, following)))

    def _header(self, row: Row, body: list[list[str]]) -> list[str] | None:
        first = self._uncommented(row.cells)
        if not self._is_header(row.line, first, body):
            return None
        if len(first) == self.width - 1 and any(cells[-1] for cells in body):
            first = ["", *first]
        self.width = max(self.width, len(first))
        return [first[0].lstrip("# "), *first[1:], *[""] * (self.width - len(first))]

    def _uncommented(self, cells: list[str]) -> list[str]:
        is_comment = self.spaced and cells[0] == "#" and len(cells) != self.width
        if not is_comment:
            return cells
        return [cell for cell in cells[1:] if not _UNIT.fullmatch(cell)] or cells

    def _is_header(self, line: int, first: list[str], body: list[list[str]]) -> bool:
        if self._options.header is not None or self.has_words:
            return bool(self._options.header)
        if not (numerals := [cell for cell in first if is_number(cell) or is_vector(cell)]):
            return True
        below = [_kind([row[n] for row in body if n < len(row)]) for n in range(len(first))]
        pairs = list(zip(first, below, strict=True))
        odd = [cell for cell, kind in pairs if kind in NUMERIC and not is_number(cell)]
        has_row_names = len(body) > 1 and {row[0] for row in body} <= set(first[1:])
        # pandas names unnamed columns 0, 1, 2, …
        counting = len(numerals) > 1 and counts_up(numerals) and numerals[0] == "0"
        if (odd and (has_row_names or counting)) or (counting and "real" in below[3:]):
            return True
        if counting and not first[0] and body:
            return True
        if any(cell.lower() not in _MISSING for cell in odd) or (counting and body):
            raise FileError(
                self.path, f"line {line} may be a header or data; pass `--header` or `--no-header`"
            )
        return has_row_names and not is_number(first[0])


def _is_side_note(cells: list[str]) -> bool:
    """Words that an empty cell keeps apart from the table, with whatever follows them."""
    return not cells[0] and not is_number(next(filter(None, cells)))


def _fills(header: list[str], row: Row) -> bool:
    """Whether a row has a cell for each name, and beyond them only empty ones."""
    return len(header) <= len(row.cells) and not any(row.cells[len(header) :]) and all(header)


def _kind(cells: Sequence[str]) -> Kind:
    filled = [cell for cell in cells if cell.lower() not in _MISSING]
    numbers = list(filter(is_number, filled))
    if not filled:
        return "real" if "nan" in map(str.lower, cells) else "empty"
    if 2 * len(numbers) < len(filled):
        return "vector" if 2 * sum(map(is_vector, filled)) > len(filled) else "text"
    if all(map(WHOLE.fullmatch, numbers)):
        return "whole"
    return "code" if any(map(_CODE.fullmatch, numbers)) else "real"
