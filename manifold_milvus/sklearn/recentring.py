"""Recentring as a step of a pipeline."""

# scikit-learn ships no annotations.
# mypy: allow-subclassing-any

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds.means import group_rows, mean_of, moved_to_origin, require_one_type
from manifold_milvus.sklearn.base import OnManifold

_NO_GROUPS = (
    "ManifoldRecentre got no groups, so it cannot tell whose points these are. scikit-learn does "
    "not pass them on with scoring=, in cross_val_predict, or without metadata routing. To score "
    "a model, take this step out of it, and score it on recentre(manifold, X, groups). Otherwise "
    "pass groups=, which may be one name for all points"
)


class ManifoldRecentre(OneToOneFeatureMixin, TransformerMixin, OnManifold):
    """``recentre`` as a step of a pipeline, for live use. To score a model, use ``recentre``.

    Every method needs ``groups``: each point's group, such as its subject, or one group for all.
    Under scikit-learn's metadata routing, it asks for them by itself.

    A group that ``fit`` or ``partial_fit`` saw is moved by the mean that they found, whatever batch
    its points come in. Any other group is moved by the mean of its points in the batch.
    """

    __metadata_request__fit: ClassVar = {"groups": True}
    __metadata_request__partial_fit: ClassVar = {"groups": True}
    __metadata_request__transform: ClassVar = {"groups": True}

    def fit(self, X: ArrayLike, y: Any = None, groups: Any = None) -> Self:
        """Find each group's mean. The points are not kept."""
        self._start(X).partial_fit(X, y, groups)
        for group, mean in self._means.items():
            self._members[group] = mean[None], self._members[group][1].sum(keepdims=True)
        return self

    def partial_fit(self, X: ArrayLike, y: Any = None, groups: Any = None) -> Self:
        """Register new groups from calibration trials, or add such trials to known groups.

        These trials are kept. A mean that ``fit`` found stands in for the points that it saw.
        """
        if not hasattr(self, "manifold_"):
            self._start(X)
        points = self._canonical(X)
        members = group_rows(_for_each(groups, len(points)), len(points))
        require_one_type([*self._members, *members])
        for group, rows in members.items():
            earlier, weights = self._members.get(group, (points[:0], np.ones(0)))
            together = np.concatenate([earlier, points[rows]])
            weights = np.append(weights, np.ones(len(rows)))
            self._members[group] = together, weights
            if weights.sum() > 1:  # a lone point has no mean to be moved by
                self._means[group] = mean_of(self.manifold_, together, weights)
        return self

    def transform(self, X: ArrayLike, groups: Any = None) -> Array:
        """Move each group's mean to the origin."""
        points = self._canonical(X)
        return moved_to_origin(self.manifold_, points, _for_each(groups, len(points)), self._means)

    def fit_transform(self, X: ArrayLike, y: Any = None, groups: Any = None) -> Array:
        return self.fit(X, y, groups).transform(X, groups)

    def _start(self, X: ArrayLike) -> Self:
        self._fit_manifold(self._validated(X, reset=True))
        # Each group's points, and their weights.
        self._members: dict[Any, tuple[Array, Array]] = {}
        self._means: dict[Any, Array] = {}
        return self


def _for_each(groups: Any, count: int) -> Any:
    if groups is None:
        raise InvalidInputError(_NO_GROUPS)
    return [groups] * count if np.isscalar(groups) else groups
