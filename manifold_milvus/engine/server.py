"""Milvus over gRPC."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from pymilvus.grpc_gen import common_pb2
from pymilvus.grpc_gen import milvus_pb2 as pb

from manifold_milvus import telemetry
from manifold_milvus.arrays import Array, spans
from manifold_milvus.engine import wire
from manifold_milvus.engine.base import MESSAGE_BYTES, MOST_ROWS, Engine
from manifold_milvus.engine.capabilities import Capabilities
from manifold_milvus.engine.channel import Channel, MilvusClient
from manifold_milvus.engine.expressions import NULL_PATHS, Expression, null_paths
from manifold_milvus.engine.model import (
    METADATA,
    Columns,
    Description,
    Grant,
    Hits,
    Replicas,
    Scope,
    VectorQuery,
    joined,
    objects,
    take,
)
from manifold_milvus.engine.site import Session, Site
from manifold_milvus.errors import (
    InvalidInputError,
    RefusedError,
    StaleError,
    StoreError,
    UnreachableError,
)
from manifold_milvus.filters import Compare, Key, one_of
from manifold_milvus.kernels.threads import map_ahead, map_in_threads

T = TypeVar("T")
R = TypeVar("R")

_LARGEST_REPLY_BYTES = 60 * 2**20
# Enough to share a request's cost, few enough to overlap with the next.
_QUERIES_PER_REQUEST = 512
_STRONG_READS_AT_ONCE = 10
_TIMEOUTS_TO_LOAD = 10
# Twice the lag that a Bounded read allows by default, so such a read sees any older write.
_SESSION_SECONDS = 10
_GUARANTEES = {"Strong": 0, "Eventually": 1, "Bounded": 2}
# A server's queries use this key as a mark of their own, and never return its row.
_LARGEST_KEY = 2**63 - 1
_DEFAULT_RESOURCE_GROUP = "__default_resource_group"


@dataclass
class _Quotas:
    """Limits below the usual ones, learnt from the server's refusals."""

    lowered: dict[str, Any] = field(default_factory=dict)


