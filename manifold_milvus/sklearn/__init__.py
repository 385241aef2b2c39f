"""Estimators that take stacks of points. They need the extra ``sklearn``.

Their methods and arguments are scikit-learn's, but ``X`` has the shape (n_samples, *point_shape).
A point that is not on the manifold raises ``InvalidPointError``, whose ``index`` is its row.

Each takes a ``manifold``, or a kind such as "spd" whose sizes ``fit`` takes from the data. Those
that find ``n_neighbors`` neighbours also take these:

- ``candidates`` measures only a shortlist of this length, which is faster and may miss neighbours.
- ``uri`` keeps the points in this Milvus, not in memory. Their collection is dropped with the last
  estimator that uses it. Once one is pickled the collection stays, until ``drop`` removes it.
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
