"""Estimators that take stacks of points. They need the extra ``sklearn``.

Their methods and arguments are scikit-learn's, but ``X`` has the shape (n_samples, *point_shape).
A point that is not on the manifold raises ``InvalidPointError``, whose ``index`` is its row.
"""

from manifold_milvus.extras import needs_extra

with needs_extra("sklearn"):
    from manifold_milvus.sklearn.means import ManifoldNearestMean, ManifoldTangentSpace
    from manifold_milvus.sklearn.neighbors import (
        ManifoldKNeighborsClassifier,
        ManifoldKNeighborsRegressor,
        ManifoldKNeighborsTransformer,
        ManifoldNearestNeighbors,
    )
    from manifold_milvus.sklearn.recentring import ManifoldRecentre

__all__ = [
    "ManifoldKNeighborsClassifier",
    "ManifoldKNeighborsRegressor",
    "ManifoldKNeighborsTransformer",
    "ManifoldNearestMean",
    "ManifoldNearestNeighbors",
    "ManifoldRecentre",
    "ManifoldTangentSpace",
]
