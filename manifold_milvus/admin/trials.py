"""Asking a collection a user's queries, by one ranking after another."""

import json
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from manifold_milvus.arrays import Array, draw, spans
from manifold_milvus.engine import Scope
from manifold_milvus.formats.chunks import as_file_ids
from manifold_milvus.search import pipeline
from manifold_milvus.search.ids import ID, LOWEST_INT_ID, RESERVED_PREFIX, IdType
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.pipeline import Ranking
from manifold_milvus.search.projection import Projection, Record
from manifold_milvus.search.request import Request
from manifold_milvus.spectral.baseline import Baseline, lists_of
from manifold_milvus.spectral.judgements import typed
from manifold_milvus.store import builds
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.corpus import StoredCorpus

_TIMED_QUERIES = 20
_VALUES_A_FILTER = 1000
_NO_ROW = {"int": LOWEST_INT_ID - 1, "str": RESERVED_PREFIX}


@dataclass(frozen=True)
class QueryTrial:
    """Canonical ``points`` that search, or that rerank their ``runs`` if there are any."""

    collection: Collection
    request: Request
    points: Array
    runs: list[Array] | None = None
    left_out: Array | None = None

    def take(self, queries: Array) -> Self:
        return replace(
            self,
            request=self.request.of_queries(queries, len(self.points)),
            points=self.points[queries],
            runs=None if self.runs is None else [self.runs[query] for query in queries],
            left_out=None if self.left_out is None else self.left_out[queries],
        )

    def without(self, own_rows: Mapping[int, str]) -> Self:
        """With a row for some of the queries to ignore."""
        id_type = self.collection.spec.id_type
        left_out = self.collection.as_ids([_NO_ROW[id_type]] * len(self.points))
        left_out[list(own_rows)] = typed(own_rows.values(), id_type)
        if self.runs is not None:
            pairs = zip(self.runs, left_out, strict=True)
            return replace(self, runs=[ids[ids != own] for ids, own in pairs])
        return replace(self, left_out=left_out) if own_rows else self

    def found(self, name: str) -> Neighbours:
        """By the ranking of this name, or by the baseline for "plain"."""
        if name == "plain":
            return self.found_by(Baseline())
        wanted = self.request.wanted if self.runs is None else None
        return builds.ranked(self.collection, name, wanted, self.found_by)

    def found_by(self, ranking: Ranking) -> Neighbours:
        corpus = StoredCorpus(self.collection)
        if self.runs is None:
            return pipeline.neighbours(corpus, self.request, self.points, self.left_out, ranking)
        return pipeline.reordered(corpus, self.request, self.points, self.runs, ranking)

    def hits(self, name: str) -> list[Any]:
        """Each query's ids, or the names of its groups."""
        found, key = self.found(name), self.request.wanted.group_by
        if key is None or found.entities is None:
            return lists_of(found)
        groups = lists_of(found, found.entities)
        return [as_file_ids([entity.get(key) for entity in own]) for own in groups]

    def milliseconds(self, name: str) -> float | None:
        """The median for a query that is asked alone. A user's own ranking has none."""
        if name == "plain" and self.runs is not None:
            return None
        seconds = []
        for query in draw(len(self.points), _TIMED_QUERIES):
            alone, start = self.take(np.array([query])), time.perf_counter()
            alone.found(name)
            seconds.append(time.perf_counter() - start)
        return 1e3 * float(np.median(seconds))


def field(key: str) -> str:
    """As a filter spells it, whatever its name."""
    return f"$meta[{json.dumps(key)}]"


def rows_named(
    collection: Collection, scope: Scope, names: set[str], key: str | None, also: str | None = None
) -> dict[str, list[Record]]:
    """The rows that have these ids, or these values of ``key``. No other row is read."""
    if key is None:
        ids = typed(sorted(names), collection.spec.id_type)
    else:
        ids = _members(collection, scope, sorted(names), key)
    rows, projection = defaultdict(list), Projection(keys=tuple(filter(None, (key, also))))
    for page in collection.pages(projection, scope, ids=ids):
        for id_, row in zip(page[ID].tolist(), collection.layout.metadata(page), strict=True):
            (name,) = as_file_ids([row.get(key) if key else id_])
            rows[str(name)].append(row | {ID: id_})
    return dict(rows)


def _members(collection: Collection, scope: Scope, names: list[str], key: str) -> Array:
    kinds: list[IdType] = ["int", "str"]
    if declared := collection.description.by_name.get(key):
        kinds = ["str" if declared.type == "VARCHAR" else "int"]
    ids = [collection.as_ids(())]
    for values in (typed(names, kind).tolist() for kind in kinds):
        for part in spans(len(values), _VALUES_A_FILTER):
            is_member = collection.parse(f"{field(key)} in {{names}}", {"names": values[part]})
            ids.append(collection.ids(scope.where(is_member)))
    return np.concatenate(ids)
