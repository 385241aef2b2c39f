"""Covariance matrices, real and complex."""

import warnings
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, PositiveInt

from manifold_milvus.arrays import Array, blocks, draw
from manifold_milvus.errors import InvalidPointError
from manifold_milvus.kernels import definite
from manifold_milvus.kernels.symmetric import (
    asymmetries,
    diagonals,
    from_triangle,
    symmetrize,
    to_triangle,
)
from manifold_milvus.manifolds.base import Manifold, in_blocks, translated
from manifold_milvus.manifolds.canonical import on_canonical
from manifold_milvus.manifolds.descent import descend_to_mean
from manifold_milvus.manifolds.spd_metrics import METRICS, MatrixMetric
from manifold_milvus.manifolds.spd_range import SharedRange
from manifold_milvus.manifolds.validation import LARGEST_ENTRY, SLOPPINESS, refuse

_FILL_IN = "if these are correlations, descriptors.correlation_matrices fills that in"
_NO_DIAGONAL = f"has 0 all over its diagonal; {_FILL_IN}"
# So many matrices show the directions in which all are nearly singular.
_NOISE_SAMPLE = 32
# Rounding noise lies less far below the signals than the zeros of a null space do.
_FAINT_CLIFF = 30


class SPD(Manifold):
    """Symmetric positive-definite (n, n) matrices.

    ``metric`` has pyRiemann's names: "riemann", the default, which is ‖log eig(X⁻¹Y)‖, "logeuclid",
    "logchol", "wasserstein" and "euclid". The last two also take singular matrices. For the others,
    ``fit`` sets ``shared_range`` when all matrices of the sample have one null space.

    ``shrinkage=s``, from 0 (the default) up to 1, compares (1 − s)·X + s·diag(X) in place of X, for
    stored points and queries alike. Unlike shrinkage towards the identity, it does not depend on
    any channel's unit.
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
    def dim(self) -> int:
        return self.rank**2 if self.dtype is np.complex128 else self.rank * (self.rank + 1) // 2

    def origin(self) -> Array:
        identity: Array = np.eye(self.rank, dtype=self.dtype)[None]
        return np.asarray(self._restored(identity)[0])

    @on_canonical
    def log(self, base: Array, x: Array) -> Array:
        return self._formulas.log(base, x)

    @on_canonical
    def exp(self, base: Array, coords: Array) -> Array:
        return self._formulas.exp(base, coords)

    @on_canonical
    def distance(self, x: Array, y: Array) -> Array:
        return self._formulas.distance(x, y)

    def pair_distances(self, x: Array, x_rows: Array, y: Array, y_rows: Array) -> Array:
        if self.metric == "riemann":
            return definite.relative_log_norms(x, x_rows, y, y_rows)
        return in_blocks(self._formulas.distance, x, x_rows, y, y_rows)

    def canonical_mean(self, points: Array, weights: Array, tolerance: float, steps: int) -> Array:
        formulas, start = self._formulas, points[weights.argmax()]
        if self.metric == "wasserstein":  # no step raises the rank, so it starts at the highest
            parts = blocks(len(points), start.size)
            total = sum(np.tensordot(weights[p], formulas.to_matrices(points[p]), 1) for p in parts)
            start = formulas.from_matrices(np.asarray(total)[None])[0]
        return descend_to_mean(formulas.log, formulas.exp, start, points, weights, tolerance, steps)

    def recentred(self, points: Array, mean: Array) -> Array:
        """Shrinkage stays in, since without it the moved matrices may be indefinite."""
        # Straight lines would leave the cone, so those metrics whiten too.
        metric = "riemann" if self._formulas.takes_singular else self.metric
        family = HPD if self.dtype is np.complex128 else SPD
        plain = family(n=self.rank, metric=metric)
        shared = self.shared_range
        matrices = self._formulas.to_matrices(np.concatenate([mean[None], points]))
        if shared:  # only in an orthonormal basis does the sample's own scale drop out
            matrices = shared.reduce(self._expanded(matrices), keep_units=True)
        canonical = plain.prepare(matrices)
        moved = plain.from_canonical(translated(plain, canonical[1:], canonical[0]))
        return shared.expand(moved, keep_units=True) if shared else moved

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        if METRICS[self.metric].vector != "log":
            return super().search_radius(distance, query_norm)
        return distance

    def vector_names(self) -> tuple[str, ...]:
        return (self._formulas.vector,)

    def embed(self, x: Array) -> Array:
        return to_triangle(x)

    def embedding_radius(self, distance: Array) -> Array:
        return np.asarray(self.stretch("root") * distance)

    def stretch(self, vector: str) -> float:
        return self._formulas.stretch if vector == self._formulas.vector else np.inf

    def rounding(self, base: Array) -> float:
        return self._formulas.rounding(base)

    @property
    def _formulas(self) -> MatrixMetric:
        return METRICS[self.metric](self.rank)

    def fit(self, sample: ArrayLike) -> Self:
        try:
            valid = self.validate(sample)
        except InvalidPointError as error:
            stack: Array = self.stack(sample).astype(self.dtype)
            usable = stack[(np.abs(stack) < LARGEST_ENTRY).all(axis=(-2, -1))]
            # A Cholesky factor depends on the basis, and a range has no basis of its own.
            if self.shrinkage or self.shared_range or self.metric == "logchol" or len(usable) < 2:
                raise
            for shared in SharedRange.candidates(usable):
                narrowed = self.replaced(shared_range=shared)
                try:
                    narrowed.validate(sample)
                except InvalidPointError as later:
                    error = max(error, later, key=lambda failure: failure.index)
                else:
                    return narrowed
            raise error from None
        if self.shrinkage or self.shared_range or self._formulas.takes_singular or len(valid) < 2:
            return self
        return self._without_rounding_noise(valid)

    def _without_rounding_noise(self, matrices: Array) -> Self:
        """Signals that were rounded, as in a file of integers, have noise in their null space.

        A logarithm makes that noise count as much as any signal. It cannot be told from a faint
        source, unless it lies where an average reference leaves nothing.
        """
        some = matrices[draw(len(matrices), _NOISE_SAMPLE)]
        ranges = SharedRange.candidates(some, _FAINT_CLIFF)
        common = [shared for shared in ranges if not shared.leaves(matrices).any()]
        for shared in common:
            if shared.is_average_referenced and self.metric != "logchol":
                return self.replaced(shared_range=shared)
        if common:
            warnings.warn(
                f"{self.n - common[0].rank} of the {self.n} directions hold almost no variance in "
                "any matrix, yet count as much as the others. If that is rounding noise, as after "
                "ICA, it will pick the neighbours; set shrinkage, such as shrinkage=0.01",
                stacklevel=3,
            )
        return self

    def check_finite(self, points: Array) -> None:
        try:
            super().check_finite(points)
        except InvalidPointError as error:
            missing = ~np.isfinite(points[error.index])
            for part, blank in _blanks(self.n).items():
                if missing.any() and not missing[~blank].any() and missing[blank].all():
                    problem = f"has NaN or infinity all over {part}; {_FILL_IN}"
                    raise InvalidPointError(error.index, problem) from None
            raise

    def check(self, points: Array, rounding: float) -> None:
        # Rounding moves the eigenvalues of a unit-diagonal matrix by up to n·ε/2. They must stand
        # clear of that in the input's type, and keep three digits in float64.
        margin = self.rank * max(rounding / 2, 5e-13)
        as_given = not (self.shrinkage or self.shared_range)
        if as_given and definite.quickly_cleared(points, SLOPPINESS, margin, 1 / LARGEST_ENTRY):
            return
        asymmetry = asymmetries(points)
        refuse(asymmetry > SLOPPINESS, lambda row: _why_not_symmetric(points[row], asymmetry[row]))
        if self.shared_range:
            refuse(
                self.shared_range.leaves(points),
                f"has variance outside the rank-{self.rank} range that the sample shares; "
                "preprocess it like the sample, or create the collection with shrinkage",
            )
        compared = self.compared(points)
        bad = ~definite.are_definite(compared, margin)
        bad |= diagonals(compared).min(axis=-1) < 1 / LARGEST_ENTRY
        if self._formulas.takes_singular and bad.any():
            values = np.linalg.eigvalsh(compared[bad])
            # Points are stored as doubles, and must still pass if they arrived as float32.
            slack = max(4 * margin, self.rank * 2.0**-22)
            is_tiny = (values[:, -1] > 0) & (values[:, -1] < 1 / LARGEST_ENTRY)
            bad[bad] = is_tiny | (values[:, 0] < -slack * values[:, -1])
        refuse(bad, lambda row: self._why_not_definite(compared[row]))

    def _why_not_definite(self, matrix: Array) -> str:
        values = np.linalg.eigvalsh(matrix)
        if 0 < values[-1] < 1 / LARGEST_ENTRY:
            return f"has variances below {1 / LARGEST_ENTRY:g}; rescale the data"
        if _lacks_diagonal(matrix):
            return _NO_DIAGONAL
        if values[-1] <= 0:
            remedy = "drop that row"
        elif _is_indefinite(matrix):
            remedy = "pass the matrices through descriptors.floor_eigenvalues"
        elif self.shrinkage:
            remedy = f"raise shrinkage above {self.shrinkage:g}, or mend that row"
        else:
            remedy = "set shrinkage, such as shrinkage=0.05, or mend that row"
            if not self.shared_range and self.metric != "logchol":
                remedy += (
                    ". If all matrices share a null space, as after an average reference, use "
                    "manifold.fit(matrices), or create the collection with sample=matrices"
                )
        return (
            f"is not positive definite beyond rounding: its smallest eigenvalue is "
            f"{values[0]:.3g} and its largest {values[-1]:.3g}; {remedy}"
        )

    def canonical(self, points: Array) -> Array:
        return self._formulas.from_matrices(self.compared(points))

    def from_canonical(self, points: Array) -> Array:
        return self._restored(self._formulas.to_matrices(points))

    def _restored(self, matrices: Array) -> Array:
        return np.asarray(self._expanded(matrices) / self._shrinking())

    def _expanded(self, matrices: Array) -> Array:
        if not self.shared_range:
            return matrices
        return self.shared_range.expand(matrices, keep_units=self.metric != "riemann")

    def pack(self, points: Array) -> Array:
        return to_triangle(symmetrize(points), off_diagonal=1)

    def unpack(self, rows: Array) -> Array:
        return from_triangle(rows, self.n, off_diagonal=1).astype(self.dtype, copy=False)

    def compared(self, points: Array) -> Array:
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


def _lacks_diagonal(matrix: Array) -> bool:
    return bool(matrix.any() and np.abs(diagonals(matrix)).max() <= 1e-12 * np.abs(matrix).max())


def _is_indefinite(matrix: Array) -> bool:
    """More than merely singular, in any units of its channels."""
    variances = diagonals(matrix)
    scales = np.sqrt(np.where(variances > 0, variances, np.inf))
    smallest = np.linalg.eigvalsh(matrix / np.outer(scales, scales))[0]
    return bool(smallest < -10 * SLOPPINESS or matrix[variances <= 0].any())


def _blanks(n: int) -> dict[str, Array]:
    """The parts that people leave out of a correlation matrix."""
    lower, diagonal = np.tri(n, k=-1, dtype=bool), np.eye(n, dtype=bool)
    triangles = {"its lower triangle": lower, "its upper triangle": lower.T}
    both = {f"{name} and its diagonal": part | diagonal for name, part in triangles.items()}
    return {"its diagonal": diagonal} | triangles | both


def _why_not_symmetric(matrix: Array, asymmetry: float) -> str:
    if _lacks_diagonal(matrix):
        return _NO_DIAGONAL
    if not (np.tril(matrix, -1).any() and np.triu(matrix, 1).any()):
        return "is not symmetric: only one triangle is filled; pass X + X.T - np.diag(np.diag(X))"
    return (
        f"is not symmetric: mirrored entries differ by {asymmetry:.2g} of their scale; check the "
        "order of the axes, or pass (X + X.T) / 2"
    )


class HPD(SPD):
    """Hermitian positive-definite (n, n) matrices, such as cross-spectra. Options are ``SPD``'s."""

    kind = "hpd"
    dtype = np.complex128
