"""Text and spreadsheets as rows of cells."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cache
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import chardet
import clevercsv

from manifold_milvus.formats.chunks import FileError
from manifold_milvus.formats.names import choices, find_name
from manifold_milvus.formats.options import ReadOptions

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")
_HEAD_BYTES, _SNIFFED_CHARACTERS, _LONGEST_CELL = 2**22, 2**14, 2**24
SEPARATORS = {",": ",", ";": ";", "|": "|", "tab": "\t", "space": " "}
_DIGITS = r"\d+([.,]\d+|\.)?|[.,]\d+|\d{1,3}(,\d{3})+(\.\d+)?|\d{1,3}(\.\d{3})+(,\d+)?"
_NUMBER = re.compile(
    rf"[+−-]?(({_DIGITS})(e[+−-]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII
)
_VECTOR = re.compile(r"(array\(|tensor\()?[\[({][\s\[]*[+-]?[\d.].*[\])}]", re.DOTALL)
# The letters of "nan" and of an exponent do not count.
_TWO_LETTERS = re.compile("[b-df-mo-z]{2}")
_BRACKETED = re.compile(r"[\[({][-+\d\s.,;e\[\]]+[\])}]")
_BETWEEN_NUMBERS = re.compile(r"[\s,;|]+")
_WORD = re.compile(r"[^ \t\n]+")


class Row(NamedTuple):
    line: int
    cells: list[str]


Rows = Callable[[], Iterator[Row]]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_vector(cell: str) -> bool:
    # "tensor(" may stand at its start, and ", dtype=float32)" at its end.
    middle = cell[len("tensor") : -len(", dtype=float32)")]
    is_bracketed = _VECTOR.fullmatch(cell) and not _TWO_LETTERS.search(middle)
    is_accountants_minus = cell[:1] == "(" and is_number(cell[1:-1])
    return bool(is_bracketed and not is_accountants_minus) or is_bare_vector(cell)


def is_bare_vector(cell: str) -> bool:
    """Fractions with no brackets around them. Whole numbers alone may be tags, or a telephone's."""
    parts = _BETWEEN_NUMBERS.split(cell, 4)[:4]
    return "." in cell and len(parts) > 1 and all(map(is_number, parts)) and not is_number(cell)


def open_text(path: Path) -> TextIO:
    with path.open("rb") as stream:
        found = chardet.detect(
            stream.read(_HEAD_BYTES), max_bytes=_HEAD_BYTES, include_encodings=_ENCODINGS
        )
    return path.open(encoding=(found["encoding"] or "ascii").replace("ascii", "utf-8"))


def text_rows(path: Path, options: ReadOptions, *, of_labels: bool = False) -> tuple[Rows, str]:
    """The rows that are not empty, and what separates their cells."""
    with open_text(path) as stream:
        lines = filter(str.strip, stream.readlines(_SNIFFED_CHARACTERS))
    head = "".join(lines)[: 4 * _SNIFFED_CHARACTERS]
    # What stands within brackets is one cell, whatever separates its numbers.
    head = _BRACKETED.sub("0", head)
    marks = _possible_separators(path, head, options, of_labels)
    dialect = clevercsv.Detector().detect(head, marks)
    if dialect is None:
        raise FileError(path, f"has no clear separator; pass {separator_choices(head)}")
    separator = dialect.delimiter or ("\t" if len(marks) > 1 else marks[0])
    # Between spaces a quote is a word like any other, unless R has quoted every name.
    if separator == " ":
        quoted = dialect.quotechar == '"' and '"' in head.partition("\n")[0]
    else:
        quoted = separator != "\t" or dialect.quotechar == '"' or '"' not in head

    def rows() -> Iterator[Row]:
        with open_text(path) as stream:
            for row in _split(stream, separator, quoted):
                if "\n" in "".join(row.cells) and _swallows_rows(row.cells, separator):
                    raise FileError(path, f"line {row.line} has an unmatched quote; mend it")
                yield row

    return rows, separator


def _possible_separators(path: Path, head: str, options: ReadOptions, of_labels: bool) -> list[str]:
    if options.separator and not of_labels:
        return [SEPARATORS[options.separator]]
    lines = head.splitlines() or [""]
    row = lines[len(lines) // 2].strip()
    # A comma within such numbers marks their decimals.
    if " " in row and not of_labels and all(map(is_number, row.split())):
        return [" "]
    if path.suffix.lower() == ".tsv" and "\t" in head:
        return ["\t"]
    # Labels hold spaces far more often than they are separated by them.
    return [mark for mark in SEPARATORS.values() if mark != " " or not of_labels]


def separator_choices(text: str) -> str:
    present = [name for name, mark in SEPARATORS.items() if mark in text]
    return choices("--separator", present or SEPARATORS)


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
        if len(names) > 1 and not options.key:  # a sheet without numbers holds notes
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
    with_numbers = [row for row in filled if _has_numbers([row])]
    widths = Counter(len(row.cells) for row in with_numbers or filled)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _split(lines: Iterable[str], separator: str, quoted: bool) -> Iterator[Row]:
    if not quoted:
        for line, text in enumerate(lines, 1):
            # Not str.split alone, to which a no-break space is no word.
            words = text.split() if text.isascii() else _WORD.findall(text)
            cells = words if separator == " " else list(map(str.strip, text.split(separator)))
            if any(cells):
                yield Row(line, cells)
        return
    if separator == " ":
        lines = (" ".join(text.split()) for text in lines)
    reader, line = _own_csv().reader(lines, delimiter=separator, skipinitialspace=True), 1
    for found in reader:
        if any(cells := list(map(str.strip, found))):
            yield Row(line, cells)
        line = reader.line_num + 1


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Whether a cell of several lines has one that looks like a whole row."""
    lines = (line for cell in cells if not is_vector(cell) for line in cell.split("\n")[1:])
    return any(
        len(parts) >= len(cells) and any(is_number(part.strip()) for part in parts)
        for parts in (line.split(separator) for line in lines)
    )


@cache
def _own_csv() -> Any:
    """A second instance of Python's parser, since the limit on a cell is the whole module's."""
    spec: Any = find_spec("_csv")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(_LONGEST_CELL)
    return module
