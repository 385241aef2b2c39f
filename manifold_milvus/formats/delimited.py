"""The three layouts of a text table: a matrix, a point a row, or a landmark a row."""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from manifold_milvus.formats import variables
from manifold_milvus.formats.columns import Roles, metadata_columns
from manifold_milvus.formats.source import (
    LARGEST_POINT_NUMBERS,
    LARGEST_TEXT_BYTES,
    Chunk,
    FileError,
    ReadOptions,
    Source,
    records,
    require_size,
    whole_file,
)
from manifold_milvus.formats.text_table import TextTable

_LANDMARK_COLUMN = re.compile(
    r"(coord(inate)?|landmark|lm|point|vertex)[\W_]?(id|no|number|index)?"
)


def read_table(path: Path, options: ReadOptions) -> Source:
    status = path.stat()
    table = _scanned(path, (status.st_mtime_ns, status.st_size), options.header, options.decimal)
    if not table.count:
        raise FileError(path, "has a header and no rows")
    names = [name.casefold() for name in table.names or ()]
    if options.may_be_landmarks and {"x", "y"} <= set(names):
        return _long_table(table, names, options)
    if options.rank == 2 and (matrix := _matrix(table, options)):
        return matrix
    return _point_rows(table, options)


@lru_cache(maxsize=8)
def _scanned(path: Path, version: tuple[int, int], header: bool | None, decimal: Any) -> TextTable:
    """An import reads a file three times, and its columns need to be surveyed only once."""
    return TextTable(path, ReadOptions(header=header, decimal=decimal))


def _whole(table: TextTable) -> pd.DataFrame:
    require_size(table.path, table.path.stat().st_size, LARGEST_TEXT_BYTES)
    return pd.concat(table.blocks())


def _matrix(table: TextTable, options: ReadOptions) -> Source | None:
    columns = [column for column in table.numeric if column or not table.names or table.names[0]]
    shape = table.count, len(columns)
    if options.columns or not options.fits(shape) or np.prod(shape) > LARGEST_POINT_NUMBERS:
        return None
    if not (options.shape or options.square) and (table.names or shape[0] < shape[1]):
        return None
    matrix = table.numbers(_whole(table), columns)
    # Four rows of four numbers may also be four flattened 2 × 2 matrices.
    if options.square and (flattened := options.unflattened(shape[1])):
        rows = matrix.reshape(-1, *flattened)
        if np.abs(rows - rows.transpose(0, 2, 1)).max() < np.abs(matrix - matrix.T).max():
            return None
    return whole_file(table.path, Chunk(matrix[None]), single=True)


def _point_rows(table: TextTable, options: ReadOptions) -> Source:
    names = table.names or [
        f"{'' if column in table.numeric else 'text_'}{column + 1}" for column in range(table.width)
    ]
    if table.names is None and options.rank == 2 and not options.unflattened(len(table.numeric)):
        raise variables.wrong_shape(table.path, (table.count, len(table.numeric)), options)
    if nameless := [column + 1 for column in table.numeric if column and not names[column]]:
        raise FileError(
            table.path, f"has numbers in column {nameless[0]}, which the header does not name"
        )
    roles = Roles.assign(table.path, names, table.numeric, table.fractional, options)

    def chunks() -> Iterator[Chunk]:
        for block in table.blocks():
            points = table.numbers(block, roles.coordinates).reshape(-1, *roles.shape)
            ids = None if roles.id is None else _ids(table, block, roles.id)
            columns = {name: table.values(block, column) for name, column in roles.metadata.items()}
            yield Chunk(points, ids, records(columns, len(block)))

    return Source(str(table.path), chunks, table.path, single=table.count == 1)


def _ids(table: TextTable, block: pd.DataFrame, column: int) -> list[str]:
    if (empty := block[column] == "").any():
        raise FileError(
            table.path, f"line {empty.idxmax()} has no id; fill it in or remove the line"
        )
    return list(block[column])


def _long_table(table: TextTable, names: list[str], options: ReadOptions) -> Source:
    path, cells = table.path, _whole(table)
    axes = [names.index(axis) for axis in "xyz" if axis in names]
    coordinates = table.numbers(cells, axes)
    order = next((c for c, name in enumerate(names) if _LANDMARK_COLUMN.fullmatch(name)), None)
    key = variables.specimen_name(names)
    if options.id_column:
        key = variables.id_name(path, names, options)
    specimen = names.index(key) if key else None
    others = [c for c, name in enumerate(names) if name and c not in (*axes, order, specimen)]
    if specimen is None and (others or (order is not None and cells[order].duplicated().any())):
        raise FileError(
            path, "has landmarks, but which column names the specimen? Pass --id-column"
        )

    owners, ids = pd.factorize(
        np.array([""] * len(cells) if specimen is None else _ids(table, cells, specimen))
    )
    if order is None:
        places = pd.Series(owners).groupby(owners).cumcount().to_numpy()
    else:
        _ids(table, cells, order)
        places = pd.factorize(pd.Series(table.values(cells, order)), sort=order in table.numeric)[0]
    if (again := pd.DataFrame({"owner": owners, "place": places}).duplicated().to_numpy()).any():
        raise FileError(path, f"line {cells.index[again][0]} repeats a landmark of its specimen")
    count = int(places.max()) + 1
    if len(ids) * count > 16 * len(cells):
        raise FileError(path, "has specimens that share few landmarks; number them alike in each")

    points = np.full((len(ids), count, len(axes)), np.nan)
    points[owners, places] = coordinates
    if options.outlines:
        for row, last in pd.Series(places).groupby(owners).max().items():
            points[row, last:] = points[row, last]
    problems = {
        int(row): f"is missing the landmarks {(np.flatnonzero(gaps) + 1).tolist()} of {count}; "
        "estimate them or leave the specimen out"
        for row, gaps in enumerate(np.isnan(points).any(axis=-1))
        if gaps.any()
    }
    # A column that varies within a specimen describes its landmarks, not the specimen.
    constant = [c for c in others if cells[c].groupby(owners).nunique().max() == 1]
    firsts = cells.iloc[np.unique(owners, return_index=True)[1]]
    columns = metadata_columns(path, table.names or (), constant)
    metadata = records({name: table.values(firsts, c) for name, c in columns.items()}, len(ids))
    named = None if specimen is None else ids.tolist()
    return whole_file(path, Chunk(points, named, metadata, problems=problems), single=named is None)
