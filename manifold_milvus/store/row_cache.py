"""Decoded points and fields by id and stamp. A write changes the stamp, so none is stale."""

import pickle
import threading
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, Id

DEFAULT_CACHE_BYTES = 256 * 2**20
# A dict's entry, its key and its value, and a stamp.
_ENTRY_BYTES = 128
# Python's objects take about this many times their pickle.
_OBJECT_OVERHEAD = 3

# The values of some columns, by a row's id and stamp.
FieldValues = dict[tuple[Id, int], tuple[Any, ...]]


@dataclass
class CachedRows:
    """One collection's. Rows are only ever added, so a search can read them without the lock."""

    points: Array = field(default_factory=lambda: np.empty(0))
    stamps: Array = field(default_factory=lambda: np.full(1, -1))
    rows: dict[Id, int] = field(default_factory=dict)
    used: int = 0
    # By the names of the columns.
    fields: dict[tuple[str, ...], FieldValues] = field(default_factory=dict)

    def find(self, ids: list[Id], stamps: Array) -> Array:
        """The row of each id's point at its stamp, or −1."""
        rows = np.fromiter(map(self.rows.get, ids, repeat(-1)), int, len(ids))
        rows[self.stamps[rows] != stamps] = -1
        return rows


class RowCache:
    """At most ``most_bytes`` over all collections. It starts again when it is full."""

    def __init__(self, most_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.most_bytes, self.used_bytes = most_bytes, 0
        self._collections: dict[str, CachedRows] = {}
        self._lock = threading.Lock()

    def of(self, checksum: str) -> CachedRows:
        held = self._collections
        return held.get(checksum) or held.setdefault(checksum, CachedRows())

    def add_points(self, checksum: str, ids: list[Id], stamps: Array, points: Array) -> None:
        text_bytes = sum(len(id_) for id_ in ids if isinstance(id_, str))
        with self._lock:
            if not self._make_room(points.nbytes + len(ids) * _ENTRY_BYTES + text_bytes):
                return
            cached = self.of(checksum)
            start, stop = cached.used, cached.used + len(ids)
            if stop > len(cached.points):
                # Memory that is never written is never taken from the system.
                room = min(16 * stop, self.most_bytes // (points[0].nbytes + _ENTRY_BYTES))
                cached.points = _grown(cached.points[:start] if start else points[:0], room)
                cached.stamps = _grown(cached.stamps[:start], room)
            # In this order, a reader that finds a row also finds its stamp and its point.
            cached.points[start:stop], cached.stamps[start:stop] = points, stamps
            cached.rows.update(zip(ids, range(start, stop), strict=True))
            cached.used = stop

    def add_fields(self, checksum: str, names: tuple[str, ...], rows: FieldValues) -> None:
        size = _OBJECT_OVERHEAD * len(pickle.dumps(rows)) + 2 * len(rows) * _ENTRY_BYTES
        with self._lock:
            if self._make_room(size):
                self.of(checksum).fields.setdefault(names, {}).update(rows)

    def _make_room(self, size: int) -> bool:
        if not 0 < size <= self.most_bytes:
            return False
        if self.used_bytes + size > self.most_bytes:
            self._collections, self.used_bytes = {}, 0
        self.used_bytes += size
        return True


def _grown(array: Array, length: int) -> Array:
    grown = np.zeros((length, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown
