"""What the OTLP specification asks of a client: credentials, the backend's own words, limits and flags."""

import base64
import gzip
from importlib import metadata

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from instrument._export.otlp import endpoint
from tests.export.conftest import SPANS
from tests.jobs import MiB
from tests.receiver import Reply

HTTP, GRPC = "http/protobuf", "grpc"
PREFIX = "OTEL_EXPORTER_OTLP_"
WORDS = "tenant [bold]7[/bold] has no project"


def basic(login):
    return "Basic " + base64.b64encode(login).decode()


@pytest.mark.parametrize("entry", ["default", "machine 127.0.0.1"])
@pytest.mark.parametrize(
    ("headers", "login", "sent"),
    [("Authorization=Bearer mine", "", "Bearer mine"), ("", "a:b@", basic(b"a:b")), ("", "", basic(b"net:rc"))],
)
def test_netrc_is_used_only_where_the_user_gave_no_credentials(receiver, export, tmp_path, entry, headers, login, sent):
    (tmp_path / "netrc").write_text(f"{entry} login net password rc\n")
    receiver.replies.append(Reply(307, {"Location": "/moved/v1/traces"}, b"moved"))
    url = receiver.endpoint.replace("//", f"//{login}")
    export({PREFIX + "ENDPOINT": url, PREFIX + "HEADERS": headers, "NETRC": tmp_path / "netrc"})
    assert len(receiver.trace_requests) == 2
    assert {request.headers["authorization"] for request in receiver.requests} == {sent}


@pytest.mark.parametrize(
    ("protocol", "reply"),
    [
        (HTTP, Reply(400, {"Content-Type": "application/x-protobuf"}, Status(message=WORDS).SerializeToString())),
        (HTTP, Reply(403, {}, Status(code=7, message=WORDS).SerializeToString())),
        (HTTP, Reply(400, {"Content-Type": "application/json"}, b'{"code": 3, "message": "%s"}' % WORDS.encode())),
        (HTTP, Reply(422, {"Content-Type": "text/plain"}, WORDS.encode() + b"\n")),
        (HTTP, Reply(429, {"Retry-After": "600"}, WORDS.encode())),
        (GRPC, Reply(grpc_code="INVALID_ARGUMENT", body=WORDS.encode())),
    ],
)
def test_a_refusal_comes_with_the_backends_words(receiver, export, protocol, reply):
    receiver.reply = reply
    assert export(receiver.environ(protocol)).reason.endswith(f"(it said: {WORDS})")


def test_the_backends_words_are_plain_short_and_without_our_secrets(receiver, export):
    text = "no \x1b[2Jtenant 1 of 12 at /in/path-token/v1/traces for header-token\n" + "x" * 100_000
    receiver.reply = Reply(400, {"Content-Type": "text/plain"}, text.encode())
    url = receiver.endpoint + "/in/path-token"
    reason = export({PREFIX + "ENDPOINT": url, PREFIX + "HEADERS": "a=Bearer header-token,b=1"}).reason
    assert "no  [2Jtenant … of 12 at /in/…/v1/traces for … xxx" in reason
    assert reason.isprintable() and len(reason) < 600
    receiver.reply = Reply(400, {"Content-Type": "text/html"}, b"<html>Bad request</html>")
    assert export(receiver.environ()).reason.endswith("answered 400")


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [HTTP, GRPC])
def test_a_warning_with_nothing_rejected_is_shown_once_and_is_no_failure(job, receiver, protocol):
    receiver.reply = Reply(
        body=ExportTraceServiceResponse(partial_success={"error_message": WORDS}).SerializeToString()
    )
    live = job.run('mark("a"); print(instrument.flush(60)); mark("b")', receiver.environ(protocol))
    assert (live.stdout, live.stderr.count(WORDS), receiver.names) == ("True\n", 1, ["a", "b"])
    assert job.cli("export", "--all", env=receiver.environ(protocol)).stderr.count(WORDS) == 1


@pytest.mark.parametrize(
    ("protocol", "reply"),
    [
        (HTTP, Reply(body=bytes(5 * MiB))),
        (HTTP, Reply(503, {"Content-Encoding": "gzip"}, gzip.compress(bytes(5 * MiB), 1))),
        (GRPC, Reply(body=bytes(5 * MiB))),
    ],
)
def test_a_reply_over_4_mib_is_a_final_failure(receiver, export, protocol, reply):
    receiver.reply = reply
    result = export(receiver.environ(protocol))
    assert (result.unsent, len(receiver.trace_requests)) == (SPANS, 1)
    assert "more than 4 MiB" in result.reason


def test_spans_are_flagged_as_sampled_and_the_sdk_version_is_ours(receiver, export):
    export(receiver.environ())
    assert {span.flags for span in receiver.spans} == {0x101}
    versions = {each.resource["telemetry.sdk.version"] for each in receiver.spans + receiver.metrics}
    assert versions == {metadata.version("instrument-sdk")}


@pytest.mark.parametrize(
    ("url", "variable", "insecure"),
    [("http://h:1", "false", True), ("https://h:1", "true", False), ("h:1", "TRUE", True), ("h:1", "", False)],
)
def test_for_grpc_a_scheme_beats_the_insecure_variable(setenv, url, variable, insecure):
    setenv({PREFIX + "ENDPOINT": url, PREFIX + "PROTOCOL": GRPC, PREFIX + "INSECURE": variable})
    assert endpoint.from_environment("TRACES").insecure is insecure


def points_in(request):
    metrics = [m for group in request.message.resource_metrics for scope in group.scope_metrics for m in scope.metrics]
    return [(m.name, str(point)) for m in metrics for point in getattr(m, m.WhichOneof("data")).data_points]


@pytest.mark.parametrize(
    ("protocol", "too_large"),
    [(HTTP, Reply(413)), (GRPC, Reply(grpc_code="RESOURCE_EXHAUSTED", body=b"Received message larger than max"))],
)
def test_metrics_that_are_too_large_are_halved_and_each_point_arrives_once(receiver, export, protocol, too_large):
    whole = export(receiver.environ(protocol)).points
    receiver.requests.clear()
    busy = [Reply(503) if protocol == HTTP else Reply(grpc_code="UNAVAILABLE"), Reply()]
    receiver.metrics_reply = lambda request: too_large if len(points_in(request)) > 3 else (busy or [Reply()]).pop()
    assert export(receiver.environ(protocol), everything=True).points == whole > 6
    taken = [point for r in receiver.requests if r.signal == "metrics" and r.reply == Reply() for point in points_in(r)]
    assert len(taken) == len(set(taken)) == whole


def test_a_backend_that_finds_all_metrics_too_large_gets_few_requests(receiver, export):
    receiver.metrics_reply = Reply(413)
    assert export(receiver.environ()).points == 0
    assert len(receiver.requests) < 10
