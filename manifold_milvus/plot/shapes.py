"""A few shapes, outlines or matrices side by side."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array
from manifold_milvus.descriptors import elastic_outline
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Elastic, Kendall, Manifold, Pose, TangentPCA, align
from manifold_milvus.plot.figures import as_links, axes_for, flattest_view

# Each of the pictures side by side is at most 1 wide.
_PITCH = 1.15
_BEHIND = "0.72"


def hits(
    manifold: Manifold,
    query: Any,
    points: Any,
    labels: Sequence[Any] | None = None,
    wrong: ArrayLike = False,
    ax: Axes | None = None,
    *,
    links: ArrayLike = (),
    overlay: bool = False,
) -> Axes:
    """A query beside its hits, the stack ``points``: shapes, outlines, or matrices as images.

    Shapes and outlines are turned to face the query, and with ``overlay`` each is drawn over it.
    Landmarks in 3-D are seen from the side on which the query is broadest.

    ``labels`` has a caption for each hit, by default its distance. ``wrong`` has a boolean for
    each, which marks it in red.
    """
    first, rest = manifold.stack(query), manifold.stack(points)
    if len(first) != 1:
        raise InvalidInputError(f"pass one query, not {len(first)}")
    both = np.concatenate([first, rest])
    manifold = manifold.fit(both)
    if labels is None:
        labels = [f"{distance:.3g}" for distance in manifold.distance(first, rest)]
    if len(labels) != len(rest) or np.shape(wrong) not in ((), (len(rest),)):
        raise InvalidInputError(f"labels and wrong need a value for each of {len(rest)} hits")
    if isinstance(manifold, Kendall | Elastic):
        both = align(manifold, both, first)
    colours = ["C0", *np.where(np.broadcast_to(wrong, len(rest)), "red", "0.2")]
    return _row(ax, manifold, both, ["query", *labels], colours, links, 0 if overlay else None)


def axis_ends(
    pca: TangentPCA,
    axis: int = 0,
    deviations: float = 2.0,
    ax: Axes | None = None,
    *,
    links: ArrayLike = (),
) -> Axes:
    """The mean between the shapes, outlines or matrices at the two ends of a principal axis.

    ``pca`` is from ``manifold_milvus.tangent_pca``. ``axis`` counts from 0, but from 1 in the
    captions. Each end is ``deviations`` standard deviations from the mean, and a shape or an
    outline is drawn over the mean, which is grey there.
    """
    points = pca.manifold.stack(pca.along(axis, [-deviations, 0, deviations]))
    low, high = (f"axis {axis + 1}, {sign}{deviations:g} SD" for sign in "−+")
    behind = 1 if isinstance(pca.manifold, Kendall | Elastic) else None
    return _row(ax, pca.manifold, points, [low, "mean", high], ["C0", "0.2", "C3"], links, behind)


def _row(
    ax: Axes | None,
    manifold: Manifold,
    points: Array,
    captions: Sequence[Any],
    colours: Sequence[str],
    links: ArrayLike,
    behind: int | None,
) -> Axes:
    """``behind`` is the number of the point that is drawn under each of the others."""
    is_shape = isinstance(manifold, Kendall | Elastic)
    if points.ndim != 3 or isinstance(manifold, Pose):
        raise InvalidInputError(
            "these points are not shapes, outlines or matrices; use tangent_pca, trajectory or disc"
        )
    if np.size(links) and not isinstance(manifold, Kendall):
        raise InvalidInputError("links join landmarks, and these points have none; drop links=")
    if behind is not None and not is_shape:
        raise InvalidInputError("only shapes and outlines can be overlaid; drop overlay=")

    ax = axes_for(ax, (1.5 * len(points), 1.7))
    if is_shape:
        height = _draw_shapes(ax, manifold, points, colours, links, behind)
    else:
        height = _draw_matrices(ax, points)
    bottom = -height / 2 - 0.08
    for place, (caption, colour) in enumerate(zip(captions, colours, strict=True)):
        ax.text(_PITCH * place, bottom, str(caption), color=colour, ha="center", va="top", size=8)
    right = _PITCH * (len(points) - 1) + 0.6
    ax.set(xlim=(-0.6, right), ylim=(bottom - 0.15, -bottom), aspect="equal")
    ax.set_axis_off()
    return ax


def _draw_shapes(
    ax: Axes,
    manifold: Manifold,
    points: Array,
    colours: Sequence[str],
    links: ArrayLike,
    behind: int | None,
) -> float:
    """All get one scale and one shift, which keeps their superimposition. Returns their height."""
    if isinstance(manifold, Elastic):
        shapes = elastic_outline(points)
        # The end of an axis is only nearly closed, so its gap is spread along it.
        gaps = shapes[:, -1:] - shapes[:, :1]
        shapes = shapes - gaps * np.linspace(-0.5, 0.5, shapes.shape[1])[:, None]
    else:
        shapes = points @ flattest_view(points[behind or 0])
    low, high = shapes.min(axis=(0, 1)), shapes.max(axis=(0, 1))
    shapes = (shapes - (low + high) / 2) / max(high - low)
    pairs = as_links(links, shapes.shape[1])

    def draw(shape: Array, colour: str, layer: int) -> None:
        style: Any = {"color": colour, "zorder": layer}
        if not isinstance(manifold, Elastic):
            ax.plot(*shape.T, "o", markersize=2.5 if len(shape) < 40 else 1.2, **style)
            ax.add_collection(LineCollection(list(shape[pairs]), linewidths=0.9, **style))
        elif behind is None:
            ax.fill(*shape.T, **style)
        else:
            ax.plot(*shape.T, linewidth=1.1, **style)

    for place, (shape, colour) in enumerate(zip(shapes, colours, strict=True)):
        shift = np.array([_PITCH * place, 0])
        if behind not in (None, place):
            draw(shapes[behind] + shift, _BEHIND, 1)
        draw(shape + shift, colour, 2)
    return float(np.ptp(shapes[..., 1]))


def _draw_matrices(ax: Axes, matrices: Array) -> float:
    """All get one scale of colours. Returns their height."""
    images = np.abs(matrices) if np.iscomplexobj(matrices) else matrices
    largest = np.abs(images).max()
    for place, image in enumerate(images):
        extent = _PITCH * place - 0.5, _PITCH * place + 0.5, -0.5, 0.5
        ax.imshow(image, "RdBu_r", vmin=-largest, vmax=largest, extent=extent)
    return 1.0
