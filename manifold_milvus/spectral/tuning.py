"""Choosing a build's settings by trial, on held-out rows or on a user's judged queries."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, draw
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.memory import MemoryCorpus, MemoryRows
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.pipeline import Ranking
from manifold_milvus.search.queries import Queries
from manifold_milvus.search.request import DEFAULT_LIMIT, Wanted
from manifold_milvus.search.selection import Schema
from manifold_milvus.spectral.baseline import Baseline, lists_of, own_rows
from manifold_milvus.spectral.builder import USUAL_ALPHA, Builder, Spectra
from manifold_milvus.spectral.index import Quality
from manifold_milvus.spectral.judgements import Judgements
from manifold_milvus.spectral.local import SHORTLIST
from manifold_milvus.spectral.methods import Spectral
from manifold_milvus.spectral.quality import (
    Judged,
    judged_depth,
    label_numbers,
    mismatch,
    notes,
    relevance,
)

logger = logging.getLogger(__name__)

_NEIGHBOURS, _ALPHAS = (5, 10, 20, 40), (USUAL_ALPHA, 0.9, 0.97, 0.997)
_RANKS = (64, 128, 256, 512, 1024, 2048)
_MOST_HELD_OUT = 400
# A lower rank is taken if it costs less mAP than this.
_NEGLIGIBLE_LOSS = 0.1

# The settings that were chosen, and what ``Settings`` says of the trial.
Tuned = tuple[dict[str, Any], dict[str, Any]]


def on_labels(builder: Builder, key: str, by_inner_product: bool) -> Tuned:
    """By how a graph without some labelled rows ranks for them."""
    labels, tenants = label_numbers(key, builder.rows.metadata), builder.tenants
    labelled = np.flatnonzero(labels >= 0)
    held = labelled[draw(len(labelled), min(_MOST_HELD_OUT, max(1, len(labelled) // 10)))]
    kept = ~np.isin(np.arange(len(labels)), held)
    held = held[np.isin(tenants[held], tenants[kept])]
    if not len(held):
        raise InvalidInputError("there are too few labelled rows to hold some out; leave label out")
    relevant = [
        np.flatnonzero(kept & (labels == labels[row]) & (tenants == tenants[row])) for row in held
    ]
    trial = _Trial(builder, builder.points[held], tenants[held], kept, by_inner_product)
    depth = judged_depth(labels)

    def quality(ranking: Ranking) -> Quality:
        return Judged.by_ids(lists_of(trial.search(ranking, depth)), relevant, depth).quality

    def precision(spectra: Spectra, alpha: float, rank: int | None = None) -> float:
        found = quality(Spectral(builder.index(spectra, alpha, rank)))
        logger.info("neighbours=%d and alpha=%g give %s", spectra.neighbours, alpha, found)
        return found.mean_average_precision

    spectra, alpha = max(_settings(builder, kept), key=lambda tried: precision(*tried))
    rank = builder.options.rank
    if rank is None:
        enough = precision(spectra, alpha) - _NEGLIGIBLE_LOSS
        lower = (n for n in _RANKS if n < spectra.rank and precision(spectra, alpha, n) >= enough)
        rank = next(lower, spectra.rank)
    held_out = quality(Baseline()), quality(Spectral(builder.index(spectra, alpha, rank)))
    return {"neighbours": spectra.neighbours, "alpha": alpha, "rank": rank}, {"held_out": held_out}


def on_queries(builder: Builder, judgements: Judgements, by_inner_product: bool) -> Tuned:
    """By nDCG@10. Each half of the queries is judged under the settings that the other chose."""
    ids, grades = builder.rows.ids, judgements.grades
    row_of = {str(id_): row for row, id_ in enumerate(ids.tolist())}
    stored = [[row_of[id_] for id_ in own if id_ in row_of] for own in grades]
    # A query with no stored answer scores 0 in any tenant.
    tenants = builder.tenants[[rows[0] if rows else 0 for rows in stored]]
    everything = np.ones(len(ids), bool)
    trial = _Trial(builder, judgements.points, tenants, everything, by_inner_product)

    first = trial.first_hits()
    own = own_rows(judgements, first._replace(ids=ids[first.ids]), lambda q, id_: id_ in grades[q])
    trial.leave_out(np.array([row_of[own[q]] if q in own else -1 for q in range(len(grades))]))

    def hits(ranking: Ranking) -> list[Array]:
        return [ids[rows] for rows in lists_of(trial.search(ranking, DEFAULT_LIMIT))]

    def measures(ranking: Ranking) -> Array:
        return Judged.by_grades(hits(ranking), grades, DEFAULT_LIMIT).measures

    shares = np.array(list(map(len, stored))) / np.bincount(builder.tenants)[tenants]
    if cause := mismatch(hits(Baseline()), grades, shares):
        raise InvalidInputError(
            f"the ids seem not to match: {cause}; name the queries and the rows in relevant as "
            "they are named in data and in the collection"
        )
    tried, results = [], []
    for spectra, alpha in _settings(builder, everything):
        tried.append({"neighbours": spectra.neighbours, "alpha": alpha})
        results.append(measures(Spectral(builder.index(spectra, alpha))))
    table = np.array(results)

    ndcg, unseen = table[:, 0], np.empty(table.shape[1:])
    is_even = np.arange(len(tenants)) % 2 == 0
    for half in (is_even, ~is_even):
        unseen[:, half] = table[_clear_winner(ndcg[:, ~half])][:, half]
    found = relevance(measures(Baseline()), unseen, DEFAULT_LIMIT)
    counts = {
        "unjudged": judgements.given - len(judgements),
        "unstored": sum(map(len, grades)) - sum(map(len, stored)),
        "own_rows": len(own),
    }
    summary = " ".join([found["summary"], *notes(counts)])
    return tried[_clear_winner(ndcg)], {"relevance": {**found, **counts, "summary": summary}}


def _clear_winner(ndcg: Array) -> int:
    """The first setting, which is the default, unless another beats it by more than noise."""
    gains = ndcg - ndcg[0]
    return int(np.argmax(gains.mean(axis=1) - 2 * gains.std(axis=1) / gains.shape[1] ** 0.5))


def _settings(builder: Builder, kept: Array) -> Iterator[tuple[Spectra, float]]:
    """Each graph of the ``kept`` rows with each α that is open to choice. The default is first."""
    options, usual = builder.options, builder.usual_neighbours
    most = min(options.candidates or 64, np.bincount(builder.tenants[kept]).max())
    sizes = [usual] if options.neighbours else [usual, *(min(k, int(most)) for k in _NEIGHBOURS)]
    nodes = builder.nodes(max(sizes), kept)
    for size in dict.fromkeys(sizes):
        spectra = builder.spectra(nodes, size, options.rank)
        for alpha in [options.alpha] if options.alpha else _ALPHAS:
            yield spectra, alpha


@dataclass
class _RepeatedQueries(Queries):
    """They are ranked many times, so their plain ranking is kept, and nothing else measured."""

    found: dict[Wanted, Neighbours] = field(default_factory=dict, init=False)

    def nearest(self, wanted: Wanted) -> Neighbours:
        if wanted not in self.found:
            self.found[wanted] = super().nearest(wanted)
        return self.found[wanted]

    def measured(self, found: Neighbours) -> Neighbours:
        return found


class _Trial:
    """Queries, each among the ``kept`` rows of its tenant. Their hits have row numbers for ids."""

    def __init__(
        self, builder: Builder, points: Array, tenants: Array, kept: Array, by_inner_product: bool
    ) -> None:
        schema = Schema(ranks_by_inner_product=by_inner_product)
        corpus = MemoryCorpus(builder.adapter, builder.rows, builder.points, schema=schema)
        self._parts = []
        for tenant in np.unique(tenants):
            rows = MemoryRows(corpus, kept & (builder.tenants == tenant))
            numbers = np.flatnonzero(tenants == tenant)
            self._parts.append((numbers, _RepeatedQueries(rows, points[numbers])))

    def first_hits(self) -> Neighbours:
        """With their distances."""
        ranking, wanted = Baseline(needs_distances=True), Wanted(SHORTLIST)
        return Neighbours.in_order(
            [(n, ranking.best(Queries(some.rows, some.points), wanted)) for n, some in self._parts]
        )

    def leave_out(self, rows: Array) -> None:
        """A row for each query to ignore, or −1."""
        for numbers, some in self._parts:
            some.left_out = rows[numbers]

    def search(self, ranking: Ranking, depth: int) -> Neighbours:
        parts = [(numbers, ranking.best(some, Wanted(depth))) for numbers, some in self._parts]
        return Neighbours.in_order(parts).between(0, depth)
