""".npy and .npz, streamed. Nothing is ever unpickled."""

import json
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.lib import format as npy

from manifold_milvus.arrays import Array, spans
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
)

# The members of an export beside "points" and "ids": JSON, and a line of JSON for each row.
SPEC, ROWS = "manifold_milvus_spec", "manifold_milvus_rows"
_BEST_DEFLATE_RATIO = 1100

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class StoredArray:
    """An array of which only the header has been read."""

    path: Path
    opener: Opener
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    offset: int

    @classmethod
    def inspect(cls, path: Path, opener: Opener, size: int) -> Self:
        with opener() as stream:
            is_first_version = npy.read_magic(stream) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            array = cls(path, opener, *read(stream), stream.tell())
        if not array.dtype.hasobject and not 0 <= array.nbytes <= size - array.offset:
            raise FileError(
                path,
                f"is too small for the array of shape {array.shape} that it claims; "
                "it is cut short or damaged",
            )
        return array

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @contextmanager
    def data(self) -> Iterator[IO[bytes]]:
        if self.dtype.hasobject:
            raise FileError(
                self.path,
                "holds Python objects, which are never unpickled; save numbers or str arrays",
            )
        with self.opener() as stream:
            stream.read(self.offset)
            yield stream

    def load(self) -> Array:
        require_size(self.path, self.nbytes, LARGEST_LOADED_BYTES)
        with self.data() as stream:
            flat = np.frombuffer(stream.read(self.nbytes), self.dtype)
        return flat.reshape(self.shape, order="F" if self.fortran else "C")

    def pieces(self, count: int, step: int) -> Iterator[Array]:
        """The array as ``count`` flat rows, ``step`` at a time."""
        if self.fortran and count:
            rows = self.load().reshape(count, -1)
            yield from (rows[part] for part in spans(count, step))
            return
        with self.data() as stream:
            for part in spans(count, step):
                size, row_bytes = part.stop - part.start, self.nbytes // count
                require_size(self.path, size * row_bytes, LARGEST_LOADED_BYTES)
                yield np.frombuffer(stream.read(size * row_bytes), self.dtype).reshape(size, -1)


def read_npy(path: Path, options: ReadOptions) -> Source:
    return _source(path, open_npy(path), {}, options)


def open_npy(path: Path) -> StoredArray:
    return StoredArray.inspect(path, lambda: path.open("rb"), path.stat().st_size)


def read_npz(path: Path, options: ReadOptions) -> Source:
    arrays = _members(path)
    shapes = {name: array.shape for name, array in arrays.items()}
    plausible = [
        name
        for name, array in arrays.items()
        if array.dtype.kind in "iufc" and _point_shape(array.shape, options)
    ]
    # A vector of labels could pass for one point, so stacks come first.
    stacks = [name for name in plausible if len(shapes[name]) > options.rank]
    points = arrays.pop(variables.points_name(path, shapes, stacks or plausible, options))
    return _source(path, points, arrays, options)


def npz_spec(path: Path) -> dict[str, Any] | None:
    spec = _members(path).get(SPEC)
    return dict(json.loads(spec.load().tobytes())) if spec else None


def _members(path: Path) -> dict[str, StoredArray]:
    @contextmanager
    def opened(name: str) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(path) as archive, archive.open(name) as stream:
            yield stream

    most = path.stat().st_size * _BEST_DEFLATE_RATIO
    with zipfile.ZipFile(path) as archive:
        entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
    if len(entries) > 1000:
        raise FileError(path, f"holds {len(entries)} arrays, above 1000; stack the points into one")
    return {
        entry.filename.removesuffix(".npy"): StoredArray.inspect(
            path, partial(opened, entry.filename), min(entry.file_size, most)
        )
        for entry in entries
    }


def _point_shape(shape: tuple[int, ...], options: ReadOptions) -> tuple[int, ...] | None:
    flattened = options.unflattened(shape[1]) if len(shape) == 2 else None
    return variables.stack_shape(shape, options) or flattened


def _source(
    path: Path, points: StoredArray, others: dict[str, StoredArray], options: ReadOptions
) -> Source:
    if (shape := _point_shape(points.shape, options)) is None:
        raise variables.wrong_shape(path, points.shape, options)
    single = shape == points.shape
    count, step = 1 if single else points.shape[0], checked_chunk_rows(path, shape)
    rows = others.pop(ROWS, None)
    others.pop(SPEC, None)
    id_name = variables.id_name(path, list(others), options) if others else None
    columns = {
        name: array for name, array in others.items() if array.shape in ((count,), (count, 1))
    }
    if id_name and id_name not in columns:
        raise FileError(path, f"has {id_name} of shape {others[id_name].shape} for {count} points")

    def chunks() -> Iterator[Chunk]:
        with ExitStack() as stack:
            lines = stack.enter_context(rows.data()) if rows else None
            streams = {name: array.pieces(count, step) for name, array in columns.items()}
            for piece in points.pieces(count, step):
                values = {name: _plain(next(stream).ravel()) for name, stream in streams.items()}
                ids = as_file_ids(values.pop(id_name)) if id_name else None
                stacked = piece.reshape(len(piece), *shape)
                if lines is None:
                    yield Chunk(stacked, ids, records(values, len(piece)) if values else None)
                else:
                    partitions, metadata = zip(
                        *map(json.loads, islice(lines, len(piece))), strict=True
                    )
                    yield Chunk(stacked, ids, metadata, partitions)

    return Source(str(path), chunks, path, single)


def _plain(column: Array) -> list[Any]:
    return list((column.astype(str) if column.dtype.kind in "SMm" else column).tolist())
