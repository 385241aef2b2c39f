"""The Lite servers of this process: one for each folder, shared with any ``MilvusClient``."""

import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from grpc._interceptor import service_pipeline
from milvus_lite.adapter.grpc.server import start_server_in_thread
from milvus_lite.exceptions import DataDirLockedError
from milvus_lite.server_manager import server_manager_instance as servers

from manifold_milvus.engine import channel
from manifold_milvus.engine.lite.database import Database
from manifold_milvus.engine.lite.guard import Guard
from manifold_milvus.errors import StoreError

_hosts: dict[str, "Host"] = {}
_lock = threading.RLock()
# What a forked process got from its parent. It is kept so that nothing is ever closed.
_inherited: list[Any] = []


class Host:
    """A running Lite, whose every request passes through the guard."""

    def __init__(self, path: str) -> None:
        server, lite, port = _started(path)
        self.path, self.address = path, f"127.0.0.1:{port}"
        self.database = Database(lite, Path(path))
        self.guard = Guard(self.database)
        self.users, self._process, self._has_served = 0, os.getpid(), False
        # pymilvus may have started this server, and gRPC has no public way to add to a running one.
        server._state.interceptor_pipeline = service_pipeline([self])

    def intercept_service(self, find_handler: Callable[[Any], Any], details: Any) -> Any:
        self._has_served = True
        handler = find_handler(details)
        if handler is None or handler.unary_unary is None:
            return handler
        guarded = partial(self.guard.answer, details.method.rpartition("/")[2])
        return grpc.unary_unary_rpc_method_handler(
            guarded, handler.request_deserializer, handler.response_serializer
        )

    @property
    def is_ours(self) -> bool:
        return self._process == os.getpid()

    def require_serving(self) -> None:
        """After a request. In a forked process, the parent would have answered it."""
        if not (self.is_ours and self._has_served):
            _disown()
            raise held_elsewhere(self.path)


def acquire(uri: str) -> Host:
    with _lock:
        path = _folder_of(uri)
        if path not in _hosts or _hosts[path].database.is_closed:
            _hosts[path] = Host(path)
        _hosts[path].users += 1
        return _hosts[path]


def release(host: Host) -> None:
    """pymilvus would leave Lite running, and with it the lock on the folder."""
    with _lock:
        host.users -= 1
        if host.users or _hosts.get(host.path) is not host or channel.has_clients(host.address):
            return
        with host.database.turn(None):
            servers.release_server(host.path)
        del _hosts[host.path]


def path_served_at(address: str) -> str | None:
    paths = {f"127.0.0.1:{port}": path for path, (_, _, port) in servers._servers.items()}
    return paths.get(address)


def held_elsewhere(path: str) -> StoreError:
    return StoreError(
        f"cannot open {path}: another process holds it, and Milvus Lite allows one at a time. "
        "Close that process's client, or use a Milvus server"
    )


def _started(path: str) -> Any:
    """Start Lite as pymilvus does, so that a ``MilvusClient`` of the same path shares it."""
    try:
        with servers._lock:
            if path not in servers._servers:
                servers._servers[path] = start_server_in_thread(path, "127.0.0.1", 0)
            return servers._servers[path]
    except DataDirLockedError as error:
        raise held_elsewhere(path) from error
    except OSError as error:
        raise StoreError(f"cannot open {path}: {error}") from error


def _folder_of(uri: str) -> str:
    """Resolved, so that two spellings of a path share one database."""
    path = Path(uri).expanduser()
    served = {Path(known).resolve(): known for known in list(servers._servers)}
    if path.resolve() in served:
        return str(served[path.resolve()])
    path = path.resolve() if path.resolve().suffix == ".db" else path.absolute()
    if path.is_file():
        raise StoreError(f"{path} is a file, and Milvus Lite 3 keeps a folder there; pick another")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise StoreError(f"cannot write to {path}: check that its folder exists and is writable")
    return str(path)


def _disown() -> None:
    """Forget the parent's servers. Closing one would flush its rows, and unlock its folder."""
    global _lock
    _lock, servers._lock = threading.RLock(), threading.Lock()
    for _, lite, _ in servers._servers.values():
        if lite._lock_fd is not None:
            os.close(lite._lock_fd)  # the lock stays with the parent's copy
            lite._lock_fd = None
    _inherited.extend([*servers._servers.values(), *_hosts.values()])
    servers._servers.clear()
    _hosts.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
