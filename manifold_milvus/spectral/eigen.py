"""The largest eigenpairs of a normalised adjacency matrix.

Lanczos misses repeated eigenvalues, and a graph has one at 1 for each component. Subspace
iteration with a Chebyshev filter (Zhou and Saad 2007) finds them all, and runs in float32.
"""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from manifold_milvus.arrays import Array, blocks, spans
from manifold_milvus.errors import ConvergenceError
from manifold_milvus.progress import progress
from manifold_milvus.threads import map_in_threads

_DENSE_NODES = 2000
_MOST_ROUNDS = 100
# Each round may favour the top of the spectrum this much before float32 loses the rest.
_AMPLIFICATION = 1e4
_COLUMNS_PER_TASK = 32
_PROBES, _STEP_DEGREE = 8, 60
# Ranking needs each eigenpair only to within a share of its distance from the filter's pole.
_TOLERANCE = 0.05


def leading_eigenpairs(adjacency: sparse.csr_array, rank: int, alpha: float) -> tuple[Array, Array]:
    """Eigenvalues, largest first, and eigenvectors as columns. The spectrum lies in [−1, 1]."""
    count = adjacency.shape[0]
    rank = min(rank, count)
    if count <= max(_DENSE_NODES, 3 * rank):
        values, vectors = linalg.eigh(adjacency.toarray(), driver="evd")
        return values[::-1][:rank], vectors[:, ::-1][:, :rank].astype(np.float32)

    # Neighbours that are close in memory make each product several times faster.
    order = reverse_cuthill_mckee(adjacency, symmetric_mode=True)
    matrix = adjacency[order][:, order].astype(np.float32)
    width = rank + max(16, rank // 8)
    basis = np.random.default_rng(0).standard_normal((count, width), np.float32)
    cutoff = 0.5
    with progress("eigenvectors", None, "rounds") as advance:
        for _ in range(_MOST_ROUNDS):
            _filter(matrix, basis, cutoff)
            values, residuals = _rayleigh_ritz(matrix, basis)
            if (residuals <= _TOLERANCE * (1 - alpha * values))[:rank].all():
                return values[:rank].clip(max=1), basis[np.argsort(order), :rank]
            cutoff = float(np.clip(values[-1], -0.5, 0.999))
            advance(1)
    raise ConvergenceError("the eigenvectors did not converge; lower alpha or change the rank")


def eigenvalues_above(adjacency: sparse.csr_array, threshold: float) -> int:
    """About how many there are: the trace of a smoothed step, from a few random vectors."""
    probes = np.random.default_rng(0).choice(np.array([-1, 1], "f4"), (adjacency.shape[0], _PROBES))
    angle, orders = np.arccos(threshold), np.arange(1, _STEP_DEGREE)
    # Chebyshev coefficients, damped so that the step does not ring over the many others.
    weights = 2 * np.sin(orders * angle) / (np.pi * orders) * np.sinc(orders / _STEP_DEGREE) ** 2
    matrix = adjacency.astype(np.float32)
    previous, current, trace = probes, matrix @ probes, angle / np.pi * probes.size
    for weight in weights:
        trace += weight * np.einsum("ij,ij", probes, current, dtype=float)
        previous, current = current, 2 * (matrix @ current) - previous
    return max(1, round(float(trace) / _PROBES))


def _filter(matrix: sparse.csr_array, basis: Array, cutoff: float) -> None:
    """Apply, in place, the Chebyshev polynomial that is smallest on [−1, cutoff]."""
    centre, half = (cutoff - 1) / 2, (cutoff + 1) / 2
    degree = max(2, int(np.arccosh(_AMPLIFICATION) / np.arccosh((1 - centre) / half)))
    step = ((matrix - centre * sparse.eye_array(matrix.shape[0])) * (2 / half)).astype(np.float32)

    def apply(columns: slice) -> None:
        previous = np.ascontiguousarray(basis[:, columns])
        current = step @ previous / 2
        for _ in range(degree - 1):
            following = step @ current
            following -= previous
            previous, current = current, following
        basis[:, columns] = current

    map_in_threads(apply, spans(basis.shape[1], _COLUMNS_PER_TASK))


def _rayleigh_ritz(matrix: sparse.csr_array, basis: Array) -> tuple[Array, Array]:
    """Turn ``basis``, in place, into Ritz vectors. Returns their values and residual norms."""
    count, width = basis.shape
    images = matrix @ basis
    gram, projected = np.zeros((2, width, width))
    for rows in blocks(count, width):
        part = basis[rows].astype(float)
        gram += part.T @ part
        projected += part.T @ images[rows].astype(float)
    values, mixing = linalg.eigh(projected, gram)
    values, mixing = values[::-1], mixing[:, ::-1].astype(np.float32)
    squares = np.zeros(width)
    for rows in blocks(count, width):
        basis[rows] = basis[rows] @ mixing
        squares += np.sum((images[rows] @ mixing - basis[rows] * values.astype("f4")) ** 2, axis=0)
    return values, np.sqrt(squares)
