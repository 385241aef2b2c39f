"""Recognise a constellation from its stars, whatever its position, size and rotation."""

import tempfile
from pathlib import Path

import numpy as np

from manifold_milvus import Kendall, ManifoldClient, plot

# Rough sketches of five stars each, in the order in which they are joined.
SKETCHES = {
    "Cassiopeia": [(0, 3), (2, 0.8), (4, 1.6), (5.6, -0.4), (7.6, 2)],
    "Cygnus": [(0, 6), (0.3, 3.6), (-3, 3), (3.2, 4.6), (1, -2.5)],
    "Lyra": [(0, 5), (-1, 3.8), (-2.6, 3.4), (-3, 0), (-1.5, 0.4)],
    "Auriga": [(1, 6), (-2, 5.5), (-2.4, 2), (0.4, -1), (2.8, 0.8)],
}


def sightings(count, rng):
    """Simulated views: a sketch with jitter, then turned, scaled and moved."""
    names = rng.choice(list(SKETCHES), count)
    stars = np.array([SKETCHES[name] for name in names]) + 0.4 * rng.normal(size=(count, 5, 2))
    pose = rng.uniform(1, 50, (count, 1)) * np.exp(2j * np.pi * rng.random((count, 1)))
    seen = stars @ [1, 1j] * pose + 100 * rng.random((count, 1))
    return np.stack([seen.real, seen.imag], axis=-1), names


def main():
    rng = np.random.default_rng(0)
    (stored, names), (queries, truths) = sightings(1000, rng), sightings(5, rng)
    with tempfile.TemporaryDirectory() as folder, ManifoldClient(f"{folder}/shapes.db") as client:
        client.create_collection("sky", Kendall(n_landmarks=5), sample=stored)
        client.insert("sky", stored, ids=range(len(stored)), metadata={"name": names})
        results = client.search("sky", queries, limit=6, output_fields=["name"])
    nearest = results.to_dataframe().groupby("query").head(1)
    print(nearest.assign(truth=truths).to_string(index=False))
    Path("output").mkdir(exist_ok=True)
    picture = plot.hits(Kendall(n_landmarks=5), queries[0], stored[results.ids[0]])
    plot.save(picture, "output/shapes.png")


if __name__ == "__main__":
    main()
