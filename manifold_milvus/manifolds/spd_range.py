"""The range that singular covariances share after an average reference or ICA."""

from collections.abc import Iterator
from typing import Self

import numpy as np

from manifold_milvus.arrays import Array, FrozenModel, PackedArray, norms
from manifold_milvus.kernels.symmetric import adjoint, diagonals, symmetrize

# On a unit diagonal, rounding in float32 leaves eigenvalues below this where zeros belong.
_NEGLIGIBLE = 1e-5
# A null space is a cliff in the spectrum. A spectrum that merely decays has none.
_CLIFF = 1e3
_ROUNDING = 1e-9


class SharedRange(FrozenModel):
    """An orthonormal ``basis`` of the range after each channel is divided by its ``scale``.

    A channel that was flat in the sample has no scale. It gets 1, and no part in the basis.
    """

    scale: PackedArray
    basis: PackedArray

    @classmethod
    def candidates(cls, matrices: Array, cliff: float = _CLIFF) -> Iterator[Self]:
        """The ranges that a sample may share, largest first."""
        variances = np.abs(diagonals(matrices)).mean(axis=0)
        scale = np.sqrt(np.where(variances > 0, variances, 1.0))
        scaled = symmetrize(matrices) / np.outer(scale, scale)
        # Equal weights, so that one loud recording cannot hide the directions of the others.
        sizes = norms(scaled, (-2, -1))
        mean = np.mean(scaled / np.where(sizes > 0, sizes, 1.0)[:, None, None], axis=0)
        values, vectors = np.linalg.eigh(mean)
        for nullity in range(1, len(values)):
            noise = max(np.abs(values[:nullity]).max(), np.finfo(float).eps)
            if noise < _NEGLIGIBLE and values[nullity] > cliff * noise:
                basis = vectors[:, nullity:] * (variances > 0)[:, None]
                yield cls(scale=PackedArray.of(scale), basis=PackedArray.of(basis))

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    @property
    def is_average_referenced(self) -> bool:
        """Whether the sum of the channels is among the few directions that are left out."""
        summing = self.scale.array / norms(self.scale.array)
        return bool(2 * self.rank >= len(summing) and norms(summing @ self.basis.array) < 0.01)

    def leaves(self, matrices: Array) -> Array:
        """Which matrices have variance outside the range."""
        scale, basis = self.scale.array, self.basis.array
        scaled = matrices / np.outer(scale, scale)
        projector = np.eye(len(basis)) - basis @ adjoint(basis)
        outside = projector @ scaled @ projector
        has_left = norms(outside, (-2, -1)) > _NEGLIGIBLE * norms(scaled, (-2, -1))
        # Without a scale, no variance of a flat channel can be called negligible.
        return np.asarray(has_left | matrices[:, self._is_flat].any(axis=(-2, -1)))

    def reduce(self, matrices: Array, *, keep_units: bool) -> Array:
        into, _ = self._maps(keep_units)
        return symmetrize(adjoint(into) @ matrices @ into)

    def expand(self, matrices: Array, *, keep_units: bool) -> Array:
        _, out_of = self._maps(keep_units)
        return symmetrize(out_of @ matrices @ adjoint(out_of))

    def _maps(self, keep_units: bool) -> tuple[Array, Array]:
        """Any basis suits the affine-invariant metric. The others need an orthonormal one."""
        scale, basis = self.scale.array[:, None], self.basis.array
        is_live = ~self._is_flat[:, None]
        if keep_units:
            orthonormal = np.linalg.qr(basis * scale).Q * is_live
            return orthonormal, orthonormal
        return is_live * basis / scale, is_live * basis * scale

    @property
    def _is_flat(self) -> Array:
        return np.asarray(norms(self.basis.array) < _ROUNDING)
