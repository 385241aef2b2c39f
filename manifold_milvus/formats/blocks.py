"""A table in which a block of lines is a matrix or a shape."""

from collections.abc import Iterator
from itertools import islice

from manifold_milvus.formats.chunks import Chunk, FileError, counts_up
from manifold_milvus.formats.columns import selected
from manifold_milvus.formats.limits import LARGEST_POINT_NUMBERS
from manifold_milvus.formats.names import choices, label_order
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.table import Table
from manifold_milvus.formats.text import Row


def read_blocks(table: Table, wanted: WantedPoints) -> Iterator[Chunk]:
    """One matrix or shape, or several with empty lines between them. Nothing if it is neither."""
    names = table.names or [str(column + 1) for column in range(table.width)]
    label_column, columns = _block_columns(table, names, wanted)
    has_named_coordinates = table.names and wanted.family == "other" and not wanted.shape
    if not columns or wanted.id_column or has_named_coordinates:
        return
    rows = list(islice(table.rows(), LARGEST_POINT_NUMBERS // len(columns) + 1))
    if wanted.fits((len(_split_at_blank_lines(rows)[0]), len(columns))):
        blocks = _split_at_blank_lines(table.all_rows())
    elif wanted.fits((len(rows), len(columns))):
        blocks = [rows]
    else:
        return
    if (
        wanted.family in ("landmarks", "other")
        and not wanted.shape
        and len(set(map(len, blocks))) > 1
    ):
        option = choices("--shape", [f"{len(rows)},{len(columns)}"])
        raise FileError(table.path, f"has blocks of unequal length; for one shape, pass {option}")

    filled = [column for column in range(table.width) if table.kinds[column] != "empty"]
    unused = [names[c] or c + 1 for c in filled if c not in (*columns, label_column)]
    for block in blocks:
        matrix = table.numbers(block, columns)
        labels = None if label_column is None else table.cells(block, label_column)
        if wanted.family == "square" and table.names:
            header = [names[column] for column in columns]
            matrix, labels = matrix[label_order(labels or [], header) or slice(None)], header
        yield Chunk(
            matrix[None],
            labels=labels,
            single=len(blocks) == 1,
            points_from="the whole table" if len(blocks) == 1 else "each block of lines",
            left_out=[f"the column {name}" for name in unused],
        )


def _block_columns(
    table: Table, names: list[str], wanted: WantedPoints
) -> tuple[int | None, list[int]]:
    """The column that labels the rows, if there is one, and those of the numbers."""
    first = table.cells(table.head, 0)
    has_corner = table.names and (not names[0] or first[0] in names[1:])
    texts = (column for column, kind in enumerate(table.kinds) if kind == "text")
    label_column = 0 if has_corner else next(texts, None)
    if wanted.columns:
        return label_column, selected(table.path, dict(enumerate(names)), wanted.columns)

    columns = [column for column in table.numeric if column != label_column]
    if wanted.family == "square" and table.names and label_column is not None:
        labels = table.cells(table.head, label_column)  # a region may be missing altogether
        columns = [c for c, name in enumerate(names) if c in columns or (name and name in labels)]
    if wanted.has_landmarks and len(columns) > 2 and columns[0] == 0 and counts_up(first[:3]):
        if len(columns) == 3 and not wanted.shape:
            options = choices("--columns", (f"{names[n]}..{names[2]}" for n in (1, 0)))
            raise FileError(table.path, f"may number its landmarks in column 1; pass {options}")
        columns = columns[-(wanted.shape[-1] if wanted.shape else 3) :]
    return label_column, columns


def _split_at_blank_lines(rows: list[Row]) -> list[list[Row]]:
    runs: list[list[Row]] = []
    for row in rows:
        if runs and row.line == runs[-1][-1].line + 1:
            runs[-1].append(row)
        else:
            runs.append([row])
    return runs
