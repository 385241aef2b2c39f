"""Joining searches that wait at the same time. None waits for others to come."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.errors import CollectionError, StoreError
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
        self._lines: dict[Hashable, deque[_Waiting]] = {}
        self._workers: set[asyncio.Task[None]] = set()

    def ask(self, kind: Hashable, search: Search, queries: Array, most: int) -> Awaitable[Answer]:
        """``most`` is how many queries may go into one search."""
        if kind not in self._lines:
            self._lines[kind] = deque()
            worker = asyncio.create_task(self._work(kind, search, most))
            self._workers.add(worker)
            worker.add_done_callback(self._workers.discard)
        waiting = _Waiting(queries, asyncio.Future())
        self._lines[kind].append(waiting)
        return waiting.answer

    async def _work(self, kind: Hashable, search: Search, most: int) -> None:
        line = self._lines[kind]
        while line:
            batch = [line.popleft()]
            room = most - len(batch[0].queries)
            while line and len(line[0].queries) <= room:
                batch.append(line.popleft())
                room -= len(batch[-1].queries)
            await _answer(search, batch)
        del self._lines[kind]


async def _answer(search: Search, batch: list[_Waiting]) -> None:
    if not (batch := _still_waiting(batch)):
        return
    searching = asyncio.ensure_future(search(np.concatenate([own.queries for own in batch])))
    all_have_left = asyncio.gather(*(own.answer for own in batch), return_exceptions=True)
    ends: list[asyncio.Future[Any]] = [searching, all_have_left]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    if not searching.done():
        searching.cancel()
        return
    try:
        results = searching.result()
    except Exception as error:
        if len(batch) == 1 or isinstance(error, StoreError | CollectionError):
            for waiting in _still_waiting(batch):
                waiting.answer.set_exception(error)
        else:  # one caller's bad point must not fail the others, and its row number is its own
            half = len(batch) // 2
            await _answer(search, batch[:half])
            await _answer(search, batch[half:])
        return
    start = 0
    for queries, answer in batch:
        if not answer.cancelled():
            answer.set_result(as_answer(results, slice(start, start + len(queries))))
        start += len(queries)


def _still_waiting(batch: list[_Waiting]) -> list[_Waiting]:
    """A caller's wait is cancelled at its timeout, or when it leaves."""
    return [waiting for waiting in batch if not waiting.answer.cancelled()]
