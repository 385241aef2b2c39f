"""Stamps, which change with each write of a row and so tell what has changed."""

import random
import threading
import time
from typing import NamedTuple, Self

import numpy as np

from manifold_milvus.arrays import Array, positions

# The stamp of a row that has none.
UNKNOWN = 0


class Clock:
    """Nanoseconds since 1970, never twice the same.

    Clients' clocks differ, so stamps are compared for equality. Only a TTL reads them as times.
    """

    def __init__(self) -> None:
        self._last, self._lock, self._random = 0, threading.Lock(), random.SystemRandom()

    def stamp(self) -> int:
        with self._lock:
            # The random digits keep two processes apart where clocks are coarse.
            self._last = max(self._last + 1, time.time_ns() - self._random.getrandbits(20))
            return self._last


class Versions(NamedTuple):
    """Rows in ascending order of id."""

    ids: Array
    stamps: Array

    def since(self, former: Self) -> tuple[Array, Array]:
        """The ids that were written, and those that were removed."""
        rows = positions(former.ids, self.ids)
        written = (rows < 0) | (np.append(former.stamps, UNKNOWN)[rows] != self.stamps)
        return self.ids[written], former.ids[positions(self.ids, former.ids) < 0]
