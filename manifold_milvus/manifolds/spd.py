"""Covariance matrices, real and complex."""

from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, PositiveInt

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidPointError
from manifold_milvus.kernels import definite
from manifold_milvus.kernels.symmetric import (
    asymmetries,
    diagonals,
    from_triangle,
    symmetrize,
    to_triangle,
)
from manifold_milvus.manifolds.checked import CheckedManifold
from manifold_milvus.manifolds.spd_metrics import METRICS, MatrixMetric
from manifold_milvus.manifolds.spd_range import SharedRange
from manifold_milvus.manifolds.validation import (
    LARGEST_ENTRY,
    SLOPPINESS,
    as_stack,
    refuse,
)


class SPD(CheckedManifold):
    """Symmetric positive-definite (n, n) matrices.

    ``shrinkage=s`` compares (1 − s)·X + s·diag(X) in place of X, for stored points and queries
    alike. Unlike shrinkage towards the identity, it does not depend on any channel's unit.
    ``shared_range`` is set by ``fit`` when all matrices of the sample have one null space.
    """

    kind = "spd"
    axes = ("n", "n")
    n: PositiveInt
    metric: Literal["riemann", "logeuclid", "logchol", "wasserstein", "euclid"] = "riemann"
    shrinkage: float = Field(default=0, ge=0, lt=1)
    shared_range: SharedRange | None = Field(default=None, repr=False)

    @property
    def rank(self) -> int:
        """The size of the matrices that are compared."""
        return self.shared_range.rank if self.shared_range else self.n

    @property
    def geometry(self) -> MatrixMetric:
        return METRICS[self.metric](self.rank, self.dtype)

    def fit(self, sample: ArrayLike) -> Self:
        try:
            self.validate(sample)
        except InvalidPointError as error:
            stack: Array = as_stack(sample, self.point_shape, self.dtype).astype(self.dtype)
            usable = stack[(np.abs(stack) < LARGEST_ENTRY).all(axis=(-2, -1))]
            # A Cholesky factor depends on the basis, and a range has no basis of its own.
            if self.shrinkage or self.shared_range or self.metric == "logchol" or len(usable) < 2:
                raise
            for shared in SharedRange.candidates(usable):
                narrowed = self.model_copy(update={"shared_range": shared})
                try:
                    narrowed.validate(sample)
                except InvalidPointError as later:
                    error = max(error, later, key=lambda failure: failure.index)
                else:
                    return narrowed
            raise error from None
        return self

    def check(self, points: Array, rounding: float) -> None:
        # Rounding moves the eigenvalues of a unit-diagonal matrix by up to n·ε/2. They must stand
        # clear of that in the input's type, and keep three digits in float64.
        margin = self.rank * max(rounding / 2, 5e-13)
        as_given = not (self.shrinkage or self.shared_range)
        if as_given and definite.quickly_cleared(points, SLOPPINESS, margin, 1 / LARGEST_ENTRY):
            return
        asymmetry = asymmetries(points)
        refuse(
            asymmetry > SLOPPINESS,
            lambda row: (
                f"is not symmetric: mirrored entries differ by {asymmetry[row]:.2g} of their "
                "scale; check the order of the axes, or pass (X + X.T) / 2"
            ),
        )
        if self.shared_range:
            refuse(
                self.shared_range.leaves(points),
                f"has variance outside the rank-{self.rank} range that the sample shares; "
                "preprocess it like the sample, or create the collection with shrinkage",
            )
        compared = self._compared(points)
        singular = ~definite.are_definite(compared, margin)
        refuse(
            singular | (diagonals(compared).min(axis=-1) < 1 / LARGEST_ENTRY),
            lambda row: self._why_not_definite(compared[row]),
        )

    def _why_not_definite(self, matrix: Array) -> str:
        values = np.linalg.eigvalsh(matrix)
        if 0 < values[-1] < 1 / LARGEST_ENTRY:
            return f"has variances below {1 / LARGEST_ENTRY:g}; rescale the data"
        remedy = "set shrinkage, such as shrinkage=0.05, or mend that row"
        if self.shrinkage:
            remedy = f"raise shrinkage above {self.shrinkage:g}, or mend that row"
        return (
            f"is not positive definite beyond rounding: its smallest eigenvalue is "
            f"{values[0]:.3g} and its largest {values[-1]:.3g}; {remedy}"
        )

    def canonical(self, points: Array) -> Array:
        return self.geometry.from_matrices(self._compared(points))

    def from_canonical(self, points: Array) -> Array:
        matrices = self.geometry.to_matrices(points)
        if self.shared_range:
            matrices = self.shared_range.expand(matrices, keep_units=self.metric != "riemann")
        return np.asarray(matrices / self._shrinking())

    def pack(self, points: Array) -> Array:
        return to_triangle(symmetrize(points), off_diagonal=1)

    def unpack(self, rows: Array) -> Array:
        return from_triangle(rows, self.n, off_diagonal=1).astype(self.dtype, copy=False)

    def _compared(self, points: Array) -> Array:
        """The matrices as the metric sees them: symmetric, shrunk, and within the shared range."""
        matrices = symmetrize(points)
        if self.shrinkage:
            variances, axis = diagonals(matrices), np.arange(self.n)
            # A dead channel has no scale of its own, so it borrows the mean of the others.
            borrowed = self.shrinkage * variances.mean(axis=-1, keepdims=True)
            matrices = matrices * self._shrinking()
            matrices[:, axis, axis] = np.where(variances == 0, borrowed, variances)
        if self.shared_range:
            return self.shared_range.reduce(matrices, keep_units=self.metric != "riemann")
        return matrices

    def _shrinking(self) -> Array:
        return np.where(np.eye(self.n, dtype=bool), 1.0, 1 - self.shrinkage)


class HPD(SPD):
    """Hermitian positive-definite (n, n) matrices, such as cross-spectra. Options as ``SPD``."""

    kind = "hpd"
    dtype = np.complex128
