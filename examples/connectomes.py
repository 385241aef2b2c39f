"""Fingerprinting connectomes

Can a second scan be matched to its owner's first? The first scans are stored, and each second scan
is a query. A scan has fewer time points than regions, so its correlation matrix is singular and
needs `shrinkage`. The usual method, which correlates the matrices' entries, is the baseline.

The scans are simulated: networks that everyone shares, whose strengths change from scan to scan,
and weaker connections that are each person's own. That favours the geodesic distance, so run both
methods on your own scans.
"""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from manifold_milvus import Correlation, ManifoldClient, plot

PEOPLE, REGIONS, NETWORKS, TIME_POINTS = 40, 60, 5, 50


def simulated_sessions():
    rng = np.random.default_rng(0)
    networks = np.repeat(np.eye(NETWORKS), REGIONS // NETWORKS, axis=0)
    personal = np.eye(REGIONS) + 0.075 * rng.normal(size=(PEOPLE, REGIONS, REGIONS))
    for _ in range(2):
        strengths = rng.lognormal(0, 0.25, (PEOPLE, NETWORKS, 1))
        series = networks @ (strengths * rng.normal(size=(PEOPLE, NETWORKS, TIME_POINTS)))
        series += personal @ rng.normal(size=(PEOPLE, REGIONS, TIME_POINTS))
        yield np.array([np.corrcoef(scan) for scan in series])


def draw(manifold, first, second, results):
    figure, axes = plt.subplot_mosaic(
        "hh;tr", figsize=(8, 5.6), height_ratios=[1, 2], layout="constrained"
    )
    found = results.ids[0, :4]
    captions = [f"person {person}" for person in found]
    plot.hits(manifold, second[0], first[found], captions, wrong=found != 0, ax=axes["h"])
    axes["h"].set_title("The second scan of person 0, and the nearest first scans")

    table = manifold.distance(second[:, None], first)
    figure.colorbar(axes["t"].imshow(table), label="distance")
    axes["t"].set(xlabel="first scan", ylabel="second scan")
    is_own, bins = np.eye(PEOPLE, dtype=bool), np.histogram_bin_edges(table, 30)
    for name, pairs in {"one person": is_own, "two people": ~is_own}.items():
        axes["r"].hist(table[pairs], bins, density=True, alpha=0.7, label=name)
    axes["r"].set(xlabel="distance", ylabel="density")
    axes["r"].legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/connectomes.png")


def main():
    first, second = simulated_sessions()
    manifold, people = Correlation(n=REGIONS, shrinkage=0.3), np.arange(PEOPLE)
    with tempfile.TemporaryDirectory() as folder, ManifoldClient(f"{folder}/scans.db") as client:
        client.create_collection("scans", manifold, sample=first)
        client.insert("scans", first, ids=people)
        results = client.search("scans", second, limit=4)
    print(f"Geodesic search identifies {np.sum(results.ids[:, 0] == people)} of {PEOPLE} people.")

    rows, columns = np.triu_indices(REGIONS, 1)
    likeness = np.corrcoef(second[:, rows, columns], first[:, rows, columns])[:PEOPLE, PEOPLE:]
    print(f"Correlating the entries identifies {np.sum(likeness.argmax(axis=1) == people)}.")
    draw(manifold, first, second, results)


if __name__ == "__main__":
    main()
