"""Every manifold through every interface, at k = 10, beside plain NumPy brute force.

No query is asked twice. Cells are milliseconds a query: in a batch / alone.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import brute_force as brute
from benchmarks import datasets, harness
from benchmarks.harness import print_table, recall, timed
from manifold_milvus import (
    HPD,
    SPD,
    AsyncManifoldClient,
    Correlation,
    Elastic,
    Euclidean,
    Grassmann,
    Hyperbolic,
    Kendall,
    ManifoldClient,
    Pose,
    Product,
    Rotation,
    Snapshot,
    Sphere,
    Stiefel,
    descriptors,
    warm_up,
)
from manifold_milvus.sklearn import ManifoldNearestNeighbors

ALONE, BATCHES = 20, 3
PEER_SECONDS = 0.5


def synthetic(manifold, count, peer, spread=0.5):
    return manifold, lambda: datasets.clustered(manifold, count, spread), peer


def brodatz():
    return datasets.brodatz()["train"]


def ssvep():
    return datasets.ssvep()["covs"].astype(float)


SETS = {
    "Brodatz": (SPD(n=5), brodatz, brute.spd),
    "Brodatz, logeuclid": (SPD(n=5, metric="logeuclid"), brodatz, brute.log_euclidean),
    "Brodatz, wasserstein": (SPD(n=5, metric="wasserstein"), brodatz, brute.wasserstein),
    "SSVEP": (SPD(n=24), ssvep, brute.spd),
    "SSVEP, three bands": (Product(factors=[SPD(n=8)] * 3), datasets.ssvep_bands, brute.product),
    "fMRI": (SPD(n=116, shrinkage=0.05), datasets.fmri, brute.shrunk(brute.spd, 0.05)),
    "fMRI, Correlation": (
        Correlation(n=116, shrinkage=0.05),
        datasets.fmri,
        brute.shrunk(brute.correlation, 0.05),
    ),
    "Correlation(40), synthetic": synthetic(Correlation(n=40), 20_000, brute.correlation),
    "HPD(6), synthetic": synthetic(HPD(n=6), 5000, brute.spd),
    "Banking77": (Sphere(n=384), lambda: datasets.banking77()[0], brute.sphere),
    "Fashion-MNIST": (Euclidean(n=128), lambda: datasets.fashion(60_000)[0], brute.euclidean),
    "WordNet": (Hyperbolic(n=10), datasets.wordnet, brute.hyperbolic),
    "FG-NET": (Grassmann(n=68, k=2), lambda: datasets.fgnet()[0], brute.grassmann),
    "ETH-80": (Grassmann(n=1024, k=5), datasets.eth80, brute.grassmann),
    "ETH-80, chordal": (
        Grassmann(n=1024, k=5, metric="chordal"),
        datasets.eth80,
        partial(brute.grassmann, chordal=True),
    ),
    "Kendall(68), synthetic": synthetic(Kendall(n_landmarks=68), 10_000, brute.kendall, 0.2),
    "Kendall(68) with size, synthetic": synthetic(
        Kendall(n_landmarks=68, size=True), 10_000, partial(brute.kendall, size=True), 0.2
    ),
    "Kendall(20, 3), synthetic": synthetic(
        Kendall(n_landmarks=20, n_dims=3), 5000, brute.kendall_3d
    ),
    "Stiefel(8, 2), synthetic": synthetic(
        Stiefel(n=8, k=2), 2000, brute.by_distance(Stiefel(n=8, k=2))
    ),
    "KITTI, rotations": (Rotation(), lambda: datasets.kitti()[:, :, :3], brute.rotation),
    "KITTI": (Pose(), datasets.kitti, brute.pose),
    "MPEG-7": (
        Elastic(n_points=64),
        lambda: descriptors.elastic_shape(datasets.mpeg7()[0]),
        brute.by_distance(Elastic(n_points=64)),
    ),
}


class Task:
    """Stored points, and held-out queries: some to warm up with, some batches, some alone."""

    def __init__(self, name):
        self.manifold, load, self._peer = SETS[name]
        points = np.random.default_rng(0).permutation(load())
        size = min(250, len(points) // 20)
        self.alone, *self.batches, self.points = np.split(
            points, ALONE + size * np.arange(BATCHES + 2)
        )

    def times(self, search):
        """Seconds a query: of the first batch, of later ones, and alone."""
        first, *later = (timed(search, batch)[0] / len(batch) for batch in self.batches)
        return first, np.median(later), np.median([timed(search, q[None])[0] for q in self.alone])

    def peer(self):
        """Its times, and its answers to the last batch. A slow one gets few queries."""
        table = self._peer(self.points)

        def search(queries):
            return brute.top(table(queries))

        alone = [timed(search, query[None])[0] for query in self.alone[:3]]
        most = max(2, int(PEER_SECONDS / min(alone)))
        alone += [timed(search, query[None])[0] for query in self.alone[3:most]]
        runs = [timed(search, batch[:most]) for batch in self.batches[1:]]
        return np.median([s / len(ids) for s, ids in runs]), np.median(alone), runs[-1][1]


def cell(batch, alone):
    return f"{1e3 * batch:.3g} / {1e3 * alone:.3g}"


def in_memory(name):
    task = Task(name)
    *peer, truth = task.peer()
    local = Snapshot.of(task.manifold, task.points)
    _, *own = task.times(local.search)
    _, *estimator = task.times(
        ManifoldNearestNeighbors(task.manifold, 10).fit(task.points).kneighbors
    )
    found = local.search(task.batches[-1])
    return (
        name,
        f"{len(task.points):,}",
        local.adapter.name,
        f"{found.n_geodesics.mean():.0f}",
        f"{recall(found.ids[: len(truth)], truth):.3f}",
        cell(*peer),
        cell(*own),
        f"{peer[0] / own[0]:.1f}× / {peer[1] / own[1]:.1f}×",
        cell(*estimator),
    )


def stored(name, engine):
    task = Task(name)
    with tempfile.TemporaryDirectory() as folder:
        uri = f"{folder}/wide.db" if engine == "Lite" else harness.server_uri()
        with ManifoldClient(uri) as client:
            collection = harness.scratch_name()
            client.create_collection(collection, task.manifold, task.points)
            client.insert(collection, task.points, range(len(task.points)))
            client.flush(collection)  # Lite fails a load that meets an index half written
            harness.settle(client.milvus, collection)
            cold, *own = task.times(partial(client.search, collection))
            _, *floor = task.times(harness.floor(client, collection, [task.alone, *task.batches]))
        awaited = asyncio.run(through_asyncio(uri, collection, task))
        np.save(path := Path(folder, "query.npy"), task.alone[:1])
        command = [
            sys.executable,
            "-m",
            "manifold_milvus",
            "search",
            collection,
            path,
            "--uri",
            uri,
        ]
        seconds = timed(subprocess.run, command, check=True, capture_output=True)[0]
        with ManifoldClient(uri) as client:
            client.drop_collection(collection)
    ratios = f"{floor[0] / own[0]:.1f}× / {floor[1] / own[1]:.1f}×"
    return (
        name,
        f"{1e3 * cold:.3g}",
        cell(*own),
        cell(*floor),
        ratios,
        cell(*awaited),
        f"{seconds:.1f}",
    )


async def through_asyncio(uri, collection, task):
    async with AsyncManifoldClient(uri) as client:
        loop = asyncio.get_running_loop()
        seconds = []
        for queries in [*task.batches, *task.alone[:, None]]:
            start = loop.time()
            await client.search(collection, queries)
            seconds.append((loop.time() - start) / len(queries))
    return np.median(seconds[1 : BATCHES + 1]), np.median(seconds[BATCHES + 1 :])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), help=f"of {list(SETS)}")
    parser.add_argument("--memory", action="store_true", help="without Milvus")
    options = harness.add_engine_options(parser).parse_args()
    warm_up()
    if not options.engine:
        header = ["Data", "Rows", "Vector", "Geodesics", "Recall", "NumPy", "Snapshot", "× NumPy"]
        print_table([*header, "Estimator"], map(in_memory, options.sets))
    for engine in [] if options.memory else harness.engine_names(options):
        header = [engine, "First batch", "Client", "Floor", "× floor", "Async", "Command, s"]
        print_table(header, (stored(name, engine) for name in options.sets))


if __name__ == "__main__":
    main()
