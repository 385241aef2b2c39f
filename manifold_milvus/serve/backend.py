"""The client's verbs on bodies of JSON, within the service's limits."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np

from manifold_milvus.aio import AsyncManifoldClient
from manifold_milvus.client.warming import warm_up
from manifold_milvus.errors import (
    CollectionError,
    CollectionNotFoundError,
    InvalidInputError,
    StoreError,
)
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.validation import as_numbers
from manifold_milvus.search.request import DEFAULT_LIMIT
from manifold_milvus.serve import bodies
from manifold_milvus.serve.batching import Answer, Batcher, as_answer

logger = logging.getLogger(__name__)

_MANIFOLD_SECONDS = _RETRY_SECONDS = 1.0


class Backend:
    def __init__(self, client: AsyncManifoldClient, collections: Sequence[str]) -> None:
        self.client, self.is_warm = client, False
        self._collections, self._batcher = collections, Batcher()
        self._manifolds: dict[str, tuple[float, Manifold]] = {}

    async def warm_up(self) -> None:
        """Load the kernels, each collection and its spectral build, however long Milvus is away."""
        await asyncio.to_thread(warm_up)
        while not self.is_warm:
            try:
                for name in self._collections or await self.client.list_collections():
                    await self._try_out(name)
                self.is_warm = True
            except StoreError as error:
                logger.warning("not ready: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    def served(self, name: str) -> str:
        if (self._collections and name not in self._collections) or name.startswith("_mm_"):
            raise CollectionNotFoundError(f"there is no collection {name!r} here")
        return name

    async def search(self, name: str, body: bodies.Search) -> Answer:
        options = body.options("data")
        if body.radius is not None and not body.limit:
            options["limit"] = min(bodies.MOST_HITS, body.candidates or bodies.MOST_HITS)
        hits = options.get("limit", DEFAULT_LIMIT) + body.offset
        most = min(bodies.MOST_QUERIES, bodies.MOST_HITS_IN_ALL // max(hits, body.candidates or 0))
        search = partial(cast(Any, self.client.search), self.served(name), **options)
        if body.data is None:
            _require_few(len(body.ids or ()), most, "queries of this limit")
            return as_answer(await search())
        queries, is_stack = await self._points(name, body.data)
        _require_few(len(queries), most, "queries of this limit")
        is_shared = isinstance(body.filter, str) and not isinstance(body.filter_params, list)
        if not (is_stack and is_shared and len(queries)):
            return as_answer(await search(queries))
        kind = name, queries.shape[1:], body.model_dump_json(exclude={"data"})
        return await self._batcher.ask(kind, search, queries, most)

    async def rerank(self, name: str, body: bodies.Rerank) -> Answer:
        queries, _ = await self._points(name, body.data)
        _require_few(len(queries), bodies.MOST_QUERIES, "queries")
        _require_few(sum(map(np.size, body.candidate_ids)), bodies.MOST_HITS_IN_ALL, "candidates")
        return as_answer(await self.client.rerank(name, queries, **body.options("data")))

    async def upsert(self, name: str, body: bodies.Upsert) -> Any:
        is_rows = body.data and isinstance(body.data[0], dict)
        data = body.data if is_rows else (await self._points(name, body.data))[0]
        _require_few(len(data), bodies.MOST_ROWS, "rows")
        return await self.client.upsert(self.served(name), data, **body.options("data"))

    async def _points(self, name: str, data: list[Any]) -> tuple[Any, bool]:
        """As a stack, if they make one. Anything else is for the client to take or to refuse."""
        seen_at, manifold = self._manifolds.get(self.served(name), (0, None))
        if manifold is None or time.monotonic() - seen_at > _MANIFOLD_SECONDS:
            manifold = await self.client.get_manifold(name)
            self._manifolds[name] = time.monotonic(), manifold
        with suppress(InvalidInputError):
            if np.dtype(manifold.dtype).kind == "c":
                pairs = as_numbers(data)
                if pairs.shape[-1 - len(manifold.point_shape) :] == (*manifold.point_shape, 2):
                    return manifold.stack(pairs @ [1, 1j]), True
            return manifold.stack(data), True
        return data, False

    async def _try_out(self, name: str) -> None:
        try:
            has_build = (await self.client.describe_collection(name))["spectral"]
            ids = [row["id"] for row in await self.client.query(name, "", ["id"], limit=1)]
            await self.client.search(name, ids=ids, rerank="spectral" if has_build else "geodesic")
        except (CollectionError, InvalidInputError) as error:
            logger.warning("%r is not warmed up: %s", name, error)


def _require_few(count: int, most: int, what: str) -> None:
    if count > most:
        raise InvalidInputError(f"a request may have {most} {what}, not {count}; split it")
