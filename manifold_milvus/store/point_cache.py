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
class _Shelf:
    """One collection's points. Rows are only ever added, so a search can read them unlocked."""

    points: Array
    stamps: Array
    rows: dict[Id, int] = field(default_factory=dict)
    used: int = 0


class PointCache:
    """At most ``most_bytes`` over all collections. It starts again when it is full."""

    def __init__(self, most_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self.most_bytes, self.used_bytes = most_bytes, 0
        self._shelves: dict[str, _Shelf] = {}
        self._lock = threading.Lock()

    def find(self, checksum: str, ids: list[Id], stamps: Array) -> tuple[Array, Array]:
        """Some points, and the row among them of each id at its stamp, or −1."""
        with self._lock:
            if (shelf := self._shelves.get(checksum)) is None:
                return np.empty(0), np.full(len(ids), -1)
            rows = np.fromiter(map(shelf.rows.get, ids, repeat(-1)), int, len(ids))
            rows[shelf.stamps[rows] != stamps] = -1
            return shelf.points, rows

    def add(self, checksum: str, ids: list[Id], stamps: Array, points: Array) -> None:
        text_bytes = sum(map(len, ids)) if ids and isinstance(ids[0], str) else 0  # type: ignore[arg-type]
        size = points.nbytes + len(ids) * _ENTRY_BYTES + text_bytes
        if not 0 < size <= self.most_bytes:
            return
        with self._lock:
            if self.used_bytes + size > self.most_bytes:
                self._shelves, self.used_bytes = {}, 0
            shelf = self._shelves.setdefault(checksum, _Shelf(points[:0], np.zeros(0, np.int64)))
            start, stop = shelf.used, shelf.used + len(ids)
            if stop > len(shelf.points):
                # Memory that is never written is never taken from the system.
                room = min(4 * stop, self.most_bytes // (points[0].nbytes + _ENTRY_BYTES))
                shelf.points, shelf.stamps = (
                    _grown(array[:start], room) for array in (shelf.points, shelf.stamps)
                )
            shelf.points[start:stop], shelf.stamps[start:stop] = points, stamps
            shelf.rows.update(zip(ids, range(start, stop), strict=True))
            shelf.used, self.used_bytes = stop, self.used_bytes + size


def _grown(array: Array, length: int) -> Array:
    grown = np.zeros((length, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown
