"""Find look-alike patches of scikit-image's textures by their region covariances."""

import argparse
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from skimage import data

from manifold_milvus import SPD, ManifoldClient, descriptors

TEXTURES = {"brick": data.brick(), "grass": data.grass(), "gravel": data.gravel()}


def patches(rows, count):
    """Covariances, metadata and pixels of random windows within some rows of each texture."""
    covariances, metadata, pixels = [], [], []
    for seed, (name, image) in enumerate(TEXTURES.items()):
        part = image[rows]
        windows = descriptors.random_windows(part.shape, count, sides=(32, 96), seed=seed)
        covariances += list(
            descriptors.region_covariances(descriptors.texture_features(part), windows)
        )
        metadata += [{"texture": name}] * count
        pixels += [part[top : top + side, left : left + side] for top, left, side, _ in windows]
    return np.array(covariances), metadata, pixels


def draw(results, query_pixels, stored_pixels, path):
    figure, grid = plt.subplots(
        len(results), 6, figsize=(8, 1.5 * len(results)), layout="constrained"
    )
    for axes, query, hits in zip(grid, query_pixels, results, strict=True):
        titles = [f"{hit['entity']['texture']} {hit['distance']:.2f}" for hit in hits]
        images = [stored_pixels[hit["id"]] for hit in hits]
        for ax, image, title in zip(axes, [query, *images], ["query", *titles], strict=True):
            ax.imshow(image, cmap="gray", vmin=0, vmax=255)
            ax.set_title(title, fontsize=9, weight="bold" if title == "query" else None)
            ax.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=Path("output/textures.png"))
    picture = parser.parse_args().picture

    # The top half of each image is stored, and queries come from the bottom half.
    stored, metadata, stored_pixels = patches(slice(0, 256), 800)
    queries, truths, query_pixels = patches(slice(256, 512), 2)
    with tempfile.TemporaryDirectory() as folder, ManifoldClient(f"{folder}/textures.db") as client:
        client.create_collection("patches", SPD(n=5), sample=stored)
        client.insert("patches", stored, ids=range(len(stored)), metadata=metadata)
        results = client.search("patches", queries, limit=5, output_fields=["texture"])

    for truth, hits, proved, cost in zip(
        truths, results, results.certified, results.n_geodesics, strict=True
    ):
        found = ", ".join(f"{hit['entity']['texture']} {hit['distance']:.2f}" for hit in hits)
        print(
            f"{truth['texture']:>6}: {found}  "
            f"({'proved exact' if proved else 'not proved'}, {cost} geodesics)"
        )

    exhaustive = SPD(n=5).distance(queries[:, None], stored)
    agrees = np.array_equal(results.ids, exhaustive.argsort()[:, :5])
    spent = results.n_geodesics.sum()
    print(f"\nBrute force gives the same neighbours: {agrees}.")
    print(
        f"It takes {exhaustive.size} geodesics; the proof took {spent}, "
        f"saving {1 - spent / exhaustive.size:.1%}."
    )
    draw(results, query_pixels, stored_pixels, picture)
    print(f"The picture is in {picture}.")


if __name__ == "__main__":
    main()
