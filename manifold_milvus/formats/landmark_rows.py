"""A table in which each row is one landmark of one specimen."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from manifold_milvus.arrays import Array
from manifold_milvus.formats.chunks import Chunk, FileError, records
from manifold_milvus.formats.columns import metadata_columns, selected
from manifold_milvus.formats.names import choices, find_name, id_name
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.slicer import RAS_TO_LPS
from manifold_milvus.formats.table import Table
from manifold_milvus.formats.text import Row

SPECIMEN = re.compile(
    r"(specimen|individual|shape|sample|subject|participant)[\W_]?(id|name)?|ids?|name"
)
_LANDMARK = re.compile(r"(coord(inate)?|landmark|lm|point|vertex)[\W_]?(id|no|number|index|name)?")


def landmark_axes(table: Table, wanted: WantedPoints) -> list[int]:
    """Two or three columns of coordinates, if each row is one landmark."""
    names = table.names or []
    named = (own for own in ("xyz", "lps", "ras", "xy") if all(find_name(names, a) for a in own))
    patterns = wanted.columns if wanted.columns and wanted.has_landmarks else next(named, "")
    if not names or wanted.family in ("square", "pose", "rotation"):
        return []
    axes = selected(table.path, dict(enumerate(names)), patterns)
    return axes if len(axes) in (2, 3) else []


def read_landmark_rows(table: Table, axes: list[int], wanted: WantedPoints) -> Chunk:
    path, rows, given = table.path, table.all_rows(), table.names or []
    is_ras = [given[axis].lower() for axis in axes] == list("ras")
    coordinates = table.numbers(rows, axes) * (RAS_TO_LPS if is_ras else 1)
    cells = pd.DataFrame([cells for _, cells in rows]).replace("", None)
    rest = [column for column, name in enumerate(given) if name and column not in axes]
    specimen, landmark = _naming_columns(table, cells, rest, wanted)

    # Each row's specimen, and its place among that specimen's landmarks.
    owners, ids = np.zeros(len(rows), int), None
    if specimen is not None:
        table.require_ids(rows[:1], specimen)
        owners, _ = pd.factorize(cells[specimen].ffill())
        first_rows = np.unique(owners, return_index=True)[1]
        ids = table.ids([rows[number] for number in first_rows], specimen)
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
        ids,
        records(metadata),
        labels=None if labels is None else list(map(str, labels)),
        single=ids is None,
        points_from=f"the columns {', '.join(given[axis] for axis in axes)}, a landmark a row",
        ids_from="" if specimen is None else f"the column {given[specimen]}",
        left_out=[f"the column {given[c]}" for c in others if c not in constant],
    )


def _naming_columns(
    table: Table, cells: pd.DataFrame, rest: list[int], wanted: WantedPoints
) -> tuple[int | None, int | None]:
    """Among the ``rest``, the column that names the specimens and that which names landmarks."""
    names = table.names or []
    landmark = next((c for c in rest if _LANDMARK.fullmatch(names[c].lower())), None)
    if wanted.id_column or find_name(names, wanted.joined_by):
        return names.index(id_name(table.path, names, wanted) or ""), landmark
    repeated = [c for c in rest if 0 < cells[c].nunique() < len(cells) and c != landmark]
    if specimens := [c for c in repeated if SPECIMEN.fullmatch(names[c].lower())]:
        return specimens[0], landmark

    # It is one shape, whose landmarks a column of distinct words may name.
    if landmark is None:
        landmark = next((c for c in rest if table.kinds[c] == "text" and c not in repeated), None)
    varied = [names[c] for c in repeated if cells[c].nunique() > 1]
    if varied and (landmark is None or not cells[landmark].is_unique):
        options = choices("--id-column", varied)
        raise FileError(table.path, f"may hold several specimens; pass {options}")
    return None, landmark


def _shapes(
    path: Path,
    rows: list[Row],
    owners: Array,
    places: Array,
    coordinates: Array,
    wanted: WantedPoints,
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
