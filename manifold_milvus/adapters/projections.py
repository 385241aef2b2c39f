"""Shorter vectors that keep the bound.

Each keeps an orthogonal projection, and replaces what it drops by its norm. Two dropped parts are
at least as far apart as their norms, so no distance grows and every length stays the same.
"""

from typing import Self

import numpy as np
from scipy.sparse.linalg import svds

from manifold_milvus.arrays import Array, FrozenModel, PackedArray, norms
from manifold_milvus.kernels.symmetric import adjoint, to_triangle

# Milvus takes 32,768 dimensions, and one is reserved for ranking by inner product.
LONGEST_VECTOR = 32_767


class KeptCoordinates(FrozenModel):
    """The coordinates that vary most in the sample, then the norm of the others."""

    kept: PackedArray

    @classmethod
    def fit(cls, vectors: Array) -> Self | None:
        """None if the vectors fit into Milvus as they are."""
        if vectors.shape[1] <= LONGEST_VECTOR:
            return None
        order = np.argsort(-vectors.var(axis=0), kind="stable")
        return cls(kept=PackedArray.of(np.sort(order[: LONGEST_VECTOR - 1]).astype(np.int32)))

    @property
    def dim(self) -> int:
        return self.kept.shape[0] + 1

    def project(self, vectors: Array) -> Array:
        kept = self.kept.array
        return np.column_stack([vectors[:, kept], norms(np.delete(vectors, kept, axis=1))])


class LeadingDirections(FrozenModel):
    """FFᵀ within the sample's leading directions, then the norms of its other two blocks."""

    basis: PackedArray

    @classmethod
    def fit(cls, factors: Array) -> Self | None:
        """None if the whole matrix is small enough.

        Between 40 and 127 directions are kept: as many as leave the vector no longer than the
        factor, so that the index never outweighs the points.
        """
        _, n, k = factors.shape
        count = int(np.clip((2 * n * k) ** 0.5, 40, 127))
        if n <= count + 16:
            return None
        columns = factors.transpose(1, 0, 2).reshape(n, -1)
        if columns.shape[1] > 4 * count and n > 2048:
            leading = svds(columns, count, return_singular_vectors="u", random_state=0)[0]
        else:
            leading = np.linalg.svd(columns, full_matrices=False).U[:, :count]
        # Axes make up the number when the sample spans too little.
        basis = np.linalg.qr(np.hstack([leading, np.eye(n, count - leading.shape[1])])).Q
        return cls(basis=PackedArray.of(basis))

    def project(self, factors: Array) -> Array:
        basis = self.basis.array
        count, n, k = factors.shape
        columns = adjoint(factors).reshape(-1, n)  # one large product, for many small ones
        inside = columns @ basis
        outside = adjoint((columns - inside @ basis.T).reshape(count, k, n))
        inside = adjoint(inside.reshape(count, k, basis.shape[1]))
        outside_gram = adjoint(outside) @ outside
        cross = 2 * np.sum((adjoint(inside) @ inside) * outside_gram, axis=(-2, -1))
        block = to_triangle(inside @ adjoint(inside))
        return np.column_stack([block, np.sqrt(cross.clip(0)), norms(outside_gram, (-2, -1))])
