"""Text and spreadsheets as rows of cells."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, TextIO

import chardet

from manifold_milvus.formats.source import FileError, ReadOptions, choices, find_name

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")
_HEAD_BYTES, _HEAD_LINES = 2**22, 50
_NUMBER = re.compile(
    r"[+−-]?((\d+([.,]\d+)*\.?|[.,]\d+)(e[+−-]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII
)
_VECTOR = re.compile(r"(array\(|tensor\()?[\[({][\s\[]*[+-]?[\d.].*[\])}]", re.DOTALL)
_WORD = re.compile(r"[^ \t\n]+")


class Row(NamedTuple):
    line: int
    cells: list[str]


Rows = Callable[[], Iterator[Row]]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_vector(cell: str) -> bool:
    return _VECTOR.fullmatch(cell) is not None and not re.search("[b-df-mo-z]{2}", cell[6:-16])


def open_text(path: Path) -> TextIO:
    with path.open("rb") as stream:
        found = chardet.detect(
            stream.read(_HEAD_BYTES), max_bytes=_HEAD_BYTES, include_encodings=_ENCODINGS
        )
    return path.open(encoding=(found["encoding"] or "ascii").replace("ascii", "utf-8"))


def text_rows(path: Path, *, of_labels: bool = False) -> tuple[Rows, bool]:
    """The rows that are not empty, and whether spaces separate their cells."""
    with open_text(path) as stream:
        head = stream.readlines(_HEAD_BYTES)
    head = head[: _HEAD_LINES if all(line.count('"') % 2 == 0 for line in head[:50]) else 2000]
    # Between spaces, a quote is a word like any other, unless R has quoted every name.
    is_from_r = all(line.count('"') % 2 == 0 for line in head) and '"' in "".join(head[:1])
    # The first wins a tie. Labels hold spaces far more often than they are separated by them.
    dialects = [*((mark, True) for mark in "\t;|,"), ("\t", False), (" ", is_from_r)]
    dialect = max(dialects[: 4 if of_labels else None], key=lambda d: _plausibility(head, *d))

    def rows() -> Iterator[Row]:
        with open_text(path) as stream:
            for row in _split(stream, *dialect):
                if "\n" in "".join(row.cells) and _swallows_rows(row.cells, dialect[0]):
                    raise FileError(path, f"line {row.line} has an unmatched quote; mend it")
                yield row

    return rows, dialect[0] == " "


def sheet_rows(path: Path, options: ReadOptions) -> tuple[Rows, str]:
    """The rows of the only sheet that has any, or of ``options.key``, and that sheet's name."""
    from openpyxl import load_workbook

    def rows_of(name: str) -> Iterator[Row]:
        with closing(load_workbook(path, read_only=True, data_only=True)) as book:
            book[name].reset_dimensions()
            for line, values in enumerate(book[name].iter_rows(values_only=True), 1):
                if any(cells := ["" if value is None else str(value).strip() for value in values]):
                    yield Row(line, cells)

    with closing(load_workbook(path, read_only=True)) as book:
        names = [sheet.title for sheet in book.worksheets if any(map(any, sheet.values))]
        if names[1:] and not options.key:  # a sheet without numbers holds notes
            names = [name for name in names if _has_numbers(rows_of(name))] or names
    if options.key or len(names) != 1:
        if not names:
            raise FileError(path, "is empty")
        if not (chosen := find_name(names, options.key)):
            raise FileError(path, f"needs its sheet named; pass {choices('--key', names)}")
        names = [chosen]
    return lambda: rows_of(names[0]), names[0]


def _has_numbers(rows: Iterable[Row]) -> bool:
    return any(is_number(cell) or is_vector(cell) for _, cells in rows for cell in cells)


def usual_width(rows: Iterable[Row]) -> int:
    filled = list(rows)
    widths = Counter(len(row.cells) for row in [r for r in filled if _has_numbers([r])] or filled)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _split(lines: Iterable[str], separator: str, quoted: bool) -> Iterator[Row]:
    if not quoted:
        for line, text in enumerate(lines, 1):
            # Not str.split alone, to which a no-break space is no word.
            words = text.split() if text.isascii() else _WORD.findall(text)
            cells = words if separator == " " else list(map(str.strip, text.split(separator)))
            if any(cells) and cells != ["```"]:
                yield Row(line, cells)
        return
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    if separator == " ":
        lines = (" ".join(text.split()) for text in lines)
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    for found in reader:
        if any(cells := list(map(str.strip, found))) and not cells[0].startswith("```"):
            yield Row(line, cells)
        line = reader.line_num + 1


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Whether a cell of several lines has one that looks like a whole row."""
    lines = (line for cell in cells if not is_vector(cell) for line in cell.split("\n")[1:])
    return any(
        len(parts) >= len(cells) and any(is_number(part.strip()) for part in parts)
        for parts in (line.split(separator) for line in lines)
    )


def _plausibility(head: list[str], separator: str, quoted: bool) -> tuple[bool, int]:
    """Whether a dialect gives a regular table, and how little of it is left as words."""
    rows: list[Row] = []
    with suppress(csv.Error):
        rows.extend(_split(head, separator, quoted))
    width = usual_width(rows)
    regular = [cells for _, cells in rows if len(cells) == width]
    cells = [cell for row in regular for cell in row]
    in_vectors = sum(len(cell) + 3 for cell in cells if is_vector(cell))
    numbers = in_vectors + sum(len(cell) + 1 for cell in cells if is_number(cell))
    return (width > 1 or in_vectors > 0) and (numbers > 0 or 2 * len(regular) > len(rows)), numbers
