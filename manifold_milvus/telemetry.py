"""Spans and metrics through OpenTelemetry's API. Without a provider, none is made."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from opentelemetry import metrics, trace

P = ParamSpec("P")
T = TypeVar("T")

_NAME = "manifold_milvus"
_tracer, _meter = trace.get_tracer(_NAME), metrics.get_meter(_NAME)
_NOTHING = nullcontext()
# Asking for the providers takes microseconds, so a verb asks once for all its stages.
_is_in_unheard_verb = ContextVar("is_in_unheard_verb", default=False)
_SECONDS = [scale * 10.0**power for power in range(-4, 2) for scale in (1, 2.5, 5)]

DURATION = _meter.create_histogram(
    f"{_NAME}.duration", "s", "Time by stage", explicit_bucket_boundaries_advisory=_SECONDS
)
REQUESTS = _meter.create_counter(f"{_NAME}.requests", "", "Requests to Milvus")
QUERIES = _meter.create_counter(f"{_NAME}.queries", "", "Queries, by whether they were certified")
GEODESICS = _meter.create_counter(f"{_NAME}.geodesics", "", "Geodesic distances computed")
CACHE = _meter.create_counter(f"{_NAME}.cache.lookups", "", "Points sought in the cache")
STALENESS = _meter.create_gauge(
    f"{_NAME}.spectral.staleness", "", "The share of rows written since the spectral build"
)


def _is_stand_in(provider: object) -> bool:
    """The API has no public way to ask whether a program has set a provider."""
    return type(provider).__name__.startswith(("Proxy", "_Proxy", "NoOp"))


def has_meter_provider() -> bool:
    return not _is_stand_in(metrics.get_meter_provider())


def is_heard() -> bool:
    if _is_in_unheard_verb.get():
        return False
    return has_meter_provider() or not _is_stand_in(trace.get_tracer_provider())


def stage(name: str, **attributes: str) -> AbstractContextManager[None]:
    """A span, and an entry in the histogram of durations."""
    return _observed(name, attributes) if is_heard() else _NOTHING


def observed(verb: Callable[P, T]) -> Callable[P, T]:
    """For a verb of the client or of a snapshot."""

    @wraps(verb)
    def call(*args: P.args, **options: P.kwargs) -> T:
        if not is_heard():
            token = _is_in_unheard_verb.set(True)
            try:
                return verb(*args, **options)
            finally:
                _is_in_unheard_verb.reset(token)
        with _observed(verb.__name__, {}):
            result = verb(*args, **options)
        _count(result)
        return result

    return call


@contextmanager
def _observed(name: str, attributes: dict[str, str]) -> Iterator[None]:
    started = time.perf_counter()
    quiet: dict[str, Any] = {"record_exception": False, "set_status_on_exception": False}
    with _tracer.start_as_current_span(f"{_NAME}.{name}", attributes=attributes, **quiet) as span:
        try:
            yield
        except Exception as error:  # its message may quote the caller's data
            attributes = attributes | {"error.type": type(error).__name__}
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)
            raise
        finally:
            DURATION.record(time.perf_counter() - started, attributes | {"stage": name})


def _count(results: Any) -> None:
    if hasattr(results, "certified"):
        proved = int(results.certified.sum())
        QUERIES.add(proved, {"certified": True})
        QUERIES.add(len(results) - proved, {"certified": False})
        GEODESICS.add(int(results.n_geodesics.sum()))
