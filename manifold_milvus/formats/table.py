"""A table of cells: its header, and the numbers, vectors, ids and metadata in it."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.formats.chunks import Refusal, as_file_ids, counts_up, question
from manifold_milvus.formats.limits import LARGEST_TEXT_BYTES, require_size
from manifold_milvus.formats.options import ReadOptions
from manifold_milvus.formats.text import Row, is_number, is_vector, read_rows
from manifold_milvus.search.ids import is_whole

# A code is made of digits, but is text, such as 007. A stray word makes no column text.
Kind = Literal["whole", "real", "code", "vector", "text", "empty"]
NUMERIC = ("whole", "real", "code")
_CODE = re.compile(r"[+-]?(0\d.*|\d{16,})|\+\d{8,}", re.ASCII)
_MISSING = ("", "na", "n/a", "nan", "null", "#n/a")
_HEAD_ROWS, _HEAD_CELLS = 50, 2**17
# What stands before a comment's names, as in "# format:", and the units among them.
_NO_NAME = re.compile(r"^#+([^:]*:)?|\s[\[(]\D*?[\])]")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", re.ASCII),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?", re.ASCII),
}
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
_FLOAT = re.compile(r"(0|-?[1-9]\d*)\.0+|-?\d(\.\d+)?e\+\d+", re.ASCII)


class Table:
    """The first rows tell the header, the decimal mark and the kind of each column.

    Without a header, the columns are named 1, 2, 3.
    """

    def __init__(self, path: Path, options: ReadOptions, *, of_labels: bool = False) -> None:
        self._path, self._options = path, options
        self._all_rows, self._spaced = read_rows(path, options, of_labels=of_labels)
        if not (top := list(islice(self._all_rows(), _HEAD_ROWS))):
            raise Refusal("is empty")
        self._find_header(top)
        self.head = list(islice(self.rows(), max(_HEAD_ROWS, _HEAD_CELLS // len(self.names))))
        if not self.head:
            raise Refusal("has a header and no rows")
        self.kinds = [_kind(cells_of(self.head, column)) for column in range(len(self.names))]
        self.numeric = [column for column, kind in enumerate(self.kinds) if kind in NUMERIC]
        self._decimal = options.decimal or self._decimal_mark()

    def _find_header(self, top: list[Row]) -> None:
        rows = [_uncommented(cells, self._spaced) for _, cells in top]
        widths = Counter(map(len, [cells for cells in rows if _numerals(cells)] or rows))
        width = max(widths, key=lambda own: (widths[own], own))
        # word2vec's first line has the number of words and of their coordinates.
        self.has_words = self._spaced and width > 2 and rows[0][1:] == [str(width - 1)]
        start = int(self.has_words)
        while start + 1 < len(rows) and _is_title(top[start], rows[start], rows[start + 1], width):
            start += 1
        self.left_out = ["the lines above the table"] if start > self.has_words else []

        first, body, is_header = rows[start], rows[start + 1 :], self._options.header
        if is_header is None:
            is_header = not self.has_words and _is_header(top[start].line, first, body)
        self.has_header, self._skip = is_header, start + is_header
        self.names = [str(column + 1) for column in range(width)]
        if is_header:
            if len(first) == width - 1 and any(cells[-1] for cells in body):
                first = ["", *first]
            self.names = [first[0].lstrip("# "), *first[1:], *[""] * (width - len(first))]

    def rows(self) -> Iterator[Row]:
        """Each as wide as the table."""
        width, row = len(self.names), None
        for row in islice(self._all_rows(), self._skip, None):
            line, cells = row
            extra = len(cells) - width
            if cells[0].startswith("#") and (extra or self._spaced) and _is_comment(cells):
                continue
            if extra == 0:
                yield row
            elif extra < 0 and self._spaced and self.has_header:
                raise Refusal(f"line {line} has fewer than {width} cells; write NA in each gap")
            elif extra < 0 or not any(cells[width:]):
                yield Row(line, (cells + [""] * -extra)[:width])
            elif self._spaced and not self.has_header and not is_number(cells[extra]):
                yield Row(line, [" ".join(cells[: extra + 1]), *cells[extra + 1 :]])
            else:
                raise Refusal(f"line {line} has more than {width} cells; remove the others")
        if row and self.has_header and _SUMMARY.fullmatch(label := row.cells[0]):
            raise Refusal(f"line {line} has {label!r}, so it sums up the rest; remove or rename it")

    def all_rows(self) -> list[Row]:
        require_size(self._path.stat().st_size, LARGEST_TEXT_BYTES)
        return list(self.rows())

    def all_names(self, rows: Sequence[Row]) -> list[str]:
        """A column without a name goes by its number, unless it is empty or counts the rows."""
        names = list(self.names)
        for column in (column for column, name in enumerate(names) if not name):
            if any(cells := cells_of(rows, column)) and not counts_up(cells):
                names[column] = f"column_{column + 1}"
        return names

    def survey(self, rows: Iterable[Row], columns: Iterable[int]) -> None:
        """Judge columns of metadata by all their cells, since one word makes a column text."""
        # For each column that may hold numbers: one cell of each form.
        samples = {c: dict[object, str]() for c in columns if self.kinds[c] in (*NUMERIC, "empty")}
        if not samples:
            return
        for _, cells in rows:
            for column, own in samples.items():
                if (cell := cells[column]).lower() not in _MISSING:
                    form = is_number(cell), is_whole(cell), bool(_CODE.fullmatch(cell))
                    own[form] = cell
        for column, own in samples.items():
            found = list(own.values())
            self.kinds[column] = _kind(found) if all(map(is_number, found)) else "text"

    def ids(self, block: Sequence[Row], column: int) -> list[str]:
        for line, cells in block:
            if not cells[column] or (not self.has_header and "\n" in cells[column]):
                cause = "an unmatched quote" if cells[column] else "no id"
                raise Refusal(f"line {line} has {cause}; mend or remove the line")
        return plain_ids(cells_of(block, column), cells_of(self.head, column))

    def numbers(self, block: Sequence[Row], columns: Sequence[int]) -> Array:
        """Missing cells become NaN, which validation then names by row."""
        chosen = np.array([cells for _, cells in block], object)[:, columns]
        if self._decimal == ".":
            with suppress(ValueError):  # the slow way knows more spellings, and names the line
                return chosen.astype(float)
        rows = zip(block, chosen.tolist(), strict=True)
        return np.array([[self._number(cell, row.line) for cell in cells] for row, cells in rows])

    def vector(self, row: Row, column: int) -> Array:
        """A cell such as [1, 2], or as NumPy prints it, [1 2]."""
        if (cell := row.cells[column])[:1] == "[" and "," in cell:
            with suppress(ValueError):
                return np.array(json.loads(cell), float)
        numbers = re.sub(r"^(array|tensor)|, *dtype=.*|[\[\](){},;|]", " ", cell).split()
        if "..." in numbers:
            raise Refusal(f"line {row.line} has a vector cut short by '...'")
        return np.array([self._number(number, row.line, ".") for number in numbers])

    def values(self, block: Sequence[Row], column: int) -> list[Any]:
        """A column of metadata, once it has been surveyed."""
        kind = self.kinds[column]
        if kind not in ("whole", "real", "empty"):
            return [cell or None for cell in cells_of(block, column)]

        def value(line: int, cell: str) -> Any:
            if cell.lower() in _MISSING:
                return None
            return int(cell) if kind == "whole" else self._number(cell, line)

        return [value(line, cells[column]) for line, cells in block]

    def _number(self, cell: str, line: int, decimal: str = "") -> float:
        decimal, plain = decimal or self._decimal, cell.replace("−", "-")
        other = "." if decimal == "," else ","
        if other in plain and _GROUPED[decimal].fullmatch(plain):
            if decimal not in plain and not self._options.decimal:
                problem = f"line {line} has {cell!r}, whose {other!r} may group thousands"
                raise question(problem, "--decimal", [decimal])
            plain = plain.replace(other, "")
        try:
            if other not in plain:
                return float(plain.replace(",", "."))
        except ValueError:
            if cell.lower() in _MISSING:
                return np.nan
        raise Refusal(
            f"line {line} has {cell[:40]!r} where a plain number with the decimal mark {decimal!r} "
            "belongs; remove units and notes"
        )

    def _decimal_mark(self) -> str:
        cells = (cell for column in self.numeric for cell in cells_of(self.head, column))
        marked = [cell for cell in cells if ("," in cell or "." in cell) and is_number(cell)]
        commas = [cell for cell in marked if "," in cell]
        if not all(map(_GROUPED["."].fullmatch, commas)):
            return ","
        if commas and not any("." in cell for cell in marked):
            problem = f"has {commas[0]!r}, whose comma may mark decimals or thousands"
            raise question(problem, "--decimal", [",", "."])
        return "."


def cells_of(block: Sequence[Row], column: int) -> list[str]:
    return [cells[column] for _, cells in block]


def plain_ids(cells: list[str], top: list[str]) -> list[str]:
    """Data frames and NumPy write the id 7 as 7.0 or 7e+00, which the ``top`` of a column shows."""
    if not all(is_whole(_as_integer(cell)) for cell in top):
        return cells
    return list(map(_as_integer, cells))


def _as_integer(cell: str) -> str:
    """Unchanged, unless it is a float that stands for exactly one integer."""
    if not _FLOAT.fullmatch(cell):
        return cell
    (number,) = as_file_ids([float(cell)])
    return str(number) if isinstance(number, int) else cell


def _kind(cells: Sequence[str]) -> Kind:
    filled = [cell for cell in cells if cell.lower() not in _MISSING]
    numbers = list(filter(is_number, filled))
    if not filled:
        return "real" if "nan" in map(str.lower, cells) else "empty"
    if 2 * len(numbers) < len(filled):
        return "vector" if 2 * sum(map(is_vector, filled)) > len(filled) else "text"
    if all(map(is_whole, numbers)):
        return "whole"
    return "code" if any(map(_CODE.fullmatch, numbers)) else "real"


def _numerals(cells: list[str]) -> list[str]:
    return [cell for cell in cells if is_number(cell) or is_vector(cell)]


def _is_comment(cells: list[str]) -> bool:
    """An id may start with # too."""
    may_be_id = cells[0].strip("#") != ""
    is_half_numbers = 2 * len(_numerals(cells)) >= len(cells)
    is_row = is_number(cells[-1]) or (may_be_id and is_half_numbers)
    return not is_row


