"""Writes of one row beside bare pymilvus, and what a reindex costs writers, on the server."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np

from benchmarks import datasets, harness
from benchmarks.harness import connected, median_seconds, print_table, timed
from manifold_milvus import SPD, admin, warm_up

STORED, CALLS, THREADS = 2000, 60, 16


def threaded_rate(write, seconds=3):
    def keep_writing(deadline):
        return sum(bool(write()) for _ in iter(lambda: time.monotonic() < deadline, False))

    with ThreadPoolExecutor(THREADS) as pool:
        deadlines = [time.monotonic() + seconds] * THREADS
        elapsed, rows = timed(sum, pool.map(keep_writing, deadlines))
    return rows / elapsed


def calls(client, name, points):
    """Each verb of ours beside pymilvus's, which writes rows of the same size that are ready."""
    milvus, (row,) = client.milvus, client.milvus.get(name, 0, consistency_level="Strong")
    new, old = count(10**6), count(1)

    def bare(verb, **options):
        return lambda: verb(name, [row | {"id": next(new)}], **options)

    def ours(verb, **options):
        return lambda: verb(name, points[7], next(new), **options)

    pairs = {
        "upsert": (ours(client.upsert), bare(milvus.upsert)),
        "insert, id generated": (partial(client.insert, name, points[7]), bare(milvus.insert)),
        "upsert into a partition": (ours(client.upsert, partition_name="p"), bare(milvus.upsert)),
        "delete by id": tuple(
            lambda verb=verb: verb(name, [next(old)]) for verb in (client.delete, milvus.delete)
        ),
    }
    for call, pair in pairs.items():
        if "partition" in call:
            client.create_partition(name, "p")
        own, peer = median_seconds(dict(enumerate(pair)), CALLS).values()
        yield call, f"{1e3 * own:.1f} ms, {own / peer:.1f}×"
    strong_read = partial(milvus.get, name, 0, ["id"], consistency_level="Strong")
    own, peer, most = map(threaded_rate, (ours(client.insert), bare(milvus.insert), strong_read))
    yield f"insert with an id, {THREADS} threads", f"{own:.0f} rows/s; pymilvus {peer:.0f}"
    yield f"pymilvus's strong read, {THREADS} threads", f"{most:.0f} a second"


def rates():
    points, columns = datasets.brodatz()["train"][::11][:STORED], []
    with connected("server") as client:
        for has_build in (False, True):
            with harness.scratch_collection(client, SPD(n=5), points) as name:
                client.insert(name, points, range(STORED))
                if has_build:
                    client.build_spectral(name)
                columns.append(dict(calls(client, name, points)))
    lines = ((call, *(column[call] for column in columns)) for call in columns[0])
    print_table(["Call, one row", "Time, × pymilvus", "With a spectral build"], lines)


def _write_until_replaced(name, point):
    """The longest wait of a writer, and how many rows it wrote."""
    with connected("server") as client:
        first, waits = client.catalog.open(name).checksum, []
        while client.catalog.open(name).checksum == first:
            waits.append(timed(client.upsert, name, point, -1 - len(waits))[0])
            time.sleep(0.02)
    return max(waits), len(waits)


def pause(rows=100_000):
    points = np.resize(datasets.brodatz()["train"], (rows, 5, 5))
    with (
        connected("server") as client,
        harness.scratch_collection(client, SPD(n=5), points) as name,
    ):
        client.insert(name, points, range(rows))
        with ThreadPoolExecutor() as pool:
            writer = pool.submit(harness.in_own_process, _write_until_replaced, name, points[0])
            while not client.get(name, -1):
                time.sleep(0.1)
            seconds = timed(admin.reindex, client, name)[0]
        longest, written = writer.result()
        lost = rows + written - client.count(name, consistency_level="Strong")
    print_table(
        ["Rows", "Reindex, s", "Writes meanwhile", "Longest wait, s", "Rows lost"],
        [(f"{rows:,}", f"{seconds:.0f}", written, f"{longest:.1f}", lost)],
    )


if __name__ == "__main__":
    parts = {"rates": rates, "pause": pause}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"of {list(parts)}")
    warm_up()
    for part in parser.parse_args().parts:
        parts[part]()
