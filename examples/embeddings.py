"""Spectral against plain ranking in an ordinary collection: scikit-learn's handwritten digits."""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from pymilvus import MilvusClient
from sklearn.datasets import load_digits

from manifold_milvus import ManifoldClient

DEPTH = 150
SHOWN = np.linspace(0, DEPTH - 1, 14).astype(int)


def draw(queries, rankings, images, path):
    """For each query, both rankings at even depths. A red frame marks another digit."""
    figure, grid = plt.subplots(
        2 * len(queries),
        len(SHOWN) + 1,
        figsize=(10, 1.4 * len(queries) + 0.3),
        layout="constrained",
    )
    lines = [(query, name, *ranking) for query in queries for name, ranking in rankings.items()]
    for axes, (query, name, ids, right) in zip(grid, lines, strict=True):
        shown = zip(
            [query, *ids[query // 10, SHOWN]], [True, *right[query // 10, SHOWN]], strict=True
        )
        for ax, (id_, is_right) in zip(axes, shown, strict=True):
            ax.imshow(images[id_], cmap="gray_r")
            ax.set(xticks=[], yticks=[])
            ax.spines[:].set(color="0.8" if is_right else "red", linewidth=0.5 if is_right else 2.5)
        axes[0].set_ylabel(name, fontsize=8)
    for ax, title in zip(grid[0], ["query", *(f"#{rank + 1}" for rank in SHOWN)], strict=True):
        ax.set_title(title, fontsize=8)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=Path("output/embeddings.png"))
    picture = parser.parse_args().picture

    digits = load_digits()
    ids = np.arange(len(digits.data))
    queries, stored = ids[ids % 10 == 0], ids[ids % 10 != 0]
    vectors = digits.data - digits.data[stored].mean(axis=0)
    rankings = {}
    with tempfile.TemporaryDirectory() as folder, closing(MilvusClient(f"{folder}/d.db")) as milvus:
        # The collection that its owner has already.
        milvus.create_collection("digits", dimension=64, metric_type="COSINE")
        milvus.insert("digits", [{"id": int(n), "vector": vectors[n].tolist()} for n in stored])

        client = ManifoldClient(milvus)
        client.attach("digits")
        print(client.build_spectral("digits")["summary"])
        for name, rerank in (("plain", "geodesic"), ("spectral", "spectral")):
            found = client.search("digits", vectors[queries], limit=DEPTH, rerank=rerank).ids
            right = digits.target[found] == digits.target[queries, None]
            rankings[name] = found, right
            print(f"{name:>8}: {right.mean():.1%} of the first {DEPTH} hits show the query's digit")
        client.close()

    gain = rankings["spectral"][1].mean(axis=1) - rankings["plain"][1].mean(axis=1)
    draw(queries[np.argsort(-gain)[:4]], rankings, digits.images, picture)
    print(f"The four queries that gain most are in {picture}.")


if __name__ == "__main__":
    main()
