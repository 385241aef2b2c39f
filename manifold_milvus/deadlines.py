"""A time after which a read gives up. It holds for the threads that the read starts, too."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class _Deadline:
    at: float


_deadline = ContextVar[_Deadline | None]("deadline", default=None)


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
