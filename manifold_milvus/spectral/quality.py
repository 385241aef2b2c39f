"""How well rankings follow labels, or the judgements of a user's own queries."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from scipy.special import stdtrit

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.reports import Gain, Relevance
from manifold_milvus.search.groups import Groups
from manifold_milvus.spectral.index import Quality
from manifold_milvus.spectral.judgements import typed
from manifold_milvus.spectral.pairs import Scored

_SHALLOWEST, _DEEPEST = 20, 1000
_LEAST_GAIN, _CLEAR_GAIN = 0.5, 5
_POOR_NDCG, _FEWEST_TO_SHUFFLE = 25, 10
_MEASURES = ("ndcg", "recall", "mrr")
_COUNTED = {
    "unjudged": "Queries without judgements, which are left out",
    "unstored": "Relevant ids that are not stored or are filtered out, which count as missed",
    "own_rows": "Queries that are stored rows, and do not find themselves",
    "unranked": "Queries without hits in your ranking, which score 0",
    "unstored_hits": "Your hits that are not stored or are filtered out, which are dropped",
}


def label_numbers(key: str, metadata: Sequence[dict[str, Any]]) -> Array:
    """A number for each row's label, or −1 where it has none."""
    values = [row.get(key) for row in metadata]
    labels = np.where([value is None for value in values], -1, Groups().numbers(values))
    sizes = np.bincount(labels[labels >= 0])
    if np.count_nonzero(sizes) < 2 or sizes.max() < 2:
        raise InvalidInputError(
            f"label={key!r} must name a field with two or more values, of which some rows share one"
        )
    return labels


def judged_depth(labels: Array) -> int:
    """Twice a usual class's size, so that a perfect ranking has room to show."""
    known = labels[labels >= 0]
    usual = np.median(np.bincount(known)[known])
    return int(min(np.clip(2 * usual, _SHALLOWEST, _DEEPEST), len(labels) - 1))


class Judged:
    """The grades of each query's first ``depth`` hits. ``best`` has all grades above 0."""

    def __init__(self, grades: Sequence[Any], best: Sequence[Any], depth: int) -> None:
        self._depth, self._totals = depth, np.array([max(len(own), 1) for own in best])
        self._grades, self._counts = _table(grades, depth), np.array(list(map(len, grades)))
        self._ideal = _table([np.sort(own)[::-1] for own in best], depth)
        self._right = self._grades > 0

    @classmethod
    def by_grades(cls, hits: Sequence[Any], grades: Sequence[Scored], depth: int) -> Self:
        pairs = zip(hits, grades, strict=True)
        found = [[own.get(str(hit), 0) for hit in line] for line, own in pairs]
        return cls(found, [list(own.values()) for own in grades], depth)

    @classmethod
    def by_ids(cls, hits: Sequence[Array], relevant: Sequence[Array], depth: int) -> Self:
        found = [np.isin(line, own) for line, own in zip(hits, relevant, strict=True)]
        return cls(found, [np.ones(len(own), bool) for own in relevant], depth)

    @property
    def measures(self) -> Array:
        """nDCG, recall and reciprocal rank in percent, with a column for each query.

        They are trec_eval's: a hit gains its grade, and a query with no relevant id scores 0.
        """
        gained, ideal = _discounted(self._grades), _discounted(self._ideal)
        ndcg, recall = gained / np.where(ideal, ideal, 1), self._right.sum(axis=1) / self._totals
        reciprocal_rank = (self._right / _ranks(self._right)).max(axis=1)
        return np.asarray(100 * np.array([ndcg, recall, reciprocal_rank]))

    def beats_chance(self, shares: Array) -> bool:
        """``shares`` has, for each query, the share of its possible hits that are relevant."""
        top = self._right[:, :10]
        is_hit = _ranks(top) <= self._counts[:, None]
        hits, expected = is_hit.sum(axis=0), shares @ is_hit
        draws = np.random.default_rng(0).binomial(
            hits, (expected / hits.clip(1)).clip(max=1), (10_000, len(hits))
        )
        gained, by_chance = _discounted(top).sum(), _discounted(draws)
        if gained > np.quantile(by_chance, 0.999):
            return True
        # A few queries or rows can prove nothing, so it is enough to be nearer perfect than chance.
        perfect = _discounted(_ranks(top) <= np.minimum(self._totals, self._counts)[:, None]).sum()
        return bool(gained > 0 and gained >= (min(by_chance.mean(), perfect) + perfect) / 2)

    @property
    def quality(self) -> Quality:
        precisions = self._right.cumsum(axis=1) / _ranks(self._right)
        averages = (precisions * self._right).sum(axis=1) / self._totals.clip(max=self._depth)
        return Quality(
            mean_average_precision=100 * averages.mean(),
            precision_at_1=100 * self._right[:, 0].mean(),
            precision_at_10=10 * self._right[:, :10].sum(axis=1).mean(),
            depth=self._depth,
        )


