"""Geodesics that a proof needs on real data, and what tighter bounds would save on SSVEP."""

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.spatial.distance import cdist

from benchmarks import datasets
from benchmarks.harness import median_seconds, print_table, recall
from manifold_milvus import (
    SPD,
    Grassmann,
    Hyperbolic,
    Kendall,
    Snapshot,
    descriptors,
    karcher_mean,
    warm_up,
)
from manifold_milvus.kernels.symmetric import from_triangle

K = 10
SETS = {
    "Brodatz": (SPD(n=5), lambda: datasets.brodatz()["train"]),
    "FG-NET": (Grassmann(n=68, k=2), lambda: datasets.fgnet()[0]),
    "SSVEP": (SPD(n=24), lambda: datasets.ssvep()["covs"]),
    "fMRI, shrinkage 0.05": (SPD(n=116, shrinkage=0.05), datasets.fmri),
    "ETH-80": (Grassmann(n=1024, k=5), datasets.eth80),
    "ca-CSphd": (Hyperbolic(n=10), lambda: datasets.hyperbolic("ca-CSphd_10")),
    "Trilobites": (Kendall(n_landmarks=16), datasets.trilobites),
    "BasicMotions": (
        Grassmann(n=18, k=3),
        lambda: descriptors.arma_subspace(datasets.basic_motions(), 3),
    ),
}


def split(points):
    """Queries, a twentieth of the rows, and the rest."""
    return np.split(np.random.default_rng(0).permutation(points), [len(points) // 20])


def proof_costs():
    for name, (manifold, load) in SETS.items():
        queries, points = split(load())
        local = Snapshot.of(manifold, points)
        one, ten = (local.search(queries, limit=limit) for limit in (1, K))
        costs = (f"{results.n_geodesics.mean():.1f}" for results in (one, ten))
        short = recall(local.search(queries, limit=K, candidates=40).ids, ten.ids)
        yield name, f"{len(points):,}", local.adapter.name, *costs, f"{short:.3f}"


def curvature_corrected(tangents, vectors):
    """Undo the log map's shrinking at the query: x / sinh x, for half an eigenvalue gap x."""
    estimates = []
    for tangent in tangents:
        values, axes = np.linalg.eigh(from_triangle(tangent, 24))
        half_gaps = np.maximum(np.abs(values[:, None] - values) / 2, 1e-9)
        steps = axes.T @ from_triangle(vectors - tangent, 24) @ axes
        estimates.append(np.linalg.norm(steps * np.sinh(half_gaps) / half_gaps, axis=(1, 2)))
    return np.array(estimates)


def trace_bound(queries, points):
    """Σ(cosh ℓ − 1) over the log eigenvalues ℓ is two traces, and is at most cosh d − 1."""
    traces = np.einsum("qij,pij->qp", np.linalg.inv(queries), points)
    traces += np.einsum("qij,pij->qp", queries, np.linalg.inv(points))
    return np.arccosh(np.maximum(traces / 2 - 24 + 1, 1))


def tighter_bounds():
    manifold, (queries, points) = SPD(n=24), split(datasets.ssvep()["covs"].astype(float))
    distances = manifold.distance(queries[:, None], points)
    kth = np.sort(distances)[:, K - 1]
    mean = karcher_mean(manifold, points)
    tangents, vectors = manifold.log(mean, queries), manifold.log(mean, points)
    plain = cdist(tangents, vectors)

    def line(name, bounds):
        needed = np.mean(np.sum(bounds <= kth[:, None] + 1e-6, axis=1))
        return name, f"{needed:.0f}", f"{np.mean(bounds > distances + 1e-6):.0%}"

    yield line("One pole", plain)
    yield line("With a curvature correction", curvature_corrected(tangents, vectors))
    yield line("With the trace bound", np.maximum(plain, trace_bound(queries, points)))
    for count in (4, 16):
        poles = manifold.exp(mean, kmeans2(vectors, count, minit="++", seed=0)[0])
        gaps = np.array(
            [cdist(manifold.log(pole, queries), manifold.log(pole, points)) for pole in poles]
        )
        yield line(f"{count} poles in one vector", np.sqrt(np.mean(gaps**2, axis=0)))
        yield line(f"{count} poles, an index each", gaps.max(axis=0))
    seconds = median_seconds(
        {"log": lambda: manifold.log(mean, points), "d": lambda: manifold.distance(mean, points)}
    )
    yield "(One more log map a row costs as much as)", f"{seconds['log'] / seconds['d']:.1f}", ""


if __name__ == "__main__":
    warm_up()
    print_table(["Data", "Rows", "Vector", "k = 1", "k = 10", "Recall@10 from 40"], proof_costs())
    print_table(
        ["Bound on SSVEP", "Geodesics at k = 10", "Pairs where it is no bound"], tighter_bounds()
    )
