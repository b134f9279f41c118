"""We write requests ourselves, so the official SDK and exporters are the reference for them."""

import logging
import math

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator

from instrument._export.metrics import points
from instrument._export.metrics import protobuf as metrics_otlp
from instrument._export.metrics import sdk as metrics_sdk
from instrument._export.metrics.data import Datum, Histogram, ResourceData
from instrument._export.spans import protobuf as otlp
from instrument._export.spans import sdk
from instrument._export.spans.shape import Limits
from instrument._journal import attributes as codec
from instrument._journal import format
from instrument._journal.model import NO_NOTES, Event, Link, Span

RESOURCE = {"service.name": "é", "process.pid": 7, "quota": 0.5, "flag": False}
TEXT = st.text(max_size=6) | st.sampled_from(["a", "b", "x" * 130, "é" * 9000])
SCALARS = (TEXT, st.booleans(), st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False))
VALUES = st.one_of(*SCALARS, *(st.lists(scalar, max_size=3).map(tuple) for scalar in SCALARS))
ATTRIBUTES = st.dictionaries(st.text(min_size=1, max_size=4), VALUES, max_size=4)
SPAN_ID, TRACE_ID, TIME = st.integers(1, 2**64 - 1), st.integers(1, 2**128 - 1), st.integers(1, 2**64 - 1)
NOTES = st.fixed_dictionaries(
    {
        "events": st.lists(st.builds(Event, TEXT, TIME, ATTRIBUTES), max_size=3),
        "links": st.lists(st.builds(Link, TRACE_ID, SPAN_ID, ATTRIBUTES), max_size=3),
        "status": st.tuples(st.integers(0, 1), st.just("")) | st.tuples(st.just(2), TEXT),
        "state": st.sampled_from(["", "vendor=1,other=b"]),
    }
)
SPANS = st.fixed_dictionaries(
    {
        "name": TEXT,
        "scope": st.sampled_from(["instrument", "instrument", "a library"]),
        "ids": st.tuples(TRACE_ID, SPAN_ID),
        "parent": st.none() | st.tuples(SPAN_ID, st.booleans()),
        "times": st.tuples(TIME, TIME),
        "attributes": st.just({}) | ATTRIBUTES,
        "notes": st.none() | NOTES,
    }
)
LIMITS = st.builds(Limits, *[st.sampled_from([0, 1, 2, 128, 128])] * 5, st.sampled_from([None, None, 0, 3]))


def recorded(name, scope, ids, parent, times, attributes, notes):
    span = Span()
    span.name, span.span_id, (span.start_time, span.end_time) = name, ids[1], times
    span._high, span._low = divmod(ids[0], 1 << 64)
    span._parent, remote = parent or (0, False)
    span._flags, span._notes = format.SAMPLED | format.REMOTE_PARENT * remote, NO_NOTES
    span._encoded = codec.encode(attributes | ({} if scope == "instrument" else {format.SCOPE: scope}))
    if notes:
        kept = span._annotate()
        kept.events, kept.links, (kept.status, kept.description) = notes["events"], notes["links"], notes["status"]
        kept.lineage = {"trace_state": notes["state"]} if parent and notes["state"] else {}
    return span


def made_by_the_sdk(limits, name, scope, ids, parent, times, attributes, notes):
    class Ids(IdGenerator):
        def generate_trace_id(self):
            return ids[0]

        def generate_span_id(self):
            return ids[1]

    theirs = SpanLimits(
        max_span_attributes=limits.attributes,
        max_events=limits.events,
        max_links=limits.links,
        max_event_attributes=limits.event_attributes,
        max_link_attributes=limits.link_attributes,
        max_attribute_length=limits.length,
    )
    provider = TracerProvider(id_generator=Ids(), span_limits=theirs, shutdown_on_exit=False)
    provider._resource = Resource(RESOURCE)
    context = None
    if parent:
        state = trace.TraceState.from_header([notes["state"] if notes else ""])
        above = trace.SpanContext(ids[0], *parent, trace.TraceFlags(1), state)
        context = trace.set_span_in_context(trace.NonRecordingSpan(above))
    span = provider.get_tracer(scope).start_span(name, context, attributes=attributes, start_time=times[0])
    if notes:
        for event in notes["events"]:
            span.add_event(event.name, event.attributes, event.time)
        for link in notes["links"]:
            span.add_link(trace.SpanContext(link.trace_id, link.span_id, False), link.attributes)
        span.set_status(trace.StatusCode(notes["status"][0]), notes["status"][1] or None)
    span.end(times[1])
    return span


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR, "opentelemetry")  # It logs each attribute that it drops.


@pytest.mark.slow
@settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(st.lists(SPANS, min_size=1, max_size=3), LIMITS)
def test_our_request_equals_the_official_encoders_for_the_same_spans_made_by_the_sdk(spans, limits):
    official = encode_spans([made_by_the_sdk(limits, **span) for span in spans])
    ours = [recorded(**span) for span in spans]
    assert encode_spans(sdk.readable(RESOURCE, ours, limits)) == official
    for scope in official.resource_spans[0].scope_spans:
        for span in scope.spans:
            span.flags |= 1  # The specification asks for the sampled bit, which the official encoder leaves out.
    assert ExportTraceServiceRequest.FromString(otlp.encode(RESOURCE, ours, limits)) == official


def test_bytes_nan_and_a_time_out_of_range_are_carried():
    span = recorded("a", "instrument", (1, 2), None, (-5, 1 << 70), {"b": b"\xff", "n": math.nan}, None)
    limits = Limits.from_environment()
    request = ExportTraceServiceRequest.FromString(otlp.encode({}, [span], limits))
    (sent,) = request.resource_spans[0].scope_spans[0].spans
    assert (sent.attributes[0].value.bytes_value, sent.start_time_unix_nano) == (b"\xff", 0)
    assert math.isnan(sent.attributes[1].value.double_value)
    span.start_time, span.end_time = 1, 2
    assert "xff" in sdk.as_json(sdk.readable({}, [span], limits))


@pytest.mark.parametrize("temporality", ["cumulative", "delta"])
def test_our_metrics_request_equals_the_official_encoders(setenv, temporality):
    setenv({"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": temporality})
    histogram = Histogram([0] * (len(points.TASK_DURATION.bounds) + 1))
    for seconds in (0, 0.3, 1e6):
        histogram.add(seconds, points.TASK_DURATION.bounds)
    metrics = {
        points.PROCESS_CPU_TIME: [Datum({"cpu.mode": "user"}, 1, 2, 0.5), Datum({"cpu.mode": "user"}, 1, 3, 0.0)],
        points.PROCESS_CPU_UTILIZATION: [Datum({}, 1, 2, 0.25)],
        points.TASKS_RUNNING: [Datum({"otel.metric.overflow": True}, 1, 2, 0)],
        points.TASK_DURATION: [Datum({"instrument.task.name": "é"}, 1, 2, histogram)],
    }
    groups = [ResourceData(RESOURCE, metrics), ResourceData({"process.pid": 8}, metrics)]
    official = encode_metrics(metrics_sdk.metrics_data(groups))
    ours = ExportMetricsServiceRequest.FromString(metrics_otlp.encode(groups))
    for request in (official, ours):
        for group in request.resource_metrics:
            for point in group.scope_metrics[0].metrics[1].gauge.data_points:
                point.start_time_unix_nano = 0  # Optional for a gauge.
    assert ours == official
