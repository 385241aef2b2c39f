"""Choosing between LAPACK and the compiled kernels.

Importing Numba takes most of a second, and the first compile on a machine several. So the kernels
are used only once LAPACK has cost, or is about to cost, a noticeable time in this process.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, spans
from manifold_milvus.kernels.threads import map_in_threads, thread_count

# Past this size a group of matrices leaves the cache, and LAPACK's blocked code wins.
LARGEST_SIZE = 128
_FEWEST_MATRICES = 6
_MANY_MATRICES = 10_000
_PATIENCE_SECONDS = 0.3
_THREADED_SECONDS = 0.01

_lapack_seconds = 0.0


def warm_up() -> None:
    """Load the compiled kernels now, so that no later request waits for them."""
    global _lapack_seconds
    _lapack_seconds = float("inf")
    from manifold_milvus.kernels import compiled

    matrices, rows = np.ones((1, 1, 1)), np.zeros(1, np.intp)
    run(compiled.relative_log_norms, 1, 1, matrices, rows, matrices, rows, 1.0, out=[np.empty(1)])
    run(compiled.eigh, 1, 1, matrices, out=[np.empty((1, 1)), np.empty((1, 1, 1))])
    run(compiled.outside_grams, 1, 1, matrices, matrices, out=[np.empty((1, 1, 1))])
    run(compiled.screen, 1, 1, matrices, 0.0, 0.0, 0.0, out=[np.ones(1, bool)])
    compiled.all_symmetric(read_only(matrices))


def kernels_for(
    count: int, n: int, matrices: Array, largest: int = LARGEST_SIZE
) -> ModuleType | None:
    """The compiled kernels, if they should take ``count`` problems of size ``n``."""
    global _lapack_seconds
    if matrices.dtype != np.float64 or n > largest or count < _FEWEST_MATRICES:
        return None
    _lapack_seconds += _PATIENCE_SECONDS if count >= _MANY_MATRICES else _seconds(count, n)
    if _lapack_seconds < _PATIENCE_SECONDS:
        return None
    from manifold_milvus.kernels import compiled

    return compiled


def run(kernel: Callable[..., None], count: int, n: int, *inputs: Any, out: list[Array]) -> None:
    """Call a kernel on ``range(count)``, across the cores if the job is worth their start."""
    arguments = [read_only(value) if isinstance(value, np.ndarray) else value for value in inputs]
    parts = thread_count() if _seconds(count, n) > _THREADED_SECONDS else 1
    tasks = spans(count, -(-count // parts))
    map_in_threads(lambda task: kernel(task.start, task.stop, *arguments, *out), tasks)


def read_only(array: Array) -> Array:
    """One array type for Numba, which would compile again for each layout and flag."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _seconds(count: int, n: int) -> float:
    """Roughly what LAPACK takes for that many symmetric eigenproblems."""
    return count * (1e-6 + 5e-8 * n**2)
