"""Regional search: several descriptors a query, and one score for each item of several rows."""

from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, spans
from manifold_milvus.errors import CollectionError, InvalidInputError, InvalidPointError
from manifold_milvus.progress import progress
from manifold_milvus.schema import objects
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.projection import Projection
from manifold_milvus.search.queries import Queries
from manifold_milvus.search.request import Request, Wanted
from manifold_milvus.search.results import SearchResults
from manifold_milvus.search.source import Corpus, RowSource
from manifold_milvus.spectral.graph import closeness
from manifold_milvus.spectral.index import SpectralIndex
from manifold_milvus.spectral.methods import Build
from manifold_milvus.spectral.ranking import keeping_places
from manifold_milvus.spectral.scores import FilteredScores, LowPass

# The items of this many of the best nodes are scored, for each hit and at the least.
_NODES_A_HIT, _FEWEST_NODES = 50, 2000


def search_items(corpus: Corpus, request: Request, data: Any, build: Build) -> SearchResults:
    """Each query is a stack of descriptors, and each hit's id an item."""
    options = build.index.settings.options
    if options.group_by is None:
        raise CollectionError(
            "regional search needs items: call build_spectral(group_by=...) first"
        )
    if isinstance(data, str) or not np.iterable(data):
        raise InvalidInputError("data is a list with a stack of descriptors for each query")
    stacks = [_prepared(corpus, number, query) for number, query in enumerate(data)]

    (part,) = corpus.parts(request._replace(projection=Projection(keys=options.item_keys)), 1)
    parts = []
    with progress("searching", len(stacks), "queries") as advance:
        for points in stacks:
            parts.append(
                _best_items(build, Queries(part.open_rows(), points), request.wanted.limit)
            )
            advance(1)
    found = Neighbours.join(parts)
    if set(map(type, found.ids)) <= {int}:
        found = found._replace(ids=found.ids.astype(np.int64))
    return SearchResults(found, has_distances=False)


def _best_items(build: Build, queries: Queries, limit: int) -> Neighbours:
    """An item that the build does not know keeps its place among those with the nearest rows."""
    index, rows, ranking = build.index, queries.rows, build.rankings["fsr"]
    nearest = queries.nearest(ranking.plain(ranking.n_seeds, rows))
    seeds = ranking.lists(rows, nearest)
    plain, more_geodesics = _nearest_items(index, queries, nearest, limit)

    low_pass = LowPass.with_hops(index, [index.settings.alpha])
    y = seeds.nodes.reshape(1, -1), closeness(seeds.distances).reshape(1, -1)
    pooled = _pooled(index, FilteredScores(index, low_pass, *y), plain, limit)
    names = list(dict.fromkeys([*plain, *_present(index, rows, pooled, limit)]))

    scores = np.array([[pooled.get(name, -np.inf) for name in names]])
    order, scores = keeping_places(np.argsort(-scores, kind="stable"), scores, scores == -np.inf)
    best = [names[place] for place in order[0, :limit]]
    # Where there are tenants, an item is (tenant, name).
    ids = objects([name[1] if isinstance(name, tuple) else name for name in best])
    n_geodesics = seeds.n_geodesics.sum(keepdims=True) + more_geodesics
    found = Neighbours.unmeasured(ids, np.array([len(ids)]))
    return found._replace(scores=scores[0, :limit], n_geodesics=n_geodesics)


def _nearest_items(
    index: SpectralIndex, queries: Queries, seeds: Neighbours, limit: int
) -> tuple[list[Any], int]:
    """The ``limit`` items that come nearest to any descriptor, and the further geodesics taken."""
    distances = _item_distances(index, queries.rows, seeds, limit)
    radius = max(distances.values()) if len(distances) == limit else np.inf

    # Only a descriptor whose seeds all lie within that radius can have more rows there.
    is_beyond = (seeds.table(seeds.distances, 0) > radius).any(axis=1)
    if is_beyond.all():
        return list(distances), 0
    wanted = Wanted(limit, radius, group_by=index.settings.options.group_by)
    more = queries.take(np.flatnonzero(~is_beyond)).nearest(wanted)
    distances = _item_distances(index, queries.rows, Neighbours.join([seeds, more]), limit)
    return list(distances), int(more.n_geodesics.sum())


def _item_distances(
    index: SpectralIndex, rows: RowSource, found: Neighbours, limit: int
) -> dict[Any, float]:
    """The ``limit`` nearest items among some hits, nearest first."""
    order = np.argsort(found.distances, kind="stable")
    distances: dict[Any, float] = {}
    for page in spans(len(order), _NODES_A_HIT * limit):
        items = _items_of(index, rows, found.ids[order[page]])
        for item, distance in zip(items, found.distances[order[page]].tolist(), strict=True):
            if item is not None:
                distances.setdefault(item, distance)
            if len(distances) == limit:
                return distances
    return distances


def _pooled(
    index: SpectralIndex, scores: FilteredScores, plain: list[Any], limit: int
) -> dict[Any, float]:
    """The scores of the items on the best nodes, and of those in ``plain``, best first."""
    item_of_row, numbers = index.array("item_of_row"), index.item_numbers
    nodes, best = scores.top(max(_FEWEST_NODES, _NODES_A_HIT * limit))
    reached = item_of_row[index.rows_on(np.where(best > 0, nodes, -1))[1]]
    items = np.union1d(reached, [numbers[item] for item in plain if item in numbers]).astype(int)

    members = np.flatnonzero(np.isin(item_of_row, items))
    by_row = scores.at(index.array("node_of_row")[members][None])[0]
    totals = np.bincount(item_of_row[members], by_row * index.array("item_weights")[members])
    items = items[np.argsort(-totals[items], kind="stable")]
    return {index.items[item]: float(totals[item]) for item in items}


def _present(
    index: SpectralIndex, rows: RowSource, items: dict[Any, float], limit: int
) -> list[Any]:
    """The first ``limit`` or more of some items that still have a row which passes the filter."""
    names, item_of_row = list(items), index.array("item_of_row")

    def items_among(members: Array) -> set[Any]:
        slots = rows.slots(index.ids[members])
        slots = slots[slots >= 0]
        return set(_items_of(index, rows, slots[rows.exist(slots)]))

    def members_of(some: list[Any]) -> Array:
        return np.flatnonzero(np.isin(item_of_row, [index.item_numbers[name] for name in some]))

    present: list[Any] = []
    for page in spans(len(names), max(2 * limit, len(names) // 16)):
        # One row of each settles most items.
        members = members_of(names[page])
        found = items_among(members[np.unique(item_of_row[members], return_index=True)[1]])
        found |= items_among(members_of([name for name in names[page] if name not in found]))
        present += [name for name in names[page] if name in found]
        if len(present) >= limit:
            break
    return present


def _items_of(index: SpectralIndex, rows: RowSource, slots: Array) -> list[Any]:
    return [index.settings.options.item_of(entity or {}) for entity in rows.entities(slots)]


def _prepared(corpus: Corpus, number: int, query: Any) -> Array:
    try:
        points = corpus.manifold.prepare(query)
    except InvalidPointError as error:
        raise InvalidPointError(error.index, f"of query {number} {error.problem}") from None
    if not len(points):
        raise InvalidInputError(f"query {number} has no descriptors")
    return points
