"""The routes."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

import numpy as np
import prometheus_client
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from pydantic_core import to_json

from manifold_milvus import errors
from manifold_milvus.aio import AsyncManifoldClient
from manifold_milvus.serve import bodies
from manifold_milvus.serve.backend import Backend
from manifold_milvus.serve.guard import Guard

logger = logging.getLogger(__name__)

_READY_SECONDS = 2.0
# The first that fits.
_STATUSES = {
    errors.InvalidInputError: 422,
    errors.ConvergenceError: 422,
    errors.CollectionNotFoundError: 404,
    errors.CollectionBusyError: 503,
    errors.CollectionError: 409,
    errors.AccessDeniedError: 403,
}


def create_app(
    uri: str | os.PathLike[str],
    *,
    token: str | None = None,
    allow_writes: bool = False,
    collections: Sequence[str] = (),
    client_options: dict[str, Any] | None = None,
) -> FastAPI:
    """The service as an ASGI application.

    Parameters
    ----------
    uri : str or path
        A server's address, or a path that ends in ``.db``.
    token : str, optional
        What callers must send as a bearer token. Without one, only localhost is answered.
    allow_writes : bool, default False
        Whether ``upsert`` and ``delete`` are served.
    collections : sequence of str, optional
        The only collections to serve. By default, all.
    client_options : dict, optional
        For ``ManifoldClient``, such as Milvus's own ``token``.

    Returns
    -------
    fastapi.FastAPI
        It connects and warms up when it starts, and ``/ready`` says when that is done.
    """
    client = AsyncManifoldClient(uri, **client_options or {})
    backend = Backend(client, collections)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        warming = asyncio.create_task(backend.warm_up())
        yield
        warming.cancel()
        await client.close()

    app = FastAPI(
        title="manifold-milvus",
        version=version("manifold-milvus"),
        lifespan=lifespan,
        redoc_url=None,
        # The guard checks the token. This gives the pages their field for it.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [],
    )
    app.add_middleware(Guard, token=token)
    app.add_exception_handler(errors.ManifoldMilvusError, _explain)
    app.add_exception_handler(RequestValidationError, _explain_body)

    async def writable() -> None:
        if not allow_writes:
            raise HTTPException(403, "this service is read-only; start it with --allow-writes")

    @app.post("/collections/{name}/search", response_model=bodies.Results)
    async def search(name: str, body: bodies.Search) -> Response:
        """The nearest rows to each query, and whether each answer is proved exact."""
        return _json(await backend.search(name, body))

    @app.post("/collections/{name}/rerank", response_model=bodies.Results)
    async def rerank(name: str, body: bodies.Rerank) -> Response:
        """Candidates from elsewhere, by geodesic distance or spectral score."""
        return _json(await backend.rerank(name, body))

    @app.post("/collections/{name}/get")
    async def get(name: str, body: bodies.Get) -> Response:
        """The rows that exist, in the order asked."""
        return _json({"rows": await client.get(backend.served(name), **body.options())})

    @app.post("/collections/{name}/upsert", dependencies=[Depends(writable)])
    async def upsert(name: str, body: bodies.Upsert) -> Response:
        """Add rows, or replace them whole."""
        return _json(await backend.upsert(name, body))

    @app.post("/collections/{name}/delete", dependencies=[Depends(writable)])
    async def delete(name: str, body: bodies.Delete) -> Response:
        """Delete by ids or by filter."""
        return _json(await client.delete(backend.served(name), **body.options()))

    @app.get("/collections/{name}")
    async def describe(name: str) -> Response:
        """The manifold, index, size and spectral build."""
        return _json(await client.describe_collection(backend.served(name)))

    @app.get("/health")
    async def health() -> Response:
        """The process lives."""
        return _json({"status": "ok"})

    @app.get("/ready")
    async def ready() -> Response:
        """It has warmed up, and Milvus answers."""
        if not backend.is_warm:
            return _json({"detail": "warming up"}, 503)
        await client.has_collection("ready", timeout=_READY_SECONDS)
        return _json({"status": "ready"})

    @app.get("/metrics")
    async def metrics() -> Response:
        """For Prometheus."""
        text = prometheus_client.generate_latest()
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


async def _explain(_: Request, error: Exception) -> Response:
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), None)
    if status:
        return _json({"detail": str(error)}, status)
    logger.error("%s", error)  # it may name Milvus's address, which is no caller's business
    return _json({"detail": f"Milvus is unavailable ({type(error).__name__}); try again"}, 503)


async def _explain_body(_: Request, error: Any) -> Response:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"][1:2])) or "the body"
    return _json({"detail": f"{place}: {first['msg']}"}, 422)


def _json(value: Any, status: int = 200) -> Response:
    def listed(array: Any) -> Any:
        return (
            np.stack([array.real, array.imag], -1) if np.iscomplexobj(array) else array
        ).tolist()

    text = to_json(value, fallback=listed, inf_nan_mode="null")
    return Response(text, status, media_type="application/json")
