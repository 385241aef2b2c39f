"""Compiled selection of the cheapest rows. Only ``search.vector_index`` imports this."""

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.kernels.jit import kernel, summing_kernel

# Runs of this many costs are passed over with one SIMD comparison each.
_RUN = 64


@kernel
def _replace_worst(costs: Array, rows: Array, cost: float, row: int) -> None:
    """In a heap whose root has the highest cost."""
    place = 0
    while 2 * place + 1 < len(costs):
        child = 2 * place + 1
        if child + 1 < len(costs) and costs[child + 1] > costs[child]:
            child += 1
        if costs[child] <= cost:
            break
        costs[place], rows[place], place = costs[child], rows[child], child
    costs[place], rows[place] = cost, row


@summing_kernel
def _squared_gap(x: Array, y: Array) -> float:
    total = np.float32(0)
    for i in range(len(x)):
        total += (x[i] - y[i]) * (x[i] - y[i])
    return float(total)


@kernel
def _any_below(values: Array, limit: np.float32) -> bool:
    found = False
    for i in range(len(values)):
        found |= values[i] < limit
    return found


@kernel
def cheapest(
    start: int, stop: int, queries: Array, vectors: Array, floors: Array, costs: Array, rows: Array
) -> None:
    """Fill ``costs`` and ``rows``, which come full of infinity and −1, in no order.

    ``floors`` holds a row of lower bounds for each query, and is used up. With ``vectors``, costs
    are squared distances to them; without, the floors are the costs.
    """
    for query in range(start, stop):
        line, best, chosen = floors[query], costs[query], rows[query]
        for is_final in range(2 if len(vectors) else 1):
            if is_final:  # the rows with the lowest floors give a threshold that few others pass
                seeds = chosen[chosen >= 0]
                best[:], chosen[:] = np.inf, -1
                for row in seeds:
                    _replace_worst(best, chosen, _squared_gap(queries[query], vectors[row]), row)
                    line[row] = np.inf
            for first in range(0, len(line), _RUN):
                if not _any_below(line[first : first + _RUN], best[0]):
                    continue
                for row in range(first, min(first + _RUN, len(line))):
                    if line[row] < best[0]:
                        cost = _squared_gap(queries[query], vectors[row]) if is_final else line[row]
                        if cost < best[0]:
                            _replace_worst(best, chosen, cost, row)
