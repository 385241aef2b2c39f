"""Draw why a few geodesics prove an answer: no row's geodesic is below its vector's distance."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from manifold_milvus import SPD, karcher_mean
from manifold_milvus.testing import random_points

K = 5


def main():
    manifold = SPD(n=3)
    query, *rows = random_points(manifold, 150, spread=3.5, seed=4)
    pole = karcher_mean(manifold, rows)
    by_vector = np.linalg.norm(manifold.log(pole, rows) - manifold.log(pole, query), axis=1)
    geodesics = manifold.distance(query, rows)
    bound = np.sort(geodesics)[K - 1]
    is_measured, is_hit = by_vector <= bound, geodesics <= bound
    print(f"{is_measured.sum()} of {len(rows)} geodesics prove the {K} nearest.")

    figure, ax = plt.subplots(figsize=(6.4, 4.2), layout="constrained")
    low, high = 0.9 * by_vector.min(), 1.45 * bound
    ax.fill([low, high, high], [low, high, low], color="0.92", label="no row can lie here")
    for chosen, colour, label in [
        (is_hit, "C3", f"the {K} nearest"),
        (is_measured & ~is_hit, "C0", "measured, and farther"),
        (~is_measured, "0.6", "never measured"),
    ]:
        ax.scatter(by_vector[chosen], geodesics[chosen], s=22, color=colour, label=label)
    ax.plot([low, bound, bound], [bound, bound, low], "k--", linewidth=1, label="the cutoff")
    ax.set(xlim=(low, high), ylim=(low, high), ylabel="geodesic distance d")
    ax.set_xlabel("vector distance e, by which Milvus ranks")
    ax.legend(loc="lower right")
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/proof.png", dpi=110)


if __name__ == "__main__":
    main()
