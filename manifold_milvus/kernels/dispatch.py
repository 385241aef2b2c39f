"""Calling the compiled kernels.

Which code computes a distance depends on the matrices' size and type alone, so a pair's distance
is the same in any call. Numba takes a while to import, so that waits for the first need.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from math import ceil
from types import ModuleType
from typing import Any

import numpy as np

from manifold_milvus import deadlines
from manifold_milvus.arrays import Array, spans
from manifold_milvus.threads import map_in_threads, thread_count

# Past this size a group of matrices leaves the cache, and LAPACK's blocked code wins.
LARGEST_SIZE = 128
_THREADED_SECONDS = 0.002
# A running kernel notices neither a deadline nor Ctrl-C.
_LONGEST_TASK_SECONDS = 0.25
_compiled_kernels: set[Any] = set()
_compiling = threading.Lock()


@cache
def compiled(module: str = "compiled") -> ModuleType:
    return import_module(f"manifold_milvus.kernels.{module}")


def suits(matrices: Array, largest: int = LARGEST_SIZE) -> bool:
    return bool(matrices.dtype.char == "d" and matrices.shape[-1] <= largest)


def call(kernel: Any, *inputs: Any, out: tuple[Array, ...] = ()) -> Any:
    """A kernel is compiled once, for read-only inputs, which Numba converts any others to."""
    if kernel in _compiled_kernels:
        try:
            return kernel(*inputs, *out)
        except TypeError:  # an input is not contiguous
            return kernel(*map(_read_only, inputs), *out)
    # Without the lock, one thread would end compiling in the midst of another's.
    with _compiling, _garbage_collection_paused():
        result = kernel(*map(_read_only, inputs), *out)
        kernel.disable_compile()
        _compiled_kernels.add(kernel)
    return result


def run(kernel: Any, count: int, seconds: float, *inputs: Any, out: tuple[Array, ...]) -> None:
    """Call a kernel on ``range(count)``, across the cores if ``seconds`` an item are worth it."""
    if count * seconds < _THREADED_SECONDS:
        call(kernel, 0, count, *inputs, out=out)
        return

    def work(task: slice) -> None:
        deadlines.check()
        call(kernel, task.start, task.stop, *inputs, out=out)

    size = ceil(min(count / thread_count(), _LONGEST_TASK_SECONDS / seconds))
    map_in_threads(work, spans(count, size))


def eigen_seconds(n: int) -> float:
    """Roughly what a kernel takes for one symmetric eigenproblem."""
    return 5e-8 + 2e-9 * n**2 + 1e-10 * n**3


@contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    """Numba makes so many objects that searching them for cycles slows compiling by a tenth."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _read_only(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_read_only, value))
    if not isinstance(value, np.ndarray):
        return value
    view = np.ascontiguousarray(value).view()
    view.setflags(write=False)
    return view
