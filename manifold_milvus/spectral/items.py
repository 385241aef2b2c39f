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
from manifold_milvus.spectral.pooling import pooling_weights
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
            parts.append(_best_items(build, Queries(part.open_rows(), points), request))
            advance(1)
    found = Neighbours.join(parts)
    if set(map(type, found.ids)) <= {int}:
        found = found._replace(ids=found.ids.astype(np.int64))
    return SearchResults(found, has_distances=False)


def _best_items(build: Build, queries: Queries, request: Request) -> Neighbours:
    """An item that the build does not know keeps its place among those with the nearest rows."""
    index, rows, ranking = build.index, queries.rows, build.fsr
    limit = request.wanted.limit
    nearest = queries.nearest(ranking.plain(ranking.n_seeds, rows))
    seeds = ranking.lists(rows, nearest)
    plain, more_geodesics = _nearest_items(index, queries, nearest, limit)

    low_pass = LowPass.with_hops(index, [index.settings.alpha])
    y = seeds.nodes.reshape(1, -1), closeness(seeds.distances).reshape(1, -1)
    pooled = _pooled(index, rows, FilteredScores(index, low_pass, *y), plain, request)
    names = list(dict.fromkeys([*plain, *pooled]))

    scores = np.array([[pooled.get(name, -np.inf) for name in names]])
    order, scores = keeping_places(np.argsort(-scores, kind="stable"), scores, scores == -np.inf)
    best = [names[place] for place in order[0, :limit]]
    ids, entities = objects(best), None
    if key := index.settings.options.partition_by:  # an item is then (tenant, name)
        ids = objects([name for _, name in best])
        entities = objects([{key: tenant} for tenant, _ in best])
    n_geodesics = seeds.n_geodesics.sum(keepdims=True) + more_geodesics
    found = Neighbours.unmeasured(ids, np.array([len(ids)]))
    return found._replace(scores=scores[0, :limit], n_geodesics=n_geodesics, entities=entities)


def _nearest_items(
    index: SpectralIndex, queries: Queries, seeds: Neighbours, limit: int
) -> tuple[list[Any], int]:
    """The ``limit`` items that come nearest to any descriptor, and the further geodesics taken."""
    found, depth, n_geodesics = [seeds], int(seeds.counts.max()), 0
    while True:
        distances = _item_distances(index, queries.rows, Neighbours.join(found), limit)
        radius = max(distances.values()) if len(distances) == limit else np.inf

        # Only a descriptor whose list is full, and ends within that radius, can have more there.
        has_more = (found[-1].table(found[-1].distances, np.inf) < radius).sum(axis=1) == depth
        if not depth or not has_more.any():
            return list(distances), n_geodesics
        queries, depth = queries.take(np.flatnonzero(has_more)), 4 * max(depth, limit)
        found.append(queries.nearest(Wanted(depth, radius)))
        n_geodesics += int(found[-1].n_geodesics.sum())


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
    index: SpectralIndex,
    rows: RowSource,
    scores: FilteredScores,
    plain: list[Any],
    request: Request,
) -> dict[Any, float]:
    """The scores of the items in ``plain``, and of the best of those on the best nodes."""
    item_of_row, numbers = index.array("item_of_row"), index.item_numbers
    limit = request.wanted.limit
    nodes, best = scores.top(max(_FEWEST_NODES, _NODES_A_HIT * limit))
    reached = item_of_row[index.rows_on(np.where(best > 0, nodes, -1))[1]]
    known = np.array([numbers[item] for item in plain if item in numbers], int)

    members = np.flatnonzero(np.isin(item_of_row, np.union1d(reached, known)))
    owners, by_row = item_of_row[members], scores.at(index.array("node_of_row")[members][None])[0]
    # Reading an item's rows takes a request, so the items that could score highest go first.
    if request.filter or request.partitions:
        # The weights of n rows have a norm of at most √n, whichever of the rows pass.
        ceilings = np.sqrt(np.bincount(owners) * np.bincount(owners, by_row**2))
    else:
        ceilings = np.bincount(owners, by_row * index.array("item_weights")[members])
    waiting = np.unique(reached)
    waiting = waiting[np.argsort(-ceilings[waiting], kind="stable")]

    pooled: dict[Any, float] = {}
    chosen = np.union1d(known, waiting[:limit])
    while len(chosen):
        page = np.flatnonzero(np.isin(owners, chosen))
        weights = _weights(index, rows, members[page])
        page, weights = page[~np.isnan(weights)], weights[~np.isnan(weights)]
        totals = np.bincount(owners[page], by_row[page] * weights)
        pooled |= {index.items[item]: float(totals[item]) for item in np.unique(owners[page])}

        waiting = waiting[~np.isin(waiting, chosen)]
        if len(pooled) >= limit:
            waiting = waiting[ceilings[waiting] > sorted(pooled.values())[-limit]]
        chosen = waiting[: 2 * len(chosen)]
    return pooled


def _weights(index: SpectralIndex, rows: RowSource, members: Array) -> Array:
    """The weights of all the build's rows of some items, with NaN for those that do not count.

    A row counts if it passes the filter and is still in its item.
    """
    owners, slots = index.array("item_of_row")[members], rows.slots(index.ids[members])
    passing = np.flatnonzero(slots >= 0)
    counts = np.zeros(len(members), bool)
    counts[passing] = [
        item == index.items[owner]
        for item, owner in zip(_items_of(index, rows, slots[passing]), owners[passing], strict=True)
    ]
    weights = np.where(counts, index.array("item_weights")[members], np.nan)

    # The build weighed each row against all others of its item.
    outdated = np.flatnonzero(counts & np.isin(owners, owners[~counts]))
    if index.settings.options.pooling == "gmp" and len(outdated):
        descriptors = np.zeros((len(outdated), rows.adapter.dim))
        for places, points, chosen in rows.points(slots[outdated]):
            descriptors[places] = rows.adapter.encode_canonical(points[chosen])
        weights[outdated] = pooling_weights(owners[outdated], descriptors)
    return weights


def _items_of(index: SpectralIndex, rows: RowSource, slots: Array) -> list[Any]:
    options = index.settings.options
    return options.items_of([rows.values(slots, key) for key in options.item_keys])


def _prepared(corpus: Corpus, number: int, query: Any) -> Array:
    try:
        points = corpus.manifold.prepare(query)
    except InvalidPointError as error:
        raise InvalidPointError(error.index, f"of query {number} {error.problem}") from None
    if not len(points):
        raise InvalidInputError(f"query {number} has no descriptors")
    return points
