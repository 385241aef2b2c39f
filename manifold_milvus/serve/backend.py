"""The client's verbs on bodies of JSON, within the service's limits. Each is a route."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
from cachetools import TTLCache
from fastapi import Response

from manifold_milvus import deadlines
from manifold_milvus.aio import AsyncManifoldClient
from manifold_milvus.client import ManifoldClient
from manifold_milvus.client.warming import warm_up
from manifold_milvus.errors import (
    InvalidInputError,
    ManifoldMilvusError,
    StoreError,
    UnreachableError,
)
from manifold_milvus.manifolds import Manifold
from manifold_milvus.search.ids import RESERVED_PREFIX
from manifold_milvus.search.request import DEFAULT_LIMIT
from manifold_milvus.serve import bodies, decoding, limits
from manifold_milvus.serve.batching import Answer, Batcher, as_answer
from manifold_milvus.serve.exposure import not_served
from manifold_milvus.serve.replies import reply
from manifold_milvus.store.collection import Collection

logger = logging.getLogger(__name__)
T = TypeVar("T")

_SPEC_SECONDS = _RETRY_SECONDS = 1.0
# A larger request goes alone, so that small ones do not wait for it.
_MOST_JOINED_QUERIES = 8
# As shares of the largest reply. Encoding more than a small one would hold up the event loop.
_SMALL_REPLY, _LARGE_REPLY = 0.02, 0.1
# Large replies are mostly work for Python, so more at once would take memory and gain no time.
_LARGE_REPLIES_AT_ONCE = 2


class Backend:
    def __init__(
        self, client: AsyncManifoldClient, collections: Sequence[str], timeout: float
    ) -> None:
        self.is_warm = False
        self._client, self._collections, self._timeout = client, collections, timeout
        self._batcher = Batcher()
        self._large_turns = asyncio.Semaphore(_LARGE_REPLIES_AT_ONCE)
        self._opened = TTLCache[str, Collection](1024, _SPEC_SECONDS)

    async def warm_up(self) -> None:
        """Load the kernels, each collection and its spectral build, however long Milvus is away."""
        await asyncio.to_thread(warm_up)
        while not self.is_warm:
            try:
                for name in self._collections or await self._client.list_collections():
                    await self._client.run(partial(_try_out, name))
                self.is_warm = True
            except StoreError as error:
                logger.warning("not ready: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def list_collections(self) -> Response:
        """The collections that are served."""
        if not self._collections:
            return reply({"collections": await self._client.list_collections()})
        found = [name for name in self._collections if await self._client.has_collection(name)]
        return reply({"collections": found})

    async def describe(self, name: str) -> Response:
        """The manifold, index, size and spectral build."""
        self._require_served(name)
        return reply(await self._client.describe_collection(name))

    async def search(self, name: str, body: bodies.Search) -> Response:
        """The nearest rows to each query, and whether each answer is proved exact."""
        collection, options = await self._open(name), body.options("data", "ids")
        manifold = collection.manifold
        hits = body.limit or DEFAULT_LIMIT
        if body.radius is not None and not body.limit:
            if body.candidates and body.candidates - body.offset <= limits.MOST_HITS:
                hits = min(body.candidates, limits.MOST_HITS)
            else:
                hits = options["limit"] = limits.MOST_HITS
        most = _most_queries(manifold, body, hits)

        ids = decoding.ids(collection.spec.id_type, body.ids)
        queries: Any = None if body.data is None else decoding.points(manifold, body.data)
        count = len(ids or ()) if queries is None else len(queries)
        limits.require_few(count, most, "queries with this limit and these fields")
        limits.require_short_filters(body.filter, body.filter_params)

        def search(queries: Any) -> Awaitable[Any]:
            return self._read(lambda client: client.search(name, queries, ids=ids, **options))

        has_one_filter = isinstance(body.filter, str) and not isinstance(body.filter_params, list)
        is_small_stack = isinstance(queries, np.ndarray) and 0 < count <= _MOST_JOINED_QUERIES

        async def answer() -> Answer:
            if has_one_filter and is_small_stack and ids is None:
                # repr tells 1 from true, and infinity from null, where == and JSON do not.
                kind = name, queries.shape[1:], repr(options)
                return await self._batcher.ask(kind, search, queries, most)
            return as_answer(await search(queries))

        share = limits.reply_share(manifold, count * hits, body.has_points)
        return await self._reply(answer, share)

    async def rerank(self, name: str, body: bodies.Rerank) -> Response:
        """Ids or Milvus's hits from elsewhere, by geodesic distance or spectral score."""
        collection, options = await self._open(name), body.options("data", "candidate_ids")
        manifold, key = collection.manifold, collection.description.key.name
        queries = None if body.data is None else decoding.points(manifold, body.data)
        given: list[Any] = body.candidate_ids
        lists = given if given and isinstance(given[0], list) else [given]
        limits.require_few(len(lists), limits.MOST_QUERIES, "queries")
        limits.require_few(sum(map(len, lists)), limits.MOST_HITS_IN_ALL, "candidates")
        hits = sum(len(ids[: body.limit]) for ids in lists)
        if body.has_points:
            limits.require_few(hits, limits.most_points(manifold), "hits with their points")
        ids = [decoding.candidates(collection.spec.id_type, key, own) for own in lists]

        def rerank(client: ManifoldClient) -> Answer:
            return as_answer(client.rerank(name, queries, ids, **options))

        share = limits.reply_share(manifold, hits, body.has_points)
        return await self._reply(partial(self._read, rerank), share)

    async def get(self, name: str, body: bodies.Get) -> Response:
        """The rows that exist, in the order asked."""
        collection, count = await self._open(name), len(body.ids)
        if has_points := body.has_points or not body.output_fields:
            most = limits.most_points(collection.manifold)
            limits.require_few(count, most, "rows with their points")
        ids = decoding.ids(collection.spec.id_type, body.ids)

        def get(client: ManifoldClient) -> Answer:
            return {"rows": client.get(name, ids, **body.options("ids"))}

        share = limits.reply_share(collection.manifold, count, has_points)
        return await self._reply(partial(self._read, get), share)

    async def upsert(self, name: str, body: bodies.Upsert) -> Response:
        """Add rows, or replace them whole."""
        collection = await self._open(name)
        manifold, id_type = collection.manifold, collection.spec.id_type
        if body.data and isinstance(body.data[0], dict):
            limits.require_few(len(body.data), limits.MOST_ROWS, "rows")
            data = [decoding.row(manifold, id_type, row) for row in body.data]
        else:
            data = decoding.points(manifold, body.data)
            limits.require_few(len(data), limits.MOST_ROWS, "rows")
        ids = decoding.ids(id_type, body.ids)
        return reply(await self._client.upsert(name, data, ids, **body.options("data", "ids")))

    async def delete(self, name: str, body: bodies.Delete) -> Response:
        """Delete by ids or by filter."""
        ids = decoding.ids((await self._open(name)).spec.id_type, body.ids)
        return reply(await self._client.delete(name, ids, **body.options("ids")))

    async def _reply(self, answer: Callable[[], Awaitable[Answer]], share: float) -> Response:
        if share <= _SMALL_REPLY:
            return reply(await answer())
        async with self._large_turns if share > _LARGE_REPLY else nullcontext():
            found = await answer()
            return await self._read(lambda _: reply(found))

    async def _read(self, work: Callable[[ManifoldClient], T]) -> T:
        """If the wait is cancelled, the work never starts, or stops at its next check."""
        with deadlines.within(self._timeout):
            return await self._client.run(work)

    async def _open(self, name: str) -> Collection:
        """As it was a moment ago, which serves to decode a body."""
        self._require_served(name)
        if (collection := self._opened.get(name)) is None:
            collection = await self._client.run(lambda client: client.catalog.open(name))
            self._opened[name] = collection
        return collection

    def _require_served(self, name: str) -> None:
        is_listed = not self._collections or name in self._collections
        if not is_listed or name.startswith(RESERVED_PREFIX):
            raise not_served(name)


def _most_queries(manifold: Manifold, body: bodies.Search, hits: int) -> int:
    """How many a search with these options may have."""
    rows_a_query = max(hits + body.offset, body.candidates or 0)
    points_a_query = hits if body.has_points else 1
    if points_a_query > (most := limits.most_points(manifold)):
        raise InvalidInputError(f"a reply has room for {most} of these points; pass a lower limit")
    return min(
        limits.MOST_QUERIES,
        limits.MOST_HITS_IN_ALL // rows_a_query,
        most // points_a_query,
    )


def _try_out(name: str, client: ManifoldClient) -> None:
    try:
        ids = client.catalog.run(name, lambda collection: collection.ids(limit=1))
        client.search(name, ids=ids, rerank="spectral")
    except UnreachableError:
        raise
    except ManifoldMilvusError as error:  # the other collections can still be served
        logger.warning("%r is not warmed up: %s", name, error)
