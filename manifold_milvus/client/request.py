"""The arguments of a search, checked once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, positions
from manifold_milvus.engine import Scope
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.ids import ID, as_ids
from manifold_milvus.search.projection import Projection
from manifold_milvus.search.source import Request
from manifold_milvus.store.collection import Collection

Filters = str | Sequence[str] | None
FilterParams = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


@dataclass(frozen=True)
class SearchRequest:
    data: Any
    ids: Any
    wanted: Request
    rerank: str
    filter: Filters
    filter_params: FilterParams
    partitions: Sequence[str]
    projection: Projection
    search_params: Mapping[str, Any] | None
    group_by: str | None = None

    def queries(self, collection: Collection) -> tuple[Array, Array | None]:
        """Canonical query points and, when they are stored rows, their ids."""
        if (self.data is None) == (self.ids is None):
            raise InvalidInputError("pass either query points or the ids of stored rows")
        if self.ids is None:
            return collection.manifold.prepare_queries(self.data), None
        ids = as_ids(self.ids, collection.spec.id_type)
        stored = collection.fetch(ids, Projection(point=True))
        if len(stored[ID]) < len(ids):
            row = int(np.argmin(positions(stored[ID], ids)))
            raise InvalidInputError(f"the id {ids.tolist()[row]!r} is not in {collection.name!r}")
        return collection.manifold.prepare(collection.layout.points(stored)), ids

    def scopes(self, collection: Collection, count: int) -> Iterator[tuple[Scope, Array]]:
        """Each distinct filter's rows, with the queries that use it."""
        if isinstance(self.filter, str | None) and isinstance(self.filter_params, Mapping | None):
            condition = collection.parse(self.filter, self.filter_params)
            yield collection.scope(condition, self.partitions), np.arange(count)
            return
        templates = _one_each("filters", self.filter, str, count)
        params = _one_each("filter_params", self.filter_params, Mapping, count)
        conditions = list(map(collection.parse, templates, params))
        users = defaultdict(list)
        for query, condition in enumerate(conditions):
            users[repr(condition)].append(query)  # to Python, a test for 1 equals one for true
        for queries in users.values():
            yield collection.scope(conditions[queries[0]], self.partitions), np.array(queries)


def _one_each(name: str, given: Any, single: type, count: int) -> Sequence[Any]:
    if given is None or isinstance(given, single):
        return [given] * count
    if not isinstance(given, Sequence) and not np.ndim(given):
        raise InvalidInputError(f"{name} cannot be a {type(given).__name__}; give one, or a list")
    if len(given) != count:
        raise InvalidInputError(f"there are {len(given)} {name} for {count} queries")
    return list(given)
