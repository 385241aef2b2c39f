"""Pure geometry: the spaces, their distances and their means."""

from manifold_milvus.manifolds.base import Manifold
from manifold_milvus.manifolds.elastic import Elastic
from manifold_milvus.manifolds.euclidean import Euclidean
from manifold_milvus.manifolds.geometry import curved_search_radius
from manifold_milvus.manifolds.grassmann import Grassmann
from manifold_milvus.manifolds.hyperbolic import Hyperbolic
from manifold_milvus.manifolds.kendall import Kendall
from manifold_milvus.manifolds.means import cumulative_mean, karcher_mean
from manifold_milvus.manifolds.spd import HPD, SPD
from manifold_milvus.manifolds.sphere import Sphere
from manifold_milvus.manifolds.stiefel import Stiefel
from manifold_milvus.manifolds.validation import refuse

__all__ = [
    "HPD",
    "SPD",
    "Elastic",
    "Euclidean",
    "Grassmann",
    "Hyperbolic",
    "Kendall",
    "Manifold",
    "Sphere",
    "Stiefel",
    "cumulative_mean",
    "curved_search_radius",
    "karcher_mean",
    "refuse",
]
