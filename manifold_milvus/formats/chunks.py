"""What every reader gives: labelled points in chunks, or an error that names the file."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from manifold_milvus.arrays import Array, Id
from manifold_milvus.errors import InvalidInputError, ManifoldMilvusError


class FileError(InvalidInputError):
    """A file that cannot be read, or that can be read in two ways."""

    def __init__(self, path: Path | str, problem: str) -> None:
        super().__init__(path, problem)

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.args[1]}"


class Refusal(InvalidInputError):
    """What is wrong with the input that is being read. ``reading`` adds the file's name."""


def question(problem: str, option: str, values: Iterable[str]) -> Refusal:
    """A refusal that offers the option with each value under which the file can be read."""
    offers = " or ".join(f"`{option} {shlex.quote(value)}`" for value in values)
    return Refusal(f"{problem}; pass {offers}" if offers else problem)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise FileError(path, str(error)) from None
    except ManifoldMilvusError:
        raise
    except UnicodeDecodeError as error:
        problem = f"is not {error.encoding} text throughout; save it as UTF-8"
        raise FileError(path, problem) from error
    except Exception as error:  # each library has errors of its own for a damaged file
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise FileError(path, f"cannot be read as a {path.suffix} file: {reason}") from error


@dataclass(frozen=True)
class Chunk:
    """Some points of a file, whole or each as a row of numbers, and how they were read."""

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
    # The format counts its ids anew in each file, so they name nothing.
    local_ids: bool = False
    # The order of an unconverted quaternion's parts, if the file says it.
    quaternion: str | None = None
    points_from: str = ""
    ids_from: str = ""
    left_out: Sequence[str] = ()
    # The file or collection, and the row of it at which these points start.
    source: str = ""
    start: int = 0

    def changed(self, points: Array, how: str, **others: Any) -> Self:
        return replace(self, points=points, points_from=f"{self.points_from}, {how}", **others)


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
