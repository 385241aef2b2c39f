"""Spectral search without a build, over pymilvus's search for the same 64 rows with their vectors.

Both read a text field too, and no query is asked twice. ``--sizes`` times one query among 10,000
and among a million synthetic rows instead.
"""

import argparse
from functools import partial

import numpy as np

from benchmarks import datasets, harness
from benchmarks.harness import print_table
from manifold_milvus import warm_up
from manifold_milvus.spectral.local import SHORTLIST


def contenders(client, name):
    def theirs(queries):
        fields = ["vector", "text"]
        replies = client.milvus.search(name, list(queries), limit=SHORTLIST, output_fields=fields)
        return [[(hit["entity"]["vector"], hit["entity"]["text"]) for hit in r] for r in replies]

    return partial(client.search, name, rerank="spectral", output_fields=["text"]), theirs


def line(title, client, name, calls):
    own, peer = harness.paired_seconds(*contenders(client, name), calls)
    return title, f"{1e3 * own:.1f}", f"{1e3 * peer:.1f}", f"{own / peer:.2f}"


def sentences(client):
    points, _, queries, _ = datasets.banking77()
    queries = np.random.default_rng(0).permutation(queries).astype("f4")
    for index_type in ("HNSW", "FLAT"):
        with harness.owners_collection(client, points, index_type) as name:
            yield line(f"{index_type}, one query", client, name, queries[:200, None])
            yield line(f"{index_type}, 100 queries", client, name, np.split(queries[200:1000], 8))


def sizes(client):
    random = np.random.default_rng(0)
    centres = random.normal(size=(1000, 64))
    for count in (10_000, 1_000_000):
        points = centres[np.arange(count + 200) % 1000] + random.normal(size=(count + 200, 64))
        queries, points = np.split(points.astype("f4"), [200])
        with harness.owners_collection(client, points) as name:
            yield line(f"{count:,} rows", client, name, queries[:, None])


if __name__ == "__main__":
    parser = harness.add_engine_options(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--sizes", action="store_true")
    options = parser.parse_args()
    warm_up()
    for engine, client in harness.engines(options):
        lines = sizes(client) if options.sizes else sentences(client)
        print_table([engine, "Ours, ms", "pymilvus, ms", "Ratio"], lines)
