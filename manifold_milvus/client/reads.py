"""Searching and reading a collection."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from manifold_milvus.arrays import Array, positions, spans
from manifold_milvus.client import geodesic, spectral
from manifold_milvus.client.request import SearchRequest
from manifold_milvus.engine import Scope
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.kernels.threads import map_in_threads
from manifold_milvus.progress import progress
from manifold_milvus.schema import Columns, joined, take
from manifold_milvus.search.ids import ID, POINT, as_ids
from manifold_milvus.search.neighbours import Neighbours, as_table
from manifold_milvus.search.projection import COUNT, Projection
from manifold_milvus.search.proof import CertifiedSearch, query_batches
from manifold_milvus.search.results import SearchResults
from manifold_milvus.search.source import UNLIMITED, Request, whole_number
from manifold_milvus.spectral.ranking import Ranker
from manifold_milvus.spectral.scores import METHODS
from manifold_milvus.store.collection import Collection, Record
from manifold_milvus.store.rows import StoredRows

_REPEATS = 3
# Parts of a batch go at once, so that the server searches for one while we measure for another.
_PART_QUERIES, _PARTS_AT_ONCE = 128, 3
# Small points are measured so quickly that only large parts repay their requests.
_SMALL_POINT, _PART_OF_SMALL_POINTS = 64, 512


class _Answer(NamedTuple):
    """The hits of some of the queries, and an entity for each if fields were asked for."""

    queries: Array
    hits: Neighbours
    entities: list[Record]


def search(collection: Collection, request: SearchRequest) -> SearchResults:
    if request.rerank not in ("geodesic", *METHODS):
        raise InvalidInputError(
            f"rerank must be one of {('geodesic', *METHODS)}, not {request.rerank!r}"
        )
    efforts, projection = collection.index.efforts(request.search_params), request.projection
    live = spectral.following(collection) if request.rerank in METHODS else None
    points, own = request.queries(collection)

    def answer(scope: Scope, queries: Array, repeats: int = _REPEATS) -> list[_Answer]:
        left_out, rows = None if own is None else own[queries], None
        seen: list[Columns] = []
        if live:
            corpus = spectral.StoredCorpus(
                collection, scope, spectral.tenant_key(live), projection, efforts
            )
            found, seen = (
                Ranker(live, corpus, request.rerank).rank(
                    points[queries], request.wanted, left_out
                ),
                corpus.seen,
            )
        else:
            rows = StoredRows(collection, scope, efforts, request.group_by)
            found = geodesic.nearest(rows, points[queries], request.wanted, left_out)
        found = found.after(request.wanted.offset)
        if not projection:
            return [_Answer(queries, found, [])]
        fields = _fields(collection, scope, found.ids, projection, seen)
        fields = take(fields, rows.are_unchanged(fields)) if rows else fields
        present, later = positions(fields[ID], found.ids) >= 0, []
        if repeats and not present.all():
            # These queries had a hit that was rewritten or deleted before its fields were read.
            again = np.isin(np.arange(len(queries)), found.queries[~present])
            later = answer(scope, queries[again], repeats - 1)
            found, queries = found.take(np.flatnonzero(~again)), queries[~again]
        else:
            found = found.keep(present)
        return [
            _Answer(queries, found, _entities(collection, fields, found.ids, projection)),
            *later,
        ]

    with progress("searching", len(points), "queries") as advance:

        def answer_part(part: tuple[Scope, Array]) -> list[_Answer]:
            answers = answer(*part)
            advance(len(part[1]))
            return answers

        at_once = _PARTS_AT_ONCE if collection.engine.capabilities.shared else 1
        parts = map_in_threads(answer_part, _parts(collection, request, points), at_once)
    found, entities = _in_order([answer for part in parts for answer in part])
    return SearchResults(found, entities, "score" if live else "distance")


def _parts(
    collection: Collection, request: SearchRequest, points: Array
) -> Iterator[tuple[Scope, Array]]:
    is_split = collection.engine.capabilities.shared and request.wanted.limit <= 1000
    step = _PART_OF_SMALL_POINTS if points[:1].size <= _SMALL_POINT else _PART_QUERIES
    for scope, queries in request.scopes(collection, len(points)):
        for batch in query_batches(len(queries), points[:1].size):
            size = batch.stop - batch.start
            count = min(-(-size // step), 2 * _PARTS_AT_ONCE) if is_split else 1
            for part in spans(size, -(-size // count)):
                yield scope, queries[batch][part]


def _in_order(answers: list[_Answer]) -> tuple[Neighbours, list[Record]]:
    found = Neighbours.join([answer.hits for answer in answers])
    entities = [entity for answer in answers for entity in answer.entities]
    if len(answers) < 2:
        return found, entities
    order = np.argsort(np.concatenate([answer.queries for answer in answers]))
    places = found.with_ids(np.arange(len(found.ids))).take(order)
    return places.with_ids(found.ids[places.ids]), entities and [
        entities[place] for place in places.ids
    ]


def _fields(
    collection: Collection,
    scope: Scope,
    ids: Array,
    projection: Projection,
    seen: Sequence[Columns] = (),
) -> Columns:
    # Without stamps, only its point shows that a row has changed.
    wanted = Projection(projection.point or not collection.stamp_fields, projection.keys)
    rows, ids = joined([*reversed(seen), collection.fetch(ids[:0], wanted, scope)]), np.unique(ids)
    places = positions(rows[ID], ids)
    return joined(
        [take(rows, places[places >= 0]), collection.fetch(ids[places < 0], wanted, scope)]
    )


def _entities(
    collection: Collection, fields: Columns, ids: Array, projection: Projection
) -> list[Record]:
    """Each is a copy, since one row may be a hit of several queries."""
    places, layout = positions(fields[ID], ids).tolist(), collection.layout
    metadata = layout.metadata(fields, projection)
    entities = [projection.select(metadata[place]) for place in places]
    if projection.point:
        points = layout.points(fields)
        for entity, place in zip(entities, places, strict=True):
            entity.setdefault(POINT, deepcopy(collection.manifold.present(points[place])))
    return entities


def rerank(
    collection: Collection,
    scope: Scope,
    data: Any,
    candidates: Any,
    by: str,
    limit: int | None,
    projection: Projection,
) -> SearchResults:
    if by not in ("geodesic", *METHODS):
        raise InvalidInputError(f"by must be one of {('geodesic', *METHODS)}, not {by!r}")
    most = UNLIMITED if limit is None else whole_number("limit", limit)
    live = spectral.following(collection) if by in METHODS else None
    points = collection.manifold.prepare_queries(data)
    lists = _candidate_lists(collection, candidates, len(points))
    for repeats in reversed(range(_REPEATS + 1)):
        rows = StoredRows(collection, scope)
        queries = np.repeat(np.arange(len(lists)), [len(ids) for ids in lists])
        slots = as_table(
            queries, rows.slots(np.concatenate([collection.as_ids(()), *lists])), len(lists)
        )
        found = CertifiedSearch(collection.adapter, rows, points, Request(UNLIMITED)).rerank(slots)
        fields = _fields(
            collection, scope, found.ids[: len(found.ids) * bool(projection)], projection
        )
        fields = take(fields, rows.are_unchanged(fields))
        present = positions(fields[ID], found.ids) >= 0 if projection else found.values >= 0
        if present.all() or not repeats:
            break
    found = found.keep(present)
    scores = -found.values
    if live and len(found.ids):
        scores = Ranker(
            live, spectral.StoredCorpus(collection, scope, spectral.tenant_key(live)), by
        ).score(points, found)
    order = np.lexsort((-scores, found.queries))[found.ranks < most]
    found = found.keep(found.ranks < most)._replace(
        ids=found.ids[order], values=found.values[order]
    )
    entities = _entities(collection, fields, found.ids, projection) if projection else None
    return SearchResults(found, entities, scores=scores[order])


def _candidate_lists(collection: Collection, candidates: Any, count: int) -> list[Array]:
    """From a list of ids for each query, pymilvus's hits, or for one query a flat list."""
    if isinstance(candidates, str) or not np.iterable(candidates):
        raise InvalidInputError("candidate_ids is a list of ids for each query")
    lists = list(candidates)
    is_flat = not lists or isinstance(lists[0], str | Mapping) or not np.iterable(lists[0])
    if count == 1 and is_flat:
        lists = [lists]
    if len(lists) != count:
        raise InvalidInputError(f"there are {len(lists)} lists of candidates for {count} queries")

    def ids_of(hits: Any) -> Array:
        if isinstance(hits, str) or not np.iterable(hits):
            raise InvalidInputError(
                f"candidate_ids is a list of ids for each query, not {hits!r:.60}"
            )
        key = collection.description.key.name
        ids = [hit.get(key, hit.get(ID)) if hasattr(hit, "get") else hit for hit in hits]
        return np.unique(as_ids(ids, collection.spec.id_type))

    return list(map(ids_of, lists))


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
