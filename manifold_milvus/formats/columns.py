"""Telling a table's coordinates from its ids and labels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from manifold_milvus.formats import variables
from manifold_milvus.formats.source import FileError, ReadOptions

_NUMBERED = re.compile(r"([^\d]*)\d+(?:\D+\d+)?\W*")
_LANDMARK = re.compile(r"([xyz])[\W_]?(\d+)|\D*(\d+)[\W_]?([xyz])")
_LABELS = re.compile(
    r"|unnamed: \d+|index|class(es)?|.*[\W_]id"
    r"|(label|target|group|subject|session|trial|run|fold)s?"
)


@dataclass(frozen=True)
class Roles:
    """Column numbers for a table with a point in each row."""

    coordinates: list[int]
    shape: tuple[int, ...]
    id: int | None
    metadata: dict[str, int]

    @classmethod
    def assign(
        cls,
        path: Path,
        names: Sequence[str],
        numeric: Sequence[int],
        fractional: Sequence[int],
        options: ReadOptions,
    ) -> Self:
        id_name = variables.id_name(path, names, options)
        id_column = names.index(id_name) if id_name else None
        if id_column is None and not names[0] and 0 not in numeric:
            id_column = 0  # row names, as R and pandas write them
        folded = {c: name.casefold() for c, name in enumerate(names) if c != id_column}
        coordinates = _coordinates(path, folded, numeric, options)
        shape = options.unflattened(len(coordinates))
        if options.may_be_landmarks and (landmarks := _by_landmark(folded, coordinates)):
            coordinates, shape = landmarks
        if shape is None or not coordinates:
            raise FileError(
                path,
                f"has {len(coordinates)} columns of coordinates, which do not make "
                f"{options.expectation}; name them with --columns, or give --shape",
            )
        rest = sorted(folded.keys() - set(coordinates))
        # Nothing fixes the length of a vector, so a further measurement may well belong to it.
        if options.rank == 1 and not (options.columns or options.shape):
            for column in set(rest) & set(fractional):
                if not _LABELS.fullmatch(folded[column]):
                    raise FileError(
                        path,
                        f"may have {names[column]!r} as a coordinate; name them with --columns",
                    )
        return cls(coordinates, shape, id_column, metadata_columns(path, names, rest))


def metadata_columns(path: Path, names: Sequence[str], columns: Sequence[int]) -> dict[str, int]:
    """Columns without a name, such as a data frame's index, are left out."""
    named = [names[column] for column in columns if names[column]]
    if len(set(named)) < len(named):
        raise FileError(path, f"has two columns named {max(named, key=named.count)!r}; rename one")
    return {names[column]: column for column in columns if names[column]}


def _coordinates(
    path: Path, names: dict[int, str], numeric: Sequence[int], options: ReadOptions
) -> list[int]:
    if options.columns:
        matches = (
            column
            for pattern in options.columns
            for column, name in names.items()
            if fnmatchcase(name, pattern.casefold())
        )
        return list(dict.fromkeys(matches))
    families = defaultdict(list)
    for column, name in names.items():
        if name in ("x", "y", "z") or _LANDMARK.fullmatch(name):
            families["xyz" if len(name) == 1 else "landmarks"].append(column)
        elif (match := _NUMBERED.fullmatch(name)) and not _LABELS.fullmatch(name):
            families[match[1]].append(column)
    series = [
        columns for columns in families.values() if len(columns) > 1 and set(columns) & set(numeric)
    ]
    if len(series) > 1:
        examples = " or ".join(repr(names[columns[0]]) for columns in series[:4])
        raise FileError(
            path, f"may have its coordinates from {examples} on; name them with --columns"
        )
    if series:
        return _in_order(names, series[0])
    return [
        column for column in numeric if column in names and not _LABELS.fullmatch(names[column])
    ]


def _in_order(names: dict[int, str], columns: list[int]) -> list[int]:
    """By the numbers in their names, since some tools sort f10 before f2."""
    return sorted(columns, key=lambda c: ([int(n) for n in re.findall(r"\d+", names[c])], names[c]))


def _by_landmark(
    names: dict[int, str], columns: list[int]
) -> tuple[list[int], tuple[int, int]] | None:
    """Columns such as x1, y1, x2, y2, in any order, as landmarks by axes."""
    places = {}
    for column in columns:
        if not (match := _LANDMARK.fullmatch(names[column])):
            return None
        places[int(match[2] or match[3]), match[1] or match[4]] = column
    count, n_dims = len({number for number, _ in places}), len({axis for _, axis in places})
    if count * n_dims != len(columns) or n_dims < 2:
        return None
    return [places[place] for place in sorted(places)], (count, n_dims)
