"""Large collections on the server: ingest, SPD(24), WordNet, and a million rows."""

import argparse
import tempfile
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from benchmarks import datasets, harness
from benchmarks.harness import connected, in_own_process, print_table, recall, timed
from manifold_milvus import SPD, Hyperbolic, Snapshot, admin, karcher_mean, warm_up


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

        own, *peers = np.median([[ours(), glue("array"), glue("base64")] for _ in range(2)], axis=0)
        rates = (f"{len(points) / seconds:,.0f}" for seconds in (own, *peers))
        print_table(
            ["SPD(24), rows/s", "Ours", "Glue, array", "Glue, base64", "Ratio"],
            [(engine, *rates, f"{min(peers) / own:.1f}×")],
        )


def _searched(manifold, points, queries, index_type, settings):
    """Each setting has queries of its own: three batches, and 20 to ask alone."""
    local, shares = Snapshot.of(manifold, points), np.array_split(queries, len(settings))
    with (
        connected("server") as client,
        harness.scratch_collection(client, manifold, points, index_type=index_type) as name,
    ):
        client.insert(name, points, range(len(points)))
        harness.settle(client.milvus, name)
        for setting, own in zip(settings, shares, strict=True):
            search, batches = partial(client.search, name, **setting), np.split(own[20:], 3)
            runs = [timed(search, batch) for batch in batches]
            alone = np.median([timed(search, query)[0] for query in own[:20]])
            yield (
                f"{manifold!r}, {len(points):,}",
                f"{index_type} {setting or ''}",
                f"{recall(runs[-1][1].ids, local.search(batches[-1]).ids):.3f}",
                f"{runs[-1][1].n_geodesics.mean():.0f}",
                *(f"{len(batches[0]) / runs[n][0]:,.0f}" for n in (0, -1)),
                f"{1e3 * alone:.1f}",
            )


HEADER = ["Data", "Index", "Recall@10", "Geodesics", "Queries/s, cold", "Warm", "One query, ms"]


def flat(options):
    points, queries = np.split(ssvep_like(20_620), [20_000])
    print_table(HEADER, _searched(SPD(n=24), points, queries, "FLAT", [{}]))


def eeg(options):
    points, queries = np.split(ssvep_like(100_640), [100_000])
    print_table(HEADER, _searched(SPD(n=24), points, queries, "HNSW", [{}, {"candidates": 100}]))


def wordnet(options):
    queries, points = np.split(np.random.default_rng(0).permutation(datasets.wordnet()), [620])
    lines = (_searched(Hyperbolic(n=10), points, queries, kind, [{}]) for kind in ("FLAT", "HNSW"))
    print_table(HEADER, chain.from_iterable(lines))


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


def _build(name):
    with connected("server") as client:
        seconds, report = timed(client.build_spectral, name)
    return f"{report['nodes']:,}", report["rank"], f"{seconds:.0f}", harness.peak_megabytes()


def million(options):
    """Real windows of the Brodatz textures, from a file, to a file, and with --graph as a graph."""
    queries, name = datasets.brodatz()["test"][::22][:1000], harness.scratch_name()
    windows = datasets.brodatz_windows(datasets.brodatz_images(), [(0, 0), (1, 1)], 4505)[0]
    points = np.random.default_rng(0).permutation(windows)[:1_000_000]
    truth = Snapshot.of(SPD(n=5), points).search(queries).ids
    with connected("server") as client, tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "in.npy"), points)
        loading = in_own_process(_transfer, "import", name, Path(folder, "in.npy"))
        harness.settle(client.milvus, name)
        saving = in_own_process(_transfer, "export", name, Path(folder, "out.npz"))
        serving = in_own_process(_serve, name, queries, truth)
        alone = np.median([timed(client.search, name, query)[0] for query in queries[:200]])
        print_table(
            ["Recall@10", "Queries/s", "Search MB", "One query, ms", "Import", "Export"],
            [(*serving, f"{1e3 * alone:.1f}", loading, saving)],
        )
        if options.graph:
            print_table(["Nodes", "Rank", "Build, s", "Peak MB"], [in_own_process(_build, name)])
        client.drop_collection(name)


if __name__ == "__main__":
    parts = {"ingest": ingest, "flat": flat, "eeg": eeg, "wordnet": wordnet, "million": million}
    parser = harness.add_engine_options(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"of {list(parts)}")
    parser.add_argument("--graph", action="store_true", help="a spectral build of the million")
    options = parser.parse_args()
    warm_up()
    for part in options.parts:
        parts[part](options)
