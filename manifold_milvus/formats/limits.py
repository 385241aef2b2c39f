"""How much of a file is read at a time, and how much is too much."""

import math
from pathlib import Path

from manifold_milvus.arrays import BLOCK_NUMBERS
from manifold_milvus.formats.chunks import FileError
from manifold_milvus.formats.options import Shape

CHUNK_ROWS = 65_536
# Formats that can be streamed have no limit on their size. These bound the others.
LARGEST_LOADED_BYTES = 4 * 2**30
LARGEST_TEXT_BYTES = 256 * 2**20
LARGEST_POINT_NUMBERS = 2**19


def rows_per_chunk(point_size: int) -> int:
    return min(CHUNK_ROWS, BLOCK_NUMBERS // max(1, point_size))


def checked_chunk_rows(path: Path, point_shape: Shape) -> int:
    size = math.prod(point_shape)
    if not 0 < size <= LARGEST_POINT_NUMBERS:
        raise FileError(
            path,
            f"a point of shape {point_shape} is not within 1 to {LARGEST_POINT_NUMBERS} numbers",
        )
    return rows_per_chunk(size)


def require_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise FileError(
            path,
            f"needs {size / 2**20:.0f} MB at once, above the limit of {limit // 2**20} MB for this "
            "format; split it, or save it as .npy in C order, which is streamed",
        )
