"""Closed outlines by elastic and by spectral ranking: MPEG-7's if given, else simulated."""

import argparse
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from manifold_milvus import Elastic, ManifoldClient, descriptors, plot

SHOWN = 20
MANIFOLD = Elastic(n_points=64, reflections=True)


def simulated(classes=4, members=20):
    """Each class is a leaf that bends by degrees, so its ends are far apart."""
    random, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 120, endpoint=False)
    labels, bends = np.divmod(np.arange(classes * members), members)
    leaves = (1 + 0.25 * np.cos((labels[:, None] + 3) * angles)) * np.exp(1j * angles)
    leaves = leaves.real * (1 + bends[:, None] / 8) + 1j * leaves.imag
    leaves += 1j * bends[:, None] / 80 * leaves.real**2
    leaves *= np.exp(2j * np.pi * random.random((len(labels), 1)))
    return np.stack([leaves.real, leaves.imag], axis=-1), labels


def draw(queries, rankings, points, labels, path):
    """For each query, the first hits of both rankings. Shapes of another class are red."""
    lines = [
        (query, name, ids[query, :SHOWN]) for query in queries for name, ids in rankings.items()
    ]
    figure, axes = plt.subplots(len(lines), figsize=(12, 0.8 * len(lines)), layout="constrained")
    for ax, (query, name, ids) in zip(axes, lines, strict=True):
        captions = [name] + [""] * (SHOWN - 1)
        wrong = labels[ids] != labels[query]
        plot.hits(MANIFOLD, points[query], points[ids], captions, wrong, ax)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110, bbox_inches="tight")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="an .npz with outlines and label")
    parser.add_argument("--picture", type=Path, default=Path("output/outlines.png"))
    options = parser.parse_args()
    data = options.file and np.load(options.file)
    outlines, labels = (data["outlines"], data["label"]) if data else simulated()
    points, rankings, found = descriptors.elastic_shape(outlines), {}, {}
    with tempfile.TemporaryDirectory() as folder, ManifoldClient(f"{folder}/shapes.db") as client:
        client.create_collection("shapes", MANIFOLD, points)
        client.insert("shapes", points, ids=range(len(points)))
        client.build_spectral("shapes", candidates=200)
        for name, rerank in (("elastic", "geodesic"), ("spectral", "spectral")):
            rankings[name] = client.search("shapes", points, limit=2 * SHOWN, rerank=rerank).ids
            found[name] = np.mean(labels[rankings[name]] == labels[:, None], axis=1) * 2
            print(f"{name:>8}: a bull's-eye score of {found[name].mean():.1%}")
    by_gain = np.argsort(found["elastic"] - found["spectral"], kind="stable")
    queries = by_gain[np.sort(np.unique(labels[by_gain], return_index=True)[1])[:4]]
    draw(queries, rankings, points, labels, options.picture)
    print(f"The four classes that gain most are in {options.picture}.")


if __name__ == "__main__":
    main()
