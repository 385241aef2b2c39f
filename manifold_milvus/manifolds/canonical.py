"""Maps that are written for canonical points, and take users' points too."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds.base import Manifold, in_blocks
from manifold_milvus.manifolds.validation import as_numbers

F = TypeVar("F", bound=Callable[..., Any])


def on_canonical(method: F) -> F:
    """Mark ``distance``, ``log`` or ``exp`` as written for valid, canonical points.

    Callers' points are checked and converted on their way in. Search, which has done that once
    already, goes straight to the method.
    """
    checked = {"distance": _checked_distance, "log": _checked_log, "exp": _checked_exp}

    @wraps(method)
    def public(self: Manifold, *points: Any, **named: Any) -> Array:
        return checked[method.__name__](self, method, *points, **named)  # type: ignore[no-any-return]

    public.unchecked = method  # type: ignore[attr-defined]
    return cast(F, public)


def _flatten(manifold: Manifold, points: Any, *, asking: bool = False) -> tuple[Array, Any]:
    """Canonical points as one stack, and the leading axes that they came in."""
    shape, native = manifold.point_shape, manifold._canonical_class
    if isinstance(points, np.ndarray) and points.shape[-len(shape) :] == shape:
        leading = points.shape[: -len(shape)]
        return native.canonical(manifold, manifold.validate(points.reshape(-1, *shape))), leading
    with suppress(InvalidInputError):
        if (array := as_numbers(points)).shape[-len(shape) :] == shape:
            return _flatten(manifold, array)
    if asking and native is type(manifold):
        stack = manifold.prepare_queries(points)
    else:
        stack = native.canonical(manifold, manifold.validate(points))
    return stack, (len(stack),) if len(stack) != 1 else ()


def _one(manifold: Manifold, base: Any) -> Array:
    stack, _ = _flatten(manifold, base)
    if len(stack) != 1:
        raise InvalidInputError(f"the base must be one point, not {len(stack)}")
    return np.asarray(stack[0])


def _checked_distance(manifold: Manifold, unchecked: Any, x: Any, y: Any) -> Array:
    first, first_axes = _flatten(manifold, x, asking=True)
    second, second_axes = _flatten(manifold, y)
    x_rows, y_rows = np.broadcast_arrays(
        np.arange(len(first)).reshape(first_axes), np.arange(len(second)).reshape(second_axes)
    )
    is_table = x_rows.size == len(first) ** 2 > 1 and np.array_equal(first, second)
    if not is_table:
        pairs = first, x_rows.flatten(), second, y_rows.flatten()
        return _measured(manifold, unchecked, *pairs).reshape(x_rows.shape)[()]
    # Each pair is measured once, since rounding would make d(x, y) differ from d(y, x).
    rows, columns = np.triu_indices(len(first), 1)
    table = np.zeros((len(first), len(first)))
    table[rows, columns] = _measured(manifold, unchecked, first, rows, first, columns)
    return np.asarray((table + table.T)[x_rows, y_rows])


def _measured(manifold: Manifold, unchecked: Any, *pairs: Array) -> Array:
    native = manifold._canonical_class
    if native.pair_distances is Manifold.pair_distances:
        return in_blocks(partial(unchecked, manifold), *pairs)
    return native.pair_distances(manifold, *pairs)


def _checked_log(manifold: Manifold, unchecked: Any, base: Any, x: Any) -> Array:
    points, leading = _flatten(manifold, x)
    return np.reshape(unchecked(manifold, _one(manifold, base), points), (*leading, manifold.dim))


def _checked_exp(manifold: Manifold, unchecked: Any, base: Any, coords: ArrayLike) -> Any:
    vectors, dim = as_numbers(coords), manifold.dim
    if vectors.shape[-1:] != (dim,):
        raise InvalidInputError(f"expected {dim} coordinates, got shape {vectors.shape}")
    points = unchecked(manifold, _one(manifold, base), vectors.reshape(-1, dim).astype(float))
    points = manifold._canonical_class.from_canonical(manifold, points)
    points = points.reshape(*vectors.shape[:-1], *manifold.point_shape)
    return manifold.present(points) if manifold._canonical_class is type(manifold) else points
