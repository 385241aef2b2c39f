"""Stamps, which change with each write of a row and so tell what has changed."""

import os
import secrets
import time
from itertools import count
from typing import NamedTuple, Self

import numpy as np

from manifold_milvus.arrays import Array, positions

# The stamp of a row that has none.
UNKNOWN = 0

_COUNTED_NANOSECONDS = 2**20
_writes = count(secrets.randbelow(_COUNTED_NANOSECONDS))


def new_stamp() -> int:
    """Nanoseconds since 1970, to within two milliseconds, and unlike any other write's.

    Clocks differ and jump, so stamps are compared for equality. Only a TTL reads them as times.
    """
    # A forked process has its parent's count, but not its id.
    serial = (next(_writes) + 7919 * os.getpid()) % _COUNTED_NANOSECONDS
    return (time.time_ns() // _COUNTED_NANOSECONDS - 1) * _COUNTED_NANOSECONDS + serial


class Versions(NamedTuple):
    """A stamp for each of some rows."""

    ids: Array
    stamps: Array

    def since(self, former: Self) -> tuple[Array, Array]:
        """The ids that were written, and those that were removed."""
        rows = positions(former.ids, self.ids)
        written = (rows < 0) | (np.append(former.stamps, UNKNOWN)[rows] != self.stamps)
        return self.ids[written], former.ids[positions(self.ids, former.ids) < 0]
