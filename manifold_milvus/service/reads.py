"""Searching and reading a collection."""

from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, Id
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.progress import progress
from manifold_milvus.records.ids import ID, POINT, as_ids
from manifold_milvus.records.projection import Projection
from manifold_milvus.search.certified import query_batches
from manifold_milvus.search.leaders import Neighbours
from manifold_milvus.search.results import SearchResults
from manifold_milvus.search.snapshot import Snapshot
from manifold_milvus.search.source import whole_number
from manifold_milvus.service import geodesic
from manifold_milvus.service.request import SearchRequest
from manifold_milvus.service.spectral.search import METHODS, RowRanker
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.table import Table

Record = dict[str, Any]
# Ranks one batch: the table, canonical queries, and the id that each leaves out.
Ranker = Callable[[Table, Array, Array | None], Neighbours]

_REPEATS = 3


def _ranker(collection: Collection, request: SearchRequest) -> Ranker:
    if request.rerank in METHODS:
        return RowRanker(collection, request.rerank, request.goal)
    if request.rerank != "geodesic":
        raise InvalidInputError(
            f"rerank must be one of {('geodesic', *METHODS)}, not {request.rerank!r}"
        )
    return lambda table, queries, own: geodesic.nearest(
        collection, table, queries, request.goal, own, request.search_params
    )


def search(collection: Collection, request: SearchRequest) -> SearchResults:
    rank = _ranker(collection, request)
    queries, own = request.queries(collection)
    records: dict[Id, Record] = {}
    parts, order = [], [np.empty(0, int)]

    def answer(table: Table, members: Array, repeats: int = _REPEATS) -> None:
        found = rank(table, queries[members], None if own is None else own[members])
        if request.projection:
            new = list(set(found.ids.tolist()) - records.keys())
            records.update((row[ID], row) for row in collection.records(new, request.projection))
            present = np.array([id_ in records for id_ in found.ids.tolist()], bool)
            if repeats and not present.all():
                # These queries had a hit that was deleted before its fields could be read.
                again = np.isin(np.arange(len(members)), found.owners[~present])
                answer(table, members[again], repeats - 1)
                found, members = found.take(np.flatnonzero(~again)), members[~again]
            else:
                found = found.keep(present)
        parts.append(found)
        order.append(members)

    with progress("searching", len(queries), "queries") as advance:
        for table, members in request.tables(collection, len(queries)):
            for batch in query_batches(len(members), queries[:1].size):
                answer(table, members[batch])
                advance(batch.stop - batch.start)
    found = Neighbours.join(parts).take(np.argsort(np.concatenate(order)))
    entities = None
    if request.projection:
        entities = [_entity(records[id_], request.projection) for id_ in found.ids.tolist()]
    return SearchResults(found, entities, "score" if request.rerank in METHODS else "distance")


def _entity(record: Record, projection: Projection) -> Record:
    entity = projection.select({key: record[key] for key in record if key not in (ID, POINT)})
    return entity | {POINT: record[POINT].copy()} if projection.point else entity


def query(
    collection: Collection,
    table: Table,
    ids: Any,
    output_fields: Sequence[str] | None,
    offset: int = 0,
    limit: int | None = None,
) -> list[Record]:
    """Rows in the order of ``ids``, or else in ascending order of id."""
    if output_fields == ["count(*)"] and ids is None:
        return [{"count(*)": collection.count(table)}]
    projection = Projection.of(output_fields or ["*"])
    start = whole_number("offset", offset, least=0)
    stop = None if limit is None else start + whole_number("limit", limit, least=0)
    if ids is not None:
        wanted = list(dict.fromkeys(as_ids(ids, collection.spec.id_type).tolist()))
        return collection.records(wanted, projection, table)[start:stop]
    matching = list(islice(chain.from_iterable(collection.id_pages(table)), start, stop))
    return collection.records(matching, projection) if projection else [{ID: i} for i in matching]


def read_all(
    collection: Collection, table: Table, projection: Projection
) -> tuple[Array, Array, list[Record]]:
    """Every point of a table, with its id and the wanted metadata."""
    manifold = collection.manifold
    points, ids = [manifold.validate([])], [collection.ids([])]
    metadata: list[Record] = []
    with progress("reading", collection.count(table)) as advance:
        for rows in collection.pages(Projection(True, projection.keys), table):
            batch = collection.batch(rows)
            points.append(batch.points)
            ids.append(batch.ids)
            if projection.metadata:
                metadata += map(projection.select, batch.metadata)
            advance(len(rows))
    return np.concatenate(points), np.concatenate(ids), metadata


def snapshot(collection: Collection, table: Table) -> Snapshot:
    return Snapshot(collection.adapter, *read_all(collection, table, Projection(keys=None)))
