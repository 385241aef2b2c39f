"""How every kernel is compiled."""

# Numba ships no annotations for its events.
# mypy: allow-subclassing-any

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import numba
from numba.core import event

F = TypeVar("F", bound=Callable[..., Any])


def kernel(function: F, **options: Any) -> F:
    options |= {"nogil": True, "error_model": "numpy"}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        return cast(F, numba.njit(**options)(function))


def inlined_kernel(function: F) -> F:
    return kernel(function, inline="always")


def summing_kernel(function: F) -> F:
    """One whose sums and minima meet no NaN and may be taken in any order, as SIMD needs."""
    return kernel(function, fastmath={"reassoc", "contract", "nnan", "nsz"})


class _CompileNotice(event.Listener):
    """Numba calls it only for a function that is not in its cache."""

    def on_start(self, compiling: event.Event) -> None:
        is_ours = compiling.data["dispatcher"].__module__.startswith(__package__)
        if is_ours and sys.stderr and sys.stderr.isatty():
            _explain_the_wait()

    def on_end(self, compiling: event.Event) -> None:
        pass


@cache
def _explain_the_wait() -> None:
    print("manifold-milvus compiles its kernels, once on this machine …", file=sys.stderr)


event.register("numba:compile", _CompileNotice())
