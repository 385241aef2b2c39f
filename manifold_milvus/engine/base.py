"""The interface, and the requests that all engines answer alike."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from numbers import Real
from typing import Any, Self, TypeVar

import numpy as np
from pymilvus.grpc_gen import milvus_pb2 as pb

from manifold_milvus.arrays import Array, positions, spans
from manifold_milvus.engine import wire
from manifold_milvus.engine.capabilities import Capabilities
from manifold_milvus.engine.channel import MilvusClient
from manifold_milvus.engine.expressions import Expression
from manifold_milvus.engine.model import (
    MISPLACED_PROPERTY,
    Columns,
    Description,
    Grant,
    Hits,
    IndexInfo,
    Replicas,
    Scope,
    VectorQuery,
    take,
)
from manifold_milvus.engine.site import Backlog, Site
from manifold_milvus.errors import InvalidInputError, RefusedError
from manifold_milvus.filters import one_of

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_TIMEOUT = 60.0
# A quarter of the 64 MB that a server accepts, which also keeps each side's buffers small.
MESSAGE_BYTES = 16 * 2**20
MOST_ROWS = 16_384

_CONSISTENCY_LEVELS = ("Strong", "Session", "Bounded", "Eventually")
_COLLECTION_NOT_FOUND, _INDEX_NOT_FOUND = 100, 700
# The engine writes these itself, and a server refuses its own at creation.
_SERVER_PROPERTIES = (
    "max_field_id",
    "namespace.",
    "dynamicfield.enabled",
    "cipher.ez",
    "cipher.key",
    MISPLACED_PROPERTY,
)


def settable(properties: Mapping[str, str]) -> dict[str, str]:
    return {k: v for k, v in properties.items() if not k.startswith(_SERVER_PROPERTIES)}


def checked_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
        raise InvalidInputError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return timeout and min(timeout, threading.TIMEOUT_MAX / 100)


class Engine(ABC):
    """One database, with the timeout and consistency of the current call."""

    def __init__(self, site: Site, database: str, capabilities: Capabilities) -> None:
        self.site, self.database, self._capabilities = site, database, capabilities
        self.timeout, self.consistency = DEFAULT_TIMEOUT, "Session"

    @property
    def capabilities(self) -> Capabilities:
        return self._capabilities

    def using(self, timeout: float | None = None, consistency_level: str | None = None) -> Self:
        if consistency_level is not None and str(consistency_level) not in _CONSISTENCY_LEVELS:
            raise InvalidInputError(f"consistency_level must be one of {_CONSISTENCY_LEVELS}")
        changed = copy(self)
        changed.timeout = checked_timeout(timeout) or self.timeout
        changed.consistency = consistency_level or self.consistency
        return changed

    @property
    @abstractmethod
    def milvus(self) -> MilvusClient:
        """pymilvus's client of the same database."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def call(self, verb: str, request: Any) -> Any:
        """Send one message. Every change to the database passes through here."""

    def pipelined(self, request: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
        """Replies in order, overlapped with the caller's work where that gains time."""
        return map(request, tasks)

    # Collections

    def list_collections(self) -> list[str]:
        return sorted(self.call("ShowCollections", pb.ShowCollectionsRequest()).collection_names)

    def describe(self, name: str) -> Description | None:
        """The collection with this name or alias, if there is one."""
        request = pb.DescribeCollectionRequest(collection_name=name)
        try:
            return wire.read_description(name, self.call("DescribeCollection", request))
        except RefusedError as error:
            if error.code != _COLLECTION_NOT_FOUND and "can't find collection" not in error.reason:
                raise
            return None

    def create(self, collection: Description) -> None:
        request = pb.CreateCollectionRequest(
            collection_name=collection.address,
            schema=wire.schema_bytes(collection),
            shards_num=collection.shards,
            consistency_level=collection.consistency,
            properties=wire.pairs(settable(collection.properties)),
        )
        if collection.partition_key and collection.partition_count > 1:
            request.num_partitions = collection.partition_count
        if collection.partition_key and self.capabilities.misplaces_upserts:
            request.properties.add(key=MISPLACED_PROPERTY, value="true")
        self.call("CreateCollection", request)

    def drop(self, name: str) -> None:
        """Drop a collection, if it exists, with its aliases."""
        if (found := self.describe(name)) is None:
            return
        for alias in self.aliases(found):
            self.call("DropAlias", pb.DropAliasRequest(alias=alias))
        self.call("DropCollection", pb.DropCollectionRequest(collection_name=name))
        self.site.forget(found.identity)

    def rename(self, name: str, new_name: str) -> None:
        self.call("RenameCollection", pb.RenameCollectionRequest(oldName=name, newName=new_name))

    def set_properties(self, name: str, properties: Mapping[str, str]) -> None:
        changes = wire.pairs(settable(properties))
        request = pb.AlterCollectionRequest(collection_name=name, properties=changes)
        self.call("AlterCollection", request)

    def remove_properties(self, name: str, keys: Sequence[str]) -> None:
        """A server that cannot remove them is left with empty ones."""
        if self.capabilities.removes_properties:
            self.call(
                "AlterCollection", pb.AlterCollectionRequest(collection_name=name, delete_keys=keys)
            )
        else:
            self.set_properties(name, dict.fromkeys(keys, ""))

    def aliases(self, collection: Description) -> Sequence[str]:
        return collection.aliases

    def move_alias(self, alias: str, name: str) -> None:
        self.call("AlterAlias", pb.AlterAliasRequest(collection_name=name, alias=alias))

    def create_alias(self, alias: str, name: str) -> None:
        self.call("CreateAlias", pb.CreateAliasRequest(collection_name=name, alias=alias))

    def grants(self, name: str) -> set[Grant]:
        """The grants that would be lost if another collection took this one's name."""
        return set()

    def grant(self, name: str, grant: Grant) -> None:
        request = pb.OperatePrivilegeV2Request(
            role={"name": grant.role},
            grantor={"privilege": {"name": grant.privilege}},
            collection_name=name,
        )
        self.call("OperatePrivilegeV2", request)

    def partitions(self, name: str) -> list[str]:
        request = pb.ShowPartitionsRequest(collection_name=name)
        return list(self.call("ShowPartitions", request).partition_names)

    def create_partition(self, name: str, partition: str) -> None:
        request = pb.CreatePartitionRequest(collection_name=name, partition_name=partition)
        self.call("CreatePartition", request)

    def drop_partition(self, name: str, partition: str) -> None:
        request = pb.DropPartitionRequest(collection_name=name, partition_name=partition)
        self.call("DropPartition", request)

    def indexes(self, name: str) -> list[IndexInfo]:
        try:
            reply = self.call("DescribeIndex", pb.DescribeIndexRequest(collection_name=name))
        except RefusedError as error:
            if error.code != _INDEX_NOT_FOUND:
                raise
            return []
        return list(map(wire.read_index, reply.index_descriptions))

    def create_index(self, name: str, index: IndexInfo) -> None:
        settings = {"index_type": index.type} | ({"params": index.params} if index.params else {})
        request = pb.CreateIndexRequest(
            collection_name=name,
            field_name=index.field,
            index_name=index.name,
            extra_params=wire.pairs(
                settings | ({"metric_type": index.metric} if index.metric else {})
            ),
        )
        self.call("CreateIndex", request)

    def replicas(self, name: str) -> Replicas:
        return Replicas()

    @abstractmethod
    def load(self, name: str, replicas: Replicas | None = None) -> bool:
        """Make every partition readable, and say whether any was not."""

    # Rows

    def expect_unseen_writes(self, collection: Description) -> None:  # noqa: B027
        """Have the next read see all that any process has written."""

    @abstractmethod
    def revision(self, collection: Description) -> object:
        """Something that changes with each write of this process, and costs no request."""

    @abstractmethod
    def count(self, scope: Scope) -> int: ...

    @abstractmethod
    def scan(self, scope: Scope, fields: Sequence[str] = (), limit: int | None = None) -> Columns:
        """The key and some small fields of every row, or the first ``limit``, by ascending key.

        It holds each row that was there throughout, and ends although rows keep arriving.
        """

    def fetch(self, scope: Scope, ids: Array, fields: Sequence[str] = ()) -> Columns:
        """The key and ``fields`` of the rows that exist, in the order of ``ids``."""
        if not len(ids):
            return scope.collection.empty(fields)
        found = self._lookup(scope, ids, fields)
        rows = positions(found[scope.collection.key.name], ids)
        return take(found, rows[rows >= 0])

    @abstractmethod
    def _lookup(self, scope: Scope, ids: Array, fields: Sequence[str]) -> Columns:
        """At least the rows with these ids, in any order."""

    @abstractmethod
    def search(self, scope: Scope, query: VectorQuery) -> Hits: ...

    @abstractmethod
    def put(
        self, collection: Description, columns: Columns, partition: str = "", *, new: bool = False
    ) -> None:
        """Store rows in one request, each replacing any with its key. ``new`` keys have none."""

    def metadata_bytes(self, metadata: Mapping[str, Any]) -> int:
        """What a row's undeclared keys take as they are stored."""
        return len(wire.to_json(metadata).encode())

    def delete(self, collection: Description, ids: Array, partition: str = "") -> None:
        for part in spans(len(ids), MOST_ROWS):
            condition = one_of(collection.key.name, ids[part].tolist())
            expression = Expression(condition, collection, self.capabilities)
            request = pb.DeleteRequest(
                collection_name=collection.address,
                partition_name=partition,
                expr=expression.text,
                expr_template_values=wire.templates(expression.templates),
            )
            self._change(collection, "Delete", request)

    def _change(self, collection: Description, verb: str, request: Any) -> None:
        self.call(verb, request)

    def _send_rows(self, verb: str, collection: Description, rows: Columns, partition: str) -> None:
        request = getattr(pb, f"{verb}Request")(
            collection_name=collection.address,
            partition_name=partition,
            num_rows=len(rows[collection.key.name]),
        )
        wire.write_columns(collection, rows, request.fields_data)
        self._change(collection, verb, request)

    def flush(self, collection: Description, *, wait: bool = True) -> None:
        """Seal recent rows, so that they are indexed and searched at full speed."""
        self._backlog(collection).reset()
        self._flush(collection.address, wait=wait)

    @abstractmethod
    def _flush(self, name: str, *, wait: bool) -> None: ...

    def is_flush_due(self, collection: Description, written: int = 0, coming: int = 0) -> bool:
        """Count newly ``written`` rows, and say whether enough gather with the ``coming`` ones."""
        backlog, capabilities = self._backlog(collection), self.capabilities
        backlog.rows += written
        rested = time.monotonic() - backlog.flushed_at >= capabilities.flush_seconds
        return rested and backlog.rows > 0 and backlog.rows + coming >= capabilities.flush_rows

    def _backlog(self, collection: Description) -> Backlog:
        return self.site.state(Backlog, collection.identity)


def requests_for(sizes: Array) -> list[Array]:
    """Row numbers in runs that each fit into one message, given each row's bytes."""
    messages = np.cumsum(sizes) // MESSAGE_BYTES
    return np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(messages)) + 1)[: len(sizes)]
