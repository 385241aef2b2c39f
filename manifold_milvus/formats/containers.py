"""MATLAB, HDF5 and NIfTI files as named arrays."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.formats.chunks import Chunk, FileError
from manifold_milvus.formats.limits import LARGEST_LOADED_BYTES, require_size
from manifold_milvus.formats.named_arrays import LazyArray, read_arrays
from manifold_milvus.formats.options import WantedPoints

_ANN_BENCHMARK = {"train", "test", "neighbors"}


def read_mat(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """The fields of a struct are named as in study.covs."""
    from pymatreader import read_mat as load
    from scipy.io import matlab

    if matlab.matfile_version(path)[0] == 2:
        import h5py

        with h5py.File(path) as file:
            shapes = [array.shape for array in _datasets(file).values()]
    else:
        shapes = [shape for _, shape, _ in matlab.whosmat(path)]
    require_size(path, 8 * sum(map(math.prod, shapes)), LARGEST_LOADED_BYTES)
    contents = {name: value for name, value in load(path).items() if not name.startswith("__")}
    return read_arrays(path, dict(_variables(contents)), wanted, matlab=True)


def _variables(struct: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, LazyArray]]:
    for name, value in struct.items():
        if isinstance(value, dict):
            yield from _variables(value, f"{prefix}{name}.")
            continue
        is_cells = isinstance(value, list)
        if is_cells and all(np.size(cell) <= 1 for cell in value):
            array = np.array(
                [np.ravel(cell).item() if np.size(cell) else None for cell in value], object
            )
        elif is_cells and len({np.shape(cell) for cell in value}) > 1:
            array = np.empty((len(value), 0))
        else:
            array = np.atleast_1d(value)
        array = np.char.rstrip(array) if array.dtype.kind == "U" else array
        yield prefix + name, LazyArray.of(array, is_stack=is_cells)


def read_hdf5(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    import h5py

    with h5py.File(path) as file:
        arrays = _datasets(file)
        if arrays.keys() >= _ANN_BENCHMARK:
            wanted = replace(wanted, key=wanted.key or "train")
        yield from read_arrays(path, arrays, wanted)


def _datasets(file: Any) -> dict[str, LazyArray]:
    names: list[str] = []
    file.visit(names.append)
    return {name: LazyArray.of(file[name]) for name in names if getattr(file[name], "shape", None)}


def read_nifti(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """A point a voxel, such as the six components of a diffusion tensor."""
    import nibabel

    image: Any = nibabel.load(path)
    if len(image.shape) < 4:
        raise FileError(path, f"has the shape {image.shape}, and so one number a voxel")
    require_size(path, 8 * math.prod(image.shape), LARGEST_LOADED_BYTES)
    if image.header.get_intent()[0] == "symmetric matrix":
        wanted = replace(wanted, triangle=wanted.triangle or "lower")
    values = np.asarray(image.dataobj).reshape(*image.shape[:3], -1)
    places = np.nonzero(np.nan_to_num(values).any(axis=-1))
    arrays = {"the voxels": values[places], **dict(zip("ijk", places, strict=True))}
    stored = {name: LazyArray.of(array, is_stack=True) for name, array in arrays.items()}
    for chunk in read_arrays(path, stored, replace(wanted, key="the voxels")):
        order = f", as the triangle {wanted.triangle}" if wanted.triangle else ""
        yield replace(chunk, points_from=chunk.points_from + order, left_out=["the empty voxels"])
