"""The reference: diffusion by conjugate gradients (Iscen, Tolias, Avrithis, Furon, Chum 2017)."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg

from manifold_milvus.arrays import Array
from manifold_milvus.errors import ConvergenceError


def diffuse(
    adjacency: sparse.csr_array,
    observations: sparse.csr_array,
    alpha: float,
    steps: int | None = None,
) -> Array:
    """Solve (I − α𝒲)x = (1 − α)y for each row y, to convergence or for a number of ``steps``."""
    system = (sparse.eye_array(adjacency.shape[0]) - alpha * adjacency).tocsr()
    solutions = np.empty(observations.shape)
    for row in range(len(solutions)):
        target = (1 - alpha) * observations[[row]].toarray()[0].astype(float)
        solutions[row], unfinished = cg(system, target, rtol=1e-9, maxiter=steps)
        if unfinished and steps is None:
            raise ConvergenceError("conjugate gradients did not converge; lower alpha")
    return solutions
