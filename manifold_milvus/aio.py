"""The client for asyncio."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from functools import wraps
from threading import Lock
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from manifold_milvus.client import ManifoldClient
from manifold_milvus.store.connection import MilvusClient

P = ParamSpec("P")
T = TypeVar("T")


def _awaitable(
    verb: Callable[Concatenate[ManifoldClient, P], T],
) -> Callable[Concatenate["AsyncManifoldClient", P], Coroutine[Any, Any, T]]:
    @wraps(verb)
    async def call(self: "AsyncManifoldClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(lambda: verb(self._connected(), *args, **kwargs))

    return call


class AsyncManifoldClient:
    """``ManifoldClient``'s verbs as coroutines.

    A search alternates requests with arithmetic, and either would stall the event loop, so each
    call runs whole in the loop's thread pool. Cancelling stops the wait, not the call: a cancelled
    write may still be stored. The connection is made by the first call.
    """

    def __init__(
        self, uri: str | os.PathLike[str] | MilvusClient = "http://localhost:19530", **options: Any
    ) -> None:
        self._uri, self._options = uri, options
        self._client: ManifoldClient | None = None
        self._connecting = Lock()

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(self._connected)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self._disconnect)

    def _connected(self) -> ManifoldClient:
        with self._connecting:
            self._client = self._client or ManifoldClient(self._uri, **self._options)
            return self._client

    def _disconnect(self) -> None:
        with self._connecting:
            if self._client:
                self._client.close()
            self._client = None

    create_collection = _awaitable(ManifoldClient.create_collection)
    has_collection = _awaitable(ManifoldClient.has_collection)
    list_collections = _awaitable(ManifoldClient.list_collections)
    describe_collection = _awaitable(ManifoldClient.describe_collection)
    get_manifold = _awaitable(ManifoldClient.get_manifold)
    drop_collection = _awaitable(ManifoldClient.drop_collection)
    rename_collection = _awaitable(ManifoldClient.rename_collection)
    create_partition = _awaitable(ManifoldClient.create_partition)
    list_partitions = _awaitable(ManifoldClient.list_partitions)
    has_partition = _awaitable(ManifoldClient.has_partition)
    drop_partition = _awaitable(ManifoldClient.drop_partition)
    insert = _awaitable(ManifoldClient.insert)
    upsert = _awaitable(ManifoldClient.upsert)
    delete = _awaitable(ManifoldClient.delete)
    flush = _awaitable(ManifoldClient.flush)
    search = _awaitable(ManifoldClient.search)
    build_spectral = _awaitable(ManifoldClient.build_spectral)
    search_items = _awaitable(ManifoldClient.search_items)
    get = _awaitable(ManifoldClient.get)
    query = _awaitable(ManifoldClient.query)
    count = _awaitable(ManifoldClient.count)
    snapshot = _awaitable(ManifoldClient.snapshot)
