"""The service's one metric of its own. FastAPI's would cost a fifth of the rate."""

import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manifold_milvus import telemetry


class Timing:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 500

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        finally:
            if scope["type"] == "http":
                seconds = time.perf_counter() - started
                telemetry.DURATION.record(seconds, {"stage": "http", "status": status})
