"""The client for asyncio."""

import asyncio
import contextvars
import os
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from threading import Lock
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Self, TypeVar

from manifold_milvus.client import ManifoldClient
from manifold_milvus.client.iterators import Page, Pages
from manifold_milvus.engine import MilvusClient

P = ParamSpec("P")
T = TypeVar("T")
Lane = Literal["read", "write"]

# Most of a call is a wait for Milvus, which concurrent calls share.
_THREADS_A_LANE = 32


def _awaitable(
    verb: Callable[Concatenate[ManifoldClient, P], T], lane: Lane
) -> Callable[Concatenate["AsyncManifoldClient", P], Coroutine[Any, Any, T]]:
    @wraps(verb)
    async def call(self: "AsyncManifoldClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run(lane, lambda: verb(self._connected(), *args, **kwargs))

    return call


def _iterable(
    verb: Callable[Concatenate[ManifoldClient, P], Pages[Page]],
) -> Callable[Concatenate["AsyncManifoldClient", P], "AsyncPages[Page]"]:
    @wraps(verb)
    def call(self: "AsyncManifoldClient", /, *args: P.args, **kwargs: P.kwargs) -> AsyncPages[Page]:
        return AsyncPages(self, lambda: verb(self._connected(), *args, **kwargs))

    return call


class AsyncPages(Generic[Page]):
    """Pages for ``async for``. Awaiting it first checks the arguments at once."""

    def __init__(self, client: "AsyncManifoldClient", start: Callable[[], Pages[Page]]) -> None:
        self._client, self._start = client, start
        self._pages: Pages[Page] | None = None
        self._is_closed = False
        # Kept across a cancelled wait, so that its page is not lost.
        self._coming: asyncio.Future[Page] | None = None

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self._client._run("read", self._started).__await__()
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Page:
        if not (page := await self.next()):
            raise StopAsyncIteration
        return page

    async def next(self) -> Page:
        """The next page, which is empty once there are no more."""
        if self._is_closed:
            return []  # type: ignore[return-value]
        coming = self._coming or self._client._run("read", lambda: self._started().next())
        self._coming = coming
        await asyncio.wait([coming])
        self._coming = None
        return coming.result()

    async def close(self) -> None:
        self._is_closed = True

    def _started(self) -> Pages[Page]:
        self._pages = self._pages or self._start()
        return self._pages


class AsyncManifoldClient:
    """``ManifoldClient``'s verbs as coroutines, and its iterators for ``async for``.

    A search alternates requests with arithmetic, and either would stall the event loop, so each
    call runs whole in a thread. Reads have threads of their own, and never queue behind writes.
    Cancelling stops the wait, not the call: a cancelled write may still be stored. The connection
    is made by the first call. The arguments are those of ``ManifoldClient``.
    """

    def __init__(
        self, uri: str | os.PathLike[str] | MilvusClient = "http://localhost:19530", **options: Any
    ) -> None:
        self._uri, self._options = uri, options
        self._client: ManifoldClient | None = None
        self._connecting = Lock()
        self._lanes: dict[Lane, ThreadPoolExecutor] = {}

    async def __aenter__(self) -> Self:
        await self._run("read", self._connected)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Let the calls under way end, and disconnect."""
        lanes, self._lanes = self._lanes, {}
        await asyncio.to_thread(self._disconnect, list(lanes.values()))

    async def run(self, read: Callable[[ManifoldClient], T]) -> T:
        """Call a function with the blocking client, in one of the threads for reads."""
        return await self._run("read", lambda: read(self._connected()))

    def _run(self, lane: Lane, work: Callable[[], T]) -> asyncio.Future[T]:
        if lane not in self._lanes:
            self._lanes[lane] = ThreadPoolExecutor(_THREADS_A_LANE, f"manifold-milvus-{lane}")
        context = contextvars.copy_context()
        return asyncio.get_running_loop().run_in_executor(self._lanes[lane], context.run, work)

    def _connected(self) -> ManifoldClient:
        with self._connecting:
            self._client = self._client or self._connect()
            return self._client

    def _connect(self) -> ManifoldClient:
        return ManifoldClient(self._uri, **self._options)

    def _disconnect(self, lanes: list[ThreadPoolExecutor]) -> None:
        for lane in lanes:
            lane.shutdown()
        with self._connecting:
            if self._client:
                self._client.close()
            self._client = None

    create_collection = _awaitable(ManifoldClient.create_collection, "write")
    drop_collection = _awaitable(ManifoldClient.drop_collection, "write")
    rename_collection = _awaitable(ManifoldClient.rename_collection, "write")
    create_partition = _awaitable(ManifoldClient.create_partition, "write")
    drop_partition = _awaitable(ManifoldClient.drop_partition, "write")
    insert = _awaitable(ManifoldClient.insert, "write")
    upsert = _awaitable(ManifoldClient.upsert, "write")
    update = _awaitable(ManifoldClient.update, "write")
    delete = _awaitable(ManifoldClient.delete, "write")
    flush = _awaitable(ManifoldClient.flush, "write")
    build_spectral = _awaitable(ManifoldClient.build_spectral, "write")

    attach = _awaitable(ManifoldClient.attach, "write")
    detach = _awaitable(ManifoldClient.detach, "write")
    has_collection = _awaitable(ManifoldClient.has_collection, "read")
    list_collections = _awaitable(ManifoldClient.list_collections, "read")
    describe_collection = _awaitable(ManifoldClient.describe_collection, "read")
    get_manifold = _awaitable(ManifoldClient.get_manifold, "read")
    list_partitions = _awaitable(ManifoldClient.list_partitions, "read")
    has_partition = _awaitable(ManifoldClient.has_partition, "read")
    search = _awaitable(ManifoldClient.search, "read")
    rerank = _awaitable(ManifoldClient.rerank, "read")
    mean = _awaitable(ManifoldClient.mean, "read")
    neighbour_graph = _awaitable(ManifoldClient.neighbour_graph, "read")
    duplicates = _awaitable(ManifoldClient.duplicates, "read")
    search_items = _awaitable(ManifoldClient.search_items, "read")
    get = _awaitable(ManifoldClient.get, "read")
    query = _awaitable(ManifoldClient.query, "read")
    count = _awaitable(ManifoldClient.count, "read")
    snapshot = _awaitable(ManifoldClient.snapshot, "read")
    search_iterator = _iterable(ManifoldClient.search_iterator)
    query_iterator = _iterable(ManifoldClient.query_iterator)
