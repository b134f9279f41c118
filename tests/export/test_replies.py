"""Each answer that a backend may give: what is sent again, when, and what is left for later."""

import email.utils
import itertools
import time

import pytest
from google.rpc import error_details_pb2, status_pb2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from instrument._export import destinations
from instrument._export.spans.shipper import Shipper
from instrument._journal import delivery, layout
from instrument._recording.journal import journals
from tests.export.conftest import SPANS, once_each
from tests.receiver import Receiver, Reply

HTTP, GRPC = "http/protobuf", "grpc"


def retry_info(seconds):
    status = status_pb2.Status(code=8)
    status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"nanos": int(seconds * 1e9)}))
    return {"grpc-status-details-bin": status.SerializeToString()}


def count(request):
    return sum(len(scope.spans) for group in request.message.resource_spans for scope in group.scope_spans)


@pytest.mark.parametrize(
    ("protocol", "reply", "pause"),
    [
        (HTTP, Reply(429, {"Retry-After": "1"}), 1),
        (HTTP, Reply(503, {"Retry-After": "0"}), 0.2),
        (HTTP, Reply(503, {"Retry-After": "nan"}), 0.2),
        (HTTP, Reply(502), 0.2),
        (HTTP, Reply(504), 0.2),
        (GRPC, Reply(headers=retry_info(0.7), grpc_code="RESOURCE_EXHAUSTED"), 0.7),
        (GRPC, Reply(grpc_code="UNAVAILABLE"), 0.2),
    ],
)
def test_a_busy_backend_gets_the_batch_again_and_no_sooner_than_it_asked(receiver, export, protocol, reply, pause):
    receiver.replies.append(reply)
    result = export(receiver.environ(protocol))
    first, second = receiver.trace_requests
    assert (result.accepted, result.unsent, first.message) == (SPANS, 0, second.message)
    assert second.time - first.time >= pause


def test_retry_after_may_be_a_date_and_a_long_one_is_not_waited_for(receiver, export):
    receiver.reply = Reply(429, {"Retry-After": email.utils.formatdate(time.time() + 3600, usegmt=True)})
    result = export(receiver.environ())
    assert (result.unsent, len(receiver.requests)) == (SPANS, 1)
    assert "429" in result.reason


@pytest.mark.parametrize(
    ("protocol", "reply", "reason"),
    [
        (HTTP, Reply(400), "answered 400"),
        (HTTP, Reply(401), "answered 401; check OTEL_EXPORTER_OTLP_HEADERS"),
        (HTTP, Reply(404), "answered 404"),
        (HTTP, Reply(500, {"Retry-After": "1"}), "answered 500"),
        (HTTP, Reply(302, {"Location": "/login"}), "redirects"),
        (HTTP, Reply(200, {"Content-Type": "text/html"}, b"<html>Sign in</html>"), "a web page"),
        (GRPC, Reply(grpc_code="INVALID_ARGUMENT"), "answered INVALID_ARGUMENT"),
        (GRPC, Reply(grpc_code="UNAUTHENTICATED"), "UNAUTHENTICATED; check OTEL_EXPORTER_OTLP_HEADERS"),
        (GRPC, Reply(grpc_code="RESOURCE_EXHAUSTED", body=b"over quota"), "answered RESOURCE_EXHAUSTED"),
    ],
)
def test_a_rejected_batch_is_not_retried_and_is_left_for_the_next_export(receiver, export, protocol, reply, reason):
    variables = receiver.environ(protocol) | {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "15"}
    receiver.replies += [Reply(), reply]
    result = export(variables)
    assert (result.accepted, result.unsent, len(receiver.trace_requests)) == (SPANS - 15, 15, 3)
    assert reason in result.reason
    del receiver.requests[1]
    assert [export(variables).accepted for _ in range(2)] == [15, 0]
    assert len(receiver.spans) == SPANS
    assert once_each(receiver.spans)


