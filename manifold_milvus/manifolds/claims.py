"""A bound holds only for the distance that it was proved for.

Were a subclass with another ``distance`` to inherit its parent's ``search_radius``, a search would
certify wrong answers. So each method of ``Manifold`` that says something about the maps is marked
as a claim, and a class keeps only those claims that were made about the maps it has.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from manifold_milvus.arrays import Array

F = TypeVar("F", bound=Callable[..., Any])

_MAPS = ("distance", "log", "exp")
_CLAIMS_OF_EMBED = ("embedding_radius", "gram_factor", "query_gap", "stretch")
_claims: list[str] = []


def claim(method: F) -> F:
    """Mark a method of ``Manifold`` that a subclass loses when it changes the maps."""
    _claims.append(method.__name__)
    return method


def has_maps_of_one_form(cls: type) -> bool:
    """Whether all three maps take canonical points, or none here or in a parent class does."""

    def are_marked(owner: type) -> list[bool]:
        return [hasattr(getattr(owner, name, None), "unchecked") for name in _MAPS]

    return all(are_marked(cls)) or not any(any(are_marked(parent)) for parent in cls.__mro__)


def withdraw_claims(cls: type, root: type) -> None:
    """Put the default of ``root`` in the place of each claim that was made about other maps."""

    def withdraw(names: Sequence[str], maps: Sequence[str]) -> None:
        for name in names:
            is_stated = getattr(cls, name) is not getattr(root, name)
            if is_stated and _is_outdated(cls, name, maps):
                # The default would call each distance exact, where the parent had its doubts.
                setattr(cls, name, _no_floors if name == "proved_floors" else vars(root)[name])

    if has_maps_of_one_form(cls):
        withdraw(_claims, ["distance", "log"])
    else:  # the new map expects the points that users give, so search works on those
        withdraw([*_claims, "canonical", "from_canonical"], _MAPS)
    withdraw(_CLAIMS_OF_EMBED, ["embed"])


def _no_floors(
    manifold: object, x: Array, x_rows: Array, y: Array, y_rows: Array, distances: Array
) -> Array:
    return np.zeros_like(distances)


def _is_outdated(cls: type, method: str, maps: Sequence[str]) -> bool:
    """Whether ``cls`` has other maps than the class that it has this method from."""
    author = next(parent for parent in cls.__mro__ if method in vars(parent))
    for name in maps:
        former = getattr(author, name, None)
        is_defined = former is not None and not hasattr(former, "__isabstractmethod__")
        if is_defined and former is not getattr(cls, name):
            return True
    return False
