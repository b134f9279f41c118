"""The standard variables, against the official exporters and over real TLS."""

import contextlib
import shutil
import ssl
import subprocess

import pytest
from opentelemetry.sdk.trace import TracerProvider

from instrument._errors import InstrumentError
from tests.components.deadline import wait_until
from tests.export.conftest import SPANS
from tests.missing import missing, need_module
from tests.receiver import Receiver, Reply, need_grpc

PREFIX = "OTEL_EXPORTER_OTLP_"
HTTP_CASES = [
    {"ENDPOINT": "{}"},
    {"ENDPOINT": "{}/"},
    {"ENDPOINT": "{}/otlp/v1", "COMPRESSION": "gzip", "HEADERS": "Authorization=Basic%20YTpi,X-Key = a=b== "},
    {"ENDPOINT": "{}/unused", "TRACES_ENDPOINT": "{}/as/given?key=1", "TRACES_COMPRESSION": " Deflate "},
    {"TRACES_ENDPOINT": "{}", "HEADERS": "a=1,b=2", "TRACES_HEADERS": "b=3,", "COMPRESSION": "none"},
    {"ENDPOINT": "{}", "HEADERS": "authorization=Bearer a b,user-agent=mine", "TRACES_HEADERS": ""},
    {"ENDPOINT": "{}", "HEADERS": "key=not encoded %41,other=%2C", "COMPRESSION": "gzip", "TRACES_COMPRESSION": "none"},
]
GRPC_CASES = [
    {"ENDPOINT": "{}", "HEADERS": "Authorization=Basic%20YTpi,x-key=a=b", "COMPRESSION": "gzip"},
    {"TRACES_ENDPOINT": "{bare}", "INSECURE": "true", "HEADERS": "a=1", "TRACES_HEADERS": "b=2"},
]


@pytest.mark.parametrize(
    ("protocol", "case"), [*(("http/protobuf", case) for case in HTTP_CASES), *(("grpc", case) for case in GRPC_CASES)]
)
def test_the_variables_give_the_same_request_as_the_official_exporter(receiver, export, protocol, case):
    url = receiver.environ(protocol)[PREFIX + "ENDPOINT"]
    variables = {PREFIX + name: value.format(url, bare=url.removeprefix("http://")) for name, value in case.items()}
    assert export(variables | {PREFIX + "PROTOCOL": protocol}).accepted == SPANS
    if protocol == "grpc":
        need_module("opentelemetry.exporter.otlp.proto.grpc")
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    else:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    span = TracerProvider(shutdown_on_exit=False).get_tracer("official").start_span("span")
    span.end()
    official = OTLPSpanExporter()
    official.export([span])
    official.shutdown()

    def essentials(request):
        incidental = {"content-length", "accept", "accept-encoding", "connection"}
        incidental |= set() if "user-agent" in case.get("HEADERS", "") else {"user-agent"}
        return request.path, {name: value for name, value in request.headers.items() if name not in incidental}

    ours, theirs = receiver.trace_requests
    assert essentials(ours) == essentials(theirs)


def test_metrics_have_their_own_endpoint_headers_and_protocol(receiver, export):
    with Receiver() as other:
        metrics = {"ENDPOINT": other.environ("grpc")[PREFIX + "ENDPOINT"], "PROTOCOL": "grpc", "HEADERS": "key=metrics"}
        variables = {f"{PREFIX}METRICS_{name}": value for name, value in metrics.items()}
        export(receiver.environ() | variables | {PREFIX + "HEADERS": "key=general"})
    assert {(request.signal, request.headers["key"]) for request in receiver.requests} == {("traces", "general")}
    assert {(request.signal, request.headers["key"]) for request in other.requests} == {("metrics", "metrics")}


