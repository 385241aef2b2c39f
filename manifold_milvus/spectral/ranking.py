"""The best rows for a batch of queries."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from manifold_milvus import telemetry
from manifold_milvus.arrays import BLOCK_NUMBERS, Array, spans
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.neighbours import Neighbours, as_table
from manifold_milvus.search.source import Request
from manifold_milvus.spectral.graph import closeness
from manifold_milvus.spectral.live import Corpus, LiveIndex, Stamped, State, View, seed_request
from manifold_milvus.spectral.scores import METHODS, NodeScores, scores_for, wants_all

# The nearest rows that are lifted, since diffusion alone makes the first hits worse.
NEAREST_ROWS = 10
# How far past a crowd of copies the search for different neighbours goes.
_MOST_NEIGHBOURS = 1024
# Late rows that merely fill in the graph mix with older ones. A crowd of them is a new region.
_MOSTLY_LATE = 0.7
_SHORTLISTS, _ATTEMPTS = 2, 8
_REMEMBERED_FILTERS = 256


@dataclass(frozen=True)
class Seeds:
    """Each query's nearest rows, without copies, as tables that −1 and infinity pad."""

    view: View
    rows: Array
    distances: Array
    n_geodesics: Array

    @classmethod
    def find(
        cls,
        live: LiveIndex,
        corpus: Corpus,
        points: Array,
        own: Array | None,
        candidates: int | None = None,
    ) -> Self:
        index = live.view.index
        wanted = limit = max(index.settings.query_neighbours, NEAREST_ROWS)
        waiting, parts, order = np.arange(len(points)), [], []
        while len(waiting):
            request = seed_request(index, limit, candidates)
            found, stamps = corpus.around(
                points[waiting], request, None if own is None else own[waiting]
            )
            live.catch_up(corpus, Stamped(found.ids, stamps))
            different = _without_copies(live.view, found)
            done = (
                (different.counts >= wanted) | (found.counts < limit) | (limit >= _MOST_NEIGHBOURS)
            )
            parts.append(different if done.all() else different.take(np.flatnonzero(done)))
            order.append(waiting[done])
            waiting, limit = waiting[~done], 4 * limit
        found = Neighbours.join(parts)
        return cls.of(
            live.view, found.take(np.argsort(np.concatenate(order))) if parts[1:] else found
        )

    @classmethod
    def of(cls, view: View, found: Neighbours) -> Self:
        width, queries = max(view.index.settings.query_neighbours, NEAREST_ROWS), found.queries
        rows = as_table(queries, view.rows_of(found.ids), len(found.counts))
        distances = as_table(queries, found.values, len(found.counts), np.inf)
        return cls(view, rows[:, :width], distances[:, :width], found.n_geodesics)

    def take(self, queries: Array | slice) -> Self:
        return type(self)(
            self.view, self.rows[queries], self.distances[queries], self.n_geodesics[queries]
        )

    @property
    def weights(self) -> Array:
        """The entries of y, for as many of the rows as have one."""
        return closeness(self.distances[:, : self.view.index.settings.query_neighbours])

    def observations(self) -> tuple[Array, Array]:
        """y as tables of nodes and weights."""
        weights = self.weights
        nodes, shares = self.view.anchors(self.rows[:, : weights.shape[1]])
        return nodes.reshape(len(nodes), -1), (shares * weights[..., None]).reshape(len(nodes), -1)

    @property
    def off_graph(self) -> Array:
        """The queries that lie where the graph has no nodes."""
        width = self.view.index.settings.query_neighbours
        found, states = self.distances[:, :width] < np.inf, self.view.states(self.rows[:, :width])
        late, novel = (
            (found & (states >= state)).sum(axis=1) for state in (State.LATE, State.NOVEL)
        )
        counts = found.sum(axis=1)
        return np.asarray((late >= _MOSTLY_LATE * counts) | (2 * novel > counts))


