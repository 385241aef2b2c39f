"""The routes."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Response
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from opentelemetry import metrics
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider

from manifold_milvus import reports, telemetry
from manifold_milvus.aio import AsyncManifoldClient
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.serve import replies
from manifold_milvus.serve.backend import Backend
from manifold_milvus.serve.exposure import OursOnlyClient
from manifold_milvus.serve.guard import PAGE_FILES, Guard
from manifold_milvus.serve.problems import HANDLERS, documented
from manifold_milvus.serve.replies import reply
from manifold_milvus.serve.routing import TimedRoute
from manifold_milvus.serve.timing import Timing

logger = logging.getLogger(__name__)

_USUAL_TIMEOUT = 10.0
_READY_SECONDS = _CLOSING_SECONDS = 2.0


def create_app(
    uri: str | os.PathLike[str],
    *,
    token: str | None = None,
    allow_writes: bool = False,
    collections: Sequence[str] = (),
    client_options: dict[str, Any] | None = None,
) -> FastAPI:
    """The service as an ASGI application. It warms up when it starts, which ``/ready`` shows.

    Parameters
    ----------
    uri : str or path
        A server's address, or a path that ends in ``.db``.
    token : str, optional
        What callers must send as a bearer token. Without one, only localhost is answered.
    allow_writes : bool, default False
        Whether ``upsert`` and ``delete`` are served.
    collections : sequence of str, optional
        The only collections or aliases to serve, whoever made them. By default, all that this
        library made or attached.
    client_options : dict, optional
        For ``ManifoldClient``, such as Milvus's own ``token``. Its ``timeout``, by default 10 s,
        is also the longest that a request may take.
    """
    if isinstance(collections, str):  # each part of it would pass for a name that is listed
        raise InvalidInputError(f"collections is a list of names, such as [{collections!r}]")
    options = dict(client_options or {})
    timeout = options["timeout"] = options.get("timeout") or _USUAL_TIMEOUT
    client = AsyncManifoldClient(uri, **options) if collections else OursOnlyClient(uri, **options)
    # This one has threads of its own, so /ready never queues behind searches.
    probe = AsyncManifoldClient(uri, **options)
    backend = Backend(client, collections, timeout)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        warming = asyncio.create_task(backend.warm_up())
        yield
        warming.cancel()
        try:
            await asyncio.wait_for(asyncio.gather(client.close(), probe.close()), _CLOSING_SECONDS)
        except TimeoutError:
            logger.warning("the service ends with calls to Milvus still under way")

    if not telemetry.has_meter_provider():
        metrics.set_meter_provider(MeterProvider(metric_readers=[PrometheusMetricReader()]))
    app = FastAPIOffline(
        title="manifold-milvus",
        version=version("manifold-milvus"),
        lifespan=lifespan,
        redoc_url=None,
        static_url=PAGE_FILES,
        telemetry={"metrics": False},
        exception_handlers=HANDLERS,
    )
    app.state.timeout = timeout
    app.add_middleware(Guard, token=token)
    app.add_middleware(Timing)
    # The guard checks the token. This gives the pages their field for it.
    bearer = [Depends(HTTPBearer(auto_error=False))] if token else []
    # include_router would have FastAPI match each request twice.
    app.routes.extend(_collection_routes(backend, allow_writes, bearer).routes)
    app.include_router(_health_routes(backend, probe, bearer))
    return app


def _collection_routes(backend: Backend, allow_writes: bool, bearer: list[Any]) -> APIRouter:
    router = APIRouter(
        prefix="/collections", route_class=TimedRoute, responses=documented(), dependencies=bearer
    )

    async def require_writable() -> None:
        if not allow_writes:
            raise HTTPException(403, "this service is read-only; start it with --allow-writes")

    get = partial(router.add_api_route, methods=["GET"])
    read = partial(router.add_api_route, methods=["POST"])
    write = partial(read, dependencies=[Depends(require_writable)])
    get("", backend.list_collections, response_model=replies.Collections)
    get("/{name}", backend.describe, response_model=reports.CollectionDescription)
    read("/{name}/search", backend.search, response_model=replies.Results)
    read("/{name}/rerank", backend.rerank, response_model=replies.Results)
    read("/{name}/get", backend.get, response_model=replies.Rows)
    write("/{name}/upsert", backend.upsert, response_model=reports.Upserted)
    write("/{name}/delete", backend.delete, response_model=reports.Deleted)
    return router


def _health_routes(backend: Backend, probe: AsyncManifoldClient, bearer: list[Any]) -> APIRouter:
    router = APIRouter()

    @router.get("/health", response_model=replies.Status)
    async def health() -> Response:
        """The process lives."""
        return reply({"status": "ok"})

    @router.get("/ready", response_model=replies.Status, responses=documented(403, 503))
    async def ready() -> Response:
        """It has warmed up, and Milvus answers."""
        if not backend.is_warm:
            return reply({"detail": "warming up"}, 503)
        try:
            async with asyncio.timeout(_READY_SECONDS):
                await probe.has_collection("ready", timeout=_READY_SECONDS)
        except TimeoutError:
            return reply({"detail": "Milvus does not answer"}, 503)
        return reply({"status": "ready"})

    plain_text = {"content": {"text/plain": {"schema": {"type": "string"}}}}
    responses = {200: plain_text, **documented(401, 403)}

    @router.get("/metrics", response_class=Response, responses=responses, dependencies=bearer)
    async def prometheus_metrics() -> Response:
        """For Prometheus."""
        text = prometheus_client.generate_latest()
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return router
