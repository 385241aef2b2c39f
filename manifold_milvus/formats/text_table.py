"""CSV and TSV as people save them: finding the table in the text, and the numbers in the table."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from manifold_milvus.arrays import Array
from manifold_milvus.formats.source import WHOLE, FileError, ReadOptions, checked_chunk_rows

# The first wins a tie, and the last two also occur within the cells of the others.
_SEPARATORS = ("\t", ";", "|", ",", " ")
_HEAD_LINES, _HEAD_BYTES = 50, 16 * 2**20
_NUMBER = re.compile(
    r"[+-]?((\d+([.,]\d+)*\.?|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII
)
_PADDED_OR_LONG = re.compile(r"[+-]?(0\d.*|\d{16,})", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+", re.ASCII)
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
_MISSING = ("", "na", "n/a", "nan", "null", "#n/a")

Kind = Literal["whole", "real", "text"]


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.replace("−", "-")) is not None


@dataclass(frozen=True)
class _Census:
    rows: int
    numeric: list[int]
    kinds: list[Kind]
    decimal: str


class TextTable:
    """Cells as text, in blocks that are indexed by their line in the file."""

    def __init__(self, path: Path, options: ReadOptions, *, of_labels: bool = False) -> None:
        self.path, self._options = path, options
        with path.open(encoding="utf-8-sig") as stream:
            head = stream.read(_HEAD_BYTES).split("\n", _HEAD_LINES)
        lines = head[:-1] if len(head) > _HEAD_LINES else head
        # Labels hold spaces far more often than they are separated by them.
        separators = _SEPARATORS[:-1] if of_labels else _SEPARATORS
        self._separator = max(separators, key=lambda mark: _plausibility(_split(lines, mark)))
        self._skip, self.names, self.width = self._find_table(_split(lines, self._separator))
        self._block_rows = checked_chunk_rows(path, (self.width,)) // 4 + 1

    @property
    def count(self) -> int:
        return self._census.rows

    @property
    def numeric(self) -> list[int]:
        """The columns that hold mostly numbers. A stray word in one is an error, not a label."""
        return self._census.numeric

    @property
    def fractional(self) -> list[int]:
        return [column for column in self.numeric if self._census.kinds[column] == "real"]

    def blocks(self) -> Iterator[pd.DataFrame]:
        reader = pd.read_csv(
            self.path,
            sep=r"\s+" if self._separator == " " else self._separator,
            header=None,
            names=range(self.width + 1),
            index_col=False,
            skiprows=self._skip,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            encoding="utf-8-sig",
            chunksize=self._block_rows,
        )
        with reader:
            for block in reader:
                cells = block.fillna("").map(str.strip).set_axis(block.index + self._skip + 1)
                cells = cells[(cells != "").any(axis=1) & (cells[0] != "```")]
                if (extra := cells.pop(self.width) != "").any():
                    raise FileError(
                        self.path, f"line {extra.idxmax()} has more than {self.width} cells"
                    )
                if len(cells):
                    yield cells

    def numbers(self, block: pd.DataFrame, columns: Sequence[int]) -> Array:
        """Missing cells become NaN, which validation then names by row."""
        values = np.empty((len(block), len(columns)))
        for position, column in enumerate(columns):
            values[:, position] = [self._number(cell, line) for line, cell in block[column].items()]
        return values

    def values(self, block: pd.DataFrame, column: int) -> list[Any]:
        """A column of metadata: numbers if all its cells are, and otherwise text as written."""
        kind = self._census.kinds[column]
        if kind == "text":
            return [cell or None for cell in block[column]]

        def value(line: int, cell: str) -> float | None:
            if cell.lower() in _MISSING:
                return None
            return int(cell) if kind == "whole" else self._number(cell, line)

        return [value(line, cell) for line, cell in block[column].items()]

    def _number(self, cell: str, line: int) -> float:
        decimal = self._census.decimal
        try:
            if ("." if decimal == "," else ",") not in cell and "_" not in cell:
                return float(cell.replace(",", ".").replace("−", "-"))
        except ValueError:
            if cell.lower() in _MISSING:
                return np.nan
        raise FileError(
            self.path,
            f"line {line} has {cell[:40]!r} where a plain number with the decimal mark {decimal!r} "
            "belongs; remove units, thousands separators and notes",
        )

    @cached_property
    def _census(self) -> _Census:
        rows, plain_commas = 0, 0
        numbers, words, whole = (np.zeros(self.width, int) for _ in range(3))
        codes, example = np.zeros(self.width, bool), ""
        for block in self.blocks():
            rows, last = rows + len(block), block.iloc[-1]
            for column in range(self.width):
                cells = [cell for cell in block[column] if cell.lower() not in _MISSING]
                found = [cell for cell in cells if _is_number(cell)]
                numbers[column] += len(found)
                words[column] += len(cells) - len(found)
                whole[column] += sum(1 for cell in found if WHOLE.fullmatch(cell))
                codes[column] |= any(map(_PADDED_OR_LONG.fullmatch, found))
                if len(found) * 2 > len(cells):
                    commas = [cell for cell in found if "," in cell]
                    example = example or "".join(commas[:1])
                    plain_commas += sum(not _MAYBE_THOUSANDS.fullmatch(cell) for cell in commas)
        if rows > 2 and (label := next(filter(_SUMMARY.fullmatch, last.iloc[:1]), None)):
            raise FileError(
                self.path,
                f"line {last.name} has {label!r}, so it sums up the others; remove or rename it",
            )
        if example and not plain_commas and not self._options.decimal:
            raise FileError(
                self.path,
                f"has numbers such as {example!r}, whose comma may mark decimals or thousands; "
                "pass --decimal , or remove the thousands separators",
            )
        conditions = [words > 0, whole == numbers, codes]
        kinds = np.select(conditions, ["text", "whole", "text"], "real").tolist()
        numeric = np.flatnonzero((numbers > 0) & (numbers >= words)).tolist()
        return _Census(rows, numeric, kinds, self._options.decimal or ("," if example else "."))

    def _find_table(self, rows: list[list[str]]) -> tuple[int, list[str] | None, int]:
        """How many lines precede the data, the header if there is one, and the table's width."""
        filled = [(number, row) for number, row in enumerate(rows) if any(row) and row[0] != "```"]
        if not filled:
            raise FileError(self.path, "is empty")
        width = _usual_width([row for _, row in filled])
        while len(filled) > 1 and _is_title(filled[0][1], filled[1][1], width):
            del filled[0]
        (number, first), body = filled[0], [row for _, row in filled[1:]]
        if not self._is_header(number, first, body):
            return number, None, width
        if len(first) == width - 1 and any(row[-1] for row in body):
            first = ["", *first]  # R leaves out the name of the column of row names
        width = max(width, len(first))
        return number + 1, [first[0].lstrip("# "), *first[1:], *[""] * (width - len(first))], width

    def _is_header(self, number: int, first: list[str], body: list[list[str]]) -> bool:
        if self._options.header is not None:
            return self._options.header
        numerals = [cell for cell in first if _is_number(cell)]
        if not numerals:
            return True
        below = body[0] if body else first
        named = any(
            not _is_number(cell) and _is_number(under)
            for cell, under in zip(first, below, strict=False)
        )
        # pandas names unnamed columns 0, 1, 2, …
        counting = len(numerals) > 1 and numerals == [str(n) for n in range(len(numerals))]
        if counting and (named or (len(numerals) > 3 and not all(map(WHOLE.fullmatch, below)))):
            return True
        gaps_only = all(_is_number(cell) or cell.lower() in _MISSING for cell in first)
        if (named and not gaps_only) or (counting and body):
            raise FileError(
                self.path,
                f"line {number + 1} may be a header or data; pass --header or --no-header",
            )
        return False


