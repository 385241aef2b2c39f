"""Compiled spectral scores at chosen nodes. Only ``spectral.scores`` imports this.

A query is a line of ``seeds`` with ``weights``, padded with −1: the vector y. A node's score is its
hops, (g₀I + g₁𝒲 + g₂𝒲²)y, plus its tail, φ·(``tails`` ∘ φᵀy).
"""

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.kernels.heaps import replace_worst, sort_heap
from manifold_milvus.kernels.jit import kernel, summing_kernel

# 𝒲 in CSR form (indptr, links, data), and the three gains g.
Graph = tuple[Array, Array, Array, Array]
# Where each tenant's nodes start, φ, and each tenant's tails.
Spectrum = tuple[Array, Array, Array]


@kernel
def _spread(seeds: Array, weights: Array, graph: Graph, out: Array) -> None:
    """Add (g₁I + g₂𝒲)y to ``out``. The last hop is left to the few nodes that are scored."""
    indptr, links, data, gains = graph
    for place, seed in enumerate(seeds):
        if seed >= 0:
            out[seed] += gains[1] * weights[place]
            for edge in range(indptr[seed], indptr[seed + 1]):
                out[links[edge]] += gains[2] * weights[place] * data[edge]


@kernel
def _clear(seeds: Array, graph: Graph, spread: Array) -> None:
    indptr, links, _, _ = graph
    for seed in seeds:
        if seed >= 0:
            spread[seed] = 0
            for edge in range(indptr[seed], indptr[seed + 1]):
                spread[links[edge]] = 0


@kernel
def _hops(node: int, seeds: Array, weights: Array, graph: Graph, spread: Array) -> float:
    indptr, links, data, gains = graph
    total = 0.0
    for place, seed in enumerate(seeds):
        if seed == node:
            total += gains[0] * weights[place]
    for edge in range(indptr[node], indptr[node + 1]):
        total += data[edge] * spread[links[edge]]
    return total


@summing_kernel
def _embed(seeds: Array, weights: Array, spectrum: Spectrum) -> tuple[Array, Array]:
    """The tenants that have seeds, and the query's vector for each."""
    starts, vectors, tails = spectrum
    tenants = np.empty(len(seeds), np.intp)
    count = 0
    sums = np.zeros((len(seeds), vectors.shape[1]), np.float32)
    for place, seed in enumerate(seeds):
        if seed < 0:
            continue
        tenant = np.searchsorted(starts, seed + 1) - 1
        row = 0
        while row < count and tenants[row] != tenant:
            row += 1
        if row == count:  # this is the tenant's first seed
            tenants[row] = tenant
            count += 1
        weight = np.float32(weights[place])
        for i in range(vectors.shape[1]):
            sums[row, i] += weight * tails[tenant, i] * vectors[seed, i]
    return tenants[:count], sums


@summing_kernel
def _tail(node: int, tenants: Array, sums: Array, spectrum: Spectrum) -> float:
    starts, vectors, _ = spectrum
    total = np.float32(0)
    for row, tenant in enumerate(tenants):
        if starts[tenant] <= node < starts[tenant + 1]:
            for i in range(vectors.shape[1]):
                total += sums[row, i] * vectors[node, i]
    return float(total)


@kernel
def add_hops(
    start: int, stop: int, y: tuple[Array, Array], graph: Graph, nodes: Array, out: Array
) -> None:
    spread = np.zeros(len(graph[0]) - 1, np.float32)
    for query in range(start, stop):
        seeds, weights = y[0][query], y[1][query]
        _spread(seeds, weights, graph, spread)
        for column, node in enumerate(nodes[query]):
            if node >= 0:
                out[query, column] += _hops(node, seeds, weights, graph, spread)
        _clear(seeds, graph, spread)


@kernel
def add_tails(
    start: int, stop: int, y: tuple[Array, Array], spectrum: Spectrum, nodes: Array, out: Array
) -> None:
    for query in range(start, stop):
        tenants, sums = _embed(y[0][query], y[1][query], spectrum)
        for column, node in enumerate(nodes[query]):
            out[query, column] += _tail(node, tenants, sums, spectrum)


@kernel
def climb(
    start: int,
    stop: int,
    y: tuple[Array, Array],
    graph: Graph,
    spectrum: Spectrum,
    scales: Array,
    costs: Array,
    nodes: Array,
) -> None:
    """The best nodes, with minus their scores, found by scoring the neighbours of the best so far.

    Diffusion falls off along every path from the seeds, so the best nodes form a connected set.
    """
    indptr, links, _, _ = graph
    size = len(indptr) - 1
    spread, seen_by = np.zeros(size, np.float32), np.zeros(size, np.int32)
    queue, queued_costs = np.empty(size, np.int32), np.empty(size)
    for query in range(start, stop):
        seeds, weights, best = y[0][query], y[1][query], costs[query]
        _spread(seeds, weights, graph, spread)
        tenants, sums = _embed(seeds, weights, spectrum)

        # The seeds are scored first, and their neighbours always follow.
        around, are_seeds = seeds.astype(np.int32), True
        place = length = 0
        while True:
            for node in around:
                if node < 0 or seen_by[node] == query + 1:
                    continue
                seen_by[node] = query + 1
                score = _hops(node, seeds, weights, graph, spread)
                cost = -scales[node] * (score + _tail(node, tenants, sums, spectrum))
                if are_seeds or cost < best[0]:
                    queue[length] = node
                    queued_costs[length] = -np.inf if are_seeds else cost
                    length += 1
                if cost < best[0]:
                    replace_worst(best, nodes[query], cost, node)

            while place < length and queued_costs[place] > best[0]:  # no longer among the best
                place += 1
            if place == length:
                break
            centre = queue[place]
            around = links[indptr[centre] : indptr[centre + 1]].copy()
            are_seeds = False
            place += 1
        sort_heap(best, nodes[query])
        _clear(seeds, graph, spread)
