"""Several manifolds side by side: filter banks, and mixed features."""

from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from manifold_milvus.arrays import Array, blocks, norms
from manifold_milvus.errors import InvalidInputError, InvalidPointError
from manifold_milvus.manifolds.base import Manifold, ManifoldField
from manifold_milvus.manifolds.canonical import on_canonical

Weight = Annotated[float, Field(gt=0, lt=1e100)]
Form = tuple[tuple[int, ...], Any]


class Product(Manifold):
    """A point of each of ``factors``, with d² = Σ wᵢ·dᵢ² for positive ``weights``, by default 1.

    Equal factors take points of shape (len(factors), *point_shape). Unequal ones take a tuple with
    a point, or a stack, for each factor, and give points back as such tuples.
    """

    kind = "product"
    factors: tuple[ManifoldField, ...] = Field(min_length=1)
    weights: tuple[Weight, ...] | None = None

    @model_validator(mode="after")
    def _has_a_weight_for_each(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.factors):
            raise ValueError(f"{len(self.weights)} weights do not suit {len(self.factors)} factors")
        return self

    @cached_property
    def scales(self) -> tuple[float, ...]:
        """The square roots of the weights."""
        return tuple(weight**0.5 for weight in self.weights or [1] * len(self.factors))

    @cached_property
    def is_stacked(self) -> bool:
        """Whether points are stacks of their factors' points. If not, they are held end to end."""
        return len({(factor.kind, factor.point_shape) for factor in self.factors}) == 1

    @property
    def dtype(self) -> type:  # type: ignore[override]
        return self.factors[0].dtype if self.is_stacked else np.float64

    @property
    def point_shape(self) -> tuple[int, ...]:
        if self.is_stacked:
            return len(self.factors), *self.factors[0].point_shape
        return (sum(map(_width, self._given_forms)),)

    @property
    def dim(self) -> int:
        return sum(factor.dim for factor in self.factors)

    @property
    def is_geodesic(self) -> bool:
        return all(factor.is_geodesic for factor in self.factors)

    def origin(self) -> Any:
        origins = [factor.validate(factor.origin()) for factor in self.factors]
        return self.present(self._joined_points(origins)[0])

    @on_canonical
    def log(self, base: Array, x: Array) -> Array:
        parts = zip(self.factors, self.scales, self.parts(base[None]), self.parts(x), strict=True)
        return np.hstack([s * factor.canonical_log(b[0], points) for factor, s, b, points in parts])

    @on_canonical
    def exp(self, base: Array, coords: Array) -> Array:
        steps = np.split(coords, np.cumsum([factor.dim for factor in self.factors])[:-1], axis=1)
        parts = zip(self.factors, self.scales, self.parts(base[None]), steps, strict=True)
        return _joined([factor.canonical_exp(b[0], step / s) for factor, s, b, step in parts])

    @on_canonical
    def distance(self, x: Array, y: Array) -> Array:
        rows = np.arange(len(x))
        return Product.pair_distances(self, x, rows, y, rows)

    def pair_distances(self, x: Array, x_rows: Array, y: Array, y_rows: Array) -> Array:
        return self._combined(lambda f, *pairs: f.pair_distances(*pairs), x, x_rows, y, y_rows)

    def proved_floors(
        self, x: Array, x_rows: Array, y: Array, y_rows: Array, distances: Array
    ) -> Array:
        def floors(factor: Manifold, *pairs: Any) -> Array:
            return factor.proved_floors(*pairs, distances=factor.pair_distances(*pairs))  # type: ignore[misc]

        if all(type(factor).proved_floors is Manifold.proved_floors for factor in self.factors):
            return distances
        return self._combined(floors, x, x_rows, y, y_rows)

    def canonical_mean(self, points: Array, weights: Array, tolerance: float, steps: int) -> Array:
        parts = zip(self.factors, self.parts(points), strict=True)
        means = [f.canonical_mean(part, weights, tolerance, steps)[None] for f, part in parts]
        return np.asarray(_joined(means)[0])

    def recentred(self, points: Array, mean: Array) -> Array:
        parts = zip(self.factors, self.parts(points), self.parts(mean[None]), strict=True)
        return self._joined_points([factor.recentred(own, at[0]) for factor, own, at in parts])

    def facing(self, base: Array, x: Array) -> Array:
        parts = zip(self.factors, self.parts(base[None]), self.parts(x), strict=True)
        return _joined([factor.facing(at[0], own) for factor, at, own in parts])

    def vector_names(self) -> tuple[str, ...]:
        return ("factors",)

    def usual_candidates(self, limit: int) -> int | None:
        return max(factor.usual_candidates(limit) or 0 for factor in self.factors) or None

    def fit(self, sample: Any) -> Self:
        stack = self.stack(sample)
        fitted = self._each(lambda factor, part: factor.fit(part), self._given_parts(stack))
        return self.replaced(factors=tuple(fitted))

    def check_finite(self, points: Array) -> None:
        self._each(lambda f, part: f.check_finite(part), self._given_parts(points))

    def check(self, points: Array, rounding: float) -> None:
        self._each(lambda f, part: f.check(part, rounding), self._given_parts(points))

    def canonical(self, points: Array) -> Array:
        return _joined(self._each(lambda f, part: f.canonical(part), self._given_parts(points)))

    def from_canonical(self, points: Array) -> Array:
        return self._joined_points(self._each(lambda f, p: f.from_canonical(p), self.parts(points)))

    def pack(self, points: Array) -> Array:
        return np.hstack(self._each(lambda f, part: f.pack(part), self._given_parts(points)))

    def unpack(self, rows: Array) -> Array:
        forms = [
            (factor.pack(factor.validate(factor.origin())).shape[1:], float)
            for factor in self.factors
        ]
        return self._joined_points(self._each(lambda f, part: f.unpack(part), _split(rows, forms)))

    def stack(self, points: Any) -> Array:
        if self._is_by_factor(points):
            return self._by_factor(points)
        is_list = isinstance(points, list) and len(points) > 0
        if is_list and not self.is_stacked and not np.isscalar(points[0]):
            return self._by_row(points)
        return super().stack(points)

    def present(self, points: Array) -> Any:
        if self.is_stacked:
            return points
        parts = self._given_parts(points.reshape(-1, points.shape[-1]))
        return tuple(part.reshape(*points.shape[:-1], *part.shape[1:]) for part in parts)

    def parts(self, canonical: Array) -> list[Array]:
        """Each factor's canonical points."""
        return _split(canonical, self._canonical_forms)

    def _is_by_factor(self, points: Any) -> bool:
        """Whether this has, or may have, a point or a stack for each factor."""
        if not isinstance(points, tuple | list) or len(points) != len(self.factors):
            return False
        if not self.is_stacked:
            return isinstance(points, tuple)
        # JSON's nested lists are always points.
        is_sequence_of_arrays = isinstance(points, tuple) or isinstance(points[0], np.ndarray)
        return is_sequence_of_arrays and np.shape(points[0])[1:] == self.factors[0].point_shape

    def _by_factor(self, parts: Any) -> Array:
        stacks = self._each(lambda factor, part: factor.stack(part), parts)
        if len(counts := {len(stack) for stack in stacks}) > 1:
            raise InvalidInputError(
                f"the factors have {sorted(counts)} points; give as many of each"
            )
        if self.is_stacked and counts == {len(stacks)} and len(stacks) > 1:
            raise InvalidInputError(
                f"this list may hold {len(stacks)} points or as many factors; pass one array of "
                f"shape (N, {', '.join(map(str, self.point_shape))})"
            )
        return self._joined_points(stacks)

    def _by_row(self, rows: list[Any]) -> Array:
        """A list of points or, as JSON writes it, one point as a list of its parts."""
        shapes = [factor.point_shape for factor in self.factors]
        if [np.asarray(part, object).shape for part in rows[: len(shapes) + 1]] == shapes:
            return self._by_factor(rows)
        are_joined = all(np.asarray(row, object).shape == self.point_shape for row in rows)
        if are_joined and self.point_shape != (len(shapes),):
            return super().stack(rows)
        for index, row in enumerate(rows):
            if not hasattr(row, "__len__") or len(row) != len(shapes):
                raise InvalidPointError(index, f"needs a part for each of {len(shapes)} factors")
        return self._by_factor(list(map(list, zip(*rows, strict=True))))

    def _combined(self, measure: Any, x: Array, x_rows: Array, y: Array, y_rows: Array) -> Array:
        """Of what ``measure`` gives for each factor."""
        first, count = self.factors[0], len(self.factors)
        if self.factors.count(first) == count:  # one call, and no point is copied
            (shape, dtype), places = self._canonical_forms[0], np.arange(count)[:, None]
            x, y = (side.view(dtype).reshape(-1, *shape) for side in (x, y))
            lengths = measure(
                first, x, (count * x_rows + places).ravel(), y, (count * y_rows + places).ravel()
            )
            return norms(lengths.reshape(count, -1).T * self.scales)
        lengths = np.empty((len(x_rows), count))
        for block in blocks(len(x_rows), x[:1].size):
            rows = np.arange(block.stop - block.start)
            sides = zip(self.parts(x[x_rows[block]]), self.parts(y[y_rows[block]]), strict=True)
            for place, (left, right) in enumerate(sides):
                lengths[block, place] = measure(self.factors[place], left, rows, right, rows)
        return norms(lengths * self.scales)

    def _each(self, work: Callable[[Manifold, Any], Any], parts: Any) -> list[Any]:
        results = []
        for place, (factor, part) in enumerate(zip(self.factors, parts, strict=True)):
            try:
                results.append(work(factor, part))
            except InvalidPointError as error:
                raise InvalidPointError(error.index, f"in factor {place} {error.problem}") from None
        return results

    def _given_parts(self, points: Array) -> list[Array]:
        if self.is_stacked:
            return [np.ascontiguousarray(part) for part in points.swapaxes(0, 1)]
        return _split(points, self._given_forms)

    def _joined_points(self, parts: list[Array]) -> Array:
        if self.is_stacked:
            return np.stack(parts, axis=1)
        complexes = (np.issubdtype(factor.dtype, np.complexfloating) for factor in self.factors)
        return _joined(
            [p + 0j if wanted else p for p, wanted in zip(parts, complexes, strict=True)]
        )

    @cached_property
    def _given_forms(self) -> list[Form]:
        return [(factor.point_shape, factor.dtype) for factor in self.factors]

    @cached_property
    def _canonical_forms(self) -> list[Form]:
        origins = (factor.prepare(factor.origin()) for factor in self.factors)
        return [(origin.shape[1:], origin.dtype) for origin in origins]


def _width(form: Form) -> int:
    return prod(form[0]) * (2 if np.issubdtype(form[1], np.complexfloating) else 1)


def _joined(parts: list[Array]) -> Array:
    rows = (np.ascontiguousarray(p).reshape(len(p), prod(p.shape[1:])) for p in parts)
    return np.hstack([row.view(row.real.dtype) for row in rows])


def _split(rows: Array, forms: list[Form]) -> list[Array]:
    pieces, start = [], 0
    for shape, dtype in forms:
        stop = start + _width((shape, dtype))
        piece = np.ascontiguousarray(rows[:, start:stop])
        if np.issubdtype(dtype, np.complexfloating):
            piece = piece.astype(float, copy=False).view(complex)
        pieces.append(piece.reshape(len(rows), *shape))
        start = stop
    return pieces
