"""NTSYS matrices of landmarks."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.formats.chunks import Chunk, FileError
from manifold_milvus.formats.landmarks import NUMBER, one_shape, parse_number, read_lines
from manifold_milvus.formats.names import choices
from manifold_milvus.formats.options import WantedPoints

_NTS_HEADER = re.compile(
    r"1 +(?P<rows>\d{1,9})(?P<row_labels>[lbe]?) +(?P<columns>\d{1,9})(?P<column_labels>l?)"
    r" +(?P<has_missing>[01])(?: +(?P<missing>[\d.+-]+))?(?: +dim *= *(?P<n_dims>[23]))?",
    re.ASCII,
)


def read_nts(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """NTSYS's matrix: a specimen a row or, without ``dim=``, one specimen's landmark a row."""
    lines = [text for _, text in read_lines(path) if text[0] not in "\"'"]
    if not lines or not (header := _NTS_HEADER.fullmatch(" ".join(lines[0].lower().split()))):
        raise FileError(path, "does not start with a line such as '1 20L 16 0 dim=2'")
    numbers, names = _nts_matrix(path, header, " ".join(lines[1:]).split())
    if header["has_missing"] == "1" and NUMBER.fullmatch(header["missing"] or ""):
        numbers[numbers == parse_number(header["missing"])] = np.nan
    rows, columns = numbers.shape
    if columns in (2, 3):
        yield one_shape(path, numbers, names)
        return

    n_dims = int(header["n_dims"] or (wanted.shape[-1] if wanted.shape else 0))
    if not n_dims or columns % n_dims:
        shapes = (f"{columns // n},{n}" for n in (2, 3) if columns % n == 0)
        options = choices("--shape", shapes)
        raise FileError(path, f"has no fitting dim= in its header; add it, or pass {options}")
    points = numbers.reshape(rows, -1, n_dims)
    yield Chunk(points, names, single=rows == 1, points_from="the rows", ids_from="the row labels")


def _nts_matrix(
    path: Path, header: re.Match[str], words: list[str]
) -> tuple[Array, list[str] | None]:
    """The numbers, and any row labels: those stand above (L), or begin (B) or end (E) each row."""
    rows, columns, labels = int(header["rows"]), int(header["columns"]), header["row_labels"]
    above = (rows if labels == "l" else 0) + (columns if header["column_labels"] else 0)
    width = columns + 1 if labels in ("b", "e") else columns
    if len(words) != (promised := above + rows * width) or not rows or not columns:
        raise FileError(path, f"has {len(words)} entries, and its header promises {promised}")

    cells = np.array(words[above:], object).reshape(rows, width)
    names = words[:rows] if labels == "l" else None
    if width > columns:
        place = 0 if labels == "b" else -1
        names, cells = cells[:, place].tolist(), np.delete(cells, place, axis=1)
    if strays := [cell for cell in cells.flat if not NUMBER.fullmatch(cell)]:
        raise FileError(path, f"has {strays[0][:40]!r} where a number belongs")
    return np.vectorize(parse_number)(cells), names
