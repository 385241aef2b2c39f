"""The one way from a request to its results, for a collection and for a snapshot.

The corpus splits the queries into parts and opens rows for each. A ranking finds each part's hits
among those rows, and the rows then give the hits their ids and fields.
"""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any, Protocol

import numpy as np

from manifold_milvus import deadlines
from manifold_milvus.arrays import BLOCK_NUMBERS, Array, spans
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.progress import progress
from manifold_milvus.schema import objects
from manifold_milvus.search.groups import best_of_groups
from manifold_milvus.search.ids import listed
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.queries import Queries
from manifold_milvus.search.request import UNLIMITED, Request, Wanted
from manifold_milvus.search.results import SearchResults
from manifold_milvus.search.source import Corpus, Part, RowSource, require_group_key
from manifold_milvus.threads import map_in_threads

# So many queries share a round trip, unless their points are too large for a block.
_LARGEST_BATCH = 4096
# How often a query is repeated whose hit changed before its fields were read.
_REPEATS = 2

# From some rows and the numbers of some queries to their hits, with slots for ids.
Find = Callable[[RowSource, Array], Neighbours]


class Ranking(Protocol):
    """What ``rerank=`` names. Its hits have slots for ids."""

    # Whether ``reorder`` needs the query points.
    needs_queries: bool

    def most_queries(self, wanted: Wanted) -> int:
        """How many it takes at a time, within bounded memory."""

    def best(self, queries: Queries, wanted: Wanted) -> Neighbours:
        """The best of all rows."""

    def reorder(
        self, given: Neighbours, rows: RowSource, points: Array | None, wanted: Wanted
    ) -> Neighbours:
        """Candidates that came from elsewhere, in their new order and with scores."""


class Geodesic:
    needs_queries = True

    def most_queries(self, wanted: Wanted) -> int:
        return UNLIMITED

    def best(self, queries: Queries, wanted: Wanted) -> Neighbours:
        return queries.nearest(wanted)

    def reorder(
        self, given: Neighbours, rows: RowSource, points: Array | None, wanted: Wanted
    ) -> Neighbours:
        id_ranks = np.unique(rows.ids(given.ids), return_inverse=True)[1]
        found = given.hits(np.lexsort((id_ranks, given.distances, given.queries)), given.counts)
        return best_of_groups(found._replace(scores=-found.distances), rows, wanted.group_by)


GEODESIC = Geodesic()


def search(
    corpus: Corpus, request: Request, data: Any, ids: Any = None, ranking: Ranking = GEODESIC
) -> SearchResults:
    """The queries are either the points ``data``, or the rows with ``ids``."""
    if (data is None) == (ids is None):
        raise InvalidInputError("pass either query points or the ids of stored rows")
    if ids is None:
        points = corpus.manifold.prepare_queries(data)
    else:
        ids = corpus.as_ids(ids)
        points = corpus.points_of(ids)
    return _results(corpus, request, neighbours(corpus, request, points, ids, ranking))


def neighbours(
    corpus: Corpus,
    request: Request,
    points: Array,
    own_ids: Array | None = None,
    ranking: Ranking = GEODESIC,
) -> Neighbours:
    """As ``search``, from canonical points to arrays. ``own_ids`` has a row to ignore for each."""

    def find(rows: RowSource, numbers: Array) -> Neighbours:
        some = points if len(numbers) == len(points) else points[numbers]
        left_out = None if own_ids is None else rows.slots(own_ids[numbers])
        return ranking.best(Queries(rows, some, left_out), request.wanted)

    return _run(corpus, request, len(points), ranking, find)


def rerank(
    corpus: Corpus, request: Request, data: Any, candidates: Any, ranking: Ranking
) -> SearchResults:
    """Order lists of ``candidates``, without those that are not stored or fail the filter."""
    if data is None and ranking.needs_queries:
        raise InvalidInputError("this ranking needs the queries; only a spectral one does without")
    points = None if data is None else corpus.manifold.prepare_queries(data)
    lists = _candidate_lists(corpus, candidates)
    if points is not None and len(lists) != len(points):
        raise InvalidInputError(
            f"there are {len(lists)} lists of candidates for {len(points)} queries"
        )
    found = reordered(corpus, request, points, lists, ranking)
    return _results(corpus, request, found, has_distances=points is not None)


