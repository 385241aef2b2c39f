"""What a search is asked, and what it needs from the place where the rows are."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError

DEFAULT_LIMIT = 10
UNLIMITED = 2**62


@dataclass(frozen=True)
class Goal:
    """The ``limit`` nearest rows within ``radius``, from a fixed shortlist if one is given."""

    limit: int
    radius: float = math.inf
    candidates: int | None = None

    @classmethod
    def of(cls, limit: int | None, radius: float | None, candidates: int | None) -> Self:
        if radius is not None and not radius >= 0:
            raise InvalidInputError(f"radius must be a distance of 0 or more, not {radius!r}")
        if candidates is not None:
            candidates = whole_number("candidates", candidates)
        if limit is not None:
            limit = min(whole_number("limit", limit), UNLIMITED)
            if candidates is not None and candidates < limit:
                raise InvalidInputError(f"candidates={candidates} must be at least limit={limit}")
        else:
            limit = DEFAULT_LIMIT if radius is None else UNLIMITED
        return cls(limit, math.inf if radius is None else float(radius), candidates)

    def shortlist(self, longest: int) -> int:
        if self.candidates is None or self.candidates > longest:
            raise InvalidInputError(
                f"candidates={self.candidates} is above the engine's {longest}; "
                "leave it out, and the search widens as far as it must"
            )
        return self.candidates


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise InvalidInputError(f"{name} must be a whole number of {least} or more, not {value!r}")
    return operator.index(value)


class PointGroup(NamedTuple):
    """``points[rows]`` are the canonical points of the requested slots at ``positions``."""

    positions: Array
    points: Array
    rows: Array


class RowSource(Protocol):
    """Rows to search. A slot is a small integer that stands for a row during one search."""

    @property
    def exact(self) -> bool:
        """Whether ``nearest`` returns the true nearest vectors."""

    @property
    def longest_shortlist(self) -> int: ...

    def nearest(self, vectors: Array, count: int) -> tuple[Array, Array]:
        """Slots and squared distances, nearest first, padded with −1 and infinity."""

    def scan(self) -> Iterator[Array]:
        """Every slot once, in blocks."""

    def points(self, slots: Array) -> Iterator[PointGroup]:
        """The points of these slots, which may repeat. A row that is gone is left out."""

    def ids(self, slots: Array) -> Array: ...