def test_limits_and_the_batch_size_apply(receiver, export):
    export(receiver.environ() | {"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "2", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "10"})
    task = receiver.spans[-1]
    assert (task.name, len(task.attributes), len(receiver.trace_requests)) == ("task", 2, 5)
    assert task.dropped_attributes_count > 5


@pytest.mark.parametrize("timeout", ["0.2", "200ms", "0.2s", ' "0.2 S" '])
def test_a_timeout_may_have_a_unit(receiver, export, monkeypatch, timeout):
    monkeypatch.setattr("instrument._export.manual._PATIENCE", 0)
    receiver.reply = Reply(delay=60)
    assert export(receiver.environ() | {PREFIX + "TIMEOUT": timeout}).reason.endswith("did not answer within 0.2 s")


@pytest.mark.slow
def test_the_delay_and_the_interval_may_have_a_unit(job, receiver):
    variables = {"OTEL_BSP_SCHEDULE_DELAY": "1h", "OTEL_METRIC_EXPORT_INTERVAL": "0.05s"}
    program = job.start(
        'with monitored("task"):\n    instrument.flush(60); mark("held"); print(flush=True); input()',
        receiver.environ() | variables,
    )
    program.stdout.readline()
    wait_until(lambda: len(receiver.points("instrument.task.running")) > 30, "metrics at a short interval")
    assert not receiver.spans
    assert program.communicate("\n")[1] == ""


def test_a_number_that_cannot_be_understood_is_named_and_the_spans_are_sent(job, receiver):
    names = [PREFIX + "TRACES_TIMEOUT", PREFIX + "COMPRESSION", "OTEL_BSP_SCHEDULE_DELAY", "OTEL_SPAN_LINK_COUNT_LIMIT"]
    names += ["OTEL_METRIC_EXPORT_INTERVAL", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE"]
    done = job.run('mark("sent")', receiver.environ() | dict.fromkeys(names, "plenty"))
    assert sorted(line.split("=")[0] for line in done.stderr.splitlines()) == [
        f"instrument: ignoring {name}" for name in sorted(names)
    ]
    assert receiver.names == ["sent"]


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({PREFIX + "ENDPOINT": "127.0.0.1:1/s3cret"}, "not a URL"),
        ({PREFIX + "ENDPOINT": "http://:/s3cret"}, "not a URL"),
        ({PREFIX + "ENDPOINT": "http://127.0.0.1:s3cret"}, "not a URL"),
        ({PREFIX + "PROTOCOL": "http/json"}, "PROTOCOL"),
        ({PREFIX + "HEADERS": "Bearer s3cret"}, "HEADERS"),
        ({PREFIX + "HEADERS": "key=s3cret%0Amore"}, "HEADERS"),
        ({PREFIX + "CERTIFICATE": "/no/such.pem"}, "/no/such.pem"),
        ({"OTEL_TRACES_EXPORTER": "zipkn"}, "'zipkn'"),
    ],
)
def test_a_bad_variable_is_named_without_its_secrets(receiver, export, variables, named):
    with pytest.raises(InstrumentError, match=named) as raised:
        export(receiver.environ() | variables)
    assert "s3cret" not in str(raised.value)
    assert not receiver.requests


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """An authority, and the certificates that it has signed for the server and a client."""
    if not shutil.which("openssl"):
        missing("openssl is not installed")
    folder = tmp_path_factory.mktemp("keys")

    def make(name, *extra):
        new = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-subj", f"/CN={name}"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run(["openssl", "req", "-x509", *new, *files, *extra], cwd=folder, check=True, capture_output=True)

    make("authority", "-addext", "keyUsage=keyCertSign")
    for name in ("server", "client"):
        leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
        make(name, "-CA", "authority.pem", "-CAkey", "authority.key", *leaf)
    return folder


@contextlib.contextmanager
def demanding_a_client_certificate(keys, protocol):
    if protocol == "grpc":
        grpc = need_grpc()
        key, certificate, authority = ((keys / n).read_bytes() for n in ("server.key", "server.pem", "authority.pem"))
        options = {"grpc_tls": grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)}
    else:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=keys / "authority.pem")
        context.load_cert_chain(keys / "server.pem", keys / "server.key")
        context.verify_mode = ssl.CERT_REQUIRED
        options = {"tls": context}
    with Receiver(**options) as receiver:
        yield receiver


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_tls_checks_the_server_and_presents_the_client(job, keys, export, monkeypatch, protocol):
    monkeypatch.setattr("instrument._export.manual._PATIENCE_IF_DOWN", 0)
    monkeypatch.setattr("instrument._export.manual._PATIENCE", 0)
    trust = {PREFIX + "CERTIFICATE": "authority.pem"}
    client = {PREFIX + "CLIENT_KEY": "client.key", PREFIX + "TRACES_CLIENT_CERTIFICATE": "client.pem"}
    shutil.copytree(keys, job.folder, dirs_exist_ok=True)
    monkeypatch.chdir(job.folder)
    with demanding_a_client_certificate(keys, protocol) as receiver:
        untrusted = export(receiver.environ(protocol) | client)
        assert untrusted.unsent == SPANS
        assert "CERTIFICATE" in untrusted.reason
        assert export(receiver.environ(protocol) | trust).unsent == SPANS
        assert not receiver.requests
        # The paths are relative to the program, whose exporter runs elsewhere.
        job.record('with profile("secure"): pass', receiver.environ(protocol) | trust | client)
        assert receiver.names == ["secure"]
