"""What all clients of one database share within a process."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar, cast
from weakref import WeakValueDictionary

T = TypeVar("T")


class Site:
    """It lives as long as a client of its database does."""

    _sites: ClassVar[WeakValueDictionary[tuple[str, str], "Site"]] = WeakValueDictionary()
    _lock = threading.RLock()

    def __init__(self) -> None:
        self._state: dict[tuple[Any, Any], Any] = {}

    @classmethod
    def at(cls, address: str, database: str) -> "Site":
        with cls._lock:
            return cls._sites.setdefault((address, database), cls())

    def state(self, kind: Callable[[], T], owner: object = None) -> T:
        """The one ``kind()`` that belongs to ``owner``."""
        if (found := self._state.get((kind, owner))) is None:
            found = self._state.setdefault((kind, owner), kind())
        return cast(T, found)

    def forget(self, owner: object) -> None:
        for key in list(self._state):
            if key[1] == owner:
                self._state.pop(key, None)


@dataclass
class Backlog:
    """The rows written to a collection since this process last flushed it."""

    rows: int = 0
    flushed_at: float = float("-inf")

    def reset(self) -> None:
        self.rows, self.flushed_at = 0, time.monotonic()


@dataclass
class Session:
    """What a read of one collection must wait for to see this process's writes."""

    timestamp: int = 0
    written_at: float = float("-inf")
    # Writes whose time is unknown, and how many of them a strong read has followed.
    undated: int = 0
    followed: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def note(self, timestamp: int) -> None:
        with self._lock:
            if timestamp > self.timestamp:
                self.timestamp, self.written_at = timestamp, time.monotonic()
            self.undated += not timestamp
