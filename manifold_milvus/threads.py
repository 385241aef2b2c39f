"""Running work in threads: kernels that release the GIL, and requests."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def thread_count() -> int:
    """The cores that this process may use, or ``OMP_NUM_THREADS`` as for BLAS and faiss."""
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(1, int(limit))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_ahead(work: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
    """``map``, with each next result made in another thread while this one is in use."""
    pending = list(tasks)
    if len(pending) < 2:
        yield from map(work, pending)
        return
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(copy_context().run, work, pending[0])
        for task in pending[1:]:
            result, coming = coming.result(), pool.submit(copy_context().run, work, task)
            yield result
        yield coming.result()


def map_in_threads(work: Callable[[T], R], tasks: Iterable[T], most: int | None = None) -> list[R]:
    """A pool for each call, because a lasting one would not survive a fork."""
    pending = list(tasks)
    workers = min(most or thread_count(), len(pending))
    if workers <= 1:
        return [work(task) for task in pending]
    with ThreadPoolExecutor(workers) as pool:
        contexts = [copy_context() for _ in pending]  # so that spans keep their parents
        return list(pool.map(lambda context, task: context.run(work, task), contexts, pending))
