"""The interface to a database. All but its rows is managed through ``MilvusClient``."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any, Self, TypeVar

from pymilvus.client.types import LoadState

from manifold_milvus import telemetry
from manifold_milvus.arrays import Array, positions
from manifold_milvus.deadlines import checked_timeout
from manifold_milvus.engine import schemas
from manifold_milvus.engine.capabilities import Capabilities
from manifold_milvus.engine.channel import Channel, MilvusClient
from manifold_milvus.engine.codec import to_json
from manifold_milvus.engine.model import Grant, Hits, Replicas, Scope, VectorQuery
from manifold_milvus.errors import (
    AccessDeniedError,
    InvalidInputError,
    RefusedError,
    UnsupportedError,
)
from manifold_milvus.filters import tree
from manifold_milvus.filters.tree import Filter
from manifold_milvus.schema import (
    MISPLACED_PROPERTY,
    Columns,
    Description,
    IndexInfo,
    settable,
    take,
)

logger = logging.getLogger(__name__)
T = TypeVar("T")

DEFAULT_TIMEOUT = 60.0
_CONSISTENCY_LEVELS = ("Strong", "Session", "Bounded", "Eventually")
_RATE_LIMIT = 8
# Loading and flushing may take this many times the timeout.
_PATIENCE = 10
_DEFAULT_RESOURCE_GROUP = "__default_resource_group"
_ISOLATION_PROPERTY = "partitionkey.isolation"


class Engine(ABC):
    """One database, with the timeout and consistency of the current call."""

    def __init__(self, channel: Channel, capabilities: Capabilities) -> None:
        self._channel, self._capabilities = channel, capabilities
        self.location = channel.address, channel.database
        self.timeout, self.consistency = DEFAULT_TIMEOUT, "Session"

    @property
    def capabilities(self) -> Capabilities:
        return self._capabilities

    @property
    def milvus(self) -> MilvusClient:
        self._channel.require_open()
        return self._channel.milvus

    def close(self) -> None:
        self._channel.close()

    def using(self, timeout: float | None = None, consistency_level: str | None = None) -> Self:
        if timeout is None and consistency_level is None:
            return self
        if consistency_level is not None and str(consistency_level) not in _CONSISTENCY_LEVELS:
            raise InvalidInputError(f"consistency_level must be one of {_CONSISTENCY_LEVELS}")
        changed = copy(self)
        changed.timeout = checked_timeout(timeout) or self.timeout
        changed.consistency = consistency_level or self.consistency
        return changed

    def call(self, verb: str, name: str, request: Callable[[], T]) -> T:
        """Make a request about the collection ``name``. Every request passes through here."""
        started = time.perf_counter()
        try:
            with telemetry.stage("milvus", request=verb):
                return self._channel.call(verb, request, self.timeout)
        finally:
            telemetry.REQUESTS.add(1, {"request": verb})
            logger.debug("%s %s took %.1f ms", verb, name, 1e3 * (time.perf_counter() - started))

    def _ask(self, verb: str, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a method of ``MilvusClient``."""
        options.setdefault("timeout", self.timeout)
        name = arguments[0] if arguments else ""
        return self.call(verb, name, partial(method, *arguments, **options))

    # Collections

    def list_collections(self) -> list[str]:
        return sorted(self._ask("ShowCollections", self.milvus.list_collections))

    def describe(self, name: str) -> Description | None:
        """The collection with this name or alias, if there is one."""
        try:
            found = self._ask("DescribeCollection", self.milvus.describe_collection, name)
        except RefusedError as error:
            # Old servers have no code for it, and pymilvus knows how they say so.
            is_missing = error.code == error.COLLECTION_NOT_FOUND
            if is_missing or not self._ask("HasCollection", self.milvus.has_collection, name):
                return None
            raise
        return schemas.read_description(found)

    @abstractmethod
    def still_holds(self, described_at: float, *, alias: bool = False) -> bool:
        """Whether a description from this moment of ``time.monotonic`` may be relied on."""

    def create(self, collection: Description) -> None:
        options: dict[str, Any] = {
            "schema": schemas.collection_schema(collection),
            "num_shards": collection.shards,
            "consistency_level": collection.consistency,
            "properties": settable(collection.properties),
        }
        if collection.partition_key and collection.partition_count > 1:
            options["num_partitions"] = collection.partition_count
        if collection.partition_key and self.capabilities.dialect.misplaces_upserts:
            options["properties"][MISPLACED_PROPERTY] = "true"
        self._ask("CreateCollection", self.milvus.create_collection, collection.name, **options)

    def drop(self, name: str) -> None:
        """Drop a collection, if it exists, with its aliases."""
        found = self.describe(name)
        if found is None or found.name != name:
            return
        try:
            for alias in self.aliases(found):
                self._ask("DropAlias", self.milvus.drop_alias, alias)
            self._ask("DropCollection", self.milvus.drop_collection, name)
        except RefusedError:
            if self.describe(name):  # otherwise another client has just dropped it
                raise

    def rename(self, name: str, new_name: str) -> None:
        self.capabilities.require_renames()
        self._ask("RenameCollection", self.milvus.rename_collection, name, new_name)

    def set_properties(self, collection: Description, properties: Mapping[str, str]) -> None:
        changes = settable(properties)
        # A server takes a change without this flag for an attempt to switch it off.
        if _ISOLATION_PROPERTY in collection.properties:
            changes[_ISOLATION_PROPERTY] = collection.properties[_ISOLATION_PROPERTY]
        alter = self.milvus.alter_collection_properties
        self._ask("AlterCollection", alter, collection.name, changes)

    def remove_properties(self, collection: Description, keys: Sequence[str]) -> None:
        """Where they cannot be removed, they are left empty."""
        is_isolated = _ISOLATION_PROPERTY in collection.properties
        if self.capabilities.removes_properties and not is_isolated:
            remove = self.milvus.drop_collection_properties
            self._ask("AlterCollection", remove, collection.name, list(keys))
        else:
            self.set_properties(collection, dict.fromkeys(keys, ""))

    # Aliases and grants

    def aliases(self, collection: Description) -> Iterator[str]:
        """Each is checked as its turn comes, since it may have moved, and a server's list lags."""
        database = self._channel.database
        try:
            listed = self._ask(
                "ListAliases", self.milvus.list_aliases, collection.name, db_name=database
            )["aliases"]
        except (UnsupportedError, AccessDeniedError):  # a description lists them too
            listed = collection.aliases
        for alias in listed:
            if (found := self.describe(alias)) and found.name == collection.name:
                yield alias

    def create_alias(self, alias: str, name: str) -> None:
        self._ask("CreateAlias", self.milvus.create_alias, name, alias)

    def move_alias(self, alias: str, name: str) -> None:
        self._ask("AlterAlias", self.milvus.alter_alias, name, alias)

    def grants(self, name: str) -> set[Grant]:
        """The grants that would be lost if another collection took this one's name."""
        if not self.capabilities.grants_follow_renames:
            return set()
        try:
            roles = self._ask("SelectRole", self.milvus.list_roles)
        except (UnsupportedError, AccessDeniedError) as error:
            if not self.capabilities.hosted:
                raise
            logger.info("no grants are carried over, as this plan shows no roles: %s", error)
            return set()
        database, found = self._channel.database, set()
        for role in roles:
            described = self._ask("SelectGrant", self.milvus.describe_role, role, db_name=database)
            for grant in described["privileges"]:
                if (grant.get("db_name"), grant["object_name"]) == (database, name):
                    found.add(Grant(role, grant["privilege"]))
        return found

    def grant(self, name: str, grant: Grant) -> None:
        give, database = self.milvus.grant_privilege_v2, self._channel.database
        self._ask("OperatePrivilegeV2", give, grant.role, grant.privilege, name, database)

    # Partitions and indexes

    def partitions(self, name: str) -> list[str]:
        return list(self._ask("ShowPartitions", self.milvus.list_partitions, name))

    def create_partition(self, name: str, partition: str) -> None:
        self._ask("CreatePartition", self.milvus.create_partition, name, partition)

    def drop_partition(self, name: str, partition: str) -> None:
        with suppress(UnsupportedError):  # Lite drops a partition that is loaded
            self._ask("ReleasePartitions", self.milvus.release_partitions, name, [partition])
        self._ask("DropPartition", self.milvus.drop_partition, name, partition)

    def indexes(self, name: str, field: str = "") -> list[IndexInfo]:
        """All of them, or those on one ``field``."""
        names = self._ask("DescribeIndex", self.milvus.list_indexes, name, field)
        found = [self._ask("DescribeIndex", self.milvus.describe_index, name, own) for own in names]
        return [schemas.read_index(index) for index in found if index]

    def create_index(self, name: str, index: IndexInfo) -> None:
        """It is built in the background, and loading waits for it."""
        params = {"params": index.params} if self.capabilities.nests_index_params else index.params
        wanted = self.milvus.prepare_index_params()
        wanted.add_index(
            index.field, index.type, index.name, metric_type=index.metric, params=params
        )
        self._ask("CreateIndex", self.milvus.create_index, name, wanted, sync=False)

    # Loading

    def is_loaded(self, name: str, partition: str = "") -> bool:
        """A collection counts as loaded if any of its partitions is."""
        found = self._ask("GetLoadState", self.milvus.get_load_state, name, partition)
        return bool(found["state"] == LoadState.Loaded)

    def load(self, name: str, replicas: Replicas | None = None) -> None:
        """Make every partition readable."""
        number, groups = replicas or Replicas(0)
        options = {"replica_number": number, "resource_groups": groups}
        timeout = _PATIENCE * self.timeout
        self._ask("LoadCollection", self.milvus.load_collection, name, timeout=timeout, **options)

    def replicas(self, name: str) -> Replicas | None:
        """Those of a loaded collection, unless the engine chooses them."""
        if self.capabilities.hosted or not self.capabilities.distributed:
            return None
        found = self._ask("GetReplicas", self.milvus.describe_replica, name)
        groups = tuple(replica.resource_group for replica in found)
        return Replicas(len(found), groups if set(groups) - {_DEFAULT_RESOURCE_GROUP} else ())

    def flush(self, name: str, *, wait: bool = True) -> None:
        """Seal recent rows, so that they are indexed and searched at full speed."""
        if wait:
            self._ask("Flush", self.milvus.flush, name, timeout=_PATIENCE * self.timeout)
            return
        try:
            self._ask("Flush", self.milvus.flush, name, _async=True, retry_on_rate_limit=False)
        except RefusedError as error:
            if error.code != _RATE_LIMIT:  # the server seals the rows by itself in time
                raise

    # Rows

    @abstractmethod
    def resolve(self, collection: Description, test: tree.Test | tree.Native) -> Filter:
        """A user's test in a form that this engine answers rightly, and alike each time."""

    def expect_unseen_writes(self, collection: Description) -> None:  # noqa: B027
        """Have the next read see all that any process has written."""

    def caught_up(self) -> Self:
        """For many reads. If they are to be Strong, they all wait for this one moment."""
        return self

    @abstractmethod
    def count(self, scope: Scope) -> int: ...

    @abstractmethod
    def scan(self, scope: Scope, fields: Sequence[str] = (), limit: int | None = None) -> Columns:
        """The key and some small fields of every row, or the first ``limit``, by ascending key.

        It holds each row that was there throughout, and ends although rows keep arriving.
        """

    def load_and_scan(
        self, scope: Scope, fields: Sequence[str] = (), limit: int | None = None
    ) -> Columns:
        """A strong scan. It loads only after a refusal, since even asking takes a privilege."""
        engine, name = self.using(None, "Strong"), scope.collection.name
        try:
            return engine.scan(scope, fields, limit)
        except RefusedError:
            if engine.is_loaded(name):
                raise
        engine.load(name)
        return engine.scan(scope, fields, limit)

    def scan_if_small(self, scope: Scope, fields: Sequence[str]) -> Columns | None:
        """As ``scan`` with any fields, where that takes fewer requests than listing keys first."""
        return None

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
    def put(self, collection: Description, columns: Columns, *, new: bool = False) -> None:
        """Store rows in one request, each replacing any with its key. ``new`` keys have none."""

    @abstractmethod
    def delete(self, scope: Scope, ids: Array) -> None:
        """Remove those of the rows that pass the scope's filter, in whichever partition."""

    def metadata_bytes(self, metadata: Mapping[str, Any]) -> int:
        """What a row's undeclared keys take as they are stored."""
        return len(to_json(metadata).encode())
