"""What a read must wait for, so that it sees this process's own writes."""

import threading
import time

from manifold_milvus.engine.messages import Consistency

# Twice the lag that a Bounded read allows by default, so such a read sees any older write.
_SESSION_SECONDS = 10
# The timestamps by which pymilvus asks for each level.
_LEVELS = {"Strong": 0, "Eventually": 1, "Bounded": 2}


class Session:
    """This process's writes to one collection."""

    def __init__(self) -> None:
        self.timestamp, self._written_at = 0, float("-inf")
        # How many writes have no known time, and how many of those a Strong read has followed.
        self.undated, self._followed = 0, 0
        self._lock = threading.Lock()

    def note_write(self, timestamp: int) -> None:
        with self._lock:
            if timestamp > self.timestamp:
                self.timestamp, self._written_at = timestamp, time.monotonic()

    def note_undated_write(self) -> None:
        with self._lock:
            self.undated += 1

    def note_strong_read(self, undated: int) -> None:
        """Of a read that began when there were so many ``undated`` writes."""
        with self._lock:
            self._followed = max(self._followed, undated)

    def consistency(self, level: str) -> Consistency:
        if level == "Session":
            if self.undated > self._followed:
                level = "Strong"
            elif time.monotonic() - self._written_at > _SESSION_SECONDS:
                level = "Bounded"  # a session that waits for nothing recent has no bound on its lag
        return Consistency(level, _LEVELS.get(level, self.timestamp))
