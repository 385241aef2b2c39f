"""The rows of a Milvus server, read and written as columns."""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import chain
from math import ceil
from typing import Any, Self, TypeVar

import numpy as np

from manifold_milvus.arrays import Array, positions, spans
from manifold_milvus.engine import codec, messages
from manifold_milvus.engine.base import Engine
from manifold_milvus.engine.capabilities import Capabilities
from manifold_milvus.engine.channel import Channel
from manifold_milvus.engine.messages import Consistency
from manifold_milvus.engine.model import MESSAGE_BYTES, Hits, Scope, VectorQuery
from manifold_milvus.engine.sessions import SESSIONS, Session
from manifold_milvus.errors import InvalidInputError, RefusedError, StaleError, StoreError
from manifold_milvus.filters import nulls, tree
from manifold_milvus.filters.evaluation import passing, values_of
from manifold_milvus.filters.spelling import Expression, doubtful_rows
from manifold_milvus.filters.tree import Compare, Filter, Key, one_of
from manifold_milvus.schema import ALL_FIELDS, DEFAULT_PARTITION, Columns, Description, joined, take
from manifold_milvus.search.ids import LARGEST_ID, RESERVED_PREFIX
from manifold_milvus.threads import map_in_threads

T = TypeVar("T")

_LARGEST_REPLY_BYTES = 60 * 2**20
# Rows may be this many times as large as those seen so far. If they are larger, Milvus or gRPC
# refuses the reply in these words.
_HEADROOM = 4
_TOO_LARGE = re.compile("maxOutputSize|exceed the limit size|larger than max")
# Enough to share a request's cost, few enough to overlap with the next.
_QUERIES_PER_REQUEST, _IDS_PER_REQUEST = 512, 1024
_REQUESTS_AT_ONCE = 2
_MOST_LARGE_NUMBERS = 100_000


