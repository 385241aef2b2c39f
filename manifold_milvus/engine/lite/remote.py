"""Lite in another process, as ``milvus-lite server`` runs it. Its files are out of reach."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from manifold_milvus.arrays import spans
from manifold_milvus.engine.model import Hits, Scope, VectorQuery
from manifold_milvus.engine.server import ServerEngine
from manifold_milvus.filters.tree import one_of
from manifold_milvus.schema import Columns, take

T = TypeVar("T")

# By address. Lite loses rows when writes overlap, and hides rows from a read during a flush.
_TURNS: dict[str, threading.RLock] = {}


class RemoteLiteEngine(ServerEngine):
    def call(self, verb: str, name: str, request: Callable[[], T]) -> T:
        with _TURNS.setdefault(self._channel.address, threading.RLock()):
            return super().call(verb, name, request)

    def _server_time(self) -> int:
        # Lite has no clock, and each read sees every write.
        return 0

    def count(self, scope: Scope) -> int:
        # Without a filter, Lite counts every partition.
        return super().count(scope.where(~one_of(scope.collection.key.name, [])))

    def scan(self, scope: Scope, fields: Sequence[str] = (), limit: int | None = None) -> Columns:
        # Lite walks every row for each request and limits no reply, so one request is best.
        rows = self._query(scope, fields)
        return take(rows, np.argsort(rows[scope.collection.key.name])[:limit])

    def search(self, scope: Scope, query: VectorQuery) -> Hits:
        # Lite returns every field unless one is named.
        query = replace(query, fields=query.fields or [scope.collection.key.name])
        # Its L2 search of unflushed rows allocates queries × rows × dim floats.
        step = len(query.vectors)
        if query.index.metric == "L2":
            step = 2**26 // (self.capabilities.flush_rows * query.vectors.shape[1])
        search, parts = super().search, spans(len(query.vectors), step)
        return Hits.join([search(scope, replace(query, vectors=query.vectors[p])) for p in parts])
