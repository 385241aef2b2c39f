"""Requests over pymilvus's connection. Its private names stand in this file alone."""

import re
import time
from typing import Any

import grpc
from pymilvus import MilvusClient as MilvusClient
from pymilvus import MilvusException
from pymilvus.client import ts_utils
from pymilvus.client.connection_manager import ConnectionManager
from pymilvus.grpc_gen import common_pb2

from manifold_milvus.errors import AccessDeniedError, RefusedError, StoreError, UnreachableError

_RATE_LIMIT = 8
_LONGEST_DIAL_SECONDS = 15
# gRPC would wait up to two minutes before it looks for a server that has come back.
_GRPC_OPTIONS = {"grpc.max_reconnect_backoff_ms": 1000}


def dial(uri: str, timeout: float, options: dict[str, Any]) -> MilvusClient:
    """A connection of its own, since pymilvus would share one that has other options."""
    settings: dict[str, Any] = {"dedicated": True} | options
    settings["grpc_options"] = _GRPC_OPTIONS | settings.get("grpc_options", {})
    try:
        return MilvusClient(uri, timeout=min(timeout, _LONGEST_DIAL_SECONDS), **settings)
    except MilvusException as error:
        # The URI may hold a password, so only pymilvus's host and port are repeated.
        cause = error.__cause__
        if isinstance(cause, grpc.RpcError) and cause.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise StoreError("Milvus refused the connection: check the token") from None
        raise UnreachableError(f"cannot connect to Milvus: {error.message}") from None
    except grpc.RpcError as error:
        raise StoreError(f"Milvus refused the connection: {error.details()}") from None


def has_clients(address: str) -> bool:
    """Whether any ``MilvusClient`` of this process is connected there."""
    connections = ConnectionManager.get_instance().get_stats()["connections"]
    return any(found["address"] == address and found["client_count"] for found in connections)


def checked(verb: str, reply: Any) -> Any:
    status = getattr(reply, "status", reply)
    if status.error_code == common_pb2.PermissionDenied:
        raise _denied(verb, status.reason)
    if status.code or status.error_code:
        raise RefusedError(verb, status.reason, status.code)
    return reply


class Channel:
    """Sends messages as a ``MilvusClient`` would, with its token and in its database."""

    def __init__(self, milvus: MilvusClient) -> None:
        self.milvus = milvus
        self.address: str = self._handler().server_address
        self.database: str = milvus._config.db_name or "default"

    def send(self, verb: str, request: Any, timeout: float, *, repeatable: bool = True) -> Any:
        """The reply, after waiting out rate limits and short outages within ``timeout``."""
        deadline, pause = time.monotonic() + timeout, 0.05
        while True:
            left = deadline - time.monotonic()
            metadata = [("dbname", self.database)]
            try:
                method = getattr(self._handler()._stub, verb)
                reply = method(request, timeout=left, metadata=metadata, wait_for_ready=True)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE or not repeatable or left < pause:
                    raise self._translated(verb, error, timeout) from error
            else:
                status = getattr(reply, "status", reply)
                limited = status.code == _RATE_LIMIT or status.error_code == common_pb2.RateLimit
                if not limited or deadline - time.monotonic() < 2 * pause:
                    return checked(verb, reply)
            time.sleep(pause)
            pause = min(2 * pause, 1)

    def last_write(self, name: str) -> int:
        """The server's time of the last write to this name through pymilvus in this process."""
        return int(ts_utils.get_collection_ts(name, self.address, self.milvus._config.db_name) or 0)

    def _handler(self) -> Any:
        handler = self.milvus._handler
        if handler is None or handler._channel is None:
            raise StoreError("the client is closed; make a new one")
        return handler

    def _translated(self, verb: str, error: Any, timeout: float) -> StoreError:
        if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            return UnreachableError(
                f"Milvus at {self.address} did not answer {verb} (timeout {timeout:g} s); "
                "check that it is running, or raise timeout"
            )
        if error.code() == grpc.StatusCode.PERMISSION_DENIED:
            return _denied(verb, error.details())
        return RefusedError(verb, error.details(), 0)


def _denied(verb: str, reason: str) -> AccessDeniedError:
    named = re.search(r"Privilege(\w+)", reason)
    return AccessDeniedError(named[1] if named else verb)
