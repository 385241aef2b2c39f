"""Results a page at a time."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Generic, Self, TypeVar

import numpy as np

from manifold_milvus.arrays import Array, spans
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.projection import Record
from manifold_milvus.search.request import UNLIMITED, whole_number
from manifold_milvus.search.results import HitPage, SearchResults

Page = TypeVar("Page", bound=list[Any])
# One distance, computed in two batches, may differ in its last digits.
_SLACK = 1 - 1e-9
_GROWTH = 4


class Pages(Generic[Page]):
    """An iterator of lists that also has pymilvus's ``next`` and ``close``."""

    def __init__(self, fetch: Callable[[], Page]) -> None:
        """``fetch`` gives the next page, or an empty one. If it raises, it can be called again."""
        self._fetch: Callable[[], Page] | None = fetch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Page:
        if not (page := self.next()):
            raise StopIteration
        return page

    def next(self) -> Page:
        """The next page, which is empty once there are no more."""
        page = self._fetch() if self._fetch else []
        if not page:
            self.close()
        return page  # type: ignore[return-value]

    def close(self) -> None:
        self._fetch = None


def checked_limit(limit: int | None) -> int:
    """pymilvus writes −1 for no limit."""
    if limit is None or (isinstance(limit, Integral) and limit == -1):
        return UNLIMITED
    return whole_number("limit", limit, least=0)


class RowPager:
    """The rows of ``ids`` that are still there when their turn comes."""

    def __init__(self, ids: Array, batch_size: int, read: Callable[[Array], list[Record]]) -> None:
        self._ids, self._size, self._read = ids, batch_size, read

    def __call__(self) -> list[Record]:
        for part in spans(len(self._ids), self._size):
            if page := self._read(self._ids[part]):
                self._ids = self._ids[part.stop :]
                return page
        return []


class HitPager:
    """One query's hits, from searches of growing length. No id comes twice."""

    def __init__(self, search: Callable[[int], SearchResults], batch_size: int, limit: int) -> None:
        self._search, self._size, self._left = search, batch_size, limit
        self._waiting, self._given = HitPage(), set[Any]()
        self._asked, self._reached, self._is_exhausted = 0, 0.0, False
        self._look_further()  # so that a bad argument is refused at once

    def __call__(self) -> HitPage:
        wanted = min(self._size, self._left)
        while len(self._waiting) < wanted and not self._is_exhausted:
            self._look_further()
        page = HitPage(self._waiting[:wanted])
        # A hit may come late if its row was written meanwhile, or has a second copy.
        distances = np.array([self._reached, *(hit["distance"] for hit in page)])
        is_in_order = bool((distances[1:] >= _SLACK * distances[:-1]).all())
        page.certified = self._waiting.certified and is_in_order
        del self._waiting[:wanted]
        self._given.update(hit["id"] for hit in page)
        self._reached = page[-1]["distance"] if page else self._reached
        self._left -= len(page)
        return page

    def _look_further(self) -> None:
        asked = max(_GROWTH * self._asked, self._size)
        # Only rows that were written meanwhile call for a search beyond the limit.
        if self._asked < (whole := max(len(self._given) + self._left, 1)):
            asked = min(asked, whole)
        results = self._search(asked)
        if len(results) != 1:
            raise InvalidInputError(f"search_iterator takes one query, not {len(results)}")
        self._waiting = HitPage(hit for hit in results[0] if hit["id"] not in self._given)
        self._waiting.certified = bool(results.certified[0])
        self._asked, self._is_exhausted = asked, len(results[0]) < asked
