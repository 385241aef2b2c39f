"""Finding where a table begins among rows of cells, and whether its first row is a header."""

import re
from collections import Counter
from pathlib import Path

from manifold_milvus.formats.cells import MISSING, NUMERIC, column_kind
from manifold_milvus.formats.chunks import FileError, counts_up
from manifold_milvus.formats.text import Row, is_number, is_vector

# What stands before a comment's names, as in "# format:", and the units among them.
_NO_NAME = re.compile(r"^#+([^:]*:)?|\s[\[(]\D*?[\])]")


class Header:
    """Read from the ``top`` rows of a file. ``is_given`` is the user's word on whether it has one.

    ``names`` is None without a header. ``spaced`` says that spaces separate the cells.
    """

    def __init__(self, path: Path, top: list[Row], spaced: bool, is_given: bool | None) -> None:
        rows = [_uncommented(cells, spaced) for _, cells in top]
        data = [cells for cells in rows if _numerals(cells)] or rows
        widths = Counter(map(len, data))
        self.width = width = max(widths, key=lambda own: (widths[own], own))
        # word2vec's first line has the number of words and of their coordinates.
        self.is_word2vec = spaced and width > 2 and rows[0][1:] == [str(width - 1)]

        start = 1 if self.is_word2vec else 0
        while start + 1 < len(rows) and _is_title(top[start], rows[start], rows[start + 1], width):
            start += 1
        self.has_title = start > self.is_word2vec
        first, body = rows[start], rows[start + 1 :]
        if is_given is None:
            is_given = not self.is_word2vec and _is_header(path, top[start].line, first, body)
        self.names, self.first_data_row = None, start + is_given
        if is_given:
            if len(first) == width - 1 and any(cells[-1] for cells in body):
                first = ["", *first]
            self.width = max(width, len(first))
            self.names = [first[0].lstrip("# "), *first[1:], *[""] * (self.width - len(first))]


def _numerals(cells: list[str]) -> list[str]:
    return [cell for cell in cells if is_number(cell) or is_vector(cell)]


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


def _is_header(path: Path, line: int, first: list[str], body: list[list[str]]) -> bool:
    """A header has no numbers, names the rows below it, or counts from 0 as pandas does."""
    numerals = _numerals(first)
    names_the_rows = len(body) > 1 and {row[0] for row in body} <= set(first[1:])
    if not numerals or (names_the_rows and not is_number(first[0])):
        return True
    kinds = [column_kind([row[n] for row in body if n < len(row)]) for n in range(len(first))]
    above_numbers = [cell for cell, kind in zip(first, kinds, strict=True) if kind in NUMERIC]
    has_words = any(not is_number(cell) and cell.lower() not in MISSING for cell in above_numbers)
    counts_from_0 = bool(body) and numerals[:2] == ["0", "1"] and counts_up(numerals)
    if counts_from_0 and (has_words or not first[0] or "real" in kinds[3:]):
        return True
    if has_words or counts_from_0:
        problem = f"line {line} may be a header or data; pass `--header` or `--no-header`"
        raise FileError(path, problem)
    return False
