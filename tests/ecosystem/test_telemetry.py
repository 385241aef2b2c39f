import logging
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from manifold_milvus import SPD, InvalidInputError, ManifoldClient, telemetry
from tests import oracles

POINTS = oracles.covariances(400)


def watched(uri, name):
    """In a process of its own, since a provider cannot be taken back."""
    with ManifoldClient(uri) as client:
        client.create_collection(name, SPD(n=3), POINTS)
        client.insert(name, POINTS[:90], range(90))
        client.build_spectral(name)
        client.insert(name, POINTS[90:100], range(90, 100))
        assert not telemetry.is_heard()
        spans, reader, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(spans))
        trace.set_tracer_provider(provider)
        metrics.set_meter_provider(MeterProvider([reader]))
        results = [client.search(name, POINTS[100:])]
        traces = {(span.name, span.context.trace_id) for span in spans.get_finished_spans()}
        results.append(client.search(name, POINTS[:5], rerank="spectral"))
        client.describe_collection(name)
        with suppress(InvalidInputError):
            client.search(name, POINTS[0], "private ==")
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    values = {
        (metric.name.partition(".")[2], *point.attributes.values()): getattr(point, "value", None)
        for metric in scope.metrics
        for point in metric.data.data_points
    }
    recorded = "".join(span.to_json() for span in spans.get_finished_spans())
    return traces, values, sum(int(found.n_geodesics.sum()) for found in results), recorded


def test_spans_and_metrics(uri, name):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        traces, values, geodesics, recorded = pool.submit(watched, uri, name).result()
    stages = sorted(stage.partition(".")[2] for stage, _ in traces)
    assert (stages, len({id_ for _, id_ in traces})) == (["geodesics", "milvus", "search"], 1)
    assert (values["queries", True], values["queries", False]) == (300, 5)
    assert values["geodesics",] == geodesics
    assert values["spectral.staleness", name] == 0.1
    assert min(values["cache.lookups", True], values["requests", "Search"]) > 0
    assert ("InvalidInputError" in recorded, "private" in recorded) == (True, False)


def test_the_debug_log_shows_requests_and_no_data(client, name, caplog):
    client.create_collection(name, SPD(n=3))
    with caplog.at_level(logging.DEBUG, "manifold_milvus"):
        client.insert(name, POINTS[:5], range(5), {"who": ["private"] * 5})
        client.search(name, POINTS[0], 'who == "private"')
    assert f"Search {name} took" in caplog.text
    assert "private" not in caplog.text
