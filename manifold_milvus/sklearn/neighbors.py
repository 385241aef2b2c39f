"""Nearest-neighbour estimators, in memory or in Milvus."""

# scikit-learn ships no annotations.
# mypy: allow-subclassing-any

import hashlib
import os
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import softmax
from sklearn.base import (
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    MultiOutputMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.search.results import SearchResults
from manifold_milvus.sklearn.base import OnManifold
from manifold_milvus.sklearn.stored import StoredFit, connect, drop_collection
from manifold_milvus.snapshot import Snapshot


class _Neighbors(OnManifold):
    """The package's docstring describes the arguments."""

    def __init__(
        self,
        manifold: Manifold | str = "spd",
        n_neighbors: int = 5,
        *,
        candidates: int | None = None,
        uri: str | None = None,
    ) -> None:
        self.manifold = manifold
        self.n_neighbors = n_neighbors
        self.candidates = candidates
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
        available = self.n_samples_fit_ - 1 if X is None else self.n_samples_fit_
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
        distances, rows = self.kneighbors(X, n_neighbors)
        return self._graph(distances, rows, mode)

    def _graph(self, distances: Array, rows: Array, mode: str) -> sparse.csr_matrix:
        if mode not in ("connectivity", "distance"):
            raise InvalidInputError(f'mode must be "connectivity" or "distance", not {mode!r}')
        starts, columns = np.cumsum([0, *map(len, rows)]), np.concatenate([[], *rows]).astype(int)
        values = np.concatenate([[], *distances]) if mode == "distance" else np.ones(len(columns))
        return sparse.csr_matrix((values, columns, starts), (len(rows), self.n_samples_fit_))

    def drop(self) -> None:
        """Remove the collection that ``fit`` made, which other estimators with equal data share."""
        check_is_fitted(self)
        if self.uri is not None:
            drop_collection(self.uri, self.collection_name_, os.getpid())

    def _index(self, points: Array) -> None:
        self._fit_manifold(points)
        valid = self.manifold_.validate(points)
        self.n_samples_fit_ = len(valid)
        if self.uri is None:
            self.snapshot_ = Snapshot.of(self.manifold_, valid)
            return
        content = hashlib.sha256(repr(self.manifold_.to_spec()).encode() + valid.tobytes())
        self._stored = StoredFit.of(str(self.uri), content.hexdigest()[:24], self.manifold_, valid)
        self.collection_name_ = self._stored.name

    def _search(self, X: ArrayLike | None, **wanted: Any) -> SearchResults:
        points = None if X is None else self._validated(X, reset=False)
        ids = range(self.n_samples_fit_) if X is None else None
        # Where no bound helps, a search takes a shortlist by default. Here that must be asked for.
        measures_all = self.candidates is None and self.manifold_.usual_candidates(1)
        wanted["candidates"] = self.n_samples_fit_ if measures_all else self.candidates
        if self.uri is None:
            return self.snapshot_.search(points, ids=ids, **wanted)
        with connect(self.uri) as client:
            if measures_all:  # Milvus limits the length of a shortlist
                return client.snapshot(self.collection_name_).search(points, ids=ids, **wanted)
            return client.search(self.collection_name_, points, ids=ids, **wanted)


class ManifoldNearestNeighbors(_Neighbors):
    """Exact neighbours by geodesic distance, as scikit-learn's ``NearestNeighbors``."""

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Index the points."""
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

    def radius_neighbors_graph(
        self, X: ArrayLike | None = None, radius: float = 1.0, mode: str = "connectivity"
    ) -> sparse.csr_matrix:
        """A sparse (queries, fitted points) matrix of the neighbours within a geodesic distance."""
        distances, rows = self.radius_neighbors(X, radius)
        return self._graph(distances, rows, mode)


class ManifoldKNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Neighbors):
    """Points to a sparse distance graph, for estimators with ``metric="precomputed"``.

    As in scikit-learn, a row holds ``n_neighbors`` + 1 entries, since a fitted point finds itself.
    """

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Index the points."""
        self._index(self._validated(X, reset=True))
        self._n_features_out = self.n_samples_fit_
        return self

    def transform(self, X: ArrayLike) -> sparse.csr_matrix:
        """The distances to each point's neighbours."""
        return self.kneighbors_graph(X, self.n_neighbors + 1, mode="distance")


class _WeightedNeighbors(_Neighbors):
    def __init__(
        self,
        manifold: Manifold | str = "spd",
        n_neighbors: int = 5,
        *,
        weights: str = "uniform",
        candidates: int | None = None,
        uri: str | None = None,
    ) -> None:
        super().__init__(manifold, n_neighbors, candidates=candidates, uri=uri)
        self.weights = weights

    def _index(self, points: Array) -> None:
        if self.weights not in ("uniform", "distance", "softmax"):
            raise InvalidInputError(
                f'weights must be "uniform", "distance" or "softmax", not {self.weights!r}'
            )
        super()._index(points)

    def _shares(self, X: ArrayLike | None) -> tuple[Array, Array]:
        """Each query's neighbours, and their weights, which sum to 1."""
        distances, rows = self.kneighbors(X)
        weights = np.ones(rows.shape)
        if self.weights == "distance":
            exact = distances == 0
            weights = np.where(exact.any(axis=1, keepdims=True), exact, 1 / (distances + exact))
        elif self.weights == "softmax":
            weights = softmax(-(distances**2), axis=1)
        return rows, weights / weights.sum(axis=1, keepdims=True)


class ManifoldKNeighborsClassifier(ClassifierMixin, _WeightedNeighbors):
    """A vote of the exact geodesic neighbours. Ties go to the first class.

    A neighbour at the distance d counts as 1 with ``weights="uniform"``, as 1/d with "distance",
    and as exp(−d²) with "softmax". pyRiemann's ``predict`` is that of "uniform", and its
    ``predict_proba`` that of "softmax".
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Index the points."""
        points, labels = self._validated_with_targets(X, y)
        check_classification_targets(labels)
        self.classes_, self._class_of_row = np.unique(labels, return_inverse=True)
        self._index(points)
        return self

    def predict_proba(self, X: ArrayLike | None) -> Array:
        """The shares of the neighbours' votes, in the order of ``classes_``."""
        rows, shares = self._shares(X)
        votes = np.zeros((len(rows), len(self.classes_)))
        np.add.at(votes, (np.arange(len(rows))[:, None], self._class_of_row[rows]), shares)
        # Summed shares can round to more than 1.
        return np.asarray(votes / votes.sum(axis=1, keepdims=True))

    def predict(self, X: ArrayLike | None) -> Array:
        """The class with the most votes."""
        winners = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[winners])


class ManifoldKNeighborsRegressor(MultiOutputMixin, RegressorMixin, _WeightedNeighbors):
    """The mean target of the exact geodesic neighbours, with ``weights`` as for the classifier."""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Index the points."""
        points, self._targets = self._validated_with_targets(
            X, y, multi_output=True, y_numeric=True
        )
        self._index(points)
        return self

    def predict(self, X: ArrayLike | None) -> Array:
        """The neighbours' mean target."""
        rows, shares = self._shares(X)
        return np.asarray(np.einsum("qk,qk...->q...", shares, self._targets[rows]))
