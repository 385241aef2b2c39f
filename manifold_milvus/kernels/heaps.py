"""A compiled heap of fixed size, whose root has the highest cost."""

from manifold_milvus.arrays import Array
from manifold_milvus.kernels.jit import kernel


@kernel
def _sift(costs: Array, rows: Array, size: int, cost: float, row: int) -> None:
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size and costs[child + 1] > costs[child]:
            child += 1
        if costs[child] <= cost:
            break
        costs[place], rows[place] = costs[child], rows[child]
        place = child
    costs[place], rows[place] = cost, row


@kernel
def replace_worst(costs: Array, rows: Array, cost: float, row: int) -> None:
    _sift(costs, rows, len(costs), float(cost), row)


@kernel
def sort_heap(costs: Array, rows: Array) -> None:
    """Cheapest first."""
    for size in range(len(costs) - 1, 0, -1):
        cost, row = costs[size], rows[size]
        costs[size], rows[size] = costs[0], rows[0]
        _sift(costs, rows, size, cost, row)
