"""Verbs that read rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from manifold_milvus import deadlines
from manifold_milvus.arrays import Array
from manifold_milvus.client.base import Connected, scope_of
from manifold_milvus.client.iterators import Pages, RowPager, checked_limit
from manifold_milvus.engine import Scope
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.batch import reusable
from manifold_milvus.search.ids import ID, as_ids
from manifold_milvus.search.projection import COUNT, Projection, Record, as_names
from manifold_milvus.search.request import UNLIMITED, whole_number
from manifold_milvus.store.collection import Collection
from manifold_milvus.telemetry import observed


class ReadingVerbs(Connected):
    def get(
        self,
        collection_name: str,
        ids: Any,
        output_fields: Sequence[str] | None = None,
        *,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> list[dict[str, Any]]:
        """The rows that exist with one id or a list of them, in that order, as ``query`` gives."""
        if ids is None:
            raise InvalidInputError("get needs ids; query reads rows without them")
        return self.query(
            collection_name,
            output_fields=output_fields,
            ids=ids,
            partition_names=partition_names,
            consistency_level=consistency_level,
            timeout=timeout,
        )

    @observed
    def query(
        self,
        collection_name: str,
        filter: str = "",
        output_fields: Sequence[str] | None = None,
        *,
        ids: Any = None,
        limit: int | None = None,
        offset: int = 0,
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> list[dict[str, Any]]:
        """The rows that pass ``filter``, in ascending order of id, however many they are.

        Each is a dict with its id, point and metadata, or with ``output_fields``.

        Parameters
        ----------
        ids : int, str, or a list of them, optional
            Read only these, in this order.
        limit : int, optional
            How many rows. By default, and with -1, all.
        offset : int, default 0
            How many to pass over first.
        """
        ids, fields = reusable(ids), as_names("output_fields", output_fields)
        scope = scope_of(filter, filter_params, partition_names)
        return self.catalog.read(
            collection_name,
            lambda c: _query(c, scope(c), ids, fields, offset, limit),
            timeout,
            consistency_level,
        )

    def query_iterator(
        self,
        collection_name: str,
        batch_size: int = 1000,
        limit: int | None = None,
        filter: str = "",
        output_fields: Sequence[str] | None = None,
        *,
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> Pages[list[dict[str, Any]]]:
        """The rows that ``query`` would give now, in lists of ``batch_size``.

        Each row is read when its turn comes, and left out if it has gone or passes no longer.
        """
        scope = scope_of(filter, filter_params, partition_names)
        size, most = whole_number("batch_size", batch_size), checked_limit(limit)
        projection = Projection.of(as_names("output_fields", output_fields) or ["*"])
        collection, ids = self.catalog.read(
            collection_name, lambda c: (c, c.ids(scope(c), most)), timeout, consistency_level
        )

        def read(page: Array) -> list[dict[str, Any]]:
            return collection.reopened().run(lambda c: _records(c, scope(c), page, projection))

        return Pages(RowPager(ids, size, read))

    @observed
    def count(
        self,
        collection_name: str,
        filter: str = "",
        *,
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> int:
        """How many rows pass a filter."""
        scope = scope_of(filter, filter_params, partition_names)
        return self.catalog.read(
            collection_name, lambda c: c.count(scope(c)), timeout, consistency_level
        )


def _query(
    collection: Collection,
    scope: Scope,
    ids: Any,
    output_fields: Sequence[str],
    offset: int = 0,
    limit: int | None = None,
) -> list[Record]:
    """Rows in the order of ``ids``, or else in ascending order of id."""
    start = whole_number("offset", offset, least=0)
    most = checked_limit(limit)
    stop = None if most == UNLIMITED else start + most
    if COUNT in output_fields:
        if len(output_fields) > 1 or ids is not None or start or stop is not None:
            raise InvalidInputError("count(*) takes a filter alone; leave the other arguments out")
        return [{COUNT: collection.count(scope)}]
    projection = Projection.of(output_fields or ["*"])
    if ids is not None:
        wanted = dict.fromkeys(as_ids(ids, collection.spec.id_type).tolist())
        return _records(collection, scope, collection.as_ids(wanted), projection)[start:stop]
    if stop is None and (rows := collection.scan_if_small(scope, projection)):
        return collection.records(rows, projection)[start:]
    matching = collection.ids(scope, stop)[start:stop]
    if projection.keys != (ID,) or collection.layout.names(projection):
        return _records(collection, scope, matching, projection)
    return [{ID: id_} for id_ in matching.tolist()]


def _records(
    collection: Collection, scope: Scope, ids: Array, projection: Projection
) -> list[Record]:
    records = []
    for page in collection.pages(projection, scope, ids=ids):
        deadlines.check()
        records += collection.records(page, projection)
    return records
