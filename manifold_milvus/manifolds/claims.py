"""A bound holds only for the distance that it was proved for.

Were a subclass with another ``distance`` to inherit its parent's ``search_radius``, a search would
certify wrong answers. So each method of ``Manifold`` that says something about the maps is marked
as a claim, and a class keeps only those claims that were made about the maps it has.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_MAPS = ("distance", "log", "exp")
_claims: list[str] = []


def claim(method: F) -> F:
    """Mark a method of ``Manifold`` whose default is true of any maps."""
    _claims.append(method.__name__)
    return method


def has_maps_of_one_form(cls: type) -> bool:
    """Whether all three maps take canonical points, or all take the points that users give."""
    return len({hasattr(getattr(cls, name), "bare") for name in _MAPS}) == 1


def withdraw_claims(cls: type, root: type) -> None:
    """Put the default of ``root`` in the place of each claim that was made about other maps."""
    if has_maps_of_one_form(cls):
        outdated = [name for name in _claims if _is_outdated(cls, name, ("distance", "log"))]
    else:  # the new map expects the points that users give, so search works on those
        names = [*_claims, "canonical", "from_canonical"]
        outdated = [name for name in names if _is_outdated(cls, name, _MAPS)]
    for name in outdated:
        setattr(cls, name, vars(root)[name])


def _is_outdated(cls: type, method: str, maps: Sequence[str]) -> bool:
    """Whether ``cls`` has other maps than the class that it has this method from."""
    author = next(parent for parent in cls.__mro__ if method in vars(parent))
    for name in maps:
        former = getattr(author, name, None)
        is_defined = former is not None and not hasattr(former, "__isabstractmethod__")
        if is_defined and former is not getattr(cls, name):
            return True
    return False