def _table(lines: Sequence[Any], depth: int) -> Array:
    table = np.zeros((len(lines), min(depth, max(1, *map(len, lines)))))
    for row, line in zip(table, lines, strict=True):
        row[: len(line)] = line[:depth]
    return table


def _ranks(table: Array) -> Array:
    return np.arange(1, table.shape[1] + 1)


def _discounted(gains: Array) -> Array:
    return np.asarray(gains @ (1 / np.log2(_ranks(gains) + 1)))


def mismatch(hits: Sequence[Any], grades: Sequence[Scored], shares: Array) -> str | None:
    """Why the judgements seem not to be about these hits, if they do."""
    judged = Judged.by_grades(hits, grades, 10)

    # Related rows and queries often lie side by side, so being off by one may well beat chance.
    moved = {}
    for step in (1, -1):
        ids = [(typed(map(str, line), "int") + step).tolist() for line in hits]
        moved[f"{step:+} added to each row's id"] = ids
        moved[f"{step:+} added to each query's number"] = [*hits[-step:], *hits[:-step]]
    fits = {how: Judged.by_grades(lines, grades, 10).measures for how, lines in moved.items()}
    how = max(fits, key=lambda how: fits[how][0].mean())
    found = relevance(judged.measures, fits[how], 10)
    # Along a sequence of frames, a step may add a little by accident.
    if found["helps"] and found["gain"]["ndcg"] > max(found["plain"]["ndcg"] / 2, _CLEAR_GAIN):
        return f"the judgements fit far better with {how}"
    if not judged.beats_chance(shares) or _fit_any_query(hits, grades):
        return "the plain ranking is no better than chance"
    return None


def _fit_any_query(hits: Sequence[Any], grades: Sequence[Scored]) -> bool:
    """Whether poor hits fit other queries' judgements as well, as rows that answer many do."""
    order = np.random.default_rng(0).permutation(len(hits))[:200]
    own = [grades[query] for query in order]
    if len({frozenset(ids) for ids in own}) < _FEWEST_TO_SHUFFLE:
        return False
    shuffles = ([hits[query] for query in np.roll(order, n)] for n in range(min(len(order), 40)))
    right, *wrong = (Judged.by_grades(lines, own, 10).measures[0].mean() for lines in shuffles)
    return bool(right < _POOR_NDCG and right <= max(wrong))


def means(measures: Array) -> dict[str, float]:
    return dict(zip(_MEASURES, measures.mean(axis=1).tolist(), strict=True))


def relevance(
    plain: Array, spectral: Array, limit: int, name: str = "spectral ranking"
) -> Relevance:
    """From both rankings' ``measures``. The interval is Student's, for paired queries."""
    count, gains = plain.shape[1], (spectral - plain).mean(axis=1)
    margins = stdtrit(count - 1, 0.975) * (spectral - plain).std(axis=1, ddof=1) / count**0.5
    low, high = gains - margins, gains + margins

    figures = (
        f"nDCG@{limit} goes from {plain[0].mean():.1f} to {spectral[0].mean():.1f} on {count} "
        f"queries, a change of {low[0]:+.1f} to {high[0]:+.1f} with 95% confidence"
    )
    if low[0] > 0:
        summary = f"Switch {name} on: {figures}."
    elif high[0] < _LEAST_GAIN:
        summary = f"Leave spectral ranking off: {figures}."
    else:
        summary = f"Leave spectral ranking off until more queries show a gain: {figures}."
    return {
        "queries": count,
        "limit": limit,
        "plain": means(plain),
        "spectral": means(spectral),
        "gain": means(spectral - plain),
        "interval": dict(zip(_MEASURES, np.column_stack([low, high]).tolist(), strict=True)),
        "helps": bool(low[0] > 0),
        "summary": summary,
    }


def gain(label: str, plain: Quality, spectral: Quality) -> Gain:
    points = spectral.mean_average_precision - plain.mean_average_precision
    helps = points >= _LEAST_GAIN
    summary = (
        f"With rows as queries, spectral ranking {'helps' if helps else 'does not help'}: "
        f"mAP@{plain.depth} goes from {plain.mean_average_precision:.1f} to "
        f"{spectral.mean_average_precision:.1f}, and precision@10 from "
        f"{plain.precision_at_10:.1f} to {spectral.precision_at_10:.1f}. That says nothing about "
        "queries that are unlike the rows, such as questions; give evaluate your own."
    )
    return {
        "label": label,
        "plain": plain.model_dump(),
        "spectral": spectral.model_dump(),
        "gain": points,
        "helps": helps,
        "summary": summary,
    }


def notes(counts: Mapping[str, int]) -> list[str]:
    """A sentence for each of these counts that is not 0."""
    return [f"{_COUNTED[name]}: {count}." for name, count in counts.items() if count]
