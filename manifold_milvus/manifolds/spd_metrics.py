"""The metrics on positive-definite matrices, under pyRiemann's names."""

from dataclasses import dataclass

import numpy as np

from manifold_milvus.arrays import Array, norms
from manifold_milvus.kernels import definite
from manifold_milvus.kernels.frames import aligned
from manifold_milvus.kernels.symmetric import (
    adjoint,
    compose,
    diagonals,
    from_triangle,
    matrix_function,
    symmetrize,
    to_triangle,
)
from manifold_milvus.manifolds.euclidean import Flat
from manifold_milvus.manifolds.geometry import Geometry


@dataclass(frozen=True)
class MatrixMetric(Geometry):
    """A metric on (n, n) matrices, with the map to the form in which it computes."""

    n: int
    dtype: type

    @property
    def dim(self) -> int:
        return self.n**2 if self.dtype is np.complex128 else self.n * (self.n + 1) // 2

    def origin(self) -> Array:
        return np.asarray(self.from_matrices(np.eye(self.n, dtype=self.dtype)[None])[0])

    def from_matrices(self, matrices: Array) -> Array:
        return matrices

    def to_matrices(self, points: Array) -> Array:
        return points


class AffineInvariant(MatrixMetric):
    """d(X, Y) = ‖log eig(X⁻¹Y)‖ (Pennec, Fillard and Ayache 2006)."""

    def log(self, base: Array, x: Array) -> Array:
        return to_triangle(definite.relative_logs(base, x))

    def exp(self, base: Array, coords: Array) -> Array:
        factor, rotation = definite.cholesky_frame(base)
        root = factor @ adjoint(rotation)
        factors = root @ matrix_function(from_triangle(coords, self.n) / 2, np.exp)
        return symmetrize(factors @ adjoint(factors))

    def distance(self, x: Array, y: Array) -> Array:
        shape = np.broadcast_shapes(x.shape, y.shape)
        first, second = (np.broadcast_to(side, shape).reshape(-1, *shape[-2:]) for side in (x, y))
        rows = np.arange(len(first))
        return self.pair_distances(first, rows, second, rows).reshape(shape[:-2])

    def pair_distances(self, x: Array, x_rows: Array, y: Array, y_rows: Array) -> Array:
        return definite.relative_log_norms(x, x_rows, y, y_rows)

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        # Where curvature is not positive, the log map never stretches a distance.
        return distance

    def rounding(self, base: Array) -> float:
        whitener = definite.inverse_cholesky(base) * np.sqrt(diagonals(base))
        condition = self.n * np.sum(np.abs(whitener) ** 2)
        return 1e-9 + 4 * float(np.finfo(float).eps * condition)


class Wasserstein(MatrixMetric):
    """d(X, Y) = min ‖X^½ − Y^½·R‖ over unitary R (Bhatia, Jain and Lim 2019), on square roots."""

    def from_matrices(self, matrices: Array) -> Array:
        return _root(np.linalg.cholesky(matrices))

    def to_matrices(self, points: Array) -> Array:
        return symmetrize(points @ points)

    def log(self, base: Array, x: Array) -> Array:
        axes, _, weights = self._frame(base)
        step = adjoint(axes) @ (aligned(x, base) - base) @ axes
        return to_triangle(axes @ ((step + adjoint(step)) * weights) @ adjoint(axes))

    def exp(self, base: Array, coords: Array) -> Array:
        axes, roots, weights = self._frame(base)
        sums = adjoint(axes) @ from_triangle(coords, self.n) @ axes / weights
        step = sums * roots / (roots[:, None] + roots)
        return _root(base + axes @ step @ adjoint(axes))

    def distance(self, x: Array, y: Array) -> Array:
        return norms(x - aligned(y, x), (-2, -1))

    def vector_names(self) -> tuple[str, ...]:
        # Curvature is unbounded near singular matrices, so the log map has no useful radius.
        return ("root",)

    def embed(self, x: Array) -> Array:
        return to_triangle(x)

    def embedding_radius(self, distance: Array) -> Array:
        # Araki and Yamagami (1981).
        return np.asarray(2**0.5 * distance)

    def _frame(self, base: Array) -> tuple[Array, Array, Array]:
        """The base's eigenpairs, and the weights that make coordinates along them orthonormal."""
        axes, roots, _ = np.linalg.svd(base)
        roots = np.maximum(roots, np.finfo(float).eps * roots[0])
        return axes, roots, np.hypot(roots[:, None], roots) / (2**0.5 * (roots[:, None] + roots))


def _root(factors: Array) -> Array:
    """(FFᴴ)^½."""
    left, singular, _ = np.linalg.svd(factors)
    return compose(left, singular)


class Frobenius(MatrixMetric, Flat):
    """d(X, Y) = ‖X − Y‖."""

    def from_matrices(self, matrices: Array) -> Array:
        return to_triangle(matrices)

    def to_matrices(self, points: Array) -> Array:
        return from_triangle(points, self.n)


class LogEuclidean(MatrixMetric, Flat):
    """d(X, Y) = ‖log X − log Y‖ (Arsigny, Fillard, Pennec and Ayache 2007)."""

    def from_matrices(self, matrices: Array) -> Array:
        return to_triangle(definite.gram_logs(np.linalg.cholesky(matrices)))

    def to_matrices(self, points: Array) -> Array:
        return symmetrize(matrix_function(from_triangle(points, self.n), np.exp))


class LogCholesky(MatrixMetric, Flat):
    """The distance between Cholesky factors whose diagonals are replaced by logs (Lin 2019)."""

    def from_matrices(self, matrices: Array) -> Array:
        factors, axis = np.linalg.cholesky(matrices), np.arange(self.n)
        factors[:, axis, axis] = np.log(diagonals(factors))
        return to_triangle(adjoint(factors), off_diagonal=1)

    def to_matrices(self, points: Array) -> Array:
        factors, axis = np.tril(from_triangle(points, self.n, off_diagonal=1)), np.arange(self.n)
        factors[:, axis, axis] = np.exp(diagonals(factors))
        return symmetrize(factors @ adjoint(factors))


METRICS: dict[str, type[MatrixMetric]] = {
    "riemann": AffineInvariant,
    "logeuclid": LogEuclidean,
    "logchol": LogCholesky,
    "wasserstein": Wasserstein,
    "euclid": Frobenius,
}
