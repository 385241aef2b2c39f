"""Choosing a build's settings by trial, on held-out rows or on a user's judged queries."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, draw
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.memory import MemoryCorpus, MemoryRows
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.queries import Queries
from manifold_milvus.search.request import DEFAULT_LIMIT, Wanted
from manifold_milvus.spectral.builder import USUAL_ALPHA, Builder, Spectra
from manifold_milvus.spectral.index import SpectralIndex
from manifold_milvus.spectral.judgements import Judgements
from manifold_milvus.spectral.methods import Spectral
from manifold_milvus.spectral.quality import Judged, judged_depth, label_numbers, relevance

logger = logging.getLogger(__name__)

_NEIGHBOURS, _ALPHAS = (5, 10, 20, 40), (USUAL_ALPHA, 0.9, 0.97, 0.997)
_RANKS = (64, 128, 256, 512, 1024, 2048)
_MOST_HELD_OUT = 400
# A lower rank is taken if it costs less mAP than this.
_NEGLIGIBLE_LOSS = 0.1

# The settings that were chosen, and what ``Settings`` says of the trial.
Tuned = tuple[dict[str, Any], dict[str, Any]]


def on_labels(builder: Builder, key: str) -> Tuned:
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
    judgements = Judgements(builder.points[held], relevant)
    trial = _Trial(builder, judgements, tenants[held], kept, judged_depth(labels))

    def precision(spectra: Spectra, alpha: float, rank: int | None = None) -> float:
        found = trial.judge(builder.index(spectra, alpha, rank)).quality
        logger.info("neighbours=%d and alpha=%g give %s", spectra.neighbours, alpha, found)
        return found.mean_average_precision

    spectra, alpha = max(_settings(builder, kept), key=lambda tried: precision(*tried))
    rank = builder.options.rank
    if rank is None:
        enough = precision(spectra, alpha) - _NEGLIGIBLE_LOSS
        lower = (n for n in _RANKS if n < spectra.rank and precision(spectra, alpha, n) >= enough)
        rank = next(lower, spectra.rank)
    held_out = trial.plain.quality, trial.judge(builder.index(spectra, alpha, rank)).quality
    return {"neighbours": spectra.neighbours, "alpha": alpha, "rank": rank}, {"held_out": held_out}


def on_queries(builder: Builder, judgements: Judgements) -> Tuned:
    """By nDCG@10. Each half of the queries is judged under the settings that the other chose."""
    everything = np.ones(len(builder.rows), bool)
    tenants = builder.tenants[[rows[0] for rows in judgements.relevant]]
    trial = _Trial(builder, judgements, tenants, everything, DEFAULT_LIMIT)
    tried, results = [], []
    for spectra, alpha in _settings(builder, everything):
        tried.append({"neighbours": spectra.neighbours, "alpha": alpha})
        results.append(trial.judge(builder.index(spectra, alpha)).measures)
    measures = np.array(results)

    ndcg, unseen = measures[:, 0], np.empty(measures.shape[1:])
    is_even = np.arange(len(tenants)) % 2 == 0
    for half in (is_even, ~is_even):
        unseen[:, half] = measures[_clear_winner(ndcg[:, ~half])][:, half]
    found = relevance(trial.plain.measures, unseen, DEFAULT_LIMIT)
    return tried[_clear_winner(ndcg)], {"relevance": found}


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

    found: Neighbours | None = None

    def nearest(self, wanted: Wanted) -> Neighbours:
        self.found = self.found or super().nearest(wanted)
        return self.found

    def among(self, slots: Array, wanted: Wanted) -> Neighbours:
        return Neighbours.unmeasured(slots[slots >= 0], (slots >= 0).sum(axis=1))


class _Trial:
    """Judged queries, each among the ``kept`` rows of its tenant."""

    def __init__(
        self, builder: Builder, judgements: Judgements, tenants: Array, kept: Array, depth: int
    ) -> None:
        corpus = MemoryCorpus(builder.adapter, builder.rows, builder.points)
        self._relevant, self._depth, self._parts = judgements.relevant, depth, []
        for tenant in np.unique(tenants):
            rows = MemoryRows(corpus, kept & (builder.tenants == tenant))
            numbers = np.flatnonzero(tenants == tenant)
            self._parts.append((numbers, _RepeatedQueries(rows, judgements.points[numbers])))

    def judge(self, index: SpectralIndex) -> Judged:
        ranking = Spectral(index)
        return self._judged(lambda queries: ranking.best(queries, Wanted(self._depth)))

    @property
    def plain(self) -> Judged:
        """Of the ranking that ``judge`` has started from."""
        return self._judged(lambda queries: queries.nearest(Wanted(self._depth)))

    def _judged(self, search: Callable[[Queries], Neighbours]) -> Judged:
        found = Neighbours.in_order([(numbers, search(some)) for numbers, some in self._parts])
        found = found.between(0, self._depth)
        return Judged(
            np.split(found.ids, np.cumsum(found.counts)[:-1]), self._relevant, self._depth
        )