class RowScores:
    """Scores of rows, from those of the nodes that they stand on."""

    def __init__(self, seeds: Seeds, method: str, count: int) -> None:
        self._seeds, self._view = seeds, seeds.view
        index = seeds.view.index
        self.nodes: NodeScores = scores_for(index, *seeds.observations(), method, count)
        self._lift = index.settings.options.nearest_weight * (method == "spectral")
        self._peaks: Array | None = None

    def shortlist(self, count: int) -> tuple[Array, Array]:
        """A table of rows, and for each query a score that no row outside it exceeds."""
        nodes, scores = self.nodes.top(count)
        self._peaks, near = scores[:, 0].clip(0), self._seeds.rows
        lines, rows = self._view.standing_on(
            np.hstack([nodes, self._view.anchors(near)[0][..., 0]])
        )
        pairs = np.unique(
            np.append((lines << 40) + rows, (np.nonzero(near >= 0)[0] << 40) + near[near >= 0])
        )
        frontier = np.where(nodes[:, -1] >= 0, scores[:, -1], np.inf)
        return as_table(pairs >> 40, pairs & (2**40 - 1), len(nodes)), frontier

    def at(self, rows: Array) -> Array:
        """For a table of rows, with −∞ for the row −1."""
        view, seeds = self._view, self._seeds
        nodes, shares = view.anchors(rows)
        scores = (self.nodes.at(nodes.reshape(len(rows), -1)).reshape(nodes.shape) * shares).sum(
            axis=2
        )
        bonus = np.zeros(seeds.distances.shape)
        if self._lift:
            peaks = self.nodes.top(1)[1][:, 0].clip(0) if self._peaks is None else self._peaks
            ranks = np.arange(1, min(seeds.rows.shape[1], NEAREST_ROWS) + 1)
            bonus[:, :NEAREST_ROWS] = self._lift * peaks[:, None] / ranks
        if len(view.late.ids):  # a late seed is no node, and so lacks the (1 − α)y that one gets
            weights = seeds.weights
            is_late = view.states(seeds.rows[:, : weights.shape[1]]) != State.IN_GRAPH
            bonus[:, : weights.shape[1]] += (1 - view.index.settings.alpha) * weights * is_late
        if bonus.any():
            marks, wanted = _marks(view, rows), _marks(view, seeds.rows)
            for column in range(seeds.rows.shape[1]):
                scores += (marks == wanted[:, [column]]) * bonus[:, [column]]
        return np.where(rows >= 0, scores, -np.inf)


