"""Lite within this process. Messages go straight to it, so none is ever abandoned half done."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from milvus_lite import __version__
from pymilvus.grpc_gen import milvus_pb2 as pb

from manifold_milvus import telemetry
from manifold_milvus.arrays import Array
from manifold_milvus.engine.capabilities import Capabilities
from manifold_milvus.engine.channel import MilvusClient, checked, dial
from manifold_milvus.engine.lite import nearest
from manifold_milvus.engine.lite.database import Database, folder_of
from manifold_milvus.engine.lite.remote import LiteQuirks
from manifold_milvus.engine.lite.rows import Rows
from manifold_milvus.engine.model import (
    Columns,
    Description,
    Hits,
    IndexInfo,
    Replicas,
    Scope,
    VectorQuery,
)
from manifold_milvus.engine.site import Site
from manifold_milvus.errors import StaleError, StoreError

T = TypeVar("T")

_CAPABILITIES = replace(
    Capabilities.of(f"milvus_lite-{__version__}"), shared=False, scopes_partitions=True
)
_READS = ("DescribeCollection", "ShowPartitions", "ListAliases")
_QUICK_ROWS = 100
# Lite answers the pings of an idle connection with a complaint on standard error.
_NO_PINGS = {"grpc.keepalive_time_ms": 2**31 - 1, "grpc.keepalive_permit_without_calls": False}


@dataclass
class _Lease:
    """One client's share in a database, which the copies made by ``using`` have in common."""

    database: Database | None
    milvus: MilvusClient | None
    owns_milvus: bool
    lock: threading.Lock = field(default_factory=threading.Lock)


class LiteEngine(LiteQuirks):
    def __init__(self, lease: _Lease, database: str) -> None:
        self._lease = lease
        super().__init__(Site.at(self._files.uri, database), database, _CAPABILITIES)

    @classmethod
    def at(
        cls, uri: str, database: str, milvus: MilvusClient | None = None, *, owned: bool = True
    ) -> Self:
        return cls(_Lease(Database.acquire(folder_of(uri)), milvus, owned), database)

    @property
    def _files(self) -> Database:
        if self._lease.database is None:
            raise StoreError("the client is closed; make a new one")
        return self._lease.database

    @property
    def milvus(self) -> MilvusClient:
        with self._lease.lock:
            if self._lease.milvus is None:
                options = {"db_name": self.database, "grpc_options": _NO_PINGS}
                self._lease.milvus = dial(self._files.uri, self.timeout, options)
            return self._lease.milvus

    def close(self) -> None:
        with self._lease.lock:
            database, self._lease.database = self._lease.database, None
        if database:
            if self._lease.milvus and self._lease.owns_milvus:
                self._lease.milvus.close()
            database.release()

    def call(self, verb: str, request: Any) -> Any:
        files, request.db_name = self._files, self.database
        name = request.oldName if verb == "RenameCollection" else _subject(request)

        def send() -> Any:
            return checked(verb, getattr(files.servicer, verb)(request, None))

        with _translated(verb), telemetry.request(verb, name):
            if verb in _READS:
                files.index_specs(self.database, name)  # opens it, or says why it cannot
                return send()
            if verb == "DropCollection":
                return files.drop(self.database, name, self.timeout)
            with files.turn(self.timeout):
                if verb == "CreateCollection":
                    files.clear_remains(self.database, name)
                    reply = send()
                else:
                    slow = verb in ("Flush", "DropPartition") or _is_large(request)
                    with files.changing(self.database, name, self.timeout, slow=slow):
                        reply = send()
                if verb not in ("Insert", "Delete", "Flush"):
                    files.sync_names(self.database, getattr(request, "newName", name))
                return reply

    def list_collections(self) -> list[str]:
        return self._files.names(self.database)

    def drop(self, name: str) -> None:
        """Even a collection that is too damaged to open."""
        self.call("DropCollection", pb.DropCollectionRequest(collection_name=name))
        self.site.forget(name)

    def indexes(self, name: str) -> list[IndexInfo]:
        """Lite's own answer would count every row."""
        return [
            IndexInfo(
                field=spec.field_name,
                type=spec.index_type,
                metric=None if spec.metric_type == "NONE" else spec.metric_type,
                params=spec.build_params,
                name=spec.field_name,
            )
            for spec in self._files.index_specs(self.database, name)
        ]

    def load(self, name: str, replicas: Replicas | None = None) -> bool:
        with _translated("LoadCollection"):
            return self._files.load(self.database, name, self.timeout)

    def _flush(self, name: str, *, wait: bool) -> None:
        self.call("Flush", pb.FlushRequest(collection_names=[name]))
        if wait:
            self._files.finish_indexes(self.database, name)

    def revision(self, collection: Description) -> object:
        return self._files.revision(self.database, collection.address)

    def count(self, scope: Scope) -> int:
        return self._read_rows(
            "Query", scope, lambda r: sum(int(m.sum()) for _, m in r.within(scope))
        )

    def scan(self, scope: Scope, fields: Sequence[str] = (), limit: int | None = None) -> Columns:
        return self._read_rows("Query", scope, lambda rows: rows.scan(scope, fields, limit))

    def _lookup(self, scope: Scope, ids: Array, fields: Sequence[str]) -> Columns:
        return self._read_rows("Query", scope, lambda rows: rows.lookup(scope, ids, fields))

    def search(self, scope: Scope, query: VectorQuery) -> Hits:
        return self._read_rows("Search", scope, lambda rows: nearest.search(rows, scope, query))

    def _read_rows(self, verb: str, scope: Scope, read: Callable[[Rows], T]) -> T:
        with _translated(verb), telemetry.request(verb, scope.collection.address):
            rows = self._files.rows(self.database, scope.collection.address, self.timeout)
            if not rows.names >= scope.collection.by_name.keys():
                raise StaleError("the collection was replaced during the call; try again")
            return read(rows)


def _subject(request: Any) -> str:
    return str(getattr(request, "collection_name", "") or request.collection_names[0])


def _is_large(request: Any) -> bool:
    return getattr(request, "num_rows", 0) > _QUICK_ROWS or request.ByteSize() > 2**16


@contextmanager
def _translated(verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"Milvus Lite failed at {verb}: {error}") from error
