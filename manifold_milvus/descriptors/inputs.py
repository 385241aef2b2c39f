"""The checks that all descriptors share."""

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds.validation import as_numbers, refuse


def finite_items(values: ArrayLike, axes: tuple[str, ...], *, complex_ok: bool = False) -> Array:
    """Finite doubles whose last axes are ``axes``. Leading axes count the items."""
    array = as_numbers(values)
    if array.ndim < len(axes) or 0 in array.shape[-len(axes) :]:
        raise InvalidInputError(f"expected shape (..., {', '.join(axes)}), got {array.shape}")
    if np.iscomplexobj(array) and not complex_ok:
        raise InvalidInputError("the values are complex, and this descriptor is real")
    finite = np.isfinite(array).all(axis=tuple(range(-len(axes), 0)))
    refuse(~finite.reshape(-1), "holds NaN or infinity; fill or drop it")
    return array.astype(complex if np.iscomplexobj(array) else float)


def leading_directions(columns: Array, k: int, remedy: str) -> Array:
    """The first ``k`` left singular vectors of each matrix, which must have that rank."""
    if not 1 <= k <= min(columns.shape[-2:]):
        raise InvalidInputError(
            f"the data span at most {min(columns.shape[-2:])} dimensions, not {k}"
        )
    left, singular, _ = np.linalg.svd(columns, full_matrices=False)
    floor = max(columns.shape[-2:]) * np.finfo(float).eps * singular[..., 0]
    refuse(
        (singular[..., k - 1] <= floor).reshape(-1), f"spans fewer than {k} dimensions; {remedy}"
    )
    return np.asarray(left[..., :k])
