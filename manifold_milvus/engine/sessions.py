"""What a read must wait for, so that it sees this process's own writes."""

import threading
import time
from collections.abc import Callable

from manifold_milvus.engine.messages import Consistency

# Twice the lag that a Bounded read allows by default, so such a read sees any older write.
_SESSION_SECONDS = 10
# The timestamps by which pymilvus asks for each level.
_LEVELS = {"Strong": 0, "Eventually": 1, "Bounded": 2}


class Session:
    """This process's writes to one collection."""

    def __init__(self) -> None:
        self.timestamp, self._written_at = 0, float("-inf")
        # How many writes came without a time, and how many of those ``timestamp`` covers.
        self._undated, self._covered = 0, 0
        self._lock = threading.Lock()

    def note_write(self, timestamp: int) -> None:
        with self._lock:
            if timestamp > self.timestamp:
                self.timestamp, self._written_at = timestamp, time.monotonic()

    def note_undated_write(self) -> None:
        with self._lock:
            self._undated += 1

    def consistency(self, level: str, server_time: Callable[[], int]) -> Consistency:
        if level in ("Session", "Strong") and (undated := self._undated) > self._covered:
            self.note_write(server_time())
            with self._lock:
                self._covered = max(self._covered, undated)
        if level == "Session" and time.monotonic() - self._written_at > _SESSION_SECONDS:
            level = "Bounded"  # a session that waits for nothing recent has no bound on its lag
        return Consistency(level, _LEVELS.get(level, self.timestamp))


# By the place of a database and the id of a collection. Like pymilvus's own times of writes, they
# last as long as the process.
SESSIONS: dict[object, Session] = {}
