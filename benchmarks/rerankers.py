"""Two common ways to improve a ranking. Each gives every row's score for each query."""

import numpy as np
from scipy import sparse


def query_expansion(vectors, queries, k=2, weight=0.5):
    """Search again with the query plus a part of the mean of its k nearest rows.

    Of k = 2, 3, 5 and 10 with the weights 0.5 and 1, these gain most on the benchmark's sets.
    """
    nearest = np.argpartition(-queries @ vectors.T, k)[:, :k]
    return (queries + weight * vectors[nearest].mean(axis=1)) @ vectors.T


def k_reciprocal(vectors, queries, k1=20, k2=6, original=0.3):
    """Zhong, Zheng, Cao and Li (2017), with their settings. The queries join the graph."""
    everything, asked = np.vstack([queries, vectors]).astype(np.float32), len(queries)
    count, nearest, furthest = len(everything), [], []
    for block in np.array_split(everything, 1 + count // 1000):
        squares = 2 - 2 * block @ everything.T
        best = np.argpartition(squares, k1)[:, : k1 + 1]
        nearest.append(np.take_along_axis(best, np.take_along_axis(squares, best, 1).argsort(), 1))
        furthest.append(squares.max(axis=1))
    nearest, furthest = np.vstack(nearest), np.concatenate(furthest)

    def first(k):
        entries = np.ones(count * k), nearest[:, :k].ravel(), k * np.arange(count + 1)
        return sparse.csr_array(entries, (count, count))

    whole, half = (first(k + 1).minimum(first(k + 1).T) for k in (k1, k1 // 2))
    shared = (whole @ half.T).multiply(whole).tocoo()
    shared.data = 1.0 * (shared.data > 2 / 3 * half.sum(axis=1)[shared.col])
    rows, columns = (whole + shared @ half).nonzero()
    squares = 2 - 2 * np.concatenate(
        [
            np.einsum("ij,ij->i", everything[rows[part]], everything[columns[part]])
            for part in np.array_split(np.arange(len(rows)), 100)
        ]
    )
    codes = sparse.csr_array((np.exp(-squares / furthest[rows]), (rows, columns)), (count, count))
    codes = first(k2) @ codes.multiply(1 / codes.sum(axis=1)[:, None]) / k2
    stored, overlaps = codes[asked:].tocsc(), np.empty((asked, len(vectors)))
    for query in range(asked):
        own = codes[[query]]
        others = stored[:, own.indices]
        others.data = np.minimum(others.data, np.repeat(own.data, np.diff(others.indptr)))
        overlaps[query] = others.sum(axis=1)
    plain = (2 - 2 * queries @ vectors.T) / furthest[:asked, None]
    return -((1 - original) * (1 - overlaps / (2 - overlaps)) + original * plain)