@pytest.mark.parametrize("protocol", [HTTP, GRPC])
def test_a_partial_success_is_reported_and_never_sent_again(receiver, export, protocol):
    partial = {"rejected_spans": 3, "error_message": "too old for key s3cret-token\x1b[2J"}
    receiver.reply = Reply(body=ExportTraceServiceResponse(partial_success=partial).SerializeToString())
    variables = receiver.environ(protocol) | {"OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer s3cret-token"}
    result = export(variables)
    assert (result.accepted, result.unsent) == (SPANS - 3, 3)
    assert result.reason.endswith("kept only part of a batch (too old for key … [2J)")
    assert (export(variables).unsent, len(receiver.trace_requests)) == (0, 1)


@pytest.mark.parametrize(
    ("protocol", "too_large"),
    [(HTTP, Reply(413)), (GRPC, Reply(grpc_code="RESOURCE_EXHAUSTED", body=b"Received message larger than max"))],
)
def test_a_batch_that_is_too_large_is_split(receiver, export, protocol, too_large):
    receiver.reply = lambda request: too_large if count(request) > 6 else Reply()
    result = export(receiver.environ(protocol))
    assert (result.accepted, result.unsent, len(receiver.spans)) == (SPANS, 0, SPANS)
    assert [count(request) for request in receiver.trace_requests[:5]] == [SPANS, 20, 10, 5, 5]


def test_a_backend_that_finds_everything_too_large_does_not_get_a_request_for_each_span(receiver, export):
    receiver.reply = Reply(413)
    assert export(receiver.environ()).unsent == SPANS
    assert [count(request) for request in receiver.trace_requests] == [SPANS, 20, 10, 5, 2, 1, SPANS - 1]


@pytest.mark.slow
def test_huge_spans_stay_under_grpcs_limit_and_one_that_cannot_costs_only_itself(job, receiver):
    job.record(
        """
        for index in range(100):
            with profile("fat", {"text": "x" * 60_000}):
                pass
        with profile("giant") as span:
            for _ in range(100):
                span.add_event("event", {"text": "x" * 60_000})
        for index in range(1000):
            with profile("thin"):
                pass
        """
    )
    done = job.cli("export", env=receiver.environ(GRPC), status=1)
    assert "1 span still unsent" in done.stderr
    assert receiver.names == ["fat"] * 100 + ["thin"] * 1000
    assert len(receiver.trace_requests) < 20


@pytest.mark.parametrize("protocol", [HTTP, GRPC])
def test_a_request_that_times_out_is_sent_again(receiver, export, protocol):
    receiver.replies.append(Reply(delay=60))
    assert export(receiver.environ(protocol) | {"OTEL_EXPORTER_OTLP_TIMEOUT": "1000"}).accepted == SPANS
    assert len(receiver.trace_requests) >= 2


def test_a_replaced_exporter_leaves_what_was_rejected_before_it_for_a_later_export(receiver, recorded, setenv, export):
    variables = receiver.environ() | {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "10"}
    setenv(variables)
    (journal,) = (name for name in layout.journals(recorded) if name.startswith(layout.PROGRAM))
    receiver.replies.append(Reply(400))
    for batches in (range(2), itertools.count()):
        shipper = Shipper(journals(str(recorded), layout.PROGRAM)[0], destinations.for_spans(print))
        shipper.look()
        for _ in batches:
            if shipper.ship() is None:
                break
    assert not delivery.load_cursor(str(recorded), journal).complete
    assert (len(receiver.spans), export(variables).accepted) == (SPANS - 10, 10)
    assert once_each(receiver.spans)


def test_an_exporter_that_took_a_batch_does_not_get_it_again_when_another_is_retried(export, capsys):
    with Receiver() as receiver:
        receiver.replies.append(Reply(503))
        export(receiver.environ() | {"OTEL_TRACES_EXPORTER": "console, otlp"})
    assert (capsys.readouterr().out.count('"name": "task"'), len(receiver.spans)) == (1, SPANS)