class ServerEngine(Engine):
    def __init__(self, channel: Channel, capabilities: Capabilities) -> None:
        super().__init__(channel, capabilities)
        # Limits that an administrator has lowered, as the server's refusals state them.
        self._quotas: dict[str, Any] = {}
        # The most that a row has taken in a reply, by a collection's id and the fields read.
        self._row_bytes: dict[tuple[object, ...], int] = {}
        # The server's time that reads at the level Session wait for, once it is caught up.
        self._moment = 0

    @property
    def capabilities(self) -> Capabilities:
        return replace(self._capabilities, **self._quotas) if self._quotas else self._capabilities

    def still_holds(self, described_at: float, *, alias: bool = False) -> bool:
        # A reindex waits out the lease, but whoever moves an alias does not.
        return not alias and time.monotonic() - described_at < self.capabilities.lease_seconds

    def resolve(self, collection: Description, test: tree.Test | tree.Native) -> Filter:
        if isinstance(test, tree.Native) and test.form.lower().startswith("random_sample"):
            # It is drawn once, since each request would draw another.
            key = collection.key.name
            drawn = self.scan(Scope(collection, replace(test, negated=False)))[key]
            return tree.Member(Key(key), test.negated, tuple(drawn.tolist()))
        doubtful = doubtful_rows(test, collection)
        return self._settled(Scope(collection, doubtful), test) if doubtful else test

    def _settled(self, doubtful: Scope, test: tree.Test | tree.Native) -> Filter:
        """The test, with our own verdict on the rows that a server may misjudge."""
        collection, keys = doubtful.collection, tree.keys_of(test)
        fields = [collection.field_of(key.name).name for key in keys]
        rows = self.scan(doubtful, fields, _MOST_LARGE_NUMBERS + 1)
        ids = rows[collection.key.name]
        if not len(ids):
            return test
        if len(ids) > _MOST_LARGE_NUMBERS:
            remedy = "store and compare only integers or only floats"
            if isinstance(test, tree.Remainder):
                remedy = "store the remainder under a key of its own"
            raise InvalidInputError(
                f"a server would round {keys[0].name} in more than {_MOST_LARGE_NUMBERS:,} rows; "
                f"above 2⁵³, {remedy}"
            )
        if isinstance(test, tree.Remainder):
            # By value, so that a row which is rewritten meanwhile cannot pass for what it was.
            values = values_of(test.key, collection, lambda field: rows[field.name])
            passing_values = tuple(filter(test.holds, values))
            return tree.any_of(test, tree.Member(test.key, False, passing_values))
        passes, key = passing(test, collection, rows), collection.key.name
        right, wrong = one_of(key, ids[passes].tolist()), one_of(key, ids[~passes].tolist())
        return tree.any_of(tree.all_of(test, ~wrong), tree.all_of(doubtful.filter, right))

    # Writing

    def put(self, collection: Description, columns: Columns, *, new: bool = False) -> None:
        # Lite's insert replaces a row whole, while its upsert keeps the old row's metadata.
        verb = "Insert" if new or self.capabilities.has_unique_keys else "Upsert"
        rows = nulls.marked_columns(collection, columns)
        self._write(verb, collection, messages.write(verb, collection, rows))

    def delete(self, scope: Scope, ids: Array) -> None:
        collection = scope.collection
        for part in spans(len(ids), self.capabilities.most_hits):
            filter = self._filter(scope.where(one_of(collection.key.name, ids[part].tolist())))
            self._write("Delete", collection, messages.delete(collection, filter))

    def metadata_bytes(self, metadata: Mapping[str, Any]) -> int:
        return super().metadata_bytes(nulls.marked(metadata, {}))

    def _write(self, verb: str, collection: Description, request: Any) -> None:
        timestamp = 0
        try:
            timestamp = self._send(verb, request).timestamp
        finally:
            # A write that failed may have arrived, and some servers do not date a delete.
            if timestamp:
                self._channel.note_write(collection, timestamp)
                self._session(collection).note_write(timestamp)
            else:
                self._session(collection).note_undated_write()

    def expect_unseen_writes(self, collection: Description) -> None:
        self._session(collection).note_undated_write()

    def caught_up(self) -> Self:
        if self.consistency != "Strong":
            return self
        engine = copy(self)
        engine.consistency, engine._moment = "Session", self._server_time()
        return engine

    def _server_time(self) -> int:
        return int(self._send("AllocTimestamp", messages.server_time()).timestamp)

    def _session(self, collection: Description) -> Session:
        """With the writes of any plain ``MilvusClient`` of this process."""
        key = self.location, collection.id or collection.name
        session = SESSIONS.get(key) or SESSIONS.setdefault(key, Session())
        session.note_write(self._channel.last_write(collection))
        return session

    # Reading. A server removes the copies of a repeated key after it has cut a reply to length,
    # so a reply can be short, or have gaps, while rows remain. Only a count or an empty reply
    # shows that none is left.

    def count(self, scope: Scope) -> int:
        if not (count := self._count(scope)):
            self._require_in_service(scope)
        return count

    def _count(self, scope: Scope) -> int:
        request = messages.query(scope, self._filter(scope), ["count(*)"], None, self._wait(scope))
        return int(sum(self._send("Query", request).fields_data[0].scalars.long_data.data))

    def scan(self, scope: Scope, fields: Sequence[str] = (), limit: int | None = None) -> Columns:
        key, most = scope.collection.key.name, LARGEST_ID if limit is None else limit
        # A reply keeps room for the rows that arrive after they were counted.
        size = max(1, min(3 * self._rows_per_reply(scope, fields) // 4, most))
        pages, found = [], 0
        for page in self.caught_up()._pages(scope, fields, size):
            pages.append(_by_key(scope, page))
            found += len(page[key])
            if found >= most:
                break
        return take(joined(pages), slice(limit))

    def scan_if_small(self, scope: Scope, fields: Sequence[str]) -> Columns | None:
        engine = self.caught_up()
        limit = min(self._likely_rows_per_reply(scope, fields), self.capabilities.most_hits)
        if (count := engine.count(scope)) > limit // 2:
            return None
        try:
            rows = engine._query(scope, fields, limit) if count else scope.collection.empty(fields)
        except RefusedError as error:
            if _TOO_LARGE.search(error.reason):
                return None
            raise
        is_whole = count <= len(rows[scope.collection.key.name]) < limit
        return _by_key(scope, rows) if is_whole else None

    def _pages(self, scope: Scope, fields: Sequence[str], size: int) -> Iterator[Columns]:
        """All rows of one range of keys after another."""
        key, rest = Key(scope.collection.key.name), scope
        while (left := self.count(rest)) > size:
            page = self._query(rest, fields, size, messages.first_rows)
            if not len(page[key.name]):  # the rows are newer than the page, or have just gone
                break
            # After a gap, the last key may lie very far ahead, but the first is always right.
            keys = np.sort(page[key.name])
            while True:
                last = keys[-1:].item()
                covered = rest.where(Compare(key, "<=", last))
                if (count := self.count(covered)) <= 2 * size or len(keys) == 1:
                    break
                keys = keys[: len(keys) // 2]
            is_whole = count == len(keys) == len(page[key.name])
            yield page if is_whole else self._all_rows(covered, fields, count)
            rest = scope.where(Compare(key, ">", last))
        yield self._all_rows(rest, fields, left)

    def _all_rows(self, scope: Scope, fields: Sequence[str], count: int) -> Columns:
        """Those of a scope in which the server has just counted ``count``."""
        key, unseen = scope.collection.key.name, scope
        rows, limit = scope.collection.empty(fields), self._rows_per_reply(scope, fields)
        while count:
            page = self._query(unseen, fields, limit)
            if not len(page[key]):
                page = self.using(None, "Strong")._unlisted_rows(unseen, fields)
            rows = joined([rows, page])
            if count <= len(page[key]) < limit:
                break
            unseen = scope.where(~one_of(key, rows[key].tolist()))
            count = self._count(unseen)
        return rows

    def _unlisted_rows(self, scope: Scope, fields: Sequence[str]) -> Columns:
        """Of a scope in which rows were counted, and a query then found none."""
        key = scope.collection.key.name
        rows = joined([self._query(scope, fields, 1), self._row_of_largest_key(scope, fields)])
        if not len(rows[key]) and (count := self.count(scope)):
            raise StaleError(
                f"{self.capabilities.name} counts {count} rows that it does not return; try again, "
                "and if this stays, run `manifold-milvus check`"
            )
        return rows

    def _lookup(self, scope: Scope, ids: Array, fields: Sequence[str]) -> Columns:
        # A server answers a query on one core, so two halves come sooner than the whole.
        share = max(_IDS_PER_REQUEST, ceil(len(ids) / _REQUESTS_AT_ONCE))
        most = min(share, self._likely_rows_per_reply(scope, fields), self.capabilities.most_hits)
        reader = self.caught_up() if len(ids) > most else self
        found = joined(
            _in_parts(lambda part: reader._rows_with(scope, ids[part], fields), len(ids), most)
        )
        key = scope.collection.key.name
        if ids.dtype != object and LARGEST_ID in ids and LARGEST_ID not in found[key]:
            return joined([found, self._row_of_largest_key(scope, fields)])
        return found

    def _rows_with(self, scope: Scope, ids: Array, fields: Sequence[str]) -> Columns:
        key = scope.collection.key.name
        pages = [self._query(scope.where(_covering(key, ids)), fields)]
        if not len(pages[0][key]):
            self._require_in_service(scope)
        while len(pages[-1][key]) and len(ids := ids[positions(pages[-1][key], ids) < 0]):
            pages.append(self._query(scope.where(one_of(key, ids.tolist())), fields))
        return joined(pages)

    def _row_of_largest_key(self, scope: Scope, fields: Sequence[str]) -> Columns:
        """The row that no query returns, if there is one, by way of a search."""
        collection = scope.collection
        alone = scope.where(one_of(collection.key.name, [LARGEST_ID]))
        if collection.key.type != "INT64" or not self.using(None, "Session")._count(alone):
            return collection.empty(fields)
        dims = {own.name: own.dim for own in collection.fields if own.type == "FLOAT_VECTOR"}
        index = next(found for found in self.indexes(collection.name) if found.field in dims)
        effort = {"nprobe": index.params["nlist"]} if "nlist" in index.params else {}
        anywhere = np.ones((1, dims[index.field]), np.float32)
        scalars = [name for name in collection.with_key(fields) if name not in dims]
        row = self.search(alone, VectorQuery(index, anywhere, 1, effort, scalars)).columns
        if not len(row[collection.key.name]):
            raise StoreError(f"Milvus counts the id {LARGEST_ID}, but does not return its row")
        # A search reads vectors by a query, so they stay unknown.
        return row | {
            name: np.full((1, dims[name]), np.nan, "f4") for name in dims if name in fields
        }

    def _rows_per_reply(self, scope: Scope, fields: Sequence[str]) -> int:
        fitting = _LARGEST_REPLY_BYTES // scope.collection.row_bytes(fields)
        return max(1, min(fitting, self.capabilities.most_hits))

    def _likely_rows_per_reply(self, scope: Scope, fields: Sequence[str]) -> int:
        """Texts are often declared far longer than they are, so earlier replies are the guide."""
        declared = scope.collection.row_bytes(fields)
        seen = self._row_bytes.get((scope.collection.id, *fields), declared)
        return max(1, _LARGEST_REPLY_BYTES // min(declared, _HEADROOM * seen))

    def _note_size(self, scope: Scope, fields: Sequence[str], reply: Any, rows: int) -> None:
        if fields and rows:
            kind = scope.collection.id, *fields
            self._row_bytes[kind] = max(self._row_bytes.get(kind, 0), reply.ByteSize() // rows)

    def _query(
        self,
        scope: Scope,
        fields: Sequence[str],
        limit: int | None = None,
        message: Callable[..., Any] = messages.query,
    ) -> Columns:
        collection = scope.collection
        names = collection.with_key(fields)
        asked = [ALL_FIELDS] if ALL_FIELDS in fields else names
        request = message(scope, self._filter(scope), asked, limit, self._wait(scope))
        reply = self._send("Query", request)
        if not reply.fields_data:
            return collection.empty(names)
        if ALL_FIELDS in fields:
            loaded = {column.field_name for column in reply.fields_data}
            names = [name for name in names if name in loaded or name in fields]
        rows = codec.read_columns(collection, names, reply.fields_data)
        self._note_size(scope, fields, reply, len(rows[collection.key.name]))
        return rows

    def _require_in_service(self, scope: Scope) -> None:
        """Check an empty reply, which a server also gives while it releases or drops a collection.

        It then refuses a new request for a named partition. And a collection that has taken the
        name lacks the fields that are named after this one's spec.
        """
        collection = scope.collection
        scalars = [field.name for field in collection.fields if not field.is_vector]
        own = [name for name in scalars if name.startswith(RESERVED_PREFIX)]
        self.using(None, "Eventually")._query(_in_named_partitions(scope), own)

    def search(self, scope: Scope, query: VectorQuery) -> Hits:
        collection, filter = scope.collection, self._filter(scope)

        def request(part: slice) -> Hits:
            some = replace(query, vectors=query.vectors[part])
            reply = self._send("Search", messages.search(scope, filter, some, self._wait(scope)))
            found = reply.results
            if not found.scores:
                self._require_in_service(scope)
                counts = np.zeros(len(some.vectors), int)
                return Hits(counts, np.empty(0), collection.empty(query.fields))
            columns = codec.read_columns(collection, query.fields, found.fields_data)
            columns[collection.key.name] = codec.read_keys(collection.key, found.ids)
            self._note_size(scope, query.fields, reply, len(found.scores))
            return Hits(np.array(found.topks[:]), np.array(found.scores[:]), columns)

        step = min(
            _QUERIES_PER_REQUEST,
            self.capabilities.most_queries,
            MESSAGE_BYTES // (4 * query.vectors.shape[1]),
            self._likely_rows_per_reply(scope, query.fields) // query.count,
        )
        return Hits.join(_in_parts(request, len(query.vectors), step))

    def _filter(self, scope: Scope) -> str:
        return Expression(scope.filter, scope.collection, self._capabilities.dialect).text

    def _wait(self, scope: Scope) -> Consistency:
        session = self._session(scope.collection)
        consistency = session.consistency(self.consistency, self._server_time)
        if self._moment and self.consistency == "Session":
            return Consistency("Session", max(self._moment, session.timestamp))
        return consistency

    def _send(self, verb: str, request: Any) -> Any:
        send = partial(self._channel.send, verb, request, self.timeout)
        try:
            return self.call(verb, getattr(request, "collection_name", ""), send)
        except RefusedError as error:
            raise self._explained(error) from None

    def _explained(self, error: RefusedError) -> Exception:
        """One code covers a filter, a quota and every other bad parameter, so the words decide."""
        quota = re.search(r"(nq|topk|window|limit).*in range \[1, (\d+)\]", error.reason, re.I)
        if quota:
            name = "most_queries" if quota[1].lower() == "nq" else "most_hits"
            # Another request may have learnt it already, after this one was sent.
            if int(quota[2]) < getattr(self._capabilities, name):
                self._quotas[name] = int(quota[2])
                return StaleError(f"{error}; try again")
        if re.search(r"cannot parse expression|unsupported .* compare expr", error.reason):
            # The server repeats the whole text, which may list the ids of other rows.
            cause = error.reason.rpartition("error: ")[2][-200:]
            return InvalidInputError(f"{self.capabilities.name} cannot use the filter: {cause}")
        return error


def _in_parts(request: Callable[[slice], T], count: int, step: int) -> list[T]:
    """The replies for ``range(count)``. A part whose reply is too large is asked for in halves."""

    def replies(part: slice) -> list[T]:
        try:
            return [request(part)]
        except RefusedError as error:
            middle = (part.start + part.stop) // 2
            if middle == part.start or not _TOO_LARGE.search(error.reason):
                raise
        return replies(slice(part.start, middle)) + replies(slice(middle, part.stop))

    return list(chain(*map_in_threads(replies, spans(count, step), _REQUESTS_AT_ONCE)))


def _by_key(scope: Scope, rows: Columns) -> Columns:
    return take(rows, np.unique(rows[scope.collection.key.name], return_index=True)[1])


def _covering(key: str, ids: Array) -> Filter:
    """At least these ids. A server takes longer to parse a long list than to read a run of them."""
    if ids.dtype != object and len(ids) > 16:
        low, high = int(ids.min()), int(ids.max())
        if high - low < 1.05 * len(ids):
            return tree.all_of(Compare(Key(key), ">=", low), Compare(Key(key), "<=", high))
    return one_of(key, ids.tolist())


def _in_named_partitions(scope: Scope) -> Scope:
    """One row at most, asked for so that the server must look up a partition."""
    collection = scope.collection
    if not collection.partition_key:
        only = (DEFAULT_PARTITION,) if collection.partition_count == 1 else ()
        return Scope(collection, tree.NOTHING, scope.partitions or only)
    keys = collection.key, collection.by_name[collection.partition_key]
    tests = (Compare(Key(key.name), "==", "" if key.type == "VARCHAR" else 0) for key in keys)
    return Scope(collection).where(*tests)
