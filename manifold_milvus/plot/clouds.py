"""Many points in one plane: on principal axes, along a trajectory, or in the Poincaré disc."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Circle
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array, norms
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Hyperbolic, Manifold, Pose, pca
from manifold_milvus.manifolds.means import group_rows
from manifold_milvus.manifolds.sphere import with_lengths
from manifold_milvus.manifolds.validation import as_numbers
from manifold_milvus.plot.figures import as_links, as_rows, axes_for, flattest_view

# Each class has a colour of its own up to ten, and beyond that another marker.
_MARKERS, _COLOURS = "os^Dv", 10
# Whole numbers count as classes unless there are more than this.
_MOST_CLASSES = 30
_MOST_ARROWS = 40
# Radii in the disc: one that cannot be told from the rim, and one that can.
_RIM, _ROOMY = 0.99, 0.85


def tangent_pca(
    manifold: Manifold,
    points: Any,
    query: Any = None,
    hits: ArrayLike = (),
    labels: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The points on the two leading axes of ``manifold_milvus.tangent_pca``."""
    found = pca.tangent_pca(manifold, points)
    # Points with only one axis get a second one of zeros.
    view, shares = np.eye(len(found.shares), 2), np.append(found.shares, 0)
    plane = found.scores @ view
    ax = axes_for(ax)
    _scatter(ax, plane, labels)
    _mark(ax, plane, hits, None if query is None else found.transform(query) @ view)
    ax.set(xlabel=f"axis 1, {shares[0]:.0%} of the variance", ylabel=f"axis 2, {shares[1]:.0%}")
    ax.locator_params(nbins=5)  # scores are often small, and their labels long
    ax.set_aspect("equal", "datalim")
    return ax


def trajectory(
    poses: Any,
    query: Any = None,
    hits: ArrayLike = (),
    labels: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    links: ArrayLike = (),
) -> Axes:
    """Points of ``Pose`` in their order, seen along the coordinate in which they move least.

    Arrows show the body's axis that points most nearly along its way. Links are red, as suits
    loop closures.
    """
    matrices = _some(Pose(), poses)
    turns, places = matrices[:, :, :3], matrices[:, :, 3]
    shown = np.sort(np.argsort(-places.var(axis=0), kind="stable")[:2])
    plane, pairs = places[:, shown], as_links(links, len(places))

    ax = axes_for(ax)
    ax.plot(*plane.T, color="0.6", linewidth=1, zorder=0)
    if labels is not None:
        _scatter(ax, plane, labels)
    some = slice(None, None, len(plane) // _MOST_ARROWS + 1)
    headings = (turns[some] @ _forward(turns, places))[:, shown]
    arrows: Any = {"angles": "xy", "pivot": "middle", "scale": 35, "width": 0.003}
    ax.quiver(*plane[some].T, *headings.T, color="0.25", **arrows)
    if len(pairs):
        # The ends of a loop closure nearly coincide, so they get dots too.
        ax.add_collection(LineCollection(list(plane[pairs]), colors="C3", linewidths=1))
        x, y = plane[np.unique(pairs)].T
        ax.scatter(x, y, s=8, color="C3", linewidths=0, label="links")
    _mark(ax, plane, hits, None if query is None else Pose().validate(query)[:, shown, 3])
    ax.set(xlabel="xyz"[shown[0]], ylabel="xyz"[shown[1]])
    ax.set_aspect("equal", "datalim")
    return ax


def _forward(turns: Array, places: Array) -> Array:
    """A vehicle's x axis, or a camera's z or −z."""
    travel = np.einsum("nij,ni->j", turns[:-1], np.diff(places, axis=0))
    axis = np.abs(travel).argmax()
    return np.asarray(np.copysign(np.eye(3)[axis], travel[axis]))


def disc(
    points: ArrayLike,
    query: Any = None,
    hits: ArrayLike = (),
    labels: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    links: ArrayLike = (),
) -> Axes:
    """Points of ``Hyperbolic`` in the Poincaré disc. Links are drawn as geodesics.

    Beyond two dimensions, each point keeps its distance from the centre, and takes its direction
    from the plane that fits the points best. If most points would vanish in the rim, all those
    distances are shortened by one factor, which the title gives.
    """
    ball = Hyperbolic(n=np.atleast_1d(as_numbers(points)).shape[-1])
    vectors = _some(ball, points)
    view, usual_radius = flattest_view(vectors), np.median(norms(vectors))
    scale = 1.0 if usual_radius < _RIM else np.arctanh(_ROOMY) / np.arctanh(usual_radius)

    def in_plane(some: Array) -> Array:
        return with_lengths(some @ view, np.tanh(scale * np.arctanh(norms(some))))

    plane = in_plane(vectors)
    arcs = [_geodesic(*ends) for ends in plane[as_links(links, len(plane))]]
    ax = axes_for(ax, (5, 5))
    ax.add_patch(Circle((0, 0), 1, fill=False, color="0.3", linewidth=1))
    ax.add_collection(LineCollection(arcs, colors="0.7", linewidths=0.6, zorder=0))
    ax.set(xlim=(-1.05, 1.05), ylim=(-1.05, 1.05), aspect="equal")
    ax.set_axis_off()
    if scale < 1:
        ax.set_title(f"distances from the centre × {scale:.2g}", size="small")
    _scatter(ax, plane, labels)
    _mark(ax, plane, hits, None if query is None else in_plane(ball.validate(query)))
    return ax


def _geodesic(start: Array, end: Array) -> Array:
    """A straight line from the centre, carried to ``start`` by a Möbius map."""
    a, b = complex(*start), complex(*end)
    line = np.linspace(0, 1, 50) * (b - a) / (1 - a.conjugate() * b)
    arc = (line + a) / (1 + a.conjugate() * line)
    return np.column_stack([arc.real, arc.imag])


def _some(manifold: Manifold, points: Any) -> Array:
    if not len(valid := manifold.validate(points)):
        raise InvalidInputError("a picture needs at least one point")
    return valid


def _scatter(ax: Axes, plane: Array, labels: ArrayLike | None) -> None:
    # Dots shrink in a crowd, so that its density shows.
    size = float(np.clip(14_000 / len(plane), 1, 14))
    values, style = np.asarray(labels), dict[str, Any](s=size, alpha=0.8, linewidths=0)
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


def _mark(ax: Axes, plane: Array, hits: ArrayLike, queries: Array | None) -> None:
    """The hits and the query, and a legend of all that has a label."""
    if len(rows := as_rows("hits", hits, len(plane)).ravel()):
        x, y = plane[rows].T
        ax.scatter(x, y, s=60, color="none", edgecolors="k", label="hits")
    if queries is not None:
        x, y = queries.T
        ax.scatter(x, y, s=160, marker="*", color="red", edgecolors="w", label="query")
    if ax.get_legend_handles_labels()[0]:
        below: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "frameon": False}
        below["borderaxespad"] = 4 if ax.axison else 0  # room for the ticks and the axis's label
        ax.legend(ncols=6, fontsize="small", handletextpad=0.1, columnspacing=1, **below)
