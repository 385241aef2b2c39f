"""What the writers of one database share within a process."""

import math
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from manifold_milvus.engine import Capabilities, Engine
from manifold_milvus.store.claims import Claims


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