def _uncommented(cells: list[str], spaced: bool) -> list[str]:
    """The names that a comment lists, if they are not cells already."""
    if not cells[0].startswith("#") or is_number(cells[-1]) or (any(cells[1:]) and not spaced):
        return cells
    return re.findall(r"[^\s,;]+", _NO_NAME.sub("", " ".join(cells))) or cells


def _is_title(row: Row, cells: list[str], following: list[str], width: int) -> bool:
    """A line of words that does not fit the table's columns."""
    if is_number(cells[0]) or 2 * len(_numerals(cells)) > len(cells):
        return False
    if width > 1 and cells[0] and not any(cells[1:]):
        return True
    may_be_names = all(cells) and not _numerals(cells) and _numerals(following)
    # R leaves out the name of the column of row names.
    lacks_one_name = len(cells) == width - 1 and not row.cells[0].startswith("#")
    ends_with_the_data = len(cells) <= len(following) and not any(following[len(cells) :])
    return len(cells) != width and not (may_be_names and (lacks_one_name or ends_with_the_data))


def _is_header(line: int, first: list[str], body: list[list[str]]) -> bool:
    """A header has no numbers, names the rows below it, or counts from 0 as pandas does."""
    numerals = _numerals(first)
    names_the_rows = len(body) > 1 and {row[0] for row in body} <= set(first[1:])
    if not numerals or (names_the_rows and not is_number(first[0])):
        return True
    kinds = [_kind([row[n] for row in body if n < len(row)]) for n in range(len(first))]
    above_numbers = [cell for cell, kind in zip(first, kinds, strict=True) if kind in NUMERIC]
    has_words = any(not is_number(cell) and cell.lower() not in _MISSING for cell in above_numbers)
    counts_from_0 = bool(body) and numerals[:2] == ["0", "1"] and counts_up(numerals)
    if counts_from_0 and (has_words or not first[0] or "real" in kinds[3:]):
        return True
    if has_words or counts_from_0:
        raise Refusal(f"line {line} may be a header or data; pass `--header` or `--no-header`")
    return False
