"""Search radii that several spaces share."""

import numpy as np

from manifold_milvus.arrays import Array


def curved_search_radius(
    distance: Array, query_norm: Array, curvature: float, injectivity_radius: float
) -> Array:
    """The log map's search radius where sectional curvature is at most ``curvature`` > 0.

    A path of length d from the query stays within r + d of the pole. Inside the injectivity
    radius the log map stretches it by at most s / sin s, with s = √curvature·(r + d) (Rauch).
    Elsewhere the triangle inequality through the pole gives 2r + d.
    """
    reach = np.asarray(query_norm + distance, float)
    inside = reach < injectivity_radius
    angle = np.where(inside, reach, 0) * curvature**0.5 + 1e-20
    within = np.where(inside, distance * (angle / np.sin(angle)), np.inf)
    return np.asarray(np.minimum(within, reach + query_norm))


def chords(angles: Array) -> Array:
    """Of arcs on the unit sphere."""
    return np.asarray(2 * np.sin(np.minimum(angles, np.pi) / 2))
