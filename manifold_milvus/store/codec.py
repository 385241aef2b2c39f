"""Arrays as base64 text: bit-exact, and the fastest form to fetch from either engine."""

from binascii import a2b_base64, b2a_base64
from collections.abc import Sequence
from contextlib import suppress
from math import ceil

import numpy as np

from manifold_milvus.arrays import Array

LONGEST_TEXT = 65_535
# A multiple of three doubles needs no padding, so the texts of a split point simply join.
DOUBLES_PER_FIELD = 6_141


def encode(values: Array) -> str:
    return b2a_base64(values.tobytes(), newline=False).decode()


def text_length(doubles: int) -> int:
    return 4 * ceil(8 * doubles / 3)


def count_doubles(text: str) -> int:
    return len(text.rstrip("=")) * 3 // 32


def decode_rows(texts: Sequence[str], width: int) -> Array:
    """One row of doubles a text. A text of the wrong length, or not base64, gives NaNs."""
    if width % 3 == 0 and set(map(len, texts)) == {text_length(width)}:
        with suppress(ValueError):  # texts without padding decode as one
            whole = np.frombuffer(a2b_base64("".join(texts), strict_mode=True), "<f8")
            return whole.reshape(len(texts), width)
    damaged = np.full(width, np.nan, "<f8").tobytes()

    def read(text: str) -> bytes:
        try:
            data = a2b_base64(text)
        except ValueError:
            return damaged
        return data if len(data) == len(damaged) else damaged

    return np.frombuffer(b"".join(map(read, texts)), "<f8").reshape(len(texts), width)
