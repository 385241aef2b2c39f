"""How much of a file is read at a time, and how much is too much."""

import math

from manifold_milvus.arrays import BLOCK_NUMBERS
from manifold_milvus.formats.chunks import Refusal

CHUNK_ROWS = 65_536
# Formats that can be streamed have no limit on their size. These bound the others.
LARGEST_LOADED_BYTES = 4 * 2**30
LARGEST_TEXT_BYTES = 256 * 2**20
LARGEST_POINT_NUMBERS = 2**19


def rows_per_chunk(shape: tuple[int, ...]) -> int:
    if not 0 < (size := math.prod(shape)) <= LARGEST_POINT_NUMBERS:
        raise Refusal(f"a point of shape {shape} must have 1 to {LARGEST_POINT_NUMBERS} numbers")
    return min(CHUNK_ROWS, BLOCK_NUMBERS // size)


def require_size(size: int, limit: int = LARGEST_LOADED_BYTES) -> None:
    if size > limit:
        raise Refusal(
            f"needs {size / 2**20:.0f} MB at once, above the limit of {limit // 2**20} MB for this "
            "format; split it, or save it as .npy in C order, which is streamed"
        )
