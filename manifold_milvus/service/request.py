"""The arguments of a search, checked once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.records.ids import POINT, as_ids
from manifold_milvus.records.projection import Projection
from manifold_milvus.search.source import Goal
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.filters import fill
from manifold_milvus.store.table import Table

Filters = str | Sequence[str] | None
FilterParams = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


@dataclass(frozen=True)
class SearchRequest:
    data: Any
    ids: Any
    goal: Goal
    rerank: str
    filter: Filters
    filter_params: FilterParams
    partitions: Sequence[str] | None
    projection: Projection
    search_params: Mapping[str, Any] | None

    def queries(self, collection: Collection) -> tuple[Array, Array | None]:
        """Canonical query points and, when they are stored rows, their ids."""
        if (self.data is None) == (self.ids is None):
            raise InvalidInputError("pass either query points or the ids of stored rows")
        if self.ids is None:
            return collection.manifold.prepare(self.data), None
        ids = as_ids(self.ids, collection.spec.id_type)
        records = collection.records(ids.tolist(), Projection(point=True))
        if missing := set(ids.tolist()) - {record["id"] for record in records}:
            stored = next(collection.id_pages(), [])[:3]
            hint = f"whose ids begin with {stored}" if stored else "which is empty"
            raise InvalidInputError(
                f"the id {min(missing)!r} is not in {collection.name!r}, {hint}"
            )
        return collection.manifold.prepare([record[POINT] for record in records]), ids

    def tables(self, collection: Collection, count: int) -> Iterator[tuple[Table, Array]]:
        """Each distinct filter as a table, with the queries that use it."""
        if isinstance(self.filter, str | None) and isinstance(self.filter_params, Mapping | None):
            expression = fill(self.filter, self.filter_params)
            yield collection.table(expression, self.partitions), np.arange(count)
            return
        templates = _one_each("filters", self.filter, str, count)
        params = _one_each("filter_params", self.filter_params, Mapping, count)
        users = defaultdict(list)
        for query, (template, values) in enumerate(zip(templates, params, strict=True)):
            users[fill(template, values)].append(query)
        for expression, queries in users.items():
            yield collection.table(expression, self.partitions), np.array(queries)


def _one_each(name: str, given: Any, single: type, count: int) -> Sequence[Any]:
    if given is None or isinstance(given, single):
        return [given] * count
    if len(given) != count:
        raise InvalidInputError(f"there are {len(given)} {name} for {count} queries")
    return list(given)
