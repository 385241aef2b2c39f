"""What a request must pass before it is parsed."""

import secrets
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from manifold_milvus.serve.limits import MOST_BODY_BYTES

PAGE_FILES = "/docs/files"
_OPEN_PATHS = ("/health", "/ready", "/docs", "/openapi.json")
_TOO_LARGE = 413, f"a body may have {MOST_BODY_BYTES // 2**20} MB; send fewer rows at a time"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ip_address(host).is_loopback
    return False


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MOST_BODY_BYTES:
                raise HTTPException(*_TOO_LARGE)
            return message

        if scope["type"] == "http" and (refusal := self._refusal(scope, Headers(scope=scope))):
            challenge = {"WWW-Authenticate": "Bearer"} if refusal[0] == 401 else None
            await JSONResponse({"detail": refusal[1]}, refusal[0], challenge)(scope, receive, send)
        else:
            await self._app(scope, counted, send)

    def _refusal(self, scope: Scope, headers: Headers) -> tuple[int, str] | None:
        if scope["path"] in _OPEN_PATHS or scope["path"].startswith(f"{PAGE_FILES}/"):
            return None
        host = headers.get("host", "")
        if self._token:
            given = headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(given, f"Bearer {self._token}".encode()):
                return 401, "send the header Authorization: Bearer, with the service's token"
        # A page can point a name of its own at this machine.
        elif not _names_loopback(host):
            return 403, "without a token, this service answers only to localhost"
        is_foreign = headers.get("origin", f"://{host}").partition("://")[2] != host
        if is_foreign or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            return 403, "requests from other sites are refused"
        if int(headers.get("content-length", 0)) > MOST_BODY_BYTES:
            return _TOO_LARGE
        kind = headers.get("content-type", "").lower()
        if scope["method"] == "POST" and not kind.startswith("application/json"):
            return 415, "send the header Content-Type: application/json"
        return None


@lru_cache(maxsize=16)
def _names_loopback(host_header: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    return False
