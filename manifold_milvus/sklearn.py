"""Nearest-neighbour estimators that take stacks of points, in memory or in Milvus."""

# scikit-learn ships no annotations.
# mypy: allow-subclassing-any

import hashlib
import os
import secrets
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

import numpy as np
from filelock import FileLock
from numpy.typing import ArrayLike
from scipy import sparse

from manifold_milvus.arrays import Array
from manifold_milvus.client import ManifoldClient
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.extras import needs_extra
from manifold_milvus.manifolds import Manifold, Product
from manifold_milvus.manifolds.choice import as_choice
from manifold_milvus.manifolds.means import group_rows, mean_of, moved_to_origin
from manifold_milvus.search.results import SearchResults
from manifold_milvus.snapshot import Snapshot

with needs_extra("sklearn"):
    from sklearn.base import (
        BaseEstimator,
        ClassifierMixin,
        ClassNamePrefixFeaturesOutMixin,
        MultiOutputMixin,
        OneToOneFeatureMixin,
        RegressorMixin,
        TransformerMixin,
    )
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = [
    "ManifoldKNeighborsClassifier",
    "ManifoldKNeighborsRegressor",
    "ManifoldKNeighborsTransformer",
    "ManifoldNearestNeighbors",
    "ManifoldRecentre",
]


class _OnManifold(BaseEstimator):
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


class _Neighbors(_OnManifold):
    """``manifold`` is a manifold, or a kind such as "spd" whose sizes ``fit`` takes from the data.

    With a ``uri``, ``fit`` stores the points in a collection, which is dropped with the last
    estimator that uses it. Once one is pickled the collection stays, until ``drop`` removes it.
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
        """Distances and row numbers. Without ``X``, of each fitted point, leaving itself out.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape), optional
            Points of the manifold.
        n_neighbors : int, optional
            How many neighbours a point has.
        return_distance : bool, default True
            Whether to return the distances too.

        Returns
        -------
        tuple of ndarray, each of shape (n_samples, n_neighbors)
            Distances and row numbers, or the latter alone.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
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
        """A sparse (queries, fitted points) matrix of ones or distances, each row nearest first.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape), optional
            Points of the manifold.
        n_neighbors : int, optional
            How many neighbours a point has.
        mode : {"connectivity", "distance"}, default "connectivity"
            Ones, or distances.

        Returns
        -------
        scipy.sparse.csr_matrix, shape (n_samples, n_samples_fit)
            The graph.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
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
            _drop(self.uri, self.collection_name_, os.getpid())

    def _index(self, points: Array) -> None:
        self._fit_manifold(points)
        valid = self.manifold_.validate(points)
        self.n_samples_fit_ = len(valid)
        if self.uri is None:
            self.snapshot_ = Snapshot.of(self.manifold_, valid)
            return
        content = hashlib.sha256(repr(self.manifold_.to_spec()).encode() + valid.tobytes())
        self._stored = _StoredFit.of(str(self.uri), content.hexdigest()[:24], self.manifold_, valid)
        self.collection_name_ = self._stored.name

    def _search(self, X: ArrayLike | None, **wanted: Any) -> SearchResults:
        points = None if X is None else self._validated(X, reset=False)
        ids = range(self.n_samples_fit_) if X is None else None
        if self.uri is None:
            return self.snapshot_.search(points, ids=ids, **wanted)
        with _connect(self.uri) as client:
            return client.search(self.collection_name_, points, ids=ids, **wanted)


class ManifoldNearestNeighbors(_Neighbors):
    """Exact neighbours by geodesic distance, as scikit-learn's ``NearestNeighbors``.

    Parameters
    ----------
    manifold : Manifold or str, default "spd"
        A manifold, or a kind such as "spd" whose sizes come from the data.
    n_neighbors : int, default 5
        How many neighbours a point has.
    uri : str, optional
        Keep the points in this Milvus, not in memory.
    """

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Index the points.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape)
            Points of the manifold.
        y : None, optional
            Not used.

        Returns
        -------
        self
            Fitted.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
        self._index(self._validated(X, reset=True))
        return self

    def radius_neighbors(
        self, X: ArrayLike | None = None, radius: float = 1.0, return_distance: bool = True
    ) -> Any:
        """An array of distances and one of row numbers for each query, nearest first.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape), optional
            Points of the manifold.
        radius : float, default 1.0
            A geodesic distance.
        return_distance : bool, default True
            Whether to return the distances too.

        Returns
        -------
        tuple of ndarray of arrays, each of shape (n_samples,)
            Distances and row numbers, or the latter alone.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
        check_is_fitted(self)
        results = self._search(X, radius=radius)
        distances, rows = (
            np.fromiter(iter(side), object) for side in (results.distances, results.ids)
        )
        return (distances, rows) if return_distance else rows


class ManifoldKNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Neighbors):
    """Points to a sparse distance graph, for estimators with ``metric="precomputed"``.

    As in scikit-learn, a row holds ``n_neighbors`` + 1 entries, since a fitted point finds itself.

    Parameters
    ----------
    manifold : Manifold or str, default "spd"
        A manifold, or a kind such as "spd" whose sizes come from the data.
    n_neighbors : int, default 5
        How many neighbours a point has.
    uri : str, optional
        Keep the points in this Milvus, not in memory.
    """

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Index the points.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape)
            Points of the manifold.
        y : None, optional
            Not used.

        Returns
        -------
        self
            Fitted.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
        self._index(self._validated(X, reset=True))
        self._n_features_out = self.n_samples_fit_
        return self

    def transform(self, X: ArrayLike) -> sparse.csr_matrix:
        """The distances to each point's neighbours.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape)
            Points of the manifold.

        Returns
        -------
        scipy.sparse.csr_matrix, shape (n_samples, n_samples_fit)
            The graph.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
        return self.kneighbors_graph(X, self.n_neighbors + 1, mode="distance")


class _WeightedNeighbors(_Neighbors):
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

    def _index(self, points: Array) -> None:
        if self.weights not in ("uniform", "distance"):
            raise InvalidInputError(
                f'weights must be "uniform" or "distance", not {self.weights!r}'
            )
        super()._index(points)

    def _shares(self, X: ArrayLike | None) -> tuple[Array, Array]:
        """Each query's neighbours, and their weights, which sum to 1."""
        distances, rows = self.kneighbors(X)
        weights = np.ones(rows.shape)
        if self.weights == "distance":
            exact = distances == 0
            weights = np.where(exact.any(axis=1, keepdims=True), exact, 1 / (distances + exact))
        return rows, weights / weights.sum(axis=1, keepdims=True)


