"""What the writers of one database share within a process."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from cachetools import TTLCache

from manifold_milvus.arrays import Id
from manifold_milvus.engine import Capabilities, Engine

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


@dataclass
class Backlog:
    """The rows written to a collection since this process last flushed it."""

    rows: int = 0
    flushed_at: float = -math.inf

    def is_due(self, capabilities: Capabilities, coming: int = 0) -> bool:
        """Whether enough have gathered for a flush, with the ``coming`` ones."""
        is_rested = time.monotonic() - self.flushed_at >= capabilities.flush_seconds
        return is_rested and self.rows > 0 and self.rows + coming >= capabilities.flush_rows

    def reset(self) -> None:
        self.rows, self.flushed_at = 0, time.monotonic()


@dataclass
class ProcessState:
    """It lives as long as a client of its database does."""

    # By a collection's name, which outlasts a reindex.
    claims: dict[str, Claims] = field(default_factory=dict)
    # By a collection's checksum, which does not.
    backlogs: defaultdict[str, Backlog] = field(default_factory=lambda: defaultdict(Backlog))
    # The tokens of the reindexes that are running.
    reindexes: set[str] = field(default_factory=set)

    def claims_of(self, name: str) -> Claims:
        """A defaultdict could give two threads one each."""
        return self.claims.get(name) or self.claims.setdefault(name, Claims())


_states: WeakValueDictionary[tuple[str, str], ProcessState] = WeakValueDictionary()
_lock = threading.Lock()


def state_of(engine: Engine) -> ProcessState:
    with _lock:
        return _states.setdefault(engine.location, ProcessState())
