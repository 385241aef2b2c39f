"""Standing between the library and its engine."""

from contextlib import contextmanager
from functools import partial

import pytest

from manifold_milvus.engine.lite import LiteEngine
from manifold_milvus.engine.server import ServerEngine

READS = {
    "DescribeCollection",
    "DescribeIndex",
    "GetFlushState",
    "GetLoadState",
    "GetReplicas",
    "ListAliases",
    "Query",
    "Search",
    "ShowCollections",
    "ShowPartitions",
}


@contextmanager
def intercepted(hook):
    """Have ``hook(verb, send)`` make every request of this process. Lite's reads count as such."""

    def through_hook(real, verb=None):
        def method(engine, *arguments):
            return hook(verb or arguments[0], partial(real, engine, *arguments))

        return method

    with pytest.MonkeyPatch.context() as patch:
        for engine in (LiteEngine, ServerEngine):
            patch.setattr(engine, "call", through_hook(engine.call))
        for read in ("count", "scan", "_lookup", "search"):
            verb = "Search" if read == "search" else "Query"
            patch.setattr(LiteEngine, read, through_hook(getattr(LiteEngine, read), verb))
        yield


@contextmanager
def after_first(wanted, action):
    """Run ``action`` once, just after the first request with that verb."""
    pending = [action]

    def hook(verb, send):
        reply = send()
        if verb == wanted and pending:
            pending.pop()()
        return reply

    with intercepted(hook):
        yield
    assert not pending, f"there was no {wanted}"
