"""What all estimators share: a manifold, and points that are checked against it."""

# scikit-learn ships no annotations.
# mypy: allow-subclassing-any

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice, as_choice

_NESTED = "manifold__"
# These take tuples, or SciPy's objects, which scikit-learn's checks do not know.
_KINDS_WITH_OWN_FORMS = "product", "pose", "rotation"
_FLOATS = [np.float64, np.float32]


class OnManifold(BaseEstimator):
    def __init__(self, manifold: Manifold | str = "spd") -> None:
        self.manifold: Manifold | ManifoldChoice | str = manifold

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """With ``deep``, the manifold's arguments too, as in ``manifold__metric``."""
        params = dict(super().get_params(deep))
        if deep and isinstance(self.manifold, Manifold):
            params |= {_NESTED + name: value for name, value in self.manifold}
        return params

    def set_params(self, **params: Any) -> Self:
        """A manifold never changes, so ``manifold__metric`` and the like replace it."""
        nested = [name for name in params if name.startswith(_NESTED)]
        changes = {name.removeprefix(_NESTED): params.pop(name) for name in nested}
        super().set_params(**params)
        if changes:
            self.manifold = _changed(self.manifold, changes)
        return self

    def _validated(self, X: Any, *, reset: bool) -> Any:
        X, are_vectors = self._stacked(X)
        if are_vectors:
            return validate_data(self, X, reset=reset, dtype=_FLOATS)
        # The manifold checks matrices itself, names the bad row, and may take complex ones.
        return np.asarray(X)

    def _validated_with_targets(self, X: Any, y: Any, **checks: Any) -> Any:
        X, are_vectors = self._stacked(X)
        if are_vectors:
            return validate_data(self, X, y, dtype=_FLOATS, **checks)
        if len(targets := validate_data(self, y=y, **checks)) != len(X):
            raise InvalidInputError(f"there are {len(targets)} targets for {len(X)} points")
        return np.asarray(X), targets

    def _stacked(self, X: Any) -> tuple[Any, bool]:
        """The points, and whether each is a vector, as scikit-learn expects."""
        choice = as_choice(self.manifold)
        if choice.kind in _KINDS_WITH_OWN_FORMS:
            X = choice.sized(()).stack(X)
        return X, len(choice.axes) == 1

    def _fit_manifold(self, points: Array) -> None:
        manifold = self.manifold
        if not isinstance(manifold, Manifold):
            manifold = as_choice(manifold).sized(points.shape[1:])
        self.manifold_ = manifold.fit(points)

    def _canonical(self, X: Any) -> Array:
        check_is_fitted(self)
        return self.manifold_.prepare(self._validated(X, reset=False))


def _changed(
    manifold: Manifold | ManifoldChoice | str, changes: dict[str, Any]
) -> Manifold | ManifoldChoice:
    if isinstance(manifold, Manifold):
        choice = ManifoldChoice(manifold.kind, changes).over(manifold)
        return type(manifold)(**choice.fields)
    choice = as_choice(manifold)
    return ManifoldChoice(choice.kind, choice.fields | changes)
