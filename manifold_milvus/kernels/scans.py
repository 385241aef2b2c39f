"""Compiled selection of the cheapest rows. Only ``search.vector_index`` imports this.

Rows are taken in runs, and a run whose floor is too high is passed over whole. Each kernel fills
``costs`` and ``rows``, cheapest first and padded with infinity and −1.
"""

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.kernels.heaps import replace_worst, sort_heap
from manifold_milvus.kernels.jit import kernel, summing_kernel

_RUN = 64


@summing_kernel
def _squared_gap(x: Array, first: int, y: Array, second: int) -> float:
    total = np.float32(0)
    for i in range(x.shape[1]):
        total += (x[first, i] - y[second, i]) * (x[first, i] - y[second, i])
    return float(total)


@summing_kernel
def _lowest_of_each_run(values: Array, out: Array) -> None:
    for run in range(len(values) // _RUN):
        first = np.uintp(run * _RUN)
        lowest = values[first]
        for step in range(_RUN):
            value = values[first + np.uintp(step)]
            lowest = value if value < lowest else lowest
        out[run] = lowest
    if len(values) % _RUN:
        out[-1] = values[len(values) // _RUN * _RUN :].min()


@kernel
def _visiting_order(floors: Array, first: int) -> Array:
    """The ``first`` lowest runs, which give a threshold that few others pass, and then the rest."""
    order, lowest = np.full(first + len(floors), -1), np.full(first, np.inf)
    seeds = order[:first]
    for run in range(len(floors)):
        order[first + run] = run
        if floors[run] < lowest[0]:
            replace_worst(lowest, seeds, floors[run], run)
    sort_heap(lowest, seeds)
    for run in seeds:
        if run >= 0:
            order[first + run] = -1
    return order


@kernel
def cheapest_by_floors(
    start: int, stop: int, queries: Array, vectors: Array, floors: Array, costs: Array, rows: Array
) -> None:
    """``floors`` holds a row of lower bounds for each query, and is used up.

    With ``vectors``, costs are squared distances to them. Without, the floors are the costs.
    """
    count = floors.shape[1]
    lowest = np.empty((count + _RUN - 1) // _RUN, np.float32)
    for query in range(start, stop):
        line, best, chosen = floors[query], costs[query], rows[query]
        _lowest_of_each_run(line, lowest)
        order = _visiting_order(lowest, min(len(best), len(lowest)) + 1)
        best[:], chosen[:] = np.inf, -1
        # One pass finds the lowest floors. With vectors, a second measures, those rows first.
        for number in range(2 if len(vectors) else 1):
            measures = number == 1
            if measures:
                seeds = chosen[chosen >= 0]
                best[:], chosen[:] = np.inf, -1
                for row in seeds:
                    replace_worst(best, chosen, _squared_gap(queries, query, vectors, row), row)
                    line[row] = np.inf
            for run in order:
                if run < 0 or lowest[run] >= best[0]:
                    continue
                for row in range(run * _RUN, min((run + 1) * _RUN, count)):
                    if line[row] < best[0]:
                        cost = _squared_gap(queries, query, vectors, row) if measures else line[row]
                        if cost < best[0]:
                            replace_worst(best, chosen, cost, row)
        sort_heap(best, chosen)


@summing_kernel
def _box_floors(point: Array, lows: Array, highs: Array, out: Array) -> None:
    out[:] = 0
    for axis in range(len(lows)):
        own = point[axis]
        for box in range(len(out)):
            below, above = lows[axis, box] - own, own - highs[axis, box]
            gap = below if below > above else above
            gap = gap if gap > 0 else np.float32(0)
            out[box] += gap * gap


@summing_kernel
def _leaf_gaps(point: Array, leaves: Array, leaf: int, out: Array) -> None:
    out[:] = 0
    for axis in range(len(point)):
        own = point[axis]
        for place in range(len(out)):
            gap = leaves[leaf, axis, place] - own
            out[place] += gap * gap


@kernel
def nearest_in_leaves(
    start: int,
    stop: int,
    queries: Array,
    axes: Array,
    leaves: Array,
    members: Array,
    lows: Array,
    highs: Array,
    mask: Array,
    costs: Array,
    rows: Array,
) -> None:
    """``leaves`` is (leaves, axes, places), and ``members`` has the row of each place, or −1.

    Unless ``mask`` is empty, only the rows that it marks are taken.
    """
    floors, gaps = np.empty(len(leaves), np.float32), np.empty(leaves.shape[2], np.float32)
    point = np.empty(len(axes), np.float32)
    for query in range(start, stop):
        for axis in range(len(axes)):
            total = 0.0
            for i in range(len(axes)):
                total += queries[query, i] * axes[i, axis]
            point[axis] = total
        _box_floors(point, lows, highs, floors)
        best, chosen = costs[query], rows[query]
        best[:], chosen[:] = np.inf, -1
        for leaf in _visiting_order(floors, 4 + 4 * len(best) // len(gaps)):
            if leaf < 0 or floors[leaf] >= best[0]:
                continue
            _leaf_gaps(point, leaves, leaf, gaps)
            for place in range(len(gaps)):
                if gaps[place] < best[0]:
                    row = members[leaf, place]
                    if row >= 0 and (not len(mask) or mask[row]):
                        replace_worst(best, chosen, gaps[place], row)
        sort_heap(best, chosen)
