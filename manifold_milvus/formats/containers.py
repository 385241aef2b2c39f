"""MATLAB, HDF5 and NIfTI files, each through its library."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, spans
from manifold_milvus.formats.chunks import Chunk, Refusal
from manifold_milvus.formats.limits import require_size, rows_per_chunk
from manifold_milvus.formats.named_arrays import read_arrays
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.points import from_rows

_ANN_BENCHMARK = {"train", "test", "neighbors"}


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
