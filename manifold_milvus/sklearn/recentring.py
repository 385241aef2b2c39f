"""Recentring as a step of a pipeline."""

# scikit-learn ships no annotations.
# mypy: allow-subclassing-any

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import (
    OneToOneFeatureMixin,
    TransformerMixin,
)
from sklearn.utils.validation import check_is_fitted

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.means import group_rows, mean_of, moved_to_origin
from manifold_milvus.sklearn.base import OnManifold


class ManifoldRecentre(OneToOneFeatureMixin, TransformerMixin, OnManifold):
    """``recentre`` as a step of a pipeline, as pyRiemann's ``TLCenter``.

    A group that ``fit`` saw is moved by its fitted mean, and any other by its own. After a fit with
    ``groups``, points that come without any are taken for one new group, such as a new subject.

    Parameters
    ----------
    manifold : Manifold or str, default "spd"
        A manifold, or a kind such as "spd" whose sizes come from the data.
    """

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
        groups : array_like, shape (n_points,), optional
            Each point's group, such as its subject. By default, all are one.

        Returns
        -------
        self
            Fitted.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
        self._fit_manifold(points := self._validated(X, reset=True))
        canonical = self.manifold_.prepare(points)
        members = group_rows(groups, len(canonical)).items()
        self._means = {group: mean_of(self.manifold_, canonical[rows]) for group, rows in members}
        return self

    def transform(self, X: ArrayLike, groups: ArrayLike | None = None) -> Array:
        """Move each group's mean to the origin.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape)
            Points of the manifold.
        groups : array_like, shape (n_points,), optional
            Each point's group, such as its subject. By default, all are one.

        Returns
        -------
        ndarray, shape (n_samples, *point_shape)
            The moved points.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        InvalidInputError
            If a new group has only one point.
        """
        check_is_fitted(self)
        manifold = self.manifold_
        canonical = manifold.prepare(self._validated(X, reset=False))
        moved = np.empty_like(canonical)
        for group, rows in group_rows(groups, len(canonical)).items():
            if (mean := self._means.get(group)) is None and len(rows) == 1:
                raise InvalidInputError(
                    f"row {rows[0]} is alone in a group that fit did not see, so it would become "
                    "the origin; pass its group, or more of that group's points"
                )
            mean = mean_of(manifold, canonical[rows]) if mean is None else mean
            moved[rows] = moved_to_origin(manifold, canonical[rows], mean)
        return manifold.from_canonical(moved)

    def fit_transform(self, X: ArrayLike, y: Any = None, groups: ArrayLike | None = None) -> Array:
        return self.fit(X, y, groups).transform(X, groups)