def _split(lines: list[str], separator: str) -> list[list[str]]:
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    rows = (
        next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) for line in lines
    )
    return [[cell.strip() for cell in row] for row in rows]


def _usual_width(rows: list[list[str]]) -> int:
    with_numbers = [row for row in rows if any(map(_is_number, row))]
    widths = Counter(map(len, with_numbers or rows))
    return max(widths, key=lambda width: (widths[width], width))


def _plausibility(rows: list[list[str]]) -> tuple[bool, float]:
    """Whether a separator gives a regular table, and how little of it is left as words."""
    filled = [row for row in rows if any(row)]
    if not filled:
        return False, 0.0
    width = _usual_width(filled)
    regular = [row for row in filled if len(row) == width]
    numbers = sum(len(cell) + 1 for row in regular for cell in row if _is_number(cell))
    return width > 1 and (numbers > 0 or 2 * len(regular) > len(filled)), numbers


def _is_title(row: list[str], following: list[str], width: int) -> bool:
    if _is_number(row[0]) or 2 * sum(map(_is_number, row)) > len(row):
        return False
    above_numbers = not any(map(_is_number, row)) and any(map(_is_number, following))
    if above_numbers and len(row) == width - 1 > 1:
        return not all(row)  # R's header, unless it is Excel's "sep=;"
    cells = sum(map(bool, row))
    return len(row) != width or (cells == 1 < width and bool(row[0]))
