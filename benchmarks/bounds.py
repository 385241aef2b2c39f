"""The geodesics that a proof needs on real data."""

import numpy as np

from benchmarks import datasets
from benchmarks.harness import print_table, recall
from manifold_milvus import (
    SPD,
    Grassmann,
    Hyperbolic,
    Kendall,
    Pose,
    Rotation,
    Snapshot,
    descriptors,
)

K = 10
SETS = {
    "Brodatz": (SPD(n=5), lambda: datasets.brodatz()["train"]),
    "FG-NET": (Grassmann(n=68, k=2), lambda: datasets.fgnet()[0]),
    "SSVEP": (SPD(n=24), lambda: datasets.ssvep()["covs"]),
    "fMRI, shrinkage 0.05": (SPD(n=116, shrinkage=0.05), datasets.fmri),
    "ETH-80": (Grassmann(n=1024, k=5), datasets.eth80),
    "ca-CSphd": (Hyperbolic(n=10), lambda: datasets.hyperbolic("ca-CSphd_10")),
    "bio-diseasome": (Hyperbolic(n=50), lambda: datasets.hyperbolic("bio-diseasome_50")),
    "WordNet": (Hyperbolic(n=10), datasets.wordnet),
    "KITTI, rotations": (Rotation(), lambda: datasets.kitti()[:, :, :3]),
    "KITTI": (Pose(), datasets.kitti),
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


if __name__ == "__main__":
    print_table(["Data", "Rows", "Vector", "k = 1", "k = 10", "Recall@10 from 40"], proof_costs())
