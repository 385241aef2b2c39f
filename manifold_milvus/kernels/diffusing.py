"""Compiled spectral scores at chosen nodes. Only ``spectral.scores`` imports this.

A query is a row of ``seeds`` with ``weights``, padded with −1. ``graph`` is 𝒲 in CSR form, and its
nodes lie in runs between ``starts``, one for each tenant. A query's score at a node is its exact
hops, taken with the three ``gains``, plus φ·(``tails`` ∘ φᵀy).
"""

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.kernels.heaps import replace_worst, sort_heap
from manifold_milvus.kernels.jit import kernel, summing_kernel


@kernel
def _hop(
    seeds: Array, weights: Array, indptr: Array, links: Array, data: Array, gains: Array, out: Array
) -> None:
    """Add the exact hops to ``out``. With gains of zero, it clears what it would add to."""
    is_clearing = not gains.any()
    for place in range(len(seeds)):
        seed, weight = seeds[place], weights[place]
        if seed < 0:
            continue
        out[seed] = 0 if is_clearing else out[seed] + gains[0] * weight
        for edge in range(indptr[seed], indptr[seed + 1]):
            near, share = links[edge], weight * data[edge]
            out[near] = 0 if is_clearing else out[near] + gains[1] * share
            for onward in range(indptr[near], indptr[near + 1]):
                far = links[onward]
                out[far] = 0 if is_clearing else out[far] + gains[2] * share * data[onward]


@kernel
def _embed(
    seeds: Array, weights: Array, starts: Array, vectors: Array, tails: Array
) -> tuple[Array, Array]:
    """The tenants that have seeds, and the query's vector for each."""
    tenants = np.unique(np.searchsorted(starts, seeds[seeds >= 0], side="right") - 1)
    sums = np.zeros((len(tenants), vectors.shape[1]), np.float32)
    for place in np.flatnonzero(seeds >= 0):
        tenant = np.searchsorted(starts, seeds[place], side="right") - 1
        row = np.searchsorted(tenants, tenant)
        for i in range(vectors.shape[1]):
            sums[row, i] += weights[place] * tails[tenant, i] * vectors[seeds[place], i]
    return tenants, sums


@summing_kernel
def _dot(node: int, tenants: Array, sums: Array, starts: Array, vectors: Array) -> float:
    total = np.float32(0)
    for row in range(len(tenants)):
        if starts[tenants[row]] <= node < starts[tenants[row] + 1]:
            for i in range(vectors.shape[1]):
                total += sums[row, i] * vectors[node, i]
    return float(total)


@kernel
def add_hops(
    seeds: Array, weights: Array, indptr: Array, links: Array, data: Array, gains: Array, out: Array
) -> None:
    for query in range(len(seeds)):
        _hop(seeds[query], weights[query], indptr, links, data, gains, out[query])


@kernel
def scores_at(
    start: int,
    stop: int,
    seeds: Array,
    weights: Array,
    indptr: Array,
    links: Array,
    data: Array,
    gains: Array,
    starts: Array,
    vectors: Array,
    tails: Array,
    nodes: Array,
    out: Array,
) -> None:
    hops = np.zeros(len(indptr) - 1, np.float32)
    for query in range(start, stop):
        _hop(seeds[query], weights[query], indptr, links, data, gains, hops)
        tenants, sums = _embed(seeds[query], weights[query], starts, vectors, tails)
        for column in range(nodes.shape[1]):
            node = nodes[query, column]
            out[query, column] = (
                0 if node < 0 else hops[node] + _dot(node, tenants, sums, starts, vectors)
            )
        _hop(seeds[query], weights[query], indptr, links, data, 0 * gains, hops)


@kernel
def climb(
    start: int,
    stop: int,
    seeds: Array,
    weights: Array,
    indptr: Array,
    links: Array,
    data: Array,
    gains: Array,
    starts: Array,
    vectors: Array,
    tails: Array,
    costs: Array,
    nodes: Array,
) -> None:
    """The best nodes, as minus their scores, found by scoring the neighbours of the best so far.

    Diffusion falls off along every path from the seeds, so the best nodes form a connected set.
    """
    size = len(indptr) - 1
    hops, seen = np.zeros(size, np.float32), np.zeros(size, np.int32)
    waiting, prices = np.empty(size, np.int32), np.empty(size, np.float32)
    for query in range(start, stop):
        _hop(seeds[query], weights[query], indptr, links, data, gains, hops)
        tenants, sums = _embed(seeds[query], weights[query], starts, vectors, tails)
        best, chosen, count = costs[query], nodes[query], 0
        best[:], chosen[:] = np.inf, -1
        place, around = 0, seeds[query][seeds[query] >= 0].astype(links.dtype)
        while True:
            for node in around:
                if seen[node] != query + 1:
                    seen[node] = query + 1
                    cost = np.float32(-hops[node] - _dot(node, tenants, sums, starts, vectors))
                    if cost < best[0] or place == 0:
                        waiting[count], prices[count] = node, cost if place else -np.inf
                        count += 1
                    if cost < best[0]:
                        replace_worst(best, chosen, float(cost), node)
            while place < count and prices[place] > best[0]:
                place += 1
            if place == count:
                break
            around = links[indptr[waiting[place]] : indptr[waiting[place] + 1]].copy()
            place += 1
        sort_heap(best, chosen)
        _hop(seeds[query], weights[query], indptr, links, data, 0 * gains, hops)
