"""The arguments of a search, checked once."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from manifold_milvus import deadlines
from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.filters.tree import Filter
from manifold_milvus.search.projection import NO_FIELDS, Projection, as_names

DEFAULT_LIMIT = 10
UNLIMITED = 2**62

RankingName = Literal["geodesic", "spectral", "local", "fsr", "diffusion"]
Filters = str | Sequence[str] | None
FilterParams = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


class Wanted(NamedTuple):
    """The ``limit`` best rows within ``radius``, from a fixed shortlist if ``candidates`` is given.

    ``limit`` includes the first ``offset`` rows, which the caller does not want. With ``group_by``,
    only the best row for each value of that key counts.
    """

    limit: int
    radius: float = math.inf
    candidates: int | None = None
    offset: int = 0
    group_by: str | None = None

    @classmethod
    def of(
        cls,
        limit: int | None,
        radius: float | None = None,
        candidates: int | None = None,
        offset: int = 0,
        group_by: str | None = None,
    ) -> Self:
        offset = whole_number("offset", offset, least=0)
        if limit is not None:
            total = offset + whole_number("limit", limit)
        else:
            total = offset + (DEFAULT_LIMIT if radius is None else UNLIMITED)

        if candidates is not None:
            candidates = whole_number("candidates", candidates)
            if candidates < total < UNLIMITED and (limit is not None or offset):
                added = " with its offset" if offset else ""
                raise InvalidInputError(
                    f"candidates={candidates} must be at least limit={total}{added}"
                )
        return cls(
            min(total, UNLIMITED), checked_radius(radius), candidates, offset, group_key(group_by)
        )


class Request(NamedTuple):
    """All that a search is asked, but for its queries. Only a snapshot takes a ``mask``."""

    wanted: Wanted
    projection: Projection = NO_FIELDS
    filter: Filters = ""
    filter_params: FilterParams = None
    partitions: Sequence[str] = ()
    search_params: Mapping[str, Any] | None = None
    mask: Any = None

    @classmethod
    def of(
        cls,
        wanted: Wanted,
        output_fields: Sequence[str] | None = None,
        filter: Filters = "",
        filter_params: FilterParams = None,
        partition_names: Sequence[str] | None = None,
        search_params: Mapping[str, Any] | None = None,
    ) -> Self:
        fields = Projection.of(output_fields, wanted.group_by)
        partitions = as_names("partition_names", partition_names)
        return cls(wanted, fields, filter, filter_params, partitions, search_params)

    def of_queries(self, queries: Array, count: int) -> Self:
        """For some of ``count`` queries, which may each have a filter of their own."""
        if not _is_list(self.filter) and not _is_list(self.filter_params):
            return self
        texts = _one_each("filters", self.filter, count)
        params = _one_each("filter_params", self.filter_params, count)
        return self._replace(
            filter=[texts[query] for query in queries],
            filter_params=[params[query] for query in queries],
        )

    def conditions(
        self, parse: Callable[[Any, Any], Filter], count: int
    ) -> Iterator[tuple[Filter, Array]]:
        """Each distinct filter, with those of ``count`` queries that use it."""
        if not _is_list(self.filter) and not _is_list(self.filter_params):
            yield parse(self.filter, self.filter_params), np.arange(count)
            return
        texts = _one_each("filters", self.filter, count)
        params = _one_each("filter_params", self.filter_params, count)
        conditions, users = [], defaultdict(list)
        for query, (text, values) in enumerate(zip(texts, params, strict=True)):
            deadlines.check()
            conditions.append(parse(text, values))
            users[repr(conditions[-1])].append(query)  # to Python, a test for 1 equals one for true
        for queries in users.values():
            yield conditions[queries[0]], np.array(queries)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    is_whole = type(value) is int or isinstance(value, Integral)
    if not is_whole or int(value) < least:
        raise InvalidInputError(f"{name} must be a whole number of {least} or more, not {value!r}")
    return int(value)


def group_key(key: Any) -> str | None:
    if key is not None and (not isinstance(key, str) or key in ("id", "point", "*", "")):
        raise InvalidInputError(f"group_by_field names a metadata key, not {key!r}")
    return key


def checked_radius(given: Any) -> float:
    if given is None:
        return math.inf
    is_number = isinstance(given, Real)
    if not (is_number and given >= 0):
        raise InvalidInputError(f"radius must be a distance of 0 or more, not {given!r}")
    return float(given) if given < 1e300 else math.inf


def _is_list(given: Any) -> bool:
    return given is not None and not isinstance(given, (str, Mapping))


def _one_each(name: str, given: Any, count: int) -> Sequence[Any]:
    if not _is_list(given):
        return [given] * count
    if not isinstance(given, Sequence) and not np.ndim(given):
        raise InvalidInputError(f"{name} cannot be a {type(given).__name__}; give one, or a list")
    if len(given) != count:
        raise InvalidInputError(f"there are {len(given)} {name} for {count} queries")
    return list(given)
