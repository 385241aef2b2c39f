"""Pictures of how a search behaves. Each draws on ``ax``, or in a new figure, and returns it."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.adapters.report import EmbeddingReport
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.extras import needs_extra
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.means import group_rows, mean_of

with needs_extra("plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["distances", "recall", "save", "spectrum", "tangent_pca"]


def distances(report: EmbeddingReport, ax: Axes | None = None) -> Axes:
    """Vector against geodesic distance, from ``embedding_report``. Near the line is good.

    Parameters
    ----------
    report : EmbeddingReport
        From ``embedding_report``.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        What was drawn on.
    """
    ax = _axes(ax)
    ax.scatter(
        report.geodesic, report.euclidean, s=6, alpha=0.4, linewidths=0, label="pairs of points"
    )
    ax.axline((0, 0), slope=1, color="0.3", linewidth=1, label="equal")
    ax.set(xlabel="geodesic distance", ylabel=f"distance between {report.vector} vectors")
    ax.set(xlim=(0, None), ylim=(0, None))
    ax.legend(loc="upper left")
    return ax


def recall(report: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """Recall against the number of candidates, from ``admin.evaluate``.

    Parameters
    ----------
    report : Evaluation
        From ``admin.evaluate``.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        What was drawn on.
    """
    ax = _axes(ax)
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
    """The kept eigenvalues under the filter h, from ``build_spectral``.

    Parameters
    ----------
    report : SpectralReport
        From ``build_spectral``.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        What was drawn on.
    """
    ax = _axes(ax)
    values, alpha = np.asarray(report["eigenvalues"]), report["alpha"]
    grid = np.linspace(max(-1, values[-1] - (1 - values[-1]) / 2 - 0.01), 1, 500)
    curve, kept = ((1 - alpha) / (1 - alpha * x) for x in (grid, values))
    ax.plot(grid, curve, color="0.3", linewidth=1, label=f"h(λ) = (1 − α)/(1 − αλ), α = {alpha:g}")
    ax.vlines(values, 0, kept, linewidth=0.6, label=f"the {len(values)} kept eigenvalues")
    ax.set(xlabel="eigenvalue λ", ylabel="gain h(λ)", ylim=(0, 1.05))
    ax.legend(loc="upper left")
    return ax


def tangent_pca(
    manifold: Manifold,
    points: Any,
    query: Any = None,
    hits: ArrayLike = (),
    labels: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The points on the two leading axes of the tangent space at their mean.

    Parameters
    ----------
    manifold : Manifold
        The space that the points lie in.
    points : array_like, shape (n_points, *point_shape)
        Points of the manifold.
    query : array_like, shape point_shape, optional
        Marked with a star.
    hits : array_like of int, optional
        Row numbers of ``points``, which are ringed.
    labels : array_like, shape (n_points,), optional
        They give the colours.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        What was drawn on.

    Raises
    ------
    InvalidPointError
        If a point is not on the manifold. ``index`` is the first bad row.
    """
    manifold = manifold.fit(points)
    canonical, rows = manifold.prepare(points), np.asarray(hits).ravel()
    if len(canonical) < 2 or not np.isin(rows, np.arange(len(canonical))).all():
        raise InvalidInputError("pass two or more points, and for hits their row numbers")
    mean = mean_of(manifold, canonical)
    tangents = manifold.canonical_log(mean, canonical)
    _, spreads, directions = np.linalg.svd(tangents, full_matrices=False)
    axes, ax = np.pad(directions, ((0, 1), (0, 0)))[:2].T, _axes(ax)
    plane, shares = tangents @ axes, np.append(spreads**2, 0) / (np.sum(spreads**2) or 1)
    for label, members in group_rows(labels, len(plane)).items():
        ax.scatter(
            x=plane[members, 0], y=plane[members, 1], s=10, alpha=0.6, linewidths=0, label=label
        )
    if len(rows):
        x, y = plane[rows.astype(int)].T
        ax.scatter(x, y, s=60, color="none", edgecolors="k", label="hits")
    if query is not None:
        x, y = (manifold.canonical_log(mean, manifold.prepare(query)) @ axes).T
        ax.scatter(x, y, s=160, marker="*", color="red", label="query")
    ax.set(xlabel=f"axis 1, {shares[0]:.0%} of the variance", ylabel=f"axis 2, {shares[1]:.0%}")
    ax.set_aspect("equal", "datalim")
    if ax.get_legend_handles_labels()[0]:
        ax.legend()
    return ax


def save(ax: Axes, path: str | PathLike[str]) -> None:
    """Write the figure in the format of the path's suffix, and close it.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        From any function here.
    path : str or path
        Such as ``recall.png``.

    Raises
    ------
    InvalidInputError
        If the suffix names no format.
    """
    figure = cast(Figure, ax.figure)
    try:
        figure.savefig(path, dpi=150)
    except ValueError as error:
        raise InvalidInputError(f"cannot save {path}: {error}") from error
    finally:
        plt.close(figure)


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(figsize=(6, 4), layout="constrained")[1] if ax is None else ax
