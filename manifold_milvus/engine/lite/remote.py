"""Lite in another process, as ``milvus-lite server`` runs it. Its files are out of reach."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from pymilvus.grpc_gen import milvus_pb2 as pb

from manifold_milvus.engine.base import Engine
from manifold_milvus.engine.model import Columns, Description, Replicas, Scope, VectorQuery, take
from manifold_milvus.engine.server import ServerEngine


class LiteQuirks(Engine):
    """Where Lite's answers differ from a server's, wherever it runs."""

    def aliases(self, collection: Description) -> Sequence[str]:
        request = pb.ListAliasesRequest(collection_name=collection.name)
        return list(self.call("ListAliases", request).aliases)

    def replicas(self, name: str) -> Replicas:
        return Replicas()

    def drop_partition(self, name: str, partition: str) -> None:
        Engine.drop_partition(self, name, partition)

    def put(
        self, collection: Description, columns: Columns, partition: str = "", *, new: bool = False
    ) -> None:
        # Lite's insert replaces a row whole, while its upsert keeps the old row's metadata.
        self._send_rows("Insert", collection, columns, partition)


class RemoteLiteEngine(LiteQuirks, ServerEngine):
    _searches_at_once = 1

    def call(self, verb: str, request: Any) -> Any:
        # Lite loses rows when writes overlap, and hides rows from a read during a flush.
        with self.site.state(threading.RLock):
            return super().call(verb, request)

    def scan(self, scope: Scope, fields: Sequence[str] = (), limit: int | None = None) -> Columns:
        # Lite walks every row for each request and limits no reply, so one request is best.
        rows = self._query(scope, fields)[0]
        return take(rows, np.argsort(rows[scope.collection.key.name])[:limit])

    def _search_fields(self, collection: Description, fields: Sequence[str]) -> Sequence[str]:
        return fields or [collection.key.name]  # Lite returns every field unless one is named

    def _queries_per_request(self, query: VectorQuery) -> int:
        """Lite's L2 search of unflushed rows allocates queries × rows × dim floats."""
        fitting = 2**26 // (self.capabilities.flush_rows * query.vectors.shape[1])
        most = super()._queries_per_request(query)
        return min(fitting, most) if query.index.metric == "L2" else most
