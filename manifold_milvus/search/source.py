"""What a search is asked, and what it needs from the place where the rows are."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, Protocol, Self

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold

DEFAULT_LIMIT = 10
UNLIMITED = 2**62


@dataclass(frozen=True)
class Request:
    """The ``limit`` nearest rows within ``radius``, from a fixed shortlist if one is given.

    ``limit`` includes the first ``offset`` rows, which the caller does not want. With ``grouped``
    only the nearest row of each group counts.
    """

    limit: int
    radius: float = math.inf
    candidates: int | None = None
    offset: int = 0
    grouped: bool = False

    @classmethod
    def of(
        cls,
        limit: int | None,
        radius: float | None,
        candidates: int | None,
        offset: int = 0,
        group_by_field: str | None = None,
    ) -> Self:
        if radius is not None and not (isinstance(radius, Real) and radius >= 0):
            raise InvalidInputError(f"radius must be a distance of 0 or more, not {radius!r}")
        if group_by_field is not None and (
            not isinstance(group_by_field, str) or group_by_field in ("id", "point", "*", "")
        ):
            raise InvalidInputError(f"group_by_field names a metadata key, not {group_by_field!r}")
        offset = whole_number("offset", offset, least=0)
        default = DEFAULT_LIMIT if radius is None else UNLIMITED
        wanted = min(
            offset + (default if limit is None else whole_number("limit", limit)), UNLIMITED
        )
        if candidates is not None:
            candidates = whole_number("candidates", candidates)
            if candidates < wanted and (limit is not None or offset) and wanted < UNLIMITED:
                added = " with its offset" if offset else ""
                raise InvalidInputError(
                    f"candidates={candidates} must be at least limit={wanted}{added}"
                )
        reach = math.inf if radius is None else float(radius if radius < 1e300 else math.inf)
        return cls(wanted, reach, candidates, offset, group_by_field is not None)

    def shortlist(self, longest: int, manifold: Manifold) -> int | None:
        """Its fixed length, if it has one."""
        if self.candidates is None:
            is_plain = self.limit < UNLIMITED and not self.grouped
            usual = manifold.usual_candidates(self.limit) if is_plain else None
            return usual if usual and usual <= longest else None
        if self.candidates > longest:
            raise InvalidInputError(
                f"candidates={self.candidates} is above the engine's {longest}; "
                "leave it out, and the search widens as far as it must"
            )
        return self.candidates


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if (type(value) is not int and not isinstance(value, Integral)) or int(value) < least:
        raise InvalidInputError(f"{name} must be a whole number of {least} or more, not {value!r}")
    return int(value)


class Groups:
    """Numbers for the values of a field. Missing and None are one group, and 1 is 1.0."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}

    def number(self, value: Any) -> int:
        if isinstance(value, list | dict | bool):
            value = (json.dumps(value, sort_keys=True, default=str),)
        return self._numbers.setdefault(value, len(self._numbers))


class PointGroup(NamedTuple):
    """``points[rows]`` are the canonical points of the requested slots at ``places``."""

    places: Array
    points: Array
    rows: Array


class RowSource(Protocol):
    """Rows to search. A slot is a small integer that stands for a row during one search."""

    @property
    def exact(self) -> bool:
        """Whether ``nearest`` returns the truly cheapest vectors."""

    @property
    def is_remote(self) -> bool:
        """Whether each fetch of points is a round trip, so that ``prefetch`` pays."""

    @property
    def longest_shortlist(self) -> int: ...

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        """Slots and costs, cheapest first, padded with −1 and infinity."""

    def scan(self) -> Iterator[Array]:
        """Every slot once, in blocks and in order of id."""

    def prefetch(self, slots: Array) -> None:
        """Get these points ready in one go."""

    def points(self, slots: Array) -> Iterator[PointGroup]:
        """The points of these slots, which may repeat. A row that is gone is left out."""

    def groups(self, slots: Array) -> Array:
        """A number for each slot's group, or −1 for a row that is gone."""

    def ids(self, slots: Array) -> Array: ...
