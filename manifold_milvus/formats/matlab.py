"""MATLAB files up to version 7, in which the last axis counts the matrices."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from scipy import io

from manifold_milvus.arrays import Array
from manifold_milvus.formats import variables
from manifold_milvus.formats.source import (
    LARGEST_LOADED_BYTES,
    Chunk,
    FileError,
    ReadOptions,
    Source,
    as_file_ids,
    checked_chunk_rows,
    records,
    require_size,
    whole_file,
)

_UNREAD = ("struct", "object", "sparse", "function", "opaque", "unknown")


def read_mat(path: Path, options: ReadOptions) -> Source:
    if io.matlab.matfile_version(path)[0] == 2:
        raise FileError(path, "is a version 7.3 file; in MATLAB, write it with save(..., '-v7')")
    listing = [entry for entry in io.whosmat(path) if entry[2] not in _UNREAD]
    shapes = {name: shape for name, shape, _ in listing}
    require_size(path, 8 * sum(map(math.prod, shapes.values())), LARGEST_LOADED_BYTES)
    contents = io.loadmat(path, variable_names=list(shapes))
    stacks = {
        name: stack for name in shapes if (stack := _stack(contents[name], options)) is not None
    }
    # A scalar or a vector of labels could pass for one point, so real stacks come first.
    points_like = [name for name, stack in stacks.items() if min(stack.shape[1:]) > 1]
    plausible = [name for name in points_like if len(stacks[name]) > 1] or points_like
    name = variables.points_name(path, shapes, plausible or list(stacks), options)
    if name not in stacks:
        raise variables.wrong_shape(path, shapes[name], options)

    points = stacks[name]
    checked_chunk_rows(path, points.shape[1:])
    columns = {
        other: values
        for other in shapes
        if other != name and (values := _column(contents[other], len(points))) is not None
    }
    id_name = variables.id_name(path, [other for other in shapes if other != name], options)
    if id_name and id_name not in columns:
        raise FileError(path, f"has {id_name} of shape {shapes[id_name]} for {len(points)} points")
    ids = as_file_ids(columns.pop(id_name)) if id_name else None
    return whole_file(
        path, Chunk(points, ids, records(columns, len(points))), single=len(points) == 1
    )


def _stack(value: Array, options: ReadOptions) -> Array | None:
    if value.dtype == object and len({np.shape(cell) for cell in value.flat}) == 1:
        value = np.stack(list(value.ravel(order="F")), axis=-1)
        value = np.squeeze(value).T if options.rank == 1 else value
    if value.dtype.kind not in "iufc" or not value.size:
        return None
    if options.rank == 1 and value.ndim == 2 and value.shape[1] == 1 and options.shape != (1,):
        value = value.T  # one column vector
    last_axis_first = np.moveaxis(value, -1, 0)
    # Matrices are stacked along the last axis, and vectors by rows, unless only the other way fits.
    orders = (last_axis_first, value) if options.rank == 2 else (value, last_axis_first)
    return next((stack for stack in (*orders, value[None]) if options.fits(stack.shape[1:])), None)


def _column(value: Array, count: int) -> list[Any] | None:
    """One plain value a point, from a vector, a cell array or the rows of a char matrix."""
    if value.size != count or max(value.shape, default=0) != count or value.dtype.kind == "c":
        return None
    if value.dtype.kind == "U":
        return [text.rstrip() for text in value.ravel().tolist()]
    if value.dtype != object:
        return list(as_file_ids(value.ravel().tolist()))
    cells = [np.asarray(cell) for cell in value.flat]
    if any(cell.size > 1 or cell.dtype.kind not in "Ubiuf" for cell in cells):
        return None
    return [cell.item() if cell.size else None for cell in cells]
