"""Turning what users pass into stacks of numbers, with errors that name the row."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array, sum_of_squares
from manifold_milvus.errors import InvalidInputError, InvalidPointError

# Products of two entries must stay inside float64.
LARGEST_ENTRY = 1e100
# How far symmetry or orthonormality may be off: a long computation in float32 stays within it.
SLOPPINESS = 1e-4


def refuse(bad: Array | np.bool_, problem: str | Callable[[int], str]) -> None:
    """Raise ``InvalidPointError`` for the first row marked in ``bad``, if there is one."""
    if np.count_nonzero(bad):
        row = int(np.argmax(bad))
        raise InvalidPointError(row, problem if isinstance(problem, str) else problem(row))


def as_numbers(values: ArrayLike, point_shape: tuple[int, ...] = ()) -> Array:
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        values = np.ma.filled(values * 1.0, np.nan)
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = np.asarray(array.tolist())
    except ValueError as error:
        _name_odd_row(list(values), point_shape)  # type: ignore[arg-type]
        raise InvalidInputError(f"the points do not form an array: {error}") from error
    if array.dtype.kind not in "biufc":
        raise InvalidInputError(f"points must be numbers, but these have the type {array.dtype}")
    return array


def _name_odd_row(rows: Sequence[ArrayLike], point_shape: tuple[int, ...]) -> None:
    for index, row in enumerate(rows):
        shape = np.asarray(row, dtype=object).shape
        if shape != point_shape:
            raise InvalidPointError(index, f"has shape {shape}; each point needs {point_shape}")


def as_stack(points: ArrayLike, point_shape: tuple[int, ...], dtype: type) -> Array:
    """One point or a stack of them as a stack, still in the precision in which it came."""
    array = as_numbers(points, point_shape)
    if array.shape in (point_shape, (0,)):
        array = array.reshape(-1, *point_shape)
    if array.shape[1:] != point_shape:
        stack_shape = f"(N, {', '.join(map(str, point_shape))})"
        problem = f"expected one point of shape {point_shape} or a stack {stack_shape}"
        hint = ""
        if array.shape[:-1] == point_shape:
            hint = ". If the last axis counts the points, as in MATLAB, pass np.moveaxis(X, -1, 0)"
        raise InvalidInputError(f"{problem}, got {array.shape}{hint}")
    if array.dtype.kind == "c" and not np.issubdtype(dtype, np.complexfloating):
        refuse(
            _any_entry(array.imag != 0),
            "has an imaginary part, and this manifold is real; use HPD for Hermitian matrices",
        )
        return array.real
    return array


def input_rounding(points: Array) -> float:
    is_narrow = points.dtype.kind in "fc" and points.real.itemsize < 8
    return float(np.finfo(points.dtype).eps) if is_narrow else 2.0**-52


def check_finite(points: Array) -> None:
    numbers = points.view(float)
    if sum_of_squares(numbers) < LARGEST_ENTRY**2:  # one fast pass clears almost every batch
        return
    refuse(_any_entry(~np.isfinite(numbers)), "holds NaN or infinity; mend or drop that row")
    refuse(
        _any_entry(np.abs(numbers) >= LARGEST_ENTRY),
        f"has an entry above {LARGEST_ENTRY:g}; rescale the data",
    )


def _any_entry(mask: Array) -> Array:
    return np.asarray(mask.any(axis=tuple(range(1, mask.ndim))))
