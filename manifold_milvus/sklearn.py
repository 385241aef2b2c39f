"""Nearest-neighbour estimators that take stacks of points, in memory or in Milvus."""

# scikit-learn ships no annotations.
# mypy: allow-subclassing-any

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from manifold_milvus.arrays import Array
from manifold_milvus.client import ManifoldClient
from manifold_milvus.errors import CollectionExistsError, InvalidInputError
from manifold_milvus.extras import needs_extra
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import as_choice
from manifold_milvus.search.results import SearchResults
from manifold_milvus.search.snapshot import Snapshot
from manifold_milvus.store.connection import token_from_environment

with needs_extra("sklearn"):
    from filelock import FileLock
    from sklearn.base import (
        BaseEstimator,
        ClassifierMixin,
        ClassNamePrefixFeaturesOutMixin,
        TransformerMixin,
    )
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = [
    "ManifoldKNeighborsClassifier",
    "ManifoldKNeighborsTransformer",
    "ManifoldNearestNeighbors",
]


class _Neighbors(BaseEstimator):
    """``manifold`` is a manifold, or a kind such as "spd" whose sizes ``fit`` takes from the data.

    With a ``uri``, ``fit`` stores the points in a collection that is named after their content, so
    folds and parallel jobs never collide and an equal fit stores nothing twice. It outlives the
    estimator, as a pickled one needs it; ``drop`` removes it.
    """

    def __init__(
        self, manifold: Manifold | str = "spd", n_neighbors: int = 5, *, uri: str | None = None
    ) -> None:
        self.manifold = manifold
        self.n_neighbors = n_neighbors
        self.uri = uri

    def kneighbors(
        self,
        X: ArrayLike | None = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
    ) -> Any:
        """Distances and row numbers. Without ``X``, of each fitted point, leaving itself out."""
        check_is_fitted(self)
        count = self.n_neighbors if n_neighbors is None else n_neighbors
        available = self.n_samples_fit_ - (X is None)
        if not isinstance(count, Integral) or not 1 <= count <= available:
            raise InvalidInputError(
                f"n_neighbors must be from 1 to {available} with "
                f"n_samples = {self.n_samples_fit_}, not {count!r}"
            )
        results = self._search(X, limit=count)
        return (results.distances, results.ids) if return_distance else results.ids

    def kneighbors_graph(
        self, X: ArrayLike | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> sparse.csr_matrix:
        """A sparse (queries, fitted points) matrix of ones or distances, each row nearest first."""
        if mode not in ("connectivity", "distance"):
            raise InvalidInputError(f'mode must be "connectivity" or "distance", not {mode!r}')
        distances, rows = self.kneighbors(X, n_neighbors)
        values = distances if mode == "distance" else np.ones(distances.shape)
        starts = np.arange(len(rows) + 1) * rows.shape[1]
        return sparse.csr_matrix(
            (values.ravel(), rows.ravel(), starts), (len(rows), self.n_samples_fit_)
        )

    def drop(self) -> None:
        """Remove the collection that ``fit`` made, which other estimators with equal data share."""
        check_is_fitted(self)
        if self.uri is not None:
            with _connect(self.uri) as client:
                client.drop_collection(self.collection_name_)

    def _validated(self, X: ArrayLike, *y: Any, reset: bool) -> Any:
        if len(as_choice(self.manifold).axes) == 1:
            return validate_data(self, X, *y, reset=reset, dtype=[np.float64, np.float32])
        # The manifold checks matrices itself, names the bad row, and may take complex ones.
        if not y:
            return np.asarray(X)
        return np.asarray(X), validate_data(self, y=y[0])

    def _index(self, points: Array) -> None:
        manifold = self.manifold
        if not isinstance(manifold, Manifold):
            manifold = as_choice(manifold).sized(points.shape[1:])
        self.manifold_ = manifold.fit(points)
        valid = self.manifold_.validate(points)
        self.n_samples_fit_ = len(valid)
        if self.uri is None:
            self.snapshot_ = Snapshot.of(self.manifold_, valid)
            return
        content = hashlib.sha256(repr(self.manifold_.to_spec()).encode() + valid.tobytes())
        self.collection_name_ = name = f"sklearn_{content.hexdigest()[:24]}"
        with _connect(self.uri) as client:
            with suppress(CollectionExistsError):
                client.create_collection(name, self.manifold_, sample=valid)
            if client.count(name, consistency_level="Strong") != len(valid):
                client.upsert(name, valid, ids=range(len(valid)))

    def _search(self, X: ArrayLike | None, **goal: Any) -> SearchResults:
        points = None if X is None else self._validated(X, reset=False)
        ids = range(self.n_samples_fit_) if X is None else None
        if self.uri is None:
            return self.snapshot_.search(points, ids=ids, **goal)
        with _connect(self.uri) as client:
            return client.search(self.collection_name_, points, ids=ids, **goal)


class ManifoldNearestNeighbors(_Neighbors):
    """Exact neighbours by geodesic distance, as scikit-learn's ``NearestNeighbors``."""

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        self._index(self._validated(X, reset=True))
        return self

    def radius_neighbors(
        self, X: ArrayLike | None = None, radius: float = 1.0, return_distance: bool = True
    ) -> Any:
        """An array of distances and one of row numbers for each query, nearest first."""
        check_is_fitted(self)
        results = self._search(X, radius=radius)
        distances, rows = (
            np.fromiter(iter(side), object) for side in (results.distances, results.ids)
        )
        return (distances, rows) if return_distance else rows


class ManifoldKNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Neighbors):
    """Points to a sparse distance graph, for estimators with ``metric="precomputed"``.

    As in scikit-learn, a row holds ``n_neighbors`` + 1 entries, since a fitted point finds itself.
    """

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        self._index(self._validated(X, reset=True))
        self._n_features_out = self.n_samples_fit_
        return self

    def transform(self, X: ArrayLike) -> sparse.csr_matrix:
        return self.kneighbors_graph(X, self.n_neighbors + 1, mode="distance")


