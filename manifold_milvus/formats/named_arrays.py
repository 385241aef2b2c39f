"""The points, ids and metadata among named arrays, as in MATLAB, HDF5 and NIfTI files."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, spans
from manifold_milvus.formats.chunks import Chunk, Refusal, as_file_ids, question, records
from manifold_milvus.formats.limits import require_size, rows_per_chunk
from manifold_milvus.formats.names import id_name, points_name
from manifold_milvus.formats.options import Shape, WantedPoints
from manifold_milvus.formats.points import from_rows, no_points, row_shape

_ANN_BENCHMARK = {"train", "test", "neighbors"}


def read_arrays(
    arrays: Mapping[str, Any],
    wanted: WantedPoints,
    *,
    matlab: bool = False,
    cell_arrays: Container[str] = (),
) -> Iterator[Chunk]:
    """Each array has a shape and a dtype, and is read by slicing its first axis."""
    readings = {n: _readings(a.shape, wanted, n in cell_arrays) for n, a in arrays.items()}
    numeric = [name for name, array in arrays.items() if array.dtype.kind in "iufc" and array.shape]
    plausible = [name for name in numeric if readings[name]]
    # A vector of labels could pass for one point, so stacks come first.
    stacks = [n for n in plausible if sum(size > 1 for size in arrays[n].shape) > wanted.rank]
    last_resort = numeric if len(numeric) > 1 else list(arrays)
    name = points_name(list(arrays), stacks or plausible or last_resort, wanted)

    others = dict(arrays)
    points = others.pop(name)
    axis = _counting_axis(points.shape, readings[name], wanted, matlab)
    account = f"{name} {points.shape}" + (f", along its {axis} axis" if axis else "")
    if axis != "first":
        require_size(math.prod(points.shape) * points.dtype.itemsize)
        points = np.moveaxis(points[:], -1, 0) if axis else points[:][None]

    count = points.shape[0]
    columns = {n: array for n, array in others.items() if _is_column(array, count)}
    key = id_name(list(others), wanted)
    if key and key not in columns:
        raise Refusal(f"has {key} of shape {others[key].shape} for {count} points")
    for part in spans(count, rows_per_chunk(points.shape[1:])):
        values = {n: _plain(array[part], matlab) for n, array in columns.items()}
        yield Chunk(
            points[part],
            as_file_ids(values.pop(key)) if key else None,
            records(values),
            single=not axis,
            points_from=account,
            ids_from=key or "",
            left_out=[f"{n} {array.shape}" for n, array in others.items() if n not in columns],
        )


def _readings(shape: Shape, wanted: WantedPoints, is_stack: bool) -> dict[str, Shape]:
    """The shape of a point, by the axis that would count the points. One point has no such axis."""
    axes = {"first": shape[1:]} if is_stack else {"": shape, "first": shape[1:], "last": shape[:-1]}
    found = {axis: point for axis, point in axes.items() if point and wanted.fits(point)}
    if found and not wanted.triangle:  # a triangle is always a row of numbers
        return found
    flat = row_shape(shape[1], wanted) if len(shape) == 2 else None
    return {"first": flat} if flat else {}


def _counting_axis(
    shape: Shape, found: dict[str, Shape], wanted: WantedPoints, matlab: bool
) -> str:
    """NumPy counts points along the first axis. MATLAB counts matrices along the last."""
    if not found:
        width = shape[1] if len(shape) == 2 else 0
        raise no_points(f"holds an array of shape {shape}", width, wanted)
    if matlab:  # a stack of four rotations is not one of three poses
        found = {axis: own for axis, own in found.items() if own == wanted.shape} or found
    if not matlab or len(found) == 1:
        return next(iter(found))
    if found["first"] == found["last"]:
        return "last" if wanted.rank > 1 else "first"
    problem = f"holds an array of shape {shape}, whose points may lie along either end"
    raise question(problem, "--shape", (",".join(map(str, size)) for size in found.values()))


def _is_column(array: Any, count: int) -> bool:
    return array.shape in ((count,), (count, 1)) and array.dtype.kind not in "cV"


def _plain(column: Array, whole_floats: bool) -> list[Any]:
    values = (column.astype(str) if column.dtype.kind in "Mm" else column).ravel().tolist()
    values = [value.decode() if isinstance(value, bytes) else value for value in values]
    return as_file_ids(values) if whole_floats else values


def read_mat(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """The fields of a struct are named as in study.covs."""
    import h5py
    from pymatreader import read_mat as load
    from scipy.io import matlab

    if matlab.matfile_version(path)[0] == 2:
        with h5py.File(path) as file:
            shapes = [array.shape for array in _datasets(file).values()]
    else:
        shapes = [shape for _, shape, _ in matlab.whosmat(path)]
    require_size(8 * sum(map(math.prod, shapes)))
    variables = dict(_variables(load(path)))
    cell_arrays = [name for name, value in variables.items() if isinstance(value, list)]
    arrays = {name: _as_array(value) for name, value in variables.items()}
    return read_arrays(arrays, wanted, matlab=True, cell_arrays=cell_arrays)


def _variables(struct: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in struct.items():
        if isinstance(value, dict):
            yield from _variables(value, f"{prefix}{name}.")
        elif not name.startswith("__"):
            yield prefix + name, value


def _as_array(value: Any) -> Array:
    if isinstance(value, list) and all(np.size(cell) <= 1 for cell in value):
        return np.array([np.ravel(c).item() if np.size(c) else None for c in value], object)
    if isinstance(value, list) and len({np.shape(cell) for cell in value}) > 1:
        return np.empty((len(value), 0))
    array = np.atleast_1d(value)
    return np.char.rstrip(array) if array.dtype.kind == "U" else array


def read_hdf5(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    import h5py

    with h5py.File(path) as file:
        arrays = _datasets(file)
        if arrays.keys() >= _ANN_BENCHMARK:
            wanted = replace(wanted, key=wanted.key or "train")
        yield from read_arrays(arrays, wanted)


def _datasets(file: Any) -> dict[str, Any]:
    names: list[str] = []
    file.visit(names.append)
    return {name: file[name] for name in names if getattr(file[name], "shape", None)}


def read_nifti(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """A point a voxel, such as the six components of a diffusion tensor."""
    import nibabel

    image: Any = nibabel.load(path)
    if len(image.shape) < 4:
        raise Refusal(f"has the shape {image.shape}, and so one number a voxel")
    require_size(8 * math.prod(image.shape))
    values = np.asarray(image.dataobj).reshape(*image.shape[:3], -1)
    places = np.argwhere(np.nan_to_num(values).any(axis=-1))
    for part in spans(len(places), rows_per_chunk(values.shape[3:])):
        metadata = [{"i": i, "j": j, "k": k} for i, j, k in places[part].tolist()]
        voxels = values[*places[part].T]
        chunk = Chunk(voxels, None, metadata, points_from="the voxels that are not empty")
        if image.header.get_intent()[0] == "symmetric matrix":
            chunk = from_rows(chunk, replace(wanted, triangle=wanted.triangle or "lower"))
        yield chunk
