"""The compiled steps of a search that NumPy would take dozens of small calls for."""

import math

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.kernels.jit import kernel


@kernel
def _norm(vectors: Array, row: int, unit: float) -> float:
    total = 0.0
    for column in range(vectors.shape[1]):
        total += (vectors[row, column] / unit) ** 2
    return math.sqrt(total)


@kernel
def scaled(vectors: Array, unit: float, largest: float) -> tuple[Array, Array]:
    """Float32 vectors in ``unit``s and no longer than ``largest``, and their true norms."""
    result, norms = np.empty(vectors.shape, np.float32), np.empty(len(vectors))
    for row in range(len(vectors)):
        norms[row] = _norm(vectors, row, 1.0)
        if not 1e-140 < norms[row] < np.inf:  # the squares have left the range of doubles
            size = 1e-300
            for column in range(vectors.shape[1]):
                size = max(size, abs(vectors[row, column]))
            norms[row] = size * _norm(vectors, row, size)
        divisor = max(unit, norms[row] / largest)
        for column in range(vectors.shape[1]):
            result[row, column] = vectors[row, column] / divisor
    return result, norms


@kernel
def squared_cutoffs(radii: Array, norms: Array, allowances: tuple[float, ...]) -> Array:
    """The largest cost that an engine may report, after rounding, for a row within each radius."""
    unit, rounding, gap, slack, underflow = allowances
    cutoffs = np.empty(len(radii))
    for row in range(len(radii)):
        radius = math.hypot(radii[row] + rounding, math.sqrt(gap)) / unit
        cutoff = radius**2 + slack * (2 * norms[row] / unit + radius) ** 2 + underflow
        cutoffs[row] = cutoff if cutoff >= 0 else np.inf  # a radius of NaN bounds nothing
    return cutoffs


@kernel
def _length_of(cost: float, norm: float) -> tuple[float, float, float]:
    """The distance, the cost's slope by its logarithm, and the squares that the engine summed."""
    length = math.sqrt(max(cost, 0.0))
    return length, 2 * cost, norm**2 + (norm + length) ** 2


@kernel
def _angle_of(cost: float) -> tuple[float, float, float]:
    """As ``_length_of`` for the cost 2 − 2·cos θ, whose slope is taken by θ itself."""
    angle = 2 * math.asin(min(math.sqrt(max(cost, 0.0)) / 2, 1.0))
    may_be_zero_vector = cost == 2
    return angle, 0.0 if may_be_zero_vector else 2 * math.sin(angle), 2.0


@kernel
def known_distances(
    costs: Array,
    norms: Array,
    is_angle: bool,
    keeps_order: bool,
    radius_cost: float,
    roundings: tuple[float, ...],
) -> Array:
    """The distances of a table of costs, or NaN where rounding could change a value or an order."""
    likely_rounding, allowed_rounding, tie, tolerance = roundings
    count, width = costs.shape
    distances = np.empty((count, width))
    for line in range(count):
        for column in range(width):
            cost = costs[line, column]
            distance, slope, squares = (
                _angle_of(cost) if is_angle else _length_of(cost, norms[line])
            )
            is_precise = likely_rounding * squares + tie < tolerance * slope

            # The last row's rival is outside the shortlist, so it is never clear of it.
            before = cost - costs[line, column - 1] if column > 0 else np.inf
            after = costs[line, column + 1] - cost if column + 1 < width else 0.0
            error = allowed_rounding * squares + tie
            is_clear = not keeps_order or (before > 2.01 * error and after > 2.01 * error)
            is_clear = is_clear and abs(cost - radius_cost) > error
            distances[line, column] = distance if is_clear and is_precise else np.nan
    return distances


@kernel
def within_cutoffs(
    queries: Array, slots: Array, costs: Array, cutoffs: Array, start: int, stop: int
) -> tuple[Array, Array, Array]:
    """The query, slot and cost of each entry of some columns that lies within its cutoff."""
    stop = min(stop, slots.shape[1])
    size = len(slots) * max(stop - start, 0)
    asking, chosen, chosen_costs = np.empty(size, np.intp), np.empty(size, np.intp), np.empty(size)
    count = 0
    for line in range(len(slots)):
        cutoff = cutoffs[queries[line]]
        for column in range(start, stop):
            if slots[line, column] >= 0 and costs[line, column] <= cutoff:
                asking[count] = queries[line]
                chosen[count] = slots[line, column]
                chosen_costs[count] = costs[line, column]
                count += 1
    return asking[:count], chosen[:count], chosen_costs[:count]


@kernel
def lengths_within_cutoffs(queries: Array, costs: Array, cutoffs: Array) -> tuple[Array, int]:
    """How far along each line the costs within its cutoff reach, and the furthest of any line."""
    lengths, longest = np.empty(len(costs), np.intp), 0
    for line in range(len(costs)):
        cutoff, length = cutoffs[queries[line]], 0
        for column in range(costs.shape[1]):
            if costs[line, column] <= cutoff:
                length = column + 1
        lengths[line] = length
        longest = max(longest, length)
    return lengths, longest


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

    If no pair enters, the tables have no columns.
    """
    count, held = held_slots.shape
    lengths, places = np.empty(count, np.intp), np.empty(len(slots), np.intp)
    for query in range(count):
        lengths[query] = held
    width = 0
    for pair in range(len(slots)):
        query = queries[pair]
        places[pair] = -1
        if distances[pair] <= bounds[query] and distances[pair] < np.inf:
            places[pair] = lengths[query]
            lengths[query] += 1
            width = max(width, lengths[query])

    new_slots, new_distances = np.empty((count, width), np.intp), np.empty((count, width))
    for query in range(count):
        for column in range(width):
            is_held = column < held
            new_slots[query, column] = held_slots[query, column] if is_held else -1
            new_distances[query, column] = held_distances[query, column] if is_held else np.inf
    for pair in range(len(slots)):
        if places[pair] >= 0:
            new_slots[queries[pair], places[pair]] = slots[pair]
            new_distances[queries[pair], places[pair]] = distances[pair]

    has_ties = False
    for query in range(count):
        if lengths[query] > held:
            has_ties |= _sort_line(new_distances, new_slots, query, lengths[query])
    return new_slots, new_distances, has_ties


@kernel
def _sort_line(distances: Array, slots: Array, line: int, length: int) -> bool:
    """Sort the start of one line of both tables, and say whether any distances tie.

    Shell's sort suits lines that are nearly sorted, and compiles far sooner than NumPy's.
    """
    gap = length
    while gap > 1:
        gap = 1 if gap < 32 else gap // 3 + 1
        for end in range(gap, length):
            distance, slot, place = distances[line, end], slots[line, end], end
            while place >= gap and distances[line, place - gap] > distance:
                distances[line, place] = distances[line, place - gap]
                slots[line, place] = slots[line, place - gap]
                place -= gap
            distances[line, place], slots[line, place] = distance, slot
    for place in range(1, length):
        if distances[line, place - 1] == distances[line, place] < np.inf:
            return True
    return False