class ManifoldKNeighborsClassifier(ClassifierMixin, _Neighbors):
    """A vote of the exact geodesic neighbours. Ties go to the first class, as in pyRiemann."""

    def __init__(
        self,
        manifold: Manifold | str = "spd",
        n_neighbors: int = 5,
        *,
        weights: str = "uniform",
        uri: str | None = None,
    ) -> None:
        super().__init__(manifold, n_neighbors, uri=uri)
        self.weights = weights

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        if self.weights not in ("uniform", "distance"):
            raise InvalidInputError(
                f'weights must be "uniform" or "distance", not {self.weights!r}'
            )
        points, labels = self._validated(X, y, reset=True)
        check_classification_targets(labels)
        if len(labels) != len(points):
            raise InvalidInputError(f"there are {len(labels)} labels for {len(points)} points")
        self.classes_, self._class_of_row = np.unique(labels, return_inverse=True)
        self._index(points)
        return self

    def predict_proba(self, X: ArrayLike | None) -> Array:
        distances, rows = self.kneighbors(X)
        weights = np.ones(rows.shape)
        if self.weights == "distance":
            exact = distances == 0
            weights = np.where(exact.any(axis=1, keepdims=True), exact, 1 / (distances + exact))
        votes = np.zeros((len(rows), len(self.classes_)))
        np.add.at(votes, (np.arange(len(rows))[:, None], self._class_of_row[rows]), weights)
        return np.asarray(votes / votes.sum(axis=1, keepdims=True))

    def predict(self, X: ArrayLike | None) -> Array:
        winners = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[winners])


@contextmanager
def _connect(uri: str) -> Iterator[ManifoldClient]:
    """A client for one call. Parallel jobs take turns at Lite, which allows one process."""
    turn = FileLock(f"{Path(uri).expanduser()}.lock") if str(uri).endswith(".db") else nullcontext()
    with turn, ManifoldClient(uri, token=token_from_environment()) as client:
        yield client
