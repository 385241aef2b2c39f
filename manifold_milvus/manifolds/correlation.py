"""Correlation matrices, such as connectomes."""

from functools import cached_property

import numpy as np
from pydantic import Field

from manifold_milvus.arrays import Array
from manifold_milvus.errors import ConvergenceError
from manifold_milvus.kernels import definite
from manifold_milvus.kernels.symmetric import diagonals, matrix_function, symmetrize
from manifold_milvus.manifolds.euclidean import Flat
from manifold_milvus.manifolds.spd import SPD
from manifold_milvus.manifolds.validation import SLOPPINESS, refuse

_MOST_STEPS = 5000


class Correlation(Flat):
    """(n, n) correlation matrices, with d = ‖off(log A) − off(log B)‖ (Thanwerdas 2024).

    off() leaves out the diagonal. ``shrinkage=s``, from 0 (the default) up to 1, compares
    (1 − s)·X + s·I in place of X, which makes singular matrices usable.
    """

    kind = "correlation"
    axes = ("n", "n")
    n: int = Field(ge=2)
    shrinkage: float = Field(default=0, ge=0, lt=1)

    @property
    def dim(self) -> int:
        return self.n * (self.n - 1) // 2

    def origin(self) -> Array:
        return np.eye(self.n)

    def check_finite(self, points: Array) -> None:
        self._covariances.check_finite(points)

    def check(self, points: Array, rounding: float) -> None:
        gaps = np.abs(diagonals(points) - 1)
        refuse(
            gaps.max(axis=-1) > SLOPPINESS,
            lambda row: (
                f"has {diagonals(points)[row, gaps[row].argmax()]:g} on its diagonal, where 1 "
                "belongs; if it was blanked, pass it through descriptors.correlation_matrices, and "
                "for covariances use SPD"
            ),
        )
        self._covariances.check(points, rounding)

    def canonical(self, points: Array) -> Array:
        logs = definite.matrix_logs(self._covariances.compared(points))
        return np.ascontiguousarray(2**0.5 * logs[:, *np.triu_indices(self.n, 1)])

    def from_canonical(self, points: Array) -> Array:
        """One diagonal of the logarithm gives a unit diagonal (Archakov and Hansen 2021)."""
        logs, (rows, columns) = np.zeros((len(points), self.n, self.n)), np.triu_indices(self.n, 1)
        logs[:, rows, columns] = logs[:, columns, rows] = points / 2**0.5
        identity = np.eye(self.n, dtype=bool)
        for _ in range(_MOST_STEPS):
            matrices = matrix_function(logs, np.exp)
            if np.abs(excess := np.log(diagonals(matrices))).max(initial=0) < 1e-13 * self.n:
                return np.where(identity, 1, symmetrize(matrices) / (1 - self.shrinkage))
            logs[:, identity] -= excess
        raise ConvergenceError("no correlation matrix was found for a logarithm; raise shrinkage")

    def recentred(self, points: Array, mean: Array) -> Array:
        """Shrinkage stays in, as for ``SPD``."""
        return Correlation(n=self.n).from_canonical(points - mean)

    def pack(self, points: Array) -> Array:
        return self._covariances.pack(points)

    def unpack(self, rows: Array) -> Array:
        return self._covariances.unpack(rows)

    @cached_property
    def _covariances(self) -> SPD:
        """For checks and storage. Under this metric, no error advises a shared range."""
        return SPD(n=self.n, metric="logchol", shrinkage=self.shrinkage)
