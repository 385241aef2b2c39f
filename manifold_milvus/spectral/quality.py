"""How well rankings follow labels, or the judgements of a user's own queries."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.reports import Gain, Relevance
from manifold_milvus.search.groups import Groups
from manifold_milvus.spectral.index import Quality

_SHALLOWEST, _DEEPEST = 20, 1000
_LEAST_GAIN = 0.5
_MEASURES = ("ndcg", "recall", "mrr")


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
    """Which of each query's first ``depth`` hits are among its ``relevant`` ids."""

    def __init__(self, hits: Sequence[Array], relevant: Sequence[Array], depth: int) -> None:
        self._depth, self._totals = depth, np.array([max(len(ids), 1) for ids in relevant])
        self._right = np.zeros((len(hits), depth), bool)
        for line, found, wanted in zip(self._right, hits, relevant, strict=True):
            line[: len(found)] = np.isin(found, wanted)

    @property
    def measures(self) -> Array:
        """nDCG, recall and reciprocal rank in percent, with a column for each query."""
        ranks = np.arange(1, self._depth + 1)
        discounts = 1 / np.log2(ranks + 1)
        ideal = discounts.cumsum()[self._totals.clip(max=self._depth) - 1]
        ndcg, recall = self._right @ discounts / ideal, self._right.sum(axis=1) / self._totals
        reciprocal_rank = (self._right / ranks).max(axis=1)
        return np.asarray(100 * np.array([ndcg, recall, reciprocal_rank]))

    @property
    def quality(self) -> Quality:
        precisions = self._right.cumsum(axis=1) / np.arange(1, self._depth + 1)
        averages = (precisions * self._right).sum(axis=1) / self._totals.clip(max=self._depth)
        return Quality(
            mean_average_precision=100 * averages.mean(),
            precision_at_1=100 * self._right[:, 0].mean(),
            precision_at_10=10 * self._right[:, :10].sum(axis=1).mean(),
            depth=self._depth,
        )


def relevance(plain: Array, spectral: Array, limit: int) -> Relevance:
    """From both rankings' ``measures``. The interval is Student's, for paired queries."""
    count, gains = plain.shape[1], (spectral - plain).mean(axis=1)
    margins = stdtrit(count - 1, 0.975) * (spectral - plain).std(axis=1, ddof=1) / count**0.5
    low, high = gains - margins, gains + margins

    def named(values: Array) -> dict[str, Any]:
        return dict(zip(_MEASURES, values.tolist(), strict=True))

    figures = (
        f"nDCG@{limit} goes from {plain[0].mean():.1f} to {spectral[0].mean():.1f} on {count} "
        f"queries, a change of {low[0]:+.1f} to {high[0]:+.1f} with 95% confidence"
    )
    if low[0] > 0:
        summary = f"Switch spectral ranking on: {figures}."
    elif high[0] < _LEAST_GAIN:
        summary = f"Leave spectral ranking off: {figures}."
    else:
        summary = f"Leave spectral ranking off until more queries show a gain: {figures}."
    return {
        "queries": count,
        "limit": limit,
        "plain": named(plain.mean(axis=1)),
        "spectral": named(spectral.mean(axis=1)),
        "gain": named(gains),
        "interval": named(np.column_stack([low, high])),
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
