"""What all estimators share: a manifold, and points that are checked against it."""

# scikit-learn ships no annotations.
# mypy: allow-subclassing-any

from typing import Any

import numpy as np
from sklearn.base import (
    BaseEstimator,
)
from sklearn.utils.validation import validate_data

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold, Product
from manifold_milvus.manifolds.choice import as_choice


class OnManifold(BaseEstimator):
    manifold: Manifold | str

    def _validated(self, X: Any, *y: Any, reset: bool, **checks: Any) -> Any:
        if isinstance(self.manifold, Product):
            X = self.manifold.stack(X)
        if len(as_choice(self.manifold).axes) == 1:
            return validate_data(self, X, *y, reset=reset, dtype=[np.float64, np.float32], **checks)
        # The manifold checks matrices itself, names the bad row, and may take complex ones.
        if not y:
            return np.asarray(X)
        if len(targets := validate_data(self, y=y[0], **checks)) != len(X):
            raise InvalidInputError(f"there are {len(targets)} targets for {len(X)} points")
        return np.asarray(X), targets

    def _fit_manifold(self, points: Array) -> None:
        manifold = self.manifold
        if not isinstance(manifold, Manifold):
            manifold = as_choice(manifold).sized(points.shape[1:])
        self.manifold_ = manifold.fit(points)
