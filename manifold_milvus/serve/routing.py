"""What every route does around its own work: it reads JSON strictly, and keeps to a timeout."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json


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
            async with asyncio.timeout(request.app.state.timeout):
                return await handle(_StrictRequest(request.scope, request.receive))

        return handle_in_time
