"""Duplicates and clusters

`duplicates` finds the sets of near copies in a collection. Once the copies are deleted, the exact
`neighbour_graph` goes straight into scikit-learn, here for spectral clustering and for t-SNE.

The images are the handwritten digits that scikit-learn ships (Alpaydin and Kaynak, from the UCI
repository). Eight of them are stored again, fainter and with noise.
"""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import SpectralClustering
from sklearn.datasets import load_digits
from sklearn.manifold import TSNE
from sklearn.metrics import adjusted_rand_score

from manifold_milvus import ManifoldClient, Sphere


def draw(images, copies, ids, graph, clusters):
    figure, (top, ax) = plt.subplots(2, figsize=(7, 7), height_ratios=[1, 3], layout="constrained")
    columns = [np.pad(images[rows[:2]], ((0, 0), (1, 1), (1, 1))) for rows in copies]
    top.imshow(np.hstack([np.vstack(column) for column in columns]), "gray_r", vmin=0)
    top.set_title("Each column is a set of near copies")

    plane = TSNE(perplexity=6, metric="precomputed", init="random", random_state=0)
    x, y = plane.fit_transform(graph).T
    ax.scatter(x, y, c=clusters, cmap="tab10", s=8, linewidths=0)
    kept = np.isin(ids, [rows[0] for rows in copies])
    ax.scatter(x[kept], y[kept], s=70, color="none", edgecolors="k")
    ax.set(title="Ten clusters, with rings where copies were", aspect="equal")
    for part in (top, ax):
        part.set_axis_off()
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/duplicates.png")


def main():
    rng, digits = np.random.default_rng(0), load_digits()
    originals = digits.images[rng.choice(len(digits.images), 8, replace=False)]
    images = np.concatenate([digits.images, 0.7 * originals + rng.normal(0, 0.2, originals.shape)])
    vectors = images.reshape(-1, 64)

    with tempfile.TemporaryDirectory() as folder, ManifoldClient(f"{folder}/digits.db") as client:
        client.create_collection("digits", Sphere(n=64), sample=vectors)
        client.insert("digits", vectors, ids=range(len(vectors)))
        copies = client.duplicates("digits", radius=0.06)  # an angle, so brightness does not count
        client.delete("digits", ids=[row for rows in copies for row in rows[1:]])
        ids, graph = client.neighbour_graph("digits", limit=20)
    print(f"There are {len(copies)} sets of near copies, such as {copies[0]}.")

    model = SpectralClustering(
        10, affinity="precomputed_nearest_neighbors", n_neighbors=15, random_state=0
    )
    clusters = model.fit_predict(graph)
    agreement = adjusted_rand_score(digits.target[ids], clusters)
    print(f"The clusters match the digits with an adjusted Rand index of {agreement:.1f}.")
    draw(images, copies, ids, graph, clusters)


if __name__ == "__main__":
    main()
