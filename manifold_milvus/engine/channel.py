"""pymilvus's connection and its errors. Its private names stand in this file alone."""

import logging
import re
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import grpc
from pymilvus import MilvusClient as MilvusClient
from pymilvus import MilvusException, Status
from pymilvus.client import ts_utils
from pymilvus.client.connection_manager import ConnectionManager
from pymilvus.client.utils import check_status
from pymilvus.decorators import retry_on_rpc_failure
from pymilvus.grpc_gen import common_pb2

from manifold_milvus.engine import messages
from manifold_milvus.errors import (
    AccessDeniedError,
    RefusedError,
    StoreError,
    UnreachableError,
    UnsupportedError,
)
from manifold_milvus.schema import Description

T = TypeVar("T")

_LONGEST_DIAL_SECONDS = 10
# gRPC would wait up to two minutes before it looks for a server that has come back.
_GRPC_OPTIONS = {"grpc.max_reconnect_backoff_ms": 1000}
_NO_CONNECTION = (grpc.StatusCode.UNAVAILABLE, Status.CONNECT_FAILED)

# pymilvus prints each error with a traceback. Those of our requests are raised or handled.
_is_our_request = ContextVar("is_our_request", default=False)
for _name in ("pymilvus.decorators", "pymilvus.client.connection_manager"):
    logging.getLogger(_name).addFilter(lambda record: not _is_our_request.get())


def dial(uri: str, timeout: float, options: dict[str, Any]) -> MilvusClient:
    """A connection of its own, since pymilvus would share one that has other options."""
    settings: dict[str, Any] = {"dedicated": True} | options
    settings["grpc_options"] = _GRPC_OPTIONS | settings.get("grpc_options", {})
    token = _is_our_request.set(True)
    try:
        return MilvusClient(uri, timeout=min(timeout, _LONGEST_DIAL_SECONDS), **settings)
    except (MilvusException, grpc.RpcError) as error:
        cause = error.__cause__ if isinstance(error, MilvusException) else error
        if isinstance(cause, grpc.RpcError) and cause.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise StoreError("Milvus refused the connection: check the token") from None
        # The URI may hold a password, so only pymilvus's host and port are repeated.
        reason = error.message if isinstance(error, MilvusException) else error.details()
        raise UnreachableError(f"cannot connect to Milvus: {reason}") from None
    finally:
        _is_our_request.reset(token)


def has_clients(address: str) -> bool:
    """Whether any ``MilvusClient`` of this process is connected there."""
    connections = ConnectionManager.get_instance().get_stats()["connections"]
    return any(found["address"] == address and found["client_count"] for found in connections)


def _error(verb: str, timeout: float, code: Any, reason: str) -> StoreError:
    """``code`` is gRPC's or Milvus's."""
    if code in _NO_CONNECTION:
        return UnreachableError(
            f"Milvus did not answer {verb}, since it cannot be reached; check that it is running"
        )
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return UnreachableError(f"Milvus did not answer {verb} within {timeout:g} s; raise timeout")
    if code == grpc.StatusCode.PERMISSION_DENIED:
        named = re.search(r"Privilege(\w+)", reason)
        return AccessDeniedError(named[1] if named else verb)
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return UnsupportedError(verb, reason, 0)
    return RefusedError(verb, reason, code if isinstance(code, int) else 0)


def checked(reply: Any) -> Any:
    check_status(getattr(reply, "status", reply))
    return reply


class Channel:
    """A ``MilvusClient``, and a way to send our own messages as it sends its own."""

    def __init__(self, milvus: MilvusClient, *, owned: bool) -> None:
        self.milvus, self._owned = milvus, owned
        self._reviving = threading.Lock()
        self.database: str = milvus._config.db_name or "default"
        self.address: str = self.require_open().server_address

    def close(self) -> None:
        if self._owned:
            self.milvus.close()

    def require_open(self) -> Any:
        """It returns pymilvus's handler of the connection."""
        if (handler := self.milvus._handler) is None:
            raise StoreError("the client is closed; make a new one")
        if (self.milvus._config.db_name or "default") != self.database:
            raise StoreError("the MilvusClient has changed its database; make a new ManifoldClient")
        return handler

    def call(self, verb: str, request: Callable[[], T], timeout: float) -> T:
        """Make a request, and turn what pymilvus and gRPC raise into this library's errors."""
        handler, token = self.require_open(), _is_our_request.set(True)
        try:
            # pymilvus 2.6 leaves its channel closed when it has failed to connect again.
            if handler._channel is None:
                with self._reviving:
                    if handler._channel is None:
                        handler.reconnect(timeout=min(timeout, _LONGEST_DIAL_SECONDS))
            return request()
        except grpc.RpcError as error:
            raise _error(verb, timeout, error.code(), error.details()) from None
        except MilvusException as error:
            is_denied = error.compatible_code == common_pb2.PermissionDenied
            code = grpc.StatusCode.PERMISSION_DENIED if is_denied else error.code
            raise _error(verb, timeout, code, error.message) from None
        except OSError as error:  # from the files of a Lite in this process
            raise StoreError(f"Milvus failed at {verb}: {error}") from error
        finally:
            _is_our_request.reset(token)

    def send(self, verb: str, request: Any, timeout: float) -> Any:
        """The reply, after pymilvus's retries and failover."""
        context = self.milvus._generate_call_context()

        def attempt(stub: Any) -> Any:
            nonlocal verb, request
            try:
                method = getattr(stub, verb)
                return checked(method(request, timeout, context.to_grpc_metadata()))
            except grpc.RpcError:
                if verb == "Insert":  # it may have arrived, and a second would double its rows
                    verb, request = "Upsert", messages.as_upsert(request)
                raise

        return _with_retries(self.require_open(), attempt, timeout=timeout)

    def last_write(self, collection: Description) -> int:
        """The server's time of this process's last write, as pymilvus knows it."""
        place = self.require_open().server_address, self.database
        names = collection.name, *collection.aliases
        return max(int(ts_utils.get_collection_ts(name, *place)) for name in names)

    def note_write(self, collection: Description, timestamp: int) -> None:
        place = self.require_open().server_address, self.database
        for name in (collection.name, *collection.aliases):
            ts_utils.update_collection_ts(name, timestamp, *place)


@retry_on_rpc_failure()  # type: ignore[untyped-decorator]
def _with_retries(handler: Any, attempt: Callable[[Any], Any], *, timeout: float) -> Any:
    return attempt(handler._stub)
