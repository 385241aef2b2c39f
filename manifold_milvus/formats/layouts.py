"""Telling a table's layout, and reading the usual one, which has a point in each row."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from manifold_milvus.formats.blocks import read_blocks
from manifold_milvus.formats.cells import NUMERIC
from manifold_milvus.formats.chunks import Chunk, FileError, counts_up, records
from manifold_milvus.formats.columns import Roles, assign_roles, metadata_columns
from manifold_milvus.formats.landmark_rows import landmark_axes, read_landmark_rows
from manifold_milvus.formats.names import choices
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.points import stacked
from manifold_milvus.formats.table import Table
from manifold_milvus.formats.text import (
    is_bare_vector,
    open_text,
    separator_choices,
    sheet_rows,
    text_rows,
)

_ENDS_IN_A_FRACTION = re.compile(r".*[\s,;|]-?\d*\.\d+(e-?\d+)?")


def read_text_table(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    rows, separator = text_rows(path, wanted)
    return _read(Table(path, rows, wanted, separator), wanted)


def read_sheet(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    rows, name = sheet_rows(path, wanted)
    for chunk in _read(Table(path, rows, wanted), replace(wanted, key=None)):
        yield replace(chunk, points_from=f"{chunk.points_from} of the sheet {name}")


def _read(table: Table, wanted: WantedPoints) -> Iterator[Chunk]:
    whole = None
    if wanted.rank == 2 and "vector" not in table.kinds and not (wanted.triangle or wanted.key):
        axes = landmark_axes(table, wanted)
        whole = read_landmark_rows(table, axes, wanted) if axes else read_blocks(table, wanted)
    for chunk in [whole] if whole else _point_rows(table, wanted):
        yield replace(chunk, left_out=[*table.left_out, *chunk.left_out])


def _point_rows(table: Table, wanted: WantedPoints) -> Iterator[Chunk]:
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


def _roles(table: Table, wanted: WantedPoints) -> Roles:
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
    return table.has_words or ((is_word or is_before_vector) and _mostly_distinct(first))


def _require_one_reading(table: Table, names: list[str], wanted: WantedPoints) -> None:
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


def _numbered_names(table: Table, wanted: WantedPoints) -> list[str]:
    """They count from 1. A column of whole numbers at either end may be no coordinate."""
    if wanted.has_rotation_matrix and table.width == 8:
        return ["timestamp", "2", "3", "4", "5", "6", "7", "8"]  # as in TUM's files
    numeric, kinds = table.numeric, table.kinds
    is_open = wanted.rank == 1 and not (wanted.columns or wanted.id_column or table.has_words)
    whole = [column for column in numeric if kinds[column] != "real"]
    is_lone_at_an_end = len(whole) == 1 and whole[0] in (numeric[0], numeric[-1])
    if is_open and len(numeric) > 2 and is_lone_at_an_end:
        (odd,) = whole
        rest, cells = [column for column in numeric if column != odd], table.cells(table.head, odd)
        if wanted.shape != (len(numeric),) and len(set(cells)) > 1:
            options = choices("--columns", (f"{c[0] + 1}..{c[-1] + 1}" for c in (rest, numeric)))
            if _mostly_distinct(cells):
                options = f"`--id-column {odd + 1}` or {options}"
            raise FileError(
                table.path,
                f"has whole numbers in column {odd + 1} alone, which may be ids, labels or "
                f"coordinates; pass {options}",
            )
    return [str(c + 1) if kind in NUMERIC else f"text_{c + 1}" for c, kind in enumerate(kinds)]


def _mostly_distinct(cells: Sequence[str]) -> bool:
    return len(set(cells)) / len(cells) > 0.9
