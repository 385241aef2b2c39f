"""SPD.distance, one against many, on one thread, beside pyRiemann. The matrices are synthetic."""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
from pyriemann.geometry.distance import pairwise_distance

from benchmarks.harness import median_seconds, print_table
from manifold_milvus import SPD, descriptors, warm_up

COUNTS = {3: 20_000, 5: 20_000, 24: 4000, 64: 800, 116: 240}


def compare(n, count):
    points = descriptors.signal_covariances(
        np.random.default_rng(0).normal(size=(count + 1, n, 3 * n))
    )
    contenders = {
        "ours": lambda: SPD(n=n).distance(points[0], points[1:]),
        "peer": lambda: pairwise_distance(points[:1], points[1:])[0],
    }
    error = np.abs(contenders["ours"]() / contenders["peer"]() - 1).max()
    ours, peer = median_seconds(contenders, repeats=21).values()
    return (
        n,
        f"{1e6 * ours / count:.2f}",
        f"{1e6 * peer / count:.2f}",
        f"{peer / ours:.1f}×",
        f"{error:.0e}",
    )


if __name__ == "__main__":
    warm_up()
    header = ["n", "µs a pair", "pyRiemann", "Ratio", "Largest relative difference"]
    print_table(header, (compare(n, count) for n, count in COUNTS.items()))
