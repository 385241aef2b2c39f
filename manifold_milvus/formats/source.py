"""What every reader gives: points in chunks, which can be read again."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from manifold_milvus.arrays import BLOCK_NUMBERS, Array, Id
from manifold_milvus.errors import InvalidInputError

CHUNK_ROWS = 32_768
# Formats that can be streamed have no limit on their size. These bound the others.
LARGEST_LOADED_BYTES = 4 * 2**30
LARGEST_TEXT_BYTES = 256 * 2**20
LARGEST_POINT_NUMBERS = 2**19
# An integer as a program writes it. With a leading zero it is a code, and stays text.
WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")


class FileError(InvalidInputError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}"


@dataclass(frozen=True)
class ReadOptions:
    """What is known about the points, and the choices that settle an ambiguous file."""

    rank: int = 2
    square: bool = False
    shape: tuple[int, ...] | None = None
    key: str | None = None
    columns: Sequence[str] = ()
    id_column: str | None = None
    header: bool | None = None
    decimal: Literal[".", ","] | None = None
    curves: bool = False
    # Outlines may differ in length: short ones repeat their last vertex, which changes nothing.
    outlines: bool = False

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is not None:
            return shape == self.shape
        return len(shape) == self.rank and (not self.square or shape[0] == shape[1])

    def unflattened(self, size: int) -> tuple[int, ...] | None:
        """The shape of a point that is written row after row as ``size`` numbers."""
        shape = self.shape or ((math.isqrt(size),) * 2 if self.square else (size,))
        return shape if math.prod(shape) == size and self.fits(shape) else None

    @property
    def may_be_landmarks(self) -> bool:
        return self.rank == 2 and not self.square

    @property
    def expectation(self) -> str:
        if self.shape:
            return f"points of shape {self.shape}"
        return "square matrices" if self.square else "vectors" if self.rank == 1 else "matrices"


@dataclass(frozen=True)
class Chunk:
    """Some points of a source. ``problems`` marks rows that the reader already knows to be bad."""

    points: Array
    ids: Sequence[Id] | None = None
    metadata: Sequence[dict[str, Any]] | None = None
    partitions: Sequence[str] | None = None
    problems: Mapping[int, str] = field(default_factory=dict)
    own_id: str | None = None  # of a file's only point, should nothing else name it


@dataclass(frozen=True)
class Source:
    """A file or a collection. A ``single`` file holds one point."""

    name: str
    chunks: Callable[[], Iterator[Chunk]]
    path: Path | None = None
    single: bool = False


def whole_file(path: Path, chunk: Chunk, *, single: bool = False) -> Source:
    return Source(str(path), lambda: iter([chunk]), path, single)


def rows_per_chunk(point_size: int) -> int:
    return min(CHUNK_ROWS, BLOCK_NUMBERS // max(1, point_size))


def checked_chunk_rows(path: Path, point_shape: tuple[int, ...]) -> int:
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


def records(columns: Mapping[str, Sequence[Any]], count: int) -> list[dict[str, Any]]:
    """Columns as metadata rows. NaN is how these formats write a missing value."""
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, values in columns.items():
        for row, value in zip(rows, values, strict=True):
            row[name] = None if isinstance(value, float) and math.isnan(value) else value
    return rows


def as_file_ids(values: Sequence[Any]) -> list[Id]:
    """MATLAB and data frames keep whole numbers as floats."""
    return [int(value) if _is_whole_float(value) else value for value in values]


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53
