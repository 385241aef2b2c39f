"""Telling a table's layout, and reading the usual one, which has a point in each row."""

from collections.abc import Iterator
from dataclasses import replace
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
from manifold_milvus.formats.text import sheet_rows, text_rows


def read_text_table(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    rows, separator = text_rows(path, wanted)
    return _read(Table(path, rows, wanted, separator), wanted)


def read_tum(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    for chunk in read_text_table(path, wanted):
        yield chunk if wanted.quaternion else replace(chunk, quaternion="xyzw")


def read_sheet(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    rows, name = sheet_rows(path, wanted)
    for chunk in _read(Table(path, rows, wanted), replace(wanted, key=None)):
        yield replace(chunk, points_from=f"{chunk.points_from} of the sheet {name}")


def _read(table: Table, wanted: WantedPoints) -> Iterator[Chunk]:
    whole = []
    if wanted.rank == 2 and "vector" not in table.kinds and not (wanted.triangle or wanted.key):
        axes = landmark_axes(table, wanted)
        whole = [read_landmark_rows(table, axes, wanted)] if axes else [*read_blocks(table, wanted)]
    for chunk in whole or _point_rows(table, wanted):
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
            quaternion=roles.quaternion,
            points_from=roles.account,
            ids_from="" if roles.id is None else f"the column {names[roles.id] or 1}",
            left_out=[f"the unnamed column {c + 1}" for c in filled if not names[c]],
        )


def _roles(table: Table, wanted: WantedPoints) -> Roles:
    names = table.names or _numbered_names(table, wanted)
    if nameless := [column + 1 for column in table.numeric if column and not names[column]]:
        problem = f"has numbers in column {nameless[0]}, which has no name; add one"
        raise FileError(table.path, problem)
    return assign_roles(
        table.path, names, table.kinds, wanted, 0 if _starts_with_ids(table) else None
    )


def _starts_with_ids(table: Table) -> bool:
    first = table.cells(table.head, 0)
    if table.names and not table.names[0]:  # as R and pandas write row names
        return any(first) and not counts_up(first)
    is_before_vector = table.kinds[1:] == ["vector"] and table.head[0].cells[1][-1:].isdigit()
    is_name = is_before_vector or (not table.names and table.kinds[0] == "text")
    return table.has_words or (is_name and len(set(first)) > 0.9 * len(first))


def _numbered_names(table: Table, wanted: WantedPoints) -> list[str]:
    """They count from 1. A column of whole numbers at either end may be no coordinate."""
    numeric, kinds = table.numeric, table.kinds
    whole = [column for column in numeric if kinds[column] != "real"]
    is_open = wanted.rank == 1 and not (wanted.columns or wanted.id_column or table.has_words)
    is_doubtful = len(numeric) > 2 and whole in ([numeric[0]], [numeric[-1]])
    if is_open and is_doubtful and wanted.shape != (len(numeric),):
        rest = [column for column in numeric if column not in whole]
        options = choices("--columns", (f"{c[0] + 1}..{c[-1] + 1}" for c in (rest, numeric)))
        raise FileError(
            table.path,
            f"has whole numbers in column {whole[0] + 1} alone; for ids pass `--id-column "
            f"{whole[0] + 1}`, and for labels or coordinates {options}",
        )
    names = [str(c + 1) if kind in NUMERIC else f"text_{c + 1}" for c, kind in enumerate(kinds)]
    if (
        wanted.has_rotation_matrix
        and len(numeric) == 8
        and not (wanted.columns or wanted.id_column)
    ):
        names[numeric[0]] = "timestamp"
    return names
