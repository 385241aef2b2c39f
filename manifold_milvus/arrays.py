"""Array types and helpers that every layer shares."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from manifold_milvus.errors import InvalidInputError

Array = NDArray[Any]
Id = int | str

# Temporaries of this many numbers (16 MB) keep memory flat whatever the size of the batch.
BLOCK_NUMBERS = 2**21


def spans(count: int, step: int) -> Iterator[slice]:
    """Cover ``range(count)`` with slices of at most ``step`` rows, and at least one."""
    step = max(1, step)
    for start in range(0, count, step):
        yield slice(start, min(start + step, count))


def blocks(count: int, numbers_per_row: int) -> Iterator[slice]:
    """Cover ``range(count)`` with slices of about ``BLOCK_NUMBERS`` numbers."""
    return spans(count, BLOCK_NUMBERS // max(1, numbers_per_row))


def norms(values: Array, axis: int | tuple[int, int] = -1) -> Array:
    """Euclidean norms along one axis, or Frobenius norms along two."""
    return np.asarray(np.linalg.norm(values, axis=axis))


def draw(count: int, at_most: int, seed: int = 0) -> Array:
    """A repeatable random choice of row numbers, in order."""
    return np.sort(np.random.default_rng(seed).choice(count, min(count, at_most), replace=False))


class FrozenModel(BaseModel):
    """An immutable, hashable value that round-trips through JSON."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64"
    )

    @classmethod
    def checked(cls, **fields: Any) -> Self:
        """Build from users' arguments, with a one-line error for a bad one."""
        try:
            return cls(**fields)
        except ValidationError as error:
            first = error.errors()[0]
            subject = f"{first['loc'][0]}={first['input']!r:.60}: " if first["loc"] else ""
            raise InvalidInputError(f"{subject}{first['msg']}") from None


class PackedArray(FrozenModel):
    """An array as a field of a frozen model, kept bit for bit."""

    shape: tuple[int, ...]
    dtype: str = Field(pattern=r"^<(f4|f8|c16|i4|i8)$")
    data: bytes = Field(repr=False)

    @classmethod
    def of(cls, array: Array) -> Self:
        little_endian = array.astype(array.dtype.newbyteorder("<"))
        return cls(shape=array.shape, dtype=little_endian.dtype.str, data=little_endian.tobytes())

    @property
    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)
