"""Decoded points by id and stamp. A rewritten row has another stamp, so none is ever stale."""

import threading
from dataclasses import dataclass, field
from itertools import repeat

import numpy as np

from manifold_milvus.arrays import Array, Id

DEFAULT_CACHE_BYTES = 256 * 2**20
# A dict's entry, its key and its value, and a stamp.
_ENTRY_BYTES = 128


@dataclass
class Shelf:
    """One collection's points. Rows are only ever added, so a search can read them unlocked."""

    points: Array = field(default_factory=lambda: np.empty(0))
    stamps: Array = field(default_factory=lambda: np.full(1, -1))
    rows: dict[Id, int] = field(default_factory=dict)
    used: int = 0

    def find(self, ids: list[Id], stamps: Array) -> Array:
        """The row of each id at its stamp, or −1."""
        rows = np.fromiter(map(self.rows.get, ids, repeat(-1)), int, len(ids))
        rows[self.stamps[rows] != stamps] = -1
        return rows


class PointCache:
    """At most ``most_bytes`` over all collections. It starts again when it is full."""

    def __init__(self, most_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.most_bytes, self.used_bytes = most_bytes, 0
        self._shelves: dict[str, Shelf] = {}
        self._lock = threading.Lock()

    def shelf(self, checksum: str) -> Shelf:
        return self._shelves.get(checksum) or self._shelves.setdefault(checksum, Shelf())

    def add(self, checksum: str, ids: list[Id], stamps: Array, points: Array) -> None:
        text_bytes = sum(map(len, ids)) if ids and isinstance(ids[0], str) else 0  # type: ignore[arg-type]
        size = points.nbytes + len(ids) * _ENTRY_BYTES + text_bytes
        if not 0 < size <= self.most_bytes:
            return
        with self._lock:
            if self.used_bytes + size > self.most_bytes:
                self._shelves, self.used_bytes = {}, 0
            shelf = self.shelf(checksum)
            start, stop = shelf.used, shelf.used + len(ids)
            if stop > len(shelf.points):
                # Memory that is never written is never taken from the system.
                room = min(16 * stop, self.most_bytes // (points[0].nbytes + _ENTRY_BYTES))
                shelf.points = _grown(shelf.points[:start] if start else points[:0], room)
                shelf.stamps = _grown(shelf.stamps[:start], room)
            # In this order, a reader that finds a row also finds its stamp and its point.
            shelf.points[start:stop], shelf.stamps[start:stop] = points, stamps
            shelf.rows.update(zip(ids, range(start, stop), strict=True))
            shelf.used, self.used_bytes = stop, self.used_bytes + size


def _grown(array: Array, length: int) -> Array:
    grown = np.zeros((length, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown
