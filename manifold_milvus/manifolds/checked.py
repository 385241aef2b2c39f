"""The base of the built-in manifolds."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds.base import Manifold
from manifold_milvus.manifolds.geometry import Geometry
from manifold_milvus.manifolds.validation import as_numbers


class CheckedManifold(Manifold):
    """A manifold whose public maps validate their input and hand canonical points to a geometry.

    Search validates each point once, on the way in, and then calls ``geometry`` directly.
    """

    # For each axis of a point: the field that gives its length, or the length itself.
    axes: ClassVar[tuple[str | int, ...]]

    @property
    def point_shape(self) -> tuple[int, ...]:
        return tuple(getattr(self, axis) if isinstance(axis, str) else axis for axis in self.axes)

    @property
    @abstractmethod
    def geometry(self) -> Geometry:
        """The mathematics on canonical points."""

    @property
    def dim(self) -> int:
        return self.geometry.dim

    def origin(self) -> Array:
        return np.asarray(self.from_canonical(self.geometry.origin()[None])[0])

    def log(self, base: ArrayLike, x: ArrayLike) -> Array:
        points, leading = self._flatten(x)
        return self.geometry.log(self._one(base), points).reshape(*leading, self.dim)

    def exp(self, base: ArrayLike, coords: ArrayLike) -> Array:
        vectors = as_numbers(coords)
        if vectors.shape[-1:] != (self.dim,):
            raise InvalidInputError(f"expected {self.dim} coordinates, got shape {vectors.shape}")
        points = self.geometry.exp(self._one(base), vectors.reshape(-1, self.dim).astype(float))
        return self.from_canonical(points).reshape(*vectors.shape[:-1], *self.point_shape)

    def distance(self, x: ArrayLike, y: ArrayLike) -> Array:
        (first, first_axes), (second, second_axes) = self._flatten(x), self._flatten(y)
        x_rows, y_rows = np.broadcast_arrays(
            np.arange(len(first)).reshape(first_axes), np.arange(len(second)).reshape(second_axes)
        )
        distances = self.geometry.pair_distances(first, x_rows.flatten(), second, y_rows.flatten())
        return distances.reshape(x_rows.shape)[()]

    def search_radius(self, distance: ArrayLike, query_norm: ArrayLike) -> Array:
        return self.geometry.search_radius(np.asarray(distance), np.asarray(query_norm))

    def require_usable(self) -> None:
        super().require_usable()
        for name in ("distance", "log", "exp", "origin", "search_radius"):
            if getattr(type(self), name) is not getattr(CheckedManifold, name):
                raise InvalidInputError(
                    f"{type(self).__name__} overrides {name}, which search on a built-in manifold "
                    "would not call; subclass Manifold instead"
                )

    def _flatten(self, points: ArrayLike) -> tuple[Array, tuple[int, ...]]:
        """Canonical points as one stack, and the leading axes that they came in."""
        array, rank = as_numbers(points, self.point_shape), len(self.point_shape)
        if array.shape[-rank:] == self.point_shape:
            return self.prepare(array.reshape(-1, *self.point_shape)), array.shape[:-rank]
        stack = self.prepare(array)
        return stack, (len(stack),)

    def _one(self, base: ArrayLike) -> Array:
        stack = self.prepare(base)
        if len(stack) != 1:
            raise InvalidInputError(f"the base must be one point, not {len(stack)}")
        return np.asarray(stack[0])