class ManifoldKNeighborsClassifier(ClassifierMixin, _WeightedNeighbors):
    """A vote of the exact geodesic neighbours. Ties go to the first class, as in pyRiemann.

    Parameters
    ----------
    manifold : Manifold or str, default "spd"
        A manifold, or a kind such as "spd" whose sizes come from the data.
    n_neighbors : int, default 5
        How many neighbours a point has.
    weights : {"uniform", "distance"}, default "uniform"
        The latter weights a neighbour by the inverse of its distance.
    uri : str, optional
        Keep the points in this Milvus, not in memory.
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Index the points.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape)
            Points of the manifold.
        y : array_like, shape (n_samples,)
            The targets.

        Returns
        -------
        self
            Fitted.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
        points, labels = self._validated(X, y, reset=True)
        check_classification_targets(labels)
        self.classes_, self._class_of_row = np.unique(labels, return_inverse=True)
        self._index(points)
        return self

    def predict_proba(self, X: ArrayLike | None) -> Array:
        """The neighbours' votes.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape)
            Points of the manifold.

        Returns
        -------
        ndarray, shape (n_samples, n_classes)
            Shares, in the order of ``classes_``.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
        rows, shares = self._shares(X)
        votes = np.zeros((len(rows), len(self.classes_)))
        np.add.at(votes, (np.arange(len(rows))[:, None], self._class_of_row[rows]), shares)
        return votes

    def predict(self, X: ArrayLike | None) -> Array:
        """The class with the most votes.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape)
            Points of the manifold.

        Returns
        -------
        ndarray, shape (n_samples,)
            The classes.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
        winners = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[winners])


class ManifoldKNeighborsRegressor(MultiOutputMixin, RegressorMixin, _WeightedNeighbors):
    """The mean target of the exact geodesic neighbours.

    Parameters
    ----------
    manifold : Manifold or str, default "spd"
        A manifold, or a kind such as "spd" whose sizes come from the data.
    n_neighbors : int, default 5
        How many neighbours a point has.
    weights : {"uniform", "distance"}, default "uniform"
        The latter weights a neighbour by the inverse of its distance.
    uri : str, optional
        Keep the points in this Milvus, not in memory.
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Index the points.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape)
            Points of the manifold.
        y : array_like, shape (n_samples,)
            The targets.

        Returns
        -------
        self
            Fitted.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
        points, self._targets = self._validated(X, y, reset=True, multi_output=True, y_numeric=True)
        self._index(points)
        return self

    def predict(self, X: ArrayLike | None) -> Array:
        """The neighbours' mean target.

        Parameters
        ----------
        X : array_like, shape (n_samples, *point_shape)
            Points of the manifold.

        Returns
        -------
        ndarray, shape (n_samples,) or (n_samples, n_targets)
            The predictions.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        """
        rows, shares = self._shares(X)
        return np.asarray(np.einsum("qk,qk...->q...", shares, self._targets[rows]))


class ManifoldRecentre(OneToOneFeatureMixin, TransformerMixin, _OnManifold):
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


class _StoredFit:
    """A collection that equal fits of one process share. Other processes make their own."""

    _in_use: ClassVar[WeakValueDictionary[tuple[str, str, int], "_StoredFit"]] = (
        WeakValueDictionary()
    )
    _lock = threading.RLock()

    def __init__(self, uri: str, content: str) -> None:
        self.name = f"sklearn_{content}_{secrets.token_hex(4)}"
        self._drop = weakref.finalize(self, _drop, uri, self.name, os.getpid())

    @classmethod
    def of(cls, uri: str, content: str, manifold: Manifold, points: Array) -> "_StoredFit":
        uri = str(Path(uri).expanduser().absolute()) if uri.endswith(".db") else uri
        with cls._lock, _connect(uri) as client:
            key = uri, content, os.getpid()
            stored = cls._in_use.get(key)
            if stored is None or not client.has_collection(stored.name):
                stored = cls(uri, content)
                client.create_collection(stored.name, manifold, sample=points)
                client.insert(stored.name, points, ids=range(len(points)))
                cls._in_use[key] = stored
        return stored

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        self._drop.detach()  # the pickle may be opened at any later time
        return str, (self.name,)


def _drop(uri: str, name: str, owner: int) -> None:
    is_gone = str(uri).endswith(".db") and not Path(uri).expanduser().exists()
    if os.getpid() == owner and not is_gone:  # a forked child leaves its parent's collections alone
        with _connect(uri) as client:
            client.drop_collection(name)


@contextmanager
def _connect(uri: str) -> Iterator[ManifoldClient]:
    """A client for one call. Parallel jobs take turns at Lite, which allows one process."""
    turn: AbstractContextManager[Any] = nullcontext()
    if str(uri).endswith(".db"):  # one lock object, since a drop can come in the midst of a call
        turn = FileLock(f"{Path(uri).expanduser().absolute()}.lock", is_singleton=True)
    with turn, ManifoldClient(uri, token=os.environ.get("MILVUS_TOKEN", "")) as client:
        yield client
