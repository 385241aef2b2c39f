"""What recentring does on SSVEP, what a product costs, and the MPEG-7 bull's-eye score."""

import argparse

import numpy as np
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score

from benchmarks import datasets
from benchmarks.harness import median_seconds, print_table, timed
from manifold_milvus import SPD, Elastic, Product, Snapshot, descriptors, recentre, warm_up
from manifold_milvus.sklearn import ManifoldKNeighborsClassifier

BANDS = Product(factors=[SPD(n=8)] * 3)
CANDIDATES = 200


def subjects():
    data = datasets.ssvep()
    # One recording is filed under two subjects, and would be found in the training set.
    kept = np.sort(np.unique(data["covs"], axis=0, return_index=True)[1])
    labels, groups = data["label"][kept], data["subject"][kept]

    def line(name, manifold, points):
        model, folds = ManifoldKNeighborsClassifier(manifold, 15), LeaveOneGroupOut()
        forms = points[kept], recentre(manifold, points[kept], groups)
        scores = (cross_val_score(model, x, labels, groups=groups, cv=folds) for x in forms)
        return name, *(f"{score.mean():.1%}" for score in scores)

    lines = [
        line("SPD(24)", SPD(n=24), data["covs"].astype(float)),
        line("Three bands", BANDS, datasets.ssvep_bands()),
    ]
    print_table(["Leave one subject out, 15 neighbours", "As recorded", "Recentred"], lines)


def product():
    queries, points = np.split(np.random.default_rng(0).permutation(datasets.ssvep_bands()), [200])
    whole = Snapshot.of(BANDS, points)
    apart = [Snapshot.of(SPD(n=8), points[:, band]) for band in range(3)]
    contenders = {
        "Product": lambda: whole.search(queries),
        "Its factors apart": lambda: [s.search(queries[:, n]) for n, s in enumerate(apart)],
    }
    times = median_seconds(contenders).items()
    print_table(["SSVEP", "ms a query"], ((n, f"{1e3 * s / len(queries):.2f}") for n, s in times))


def outlines():
    """The share of each shape's class, itself included, among its first 40 hits."""
    curves, labels = datasets.mpeg7()
    points = descriptors.elastic_shape(curves)
    local = Snapshot.of(Elastic(n_points=64, reflections=True), points)

    built = timed(local.build_spectral, candidates=CANDIDATES)[0]
    seconds, found = timed(local.search, points, limit=40, rerank="spectral")
    score = np.sum(labels[found.ids] == labels[:, None]) / np.sum(np.bincount(labels) ** 2)
    print_table(
        ["MPEG-7: bull's-eye", "Build, s", "1,400 queries, s"],
        [(f"{score:.1%}", f"{built:.0f}", f"{seconds:.0f}")],
    )


if __name__ == "__main__":
    parts = {"subjects": subjects, "product": product, "outlines": outlines}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"of {list(parts)}")
    warm_up()
    for part in parser.parse_args().parts:
        parts[part]()
