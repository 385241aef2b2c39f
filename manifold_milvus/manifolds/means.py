"""Means on any manifold, and what is built on them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError, InvalidPointError
from manifold_milvus.manifolds.base import Manifold
from manifold_milvus.manifolds.validation import as_numbers


def karcher_mean(
    manifold: Manifold,
    points: Any,
    weights: ArrayLike | None = None,
    *,
    tolerance: float = 1e-12,
    max_steps: int = 200,
) -> Any:
    """The point with the least weighted sum of squared distances to a stack (Karcher 1977).

    ``weights`` has a number for each point, none negative. By default, all are equal.

    Descent stops when the mean tangent is below ``tolerance`` times the points' spread, or after
    ``max_steps``. Widely spread points in positive curvature have several local means, and this is
    one of them.
    """
    manifold = manifold.fit(points)
    mean = mean_of(manifold, manifold.prepare(points), weights, tolerance, max_steps)
    return as_given(manifold, mean)


def cumulative_mean(manifold: Manifold, stream: Iterable[Any]) -> Any:
    """The one-pass mean of Turaga and Chellappa (2010, equation 11), in constant memory.

    ``stream`` yields points or stacks of them. The i-th point pulls the mean 1/i of the way.
    """
    mean, count = None, 0
    for batch in stream:
        try:
            points = manifold.prepare(batch)
        except InvalidPointError as error:
            raise InvalidPointError(count + error.index, error.problem) from None
        for point in points:
            count += 1
            if mean is None:
                mean = point
            elif manifold.is_geodesic:
                step = manifold.canonical_log(mean, point[None]) / count
                mean = manifold.canonical_exp(mean, step)[0]
            else:
                mean = mean_of(manifold, np.stack([mean, point]), [count - 1, 1])
    if mean is None:
        raise InvalidInputError("a mean needs at least one point")
    return as_given(manifold, mean)


def recentre(manifold: Manifold, points: Any, groups: ArrayLike | None = None) -> Any:
    """A stack with each group of points moved so that its mean is the origin.

    ``groups`` names each point's group, such as its subject. By default, all are one.

    On ``SPD`` with the default metric this is M^−½·X·M^−½, as pyRiemann's ``TLCenter``. Rotations
    and poses are expressed in the frame of their mean. In general it is the translation along the
    geodesic from the mean, which keeps all distances within a group on symmetric spaces.

    With ``shrinkage``, the matrices come back shrunk, so search them without it. Shapes are
    refused, and so is a group of one point.
    """
    manifold = manifold.fit(points)
    canonical = manifold.prepare(points)
    return manifold.present(moved_to_origin(manifold, canonical, groups, {}))


def moved_to_origin(
    manifold: Manifold, canonical: Array, groups: Any, known_means: Mapping[Any, Array]
) -> Array:
    """Points in the user's form. A group without a known mean is moved by that of its points."""
    members = group_rows(groups, len(canonical))
    require_one_type([*known_means, *members])
    moved: Array = np.empty((len(canonical), *manifold.point_shape), manifold.dtype)
    for group, rows in members.items():
        if group in known_means:
            mean = known_means[group]
        elif len(rows) > 1:
            mean = mean_of(manifold, canonical[rows])
        else:
            raise InvalidInputError(
                f"row {rows[0]} is alone in its group, so it would become the origin; drop it, "
                "or first give ManifoldRecentre.partial_fit more of that group's points"
            )
        moved[rows] = manifold.recentred(canonical[rows], mean)
    return moved


def align(manifold: Manifold, points: Any, reference: Any = None) -> Any:
    """A stack of shapes or bases, each turned to face ``reference``, by default their mean."""
    manifold = manifold.fit(points)
    canonical = manifold.prepare(points)
    if reference is None:
        base = mean_of(manifold, canonical)
    elif len(given := manifold.prepare(reference)) == 1:
        base = given[0]
    else:
        raise InvalidInputError(f"the reference must be one point, not {len(given)}")
    return manifold.present(manifold.from_canonical(manifold.facing(base, canonical)))


def mean_of(
    manifold: Manifold,
    canonical: Array,
    weights: ArrayLike | None = None,
    tolerance: float = 1e-12,
    steps: int = 200,
) -> Array:
    """``karcher_mean`` from and to canonical points."""
    if not len(canonical):
        raise InvalidInputError("a mean needs at least one point")
    shares = np.ones(len(canonical)) if weights is None else as_numbers(weights)
    if shares.shape != (len(canonical),) or np.iscomplexobj(shares):
        raise InvalidInputError(f"expected {len(canonical)} weights, got shape {shares.shape}")
    if not (np.isfinite(shares).all() and shares.min() >= 0 and shares.any()):
        raise InvalidInputError("weights must be finite and not negative, and one must be positive")
    shares = shares / shares.max()
    return manifold.canonical_mean(canonical, shares / shares.sum(), tolerance, steps)


def group_means(manifold: Manifold, groups: Iterable[Array]) -> Array:
    """The mean of each stack of canonical points. All face the first, so they can be subtracted."""
    means = np.stack([mean_of(manifold, points) for points in groups])
    return manifold.facing(means[0], means)


def as_given(manifold: Manifold, canonical: Array) -> Any:
    """One canonical point in the user's form."""
    return manifold.present(manifold.from_canonical(canonical[None])[0])


def group_rows(groups: ArrayLike | None, count: int) -> dict[Any, list[int]]:
    labels = [None] * count if groups is None else np.asarray(groups, object).tolist()
    if not isinstance(labels, list) or len(labels) != count:
        raise InvalidInputError(f"expected a group for each of {count} points")
    members: dict[Any, list[int]] = {}
    for row, label in enumerate(labels):
        if label != label:
            raise InvalidInputError(f"row {row} has the group {label}; give it a group of its own")
        members.setdefault(tuple(label) if isinstance(label, list) else label, []).append(row)
    return members


def require_one_type(groups: Iterable[Any]) -> None:
    """Refuse 5 beside "5", which are surely one subject that was read in two ways."""
    by_text: dict[str, Any] = {}
    for group in groups:
        other = by_text.setdefault(str(group).removesuffix(".0"), group)
        if isinstance(other, str) != isinstance(group, str):
            raise InvalidInputError(
                f"the groups {other!r} and {group!r} differ only in type; give all in one type"
            )
