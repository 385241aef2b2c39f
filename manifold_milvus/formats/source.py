"""What every reader takes and gives: options, and labelled points in chunks."""

import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from manifold_milvus.arrays import BLOCK_NUMBERS, Array, Id
from manifold_milvus.errors import InvalidInputError

CHUNK_ROWS = 65_536
# Formats that can be streamed have no limit on their size. These bound the others.
LARGEST_LOADED_BYTES = 4 * 2**30
LARGEST_TEXT_BYTES = 256 * 2**20
LARGEST_POINT_NUMBERS = 2**19

Shape = tuple[int, ...]
Triangle = Literal["upper", "lower", "upper-no-diagonal", "lower-no-diagonal", "diagonal-first"]
Quaternion = Literal["xyzw", "wxyz", "xyzw-first", "wxyz-first"]
Family = Literal["square", "landmarks", "outlines", "pose", "rotation", "quaternion", "other"]


class FileError(InvalidInputError):
    """A file that cannot be read, or that can be read in two ways."""

    def __init__(self, path: Path | str, problem: str) -> None:
        super().__init__(path, problem)

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}"


@dataclass(frozen=True)
class ReadOptions:
    """The choices that settle an ambiguous file. Each is an option of the command."""

    shape: Shape | None = None
    key: str | None = None
    columns: Sequence[str] = ()
    id_column: str | None = None
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    curves: bool = False
    missing: float | None = None
    triangle: Triangle | None = None
    unit_diagonal: bool = False
    fisher_z: bool = False
    ignore_labels: bool = False
    renumber: bool = False
    separator: Literal[",", ";", "|", "tab", "space"] | None = None
    quaternion: Quaternion | None = None
    euler: str | None = None
    degrees: bool = False
    unscaled: bool = False


@dataclass(frozen=True)
class WantedPoints(ReadOptions):
    """The options, with what the manifold says about a point. Outlines may differ in length."""

    rank: int = 2
    family: Family = "other"
    keeps_size: bool = False

    @property
    def has_rotations(self) -> bool:
        return self.family in ("pose", "rotation", "quaternion")

    @property
    def has_rotation_matrix(self) -> bool:
        return self.family in ("pose", "rotation")

    @property
    def has_landmarks(self) -> bool:
        return self.family in ("landmarks", "outlines")

    def fits(self, shape: Shape) -> bool:
        if self.shape is not None:
            return shape == self.shape
        if len(shape) != self.rank:
            return False
        if self.rank != 2:
            return True
        if self.family == "square":
            return shape[0] == shape[1] > 1
        if self.has_landmarks:
            return shape[1] in (2, 3) and shape[0] > shape[1]
        return shape[0] >= shape[1]

    def __str__(self) -> str:
        if self.shape:
            return f"points of shape {self.shape}"
        if self.family == "square":
            return "square matrices"
        if self.has_landmarks:
            return "landmarks"
        return "vectors" if self.rank == 1 else "matrices"


@dataclass(frozen=True)
class Chunk:
    """Some points of a file, and an account of how they were read."""

    points: Array
    ids: Sequence[Id] | None = None
    metadata: Sequence[dict[str, Any]] | None = None
    partitions: Sequence[str] | None = None
    # Rows that the reader already knows to be bad.
    problems: Mapping[int, str] = field(default_factory=dict)
    # The names of a vector's coordinates, a matrix's rows and columns, or a shape's landmarks.
    labels: Sequence[str] | None = None
    # The file holds just this point, so the file's name may be its id.
    single: bool = False
    # The ids are counted anew in each file, and so name nothing.
    local_ids: bool = False
    points_from: str = ""
    ids_from: str = ""
    left_out: Sequence[str] = ()


def rows_per_chunk(point_size: int) -> int:
    return min(CHUNK_ROWS, BLOCK_NUMBERS // max(1, point_size))


def checked_chunk_rows(path: Path, point_shape: Shape) -> int:
    size = math.prod(point_shape)
    if not 0 < size <= LARGEST_POINT_NUMBERS:
        raise FileError(
            path,
            f"a point of shape {point_shape} is not within 1 to {LARGEST_POINT_NUMBERS} numbers",
        )
    return rows_per_chunk(size)


def require_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise FileError(
            path,
            f"needs {size / 2**20:.0f} MB at once, above the limit of {limit // 2**20} MB for this "
            "format; split it, or save it as .npy in C order, which is streamed",
        )


def records(columns: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]] | None:
    """Columns as metadata rows. NaN is how these formats write a missing value."""
    cleaned = [[value if value == value else None for value in own] for own in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*cleaned, strict=True)] or None


def as_file_ids(values: Sequence[Any]) -> list[Id]:
    """MATLAB and data frames keep whole numbers as floats."""
    return [
        int(value) if isinstance(value, float) and value % 1 == 0 and abs(value) < 2**53 else value
        for value in values
    ]


def counts_up(values: Sequence[Any]) -> bool:
    """Whether these are 0, 1, 2, … or 1, 2, 3, …, as numbers or as text."""
    texts = list(map(str, values))
    return any(texts == [str(start + n) for n in range(len(texts))] for start in (0, 1))


def find_name(names: Iterable[str], *wanted: str | None) -> str | None:
    """The first of ``wanted`` that is among ``names``, in any letter case."""
    names = list(names)
    known = {name.casefold(): name for name in names} | {name: name for name in names}
    found = (known.get(name, known.get(name.casefold())) for name in wanted if name)
    return next((name for name in found if name), None)


def id_name(path: Path, names: Sequence[str], options: ReadOptions) -> str | None:
    if options.id_column is None:
        return find_name(names, "ids", "id", "_id")
    if name := find_name(names, options.id_column):
        return name
    raise FileError(path, f"has no {options.id_column!r} to take ids from, only {listed(names)}")


def points_name(
    path: Path, names: Sequence[str], plausible: Sequence[str], wanted: WantedPoints
) -> str:
    """Of the named things in a file, the one that holds the points."""
    if name := find_name(names, *([wanted.key] if wanted.key else ["points", "point"])):
        return name
    if len(plausible) == 1 and not wanted.key:
        return plausible[0]
    if not plausible:
        raise FileError(path, f"has no {wanted} among {listed(names)}")
    cause = f"has no {wanted.key!r}" if wanted.key else f"has several sets of {wanted}"
    raise FileError(path, f"{cause}; pass {choices('--key', plausible[:8])}")


def choices(option: str, values: Iterable[Any]) -> str:
    return " or ".join(f"`{option} {shlex.quote(str(value))}`" for value in values)


def listed(names: Sequence[str], most: int = 8) -> str:
    shown = [*names[: most - 2], f"… {len(names) - most + 1} more …", *names[-1:]]
    return ", ".join(shown if len(names) > most else names) or "nothing"
