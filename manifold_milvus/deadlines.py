"""A time after which a read gives up. It holds for the threads that the read starts, too."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline = ContextVar("deadline", default=math.inf)


@contextmanager
def within(seconds: float) -> Iterator[None]:
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def check() -> None:
    """Long work calls this between its steps."""
    if time.monotonic() > _deadline.get():
        raise TimeoutError("the call has run out of time")
