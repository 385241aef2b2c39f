"""Tables 2 and 4 of Turaga and Chellappa (2010), from the raw textures and .pts files."""

import argparse

import numpy as np

from benchmarks import datasets, harness
from manifold_milvus import SPD, Grassmann, admin

# K and L, then the paper's median, mean and most geodesics, and its accuracy.
TABLE_2 = {
    None: (22_200, 22_200, 22_200, 95.49),
    (30, 10): (298.5, 1180.4, 4894, 95.49),
    (30, 2): (109, 935, 4012, 94.14),
    (50, 10): (95, 746.04, 3810, 95.04),
    (50, 2): (14, 320.69, 2379, 93.24),
}
TABLE_4 = {
    None: (1001, 1001, 1001, 22.45),
    (11, 5): (88, 92.07, 262, 21.35),
    (20, 50): (33, 36.9, 122, 21.05),
    (20, 40): (25, 28.20, 86, 19.16),
}


def textures():
    """Two diagonal quadrants of each texture train, the others test, and 100 windows vote."""
    images = datasets.brodatz_images()
    train, labels = datasets.brodatz_windows(images, [(0, 0), (1, 1)], 100)
    test, truths = datasets.brodatz_windows(images, [(0, 1), (1, 0)], 100)

    def run(client, name):
        results = client.search(name, test, limit=1, output_fields=["label"])
        votes = results.vote("label", groups=np.arange(len(test)) // 100)
        # The paper counts for each test image, in hundreds: the mean over its windows.
        return (
            results.n_geodesics.reshape(-1, 100).mean(axis=1),
            list(votes.values()) == truths[::100],
            results,
        )

    return SPD(n=5), train, labels, run


def faces():
    manifold, folder = Grassmann(n=68, k=2), datasets.folder() / "fgnet"
    shapes, subjects = (
        admin.read_points([folder], manifold, descriptor="affine-shape"),
        datasets.fgnet()[1],
    )

    def run(client, name):
        results = client.search(name, ids=range(len(shapes)), limit=1, output_fields=["label"])
        votes = results.vote("label", groups=range(len(shapes)))
        return results.n_geodesics, list(votes.values()) == subjects, results

    return manifold, shapes, subjects, run


def rows(client, experiment, published, sample=slice(None)):
    """The pole is the mean of the ``sample`` rows."""
    manifold, points, labels, run = experiment()
    for hashes, paper in published.items():
        settings = {"vector": "log"}
        if hashes:
            settings |= {"index_type": "LSH", "index_params": {"K": hashes[0], "L": hashes[1]}}
        with harness.scratch_collection(client, manifold, points[sample], **settings) as name:
            client.insert(name, points, range(len(points)), {"label": labels})
            geodesics, right, results = run(client, name)
        exact = f"Paper: exhaustive; ours: {results.certified.mean():.0%} certified"
        yield (
            "Hash, K = {}, L = {}".format(*hashes) if hashes else exact,
            "{:g} / {:g} / {:g}".format(*paper[:3]),
            f"{paper[3]:.2f}%",
            f"{np.median(geodesics):.1f} / {geodesics.mean():.1f} / {geodesics.max():.0f}",
            f"{right.mean():.2%}",
        )


if __name__ == "__main__":
    options = harness.add_engine_options(argparse.ArgumentParser(description=__doc__)).parse_args()
    columns = ["Paper's geodesics", "Paper's accuracy", "Our geodesics", "Our accuracy"]
    with harness.connected(harness.engine_names(options)[-1]) as client:
        harness.print_table(["Brodatz", *columns], rows(client, textures, TABLE_2))
        harness.print_table(["FG-NET", *columns], rows(client, faces, TABLE_4))
        # Sign hashes cut through the pole, so its place decides how large the buckets are.
        off_centre = rows(client, faces, TABLE_4, sample=slice(1))
        harness.print_table(["FG-NET, pole at the first face", *columns], off_centre)
