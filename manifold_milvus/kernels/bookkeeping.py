"""The compiled steps of a search that NumPy would take dozens of small calls for."""

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.kernels.jit import kernel


@kernel
def scaled(vectors: Array, unit: float, largest: float) -> tuple[Array, Array]:
    """Float32 vectors in ``unit``s and no longer than ``largest``, and their true norms."""
    result, norms = np.empty(vectors.shape, np.float32), np.empty(len(vectors))
    for row in range(len(vectors)):
        norms[row] = np.sqrt(np.dot(vectors[row], vectors[row]))
        if not 1e-140 < norms[row] < np.inf:  # the squares have left the range of doubles
            size = max(np.abs(vectors[row]).max(), 1e-300)
            norms[row] = size * np.sqrt(np.sum((vectors[row] / size) ** 2))
        divisor = max(unit, norms[row] / largest)
        for column in range(vectors.shape[1]):
            result[row, column] = vectors[row, column] / divisor
    return result, norms


@kernel
def squared_cutoffs(radii: Array, norms: Array, allowances: tuple[float, ...]) -> Array:
    unit, rounding, gap, slack, underflow = allowances
    cutoffs = np.empty(len(radii))
    for row in range(len(radii)):
        radius = np.hypot(radii[row] + rounding, np.sqrt(gap)) / unit
        cutoff = radius**2 + slack * (2 * norms[row] / unit + radius) ** 2 + underflow
        cutoffs[row] = cutoff if cutoff >= 0 else np.inf  # a radius of NaN bounds nothing
    return cutoffs


@kernel
def wave(
    queries: Array, slots: Array, costs: Array, cutoffs: Array, start: int, stop: int
) -> tuple[Array, Array, Array, bool]:
    """The entries of some columns of a table that have a slot and lie within their cutoff.

    It gives each one's line in the table, slot and cost, and whether later columns hold more.
    """
    stop = min(stop, slots.shape[1])
    size, count, has_more = len(slots) * max(stop - start, 0), 0, False
    lines, chosen, prices = np.empty(size, np.intp), np.empty(size, np.intp), np.empty(size)
    for line in range(len(slots)):
        cutoff = cutoffs[queries[line]]
        for column in range(start, stop):
            if slots[line, column] >= 0 and costs[line, column] <= cutoff:
                lines[count], chosen[count], prices[count] = (
                    line,
                    slots[line, column],
                    costs[line, column],
                )
                count += 1
        has_more |= stop < slots.shape[1] and costs[line, stop] <= cutoff
    return lines[:count], chosen[:count], prices[:count], has_more


@kernel
def merged(
    held_slots: Array,
    held_distances: Array,
    bounds: Array,
    queries: Array,
    slots: Array,
    distances: Array,
) -> tuple[Array, Array, bool]:
    """Sorted tables with the new pairs that lie within their bounds, and whether any distances tie.

    The pairs come in order of query. If none enters, the tables have no columns.
    """
    added = np.zeros(len(bounds), np.intp)
    entering = (distances <= bounds[queries]) & (distances < np.inf)
    for pair in np.flatnonzero(entering):
        added[queries[pair]] += 1
    held = held_slots.shape[1]
    shape = len(bounds), held + added.max() if entering.any() else 0
    new_slots, new_distances = np.full(shape, -1), np.full(shape, np.inf)
    if not shape[1]:
        return new_slots, new_distances, False
    new_slots[:, :held], new_distances[:, :held] = held_slots, held_distances
    added[:] = 0
    for pair in np.flatnonzero(entering):
        query = queries[pair]
        new_slots[query, held + added[query]] = slots[pair]
        new_distances[query, held + added[query]] = distances[pair]
        added[query] += 1
    has_ties = False
    for query in np.flatnonzero(added):
        line = new_distances[query, : held + added[query]]
        order = np.argsort(line, kind="mergesort")
        new_slots[query, : len(line)] = new_slots[query][order]
        line[:] = line[order]
        for place in range(1, len(line)):
            has_ties |= line[place] == line[place - 1] < np.inf
    return new_slots, new_distances, has_ties
