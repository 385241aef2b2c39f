"""One way to call Milvus: with a timeout, in turn where Lite needs it, and with our errors."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import copy
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc
from pymilvus import MilvusClient as MilvusClient
from pymilvus import MilvusException
from pymilvus.client.connection_manager import ConnectionManager

from manifold_milvus.errors import InvalidInputError, StoreError
from manifold_milvus.kernels.threads import map_ahead, map_in_threads

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_TIMEOUT = 60.0
# Top-k, queries a search, and rows a query.
MOST_ROWS = 16_384
# A quarter of the 64 MB that a server accepts, which also keeps each side's buffers small.
MESSAGE_BYTES = 16 * 2**20
LARGEST_REPLY_BYTES = 60 * 2**20

_LONGEST_DIAL_SECONDS = 15
_TIMEOUTS_TO_LOAD = 10
_STRONG_READS_AT_ONCE = 10
_CONSISTENCY_LEVELS = ("Strong", "Session", "Bounded", "Eventually")
_NO_ANSWER = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
_locks: defaultdict[tuple[str, str], threading.RLock] = defaultdict(threading.RLock)
_registry_lock = threading.RLock()


def token_from_environment() -> str:
    return os.environ.get("MILVUS_TOKEN", "")


class UnreachableError(StoreError):
    """Milvus gave no answer in time, so asking again at once is pointless."""


class Connection:
    """A ``MilvusClient`` with the settings of the current call."""

    def __init__(self, target: Any, timeout: float, **options: Any) -> None:
        self.timeout, self.consistency = timeout, "Session"
        self._owned = not isinstance(target, MilvusClient)
        self._lite_path: str | None = None
        self.milvus = self._connect(os.fspath(target), options) if self._owned else target
        self.address: str = self.milvus._get_connection().server_address
        self._turn: AbstractContextManager[Any] = nullcontext()
        self.is_lite = self.call("get_server_version").startswith("milvus_lite")
        if self.is_lite:
            # Lite loses rows when writes overlap, and hides rows from a read during a flush.
            self._turn = self.lock("")

    def using(self, timeout: float | None = None, consistency_level: str | None = None) -> Self:
        if consistency_level not in (None, *_CONSISTENCY_LEVELS):
            raise InvalidInputError(f"consistency_level must be one of {_CONSISTENCY_LEVELS}")
        changed = copy(self)
        changed.timeout = self.timeout if timeout is None else timeout
        changed.consistency = consistency_level or self.consistency
        return changed

    def lock(self, name: str) -> threading.RLock:
        """A lock that all clients of this database share within the process."""
        with _registry_lock:
            return _locks[self.address, name]

    def call(self, verb: str, *args: Any, **options: Any) -> Any:
        options.setdefault("timeout", self.timeout)
        with self._turn:
            try:
                return getattr(self.milvus, verb)(*args, **options)
            except (MilvusException, grpc.RpcError) as error:
                raise self._translate(verb, error) from error

    def read(self, verb: str, *args: Any, **options: Any) -> Any:
        return self.call(verb, *args, consistency_level=self.consistency, **options)

    def pipelined(self, request: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
        """Replies in order, with the next request under way. Lite shares our GIL, so not there."""
        return map(request, tasks) if self.is_lite else map_ahead(request, tasks)

    def together(self, request: Callable[[T], R], tasks: Iterable[T]) -> list[R]:
        """Replies in order. Strong reads that go at once share their wait for a server's clock."""
        shares_a_wait = self.consistency == "Strong" and not self.is_lite
        return map_in_threads(request, tasks, _STRONG_READS_AT_ONCE if shares_a_wait else 1)

    def load(self, name: str) -> None:
        """Load a collection, which can take far longer than one request may."""
        if self.is_lite:
            self.call("load_collection", name, timeout=None)
        elif self.load_state(name) != "Loaded":
            self.call("load_collection", name, _async=True)
            deadline = time.monotonic() + _TIMEOUTS_TO_LOAD * self.timeout
            while (state := self.load_state(name)) == "Loading" and time.monotonic() < deadline:
                time.sleep(0.1)
            if state != "Loaded":
                raise UnreachableError(
                    f"Milvus has not loaded {name!r}; check the server's memory, or raise timeout"
                )

    def load_state(self, name: str) -> str:
        return str(self.call("get_load_state", name)["state"].name)

    def close(self) -> None:
        if not self._owned:
            return
        with _registry_lock, self._turn:
            self.milvus.close()
            connections = ConnectionManager.get_instance().get_stats()["connections"]
            in_use = any(c["address"] == self.address and c["client_count"] for c in connections)
            if self._lite_path and not in_use:
                from milvus_lite.server_manager import server_manager_instance

                # pymilvus leaves Lite running, and with it the lock on the database.
                server_manager_instance.release_server(self._lite_path)
            self._owned = False

    def _connect(self, uri: str, options: dict[str, Any]) -> MilvusClient:
        if uri.endswith(".db"):
            # Resolved, so that two spellings of a path share one engine and one lock.
            uri = self._lite_path = str(_lite_folder(uri))
        elif "://" not in uri and not uri.startswith("unix:"):
            raise InvalidInputError(
                "the URI must be a path that ends in .db, or an address such as http://host:19530"
            )
        try:
            with _registry_lock if self._lite_path else nullcontext():
                return MilvusClient(uri, **options) if self._lite_path else self._dial(uri, options)
        except MilvusException as error:
            if self._lite_path:
                raise StoreError(
                    f"cannot open {uri}: another process holds it, and Milvus Lite allows one at a "
                    "time. Close that process's client, or use a Milvus server"
                ) from error
            # The URI may hold a password, so only pymilvus's host and port are repeated.
            raise UnreachableError(f"cannot connect to Milvus: {error.message}") from None
        except grpc.RpcError as error:
            raise StoreError(f"Milvus refused the connection: {error.details()}") from None

    def _dial(self, uri: str, options: dict[str, Any]) -> MilvusClient:
        """Connect with the shortest wait that works.

        pymilvus waits that long again whenever it reconnects, whatever a call's own timeout is.
        """
        wait, left = 1.0, min(self.timeout, _LONGEST_DIAL_SECONDS)
        while wait < left:
            with suppress(MilvusException):
                return MilvusClient(uri, timeout=wait, **options)
            wait, left = 2 * wait, left - wait
        return MilvusClient(uri, timeout=left, **options)

    def _translate(self, verb: str, error: Any) -> StoreError:
        if isinstance(error, grpc.RpcError):
            code, message = error.code(), error.details()
        else:
            code, message = error.code, error.message
        if code in _NO_ANSWER or "Retry timeout" in message or "Fail connecting" in message:
            return UnreachableError(
                f"Milvus at {self.address} did not answer {verb} (timeout {self.timeout:g} s); "
                "check that it is running, or raise timeout"
            )
        return StoreError(f"Milvus refused {verb}: {message}")


def _lite_folder(uri: str) -> Path:
    path = Path(uri).expanduser()
    path = path.resolve() if path.resolve().suffix == ".db" else path.absolute()
    if path.is_file():
        raise StoreError(f"{path} is a file, and Milvus Lite 3 keeps a folder there; pick another")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise StoreError(f"cannot write to {path}: check that its folder exists and is writable")
    return path
