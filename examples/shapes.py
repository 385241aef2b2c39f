"""Shape PCA

`Kendall` compares landmarks whatever their position, size and rotation, and `Elastic` compares
outlines whose points do not correspond. `tangent_pca` finds how a sample varies in either space.
The last row is a search, with each hit drawn over the query.

The fish are simulated. Those from the lake have deeper bodies, and heads vary in length everywhere.
"""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from manifold_milvus import Elastic, Kendall, ManifoldClient, descriptors, plot, tangent_pca

# Twelve landmarks around the body, from the snout along the back, and then the eye.
BACK = [(0, 0), (2, 1.1), (4, 1.5), (6, 1.2), (8.3, 0.4), (10, 1.4)]
BELLY = [(9.5, 0), (10, -1.4), (8.3, -0.4), (6.3, -1.1), (4, -1.4), (2, -1)]
FISH = np.array([*BACK, *BELLY, (1.1, 0.2)])
LINKS = [(n, (n + 1) % 12) for n in range(12)] + [(1, 11)]
BODY, HEAD = [1, 2, 3, 9, 10, 11], [1, 11, 12]


def simulated_fish(count=90):
    rng = np.random.default_rng(0)
    habitats = np.resize(["lake", "river"], count)
    fish = FISH + rng.normal(0, 0.06, (count, *FISH.shape))
    fish[:, BODY, 1] *= rng.normal(np.where(habitats == "lake", 1.2, 0.85), 0.08)[:, None]
    fish[:, HEAD, 0] *= rng.normal(1, 0.12, (count, 1))
    # Each is photographed at another size, angle and place.
    poses = rng.uniform(20, 50, (count, 1)) * np.exp(1j * rng.normal(0, 0.1, (count, 1)))
    seen = fish @ [1, 1j] * poses + rng.uniform(0, 100, (count, 1))
    return np.stack([seen.real, seen.imag], axis=-1), habitats


def main():
    fish, habitats = simulated_fish()
    landmarks = Kendall(n_landmarks=len(FISH))
    by_landmarks = tangent_pca(landmarks, fish)
    by_outlines = tangent_pca(Elastic(n_points=64), descriptors.elastic_shape(fish[:, :12]))
    first, second = by_landmarks.shares[:2]
    print(f"Two axes hold {first:.0%} and {second:.0%} of the landmarks' variance.")
    agreement = np.corrcoef(by_landmarks.scores[:, 0], by_outlines.scores[:, 0])[0, 1]
    print(f"The first axes of landmarks and of outlines correlate by {abs(agreement):.1f}.")

    with tempfile.TemporaryDirectory() as folder, ManifoldClient(f"{folder}/fish.db") as client:
        client.create_collection("fish", landmarks, sample=fish)
        client.insert("fish", fish, ids=range(len(fish)))
        found = client.search("fish", ids=[0], limit=4).ids[0]

    figure, axes = plt.subplot_mosaic(
        "p1;p2;po;hh", figsize=(10, 5.4), width_ratios=[2, 3], layout="constrained"
    )
    plot.tangent_pca(landmarks, fish, query=fish[0], hits=found, labels=habitats, ax=axes["p"])
    plot.axis_ends(by_landmarks, axis=0, links=LINKS, ax=axes["1"]).set_title("Landmarks")
    plot.axis_ends(by_landmarks, axis=1, links=LINKS, ax=axes["2"])
    plot.axis_ends(by_outlines, axis=0, ax=axes["o"]).set_title("Outlines")
    plot.hits(landmarks, fish[0], fish[found], links=LINKS, overlay=True, ax=axes["h"])
    Path("output").mkdir(exist_ok=True)
    figure.savefig("output/shapes.png")


if __name__ == "__main__":
    main()
