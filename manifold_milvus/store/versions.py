"""Stamps, which change with each write of a row and so tell what has changed."""

import itertools
import os
import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from manifold_milvus.arrays import Array, positions

# The stamp of a row that has none.
UNKNOWN = 0

_COUNTED_NANOSECONDS = 2**20
_rows = itertools.count(secrets.randbelow(_COUNTED_NANOSECONDS))


def new_stamps(count: int) -> Array:
    """Nanoseconds since 1970, to within two milliseconds, and unlike any other row's.

    Clocks differ and jump, so stamps are compared for equality. Only a TTL reads them as times.
    """
    # A forked process has its parent's count, but not its id.
    serials = (np.fromiter(_rows, np.int64, count) + 7919 * os.getpid()) % _COUNTED_NANOSECONDS
    return (time.time_ns() // _COUNTED_NANOSECONDS - 1) * _COUNTED_NANOSECONDS + serials


def with_fields(stamps: Array, *columns: Sequence[Any]) -> Array:
    """Stamps that also change with any value in these columns. They hold within one process."""
    rows = map(repr, zip(*columns, strict=True))
    return np.asarray(stamps ^ np.fromiter(map(hash, rows), np.int64, len(stamps)))


class Versions(NamedTuple):
    """A stamp for each of some rows."""

    ids: Array
    stamps: Array

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def without(self, *ids: Array) -> Self:
        is_kept = positions(np.concatenate(ids), self.ids) < 0
        return type(self)(self.ids[is_kept], self.stamps[is_kept])

    def since(self, former: Self) -> tuple[Array, Array]:
        """The ids that were written, and those that were removed."""
        rows = positions(former.ids, self.ids)
        written = (rows < 0) | (np.append(former.stamps, UNKNOWN)[rows] != self.stamps)
        return self.ids[written], former.ids[positions(self.ids, former.ids) < 0]
