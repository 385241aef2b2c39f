"""Joining searches that wait at the same time. None waits for others to come."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.results import SearchResults

Search = Callable[[Array], Awaitable[SearchResults]]
Answer = dict[str, Any]


class _Waiting(NamedTuple):
    queries: Array
    answer: asyncio.Future[Answer]


def as_answer(results: SearchResults, part: slice = slice(None)) -> Answer:
    return {"results": results[part], "certified": results.certified[part].tolist()}


class Batcher:
    """While one search of a kind runs, the next ones of that kind gather."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, list[_Waiting]] = {}
        self._workers: set[asyncio.Task[None]] = set()

    def ask(self, kind: Hashable, search: Search, queries: Array, most: int) -> Awaitable[Answer]:
        """``most`` is how many queries may go into one search."""
        if kind not in self._lines:
            self._lines[kind] = []
            self._workers.add(worker := asyncio.create_task(self._work(kind, search, most)))
            worker.add_done_callback(self._workers.discard)
        self._lines[kind].append(mine := _Waiting(queries, asyncio.Future()))
        return asyncio.shield(mine.answer)

    async def _work(self, kind: Hashable, search: Search, most: int) -> None:
        line = self._lines[kind]
        while line:
            count = sum(total <= most for total in accumulate(len(w.queries) for w in line))
            batch, line[:] = line[: count or 1], line[count or 1 :]
            await self._answer(search, batch)
        del self._lines[kind]

    async def _answer(self, search: Search, batch: list[_Waiting]) -> None:
        try:
            results = await search(np.concatenate([waiting.queries for waiting in batch]))
        except Exception as error:
            # One caller's bad point must not fail the others, and its row number is its own.
            if isinstance(error, InvalidInputError) and (half := len(batch) // 2):
                await self._answer(search, batch[:half])
                await self._answer(search, batch[half:])
                return
            for waiting in batch:
                waiting.answer.set_exception(error)
            return
        start = 0
        for queries, answer in batch:
            answer.set_result(as_answer(results, slice(start, start := start + len(queries))))