def reordered(
    corpus: Corpus, request: Request, points: Array | None, lists: list[Array], ranking: Ranking
) -> Neighbours:
    """As ``rerank``, from canonical points and arrays of distinct ids to arrays."""

    def find(rows: RowSource, numbers: Array) -> Neighbours:
        ids = [lists[number] for number in numbers]
        counts = np.fromiter(map(len, ids), int)
        given = Neighbours.unmeasured(rows.slots(np.concatenate(ids)), counts)
        given = given.keep(given.ids >= 0)
        if points is not None:
            given = Queries(rows, points[numbers]).measured(given)
            return ranking.reorder(given, rows, points[numbers], request.wanted)
        is_there = np.zeros(len(given.ids), bool)
        for group in rows.points(given.ids):
            is_there[group.places] = True
        return ranking.reorder(given.keep(is_there), rows, None, request.wanted)

    return _run(corpus, request, len(lists), ranking, find)


def _results(
    corpus: Corpus, request: Request, found: Neighbours, *, has_distances: bool = True
) -> SearchResults:
    results = SearchResults(found, has_distances=has_distances)
    if key := request.wanted.group_by:
        groups = (hit["entity"].get(key) for hits in results for hit in hits)
        if any(results) and all(group is None for group in groups):
            require_group_key(corpus, key)
    return results


def _run(corpus: Corpus, request: Request, count: int, ranking: Ranking, find: Find) -> Neighbours:
    points_a_block = BLOCK_NUMBERS // prod(corpus.manifold.point_shape)
    most = min(_LARGEST_BATCH, points_a_block, ranking.most_queries(request.wanted))
    parts = [
        Part(part.queries[span], part.open_rows)
        for part in corpus.parts(request, count)
        for span in spans(len(part.queries), most)
    ]
    if len(parts) == 1:
        return _answer(parts[0].open_rows(), parts[0].queries, request, find, _REPEATS)
    with progress("searching", count, "queries") as advance:

        def answer(part: Part) -> tuple[Array, Neighbours]:
            found = _answer(part.open_rows(), part.queries, request, find, _REPEATS)
            advance(len(part.queries))
            return part.queries, found

        return Neighbours.in_order(map_in_threads(answer, parts, corpus.parts_at_once))


def _answer(
    rows: RowSource, queries: Array, request: Request, find: Find, repeats: int
) -> Neighbours:
    """The hits of some queries, with their ids and fields."""
    deadlines.check()
    wanted, found = request.wanted, find(rows, queries)
    if wanted.offset or found.scores is not None:
        found = found.between(wanted.offset, wanted.limit)
    slots = found.ids
    found = found._replace(ids=rows.ids(slots))
    if not request.projection:
        return found

    entities = rows.entities(slots)
    found = found._replace(entities=objects(entities))
    if None not in entities:
        return found

    # A row has changed since it was measured, or has two copies, so its fields belong to no hit.
    is_lost = np.array([entity is None for entity in entities])
    has_lost = np.isin(np.arange(len(queries)), found.queries[is_lost])
    if not repeats:
        return found.keep(~is_lost)._replace(certified=found.certified & ~has_lost)
    kept, again = np.flatnonzero(~has_lost), np.flatnonzero(has_lost)
    repeated = _answer(rows.read_whole(), queries[again], request, find, repeats - 1)
    return Neighbours.in_order([(kept, found.take(kept)), (again, repeated)])


def _candidate_lists(corpus: Corpus, candidates: Any) -> list[Array]:
    """From a list of ids or hits for each query, or for one query a flat list."""
    lists = _as_list(candidates)
    is_flat = not lists or isinstance(lists[0], str | Mapping) or not np.iterable(lists[0])
    checked = [corpus.as_ids(_as_list(hits)) for hits in ([lists] if is_flat else lists)]
    return [ids[np.sort(np.unique(ids, return_index=True)[1])] for ids in checked]


def _as_list(given: Any) -> list[Any]:
    if isinstance(given, str | Mapping) or not np.iterable(given):
        raise InvalidInputError(
            f"candidate_ids holds a list of ids for each query, best first, not {given!r:.60}"
        )
    return listed(given)
