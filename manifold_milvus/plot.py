"""Pictures of how a search behaves. Each draws on ``ax``, or in a new figure, and returns it."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.adapters.report import EmbeddingReport
from manifold_milvus.arrays import Array
from manifold_milvus.descriptors import elastic_outline
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.extras import needs_extra
from manifold_milvus.manifolds import Elastic, Kendall, Manifold
from manifold_milvus.manifolds.means import align, group_rows, mean_of

with needs_extra("plot"):
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["distances", "hits", "recall", "save", "spectrum", "tangent_pca"]

# Each class has a colour of its own up to ten, and beyond that another marker.
_MARKERS, _COLOURS = "os^Dv", 10
# Whole numbers count as classes unless there are more than this.
_MOST_CLASSES = 30
# Each of the pictures side by side is 1 wide.
_PITCH = 1.25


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
    if not report["searches"]:
        raise InvalidInputError(
            "recall was not measured; evaluate with queries=50, or --queries 50"
        )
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
        They give the colours: classes get a legend, and measurements a colour bar.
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
    # A manifold of one dimension gets a second component of zeros.
    components = np.pad(directions, ((0, 1), (0, 0)))[:2].T
    shares = np.append(spreads**2, 0) / (np.sum(spreads**2) or 1)
    plane = tangents @ components

    ax = _axes(ax)
    _scatter(ax, plane, labels)
    if len(rows):
        x, y = plane[rows.astype(int)].T
        ax.scatter(x, y, s=60, color="none", edgecolors="k", label="hits")
    if query is not None:
        x, y = (manifold.canonical_log(mean, manifold.prepare(query)) @ components).T
        ax.scatter(x, y, s=160, marker="*", color="red", label="query")
    ax.set(xlabel=f"axis 1, {shares[0]:.0%} of the variance", ylabel=f"axis 2, {shares[1]:.0%}")
    ax.set_aspect("equal", "datalim")
    if ax.get_legend_handles_labels()[0]:
        below: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.15), "frameon": False}
        ax.legend(ncols=7, fontsize="small", handletextpad=0.1, columnspacing=1, **below)
    return ax


def _scatter(ax: Axes, plane: Array, labels: ArrayLike | None) -> None:
    values, style = np.asarray(labels), dict[str, Any](s=14, alpha=0.8, linewidths=0)
    if values.shape == (len(plane),) and _are_measurements(values):
        marks = ax.scatter(plane[:, 0], plane[:, 1], c=values, **style)
        ax.figure.colorbar(marks, ax=ax)
        return
    for number, (label, rows) in enumerate(group_rows(labels, len(plane)).items()):
        marker = _MARKERS[number // _COLOURS % len(_MARKERS)]
        x, y = plane[rows].T
        ax.scatter(x, y, color=f"C{number % _COLOURS}", marker=marker, label=label, **style)


def _are_measurements(values: Array) -> bool:
    if values.dtype.kind not in "iuf":
        return False
    return bool(np.any(values % 1 != 0)) or len(np.unique(values)) > _MOST_CLASSES


def hits(
    manifold: Manifold,
    query: Any,
    points: Any,
    labels: Sequence[Any] | None = None,
    wrong: ArrayLike = False,
    ax: Axes | None = None,
) -> Axes:
    """A query beside its hits. Shapes and outlines are turned to face it, and matrices are images.

    Parameters
    ----------
    manifold : Manifold
        ``Kendall``, ``Elastic``, or one whose points are matrices.
    query : array_like, shape point_shape
        It is drawn first.
    points : array_like, shape (n_hits, *point_shape)
        The hits.
    labels : sequence, optional
        A caption for each hit. By default, its distance.
    wrong : array_like of bool, shape (n_hits,), optional
        The hits to mark in red.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        What was drawn on.

    Raises
    ------
    InvalidInputError
        If the points are no shapes, outlines or matrices, or there is more than one query.
    """
    first, rest = manifold.stack(query), manifold.stack(points)
    if len(first) != 1 or first.ndim != 3:
        raise InvalidInputError("pass one shape, outline or matrix; for others, use tangent_pca")
    both = np.concatenate([first, rest])
    manifold = manifold.fit(both)
    if labels is None:
        labels = [f"{distance:.3g}" for distance in manifold.distance(first, rest)]
    if len(labels) != len(rest) or np.shape(wrong) not in ((), (len(rest),)):
        raise InvalidInputError(f"labels and wrong need a value for each of {len(rest)} hits")
    colours = ["C0", *np.where(np.broadcast_to(wrong, len(rest)), "red", "0.2")]

    if ax is None:
        ax = plt.subplots(figsize=(_PITCH * len(both), 1.6), layout="constrained")[1]
    if isinstance(manifold, Kendall | Elastic):
        _draw_shapes(ax, manifold, align(manifold, both, first), colours)
    else:
        _draw_matrices(ax, both)
    for place, (caption, colour) in enumerate(zip(["query", *labels], colours, strict=True)):
        ax.text(_PITCH * place, -0.6, str(caption), color=colour, ha="center", va="top", size=8)
    ax.set(xlim=(-0.6, _PITCH * len(rest) + 0.6), ylim=(-0.85, 0.6), aspect="equal")
    ax.set_axis_off()
    return ax


def _draw_shapes(ax: Axes, manifold: Manifold, points: Array, colours: Sequence[str]) -> None:
    is_outline = isinstance(manifold, Elastic)
    vertices = elastic_outline(points) if is_outline else points[..., :2]
    middles = (vertices.min(axis=1, keepdims=True) + vertices.max(axis=1, keepdims=True)) / 2
    vertices = (vertices - middles) / np.ptp(vertices, axis=1).max()
    for place, (shape, colour) in enumerate(zip(vertices, colours, strict=True)):
        x, y = shape[:, 0] + _PITCH * place, shape[:, 1]
        if is_outline:
            ax.fill(x, y, color=colour)
        else:
            ax.plot(x, y, color=colour, marker="o", markersize=3, linewidth=0.5)


def _draw_matrices(ax: Axes, matrices: Array) -> None:
    images = np.abs(matrices) if np.iscomplexobj(matrices) else matrices
    largest = np.abs(images).max()
    for place, image in enumerate(images):
        extent = _PITCH * place - 0.5, _PITCH * place + 0.5, -0.5, 0.5
        ax.imshow(image, "RdBu_r", vmin=-largest, vmax=largest, extent=extent)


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
