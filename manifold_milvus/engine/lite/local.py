"""Lite within this process. Its rows are read from its segments, and written without gRPC."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from milvus_lite import __version__
from milvus_lite.search.filter.exceptions import FilterError

from manifold_milvus.arrays import Array
from manifold_milvus.engine import messages
from manifold_milvus.engine.base import Engine
from manifold_milvus.engine.capabilities import Capabilities
from manifold_milvus.engine.channel import Channel, MilvusClient, checked
from manifold_milvus.engine.lite import hosting, nearest
from manifold_milvus.engine.lite.database import Database
from manifold_milvus.engine.lite.rows import Rows
from manifold_milvus.engine.model import Hits, Scope, VectorQuery
from manifold_milvus.errors import InvalidInputError, StaleError, StoreError
from manifold_milvus.filters import tree
from manifold_milvus.filters.spelling import Expression
from manifold_milvus.filters.tree import Filter, one_of
from manifold_milvus.schema import Columns, Description, IndexInfo

T = TypeVar("T")

_CAPABILITIES = replace(
    Capabilities.of(f"milvus_lite-{__version__}"),
    patience_seconds=0,  # no other process can be running one
    small_reply_bytes=0,
    searches_at_once=1,
    values_in_a_filter=2**62,
)


class LiteEngine(Engine):
    def __init__(self, channel: Channel, host: hosting.Host) -> None:
        super().__init__(channel, _CAPABILITIES)
        # The copies that ``using`` makes share this list, which closing empties.
        self._hosts, self._db_name = [host], channel.database

    @property
    def _host(self) -> hosting.Host:
        if not self._hosts:
            raise StoreError("the client is closed; make a new one")
        if not self._hosts[0].is_ours:
            raise hosting.held_elsewhere(self._hosts[0].path)
        self._channel.require_open()
        return self._hosts[0]

    @property
    def _database(self) -> Database:
        return self._host.database

    @property
    def milvus(self) -> MilvusClient:
        self._host.require_serving()
        return super().milvus

    def close(self) -> None:
        if self._hosts and (host := self._hosts.pop()).is_ours:
            super().close()
            hosting.release(host)

    # Collections

    def list_collections(self) -> list[str]:
        return self._database.names(self._db_name)

    def describe(self, name: str) -> Description | None:
        def open_files() -> None:
            if self._database.has(self._db_name, name):
                self._database.collection(self._db_name, name)

        # Through gRPC, an error about its files would lose its type.
        self._channel.call("DescribeCollection", open_files, self.timeout)
        return super().describe(name)

    def still_holds(self, described_at: float, *, alias: bool = False) -> bool:
        return self._host.guard.catalog_changed_at < described_at

    def drop(self, name: str) -> None:
        """Even a collection that is too damaged to open."""
        if name in self.list_collections():
            self._ask("DropCollection", self.milvus.drop_collection, name)

    def indexes(self, name: str, field: str = "") -> list[IndexInfo]:
        """Lite's own answer would count every row."""
        return [
            IndexInfo(
                field=spec.field_name,
                type=spec.index_type,
                metric=None if spec.metric_type == "NONE" else spec.metric_type,
                params=spec.build_params,
                name=spec.field_name,
            )
            for spec in list(self._database.collection(self._db_name, name)._index_specs.values())
            if field in ("", spec.field_name)
        ]

    def flush(self, name: str, *, wait: bool = True) -> None:
        super().flush(name, wait=wait)
        if wait:  # Lite indexes in the background, and until then scans
            self._database.collection(self._db_name, name)._wait_for_bg()

    # Rows

    def resolve(self, collection: Description, test: tree.Test | tree.Native) -> Filter:
        """Lite evaluates what we cannot, and the ids of its rows take that test's place."""
        if not isinstance(test, tree.Native):
            return test
        key, dialect = collection.key.name, self.capabilities.dialect
        with self._database.turn(self.timeout):
            self._rows(collection)
            lite = self._database.collection(self._db_name, collection.name)
            try:
                found = lite.query(Expression(test, collection, dialect).text, [key])
            except FilterError as error:
                raise InvalidInputError(f"{dialect.name} cannot use the filter: {error}") from None
        return one_of(key, [row[key] for row in found])

    def count(self, scope: Scope) -> int:
        return self._read("Query", scope, lambda rows: rows.count(scope))

    def scan(self, scope: Scope, fields: Sequence[str] = (), limit: int | None = None) -> Columns:
        return self._read("Query", scope, lambda rows: rows.scan(scope, fields, limit))

    def _lookup(self, scope: Scope, ids: Array, fields: Sequence[str]) -> Columns:
        names = scope.collection.with_key(fields)
        return self._read("Query", scope, lambda rows: rows.lookup(scope, ids, names))

    def search(self, scope: Scope, query: VectorQuery) -> Hits:
        return self._read("Search", scope, lambda rows: nearest.search(rows, scope, query))

    def put(self, collection: Description, columns: Columns, *, new: bool = False) -> None:
        # Lite's insert replaces a row whole, while its upsert keeps the old row's metadata.
        request = messages.write("Insert", collection, columns)
        self._write("Insert", collection, lambda: request)

    def delete(self, scope: Scope, ids: Array) -> None:
        collection, key = scope.collection, scope.collection.key.name

        def request() -> Any:
            chosen = ids
            if scope != Scope(collection):
                chosen = self._rows(collection).lookup(scope, ids, ())[key]
            filter = Expression(one_of(key, chosen.tolist()), collection, self.capabilities.dialect)
            return messages.delete(collection, filter.text)

        if len(ids):
            self._write("Delete", collection, request)

    def _read(self, verb: str, scope: Scope, read: Callable[[Rows], T]) -> T:
        return self.call(verb, scope.collection.name, lambda: read(self._rows(scope.collection)))

    def _rows(self, collection: Description) -> Rows:
        rows = self._database.rows(self._db_name, collection.name, self.timeout)
        _require_same(collection, rows.id)
        return rows

    def _write(self, verb: str, collection: Description, build: Callable[[], Any]) -> None:
        def send() -> None:
            with self._database.turn(self.timeout):
                _require_same(collection, self._database.id_of(self._db_name, collection.name))
                request = build()
                request.db_name = self._db_name
                checked(self._host.guard.serve(verb, request, None, self.timeout))

        self.call(verb, collection.name, send)


def _require_same(collection: Description, current_id: int) -> None:
    if collection.id and collection.id != current_id:
        raise StaleError("the collection was replaced during the call; try again")
