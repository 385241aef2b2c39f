"""A table in which a block of lines is a matrix or a shape."""

from itertools import islice
from pathlib import Path

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.formats.chunks import Chunk, FileError, counts_up
from manifold_milvus.formats.columns import selected
from manifold_milvus.formats.limits import LARGEST_POINT_NUMBERS
from manifold_milvus.formats.names import choices
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.points import row_shape, stacked
from manifold_milvus.formats.table import Table
from manifold_milvus.formats.text import (
    Row,
)


def read_blocks(table: Table, wanted: WantedPoints) -> Chunk | None:
    """One matrix or shape, or several with empty lines between them. None if it is neither."""
    names = table.names or [str(column + 1) for column in range(table.width)]
    label_column, columns = _block_columns(table, names, wanted)
    has_named_coordinates = table.names and wanted.family == "other" and not wanted.shape
    if not columns or wanted.id_column or has_named_coordinates:
        return None

    rows = list(islice(table.rows(), LARGEST_POINT_NUMBERS // len(columns) + 1))
    is_split = _is_split(table.path, rows, len(columns), wanted)
    shape = len(_split_at_blank_lines(rows)[0] if is_split else rows), len(columns)
    is_pose = wanted.has_rotation_matrix and shape in ((3, 4), (4, 4))
    if not (is_pose or wanted.fits(shape)):
        return None
    runs = _split_at_blank_lines(table.all_rows()) if is_split else [rows]
    matrices = [table.numbers(run, columns) for run in runs]
    if wanted.family == "square" and not is_split and _are_flat_matrices(matrices[0], wanted):
        return None

    labels = None if label_column is None else table.cells(runs[0], label_column)
    if wanted.family == "square" and table.names:
        labels = [names[column] for column in columns]
    if labels and label_column is not None and wanted.family != "outlines":
        both_axes = wanted.family == "square" and not table.names
        matrices = [
            _in_order_of(labels, table.cells(run, label_column), matrix, both_axes=both_axes)
            for run, matrix in zip(runs, matrices, strict=True)
        ]

    points, problems = stacked(table.path, matrices, outlines=wanted.family == "outlines")
    filled = [column for column in range(table.width) if table.kinds[column] != "empty"]
    unused = [column for column in filled if column not in (*columns, label_column)]
    return Chunk(
        points,
        problems=problems,
        labels=labels,
        single=not is_split,
        points_from="each block of lines" if is_split else "the whole table",
        left_out=[f"the column {names[column] or column + 1}" for column in unused],
    )


def _block_columns(
    table: Table, names: list[str], wanted: WantedPoints
) -> tuple[int | None, list[int]]:
    """The column that labels the rows, if there is one, and those of the numbers."""
    first = table.cells(table.head, 0)
    has_corner = bool(table.names and (not names[0] or first[0] in names))
    has_row_names = table.kinds[0] == "text" or has_corner
    label_column = 0 if has_row_names else None
    columns = [column for column in table.numeric if column != label_column]
    if wanted.family == "square" and (labelled := _labelled_columns(table)):
        label_column, columns = labelled

    if wanted.columns:
        folded = dict(enumerate(map(str.casefold, names)))
        return label_column, selected(table.path, folded, wanted.columns)
    if wanted.has_landmarks and len(columns) > 2 and len(first) > 2 and counts_up(first):
        if len(columns) == 3 and not has_row_names and not wanted.shape:
            options = choices("--columns", (f"{names[n]}..{names[2]}" for n in (1, 0)))
            raise FileError(table.path, f"may number its landmarks in column 1; pass {options}")
        n_dims = wanted.shape[-1] if wanted.shape else 3
        columns = columns[-n_dims:]
    return label_column, columns


def _is_split(path: Path, rows: list[Row], width: int, wanted: WantedPoints) -> bool:
    """Whether the empty lines among some first rows stand between points, not within one."""
    lengths, shortest = (
        [len(run) for run in _split_at_blank_lines(rows)],
        3 if wanted.has_landmarks else 2,
    )
    is_one_point = wanted.shape and len(rows) == wanted.shape[0]
    if len(lengths) < 2 or min(lengths[:-1]) < shortest or is_one_point:
        return False
    whole = lengths[:-1] if len(lengths) > 2 else lengths  # the last may be cut short
    if wanted.family == "outlines" or len(set(whole)) == 1:
        return True
    if wanted.has_landmarks:
        raise FileError(
            path,
            f"has empty lines between blocks of {lengths[:6]} landmarks; for one "
            f"shape, pass `--shape {len(rows)},{width}`",
        )
    return False


def _in_order_of(labels: list[str], own: list[str], matrix: Array, *, both_axes: bool) -> Array:
    """A block whose rows are called ``own``, rearranged if those are the same distinct labels."""
    labels, own = [label.casefold() for label in labels], [label.casefold() for label in own]
    if len(set(labels)) < len(labels) or sorted(own) != sorted(labels):
        return matrix
    order = [own.index(label) for label in labels]
    return np.asarray(matrix[np.ix_(order, order)] if both_axes else matrix[order])


def _labelled_columns(table: Table) -> tuple[int, list[int]] | None:
    """The column that names a matrix's rows as its header names the columns, and those columns."""
    names = [name.casefold() for name in table.names or ()]
    for column in range(len(names)):
        labels = set(map(str.casefold, table.cells(table.head, column)))
        if table.kinds[column] == "text" and len(labels) > 1 and labels <= set(names) - {""}:
            named = [c for c, name in enumerate(names) if name and c != column]
            return column, [c for c in named if names[c] in labels or c in table.numeric]
    return None


def _split_at_blank_lines(rows: list[Row]) -> list[list[Row]]:
    runs: list[list[Row]] = []
    for row in rows:
        if runs and row.line == runs[-1][-1].line + 1:
            runs[-1].append(row)
        else:
            runs.append([row])
    return runs


def _are_flat_matrices(matrix: Array, wanted: WantedPoints) -> bool:
    """Four rows of four numbers may also be four flattened 2 × 2 matrices."""
    if not (shape := row_shape(len(matrix), wanted)):
        return False
    rows = matrix.reshape(-1, *shape)
    with np.errstate(invalid="ignore"):
        return bool(np.abs(rows - rows.swapaxes(1, 2)).max() < np.abs(matrix - matrix.T).max())
