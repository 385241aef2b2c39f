"""Finding the points, ids and metadata among the named arrays of a file."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from manifold_milvus.arrays import Array, spans
from manifold_milvus.formats.chunks import Chunk, FileError, as_file_ids, records
from manifold_milvus.formats.limits import LARGEST_LOADED_BYTES, checked_chunk_rows, require_size
from manifold_milvus.formats.names import choices, id_name, points_name
from manifold_milvus.formats.options import Shape, WantedPoints
from manifold_milvus.formats.points import from_rows, no_points, row_shape


@dataclass(frozen=True)
class LazyArray:
    """An array that is not read yet. ``pieces(step)`` gives so many of its first axis at a time."""

    shape: Shape
    dtype: np.dtype[Any]
    pieces: Callable[[int], Iterator[Array]]
    # Whether its first axis is known to count the points.
    is_stack: bool = False
    is_pickled: bool = False

    @classmethod
    def of(cls, array: Any, *, is_stack: bool = False) -> Self:
        """From anything that can be sliced."""

        def pieces(step: int) -> Iterator[Array]:
            return (np.asarray(array[part]) for part in spans(array.shape[0], step))

        return cls(array.shape, array.dtype, pieces, is_stack)

    def load(self, path: Path) -> Array:
        size = math.prod(self.shape) * self.dtype.itemsize
        require_size(path, size, LARGEST_LOADED_BYTES)
        return next(self.pieces(self.shape[0]), np.empty(self.shape, self.dtype))


def read_arrays(
    path: Path, arrays: Mapping[str, LazyArray], wanted: WantedPoints, *, matlab: bool = False
) -> Iterator[Chunk]:
    numeric = [name for name, array in arrays.items() if array.dtype.kind in "iufc" and array.shape]
    plausible = [name for name in numeric if _readings(arrays[name], wanted)]
    # A vector of labels could pass for one point, so stacks come first.
    stacks = [n for n in plausible if sum(size > 1 for size in arrays[n].shape) > wanted.rank]
    last_resort = numeric if len(numeric) > 1 else list(arrays)
    name = points_name(path, list(arrays), stacks or plausible or last_resort, wanted)

    others = {key: array for key, array in arrays.items() if key != name}
    points = arrays[name]
    order = _chosen(path, points, wanted, matlab)
    if order in ("last", "one"):
        whole = points.load(path)
        points = LazyArray.of(np.moveaxis(whole, -1, 0) if order == "last" else whole[None])

    count = points.shape[0]
    step = checked_chunk_rows(path, points.shape[1:])
    columns = {n: a for n, a in others.items() if _is_column(a) and a.shape[0] == count}
    key = id_name(path, list(others), wanted)
    if key and key not in columns:
        raise FileError(path, f"has {key} of shape {others[key].shape} for {count} points")

    streams = {column: array.pieces(step) for column, array in columns.items()}
    way = {"last": ", along its last axis", "first": ", along its first axis"}.get(order, "")
    for piece in points.pieces(step):
        values = {column: _plain(next(stream), matlab) for column, stream in streams.items()}
        ids = as_file_ids(values.pop(key)) if key else None
        yield Chunk(
            from_rows(path, piece, wanted) if order == "rows" else piece,
            ids,
            records(values),
            single=order == "one",
            points_from=f"{name} {arrays[name].shape}{way}",
            ids_from=key or "",
            left_out=[f"{n} {array.shape}" for n, array in others.items() if n not in columns],
        )


def _readings(array: LazyArray, wanted: WantedPoints) -> dict[str, Shape]:
    """The shape of a point under each order of axes that gives one."""
    shape = array.shape
    orders = {"one": shape, "first": shape[1:], "last": shape[:-1]}
    if wanted.triangle:  # a triangle is always a row of numbers
        orders = {}
    elif array.is_stack:
        orders = {"first": shape[1:]}
    found = {order: point for order, point in orders.items() if point and wanted.fits(point)}
    if not found and len(shape) == 2 and (flat := row_shape(shape[1], wanted)):
        return {"rows": flat}
    return found


def _chosen(path: Path, array: LazyArray, wanted: WantedPoints, matlab: bool) -> str:
    """NumPy counts points along the first axis. MATLAB counts matrices along the last."""
    shape, found = array.shape, _readings(array, wanted)
    if not found:
        width = shape[1] if len(shape) == 2 else 0
        raise no_points(path, f"holds an array of shape {shape}", width, wanted)
    if matlab:  # a stack of four rotations is not one of three poses
        found = {order: own for order, own in found.items() if own == wanted.shape} or found
    if not matlab or len(found) == 1:
        return next(iter(found))
    if found["first"] == found["last"]:
        return "last" if wanted.rank > 1 else "first"
    options = choices("--shape", (",".join(map(str, size)) for size in found.values()))
    raise FileError(
        path,
        f"holds an array of shape {shape}, whose points may lie along either end; pass {options}",
    )


def _is_column(array: LazyArray) -> bool:
    is_plain = array.dtype.kind not in "cV" and not array.is_pickled
    return array.shape[1:] in ((), (1,)) and bool(array.shape) and is_plain


def _plain(column: Array, whole_floats: bool) -> list[Any]:
    values = (column.astype(str) if column.dtype.kind in "Mm" else column).ravel().tolist()
    values = [value.decode() if isinstance(value, bytes) else value for value in values]
    return as_file_ids(values) if whole_floats else values
