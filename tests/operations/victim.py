"""A process that is killed just after one of its requests to Milvus.

    python -m tests.operations.victim VERB N ARGUMENTS...

It runs the command with ARGUMENTS, or ``insert URI NAME FILE`` in small batches, printing each
acknowledged id. After the N-th request called VERB it sends itself SIGKILL.
"""

import os
import signal
import sys

import numpy as np

from manifold_milvus import ManifoldClient, cli
from manifold_milvus.formats import limits
from tests import faults


def main(fatal_verb, fatal_count, *arguments):
    calls = []

    def die_after(verb, send):
        reply = send()
        calls.append(verb.replace("Upsert", "Insert"))
        if calls.count(fatal_verb) == int(fatal_count):
            os.kill(os.getpid(), signal.SIGKILL)
        return reply

    limits.CHUNK_ROWS = 100
    with faults.intercepted(die_after):
        work(*arguments)


def work(*arguments):
    if arguments[0] != "insert":
        cli.main(arguments)
        return
    _, uri, name, path = arguments
    client, points = ManifoldClient(uri), np.load(path)
    for ids in np.split(np.arange(len(points)), 3):
        print(*client.insert(name, points[ids], ids)["ids"], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
