"""What every route does around its own work: strict JSON, a timeout, and an eye on the caller."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

# nginx's status for a caller who has left. Only the metrics see it.
_CALLER_LEFT = 499
# Most requests are done by then, and are spared the cost of a task that watches.
_UNWATCHED_SECONDS = 0.02


class _StrictRequest(Request):
    async def json(self) -> Any:
        """Unlike Python's parser, this refuses lone surrogates and nesting beyond 200 levels."""
        try:
            return from_json(await self.body())
        except ValueError as error:
            raise HTTPException(422, f"the body is not valid JSON: {error}") from None


class TimedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_in_time(request: Request) -> Response:
            request = _StrictRequest(request.scope, request.receive)
            try:
                async with asyncio.timeout(request.app.state.timeout) as timeout:
                    await request.body()
                    watch = _Watch(request, timeout)
                    try:
                        return await handle(request)
                    finally:
                        watch.end()
            except ClientDisconnect:
                return Response(status_code=_CALLER_LEFT)
            except TimeoutError:
                if await request.is_disconnected():
                    return Response(status_code=_CALLER_LEFT)
                raise

        return handle_in_time


class _Watch:
    """Makes a request's timeout expire when its caller leaves."""

    def __init__(self, request: Request, timeout: asyncio.Timeout) -> None:
        self._request, self._timeout = request, timeout
        self._pending: asyncio.TimerHandle | asyncio.Task[None]
        self._pending = asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, self._begin)

    def end(self) -> None:
        self._pending.cancel()

    def _begin(self) -> None:
        self._pending = asyncio.create_task(self._wait_for_leaving())

    async def _wait_for_leaving(self) -> None:
        await self._request.receive()  # after the body, the only message is the disconnection
        if not self._timeout.expired():
            self._timeout.reschedule(0)
