"""Decoded points and fields by id and stamp. A write changes the stamp, so none is stale."""

import pickle
import threading
from collections.abc import Hashable
from itertools import repeat

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.schema import Columns

# A dict's entry, its key and its value, and a stamp.
_ENTRY_BYTES = 128
# Python's objects take about this many times their pickle.
_OBJECT_OVERHEAD = 3


class CachedColumns:
    """Rows are only ever added, so a search can read them without a lock."""

    def __init__(self) -> None:
        self.columns: Columns = {}
        self._stamps = np.full(1, -1)
        self._row_of: dict[Hashable, int] = {}
        self._length, self._capacity = 0, 0

    def __len__(self) -> int:
        return self._length

    def find(self, ids: Array, stamps: Array) -> Array:
        """The row of each id at its stamp, or −1."""
        rows = np.fromiter(map(self._row_of.get, ids.tolist(), repeat(-1)), int, len(ids))
        rows[self._stamps[rows] != stamps] = -1
        return rows

    def append(self, ids: Array, stamps: Array, columns: Columns, most_bytes: int) -> None:
        start, stop = self._length, self._length + len(ids)
        if stop > self._capacity:
            # Memory that is never written is never taken from the system.
            row_bytes = _ENTRY_BYTES + sum(column[:1].nbytes for column in columns.values())
            self._capacity = min(16 * stop, most_bytes // row_bytes)
            self.columns = {
                name: _grown(self.columns.get(name, column)[:start], self._capacity)
                for name, column in columns.items()
            }
            self._stamps = _grown(self._stamps[:start], self._capacity)

        # In this order, a reader that finds a row also finds its stamp and its values.
        for name, column in columns.items():
            self.columns[name][start:stop] = column
        self._stamps[start:stop] = stamps
        self._row_of.update(zip(ids.tolist(), range(start, stop), strict=True))
        self._length = stop


class RowCache:
    """At most ``most_bytes`` over all collections. It starts again when it is full."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self.used_bytes = most_bytes, 0
        self._tables: dict[Hashable, CachedColumns] = {}
        self._lock = threading.Lock()

    def table(self, key: Hashable) -> CachedColumns:
        tables = self._tables
        return tables[key] if key in tables else tables.setdefault(key, CachedColumns())

    def add(self, key: Hashable, ids: Array, stamps: Array, columns: Columns) -> None:
        size = len(ids) * _ENTRY_BYTES + sum(map(_bytes_of, [ids, *columns.values()]))
        if not len(ids) or size > self.most_bytes:
            return
        with self._lock:
            if self.used_bytes + size > self.most_bytes:
                self._tables, self.used_bytes = {}, 0
            self.used_bytes += size
            self.table(key).append(ids, stamps, columns, self.most_bytes)


def _bytes_of(column: Array) -> int:
    if column.dtype != object:
        return column.nbytes
    return column.nbytes + _OBJECT_OVERHEAD * len(pickle.dumps(column.tolist()))


def _grown(array: Array, length: int) -> Array:
    grown = np.zeros((length, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown
