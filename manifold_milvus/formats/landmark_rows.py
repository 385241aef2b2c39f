"""A table in which each row is one landmark of one specimen."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from manifold_milvus.formats.chunks import Chunk, Refusal, question, records
from manifold_milvus.formats.columns import by_name, selected
from manifold_milvus.formats.landmarks import RAS_TO_LPS
from manifold_milvus.formats.names import find_name, id_name
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.table import Table

SPECIMEN = re.compile(
    r"(specimen|individual|shape|sample|subject|participant)[\W_]?(id|name)?|ids?|name"
)
_LANDMARK = re.compile(r"(coord(inate)?|landmark|lm|point|vertex)[\W_]?(id|no|number|index|name)?")


def read_landmark_rows(table: Table, wanted: WantedPoints) -> Iterator[Chunk]:
    """Nothing, unless two or three columns are named as coordinates."""
    if not table.has_header or wanted.family in ("square", "pose", "rotation"):
        return
    names = table.names
    named = (own for own in ("xyz", "lps", "ras", "xy") if all(find_name(names, a) for a in own))
    patterns = wanted.columns if wanted.columns and wanted.has_landmarks else next(named, "")
    if len(axes := selected(dict(enumerate(names)), patterns)) not in (2, 3):
        return
    rows, axis_names = table.all_rows(), [names[axis] for axis in axes]
    column_of = by_name(names, (column for column in range(len(names)) if column not in axes))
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
