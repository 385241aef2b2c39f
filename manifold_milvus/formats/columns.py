"""Telling a table's coordinates from its ids and labels. Where that is in doubt, it asks."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.formats.chunks import Chunk, Refusal, question
from manifold_milvus.formats.names import find_name, id_name, listed, points_name
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.points import no_points, row_shape
from manifold_milvus.formats.poses import pose_columns
from manifold_milvus.formats.table import NUMERIC, Kind

Names = Mapping[int, str]
_NUMBERED = re.compile(r"([^\d]*)\d+(?:\D+\d+)?\W*")
_LANDMARK = re.compile(r"(?:\D*[\W_])?([xyz])[\W_]?(\d+)|\D*(\d+)[\W_]?([xyz])")
_NAMED_LANDMARK = re.compile(r"(.+)[\W_]([xyz])", re.IGNORECASE)
_TENSOR = re.compile(r"[a-z]?_?([xyz])([xyz])")
_LABELS = re.compile(
    r"|unnamed: \d+|index|class(es)?|.*[\W_]id|time(stamp)?"
    r"|(label|target|group|subject|participant|session|trial|run|fold)s?"
)


class Roles:
    """What each column is, in a table with a point in each row. Columns are given by number."""

    def __init__(
        self, names: list[str], kinds: list[Kind], wanted: WantedPoints, row_names: int | None
    ) -> None:
        key = id_name(names, wanted)
        self.id = names.index(key) if key else row_names
        free = {column: name for column, name in enumerate(names) if column != self.id}
        vectors = {name: column for column, name in free.items() if kinds[column] == "vector"}
        columns, order = selected(free, wanted.columns), None
        if (vectors or wanted.key) and not columns:
            columns = [vectors[points_name(list(vectors), list(vectors), wanted)]]
        elif wanted.has_rotations:
            among = columns or [column for column in free if kinds[column] in NUMERIC]
            named, order = pose_columns({c: names[c].casefold() for c in among}, wanted)
            columns = named or columns
        columns = columns or _coordinates(free, kinds, wanted)

        # Whether one cell holds the whole point.
        self.packed = [kinds[column] for column in columns] == ["vector"]
        if not (self.packed or _makes_points(free, columns, wanted)):
            raise _no_points(free, columns, wanted)
        self._arranged = _arranged(free, columns, wanted)
        self.coordinates = self._arranged.ravel().tolist()
        self.others = sorted(set(free) - set(columns))
        own, labels = [names[column] for column in self.coordinates], None
        if wanted.has_landmarks and _matches(_NAMED_LANDMARK, own):
            labels = list(dict.fromkeys(name[:-2] for name in own))
        elif wanted.rank == 1 and not (wanted.has_rotations or self.packed):
            labels = own
        self._account: dict[str, Any] = {
            "labels": labels,
            "quaternion": order,
            "points_from": f"the column{'s' * (len(own) > 1)} {listed(own)}",
            "ids_from": "" if self.id is None else f"the column {names[self.id] or 1}",
        }

    def chunk(self, values: Array, **others: Any) -> Chunk:
        """From the ``values`` in the columns of the coordinates."""
        points = values if self.packed else values.reshape(-1, *self._arranged.shape)
        return Chunk(points, **self._account | others)


def selected(names: Names, patterns: Sequence[str]) -> list[int]:
    """Each pattern is a name, one with wildcards, or a range FIRST..LAST."""
    columns, place = [], {name: column for column, name in names.items()}
    for pattern in patterns:
        first, last = (find_name(place, end) for end in pattern.partition("..")[::2])
        if name := find_name(place, pattern):
            found = [place[name]]
        elif first and last:
            found = [column for column in names if place[first] <= column <= place[last]]
        else:
            found = [c for c, n in names.items() if n and fnmatchcase(n.lower(), pattern.lower())]
        if not found:
            raise Refusal(f"has no column {pattern!r}, only {listed([*place])}")
        columns += found
    return list(dict.fromkeys(columns))


def by_name(names: Sequence[str], columns: Iterable[int]) -> dict[str, int]:
    """Those of the columns that have a name."""
    found: dict[str, int] = {}
    for column in columns:
        if (name := names[column]) and found.setdefault(name, column) != column:
            raise Refusal(f"has two columns named {name!r}; rename one")
    return found


def _coordinates(given: Names, kinds: Sequence[Kind], wanted: WantedPoints) -> list[int]:
    numeric = [column for column in given if kinds[column] in NUMERIC]
    if wanted.has_rotation_matrix and len(numeric) == 8:
        return numeric[1:]  # after a time
    names = {c: name.casefold() for c, name in given.items() if not _LABELS.fullmatch(name.lower())}
    numeric = [column for column in numeric if column in names]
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

    readings = [own for own in readings if _makes_points(names, own, wanted)] or readings[:1]
    if len(readings) > 1:
        offers = (_spelt(given, columns) for columns in readings[:5])
        raise question("may have its coordinates in several ways", "--columns", offers)
    return readings[0]


def _series(names: Names) -> list[list[int]]:
    """Runs of columns such as x, y, z or f1, f2, …, in order, since some tools put f10 first."""
    families = defaultdict(list)
    for column, name in names.items():
        if name in ("x", "y", "z"):
            families["xyz"].append(column)
        elif _LANDMARK.fullmatch(name):
            families["landmarks"].append(column)
        elif match := _NUMBERED.fullmatch(name):
            families[match[1]].append(column)

    def place(column: int) -> tuple[list[int], str]:
        return [int(number) for number in re.findall(r"\d+", names[column])], names[column]

    return [sorted(columns, key=place) for columns in families.values() if len(columns) > 1]


def _makes_points(names: Names, columns: list[int], wanted: WantedPoints) -> bool:
    is_shaped = _arranged(names, columns, wanted).ndim > 1
    return is_shaped or bool(columns and row_shape(len(columns), wanted))


def _no_points(names: Names, columns: list[int], wanted: WantedPoints) -> Refusal:
    found = f"has the {len(columns)} coordinates {listed([names[c] for c in columns])}"
    if not wanted.has_rotation_matrix or len(columns) < 8:
        return no_points(found, len(columns), wanted)
    problem = f"{found}, which may start with a time and a pose"
    option = f"--columns {shlex.quote(_spelt(names, columns[1:8]))} --quaternion"
    return question(problem, option, ["xyzw", "wxyz"])


def _spelt(names: Names, columns: list[int]) -> str:
    """As ``--columns`` takes them."""
    if len(columns) > 2 and columns == list(range(columns[0], columns[-1] + 1)):
        return f"{names[columns[0]]}..{names[columns[-1]]}"
    return ",".join(names[column] for column in columns)


def _arranged(names: Names, columns: list[int], wanted: WantedPoints) -> Array:
    """The columns as a matrix, if names such as Dxy, x1 or nose_x give each entry's place."""
    own, column_at = [names[column].casefold() for column in columns], dict[Any, int]()
    if wanted.family == "square" and (found := _matches(_TENSOR, own)):
        for match, column in zip(found, columns, strict=True):
            column_at[match[1], match[2]] = column_at[match[2], match[1]] = column
    elif wanted.rank == 2 and not wanted.has_rotations and (found := _matches(_LANDMARK, own)):
        places = [(int(match[2] or match[3]), match[1] or match[4]) for match in found]
        column_at = dict(zip(places, columns, strict=True))
    elif wanted.has_landmarks and (found := _matches(_NAMED_LANDMARK, own)):
        stems = [match[1] for match in found]
        places = [(stems.index(match[1]), match[2]) for match in found]
        column_at = dict(zip(places, columns, strict=True))
    rows, axes = sorted({row for row, _ in column_at}), sorted({axis for _, axis in column_at})
    matrix = np.array([[column_at.get((row, axis), -1) for axis in axes] for row in rows])
    return matrix if len(axes) > 1 and set(matrix.flat) == set(columns) else np.array(columns)


def _matches(pattern: re.Pattern[str], names: list[str]) -> list[re.Match[str]]:
    """One for each name, or none at all."""
    found = [match for match in map(pattern.fullmatch, names) if match]
    return found if len(found) == len(names) else []
