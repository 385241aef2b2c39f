"""A table's three layouts: a point a row, a point a block of rows, and a landmark a row."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np
import pandas as pd

from manifold_milvus.formats.chunks import Chunk, Refusal, counts_up, question, records
from manifold_milvus.formats.columns import Roles, by_name, selected
from manifold_milvus.formats.landmarks import RAS_TO_LPS
from manifold_milvus.formats.limits import LARGEST_POINT_NUMBERS, rows_per_chunk
from manifold_milvus.formats.names import find_name, id_name, label_order
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.points import stacked
from manifold_milvus.formats.table import NUMERIC, Table, cells_of
from manifold_milvus.formats.text import Row

SPECIMEN = re.compile(
    r"(specimen|individual|shape|sample|subject|participant)[\W_]?(id|name)?|ids?|name"
)
_LANDMARK = re.compile(r"(coord(inate)?|landmark|lm|point|vertex)[\W_]?(id|no|number|index|name)?")


def read_table(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    table, suffix, whole = Table(path, wanted), path.suffix.lower(), []
    if suffix == ".xlsx":  # the key has named the sheet
        wanted = replace(wanted, key=None)
    if wanted.rank == 2 and "vector" not in table.kinds and not (wanted.triangle or wanted.key):
        whole = [*_landmark_rows(table, wanted)] or [*_blocks(table, wanted)]
    for chunk in whole or _point_rows(table, wanted):
        order = "xyzw" if suffix == ".tum" and not wanted.quaternion else chunk.quaternion
        yield replace(chunk, quaternion=order, left_out=[*table.left_out, *chunk.left_out])


def _point_rows(table: Table, wanted: WantedPoints) -> Iterator[Chunk]:
    names = table.names if table.has_header else _numbered_names(table, wanted)
    if nameless := [column + 1 for column in table.numeric if column and not names[column]]:
        raise Refusal(f"has numbers in column {nameless[0]}, which has no name; add one")
    roles = Roles(names, table.kinds, wanted, 0 if _starts_with_ids(table) else None)
    table.survey(table.rows(), roles.others)
    filled = [column for column in roles.others if table.kinds[column] != "empty"]
    named = by_name(names, roles.others if table.has_header else filled)
    if not table.has_header:
        named = {f"column_{name}" if name.isdecimal() else name: c for name, c in named.items()}
    rows, first = table.rows(), roles.coordinates[0]
    width = max(len(names), table.vector(table.head[0], first).size if roles.packed else 0)
    while block := list(islice(rows, rows_per_chunk((width,)) // 8 + 1)):
        if roles.packed:
            values, problems = stacked([table.vector(row, first) for row in block])
        else:
            values, problems = table.numbers(block, roles.coordinates), {}
        chunk = roles.chunk(
            values,
            ids=None if roles.id is None else table.ids(block, roles.id),
            metadata=records({name: table.values(block, c) for name, c in named.items()}),
            problems=problems,
            single=len(table.head) == 1,
            left_out=[f"the unnamed column {c + 1}" for c in filled if not names[c]],
        )
        yield chunk if table.has_header else replace(chunk, labels=None)


def _starts_with_ids(table: Table) -> bool:
    first = cells_of(table.head, 0)
    if not table.names[0]:  # as R and pandas write row names
        if not counts_up(first):
            return any(first)
        every = [cells[0] for _, cells in table.rows()]
        # Numbers that start again are those of frames that were concatenated.
        return not counts_up(every) and len(set(every)) == len(every)
    is_before_vector = table.kinds[1:] == ["vector"] and table.head[0].cells[1][-1:].isdigit()
    is_name = is_before_vector or (not table.has_header and table.kinds[0] == "text")
    return table.has_words or (is_name and len(set(first)) > 0.9 * len(first))


def _numbered_names(table: Table, wanted: WantedPoints) -> list[str]:
    """They count from 1. A column of whole numbers at either end may be no coordinate."""
    numeric, kinds = table.numeric, table.kinds
    names = [str(c + 1) if kind in NUMERIC else f"text_{c + 1}" for c, kind in enumerate(kinds)]
    if wanted.columns or wanted.id_column or table.has_words:
        return names
    whole = [column for column in numeric if kinds[column] != "real"]
    is_doubtful = len(numeric) > 2 and whole in ([numeric[0]], [numeric[-1]])
    if is_doubtful and wanted.rank == 1 and wanted.shape != (len(numeric),):
        rest, odd = [column for column in numeric if column not in whole], names[whole[0]]
        problem = f"has whole numbers in column {odd} alone, so unless `--id-column {odd}` is right"
        offers = (f"{names[own[0]]}..{names[own[-1]]}" for own in (rest, numeric))
        raise question(f"{problem}, they are labels or coordinates", "--columns", offers)
    if wanted.has_rotation_matrix and len(numeric) == 8:
        names[numeric[0]] = "timestamp"
    return names


def _blocks(table: Table, wanted: WantedPoints) -> Iterator[Chunk]:
    """One matrix or shape, or several with empty lines between them. Nothing if it is neither."""
    label_column, columns = _block_columns(table, wanted)
    has_named_coordinates = table.has_header and wanted.family == "other" and not wanted.shape
    if not columns or wanted.id_column or has_named_coordinates:
        return
    rows = list(islice(table.rows(), LARGEST_POINT_NUMBERS // len(columns) + 1))
    if wanted.fits((len(_split_at_blank_lines(rows)[0]), len(columns))):
        blocks = _split_at_blank_lines(table.all_rows())
    elif wanted.fits((len(rows), len(columns))):
        blocks = [rows]
    else:
        return
    may_be_one_shape = wanted.family in ("landmarks", "other") and not wanted.shape
    if may_be_one_shape and len(set(map(len, blocks))) > 1:
        problem = "has blocks of unequal length, which may be one shape"
        raise question(problem, "--shape", [f"{len(rows)},{len(columns)}"])

    if label_column is not None and len(set(cells_of(blocks[0], label_column))) == 1:
        label_column = None  # it names the block, and not its rows

    def form(block: list[Row]) -> tuple[int, list[str]]:
        return len(block), [] if label_column is None else cells_of(block, label_column)

    others = [c for c in range(len(table.names)) if c not in columns and c != label_column]
    table.survey(chain(*blocks), others)
    unused = [column for column in others if table.kinds[column] != "empty"]
    for (length, labels), alike in groupby(blocks, form):
        points = table.numbers(list(chain(*alike)), columns).reshape(-1, length, len(columns))
        if wanted.family == "square" and table.has_header:
            header = [table.names[column] for column in columns]
            points, labels = points[:, label_order(labels, header) or slice(None)], header
        yield Chunk(
            points,
            labels=labels,
            single=len(blocks) == 1,
            points_from="the whole table" if len(blocks) == 1 else "each block of lines",
            left_out=[f"the column {table.names[c] or c + 1}" for c in unused],
        )


def _block_columns(table: Table, wanted: WantedPoints) -> tuple[int | None, list[int]]:
    """The column that labels the rows, if there is one, and those of the numbers."""
    names, first = table.names, cells_of(table.head, 0)
    has_corner = table.has_header and (not names[0] or first[0] in names[1:])
    texts = (column for column, kind in enumerate(table.kinds) if kind == "text")
    label_column = 0 if has_corner else next(texts, None)
    if wanted.columns:
        return label_column, selected(dict(enumerate(names)), wanted.columns)

    columns = [column for column in table.numeric if column != label_column]
    if wanted.family == "square" and table.has_header and label_column is not None:
        labels = cells_of(table.head, label_column)  # a region may be missing altogether
        columns = [c for c, name in enumerate(names) if c in columns or (name and name in labels)]
    if wanted.has_landmarks and len(columns) > 2 and columns[0] == 0 and counts_up(first[:3]):
        if len(columns) == 3 and not wanted.shape:
            offers = (f"{names[start]}..{names[2]}" for start in (1, 0))
            raise question("may number its landmarks in column 1", "--columns", offers)
        columns = columns[-(wanted.shape[-1] if wanted.shape else 3) :]
    return label_column, columns


def _split_at_blank_lines(rows: list[Row]) -> list[list[Row]]:
    runs = groupby(enumerate(rows), lambda counted: counted[1].line - counted[0])
    return [[row for _, row in run] for _, run in runs]


def _landmark_rows(table: Table, wanted: WantedPoints) -> Iterator[Chunk]:
    """Nothing, unless two or three columns are named as coordinates."""
    if not table.has_header or wanted.family in ("square", "pose", "rotation"):
        return
    names = table.names
    named = (own for own in ("xyz", "lps", "ras", "xy") if all(find_name(names, a) for a in own))
    patterns = wanted.columns if wanted.columns and wanted.has_landmarks else next(named, "")
    if len(axes := selected(dict(enumerate(names)), patterns)) not in (2, 3):
        return
    rows, axis_names = table.all_rows(), [names[axis] for axis in axes]
    names = table.names = table.all_names(rows)
    column_of = by_name(names, (column for column in range(len(names)) if column not in axes))
    table.survey(rows, column_of.values())
    values = {name: table.values(rows, column) for name, column in column_of.items()}
    rest = pd.DataFrame(values, range(len(rows)), dtype=object)
    specimen, landmark = _naming_columns(table, rest, wanted)

    # Each row's specimen, which only its first row need name, and its place among its landmarks.
    owners, ids = np.zeros(len(rows), int), None
    if specimen:
        naming = [n for n, row in enumerate(rows) if row.cells[column_of[specimen]] or not n]
        given = pd.Series(table.ids([rows[n] for n in naming], column_of[specimen]), naming)
        owners, ids = pd.factorize(given.reindex(rest.index).ffill())
    places, labels = pd.Series(owners).groupby(owners).cumcount().to_numpy(), None
    if landmark:
        table.ids(rows, column_of[landmark])  # it refuses an empty cell
        given = pd.Series(values[landmark])
        places, labels = pd.factorize(given, sort=given.dtype.kind in "if")
    if (again := pd.MultiIndex.from_arrays([owners, places]).duplicated()).any():
        raise Refusal(f"line {rows[again.argmax()].line} repeats a landmark of its specimen")

    shape = owners.max() + 1, places.max() + 1, len(axes)
    if shape[0] * shape[1] > 16 * len(rows):
        raise Refusal("has specimens that share few landmarks; number them alike in each")
    points = np.full(shape, np.nan)
    signs = RAS_TO_LPS if "".join(axis_names).lower() == "ras" else 1
    points[owners, places] = signs * table.numbers(rows, axes)
    if wanted.family == "outlines":  # a short one repeats its last vertex
        for row, last in pd.Series(places).groupby(owners).max().items():
            points[row, last:] = points[row, last]

    # A column that varies within a specimen describes its landmarks, not the specimen.
    others = rest.drop(columns=[specimen, landmark], errors="ignore").groupby(owners)
    n_values, firsts = others.nunique().max(), others.first()
    yield Chunk(
        points,
        None if ids is None else ids.tolist(),
        records({name: firsts[name].tolist() for name in n_values.index[n_values == 1]}),
        labels=None if labels is None else list(map(str, labels)),
        single=ids is None,
        points_from=f"the columns {', '.join(axis_names)}, a landmark a row",
        ids_from=f"the column {specimen}",
        left_out=[f"the column {name}" for name in n_values.index[n_values > 1]],
    )


def _naming_columns(
    table: Table, rest: pd.DataFrame, wanted: WantedPoints
) -> tuple[str | None, str | None]:
    """Among the ``rest``, the column that names the specimens and that which names landmarks."""
    landmark = next((name for name in rest if _LANDMARK.fullmatch(name.lower())), None)
    if wanted.id_column or find_name(rest, wanted.joined_by):
        return id_name(list(rest), wanted), landmark
    counts = rest.nunique()
    repeated = [name for name in rest if 0 < counts[name] < len(rest) and name != landmark]
    if specimens := [name for name in repeated if SPECIMEN.fullmatch(name.lower())]:
        return specimens[0], landmark

    # It is one shape, whose landmarks a column of distinct words may name.
    words = (n for n in rest if table.kinds[table.names.index(n)] == "text" and n not in repeated)
    landmark = landmark or next(words, None)
    varied = [name for name in repeated if counts[name] > 1]
    if varied and not (landmark and rest[landmark].is_unique):
        raise question("may hold several specimens", "--id-column", varied)
    return None, landmark
