"""How well rankings follow labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.source import Groups
from manifold_milvus.spectral.index import Quality

_SHALLOWEST, _DEEPEST = 20, 1000
_LEAST_GAIN = 0.5


def label_numbers(key: str, metadata: Sequence[dict[str, Any]]) -> Array:
    """A number for each row's label, or −1 where it has none."""
    groups = Groups()
    values = (row.get(key) for row in metadata)
    labels = np.fromiter((-1 if value is None else groups.number(value) for value in values), int)
    sizes = np.bincount(labels[labels >= 0])
    if len(sizes) < 2 or sizes.max() < 2:
        raise InvalidInputError(
            f"label={key!r} must name a field with two or more values, of which some rows share one"
        )
    return labels


def judged_depth(labels: Array) -> int:
    """Twice a usual class's size, so that a perfect ranking has room to show."""
    sizes = np.bincount(labels[labels >= 0])
    return int(
        min(
            np.clip(2 * np.median(sizes[labels[labels >= 0]]), _SHALLOWEST, _DEEPEST),
            len(labels) - 1,
        )
    )


def quality(found: Array, wanted: Array, relevant: Array, depth: int) -> Quality:
    """From a table of the hits' labels, each query's label, and how many rows have that one."""
    right = np.zeros((len(found), max(depth, 10)), bool)
    right[:, : found.shape[1]] = found[:, : right.shape[1]] == wanted[:, None]
    precisions = right.cumsum(axis=1) / np.arange(1, right.shape[1] + 1)
    averages = (precisions * right).sum(axis=1) / relevant.clip(1, depth)
    return Quality(
        mean_average_precision=100 * averages.mean(),
        precision_at_1=100 * right[:, 0].mean(),
        precision_at_10=100 * right[:, :10].mean(),
        depth=depth,
    )


def helps(plain: Quality, spectral: Quality) -> bool:
    return spectral.mean_average_precision >= plain.mean_average_precision + _LEAST_GAIN


def verdict(plain: Quality, spectral: Quality) -> str:
    figures = (
        f"mAP@{plain.depth} goes from {plain.mean_average_precision:.1f} to "
        f"{spectral.mean_average_precision:.1f}, and precision@10 from "
        f"{plain.precision_at_10:.1f} to {spectral.precision_at_10:.1f}"
    )
    if helps(plain, spectral):
        return f"Spectral ranking helps: {figures}."
    return f"Spectral ranking does not help on these labels: {figures}. Use plain search."
