"""Running work that releases the GIL on all cores."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def thread_count() -> int:
    """The cores that this process may use, or ``OMP_NUM_THREADS`` as for BLAS and faiss."""
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(1, int(limit))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(work: Callable[[T], None], tasks: Iterable[T]) -> None:
    """A pool for each call, because a lasting one would not survive a fork."""
    pending = list(tasks)
    workers = min(thread_count(), len(pending))
    if workers <= 1:
        for task in pending:
            work(task)
        return
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, pending))
