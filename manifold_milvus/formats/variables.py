"""Finding the points, ids and metadata among a file's named arrays."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from manifold_milvus.formats.source import FileError, ReadOptions

_SPECIMEN = re.compile(r"(specimen|individual|shape|sample)[\W_]?(id|name)?|id|name")


def find_name(names: Iterable[str], *wanted: str | None) -> str | None:
    """The first of ``wanted`` that is among ``names``, in any letter case."""
    known = {name.casefold(): name for name in names} | {name: name for name in names}
    found = (known.get(name, known.get(name.casefold())) for name in wanted if name)
    return next((name for name in found if name), None)


def specimen_name(names: Iterable[str]) -> str | None:
    """The first column that is named as if it held ids."""
    return next((name for name in names if _SPECIMEN.fullmatch(name.casefold())), None)


def id_name(path: Path, names: Sequence[str], options: ReadOptions) -> str | None:
    if options.id_column is None:
        return find_name(names, "ids", "id")
    if name := find_name(names, options.id_column):
        return name
    raise FileError(path, f"has no {options.id_column!r} to take ids from, only {list(names)[:20]}")


def points_name(
    path: Path,
    shapes: Mapping[str, tuple[int, ...]],
    plausible: Sequence[str],
    options: ReadOptions,
) -> str:
    if name := find_name(list(shapes), *([options.key] if options.key else ["points", "point"])):
        return name
    if len(plausible) == 1 and not options.key:
        return plausible[0]
    listing = ", ".join(f"{name} {shape}" for name, shape in list(shapes.items())[:8]) or "nothing"
    raise FileError(path, f"holds {listing}; say with --key which has the {options.expectation}")


def stack_shape(shape: tuple[int, ...], options: ReadOptions) -> tuple[int, ...] | None:
    """The shape of one point, if an array of ``shape`` is one point or a stack of them."""
    if options.fits(shape):
        return shape
    if len(shape) > 1 and options.fits(shape[1:]):
        return shape[1:]
    return None


def wrong_shape(path: Path, shape: tuple[int, ...], options: ReadOptions) -> FileError:
    hint = "; give --shape if each row is a flattened matrix" if len(shape) == 2 else ""
    if len(shape) > 1 and options.fits(shape[:-1]):
        hint = f"; if the last axis counts the points, save it as {(shape[-1], *shape[:-1])}"
    return FileError(path, f"holds an array of shape {shape}, not {options.expectation}{hint}")
