"""A time after which a read gives up. It holds for the threads that the read starts, too."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Real

from manifold_milvus.errors import InvalidInputError


@dataclass
class _Deadline:
    at: float


_deadline = ContextVar[_Deadline | None]("deadline", default=None)


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    if not (isinstance(timeout, Real) and timeout > 0):
        raise InvalidInputError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return float(min(timeout, threading.TIMEOUT_MAX / 100))


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Work that outlives the block, as when the wait for it is cancelled, gives up too."""
    deadline = _Deadline(time.monotonic() + seconds)
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        deadline.at = -math.inf
        _deadline.reset(token)


def check() -> None:
    """Long work calls this between its steps."""
    deadline = _deadline.get()
    if deadline and time.monotonic() > deadline.at:
        raise TimeoutError("the call has run out of time")
