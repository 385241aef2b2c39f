"""Pictures of points and of searches. They need the extra ``plot``.

Each function draws on the matplotlib axes ``ax``, or in a new figure, and returns the axes. Several
take ``links``: pairs of row numbers, or for a shape of landmark numbers, that are joined by lines.

``tangent_pca``, ``trajectory`` and ``disc`` show many points. They mark a ``query`` with a star,
and ring the ``hits``, which are row numbers. ``labels`` has a value for each point, and gives the
colours: classes get a legend, and measurements a colour bar.
"""

from manifold_milvus.extras import needs_extra

with needs_extra("plot"):
    from manifold_milvus.plot.clouds import disc, tangent_pca, trajectory
    from manifold_milvus.plot.figures import save
    from manifold_milvus.plot.reports import distances, recall, spectrum
    from manifold_milvus.plot.shapes import axis_ends, hits

__all__ = [
    "axis_ends",
    "disc",
    "distances",
    "hits",
    "recall",
    "save",
    "spectrum",
    "tangent_pca",
    "trajectory",
]