class Ranker:
    """Ranks by one of ``METHODS``, for the length of one call."""

    def __init__(self, live: LiveIndex, corpus: Corpus, method: str) -> None:
        if method not in METHODS:
            raise InvalidInputError(
                f"rerank must be one of {('geodesic', *METHODS)}, not {method!r}"
            )
        self._live, self._corpus, self._method = live, corpus, method
        self._passing: Stamped | None = None

    def rank(self, points: Array, request: Request, own: Array | None = None) -> Neighbours:
        """Hits with scores for their values. ``own`` is an id for each query to ignore."""
        if request.radius < np.inf or request.grouped:
            option = "group_by_field" if request.grouped else "radius"
            raise InvalidInputError(f"{option} is for geodesic search; leave it or rerank out")
        if request.candidates is not None:
            return self._among_nearest(points, request, own)
        live, corpus, limit = self._live, self._corpus, request.limit
        waiting, parts, order = np.arange(len(points)), [], []
        seeds = found_seeds = Seeds.find(live, corpus, points, own)
        rate = live.pass_rates.get(corpus.filter_key, 1 / 16 if corpus.filter_key else 1)
        count = int(min(limit / rate * (1.2 if rate > 0.9 else 2), 2**40)) + 4
        for attempt in range(_ATTEMPTS):
            # Asking after many long shortlists costs more than listing the rows that pass.
            rows = live.view.built
            is_long = count > rows / 4 or (rate < 0.5 and count * len(waiting) > rate * rows + 2000)
            left_out = None if own is None else own[waiting]
            found, done = self._try(
                seeds, limit, None if is_long or attempt >= _SHORTLISTS else count, left_out
            )
            done |= attempt == _ATTEMPTS - 1
            parts.append(found if done.all() else found.take(np.flatnonzero(done)))
            order.append(waiting[done])
            if not len(waiting := waiting[~done]):
                break
            seeds = seeds.take(~done)
            if seeds.view is live.view:
                count *= 8
            else:  # some rows were not as the view knew them
                seeds = Seeds.find(
                    live, corpus, points[waiting], None if own is None else own[waiting]
                )
        found = Neighbours.join(parts)
        found = found.take(np.argsort(np.concatenate(order))) if parts[1:] else found
        return self._with_places_held(found, found_seeds, points, request, own)

    def score(
        self,
        points: Array,
        given: Neighbours,
        own: Array | None = None,
        candidates: int | None = None,
    ) -> Array:
        """The scores of given rows, which are known to exist."""
        self._live.catch_up(self._corpus, self._corpus.present(np.unique(given.ids)))
        seeds = Seeds.find(self._live, self._corpus, points, own, candidates)
        rows = as_table(given.queries, seeds.view.rows_of(given.ids), len(points))
        scores = np.empty(rows.shape)
        for part in self._batches(len(points), rows.shape[1]):
            scores[part] = RowScores(seeds.take(part), self._method, rows.shape[1]).at(rows[part])
        # Where the graph says nothing, plain distance decides.
        scores = np.nan_to_num(scores[given.queries, given.ranks], neginf=0)
        return np.where(seeds.off_graph[given.queries], 1 / (1 + given.values), scores)

    def _among_nearest(self, points: Array, request: Request, own: Array | None) -> Neighbours:
        assert request.candidates
        near = self._corpus.nearest(
            points, Request(request.candidates, candidates=request.candidates), own
        )
        scores = self.score(points, near, own, request.candidates)
        order = np.lexsort((-scores, near.queries))
        ranked = Neighbours(
            near.ids[order], scores[order], near.counts, near.certified & False, near.n_geodesics
        )
        return ranked.keep(ranked.ranks < request.limit)

    def _try(
        self, seeds: Seeds, limit: int, count: int | None, own: Array | None
    ) -> tuple[Neighbours, Array]:
        """From shortlists of ``count`` nodes, or from all rows that pass. It marks who is done."""
        view, corpus = seeds.view, self._corpus
        if count is None and self._passing is None:
            self._passing = corpus.passing()
            if self._live.catch_up(corpus, self._passing):
                return _no_hits(seeds), np.zeros(len(seeds.rows), bool)
        with telemetry.stage("ranking"):
            rows, scores, frontier = self._best_rows(seeds, limit, count, own)
        listed = (rows >= 0) & (scores >= frontier[:, None])
        present = corpus.present(view.ids(np.unique(rows[listed])))
        changed = view.rows_of(view.outdated(present))
        self._live.catch_up(corpus, present)
        passed = listed & np.isin(rows, view.rows_of(present.ids))
        done = np.asarray(~np.isin(rows, changed).any(axis=1))
        if count is None and self._passing and len(gone := rows[listed & ~passed]):
            kept = ~np.isin(view.rows_of(self._passing.ids), gone)
            self._passing = Stamped(*(column[kept] for column in self._passing))
            done &= passed.sum(axis=1) >= np.minimum(limit, listed.sum(axis=1))
        if count is not None:
            done &= passed.sum(axis=1) >= limit
            self._note_pass_rate((passed.sum() + 0.5) / (listed.sum() + 0.5))
        passed &= passed.cumsum(axis=1) <= limit
        certified = np.zeros(len(rows), bool)
        return Neighbours(
            view.ids(rows[passed]), scores[passed], passed.sum(axis=1), certified, seeds.n_geodesics
        ), done

    def _best_rows(
        self, seeds: Seeds, limit: int, count: int | None, own: Array | None
    ) -> tuple[Array, Array, Array]:
        """Tables of rows and scores in order, and the score below which they may lack some."""
        view, parts = seeds.view, []
        if count is None:
            assert self._passing
            everything = view.rows_of(self._passing.ids)
        width = count or len(everything)
        own_rows = np.full(len(seeds.rows), -1) if own is None else view.rows_of(own)
        for part in self._batches(len(seeds.rows), width):
            scoring = RowScores(seeds.take(part), self._method, width)
            if count is None:
                rows = np.tile(everything, (part.stop - part.start, 1))
                frontier = np.full(len(rows), -np.inf)
            else:
                rows, frontier = scoring.shortlist(count + (own is not None))
            rows[rows == own_rows[part, None]] = -1
            scores = scoring.at(rows)
            # Rows are in order of id but for late ones, so ties fall as they do in any search.
            order = np.argsort(-scores, axis=1, kind="stable")[:, : (count or limit) + 4]
            if order.shape[1] < rows.shape[1] and count is not None:
                frontier = np.maximum(frontier, np.take_along_axis(scores, order[:, -1:], 1)[:, 0])
            parts.append(
                (np.take_along_axis(rows, order, 1), np.take_along_axis(scores, order, 1), frontier)
            )
        if len(parts) == 1:
            return parts[0]
        tables, values, frontiers = zip(*parts, strict=True)
        return _stacked(tables, -1), _stacked(values, -np.inf), np.concatenate(frontiers)

    def _batches(self, queries: int, width: int) -> list[slice]:
        index = self._live.view.index
        numbers = index.settings.nodes if wants_all(index, self._method, width) else 16 * width
        return list(spans(queries, 4 * BLOCK_NUMBERS // max(numbers, 4 * width, 1)))

    def _note_pass_rate(self, rate: float) -> None:
        rates, key = self._live.pass_rates, self._corpus.filter_key
        if len(rates) > _REMEMBERED_FILTERS:
            rates.clear()
        rates[key] = (rates.get(key, rate) * 3 + rate) / 4

    def _with_places_held(
        self, found: Neighbours, seeds: Seeds, points: Array, request: Request, own: Array | None
    ) -> Neighbours:
        """Novel rows keep their plain ranks, as do all rows where the graph knows too little."""
        view = self._live.view
        if not len(view.late.ids) or not (view.has_novel_rows or seeds.off_graph.any()):
            return found
        candidates = view.index.settings.options.candidates
        plain = self._corpus.nearest(points, Request(request.limit, candidates=candidates), own)
        is_held = (view.states(view.rows_of(plain.ids)) == State.NOVEL) | seeds.off_graph[
            plain.queries
        ]
        found = found._replace(n_geodesics=found.n_geodesics + plain.n_geodesics)
        return hold_places(found, plain, is_held, request.limit) if is_held.any() else found


def hold_places(ranked: Neighbours, plain: Neighbours, is_held: Array, limit: int) -> Neighbours:
    """Promote rows so that no marked hit of ``plain`` comes later than it does there.

    A promoted row takes the score of the row that it displaces.
    """
    parts, ends = [], np.cumsum(plain.counts)
    for query, (count, end) in enumerate(zip(plain.counts, ends, strict=True)):
        own, hits = ranked.take(np.array([query])), slice(end - count, end)
        deadlines = {int(place): plain.ids[hits][place] for place in np.flatnonzero(is_held[hits])}
        scores = dict(zip(own.ids.tolist(), own.values.tolist(), strict=True))
        queue = iter([*scores, *deadlines.values()])
        order: dict[object, float] = {}
        while len(order) < limit:
            due = deadlines.get(len(order))
            if due is None or due in order:
                due = next((id_ for id_ in queue if id_ not in order), None)
            if due is None:
                break
            order[due] = scores.get(due, own.values.min(initial=0))
        values = np.maximum.accumulate(np.array(list(order.values()), float)[::-1])[::-1]
        parts.append(
            Neighbours(
                np.fromiter(order, plain.ids.dtype), values, np.array([len(order)]), *own[3:]
            )
        )
    return Neighbours.join(parts)


def _marks(view: View, rows: Array) -> Array:
    """The same number for rows that are copies on one node, and otherwise one of their own."""
    nodes = view.anchors(rows)[0][..., 0]
    if not len(view.late.ids):
        return nodes
    return np.where(
        view.states(rows) == State.IN_GRAPH, nodes, view.index.settings.nodes + 1 + rows
    )


def _without_copies(view: View, found: Neighbours) -> Neighbours:
    if view.index.settings.nodes == view.built and not len(view.late.ids):
        return found
    pairs = (found.queries << 40) + _marks(view, view.rows_of(found.ids))
    kept = np.zeros(len(pairs), bool)
    kept[np.unique(pairs, return_index=True)[1]] = True
    return found.keep(kept)


def _no_hits(seeds: Seeds) -> Neighbours:
    zeros = np.zeros(len(seeds.rows), int)
    return Neighbours(seeds.view.index.ids[:0], np.empty(0), zeros, zeros > 0, seeds.n_geodesics)


def _stacked(tables: tuple[Array, ...], filler: float) -> Array:
    width = max(table.shape[1] for table in tables)
    return np.vstack(
        [np.pad(t, ((0, 0), (0, width - t.shape[1])), constant_values=filler) for t in tables]
    )
