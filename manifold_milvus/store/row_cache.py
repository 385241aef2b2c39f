"""Decoded points by id and stamp. A new point has a new stamp, so none is stale."""

import threading
from collections.abc import Hashable
from itertools import repeat

import numpy as np

from manifold_milvus.arrays import Array, padded

# A dict's entry, its key and its value, and a stamp.
_ENTRY_BYTES = 128


class CachedPoints:
    """Rows are only ever added, so a search can read them without a lock."""

    def __init__(self) -> None:
        self.points, self._stamps = np.empty(0), np.full(1, -1)
        self._row_of: dict[Hashable, int] = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def find(self, ids: Array, stamps: Array) -> Array:
        """The row of each id at its stamp, or −1."""
        rows = np.fromiter(map(self._row_of.get, ids.tolist(), repeat(-1)), int, len(ids))
        rows[self._stamps[rows] != stamps] = -1
        return rows

    def append(self, ids: Array, stamps: Array, points: Array, most_bytes: int) -> None:
        start, stop = self._length, self._length + len(ids)
        if not start:  # many searches add only once, and then need no copy
            self.points, self._stamps = np.ascontiguousarray(points), stamps
        elif stop > len(self.points):
            capacity = min(16 * stop, most_bytes // (_ENTRY_BYTES + points[:1].nbytes))
            self.points = padded(self.points[:start], capacity)
            self._stamps = padded(self._stamps[:start], capacity)

        # In this order, a reader that finds a row also finds its stamp and its point.
        if start:
            self.points[start:stop], self._stamps[start:stop] = points, stamps
        self._row_of.update(zip(ids.tolist(), range(start, stop), strict=True))
        self._length = stop


class RowCache:
    """At most ``most_bytes`` over all collections. It starts again when it is full."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.used_bytes = most_bytes, 0
        self._tables: dict[str, CachedPoints] = {}
        self._lock = threading.Lock()

    def table(self, checksum: str) -> CachedPoints:
        tables = self._tables
        return (
            tables[checksum] if checksum in tables else tables.setdefault(checksum, CachedPoints())
        )

    def add(self, checksum: str, ids: Array, stamps: Array, points: Array) -> None:
        texts = sum(map(len, ids)) if ids.dtype == object else 0
        size = len(ids) * _ENTRY_BYTES + texts + points.nbytes
        if not len(ids) or size > self.most_bytes:
            return
        with self._lock:
            if self.used_bytes + size > self.most_bytes:
                self._tables, self.used_bytes = {}, 0
            self.used_bytes += size
            self.table(checksum).append(ids, stamps, points, self.most_bytes)
