"""The three layouts of a table: a point a row, a matrix or shape a block, or a landmark a row."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import pandas as pd

from manifold_milvus.arrays import Array
from manifold_milvus.formats import source
from manifold_milvus.formats.columns import assign_roles, metadata_columns, selected
from manifold_milvus.formats.landmarks import RAS_TO_LPS, stacked
from manifold_milvus.formats.points import row_shape
from manifold_milvus.formats.source import Chunk, FileError, Wanted, choices, counts_up, records
from manifold_milvus.formats.table import NUMERIC, Table
from manifold_milvus.formats.text import (
    Row,
    is_bare_vector,
    open_text,
    separator_choices,
    sheet_rows,
    text_rows,
)

SPECIMEN = re.compile(
    r"(specimen|individual|shape|sample|subject|participant)[\W_]?(id|name)?|ids?|name"
)
_LANDMARK = re.compile(r"(coord(inate)?|landmark|lm|point|vertex)[\W_]?(id|no|number|index|name)?")
_ENDS_IN_A_FRACTION = re.compile(r".*[\s,;|]-?\d*\.\d+(e-?\d+)?")
_WHOLE_FLOAT = re.compile(r"(0|-?[1-9]\d{0,14})\.0+")


def read_text_table(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    rows, spaced = text_rows(path, wanted)
    return _read(Table(path, rows, wanted, spaced), wanted)


def read_sheet(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    rows, name = sheet_rows(path, wanted)
    for chunk in _read(Table(path, rows, wanted), replace(wanted, key=None)):
        yield replace(chunk, points_from=f"{chunk.points_from} of the sheet {name}")


def _read(table: Table, wanted: Wanted) -> Iterator[Chunk]:
    chunk, names = None, [name.casefold() for name in table.names or ()]
    if wanted.rank == 2 and "vector" not in table.kinds and not (wanted.triangle or wanted.key):
        spellings = ["xyz", "lps", "ras", "xy"] if wanted.family != "square" else []
        axes = next((list(axes) for axes in spellings if set(axes) <= set(names)), [])
        if wanted.columns and wanted.has_landmarks and names:
            axes = [names[c] for c in selected(table.path, dict(enumerate(names)), wanted.columns)]
        is_long = len(axes) in (2, 3) and wanted.family not in ("pose", "rotation")
        chunk = _landmark_rows(table, names, axes, wanted) if is_long else _blocks(table, wanted)
    for found in [chunk] if chunk else _point_rows(table, wanted):
        yield replace(found, left_out=[*table.left_out, *found.left_out])


def _point_rows(table: Table, wanted: Wanted) -> Iterator[Chunk]:
    path, kinds, first = table.path, table.kinds, table.cells(table.head, 0)
    names, row_names = table.names or _numbered_names(table, wanted), None
    if nameless := [column + 1 for column in table.numeric if column and not names[column]]:
        raise FileError(path, f"has numbers in column {nameless[0]}, which has no name; add one")
    if table.names and not names[0]:  # as R and pandas write row names
        row_names = None if counts_up(first) or not any(first) else 0
    elif (
        table.has_words
        or (not table.names and kinds[0] == "text" and _differ(first))
        or (kinds[1:] == ["vector"] and is_bare_vector(table.head[0].cells[1]) and _differ(first))
    ):
        row_names = 0
    _require_one_reading(table, names, wanted)
    roles = assign_roles(path, names, kinds, wanted, row_names)
    if roles.id is not None and not wanted.id_column and path.suffix.lower() != ".xlsx":
        _require_plain_ids(table, roles.id, names[roles.id])
    others = [column for column in roles.others if names[column] or kinds[column] != "empty"]
    kept = metadata_columns(path, names, [c for c in others if table.names or kinds[c] != "empty"])
    prefix, size = "" if table.names else "column_", 0
    if roles.packed:
        size = table.vectors(table.head[:1], roles.coordinates[0])[0].size
    for block in table.blocks(size):
        if roles.packed:
            values, problems = stacked(path, table.vectors(block, roles.coordinates[0]))
        else:
            values, problems = table.numbers(block, roles.coordinates), {}
        columns = {prefix * n.isdecimal() + n: table.values(block, c) for n, c in kept.items()}
        yield Chunk(
            roles.points(path, values),
            None if roles.id is None else _ids(table, block, roles.id),
            records(columns),
            problems=problems,
            labels=roles.labels if table.names else None,
            single=len(table.head) == 1,
            points_from=roles.account,
            ids_from="" if roles.id is None else f"the column {names[roles.id] or 1}",
            left_out=[f"the unnamed column {c + 1}" for c in others if not names[c]],
        )


def _require_one_reading(table: Table, names: list[str], wanted: Wanted) -> None:
    """Without brackets, a cell of several numbers is no surer a point than a run of columns."""
    bare = [
        name for name, cell in zip(names, table.head[0].cells, strict=True) if is_bare_vector(cell)
    ]
    real = [name for name, kind in zip(names, table.kinds, strict=True) if kind == "real"]
    if bare and len(real) > 1 and not (wanted.columns or wanted.key):
        options = choices("--columns", [*bare, ",".join(real)])
        if not table.names and table.path.suffix.lower() != ".xlsx" and not wanted.separator:
            # The separator that was found may have cut a vector in two.
            options = _separators_of_first_row(table)
        raise FileError(table.path, f"may have its coordinates in several ways; pass {options}")


def _require_plain_ids(table: Table, column: int, name: str) -> None:
    ids = table.cells(table.head, column)
    if name and all(map(_ENDS_IN_A_FRACTION.fullmatch, ids)):
        keep = choices("--id-column", [name])
        raise FileError(
            table.path,
            f"has ids such as {ids[0][:40]!r}, which seem to hold a coordinate; pass "
            f"{separator_choices(ids[0])}, or if such ids are meant, {keep}",
        )


def _separators_of_first_row(table: Table) -> str:
    with open_text(table.path) as stream:
        return separator_choices(next(islice(stream, table.head[0].line - 1, None)))


def _numbered_names(table: Table, wanted: Wanted) -> list[str]:
    """They count from 1. A column of whole numbers at either end may be no coordinate."""
    if wanted.family in ("pose", "rotation") and table.width == 8:
        return ["timestamp", *"2345678"]  # as in TUM's files
    numeric, kinds = table.numeric, table.kinds
    is_open = wanted.rank == 1 and not (wanted.columns or wanted.id_column or table.has_words)
    odd = [column for column in numeric if kinds[column] != "real"]
    if is_open and len(numeric) > 2 and odd in (numeric[:1], numeric[-1:]):
        rest, cells = sorted(set(numeric) - set(odd)), table.cells(table.head, odd[0])
        if wanted.shape != (len(numeric),) and len(set(cells)) > 1:
            options = [f"`--id-column {odd[0] + 1}`"] * _differ(cells)
            options.append(
                choices("--columns", (f"{c[0] + 1}..{c[-1] + 1}" for c in (rest, numeric)))
            )
            raise FileError(
                table.path,
                f"has whole numbers in column {odd[0] + 1} alone, which may be ids, labels or "
                f"coordinates; pass {' or '.join(options)}",
            )
    return [str(c + 1) if kind in NUMERIC else f"text_{c + 1}" for c, kind in enumerate(kinds)]


def _differ(cells: Sequence[str]) -> bool:
    return 10 * len(set(cells)) > 9 * len(cells)


def _ids(table: Table, block: Sequence[Row], column: int) -> list[str]:
    for line, cells in block:
        if not cells[column] or (not table.names and "\n" in cells[column]):
            cause = "an unmatched quote" if cells[column] else "no id"
            raise FileError(table.path, f"line {line} has {cause}; mend or remove the line")
    cells = table.cells(block, column)
    if all(map(_WHOLE_FLOAT.fullmatch, table.cells(table.head, column))):  # as data frames write
        return [cell.partition(".")[0] if _WHOLE_FLOAT.fullmatch(cell) else cell for cell in cells]
    return cells


def _all_rows(table: Table) -> list[Row]:
    source.require_size(table.path, table.path.stat().st_size, source.LARGEST_TEXT_BYTES)
    return list(table.rows())


def _blocks(table: Table, wanted: Wanted) -> Chunk | None:
    """One matrix or shape, or several with empty lines between them."""
    path, names, first = table.path, table.names, table.cells(table.head, 0)
    numbered = names or [str(column + 1) for column in range(table.width)]
    has_row_names = table.kinds[0] == "text" or bool(names and (not names[0] or first[0] in names))
    columns = [column for column in table.numeric if column or not has_row_names]
    label_column = 0 if has_row_names else None
    if wanted.family == "square" and (labelled := _labelled_columns(table)):
        label_column, columns = labelled
    if wanted.columns:
        columns = selected(path, dict(enumerate(map(str.casefold, numbered))), wanted.columns)
    elif wanted.has_landmarks and len(columns) > 2 and len(first) > 2 and counts_up(first):
        if len(columns) == 3 and not has_row_names and not wanted.shape:
            options = choices("--columns", (f"{numbered[n]}..{numbered[2]}" for n in (1, 0)))
            raise FileError(path, f"may number its landmarks in column 1; pass {options}")
        columns = columns[-(wanted.shape or (3,))[-1] :]
    if not columns or wanted.id_column or (names and wanted.family == "other" and not wanted.shape):
        return None
    rows = list(islice(table.rows(), source.LARGEST_POINT_NUMBERS // len(columns) + 1))
    lengths = [len(run) for run in _runs(rows)]
    is_split = len(lengths) > 1 and min(lengths[:-1]) > 1 + wanted.has_landmarks
    if wanted.shape and len(rows) == wanted.shape[0]:
        is_split = False
    if (
        is_split
        and wanted.family != "outlines"
        and len(set(lengths[:-1] if lengths[2:] else lengths)) > 1
    ):
        if wanted.has_landmarks:
            raise FileError(
                path,
                f"has empty lines between blocks of {lengths[:6]} landmarks; for one "
                f"shape, pass `--shape {len(rows)},{len(columns)}`",
            )
        is_split = False
    shape = lengths[0] if is_split else len(rows), len(columns)
    if wanted.family in ("pose", "rotation") and shape in ((3, 4), (4, 4)):
        wanted = replace(wanted, shape=shape)
    if not wanted.fits(shape):
        return None
    runs = _runs(_all_rows(table)) if is_split else [rows]
    matrices = [table.numbers(run, columns) for run in runs]
    if wanted.family == "square" and not is_split and _are_flat_matrices(matrices[0], wanted):
        return None
    labels = None if label_column is None else table.cells(runs[0], label_column)
    if wanted.family == "square" and names:
        labels = [names[column] for column in columns]
    are_distinct = labels and len(set(labels)) == len(labels) and wanted.family != "outlines"
    if labels and are_distinct and label_column is not None:
        for number, own in enumerate(table.cells(run, label_column) for run in runs):
            if sorted(own) == sorted(labels):
                order, matrix = [own.index(label) for label in labels], matrices[number]
                is_both = wanted.family == "square" and not names
                matrices[number] = matrix[np.ix_(order, order)] if is_both else matrix[order]
    points, problems = stacked(path, matrices, outlines=wanted.family == "outlines")
    unused = [c for c in range(table.width) if c not in (*columns, label_column)]
    return Chunk(
        points,
        problems=problems,
        labels=labels,
        single=not is_split,
        points_from="each block of lines" if is_split else "the whole table",
        left_out=[
            f"the column {numbered[c] or c + 1}" for c in unused if table.kinds[c] != "empty"
        ],
    )


def _labelled_columns(table: Table) -> tuple[int, list[int]] | None:
    """The column that names a matrix's rows as its header names the columns, and those columns."""
    names = table.names or []
    for column in range(len(names)):
        labels = set(table.cells(table.head, column))
        if table.kinds[column] == "text" and len(labels) > 1 and labels <= set(names) - {""}:
            named = [c for c, name in enumerate(names) if name and c != column]
            return column, [c for c in named if names[c] in labels or c in table.numeric]
    return None