class ServerEngine(Engine):
    def __init__(self, channel: Channel, capabilities: Capabilities, *, owned: bool) -> None:
        super().__init__(Site.at(channel.address, channel.database), channel.database, capabilities)
        self._channel, self._owned = channel, owned
        self._quotas = self.site.state(_Quotas)

    @property
    def capabilities(self) -> Capabilities:
        lowered = self._quotas.lowered
        return replace(self._capabilities, **lowered) if lowered else self._capabilities

    @property
    def milvus(self) -> MilvusClient:
        return self._channel.milvus

    def close(self) -> None:
        if self._owned:
            self.milvus.close()

    def call(self, verb: str, request: Any) -> Any:
        if hasattr(request, "db_name"):
            request.db_name = self.database
        with telemetry.request(verb, getattr(request, "collection_name", "")):
            return self._channel.send(verb, request, self.timeout, repeatable=verb != "Insert")

    def pipelined(self, request: Callable[[T], R], tasks: Iterable[T]) -> Iterator[R]:
        return map_ahead(request, tasks)

    def grants(self, name: str) -> set[Grant]:
        if not self.capabilities.grants_follow_renames:
            return set()
        found = set()
        for result in self.call("SelectRole", pb.SelectRoleRequest()).results:
            request = pb.SelectGrantRequest(entity={"role": result.role, "db_name": self.database})
            for entity in self.call("SelectGrant", request).entities:
                if (entity.db_name, entity.object_name) == (self.database, name):
                    found.add(Grant(result.role.name, entity.grantor.privilege.name))
        return found

    def drop_partition(self, name: str, partition: str) -> None:
        request = pb.ReleasePartitionsRequest(collection_name=name, partition_names=[partition])
        self.call("ReleasePartitions", request)
        super().drop_partition(name, partition)

    def replicas(self, name: str) -> Replicas:
        found = self.call("GetReplicas", pb.GetReplicasRequest(collection_name=name)).replicas
        groups = tuple(replica.resource_group_name for replica in found)
        return Replicas(len(found), groups if set(groups) - {_DEFAULT_RESOURCE_GROUP} else ())

    def load(self, name: str, replicas: Replicas | None = None) -> bool:
        # Asked without its partitions, a server calls a partly released collection loaded.
        def state(partitions: Sequence[str]) -> int:
            request = pb.GetLoadStateRequest(collection_name=name, partition_names=partitions)
            return int(self.call("GetLoadState", request).state)

        partitions = self.partitions(name)
        if state(partitions) == common_pb2.LoadStateLoaded:
            return False
        if self.capabilities.distributed and state(()) == common_pb2.LoadStateLoaded:
            replicas = self.replicas(name)
        number, groups = replicas or (0, ())
        request = pb.LoadCollectionRequest(
            collection_name=name, replica_number=number, resource_groups=groups
        )
        self.call("LoadCollection", request)
        self._wait(lambda: state(partitions) != common_pb2.LoadStateLoading, f"loaded {name!r}")
        return True

    def _flush(self, name: str, *, wait: bool) -> None:
        try:
            # A flush that is not waited for does not queue behind the rate limit either.
            engine = self if wait else self.using(min(self.timeout, 1))
            reply = engine.call("Flush", pb.FlushRequest(collection_names=[name]))
        except (RefusedError, UnreachableError) as error:
            if wait or (isinstance(error, RefusedError) and "rate limit" not in error.reason):
                raise
            return  # the rows are in the server's log, and it seals them by itself in time
        if wait:
            request = pb.GetFlushStateRequest(
                collection_name=name,
                segmentIDs=reply.coll_segIDs[name].data,
                flush_ts=reply.coll_flush_ts[name],
            )
            self._wait(lambda: self.call("GetFlushState", request).flushed, f"flushed {name!r}")

    def _wait(self, is_done: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _TIMEOUTS_TO_LOAD * self.timeout
        while not is_done():
            if time.monotonic() > deadline:
                raise UnreachableError(f"Milvus has not {what}; check its memory, or raise timeout")
            time.sleep(0.1)

    def put(
        self, collection: Description, columns: Columns, partition: str = "", *, new: bool = False
    ) -> None:
        if self.capabilities.exists_counts_null and collection.dynamic:
            columns = _with_null_paths(collection, columns)
        if new:
            try:
                self._send_rows("Insert", collection, columns, partition)
            except UnreachableError as error:
                # It may have arrived, so only an upsert can repeat it.
                if "UNAVAILABLE" not in str(error.__cause__):
                    raise
            else:
                return
        self._send_rows("Upsert", collection, columns, partition)

    def metadata_bytes(self, metadata: Mapping[str, Any]) -> int:
        if self.capabilities.exists_counts_null and (paths := list(null_paths(metadata))):
            metadata = {**metadata, NULL_PATHS: paths}
        return super().metadata_bytes(metadata)

    def _change(self, collection: Description, verb: str, request: Any) -> None:
        timestamp = 0
        try:
            timestamp = self.call(verb, request).timestamp
        finally:
            self._session(collection).note(timestamp)

    def expect_unseen_writes(self, collection: Description) -> None:
        self._session(collection).note(0)

    def revision(self, collection: Description) -> object:
        session = self._session(collection)
        return max(session.timestamp, self._channel.last_write(collection.address)), session.undated

    def _session(self, collection: Description) -> Session:
        return self.site.state(Session, collection.identity)

    def count(self, scope: Scope) -> int:
        reply = self._read("Query", scope, pb.QueryRequest(output_fields=["count(*)"]))
        return int(reply.fields_data[0].scalars.long_data.data[0])

    def scan(self, scope: Scope, fields: Sequence[str] = (), limit: int | None = None) -> Columns:
        key, pages = scope.collection.key.name, [scope.collection.empty(fields)]
        rest, left, moment = scope, np.inf if limit is None else limit, 0
        window: list[Compare] = []
        while left > 0:
            # An iterator's pages are in order of key and, on newer servers, of one moment.
            size = int(min(self._rows_per_reply(scope, fields), left))
            params = {"limit": size, "iterator": "True"}
            page, moment = self._query(rest.where(*window), fields, params, moment)
            pages.append(take(page, np.unique(page[key], return_index=True)[1]))
            left -= len(keys := pages[-1][key].tolist())
            # Asking until a page is empty would chase new rows. Repeated keys shorten a page.
            is_short = len(page[key]) <= size // 2
            if is_short and not window:
                if _LARGEST_KEY not in keys[-1:]:
                    pages.append(self._largest(scope, fields))
                break
            rest = scope.where(Compare(Key(key), ">", keys[-1])) if keys else rest
            # A server sorts all that follow, so keys that lie close are asked for by range.
            is_dense = not is_short and type(keys[0]) is int and keys[-1] - keys[0] < 1.5 * size
            ends = [keys[-1] + size] if is_dense else []
            window = [Compare(Key(key), "<=", end) for end in ends if end < _LARGEST_KEY]
        return joined(pages)

    def _lookup(self, scope: Scope, ids: Array, fields: Sequence[str]) -> Columns:
        key = scope.collection.key.name

        def request(part: slice) -> Columns:
            wanted = ids[part].tolist()
            low, high = min(wanted), max(wanted)
            # A server takes longer to parse a long list of ids than to read a run of them.
            if isinstance(low, int) and high - low < 1.05 * len(wanted) and len(wanted) > 16:
                run = scope.where(Compare(Key(key), ">=", low), Compare(Key(key), "<=", high))
                return self._query(run, fields)[0]
            return self._query(scope.where(one_of(key, wanted)), fields)[0]

        # Strong reads that go at once share their wait for the server's clock.
        at_once = _STRONG_READS_AT_ONCE if self.consistency == "Strong" else 1
        parts = map_in_threads(
            request, spans(len(ids), self._rows_per_reply(scope, fields)), at_once
        )
        found = joined(parts)
        if ids.dtype != object and _LARGEST_KEY in ids and _LARGEST_KEY not in found[key]:
            return joined([found, self._largest(scope, fields)])
        return found

    def _largest(self, scope: Scope, fields: Sequence[str]) -> Columns:
        """The row that no query returns, by way of a search."""
        collection = scope.collection
        alone = scope.where(one_of(collection.key.name, [_LARGEST_KEY]))
        if collection.key.type != "INT64" or not self.using(None, "Session").count(alone):
            return collection.empty(fields)
        vectors = {found.name: found for found in collection.fields if found.type == "FLOAT_VECTOR"}
        index = next(found for found in self.indexes(collection.address) if found.field in vectors)
        effort = {"nprobe": index.params["nlist"]} if "nlist" in index.params else {}
        anywhere = np.ones((1, vectors[index.field].dim), np.float32)
        scalars = [name for name in fields if name not in vectors]
        row = self.search(alone, VectorQuery(index, anywhere, 1, effort, scalars)).columns
        if not len(row[collection.key.name]):
            raise StoreError(f"Milvus counts the id {_LARGEST_KEY}, but does not return its row")
        # A search reads vectors by a query, so they stay unknown.
        unknown = {name: np.full((1, vectors[name].dim), np.nan, "f4") for name in vectors}
        return row | {name: unknown[name] for name in fields if name in unknown}

    def _rows_per_reply(self, scope: Scope, fields: Sequence[str]) -> int:
        fitting = _LARGEST_REPLY_BYTES // scope.collection.row_bytes(fields)
        return max(1, min(fitting, MOST_ROWS, self.capabilities.most_hits))

    def _query(
        self,
        scope: Scope,
        fields: Sequence[str],
        params: dict[str, Any] | None = None,
        moment: int = 0,
    ) -> tuple[Columns, int]:
        names = list(dict.fromkeys([scope.collection.key.name, *fields]))
        request = pb.QueryRequest(output_fields=names, query_params=wire.pairs(params or {}))
        reply = self._read("Query", scope, request, moment)
        if not reply.fields_data:
            return scope.collection.empty(fields), 0
        columns = wire.read_columns(scope.collection, names, reply.fields_data)
        return columns, moment or reply.session_ts

    def search(self, scope: Scope, query: VectorQuery) -> Hits:
        collection, vectors, fields = scope.collection, query.vectors, query.fields
        params = {
            "anns_field": query.index.field,
            "metric_type": query.index.metric,
            "topk": query.count,
            "params": dict(query.params),
            "round_decimal": -1,
        }

        def request(part: slice) -> Hits:
            message = pb.SearchRequest(
                dsl_type=common_pb2.BoolExprV1,
                placeholder_group=wire.query_vectors(
                    collection.by_name[query.index.field], vectors[part]
                ),
                nq=part.stop - part.start,
                output_fields=self._search_fields(collection, fields),
                search_params=wire.pairs(params),
            )
            found = self._read("Search", scope, message).results
            counts = np.array(found.topks[:] or [0] * message.nq, int)
            columns = collection.empty(fields)
            if counts.any():
                columns = wire.read_columns(collection, fields, found.fields_data)
                columns[collection.key.name] = wire.read_keys(collection.key, found.ids)
            return Hits(counts, np.array(found.scores[:]), columns)

        step = min(
            self._queries_per_request(query),
            MESSAGE_BYTES // (4 * vectors.shape[1]),
            _LARGEST_REPLY_BYTES // (query.count * collection.row_bytes(fields)),
        )
        return Hits.join(map_in_threads(request, spans(len(vectors), step), self._searches_at_once))

    _searches_at_once = 2

    def _search_fields(self, collection: Description, fields: Sequence[str]) -> Sequence[str]:
        return fields

    def _queries_per_request(self, query: VectorQuery) -> int:
        return min(_QUERIES_PER_REQUEST, self.capabilities.most_queries)

    def _read(self, verb: str, scope: Scope, request: Any, moment: int = 0) -> Any:
        collection, session = scope.collection, self._session(scope.collection)
        expression = Expression(scope.filter, collection, self.capabilities)
        setattr(request, "dsl" if verb == "Search" else "expr", expression.text)
        for name, value in wire.templates(expression.templates).items():
            request.expr_template_values[name].CopyFrom(value)
        request.collection_name = collection.address
        if self.capabilities.scopes_partitions:
            request.partition_names.extend(scope.partitions)

        if written := self._channel.last_write(collection.address):
            session.note(written)
        level, undated = self.consistency, session.undated
        if level == "Session" and undated > session.followed:
            level = "Strong"
        elif level == "Session" and time.monotonic() - session.written_at > _SESSION_SECONDS:
            level = "Bounded"  # a session that waits for nothing recent has no bound on its lag
        request.consistency_level = common_pb2.ConsistencyLevel.Value(
            "Session" if moment else level
        )
        request.guarantee_timestamp = moment or _GUARANTEES.get(level, session.timestamp)
        try:
            reply = self.call(verb, request)
        except RefusedError as error:
            raise self._explained(error) from None
        if level == "Strong" and not moment:
            session.followed = max(session.followed, undated)
        return reply

    def _explained(self, error: RefusedError) -> Exception:
        quota = re.search(r"(nq|topk|window|limit).*in range \[1, (\d+)\]", error.reason, re.I)
        if quota:
            name = "most_queries" if quota[1].lower() == "nq" else "most_hits"
            if int(quota[2]) < getattr(self.capabilities, name):
                self._quotas.lowered[name] = int(quota[2])
                return StaleError(f"{error}; try again")
        if re.search(r"cannot parse expression|unsupported .* compare expr", error.reason):
            # The server repeats the whole text, which may list the ids of other rows.
            cause = error.reason.rpartition("error: ")[2][-200:]
            return InvalidInputError(f"{self.capabilities.name} cannot use the filter: {cause}")
        return error


def _with_null_paths(collection: Description, columns: Columns) -> Columns:
    declared = [field.name for field in collection.fields if field.type == "JSON"]

    def marked(metadata: dict[str, Any], *values: Any) -> dict[str, Any]:
        if not metadata and not values:
            return metadata
        paths = list(null_paths(metadata | dict(zip(declared, values, strict=True))))
        return metadata | {NULL_PATHS: paths} if paths else metadata

    rows = map(marked, columns[METADATA], *(columns[name] for name in declared))
    return columns | {METADATA: objects(list(rows))}
