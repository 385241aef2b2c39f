"""Large collections on the server: ingest, SPD(24) at 100,000 rows, and a million rows."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import datasets, harness
from benchmarks.harness import connected, in_own_process, median_seconds, print_table, recall, timed
from manifold_milvus import SPD, Snapshot, admin, karcher_mean, warm_up


def ssvep_like(count, seed=0):
    """Synthetic: Gaussian in the tangent space, with the mean and covariance of SSVEP."""
    manifold, real = SPD(n=24), datasets.ssvep()["covs"].astype(float)
    mean, rng = karcher_mean(manifold, real), np.random.default_rng(seed)
    mixing = np.linalg.cholesky(np.cov(manifold.log(mean, real).T))
    sizes = np.diff([*range(0, count, 10_000), count])
    return np.concatenate([manifold.exp(mean, rng.normal(size=(n, 300)) @ mixing.T) for n in sizes])


def ingest(options):
    """Until every row is acknowledged, with HNSW on both sides."""
    from benchmarks.glue import Glue

    points = ssvep_like(20_000)
    for engine, client in harness.engines(options):

        def ours(client=client):
            with harness.scratch_collection(
                client, SPD(n=24), points[:200], index_type="HNSW"
            ) as name:
                return timed(client.insert, name, points, range(len(points)))[0]

        def glue(codec, client=client, engine=engine):
            peer = Glue(client.milvus, points[:200], codec)
            seconds = timed(peer.insert, points)[0]
            if engine == "Lite":  # where our insert waits for the index too
                seconds += timed(harness.settle, client.milvus, peer.name)[0]
            peer.drop()
            return seconds

        own, *peers = np.median([[ours(), glue("array"), glue("base64")] for _ in range(3)], axis=0)
        rates = (f"{len(points) / seconds:,.0f}" for seconds in (own, *peers))
        print_table(
            ["SPD(24), rows/s", "Ours", "Glue, array", "Glue, base64", "Ratio"],
            [(engine, *rates, f"{min(peers) / own:.1f}×")],
        )


def eeg(options):
    from pyriemann.geometry.distance import pairwise_distance

    points, queries = ssvep_like(100_000), ssvep_like(100, seed=1)
    exact = Snapshot.of(SPD(n=24), points).search(queries)
    peer = timed(pairwise_distance, queries[:3], points)[0] / 3
    with (
        connected("server") as client,
        harness.scratch_collection(client, SPD(n=24), points, index_type="HNSW") as name,
    ):
        client.insert(name, points, range(len(points)))
        harness.settle(client.milvus, name)

        def line(candidates, effort):
            def search():
                return client.search(
                    name, queries, candidates=candidates, search_params=effort and {"ef": effort}
                )

            seconds, results = median_seconds({"ours": search}, 3)["ours"] / len(queries), search()
            return (
                candidates or "default",
                effort or "default",
                f"{recall(results.ids, exact.ids):.3f}",
                f"{results.n_geodesics.mean():.0f}",
                f"{1e3 * seconds:.1f}",
                f"{peer / seconds:.0f}×",
            )

        header = [
            "Candidates",
            "ef",
            "Recall@10",
            "Geodesics",
            "ms a query",
            f"pyRiemann ({peer:.2f} s)",
        ]
        print_table(
            header, (line(*setting) for setting in [(100, None), (100, 1024), (None, None)])
        )


def _transfer(verb, name, path):
    with connected("server") as client:
        if verb == "import":
            seconds = timed(admin.import_files, client, name, [path], "spd", index_type="HNSW")[0]
        else:
            seconds = timed(admin.export_collection, client, name, path)[0]
    return f"{seconds:.0f} s, {harness.peak_megabytes()} MB"


def _serve(name, queries, truth):
    warm_up()
    with connected("server") as client:
        client.search(name, queries[:50])
        seconds, results = timed(client.search, name, queries)
    rate = len(queries) / seconds
    return f"{recall(results.ids, truth):.3f}", f"{rate:,.0f}", harness.peak_megabytes()


def _load_search_and_export(client, name, points, queries):
    truth = Snapshot.of(SPD(n=5), points).search(queries).ids
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "in.npy"), points)
        loading = in_own_process(_transfer, "import", name, Path(folder, "in.npy"))
        harness.settle(client.milvus, name)
        saving = in_own_process(_transfer, "export", name, Path(folder, "out.npz"))
    return f"{len(points):,}", *in_own_process(_serve, name, queries, truth), loading, saving


def million(options):
    """Real windows of the Brodatz textures, loaded from a file and exported again."""
    queries = datasets.brodatz()["test"][::22][:1000]
    windows = datasets.brodatz_windows(datasets.brodatz_images(), [(0, 0), (1, 1)], 4505)[0]
    points = np.random.default_rng(0).permutation(windows)
    counts = {harness.scratch_name(): count for count in (100_000, 1_000_000)}
    with connected("server") as client:
        rows = [
            _load_search_and_export(client, name, points[:count], queries)
            for name, count in counts.items()
        ]
        # The collections take turns, so that noise falls on both alike.
        times = [[timed(client.search, name, query)[0] for name in counts] for query in queries]
        for name in counts:
            client.drop_collection(name)
    latencies = (f"{1e3 * seconds:.1f}" for seconds in np.median(times, axis=0))
    print_table(
        ["Rows", "Recall@10", "Queries/s", "Search MB", "Import", "Export", "One query, ms"],
        [(*row, latency) for row, latency in zip(rows, latencies, strict=True)],
    )


if __name__ == "__main__":
    parts = {"ingest": ingest, "eeg": eeg, "million": million}
    parser = harness.add_engine_options(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"of {list(parts)}")
    options = parser.parse_args()
    warm_up()
    for part in options.parts:
        parts[part](options)
