"""Calling the compiled kernels.

Which code computes a distance depends on the matrices' size and type alone, so a pair's distance
is the same in any call. Numba takes a while to import, so that waits for the first need.
"""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, spans
from manifold_milvus.kernels.threads import map_in_threads, thread_count

# Past this size a group of matrices leaves the cache, and LAPACK's blocked code wins.
LARGEST_SIZE = 128
_THREADED_SECONDS = 0.002


@cache
def compiled() -> ModuleType:
    from manifold_milvus.kernels import compiled

    return compiled


def suits(matrices: Array, largest: int = LARGEST_SIZE) -> bool:
    return bool(matrices.dtype == np.float64 and matrices.shape[-1] <= largest)


def run(
    kernel: Callable[..., None], count: int, seconds: float, *inputs: Any, out: list[Array]
) -> None:
    """Call a kernel on ``range(count)``, across the cores if ``seconds`` an item are worth it."""
    arguments = [read_only(value) if isinstance(value, np.ndarray) else value for value in inputs]
    if count * seconds < _THREADED_SECONDS:
        return kernel(0, count, *arguments, *out)
    tasks = spans(count, -(-count // thread_count()))
    map_in_threads(lambda task: kernel(task.start, task.stop, *arguments, *out), tasks)
    return None


def read_only(array: Array) -> Array:
    """One array type for Numba, which would compile again for each layout and flag."""
    view = np.ascontiguousarray(array).view()
    view.setflags(write=False)
    return view


def eigen_seconds(n: int) -> float:
    """Roughly what a kernel takes for one symmetric eigenproblem."""
    return 5e-8 + 2e-9 * n**2 + 1e-10 * n**3
