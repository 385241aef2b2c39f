"""Regional search: several descriptors a query, and one score for each item of several rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, positions
from manifold_milvus.errors import CollectionError, InvalidInputError, InvalidPointError
from manifold_milvus.progress import progress
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.spectral.live import Corpus, LiveIndex
from manifold_milvus.spectral.pooling import pooling_weights
from manifold_milvus.spectral.ranking import Seeds
from manifold_milvus.spectral.scores import scores_for

# The items of this many of the best nodes are scored, for each hit and at the least.
_NODES_A_HIT, _FEWEST_NODES = 50, 2000
_ATTEMPTS = 3


def search_items(live: LiveIndex, corpus: Corpus, queries: Sequence[Any], limit: int) -> Neighbours:
    """Each query is a stack of descriptors, and each hit's id an item."""
    if live.view.index.settings.options.group_by is None:
        raise CollectionError(
            "regional search needs items: call build_spectral(group_by=...) first"
        )
    if isinstance(queries, str) or not np.iterable(queries):
        raise InvalidInputError("data is a list with a stack of descriptors for each query")
    stacks = [_prepared(corpus, number, query) for number, query in enumerate(queries)]
    items, parts = _Items(live, corpus), []
    with progress("searching", len(stacks), "queries") as advance:
        for points in stacks:
            for _ in range(_ATTEMPTS):
                best = items.best(seeds := Seeds.find(live, corpus, points, None), limit)
                if live.view is seeds.view:
                    break
            parts.append(best)
            advance(1)
    found = Neighbours.join(parts)
    return (
        found.with_ids(found.ids.astype(np.int64)) if set(map(type, found.ids)) <= {int} else found
    )


class _Items:
    def __init__(self, live: LiveIndex, corpus: Corpus) -> None:
        self._live, self._corpus, self._view = live, corpus, live.view
        self._number_rows()

    def best(self, seeds: Seeds, limit: int) -> Neighbours:
        view = seeds.view
        if view is not self._view:
            self._view = view
            self._number_rows()
        count, nodes = max(_FEWEST_NODES, _NODES_A_HIT * limit), view.index.settings.nodes
        observed, weights = (side.reshape(1, -1) for side in seeds.observations())
        scoring = scores_for(view.index, observed, weights, "spectral", count)
        while True:
            hopeful = np.unique(self._of_row[view.standing_on(scoring.top(count)[0])[1]])
            rows = np.flatnonzero(
                np.isin(self._of_row, hopeful) if count < nodes else self._of_row >= 0
            )
            rows = rows[self._of_row[rows] >= 0]
            anchors, shares = view.anchors(rows)
            scores = (scoring.at(anchors.reshape(1, -1)).reshape(anchors.shape) * shares).sum(
                axis=1
            )
            found = self._pooled(rows, scores, limit)
            if len(found) >= limit or count >= nodes:
                break
            count *= 16
        best = sorted(found, key=found.__getitem__, reverse=True)[:limit]
        keys = (self._names[item] for item in best)
        names = np.fromiter((key[1] if isinstance(key, tuple) else key for key in keys), object)
        values, spent = (
            np.array([found[item] for item in best]),
            seeds.n_geodesics.sum(keepdims=True),
        )
        return Neighbours(names, values, np.array([len(best)]), np.array([False]), spent)

    def _pooled(self, rows: Array, scores: Array, limit: int) -> dict[int, float]:
        """The scores of at least ``limit`` of the best items that pass, by their present rows."""
        view, corpus, items = self._view, self._corpus, self._of_row[rows]
        estimates = np.bincount(items, scores * np.nan_to_num(self._weights[rows], nan=1))
        waiting = np.unique(items)
        waiting, found, step = (
            waiting[np.argsort(-estimates[waiting])],
            dict[int, float](),
            2 * limit,
        )
        while len(waiting) and len(found) < limit:
            members = np.flatnonzero(np.isin(items, waiting[:step]))
            waiting, step, ids = waiting[step:], 4 * step, view.ids(rows[members])
            passes = exists = self._still_in(ids, items[members])
            if corpus.filter_key:
                passes = exists & (positions(corpus.present(ids).ids, ids) >= 0)
            for item in np.unique(items[members[passes]]).tolist():
                own = items[members] == item
                present = members[own & exists]
                weights = self._weights[rows[present]]
                if len(present) != self._sizes[item] or np.isnan(weights).any():
                    weights = self._repooled(ids[own & exists])
                found[item] = float(scores[present] @ weights)
        return found

    def _still_in(self, ids: Array, items: Array) -> Array:
        """Marks the rows that exist and have these items. Any that has another is placed anew."""
        options = self._view.index.settings.options
        batch = self._corpus.read(ids, options.keys)[0]
        now = dict(zip(batch.ids.tolist(), map(options.item_of, batch.metadata), strict=True))
        pairs = zip(ids.tolist(), items.tolist(), strict=True)
        same = np.array([now.get(id_) == self._names[item] for id_, item in pairs], bool)
        if len(changed := np.intersect1d(ids[~same], batch.ids)):
            self._live.place_again(self._corpus, changed)
        return same

    def _repooled(self, ids: Array) -> Array:
        adapter, batch = self._corpus.adapter, self._corpus.read(ids, ())[0]
        descriptors = adapter.encode_canonical(adapter.manifold.canonical(batch.points))
        pooling = self._view.index.settings.options.pooling
        weights = pooling_weights(np.zeros(len(batch), int), descriptors, pooling)
        return np.asarray(np.append(weights, 0)[positions(batch.ids, ids)])

    def _number_rows(self) -> None:
        """Each row's item, or −1, and its pooling weight, which is NaN until it is worked out."""
        view, index = self._view, self._view.index
        numbers = {name: number for number, name in enumerate(index.items)}
        late = [
            numbers.setdefault(name, len(numbers)) if name is not None else -1
            for name in view.late.items
        ]
        built = index.array("item_of_row")
        self._names, self._sizes = list(numbers), np.bincount(built, minlength=len(numbers))
        self._of_row = np.append(np.where(view.replaced, -1, built), np.array(late, int))
        self._weights = np.append(index.array("item_weights"), np.full(len(late), np.nan))


def _prepared(corpus: Corpus, number: int, query: Any) -> Array:
    try:
        points = corpus.adapter.manifold.prepare(query)
    except InvalidPointError as error:
        raise InvalidPointError(error.index, f"of query {number} {error.problem}") from None
    if not len(points):
        raise InvalidInputError(f"query {number} has no descriptors")
    return points
