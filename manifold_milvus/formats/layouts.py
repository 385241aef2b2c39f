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
from manifold_milvus.formats.columns import Roles, assign_roles, metadata_columns, selected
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


def read_text_table(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    rows, separator = text_rows(path, wanted)
    return _read(Table(path, rows, wanted, separator), wanted)


def read_sheet(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    rows, name = sheet_rows(path, wanted)
    for chunk in _read(Table(path, rows, wanted), replace(wanted, key=None)):
        yield replace(chunk, points_from=f"{chunk.points_from} of the sheet {name}")


def _read(table: Table, wanted: Wanted) -> Iterator[Chunk]:
    whole = None
    if wanted.rank == 2 and "vector" not in table.kinds and not (wanted.triangle or wanted.key):
        axes = landmark_axes(table, wanted)
        whole = read_landmark_rows(table, axes, wanted) if axes else read_blocks(table, wanted)
    for chunk in [whole] if whole else _point_rows(table, wanted):
        yield replace(chunk, left_out=[*table.left_out, *chunk.left_out])


def _point_rows(table: Table, wanted: Wanted) -> Iterator[Chunk]:
    path, roles = table.path, _roles(table, wanted)
    names, kinds = roles.names, table.kinds
    filled = [column for column in roles.others if kinds[column] != "empty"]
    kept = metadata_columns(path, names, roles.others if table.names else filled)
    if not table.names:
        kept = {f"column_{name}" if name.isdecimal() else name: c for name, c in kept.items()}
    size = table.vectors(table.head[:1], roles.coordinates[0])[0].size if roles.packed else 0

    for block in table.blocks(size):
        if roles.packed:
            values, problems = stacked(path, table.vectors(block, roles.coordinates[0]))
        else:
            values, problems = table.numbers(block, roles.coordinates), {}
        yield Chunk(
            roles.points(path, values),
            None if roles.id is None else table.ids(block, roles.id),
            records({name: table.values(block, column) for name, column in kept.items()}),
            problems=problems,
            labels=roles.labels if table.names else None,
            single=len(table.head) == 1,
            points_from=roles.account,
            ids_from="" if roles.id is None else f"the column {names[roles.id] or 1}",
            left_out=[f"the unnamed column {c + 1}" for c in filled if not names[c]],
        )


def _roles(table: Table, wanted: Wanted) -> Roles:
    names = table.names or _numbered_names(table, wanted)
    if nameless := [column + 1 for column in table.numeric if column and not names[column]]:
        problem = f"has numbers in column {nameless[0]}, which has no name; add one"
        raise FileError(table.path, problem)
    _require_one_reading(table, names, wanted)
    row_names = 0 if _starts_with_ids(table) else None
    roles = assign_roles(table.path, names, table.kinds, wanted, row_names)
    if roles.id is not None and not wanted.id_column and table.separator:
        _require_plain_ids(table, roles.id, names[roles.id])
    return roles


def _starts_with_ids(table: Table) -> bool:
    first = table.cells(table.head, 0)
    if table.names and not table.names[0]:  # as R and pandas write row names
        return any(first) and not counts_up(first)
    is_word = not table.names and table.kinds[0] == "text"
    is_before_vector = table.kinds[1:] == ["vector"] and is_bare_vector(table.head[0].cells[1])
    return table.has_words or ((is_word or is_before_vector) and _differ(first))


def _require_one_reading(table: Table, names: list[str], wanted: Wanted) -> None:
    """Without brackets, a cell of several numbers is no surer a point than a run of columns."""
    bare = [
        name for name, cell in zip(names, table.head[0].cells, strict=True) if is_bare_vector(cell)
    ]
    real = [name for name, kind in zip(names, table.kinds, strict=True) if kind == "real"]
    if bare and len(real) > 1 and not (wanted.columns or wanted.key):
        options = choices("--columns", [*bare, ",".join(real)])
        if not table.names and table.separator and not wanted.separator:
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
            options = choices("--columns", (f"{c[0] + 1}..{c[-1] + 1}" for c in (rest, numeric)))
            if _differ(cells):
                options = f"`--id-column {odd[0] + 1}` or {options}"
            raise FileError(
                table.path,
                f"has whole numbers in column {odd[0] + 1} alone, which may be ids, labels or "
                f"coordinates; pass {options}",
            )
    return [str(c + 1) if kind in NUMERIC else f"text_{c + 1}" for c, kind in enumerate(kinds)]


def _differ(cells: Sequence[str]) -> bool:
    return 10 * len(set(cells)) > 9 * len(cells)


def read_blocks(table: Table, wanted: Wanted) -> Chunk | None:
    """One matrix or shape, or several with empty lines between them. None if it is neither."""
    names = table.names or [str(column + 1) for column in range(table.width)]
    label_column, columns = _block_columns(table, names, wanted)
    has_named_coordinates = table.names and wanted.family == "other" and not wanted.shape
    if not columns or wanted.id_column or has_named_coordinates:
        return None

    rows = list(islice(table.rows(), source.LARGEST_POINT_NUMBERS // len(columns) + 1))
    is_split = _is_split(table.path, rows, len(columns), wanted)
    shape = len(_runs(rows)[0] if is_split else rows), len(columns)
    is_pose = wanted.family in ("pose", "rotation") and shape in ((3, 4), (4, 4))
    if not (is_pose or wanted.fits(shape)):
        return None
    runs = _runs(table.all_rows()) if is_split else [rows]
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


def _block_columns(table: Table, names: list[str], wanted: Wanted) -> tuple[int | None, list[int]]:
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


def _is_split(path: Path, rows: list[Row], width: int, wanted: Wanted) -> bool:
    """Whether the empty lines among some first rows stand between points, not within one."""
    lengths, shortest = [len(run) for run in _runs(rows)], 3 if wanted.has_landmarks else 2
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
    if len(set(labels)) < len(labels) or sorted(own) != sorted(labels):
        return matrix
    order = [own.index(label) for label in labels]
    return np.asarray(matrix[np.ix_(order, order)] if both_axes else matrix[order])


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


def landmark_axes(table: Table, wanted: Wanted) -> list[str]:
    """The names of two or three columns of coordinates, if each row is one landmark."""
    if wanted.family in ("square", "pose", "rotation"):
        return []
    names = [name.casefold() for name in table.names or ()]
    if wanted.columns and wanted.has_landmarks and names:
        chosen = selected(table.path, dict(enumerate(names)), wanted.columns)
        return [names[column] for column in chosen] if len(chosen) in (2, 3) else []
    return next((list(axes) for axes in ("xyz", "lps", "ras", "xy") if set(axes) <= set(names)), [])


def read_landmark_rows(table: Table, axes: list[str], wanted: Wanted) -> Chunk:
    path, rows, given = table.path, table.all_rows(), table.names or []
    names = [name.casefold() for name in given]
    columns = [names.index(axis) for axis in axes]
    coordinates = table.numbers(rows, columns) * (RAS_TO_LPS if axes == list("ras") else 1)
    cells = pd.DataFrame([cells for _, cells in rows]).replace("", None)
    rest = [column for column, name in enumerate(names) if name and column not in columns]
    specimen, landmark = _naming_columns(table, cells, rest, wanted)

    # Each row's specimen, and its place among that specimen's landmarks.
    owners, ids = np.zeros(len(rows), int), None
    if specimen is not None:
        table.require_ids(rows[:1], specimen)
        owners, ids = pd.factorize(cells[specimen].ffill())
    places, labels = pd.Series(owners).groupby(owners).cumcount().to_numpy(), None
    if landmark is not None:
        table.require_ids(rows, landmark)
        values = pd.Series(table.values(rows, landmark))
        places, labels = pd.factorize(values, sort=values.dtype.kind in "if")
    points = _shapes(path, rows, owners, places, coordinates, wanted)

    # A column that varies within a specimen describes its landmarks, not the specimen.
    others = [c for c in rest if c not in (landmark, specimen) and cells[c].notna().any()]
    constant = [c for c in others if cells[c].groupby(owners).nunique().max() == 1]
    metadata = {}
    for name, column in metadata_columns(path, given, constant).items():
        first_filled = cells[column].notna().groupby(owners).idxmax()
        metadata[name] = table.values([rows[number] for number in first_filled], column)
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


def _naming_columns(
    table: Table, cells: pd.DataFrame, rest: list[int], wanted: Wanted
) -> tuple[int | None, int | None]:
    """Among the ``rest``, the column that names the specimens and that which names landmarks."""
    given = table.names or []
    names = [name.casefold() for name in given]
    landmark = next((c for c in rest if _LANDMARK.fullmatch(names[c])), None)
    # A column whose values all differ names landmarks, and one whose values repeat may name shapes.
    distinct = [c for c in rest if cells[c].nunique() == len(cells) and c != landmark]
    repeated = [c for c in rest if c not in (*distinct, landmark) and cells[c].notna().any()]
    if wanted.id_column:
        return names.index(source.id_name(table.path, names, wanted) or ""), landmark
    if specimens := [c for c in repeated if SPECIMEN.fullmatch(names[c])]:
        return specimens[0], landmark

    if landmark is None:
        is_one_shape = bool(distinct) and "label" in names
        landmark = next((c for c in distinct if table.kinds[c] == "text"), None)
    else:
        is_one_shape = cells[landmark].is_unique
    varied = [given[c] for c in repeated if cells[c].nunique() > 1]
    if varied and not is_one_shape:
        options = choices("--id-column", varied)
        raise FileError(table.path, f"may hold several specimens; pass {options}")
    return None, landmark


def _shapes(
    path: Path, rows: list[Row], owners: Array, places: Array, coordinates: Array, wanted: Wanted
) -> Array:
    """A landmark that no row gives is NaN, and a short outline repeats its last vertex."""
    if (again := pd.MultiIndex.from_arrays([owners, places]).duplicated()).any():
        line = rows[again.argmax()].line
        raise FileError(path, f"line {line} repeats a landmark of its specimen")
    shape = owners.max() + 1, places.max() + 1, coordinates.shape[1]
    if shape[0] * shape[1] > 16 * len(rows):
        raise FileError(path, "has specimens that share few landmarks; number them alike in each")
    points = np.full(shape, np.nan)
    points[owners, places] = coordinates
    if wanted.family == "outlines":
        for row, last in pd.Series(places).groupby(owners).max().items():
            points[row, last:] = points[row, last]
    return points
