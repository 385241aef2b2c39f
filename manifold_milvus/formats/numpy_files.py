""".npy, .npz and .fvecs, streamed. Nothing is ever unpickled."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from manifold_milvus.arrays import Array
from manifold_milvus.formats.chunks import Chunk, Refusal
from manifold_milvus.formats.limits import LARGEST_TEXT_BYTES, require_size, rows_per_chunk
from manifold_milvus.formats.named_arrays import read_arrays
from manifold_milvus.formats.options import Shape, WantedPoints

# The members of an export beside "points" and "ids": JSON, and a line of JSON for each row.
SPEC, ROWS = "manifold_milvus_spec", "manifold_milvus_rows"
_BEST_DEFLATE_RATIO = 1100
_CUT_SHORT = "it is cut short or damaged"


class _Npy:
    """The array in an open stream of at most ``size`` bytes. Python objects count as raw bytes."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self._is_fortran, dtype = read_header(stream)
        self.dtype = np.dtype("V") if dtype.hasobject else dtype
        self.stream, self._offset = stream, stream.tell()
        if not 0 <= self._bytes(self.shape) <= size - self._offset:
            raise Refusal(f"is too small for its array of shape {self.shape}; {_CUT_SHORT}")

    def __getitem__(self, part: slice) -> Array:
        if not self.dtype.itemsize:
            raise Refusal("holds Python objects, which are never unpickled; save numbers or str")
        if self._is_fortran:
            return self._transposed.T[part]
        start, stop, _ = part.indices(self.shape[0])
        self.stream.seek(self._offset + start * self._bytes(self.shape[1:]))
        return self._read((stop - start, *self.shape[1:]))

    @cached_property
    def _transposed(self) -> Array:
        return self._read(self.shape[::-1])

    def _read(self, shape: Shape) -> Array:
        require_size(self._bytes(shape))
        return np.frombuffer(self.stream.read(self._bytes(shape)), self.dtype).reshape(shape)

    def _bytes(self, shape: Shape) -> int:
        return math.prod(shape) * self.dtype.itemsize


def read_npy(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    with path.open("rb") as stream:
        yield from read_arrays({"the array": _Npy(stream, path.stat().st_size)}, wanted)


def read_npz(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    most = path.stat().st_size * _BEST_DEFLATE_RATIO
    with ZipFile(path) as archive:
        entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
        if len(entries) > 1000:
            raise Refusal(f"holds {len(entries)} arrays, above 1000; stack the points into one")
        arrays = {e.filename[:-4]: _Npy(archive.open(e), min(e.file_size, most)) for e in entries}
        exported = arrays.pop(SPEC, None) and arrays.pop(ROWS, None)
        for chunk in read_arrays(arrays, wanted):
            if exported:
                lines = islice(exported.stream, len(chunk.points))
                partitions, metadata = zip(*json.loads(b"[%s]" % b",".join(lines)), strict=True)
                chunk = replace(chunk, metadata=metadata, partitions=partitions)
            yield chunk


def npz_spec(path: Path) -> Any:
    with ZipFile(path) as archive:
        if (name := f"{SPEC}.npy") not in archive.namelist():
            return None
        return json.loads(_Npy(archive.open(name), LARGEST_TEXT_BYTES)[:].tobytes())


def read_fvecs(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """Each vector follows its own length, as in the SIFT and GIST sets."""
    (dim,) = np.fromfile(path, "<i4", 1).tolist() or [0]
    step = rows_per_chunk((dim,))
    record = np.dtype([("length", "<i4"), ("vector", "<f4", (dim,))])
    count, rest = divmod(path.stat().st_size, record.itemsize)
    if rest:
        raise Refusal(f"ends within row {count}; {_CUT_SHORT}")
    for start in range(0, count, step):
        rows = np.fromfile(path, record, step, offset=start * record.itemsize)
        if (odd := rows["length"] != dim).any():
            raise Refusal(f"row {start + odd.argmax()} is not {dim} numbers long; {_CUT_SHORT}")
        yield Chunk(rows["vector"], points_from="the vectors")
