""".npy, .npz and .fvecs, streamed. Nothing is ever unpickled."""

import json
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from manifold_milvus.arrays import Array, spans
from manifold_milvus.formats.chunks import Chunk, FileError
from manifold_milvus.formats.limits import LARGEST_LOADED_BYTES, checked_chunk_rows, require_size
from manifold_milvus.formats.named_arrays import LazyArray, read_arrays
from manifold_milvus.formats.options import WantedPoints

# The members of an export beside "points" and "ids": JSON, and a line of JSON for each row.
SPEC, ROWS = "manifold_milvus_spec", "manifold_milvus_rows"
_BEST_DEFLATE_RATIO = 1100
_CUT_SHORT = "it is cut short or damaged"

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def read_npy(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    return read_arrays(path, {"the array": open_npy(path)}, wanted)


def open_npy(path: Path) -> LazyArray:
    return _stored(path, lambda: path.open("rb"), path.stat().st_size)


def read_npz(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    arrays = _members(path)
    if not (arrays.pop(SPEC, None) and arrays.pop(ROWS, None)):
        yield from read_arrays(path, arrays, wanted)
        return
    with _member(path, f"{ROWS}.npy") as lines:
        _header(lines)
        for chunk in read_arrays(path, arrays, wanted):
            rows = json.loads(b"[" + b",".join(islice(lines, len(chunk.points))) + b"]")
            partitions, metadata = zip(*rows, strict=True)
            yield replace(chunk, metadata=metadata, partitions=partitions)


def npz_spec(path: Path) -> dict[str, Any] | None:
    spec = _members(path).get(SPEC)
    return dict(json.loads(spec.load(path).tobytes())) if spec else None


def read_fvecs(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """Each vector follows its own length, as in the SIFT and GIST sets."""
    (dim,) = np.fromfile(path, "<i4", 1).tolist() or [0]
    checked_chunk_rows(path, (dim,))
    record = np.dtype([("length", "<i4"), ("vector", "<f4", (dim,))])
    count, rest = divmod(path.stat().st_size, record.itemsize)

    def pieces(step: int) -> Iterator[Array]:
        for part in spans(count, step):
            rows = np.fromfile(path, record, step, offset=part.start * record.itemsize)
            if (rows["length"] != dim).any():
                row = part.start + (rows["length"] != dim).argmax()
                raise FileError(path, f"row {row} is not {dim} numbers long; {_CUT_SHORT}")
            yield rows["vector"]

    if rest:
        raise FileError(path, f"ends within row {count}; {_CUT_SHORT}")
    return read_arrays(
        path, {"the vectors": LazyArray((count, dim), np.dtype("f4"), pieces, True)}, wanted
    )


@contextmanager
def _member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(name) as stream:
        yield stream


def _members(path: Path) -> dict[str, LazyArray]:
    most = path.stat().st_size * _BEST_DEFLATE_RATIO
    with zipfile.ZipFile(path) as archive:
        entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
    if len(entries) > 1000:
        raise FileError(path, f"holds {len(entries)} arrays, above 1000; stack the points into one")
    return {
        entry.filename.removesuffix(".npy"): _stored(
            path, partial(_member, path, entry.filename), min(entry.file_size, most)
        )
        for entry in entries
    }


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_first_version = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(stream)


def _stored(path: Path, opener: Opener, size: int) -> LazyArray:
    with opener() as stream:
        (shape, fortran, dtype), offset = _header(stream), stream.tell()
    total = math.prod(shape) * dtype.itemsize
    if not dtype.hasobject and not 0 <= total <= size - offset:
        raise FileError(path, f"is too small for its array of shape {shape}; {_CUT_SHORT}")

    def pieces(step: int) -> Iterator[Array]:
        if dtype.hasobject:
            raise FileError(
                path, "holds Python objects, which are never unpickled; save numbers or str arrays"
            )
        with opener() as stream:
            stream.read(offset)
            if fortran:
                require_size(path, total, LARGEST_LOADED_BYTES)
                whole = np.frombuffer(stream.read(total), dtype).reshape(shape, order="F")
                yield from LazyArray.of(whole).pieces(step)
                return
            for part in spans(shape[0], step):
                wanted = total // shape[0] * (part.stop - part.start)
                require_size(path, wanted, LARGEST_LOADED_BYTES)
                yield np.frombuffer(stream.read(wanted), dtype).reshape(-1, *shape[1:])

    return LazyArray(shape, dtype, pieces, is_pickled=dtype.hasobject)
