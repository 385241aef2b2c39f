"""Searching and reading a collection."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, positions
from manifold_milvus.engine import Scope, take
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.progress import progress
from manifold_milvus.records.batch import Batch
from manifold_milvus.records.ids import ID, POINT, as_ids
from manifold_milvus.records.projection import COUNT, Projection
from manifold_milvus.search.certified import query_batches
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.results import SearchResults
from manifold_milvus.search.source import whole_number
from manifold_milvus.service import geodesic
from manifold_milvus.service.request import SearchRequest
from manifold_milvus.service.spectral.search import METHODS, RowRanker
from manifold_milvus.store.candidates import StoredRows
from manifold_milvus.store.collection import Collection, Record

# Ranks one batch: the rows, canonical queries, and the id that each leaves out.
Ranker = Callable[[StoredRows, Array, Array | None], Neighbours]

_REPEATS = 3


def _ranker(collection: Collection, request: SearchRequest) -> Ranker:
    if request.rerank == "geodesic":
        return lambda rows, queries, own: geodesic.nearest(rows, queries, request.goal, own)
    if request.rerank not in METHODS:
        raise InvalidInputError(
            f"rerank must be one of {('geodesic', *METHODS)}, not {request.rerank!r}"
        )
    if request.search_params or request.group_by:
        option = "search_params" if request.search_params else "group_by_field"
        raise InvalidInputError(f"{option} is for geodesic search; leave it or rerank out")
    return RowRanker(collection, request.rerank, request.goal)


def search(collection: Collection, request: SearchRequest) -> SearchResults:
    rank, projection = _ranker(collection, request), request.projection
    efforts = collection.index.efforts(request.search_params)
    queries, own = request.queries(collection)
    # With fields, the hits' ids are replaced by their places in ``records`` until the end.
    records: list[Record] = []
    parts, order = [], [np.empty(0, int)]

    def answer(scope: Scope, members: Array, repeats: int = _REPEATS) -> None:
        rows = StoredRows(collection, scope, efforts, request.group_by)
        found = rank(rows, queries[members], None if own is None else own[members])
        found = found.after(request.goal.offset)
        if projection:
            # Without stamps, only its point shows that a row has changed.
            wanted = Projection(projection.point or not collection.stamp_fields, projection.keys)
            fields = collection.fetch(np.unique(found.ids), wanted, scope)
            fields = take(fields, rows.are_unchanged(fields))
            places = positions(fields[ID], found.ids)
            present, found = places >= 0, found.with_ids(places + len(records))
            records.extend(collection.records(fields, projection))
            if repeats and not present.all():
                # These queries had a hit that was rewritten or deleted before its fields were read.
                again = np.isin(np.arange(len(members)), found.queries[~present])
                answer(scope, members[again], repeats - 1)
                found, members = found.take(np.flatnonzero(~again)), members[~again]
            else:
                found = found.keep(present)
        parts.append(found)
        order.append(members)

    with progress("searching", len(queries), "queries") as advance:
        for scope, members in request.scopes(collection, len(queries)):
            for batch in query_batches(len(members), queries[:1].size):
                answer(scope, members[batch])
                advance(batch.stop - batch.start)
    found = Neighbours.join(parts)
    if len(parts) > 1:
        found = found.take(np.argsort(np.concatenate(order)))
    entities = None
    if projection:
        hits = [records[place] for place in found.ids.tolist()]
        found = found.with_ids(collection.as_ids(hit[ID] for hit in hits))
        entities = [_entity(hit, projection) for hit in hits]
    return SearchResults(found, entities, "score" if request.rerank in METHODS else "distance")


def _entity(record: Record, projection: Projection) -> Record:
    entity = projection.select({key: record[key] for key in record if key not in (ID, POINT)})
    return entity | {POINT: deepcopy(record[POINT])} if projection.point else entity


def query(
    collection: Collection,
    scope: Scope,
    ids: Any,
    output_fields: Sequence[str],
    offset: int = 0,
    limit: int | None = None,
) -> list[Record]:
    """Rows in the order of ``ids``, or else in ascending order of id."""
    start = whole_number("offset", offset, least=0)
    stop = None if limit is None else start + whole_number("limit", limit, least=0)
    if COUNT in output_fields:
        if len(output_fields) > 1 or ids is not None or start or stop is not None:
            raise InvalidInputError("count(*) takes a filter alone; leave the other arguments out")
        return [{COUNT: collection.count(scope)}]
    projection = Projection.of(output_fields or ["*"])
    if ids is not None:
        wanted = dict.fromkeys(as_ids(ids, collection.spec.id_type).tolist())
        return records(collection, scope, collection.as_ids(wanted), projection)[start:stop]
    matching = collection.ids(scope, stop)[start:stop]
    if not projection:
        return [{ID: id_} for id_ in matching.tolist()]
    return records(collection, scope, matching, projection)


def records(
    collection: Collection, scope: Scope, ids: Array, projection: Projection
) -> list[Record]:
    pages = collection.pages(projection, scope, ids=ids)
    return [record for page in pages for record in collection.records(page, projection)]


def read_all(
    collection: Collection, scope: Scope, projection: Projection, ids: Array | None = None
) -> Batch:
    """Every point of a scope, or those with ``ids``, each with its id and the wanted metadata."""
    ids = collection.ids(scope) if ids is None else ids
    parts = [Batch(collection.manifold.validate([]), ids[:0], [])]
    nothing: Record = {}
    with progress("reading", len(ids)) as advance:
        for page in collection.pages(Projection(True, projection.keys), scope, ids=ids):
            batch = collection.layout.batch(page)
            metadata = [projection.select(row) or nothing for row in batch.metadata]
            parts.append(Batch(batch.points, batch.ids, metadata))
            advance(len(batch))
    return Batch.join(parts)
