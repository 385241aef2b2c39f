"""Recentring as a step of a pipeline."""

# scikit-learn ships no annotations.
# mypy: allow-subclassing-any

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.means import group_rows, mean_of, moved_to_origin
from manifold_milvus.sklearn.base import OnManifold

_NO_GROUPS = (
    "ManifoldRecentre was fitted with groups, and these points have none, so they are moved by the "
    "mean of all fitted points; pass groups=, in a pipeline with enable_metadata_routing=True"
)


class ManifoldRecentre(OneToOneFeatureMixin, TransformerMixin, OnManifold):
    """``recentre`` as a step of a pipeline.

    A group that ``fit`` or ``partial_fit`` saw is moved by the mean that they found, whatever batch
    its points come in. Any other group is moved by the mean of its points in the batch. Under
    scikit-learn's metadata routing, it asks for ``groups`` by itself.

    Parameters
    ----------
    manifold : Manifold or str, default "spd"
        A manifold, or a kind such as "spd" whose sizes come from the data.
    """

    __metadata_request__fit: ClassVar = {"groups": True}
    __metadata_request__partial_fit: ClassVar = {"groups": True}
    __metadata_request__transform: ClassVar = {"groups": True}

    def __init__(self, manifold: Manifold | str = "spd") -> None:
        self.manifold = manifold

    def fit(self, X: ArrayLike, y: Any = None, groups: ArrayLike | None = None) -> Self:
        """Find each group's mean.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape)
            Points of the manifold.
        y : None, optional
            Not used.
        groups : array_like, shape (n_samples,), optional
            Each point's group, such as its subject.

        Returns
        -------
        self
            Fitted.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
        points = self._validated(X, reset=True)
        self._fit_manifold(points)
        self._members: dict[Any, Array] = {}
        self._means: dict[Any, Array] = {}
        return self._register(self.manifold_.prepare(points), groups)

    def partial_fit(self, X: ArrayLike, y: Any = None, groups: Any = None) -> Self:
        """Register new groups from calibration trials, or add such trials to known groups.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape)
            Points of the manifold.
        y : None, optional
            Not used.
        groups : array_like, shape (n_samples,), optional
            Each point's group, such as its subject, or one group for all.

        Returns
        -------
        self
            Fitted.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
        if not hasattr(self, "manifold_"):
            return self.fit(X, y, groups)
        if groups is None and None not in self._members:
            raise InvalidInputError("fit had groups, so say with groups= whose points these are")
        return self._register(self._canonical(X), groups)

    def transform(self, X: ArrayLike, groups: Any = None) -> Array:
        """Move each group's mean to the origin.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape)
            Points of the manifold.
        groups : array_like, shape (n_samples,), optional
            Each point's group, such as its subject, or one group for all.

        Returns
        -------
        ndarray, shape (n_samples, *point_shape)
            The moved points.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
        points = self._canonical(X)
        members = _rows_by_group(groups, len(points))
        means = [self._mean_of(group, points, rows) for group, rows in members.items()]
        return moved_to_origin(self.manifold_, points, members.values(), means)

    def _mean_of(self, group: Any, points: Array, rows: list[int]) -> Array:
        if group in self._means:
            return self._means[group]
        if group is None:
            warnings.warn(_NO_GROUPS, stacklevel=2)
            return mean_of(self.manifold_, np.concatenate(list(self._members.values())))
        if len(rows) == 1:
            raise InvalidInputError(
                f"row {rows[0]} is alone in a group that fit did not see, so it would become "
                "the origin; first pass some of that group's points to partial_fit"
            )
        return mean_of(self.manifold_, points[rows])

    def fit_transform(self, X: ArrayLike, y: Any = None, groups: ArrayLike | None = None) -> Array:
        return self.fit(X, y, groups).transform(X, groups)

    def _register(self, points: Array, groups: Any) -> Self:
        for group, rows in _rows_by_group(groups, len(points)).items():
            members = np.concatenate([self._members.get(group, points[:0]), points[rows]])
            self._members[group], self._means[group] = members, mean_of(self.manifold_, members)
        return self


def _rows_by_group(groups: Any, count: int) -> dict[Any, list[int]]:
    each: Any = [groups] * count if np.isscalar(groups) else groups
    return group_rows(each, count)
