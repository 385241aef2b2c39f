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
        self._changed = threading.Condition()
        self._ids: set[Id] = set()
        self._holders, self._wanting_all, self._has_all = 0, 0, False
        self._deleted: TTLCache[Id, bool] = TTLCache(_REMEMBERED_IDS, _REMEMBERED_SECONDS)

    @contextmanager
    def of(self, ids: Collection[Id] | None) -> Iterator[None]:
        """Have these ids to oneself, or with None all of them."""
        with self._changed:
            if ids is None:
                self._wanting_all += 1
                try:
                    self._changed.wait_for(lambda: not self._holders)
                finally:
                    self._wanting_all -= 1
                    self._changed.notify_all()
                self._has_all = True
            else:
                self._changed.wait_for(
                    lambda: not (self._has_all or self._wanting_all) and self._ids.isdisjoint(ids)
                )
                self._ids.update(ids)
            self._holders += 1
        try:
            yield
        finally:
            with self._changed:
                self._holders, self._has_all = self._holders - 1, False
                self._ids.difference_update(ids or ())
                self._changed.notify_all()

    def note_deleted(self, ids: list[Id]) -> None:
        with self._changed:
            self._deleted.update(dict.fromkeys(ids[-_REMEMBERED_IDS:], True))

    def may_be_deleted(self, ids: list[Id]) -> bool:
        """Whether this process deleted any so lately that a quick read could still show it."""
        with self._changed:
            return len(self._deleted) == _REMEMBERED_IDS or any(
                map(self._deleted.__contains__, ids)
            )
