"""The graph of 15 nearest neighbours among Brodatz covariances, beside PyNNDescent's."""

import numpy as np

from benchmarks import datasets, harness
from benchmarks.harness import print_table, timed
from benchmarks.peers import compiled_geodesic
from manifold_milvus import SPD, Snapshot, warm_up

K = 15


def ours(points):
    warm_up(SPD(n=5))
    seconds, _ = timed(lambda: Snapshot.of(SPD(n=5), points).neighbour_graph(K))
    return seconds, harness.peak_megabytes()


def duplicates(points):
    warm_up(SPD(n=5))
    return timed(lambda: Snapshot.of(SPD(n=5), points).duplicates(0.01))[0]


def theirs(points):
    from pynndescent import NNDescent

    geodesic = compiled_geodesic()

    def graph(some):
        return NNDescent(some.reshape(-1, 25), geodesic, n_neighbors=K + 1).neighbor_graph[0]

    graph(points[:500])  # it compiles
    seconds, found = timed(graph, points)
    megabytes = harness.peak_megabytes()
    truth = Snapshot.of(SPD(n=5), points).search(points[:1000], limit=K + 1).ids
    return seconds, megabytes, harness.recall(found[:1000], truth)


def line(points):
    own, own_megabytes = harness.in_own_process(ours, points)
    peer, peer_megabytes, recall = harness.in_own_process(theirs, points)
    return (
        f"{len(points):,}",
        f"{own:.2g}",
        f"{peer / own:.0f}",
        f"{recall:.3f}",
        own_megabytes,
        peer_megabytes,
        f"{harness.in_own_process(duplicates, points):.2g}",
    )


if __name__ == "__main__":
    quadrants = [(0, 0), (0, 1), (1, 0), (1, 1)]
    windows, _ = datasets.brodatz_windows(datasets.brodatz_images(), quadrants, 451)
    windows = np.random.default_rng(0).permutation(windows)
    header = ["Points", "Ours, s", "Times as fast", "Their recall", "Our MB", "Their MB"]
    print_table([*header, "duplicates, s"], (line(windows[:count]) for count in (20_000, 200_000)))
