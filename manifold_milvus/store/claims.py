"""Turns at a collection's rows, among the threads of one process."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from cachetools import TTLCache

from manifold_milvus.arrays import Id

# Longer than a read that waits for nothing can lag.
_REMEMBERED_SECONDS = 10
_REMEMBERED_IDS = 100_000


class Claims:
    """Writes of different ids go at once, so that they share their waits for the server."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The ids of each claim, under the event that is set when it ends.
        self._claimed: dict[threading.Event, set[Id] | None] = {}
        self._deleted: TTLCache[Id, bool] = TTLCache(_REMEMBERED_IDS, _REMEMBERED_SECONDS)

    @contextmanager
    def of(self, ids: Collection[Id] | None) -> Iterator[None]:
        """Have these ids to oneself, or with None all, after the earlier claims to any of them."""
        ended, own = threading.Event(), None if ids is None else set(ids)
        try:
            with self._lock:
                earlier = [end for end, theirs in self._claimed.items() if _clash(own, theirs)]
                self._claimed[ended] = own
            for end in earlier:
                end.wait()
            yield
        finally:
            with self._lock:
                self._claimed.pop(ended, None)
            ended.set()

    def note_deleted(self, ids: list[Id]) -> None:
        with self._lock:
            self._deleted.update(dict.fromkeys(ids[-_REMEMBERED_IDS:], True))

    def may_be_deleted(self, ids: list[Id]) -> bool:
        """Whether this process deleted any so lately that a quick read could still show it."""
        with self._lock:
            is_full = len(self._deleted) == _REMEMBERED_IDS
            return is_full or any(id_ in self._deleted for id_ in ids)


def _clash(some: set[Id] | None, others: set[Id] | None) -> bool:
    return some is None or others is None or not some.isdisjoint(others)
