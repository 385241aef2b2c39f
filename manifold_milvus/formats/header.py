"""Finding where a table begins among rows of cells, and whether its first row is a header."""

import re
from pathlib import Path

from manifold_milvus.formats.cells import MISSING, NUMERIC, column_kind
from manifold_milvus.formats.chunks import FileError, counts_up
from manifold_milvus.formats.text import Row, is_number, is_vector, usual_width

_UNIT = re.compile(r"[\[(]\D*[\])]")


class Header:
    """Read from the ``top`` rows of a file. ``is_given`` is the user's word on whether it has one.

    ``names`` is None without a header. ``spaced`` says that spaces separate the cells.
    """

    def __init__(self, path: Path, top: list[Row], spaced: bool, is_given: bool | None) -> None:
        self._path, self._spaced, self._is_given = path, spaced, is_given
        self.width = usual_width(top)
        self.is_word2vec = self._starts_as_word2vec(top[0].cells)

        start = 1 if self.is_word2vec else 0
        self.has_title = False
        while start + 1 < len(top) and self._is_title(top[start], top[start + 1]):
            self.has_title = True
            start += 1
        self.names = self._names(top[start], [cells for _, cells in top[start + 1 :]])
        self.first_data_row = start if self.names is None else start + 1

    def _starts_as_word2vec(self, cells: list[str]) -> bool:
        """Its first line has the number of words and of their coordinates."""
        if not self._spaced or len(cells) != 2 or not all(map(str.isdecimal, cells)):
            return False
        return self.width > 2 and int(cells[1]) == self.width - 1

    def _is_title(self, row: Row, following: Row) -> bool:
        cells, width = self._uncommented(row.cells), self.width
        if is_number(cells[0]) or sum(map(is_number, cells)) > len(cells) / 2:
            return False
        above_numbers = not any(map(is_number, cells)) and any(map(is_number, following.cells))
        lacks_one_name = width > 2 and len(cells) == width - 1 and cells == row.cells
        if above_numbers and all(cells) and lacks_one_name:
            return False  # R leaves out the name of the column of row names
        is_lone = width > 1 and bool(cells[0]) and not any(cells[1:])
        fits = len(cells) == width or (above_numbers and _fills(cells, following))
        return is_lone or not fits

    def _names(self, row: Row, body: list[list[str]]) -> list[str] | None:
        first = self._uncommented(row.cells)
        if not self._is_header(row.line, first, body):
            return None
        if len(first) == self.width - 1 and any(cells[-1] for cells in body):
            first = ["", *first]
        self.width = max(self.width, len(first))
        return [first[0].lstrip("# "), *first[1:], *[""] * (self.width - len(first))]

    def _uncommented(self, cells: list[str]) -> list[str]:
        is_comment = self._spaced and cells[0] == "#" and len(cells) != self.width
        if not is_comment:
            return cells
        return [cell for cell in cells[1:] if not _UNIT.fullmatch(cell)] or cells

    def _is_header(self, line: int, first: list[str], body: list[list[str]]) -> bool:
        if self._is_given is not None or self.is_word2vec:
            return bool(self._is_given)
        if not (numerals := [cell for cell in first if is_number(cell) or is_vector(cell)]):
            return True

        kinds = [column_kind([row[n] for row in body if n < len(row)]) for n in range(len(first))]
        pairs = zip(first, kinds, strict=True)
        words_above_numbers = [c for c, kind in pairs if kind in NUMERIC and not is_number(c)]
        has_row_names = len(body) > 1 and {row[0] for row in body} <= set(first[1:])
        if words_above_numbers and has_row_names:
            return True

        # pandas names unnamed columns 0, 1, 2, …, and a row of data rarely counts that far.
        counts_from_0 = len(numerals) > 1 and counts_up(numerals) and numerals[0] == "0"
        if counts_from_0:
            has_index_column = not first[0] and bool(body)
            counts_far_above_fractions = "real" in kinds[3:]
            if words_above_numbers or has_index_column or counts_far_above_fractions:
                return True

        has_real_words = any(cell.lower() not in MISSING for cell in words_above_numbers)
        if has_real_words or (counts_from_0 and body):
            raise FileError(
                self._path, f"line {line} may be a header or data; pass `--header` or `--no-header`"
            )
        return has_row_names and not is_number(first[0])


def _fills(header: list[str], row: Row) -> bool:
    """Whether a row has a cell for each name, and beyond them only empty ones."""
    return len(header) <= len(row.cells) and not any(row.cells[len(header) :]) and all(header)
