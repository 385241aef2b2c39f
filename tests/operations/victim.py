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
from manifold_milvus.formats import source
from manifold_milvus.store.connection import Connection


def main(fatal_verb, fatal_count, *arguments):
    calls, real_call = [], Connection.call

    def call(connection, verb, *args, **options):
        result = real_call(connection, verb, *args, **options)
        calls.append(verb.replace("upsert", "insert"))
        if calls.count(fatal_verb) == int(fatal_count):
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    Connection.call, source.CHUNK_ROWS = call, 100
    if arguments[0] != "insert":
        cli.main(arguments)
        return
    _, uri, name, path = arguments
    client, points = ManifoldClient(uri), np.load(path)
    for ids in np.split(np.arange(len(points)), 3):
        print(*client.insert(name, points[ids], ids)["ids"], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
