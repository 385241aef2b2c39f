"""Pictures of the reports on a collection."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from manifold_milvus.adapters.report import EmbeddingReport
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.plot.figures import axes_for


def distances(report: EmbeddingReport, ax: Axes | None = None) -> Axes:
    """Vector against geodesic distance, from ``embedding_report``. Near the line is good."""
    ax = axes_for(ax)
    ax.scatter(
        report.geodesic, report.euclidean, s=6, alpha=0.4, linewidths=0, label="pairs of points"
    )
    ax.axline((0, 0), slope=1, color="0.3", linewidth=1, label="equal")
    ax.set(xlabel="geodesic distance", ylabel=f"distance between {report.vector} vectors")
    ax.set(xlim=(0, None), ylim=(0, None))
    ax.legend(loc="upper left")
    return ax


def recall(report: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """Recall against the number of candidates, from ``admin.evaluate``."""
    if not report["searches"]:
        raise InvalidInputError(
            "recall was not measured; evaluate with queries=50, or --queries 50"
        )
    ax = axes_for(ax)
    *fixed, default = report["searches"]
    counts = [line["candidates"] for line in fixed]
    ax.plot(counts, [line["recall"] for line in fixed], marker="o", label="fixed shortlist")
    label = f"default: {default['geodesics']:.0f} geodesics, {default['certified']:.0%} certified"
    ax.axhline(default["recall"], color="0.3", linestyle="--", linewidth=1, label=label)
    ax.set(xlabel="candidates", ylabel=f"recall@{report['limit']}", title=report["collection"])
    if counts:
        ax.set_xscale("log")
        ax.set_xticks(counts, list(map(str, counts)))
        ax.minorticks_off()
    ax.legend(loc="lower right")
    return ax


def spectrum(report: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """The kept eigenvalues under the filter h, from ``build_spectral``."""
    ax = axes_for(ax)
    values, alpha = np.asarray(report["eigenvalues"]), report["alpha"]
    grid = np.linspace(max(-1, values[-1] - (1 - values[-1]) / 2 - 0.01), 1, 500)
    curve, kept = ((1 - alpha) / (1 - alpha * x) for x in (grid, values))
    ax.plot(grid, curve, color="0.3", linewidth=1, label=f"h(λ) = (1 − α)/(1 − αλ), α = {alpha:g}")
    ax.vlines(values, 0, kept, linewidth=0.6, label=f"the {len(values)} kept eigenvalues")
    ax.set(xlabel="eigenvalue λ", ylabel="gain h(λ)", ylim=(0, 1.05))
    ax.legend(loc="upper left")
    return ax
