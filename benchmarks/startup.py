"""How long a new process takes to its first answer, beside one that only imports pymilvus."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table, timed

FIRST_SEARCH = """
import numpy as np
from manifold_milvus import SPD, ManifoldClient

samples = np.random.default_rng(0).normal(size=(1000, 5, 20))
points = samples @ samples.swapaxes(1, 2)
with ManifoldClient("trials.db") as client:
    client.create_collection("trials", SPD(n=5), sample=points)
    client.insert("trials", points, ids=range(1000))
    client.search("trials", points[:2], limit=5)
"""


def lines(folder):
    # An empty cache of kernels is that of a new machine.
    environment = os.environ | {"NUMBA_CACHE_DIR": str(Path(folder, "kernels"))}

    def seconds(*arguments, repeats=5):
        command = [sys.executable, *arguments]
        options = {"cwd": folder, "env": environment, "check": True, "capture_output": True}
        return np.median([timed(subprocess.run, command, **options)[0] for _ in range(repeats)])

    peer = seconds("-c", "import pymilvus")
    search = "search", "trials", "--id", "17", "--uri", "trials.db"
    for title, own in [
        ("The first search ever, with its collection", seconds("-c", FIRST_SEARCH, repeats=1)),
        ("`manifold-milvus search`, afterwards", seconds("-m", "manifold_milvus", *search)),
        ("`manifold-milvus --help`", seconds("-m", "manifold_milvus", "--help")),
    ]:
        yield title, f"{own:.2f}", f"{own / peer:.1f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print_table(["Start-up", "Seconds", "× importing pymilvus"], lines(folder))
