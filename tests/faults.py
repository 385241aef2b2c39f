"""Standing between the library and its engine."""

from contextlib import contextmanager
from functools import partial

import pytest

from manifold_milvus.engine import Engine
from manifold_milvus.errors import RefusedError

READS = {
    "AllocTimestamp",
    "DescribeCollection",
    "DescribeIndex",
    "GetLoadState",
    "GetReplicas",
    "HasCollection",
    "ListAliases",
    "Query",
    "Search",
    "ShowCollections",
    "ShowPartitions",
}


@contextmanager
def intercepted(hook):
    """Have ``hook(verb, send)`` make every request of this process. Lite's reads count as such."""
    real = Engine.call

    def call(engine, verb, name, request):
        return hook(verb, partial(real, engine, verb, name, request))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "call", call)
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


@contextmanager
def failing(wanted, error=None, times=1):
    """Have the next requests with that verb raise an error, by default a refusal."""
    left = [error or RefusedError(wanted, "for no reason", 0)] * times

    def hook(verb, send):
        if verb == wanted and left:
            raise left.pop()
        return send()

    with intercepted(hook):
        yield
    assert len(left) < times, f"there was no {wanted}"


@contextmanager
def before_first(wanted, action):
    """Run ``action`` once, just before the first request with that verb."""
    pending = [action]

    def hook(verb, send):
        if verb == wanted and pending:
            pending.pop()()
        return send()

    with intercepted(hook):
        yield
    assert not pending, f"there was no {wanted}"
