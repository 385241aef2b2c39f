"""The metrics on positive-definite matrices, under pyRiemann's names."""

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


class MatrixMetric:
    """The formulas of one metric, and the form of (n, n) matrices on which they work.

    These are a flat metric's. ``stretch`` is how far its ``vector`` can exceed a distance.
    """

    vector, stretch = "log", 1.0
    takes_singular = False

    def __init__(self, n: int) -> None:
        self.n = n

    def from_matrices(self, matrices: Array) -> Array:
        return matrices

    def to_matrices(self, points: Array) -> Array:
        return points

    def log(self, base: Array, x: Array) -> Array:
        return np.asarray(x - base)

    def exp(self, base: Array, coords: Array) -> Array:
        return np.asarray(base + coords)

    def distance(self, x: Array, y: Array) -> Array:
        return norms(x - y)

    def rounding(self, base: Array) -> float:
        return 0.0


class AffineInvariant(MatrixMetric):
    """d(X, Y) = ‖log eig(X⁻¹Y)‖ (Pennec, Fillard and Ayache 2006).

    Its curvature is nowhere positive, so the log map never stretches a distance.
    """

    def log(self, base: Array, x: Array) -> Array:
        return to_triangle(definite.relative_logs(base, x))

    def exp(self, base: Array, coords: Array) -> Array:
        factor, rotation = definite.cholesky_frame(base)
        root = factor @ adjoint(rotation)
        factors = root @ matrix_function(from_triangle(coords, self.n) / 2, np.exp)
        return symmetrize(factors @ adjoint(factors))

    def distance(self, x: Array, y: Array) -> Array:
        rows = np.arange(len(x))
        return definite.relative_log_norms(x, rows, y, rows)

    def rounding(self, base: Array) -> float:
        whitener = definite.inverse_cholesky(base) * np.sqrt(diagonals(base))
        condition = self.n * np.sum(np.abs(whitener) ** 2)
        return 1e-9 + 4 * float(np.finfo(float).eps * condition)


class Wasserstein(MatrixMetric):
    """d(X, Y) = min ‖X^½ − Y^½·R‖ over unitary R (Bhatia, Jain and Lim 2019), on square roots."""

    # Curvature is unbounded near singular matrices, so the log map has no useful radius. The
    # roots' is Araki and Yamagami's (1981).
    vector, stretch = "root", 2**0.5
    takes_singular = True

    def from_matrices(self, matrices: Array) -> Array:
        roots, regular = np.empty_like(matrices), definite.are_definite(matrices, self.n * 1e-13)
        roots[regular] = _root(np.linalg.cholesky(matrices[regular]))
        if not regular.all():
            values, vectors = np.linalg.eigh(matrices[~regular])
            # The root of a rounding error would spoil half of the digits.
            noise = 4 * self.n * np.finfo(float).eps * values[:, -1:]
            roots[~regular] = compose(vectors, np.sqrt(np.where(values > noise, values, 0)))
        return roots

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

    def rounding(self, base: Array) -> float:
        return 1e-11

    def _frame(self, base: Array) -> tuple[Array, Array, Array]:
        """The base's eigenpairs, and the weights that make coordinates along them orthonormal."""
        axes, roots, _ = np.linalg.svd(base)
        roots = np.maximum(roots, np.finfo(float).eps * roots[0] or 1)
        return axes, roots, np.hypot(roots[:, None], roots) / (2**0.5 * (roots[:, None] + roots))


def _root(factors: Array) -> Array:
    """(FFᴴ)^½."""
    left, singular, _ = np.linalg.svd(factors)
    return compose(left, singular)


class Frobenius(MatrixMetric):
    """d(X, Y) = ‖X − Y‖."""

    takes_singular = True

    def from_matrices(self, matrices: Array) -> Array:
        return to_triangle(matrices)

    def to_matrices(self, points: Array) -> Array:
        return from_triangle(points, self.n)


class LogEuclidean(MatrixMetric):
    """d(X, Y) = ‖log X − log Y‖ (Arsigny, Fillard, Pennec and Ayache 2007)."""

    def from_matrices(self, matrices: Array) -> Array:
        return to_triangle(definite.gram_logs(np.linalg.cholesky(matrices)))

    def to_matrices(self, points: Array) -> Array:
        return symmetrize(matrix_function(from_triangle(points, self.n), np.exp))


class LogCholesky(MatrixMetric):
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
