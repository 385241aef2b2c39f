"""Errors as HTTP statuses."""

import logging
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError

from manifold_milvus import errors
from manifold_milvus.serve.replies import Problem, reply

logger = logging.getLogger(__name__)

_MEANINGS = {
    401: "The bearer token is missing or wrong.",
    403: "The service is read-only, Milvus denied a privilege, or another site has asked.",
    404: "No such collection is served.",
    409: "The collection does not allow this: it is only read, or it has no build for fsr.",
    413: "The body is too large.",
    415: "The body is not JSON.",
    422: "The input cannot be used.",
    503: "Milvus is away or busy, or the service is warming up.",
    504: "The request took longer than the service's timeout.",
}
# The first that fits.
_STATUSES = {
    errors.InvalidInputError: 422,
    errors.ConvergenceError: 422,
    errors.CollectionNotFoundError: 404,
    errors.CollectionBusyError: 503,
    errors.CollectionError: 409,
    errors.AccessDeniedError: 403,
}


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For OpenAPI: these statuses, or all."""
    return {
        status: {"model": Problem, "description": _MEANINGS[status]}
        for status in statuses or _MEANINGS
    }


async def _explain(_: Request, error: Exception) -> Response:
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return reply({"detail": str(error)}, status)
    logger.error("%s", error)  # it may name Milvus's address, which is no caller's business
    return reply({"detail": f"Milvus is unavailable ({type(error).__name__}); try again"}, 503)


async def _explain_body(_: Request, error: Any) -> Response:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"][1:2])) or "the body"
    return reply({"detail": f"{place}: {first['msg']}"}, 422)


async def _explain_timeout(_: Request, error: Exception) -> Response:
    detail = "the request has run out of time; ask for less. A write may still be stored"
    return reply({"detail": detail}, 504)


HANDLERS: dict[Any, Any] = {
    errors.ManifoldMilvusError: _explain,
    RequestValidationError: _explain_body,
    TimeoutError: _explain_timeout,
}
