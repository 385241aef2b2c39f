"""Telling a table's coordinates from its ids and labels. Where that is in doubt, it asks."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from manifold_milvus.arrays import Array
from manifold_milvus.formats.cells import NUMERIC, Kind
from manifold_milvus.formats.chunks import FileError
from manifold_milvus.formats.names import choices, find_name, id_name, listed, points_name
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.points import from_rows, no_points, row_shape
from manifold_milvus.formats.poses import pose_columns

_NUMBERED = re.compile(r"([^\d]*)\d+(?:\D+\d+)?\W*")
_LANDMARK = re.compile(r"(?:\D*[\W_])?([xyz])[\W_]?(\d+)|\D*(\d+)[\W_]?([xyz])")
_NAMED_LANDMARK = re.compile(r"(.+)[\W_]([xyz])")
_TENSOR = re.compile(r"[a-z]?_?([xyz])([xyz])")
_LABELS = re.compile(
    r"|unnamed: \d+|index|class(es)?|.*[\W_]id|time(stamp)?"
    r"|(label|target|group|subject|participant|session|trial|run|fold)s?"
)


@dataclass(frozen=True)
class Roles:
    """Column numbers for a table with a point in each row. ``packed`` is a vector in one cell."""

    names: Sequence[str]
    coordinates: list[int]
    id: int | None
    wanted: WantedPoints
    packed: bool = False
    quaternion: str | None = None

    @property
    def others(self) -> list[int]:
        return sorted(set(range(len(self.names))) - {*self.coordinates, self.id})

    @property
    def account(self) -> str:
        names = [self.names[column] for column in self.coordinates]
        order = f", as the triangle {self.wanted.triangle}" if self.wanted.triangle else ""
        noun = "columns" if len(names) > 1 else "column"
        return f"the {noun} {listed(names)}{order}"

    @property
    def labels(self) -> list[str] | None:
        names = [self.names[column] for column in self.coordinates]
        if self.wanted.has_landmarks and all(map(_NAMED_LANDMARK.fullmatch, map(str.lower, names))):
            return list(dict.fromkeys(name[:-2] for name in names))
        is_vector = self.wanted.rank == 1 and not self.wanted.has_rotations
        return names if is_vector and not self.packed else None

    def points(self, path: Path, values: Array) -> Array:
        return from_rows(path, values, self.wanted) if values.ndim == 2 else values


def assign_roles(
    path: Path,
    names: Sequence[str],
    kinds: Sequence[Kind],
    wanted: WantedPoints,
    row_names: int | None,
) -> Roles:
    key = id_name(path, names, wanted)
    id_column = names.index(key) if key else row_names
    folded = {c: name.casefold() for c, name in enumerate(names) if c != id_column}
    packed = [names[column] for column in folded if kinds[column] == "vector"]
    given = {column: names[column] for column in folded}
    columns, order = selected(path, given, wanted.columns), None
    if (packed or wanted.key) and not columns:
        columns = [names.index(points_name(path, list(filter(None, packed)), packed, wanted))]
    elif wanted.has_rotations:
        among = columns or [column for column in folded if kinds[column] in NUMERIC]
        named, order = pose_columns(path, {column: folded[column] for column in among}, wanted)
        columns = named or columns
    columns = columns or _coordinates(path, names, folded, kinds, wanted)
    if id_column in columns:
        raise FileError(path, f"cannot take both ids and points from {names[id_column]!r}")
    if len(columns) == 1 and kinds[columns[0]] == "vector":
        return Roles(names, columns, id_column, wanted, packed=True)
    columns, wanted = _arranged(folded, columns, wanted)
    if not row_shape(len(columns), wanted) or not columns:
        found = f"has the {len(columns)} coordinates {listed([names[c] for c in columns])}"
        if wanted.has_rotation_matrix and len(columns) > 7:
            pose = choices("--columns", [_spelt(names, columns[1:8])]).strip("`")
            options = f"`{pose} --quaternion xyzw` or `{pose} --quaternion wxyz`"
            raise FileError(path, f"{found}; if they start with a time and a pose, pass {options}")
        raise no_points(path, found, len(columns), wanted)
    return Roles(names, columns, id_column, wanted, quaternion=order)


def selected(path: Path, names: dict[int, str], patterns: Sequence[str]) -> list[int]:
    """Each pattern is a name, one with wildcards, or a range FIRST..LAST."""
    columns, place = [], {name: column for column, name in names.items()}
    for pattern in patterns:
        first, last = (find_name(place, end) for end in pattern.partition("..")[::2])
        found = [
            c for c, name in names.items() if name and fnmatchcase(name.lower(), pattern.lower())
        ]
        if name := find_name(place, pattern):
            found = [place[name]]
        elif first and last:
            found = [column for column in names if place[first] <= column <= place[last]]
        if not found:
            raise FileError(path, f"has no column {pattern!r}, only {listed([*place])}")
        columns += found
    return list(dict.fromkeys(columns))


def metadata_columns(path: Path, names: Sequence[str], columns: Sequence[int]) -> dict[str, int]:
    named = [names[column] for column in columns if names[column]]
    if len(set(named)) < len(named):
        raise FileError(path, f"has two columns named {max(named, key=named.count)!r}; rename one")
    return {names[column]: column for column in columns if names[column]}


def _coordinates(
    path: Path,
    given: Sequence[str],
    names: dict[int, str],
    kinds: Sequence[Kind],
    wanted: WantedPoints,
) -> list[int]:
    numeric = [column for column in names if kinds[column] in NUMERIC]
    if wanted.has_rotation_matrix and len(numeric) == 8:
        return numeric[1:]  # after a time
    numeric = [column for column in numeric if not _LABELS.fullmatch(names[column])]
    real = [column for column in numeric if kinds[column] == "real"]
    readings = [series for series in _series(names) if set(series) & set(numeric)]
    if wanted.has_rotation_matrix:
        return numeric
    if not readings:
        readings = [real, numeric] if 1 < len(real) < len(numeric) else [numeric]
    elif rest := set(numeric) - set(readings[0]):
        # Whole numbers beside a series of fractions are labels, and any others may belong to it.
        are_labels = rest.isdisjoint(real) and not set(readings[0]).isdisjoint(real)
        if len(readings) > 1 or not are_labels:
            readings.append(numeric)

    if wanted.rank > 1 or wanted.shape:
        readings = [c for c in readings if _makes_points(names, c, wanted)] or readings[:1]
    if len(readings) > 1:
        options = choices("--columns", (_spelt(given, columns) for columns in readings[:5]))
        raise FileError(path, f"may have its coordinates in several ways; pass {options}")
    return readings[0]


def _series(names: dict[int, str]) -> list[list[int]]:
    """Runs of columns such as x, y, z or f1, f2, …, in order, since some tools put f10 first."""
    families = defaultdict(list)
    for column, name in names.items():
        if name in ("x", "y", "z"):
            families["xyz"].append(column)
        elif _LANDMARK.fullmatch(name):
            families["landmarks"].append(column)
        elif (match := _NUMBERED.fullmatch(name)) and not _LABELS.fullmatch(name):
            families[match[1]].append(column)

    def place(column: int) -> tuple[list[int], str]:
        return [int(number) for number in re.findall(r"\d+", names[column])], names[column]

    return [sorted(columns, key=place) for columns in families.values() if len(columns) > 1]


def _makes_points(names: dict[int, str], columns: list[int], wanted: WantedPoints) -> bool:
    columns, wanted = _arranged(names, columns, wanted)
    return row_shape(len(columns), wanted) is not None


def _spelt(names: Sequence[str], columns: list[int]) -> str:
    if len(columns) > 2 and columns == list(range(columns[0], columns[-1] + 1)):
        return f"{names[columns[0]]}..{names[columns[-1]]}"
    return ",".join(names[column] for column in columns)


def _arranged(
    names: dict[int, str], columns: list[int], wanted: WantedPoints
) -> tuple[list[int], WantedPoints]:
    """In the order that their names give: x1, y1, x2, …; Dxx, Dxy, …."""
    own = [names[column] for column in columns]
    if wanted.family == "square" and (entries := _matches(_TENSOR, own)):
        places = [tuple(sorted(entry.groups())) for entry in entries]
        if len(set(places)) == len(columns):
            return _sorted_by(places, columns), replace(wanted, triangle="upper")

    marks = _landmarks_and_axes(own, wanted)
    shape = len({number for number, _ in marks}), len({axis for _, axis in marks})
    if shape[1] > 1 and shape[0] * shape[1] == len(columns):
        return _sorted_by(marks, columns), replace(wanted, shape=shape)
    return columns, wanted


def _landmarks_and_axes(names: list[str], wanted: WantedPoints) -> list[tuple[int, str]]:
    """For names such as x1 or nose_x: each one's landmark and axis."""
    if wanted.rank == 2 and not wanted.has_rotations and (found := _matches(_LANDMARK, names)):
        return [(int(match[2] or match[3]), match[1] or match[4]) for match in found]
    if wanted.has_landmarks and (found := _matches(_NAMED_LANDMARK, names)):
        stems = list(dict.fromkeys(match[1] for match in found))
        return [(stems.index(match[1]), match[2]) for match in found]
    return []


def _matches(pattern: re.Pattern[str], names: list[str]) -> list[re.Match[str]]:
    """One for each name, or none at all."""
    found = [match for match in map(pattern.fullmatch, names) if match]
    return found if len(found) == len(names) else []


def _sorted_by(keys: Sequence[Any], columns: list[int]) -> list[int]:
    return [column for _, column in sorted(zip(keys, columns, strict=True))]
