"""Pure geometry: the spaces, their distances and their means."""

from manifold_milvus.manifolds.base import Manifold
from manifold_milvus.manifolds.bounds import curved_search_radius
from manifold_milvus.manifolds.canonical import on_canonical
from manifold_milvus.manifolds.correlation import Correlation
from manifold_milvus.manifolds.elastic import Elastic
from manifold_milvus.manifolds.euclidean import Euclidean
from manifold_milvus.manifolds.grassmann import Grassmann
from manifold_milvus.manifolds.hyperbolic import Hyperbolic
from manifold_milvus.manifolds.kendall import Kendall
from manifold_milvus.manifolds.means import align, cumulative_mean, karcher_mean, recentre
from manifold_milvus.manifolds.pca import TangentPCA, tangent_pca
from manifold_milvus.manifolds.product import Product
from manifold_milvus.manifolds.rotation import Pose, Rotation
from manifold_milvus.manifolds.spd import HPD, SPD
from manifold_milvus.manifolds.sphere import Sphere
from manifold_milvus.manifolds.stiefel import Stiefel
from manifold_milvus.manifolds.validation import refuse

__all__ = [
    "HPD",
    "SPD",
    "Correlation",
    "Elastic",
    "Euclidean",
    "Grassmann",
    "Hyperbolic",
    "Kendall",
    "Manifold",
    "Pose",
    "Product",
    "Rotation",
    "Sphere",
    "Stiefel",
    "TangentPCA",
    "align",
    "cumulative_mean",
    "curved_search_radius",
    "karcher_mean",
    "on_canonical",
    "recentre",
    "refuse",
    "tangent_pca",
]
