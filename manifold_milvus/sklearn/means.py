"""The two baselines that rest on means: the tangent space, and the nearest class mean."""

# scikit-learn ships no annotations.
# mypy: allow-subclassing-any

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from manifold_milvus.arrays import Array
from manifold_milvus.manifolds.means import as_given, group_means, mean_of
from manifold_milvus.sklearn.base import OnManifold


class ManifoldTangentSpace(ClassNamePrefixFeaturesOutMixin, TransformerMixin, OnManifold):
    """Points to their log maps at the mean ``reference_``, as pyRiemann's ``TangentSpace``."""

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Find the mean."""
        points = self._validated(X, reset=True)
        self._fit_manifold(points)
        manifold = self.manifold_
        self.reference_ = as_given(manifold, mean_of(manifold, manifold.prepare(points)))
        self._pole = manifold.prepare(self.reference_)[0]
        self._n_features_out = self.manifold_.dim
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Tangent vectors in orthonormal coordinates, of shape (n_samples, dim)."""
        points = self._canonical(X)
        return self.manifold_.canonical_log(self._pole, points)

    def inverse_transform(self, X: ArrayLike) -> Any:
        """Map vectors back onto the manifold."""
        check_is_fitted(self)
        return self.manifold_.exp(self.reference_, X)


class ManifoldNearestMean(
    ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, OnManifold
):
    """The class whose mean is nearest, as pyRiemann's ``MDM``. ``means_`` follows ``classes_``."""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Find each class's mean."""
        points, labels = self._validated_with_targets(X, y)
        check_classification_targets(labels)
        self._fit_manifold(points)
        self.classes_ = np.unique(labels)
        manifold, canonical = self.manifold_, self.manifold_.prepare(points)
        self._means = group_means(manifold, (canonical[labels == c] for c in self.classes_))
        self.means_ = manifold.present(manifold.from_canonical(self._means))
        self._n_features_out = len(self.classes_)
        return self

    def transform(self, X: ArrayLike) -> Array:
        """The distance to each class's mean, in the order of ``classes_``."""
        points = self._canonical(X)
        rows, means = np.indices((len(points), len(self._means))).reshape(2, -1)
        distances = self.manifold_.pair_distances(points, rows, self._means, means)
        return distances.reshape(len(points), len(self._means))

    def predict_proba(self, X: ArrayLike) -> Array:
        """Shares in proportion to exp(−d²), in the order of ``classes_``."""
        return np.asarray(softmax(-(np.asarray(self.transform(X)) ** 2), axis=1))

    def predict(self, X: ArrayLike) -> Array:
        """Name the class of the nearest mean."""
        nearest = np.asarray(self.transform(X)).argmin(axis=1)
        return np.asarray(self.classes_[nearest])
