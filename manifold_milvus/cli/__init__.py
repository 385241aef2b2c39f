"""The ``manifold-milvus`` command."""

import atexit
import gc
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    # At exit, Python would spend half a second on collecting the garbage of its modules.
    atexit.register(gc.freeze)
    try:
        from manifold_milvus.cli.app import run  # here, since Ctrl-C may come meanwhile

        return run(arguments)
    except KeyboardInterrupt:
        print("error: interrupted", file=sys.stderr)
        return 130
