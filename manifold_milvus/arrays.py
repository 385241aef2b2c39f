"""Array types and helpers that every layer shares."""

import hashlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import repeat
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from manifold_milvus.errors import InvalidInputError

Array = NDArray[Any]
Id = int | str

# Temporaries of this many numbers (16 MB) keep memory flat whatever the size of the batch.
BLOCK_NUMBERS = 2**21
_FEW_NUMBERS = 4096
_SMALLEST_SAFE_NORM = 1e-140


def spans(count: int, step: int) -> Iterator[slice]:
    """Cover ``range(count)`` with slices of at most ``step`` rows, and at least one."""
    step = max(1, step)
    for start in range(0, count, step):
        yield slice(start, min(start + step, count))


def blocks(count: int, numbers_per_row: int) -> Iterator[slice]:
    """Cover ``range(count)`` with slices of about ``BLOCK_NUMBERS`` numbers."""
    return spans(count, BLOCK_NUMBERS // max(1, numbers_per_row))


def all_true(values: Array) -> bool:
    """``values.all()``, which takes three times as long for the small arrays of one query."""
    return bool(np.count_nonzero(values) == values.size)


def norms(values: Array, axis: int | tuple[int, int] = -1) -> Array:
    """Euclidean norms along one axis, or Frobenius norms along two."""
    if axis == -1 and values.dtype.kind == "f":
        lengths = np.asarray(np.sqrt(np.einsum("...i,...i", values, values)))
    else:
        lengths = np.asarray(np.linalg.norm(values, axis=axis))
    tiny = lengths < _SMALLEST_SAFE_NORM
    if np.count_nonzero(tiny):
        axes = (axis,) if isinstance(axis, int) else axis
        rows = np.moveaxis(values, axes, range(-len(axes), 0))[tiny]
        if rows.dtype.itemsize >= 8 and rows.any():  # their squares may have underflowed
            lengths[tiny] = (
                np.linalg.norm(rows.reshape(len(rows), -1) * 2.0**600, axis=1) / 2.0**600
            )
    return lengths


def sum_of_squares(values: Array) -> float:
    """Of real numbers. For many, BLAS would wake its threads, which then spin and take a core."""
    if values.size < _FEW_NUMBERS:
        return float(np.vdot(values, values))
    flat = values.ravel()
    return float(np.einsum("i,i", flat, flat))


def positions(known: Array, wanted: Array) -> Array:
    """Where each wanted id first stands among the known ones, or −1."""
    if known.dtype == object or len(known) < 32:
        places = dict(zip(known[::-1].tolist(), range(len(known) - 1, -1, -1), strict=True))
        return np.fromiter(map(places.get, wanted.tolist(), repeat(-1)), int, len(wanted))
    order = np.argsort(known, kind="stable")
    rows = order[np.searchsorted(known[order], wanted).clip(max=len(known) - 1)]
    return np.where(known[rows] == wanted, rows, -1)


def sorted_positions(known: Array, wanted: Array) -> Array:
    """As ``positions``, where ``known`` is in ascending order."""
    if not len(known):
        return np.full(wanted.shape, -1)
    rows = np.minimum(known.searchsorted(wanted), len(known) - 1)
    return np.where(known[rows] == wanted, rows, -1)


def padded(values: Array, length: int, filler: int = 0) -> Array:
    if len(values) == length:
        return values
    # Zeros take no memory until they are written.
    longer = np.zeros((length, *values.shape[1:]), values.dtype)
    longer[: len(values)] = values
    if filler:
        longer[len(values) :] = filler
    return longer


def pair_keys(queries: Array, slots: Array) -> Array:
    """One integer for each pair of a query and a slot."""
    return np.asarray((queries << 40) + slots)


def ranges(starts: Array, counts: Array) -> Array:
    """``arange(start, start + count)`` for each start and count, end to end."""
    offsets = np.cumsum(counts) - counts
    return np.asarray(np.repeat(starts - offsets, counts) + np.arange(counts.sum()))


def digests(rows: Array) -> Array:
    """A 64-bit fingerprint of each row's bytes."""
    sums = b"".join([hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows])
    return np.frombuffer(sums, "<i8")


def draw(count: int, at_most: int, seed: int = 0) -> Array:
    """A repeatable random choice of row numbers, in order."""
    return np.sort(np.random.default_rng(seed).choice(count, min(count, at_most), replace=False))


@contextmanager
def _one_line_errors() -> Iterator[None]:
    """pydantic's complaint about an argument, as an error of ours."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        subject = f"{first['loc'][0]}={first['input']!r:.60}: " if first["loc"] else ""
        if first["type"] == "missing":
            subject = f"{first['loc'][0]}: "
        raise InvalidInputError(subject + first["msg"].removeprefix("Value error, ")) from None


class FrozenModel(BaseModel):
    """An immutable, hashable value that round-trips through JSON."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64"
    )

    if not TYPE_CHECKING:  # checkers keep the signature that the fields give

        def __init__(self, /, **fields: Any) -> None:
            with _one_line_errors():
                super().__init__(**fields)

        def __setattr__(self, name: str, value: Any) -> None:
            with _one_line_errors():
                super().__setattr__(name, value)

        __init__.__pydantic_base_init__ = True

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        return ((name, getattr(self, name)) for name in type(self).model_fields)

    def replaced(self, **changes: Any) -> Self:
        """A changed copy. Unlike ``model_copy``, it remembers nothing that was derived."""
        return type(self)(**dict(self) | changes)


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
