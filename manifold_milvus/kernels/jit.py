"""How every kernel is compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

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
