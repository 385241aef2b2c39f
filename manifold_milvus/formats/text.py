"""Text and spreadsheets as rows of cells."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from importlib.util import find_spec, module_from_spec
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import chardet

from manifold_milvus.formats.chunks import Refusal, question
from manifold_milvus.formats.names import find_name
from manifold_milvus.formats.options import ReadOptions

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")
_HEAD_BYTES, _SNIFFED_CHARACTERS, _SNIFFED_LINES, _LONGEST_CELL = 2**22, 2**14, 2**8, 2**24
_SEPARATORS = {"tab": "\t", "space": " "}
_DIGITS = r"\d+([.,]\d+|\.)?|[.,]\d+|\d{1,3}(,\d{3})+(\.\d+)?|\d{1,3}(\.\d{3})+(,\d+)?"
_NUMBER = re.compile(
    rf"[+−-]?(({_DIGITS})(e[+−-]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII
)
_VECTOR = re.compile(r"(array\(|tensor\()?[\[({][\s\[]*[+-]?[\d.].*[\])}]", re.DOTALL)
# The letters of "nan" and of an exponent do not count.
_TWO_LETTERS = re.compile("[b-df-mo-z]{2}")
_ENCLOSED = re.compile(r'"[^"]*"|[\[({][-+\d\s.,;e\[\]]+[\])}]')
_QUOTED_CELL = re.compile(r'(?m)(^|\t)"([^"]|"")+"(\t|$)')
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
    # Without brackets it takes a fraction, since whole numbers may be tags, or a telephone's.
    parts = _BETWEEN_NUMBERS.split(cell, 4)[:4]
    is_bare = "." in cell and all(map(is_number, parts)) and not is_number(cell)
    return bool(is_bracketed and not is_accountants_minus) or is_bare


def open_text(path: Path) -> TextIO:
    with path.open("rb") as stream:
        found = chardet.detect(
            stream.read(_HEAD_BYTES), max_bytes=_HEAD_BYTES, include_encodings=_ENCODINGS
        )
    return path.open(encoding=(found["encoding"] or "ascii").replace("ascii", "utf-8"))


def read_rows(path: Path, options: ReadOptions, *, of_labels: bool = False) -> tuple[Rows, bool]:
    """The rows that are not empty, and whether mere spaces separate their cells."""
    if path.suffix.lower() == ".xlsx":
        return partial(_sheet_rows, path, options.key), False
    with open_text(path) as stream:
        head = "".join(filter(str.strip, stream.readlines(_SNIFFED_CHARACTERS)))
    separator = options.separator or _separator(head, of_labels)
    separator = _SEPARATORS.get(separator, separator)
    reader = _quoted_rows if _has_quoted_cells(path, separator, head) else plain_rows
    return partial(reader, path, separator), separator == " "


def _has_quoted_cells(path: Path, separator: str, head: str) -> bool:
    """Between spaces and tabs a quote may be a word like any other."""
    if separator == " ":
        return re.search(r'"\S*"', head.partition("\n")[0]) is not None
    if separator != "\t":
        return True
    with open_text(path) as stream:
        lines = islice((line for line in stream if '"' in line), _SNIFFED_LINES)
        return _QUOTED_CELL.search("".join(lines)) is not None


def _separator(head: str, of_labels: bool) -> str:
    """Of tab, semicolon, comma and bar, that which the most lines have. Otherwise a space."""
    lines = [line.strip() for line in _ENCLOSED.sub("x", head).split("\n") if line.strip()]
    if not of_labels and re.search(r"\d +[-\d]", head) and all(map(is_number, head.split())):
        return " "  # though tabs may stand among the spaces
    body = lines[len(lines) // 2 :]  # below any title
    table = [line for line in lines if not line.startswith("#")]
    marks = [mark for mark in "\t;,|" if _share(mark, body) > 0.5 or _share(mark, table) > 0.5]
    if marks:
        return max(marks, key=lambda mark: _share(mark, lines))
    return " " if not of_labels and any(" " in line for line in body) else "\t"


def _share(mark: str, lines: list[str]) -> float:
    return sum(_separates(mark, line) for line in lines) / max(1, len(lines))


def _separates(mark: str, line: str) -> bool:
    """A decimal comma does not."""
    words = re.split(r"[\s;|]+", line)
    if mark == "," and len(words) > 1 and all(map(is_number, words[1:])):
        return "," in words[0] and not is_number(words[0])
    return mark in line


def _sheet_rows(path: Path, key: str | None) -> Iterator[Row]:
    """Of the only sheet that has any, or of the one that ``key`` names."""
    from openpyxl import load_workbook

    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        names = [sheet.title for sheet in book.worksheets if any(map(any, sheet.values))]
        if not names:
            raise Refusal("is empty")
        if not (name := names[0] if len(names) == 1 and not key else find_name(names, key)):
            raise question("needs its sheet named", "--key", names)
        book[name].reset_dimensions()
        for line, values in enumerate(book[name].values, 1):
            if any(cells := ["" if value is None else str(value).strip() for value in values]):
                yield Row(line, cells)


def plain_rows(path: Path, separator: str) -> Iterator[Row]:
    with open_text(path) as stream:
        for line, text in enumerate(stream, 1):
            # Not str.split alone, to which a no-break space is no word.
            words = text.split() if text.isascii() else _WORD.findall(text)
            cells = words if separator == " " else list(map(str.strip, text.split(separator)))
            if any(cells):
                yield Row(line, cells)


def _quoted_rows(path: Path, separator: str) -> Iterator[Row]:
    with open_text(path) as stream:
        lines = (" ".join(text.split()) for text in stream) if separator == " " else stream
        reader, line = _own_csv().reader(lines, delimiter=separator, skipinitialspace=True), 1
        for found in reader:
            if reader.line_num > line and _swallows_rows(found, separator):
                raise Refusal(f"line {line} has an unmatched quote; mend it")
            if any(cells := list(map(str.strip, found))):
                yield Row(line, cells)
            line = reader.line_num + 1


def _swallows_rows(cells: list[str], separator: str) -> bool:
    """Whether a cell of several lines has one that looks like a whole row."""
    lines = (line for cell in cells if not is_vector(cell.strip()) for line in cell.split("\n")[1:])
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