def _runs(rows: list[Row]) -> list[list[Row]]:
    runs = groupby(enumerate(rows), lambda pair: pair[1].line - pair[0])
    return [[row for _, row in run] for _, run in runs]


def _are_flat_matrices(matrix: Array, wanted: Wanted) -> bool:
    """Four rows of four numbers may also be four flattened 2 × 2 matrices."""
    if not (shape := row_shape(len(matrix), wanted)):
        return False
    rows = matrix.reshape(-1, *shape)
    with np.errstate(invalid="ignore"):
        return bool(np.abs(rows - rows.swapaxes(1, 2)).max() < np.abs(matrix - matrix.T).max())


def _landmark_rows(table: Table, names: list[str], axes: list[str], wanted: Wanted) -> Chunk:
    path, rows, columns = table.path, _all_rows(table), [names.index(axis) for axis in axes]
    given = table.names or ()
    coordinates = table.numbers(rows, columns) * (RAS_TO_LPS if axes == list("ras") else 1)
    cells = pd.DataFrame([cells for _, cells in rows]).replace("", None)
    rest = [c for c, name in enumerate(names) if name and c not in columns]
    order = next((c for c in rest if _LANDMARK.fullmatch(names[c])), None)
    # A column whose values all differ names landmarks, and one whose values repeat may name shapes.
    distinct = [c for c in rest if cells[c].nunique() == len(rows) and c != order]
    repeated = [c for c in rest if c not in (*distinct, order) and cells[c].notna().any()]
    specimen = next((c for c in repeated if SPECIMEN.fullmatch(names[c])), None)
    if wanted.id_column:
        specimen = names.index(source.id_name(path, names, wanted) or "")
    is_one = distinct if order is None else cells[order].is_unique
    varied = [given[c] for c in repeated if cells[c].nunique() > 1]
    if specimen is None and varied and not (is_one and (order is not None or "label" in names)):
        raise FileError(path, f"may hold several specimens; pass {choices('--id-column', varied)}")
    owners, ids = np.zeros(len(rows), int), None
    if specimen is not None:
        _ids(table, rows[:1], specimen)
        owners, ids = pd.factorize(cells[specimen].ffill())
    if order is None:
        order = next((c for c in distinct if table.kinds[c] == "text" and ids is None), None)
    places, labels = pd.Series(owners).groupby(owners).cumcount().to_numpy(), None
    if order is not None:
        _ids(table, rows, order)
        values = pd.Series(table.values(rows, order))
        places, labels = pd.factorize(values, sort=values.dtype.kind in "if")
    if (again := pd.MultiIndex.from_arrays([owners, places]).duplicated()).any():
        raise FileError(
            path, f"line {rows[again.argmax()].line} repeats a landmark of its specimen"
        )
    shape = owners.max() + 1, places.max() + 1, len(axes)
    if shape[0] * shape[1] > 16 * len(rows):
        raise FileError(path, "has specimens that share few landmarks; number them alike in each")
    points = np.full(shape, np.nan)
    points[owners, places] = coordinates
    if wanted.family == "outlines":
        for row, last in pd.Series(places).groupby(owners).max().items():
            points[row, last:] = points[row, last]
    # A column that varies within a specimen describes its landmarks, not the specimen.
    others = [c for c in rest if c not in (order, specimen) and cells[c].notna().any()]
    constant = [c for c in others if cells[c].groupby(owners).nunique().max() == 1]
    metadata = {
        name: table.values([rows[n] for n in cells[c].notna().groupby(owners).idxmax()], c)
        for name, c in metadata_columns(path, given, constant).items()
    }
    return Chunk(
        points,
        None if ids is None else ids.tolist(),
        records(metadata),
        labels=None if labels is None or wanted.family == "outlines" else list(map(str, labels)),
        single=ids is None,
        points_from=f"the columns {', '.join(axes)}, a landmark a row",
        ids_from="" if specimen is None else f"the column {given[specimen]}",
        left_out=[f"the column {given[c]}" for c in others if c not in constant],
    )
