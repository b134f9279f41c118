"""As a TracerProvider: the backend gets what the SDK would have sent, and the recording has it too."""

import json
import os
import re
import sys
import time
from pathlib import Path

import pytest

from tests.components import location
from tests.jobs import named, tree
from tests.missing import need_module
from tests.receiver import Receiver, plain

OURS = {"OTEL_PYTHON_TRACER_PROVIDER": "instrument"}
API = "from opentelemetry import trace\ntracer = trace.get_tracer('library', '1.0')\n"
SDK = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), max_queue_size=1 << 20))
trace.set_tracer_provider(provider)
"""
BARE_SDK = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
trace.set_tracer_provider(TracerProvider())
"""
ENABLE = "import instrument.integrations.opentelemetry; instrument.integrations.opentelemetry.enable()\n"
RANDOM_CALLS = Path(__file__).with_name("random_calls.py").read_text("utf-8")


def received(receiver, identify):
    """Each span by its identity, with ids replaced by identities, and without what two runs cannot share."""
    found = [
        (group, span)
        for request in receiver.trace_requests
        for resource in request.message.resource_spans
        for group in resource.scope_spans
        for span in group.spans
    ]
    found.sort(key=lambda entry: entry[1].start_time_unix_nano)
    names = {span.span_id: identify(index, span) for index, (_, span) in enumerate(found)}
    assert len(set(names.values())) == len(found)
    traces = {span.trace_id: name for name, span in sorted((names[s.span_id], s) for _, s in found)}

    def given(moment):
        return moment if abs(moment / 1e9 - time.time()) > 3600 else "now"

    def attributes(holder):
        values = {key: repr(value) for key, value in plain(holder.attributes).items()}
        # The frames of the provider itself are in it.
        values["exception.stacktrace"] = values.get("exception.stacktrace", "").split("\\n")[-2:]
        return values, holder.dropped_attributes_count

    return {
        names[span.span_id]: {
            "name": span.name,
            "kind": span.kind,
            "parent": (names.get(span.parent_span_id, bool(span.parent_span_id)), span.flags >> 8),
            "trace": (traces[span.trace_id], span.trace_state),
            "times": (given(span.start_time_unix_nano), given(span.end_time_unix_nano)),
            "attributes": attributes(span),
            "events": [(event.name, given(event.time_unix_nano), attributes(event)) for event in span.events],
            "links": [(names.get(link.span_id), link.flags >> 8, attributes(link)) for link in span.links],
            "dropped": (span.dropped_events_count, span.dropped_links_count),
            "status": (span.status.code, span.status.message),
            "scope": (group.scope.name, group.scope.version, group.schema_url, plain(group.scope.attributes)),
        }
        for group, span in found
    }


def by_number(index, span):
    return plain(span.attributes)["n"]


def by_start(index, span):
    return index


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key in theirs:
        assert ours[key] == theirs[key], key


LIMITS = {
    "OTEL_SPAN_EVENT_COUNT_LIMIT": 1,
    "OTEL_SPAN_LINK_COUNT_LIMIT": 2,
    "OTEL_EVENT_ATTRIBUTE_COUNT_LIMIT": 0,
    "OTEL_LINK_ATTRIBUTE_COUNT_LIMIT": 0,
    "OTEL_TRACES_SAMPLER": "always_on",
}


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, LIMITS], ids=["defaults", "limits"])
def test_random_calls_of_the_api_send_what_the_sdk_sends(job, receiver, env):
    with Receiver() as official:
        job.run(SDK + RANDOM_CALLS, official.environ() | env)
    job.record(RANDOM_CALLS, receiver.environ() | OURS | env)
    theirs = received(official, by_number)
    assert len(theirs) > 500
    assert_same(received(receiver, by_number), theirs)
    rows, spans = json.loads(job.cli("report", "--json").stdout)["spans"], job.load().spans
    assert sum(row["count"] for row in rows) == len(spans)
    assert sum(row["total_time"] for row in rows) == pytest.approx(sum(span.duration for span in spans))


@pytest.mark.slow
def test_the_programs_own_provider_sends_each_span_once_and_the_recording_has_the_same(job, receiver):
    job.record(SDK + ENABLE + ENABLE + RANDOM_CALLS, receiver.environ())
    with Receiver() as again:
        job.cli("export", "--all", env=again.environ())
    assert_same(received(again, by_number), received(receiver, by_number))


MIXED = """
with monitored("task"), tracer.start_as_current_span("request"), profile("parse"):
    with tracer.start_as_current_span("query", kind=trace.SpanKind.CLIENT, attributes={"db": "orders"}):
        pass
    with tracer.start_as_current_span("stuck", kind=trace.SpanKind.CLIENT, attributes={"db": "users"}):
        instrument.flush()
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
@pytest.mark.parametrize("setup", [ENABLE, SDK + ENABLE], ids=["ours", "the SDK's"])
def test_spans_of_both_kinds_nest_and_survive_a_kill(job, receiver, setup):
    job.run(setup + API + MIXED, receiver.environ(), status=-9)
    job.wait_until_quiet()
    inner = {"query": {}, "stuck (killed)": {}}
    assert tree(job.load()) == {"task (killed)": {"request (killed)": {"parse (killed)": inner}}}
    assert len(job.load().spans) == 5
    assert receiver.names == ["parse", "query", "request", "stuck", "task"]
    sent = {span.name: span for span in receiver.spans}
    assert (sent["stuck"].kind, sent["stuck"].scope, sent["stuck"].attributes["db"]) == (3, "library", "users")
    assert sent["parse"].scope == "instrument" and sent["parse"].parent_span_id == sent["request"].span_id


def test_our_own_spans_stay_on_the_fast_path(job):
    code = """
with profile("root") as root, tracer.start_as_current_span("theirs", attributes={"a": 1}) as theirs:
    with profile("child") as child:
        assert (root.details, theirs.details, child.details) == (None, None, None)
"""
    assert tree(job.record(API + code, OURS)) == {"root": {"theirs": {"child": {}}}}


def test_the_global_provider_is_not_set_unasked(job):
    code = """
import instrument.integrations.opentelemetry
with profile("ours"), tracer.start_as_current_span("theirs"):
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
"""
    assert tree(job.record(API + code)) == {"ours": {}}


def test_a_provider_that_takes_no_processor_is_an_error_and_so_is_a_processor_for_ours(job):
    done = job.run(API + "trace.set_tracer_provider(trace.NoOpTracerProvider())\n" + ENABLE, status=1)
    assert "already a NoOpTracerProvider" in done.stderr
    done = job.run(API + "trace.get_tracer_provider().add_span_processor(object())", OURS)
    assert "runs no processors" in done.stderr


def test_while_recording_is_off_the_callers_trace_passes_through(job):
    code = """
caller = trace.NonRecordingSpan(trace.SpanContext(1, 2, True))
with trace.use_span(caller), tracer.start_as_current_span("a") as span, tracer.start_span("b") as other:
    assert span.get_span_context() == other.get_span_context() == caller.get_span_context()
"""
    job.run(API + code, OURS | {"OTEL_SDK_DISABLED": "true"})
    assert not job.dir.exists()


def test_what_instrumentations_read_from_an_sdk_span_can_be_read(job):
    code = """
with tracer.start_as_current_span("parent") as parent:
    span = tracer.start_span("a", kind=trace.SpanKind.SERVER, attributes={"x": 1, "none": None}, start_time=5)
span.set_attributes({"y": "é", "none": None})
span.update_name("b")
span.set_status(trace.StatusCode.ERROR, "why")
assert (span.name, span.kind, span.start_time) == ("b", trace.SpanKind.SERVER, 5)
assert (span.attributes, span.status.description) == ({"x": 1, "y": "é"}, "why")
assert (span.parent, parent.parent, span.instrumentation_scope.version) == (parent.context, None, "1.0")
assert span.resource.attributes["service.name"] == "shop"
span.record_exception(KeyError())
span.end(7)
"""
    span = named(job.record(API + code, OURS | {"OTEL_SERVICE_NAME": "shop"}), "b")
    assert (span.start_time, span.end_time, span.error_type) == (5, 7, "KeyError")


READS = """
import gc, json, weakref
target = trace.SpanContext(1, 2, True, trace.TraceFlags(1), trace.TraceState([("vendor", "1")]))
span = tracer.start_span("a", attributes={"x": 1}, links=[trace.Link(target, {"why": "batch"})], start_time=10**9)
span.add_event("retry", {"n": 2}, 2 * 10**9)
span.token, span.note = "theirs", "kept"
notes = weakref.WeakKeyDictionary({span: "weak"})
assert span.end_time is None and isinstance(span, trace.Span)
span.end(3 * 10**9)
span.end(4 * 10**9)
(event,), (link,) = span.events, span.links
print(span.end_time, event.name, event.timestamp, dict(event.attributes), link.context, dict(link.attributes))
print(span.token, span.note, notes[span], span.dropped_events, dict(span._attributes))
print({key: value for key, value in json.loads(span.to_json()).items() if key not in ("context", "resource")})
span.itself = span
del span
gc.collect()
assert not notes
with profile("ours", {"y": 2}):
    current = trace.get_current_span()
    current.add_event("seen")
    current.note = weakref.ref(current)
    print(current.name, dict(current.attributes), current.end_time, current.kind, current.events[0].name)
"""


@pytest.mark.slow
def test_a_span_has_the_sdks_members_takes_new_ones_and_can_be_held_weakly(job):
    theirs = job.run(BARE_SDK + API + READS).stdout
    assert job.run(API + READS, OURS).stdout == theirs and "retry" in theirs


@pytest.mark.parametrize("setup", [ENABLE, BARE_SDK + ENABLE], ids=["ours", "the SDK's"])
def test_an_enum_that_is_a_number_or_text_is_that_on_another_librarys_span(job, setup):
    code = """
import enum, http
Verb = enum.Enum("Verb", {"READ": "get"}, type=str)
given = {"status": http.HTTPStatus.NOT_FOUND, "verbs": [Verb.READ]}
with profile("ours", given), tracer.start_as_current_span(Verb.READ, attributes=given) as span:
    span.set_attribute("late", http.HTTPStatus.OK)
    span.add_event("reply", given)
"""
    recording = job.record(setup + API + code)
    theirs, values = named(recording, "get"), {"status": 404, "verbs": ("get",)}
    assert (theirs.attributes, theirs.events[0].attributes) == (values | {"late": 200}, values)
    assert named(recording, "ours").attributes == {"status": "NOT_FOUND", "verbs": ("READ",)}


@pytest.mark.parametrize("flags", ["00", "01", "02", "03"])
def test_the_flags_of_a_traceparent_are_passed_on(job, flags):
    code = """
import pickle
from opentelemetry import propagate
def show():
    propagate.inject(headers := {})
    print(headers["traceparent"][-2:], instrument.environ()["TRACEPARENT"][-2:])
@profile("step")
def step():
    show()
with profile("root"), monitored("task"), profile("slow path", {"none": None}), tracer.start_as_current_span("library"):
    show()
    pickle.loads(pickle.dumps(instrument.bind(step)))()
caller = propagate.extract({"traceparent": os.environ["TRACEPARENT"]})
with tracer.start_as_current_span("request", caller, trace.SpanKind.SERVER), profile("inside"):
    show()
"""
    done = job.run(API + code, OURS | {"TRACEPARENT": f"00-{'a' * 32}-{'b' * 16}-{flags}"})
    assert done.stdout.split() == [flags] * 6


@pytest.mark.slow
def test_the_programs_force_flush_reaches_the_processors_after_ours(job, receiver):
    setup = SDK.replace("provider.add_span", f"trace.set_tracer_provider(provider)\n{ENABLE}provider.add_span")
    code = """
tracer.start_span("late").end()
assert provider.force_flush() is True
os._exit(0)
"""
    job.run(setup + API + code, receiver.environ() | {"OTEL_BSP_SCHEDULE_DELAY": 600_000})
    assert receiver.names == ["late"]


def test_a_link_keeps_its_flags_and_trace_state(job, receiver):
    code = """
target = trace.SpanContext(1, 2, True, trace.TraceFlags(3), trace.TraceState([("vendor", "1")]))
tracer.start_span("a", links=[trace.Link(target, {"why": "batch"})]).end()
"""
    job.record(API + code, OURS | receiver.environ())
    (link,) = receiver.spans[0].links
    assert (link.flags, link.trace_state, plain(link.attributes)) == (0x303, "vendor=1", {"why": "batch"})


@pytest.mark.slow
def test_under_run_a_librarys_span_is_the_commands_child_and_each_request_is_a_trace(job):
    code = """
for kind in ("CLIENT", "SERVER", "SERVER"):
    with tracer.start_as_current_span(kind, kind=trace.SpanKind[kind]):
        pass
"""
    job.cli("run", job.script(API + code), env=OURS)
    command, client, *requests = job.load().spans
    assert client.parent_id == command.span_id
    assert len({span.trace_id for span in (command, *requests)}) == 3


@pytest.mark.slow
def test_a_sampler_of_another_package_decides_what_is_exported(job, receiver):
    sampler = """
    from opentelemetry.sdk.trace.sampling import Decision, SamplingResult
    class Skip:
        def __init__(self, name):
            self.name = name
        def should_sample(self, context, trace_id, name, *more):
            return SamplingResult(Decision.DROP if name == self.name else Decision.RECORD_AND_SAMPLE, {"rate": 1})
    """
    job.script(sampler, "skip.py", prelude=False)
    (installed := job.folder / "skip-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: skip\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[opentelemetry_traces_sampler]\nskip = skip:Skip\n")
    env = OURS | receiver.environ() | {"OTEL_TRACES_SAMPLER": "skip", "OTEL_TRACES_SAMPLER_ARG": "health"}
    job.run(API + "for name in ('health', 'order'):\n    with tracer.start_as_current_span(name): pass", env)
    assert [(span.name, span.attributes) for span in receiver.spans] == [("order", {"rate": 1})]
    assert list(tree(job.load())) == ["health", "order"]


def test_spans_that_a_library_drops_without_ending_do_not_pile_up(job):
    code = """
kept = tracer.start_span("kept")
for _ in range(7000):
    tracer.start_span("dropped")
assert len(kept.recorder.open) < 2100 and kept.is_recording()
kept.end()
"""
    spans = job.record(API + code, OURS).spans
    assert sum("instrument.unfinished" in span.attributes for span in spans) == len(spans) - 1 == 7000


@pytest.mark.slow
def test_nor_do_those_that_it_drops_under_the_sdk(job):
    code = """
kept = tracer.start_span("kept")
for _ in range(2500):
    tracer.start_span("dropped")
assert sum("instrument.unfinished" in span.attributes and not span.duration for span in instrument.load().spans) >= 2000
kept.end()
"""
    assert named(job.record(BARE_SDK + ENABLE + API + code), "kept").duration > 0


SHOP = """
import concurrent.futures, socket, sqlite3, sys, threading, time
import fastapi, requests, uvicorn

app = fastapi.FastAPI()

@app.get("/orders/{number}")
def order(number: int):
    cursor = sqlite3.connect(":memory:").cursor()
    return cursor.execute("select ?" if number else "select * from missing", (number,)[:number]).fetchall()

listener = socket.create_server(("127.0.0.1", 0))
server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
serving = threading.Thread(target=server.run, args=([listener],))
serving.start()
print(port := listener.getsockname()[1])
for path in ("orders/1", "orders/0", "nowhere"):
    requests.get(f"http://127.0.0.1:{port}/{path}")
server.should_exit = True
serving.join()
"""


def instrumented(job, script, env):
    """Run an unedited program under the official launcher."""
    official = location.need("instrumentations")
    path = {"PYTHONPATH": official, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env = path | {"OTEL_METRICS_EXPORTER": "none", "OTEL_LOGS_EXPORTER": "none"} | env
    done = job.command([sys.executable, official / "bin/opentelemetry-instrument", sys.executable, script], env)
    assert [line for line in done.stderr.splitlines() if "OTEL_PYTHON_CONFIGURATOR" not in line] == []
    return done.stdout.strip()


NO_DISTRO = {"OTEL_PYTHON_CONFIGURATOR": "none", "OTEL_PYTHON_DISTRO": "none"}


@pytest.mark.component
def test_the_official_instrumentations_send_the_same_under_our_provider_as_under_the_sdk(job):
    need_module("fastapi")
    script = job.script(SHOP, prelude=False)

    def spans(env):
        with Receiver() as receiver:
            port = instrumented(job, script, receiver.environ() | env)
            job.wait_until_quiet()
        found = received(receiver, by_start)
        for span in found.values():
            span["attributes"][0].pop("net.peer.port", None)
            span["attributes"][0].pop("client.port", None)
        senders = {span.resource["telemetry.sdk.name"] for span in receiver.spans}
        return senders, json.loads(json.dumps(found).replace(port, "PORT"))

    senders, theirs = spans({})
    assert senders == {"opentelemetry"} and not job.dir.exists()
    scopes = {span["scope"][0].rpartition(".")[2] for span in theirs.values()}
    assert scopes == {"requests", "fastapi", "sqlite3"} and any(span["events"] for span in theirs.values())

    # With a distro the provider is the SDK's, and we only record.
    for env, sender in ((OURS | NO_DISTRO, "instrument"), (OURS, "opentelemetry")):
        senders, ours = spans(env)
        assert senders == {sender}
        assert_same(ours, theirs)
        assert len(job.load().spans) == len(theirs)
        assert job.report()["GET/GET /orders/{number}/select"]["errors"] == 1


@pytest.mark.component
def test_the_official_threading_instrumentation_carries_our_span_into_a_pool(job):
    code = """
    from concurrent.futures import ThreadPoolExecutor
    with monitored("job"), ThreadPoolExecutor(2) as pool:
        list(pool.map(profile("item")(abs), range(4)))
    """
    instrumented(job, job.script(code), OURS | NO_DISTRO)
    assert tree(job.load()) == {"job": {"item": {}}}


@pytest.mark.component
@pytest.mark.soak
@pytest.mark.parametrize("maker", ["traceloop", "openinference"])
def test_langchains_instrumentations_send_the_same_under_our_provider_as_under_the_sdk(job, maker):
    calls = Path(__file__).with_name("langchain_calls.py").read_text("utf-8")
    quiet = {"PYTHONPATH": location.need("langchain"), "LANGSMITH_TRACING": "false", "OTEL_METRICS_EXPORTER": "none"}

    def spans(setup):
        with Receiver() as receiver:
            # On one line, since an error's description has line numbers.
            script = job.script(f"exec({setup!r})\n{calls}", "chains.py", prelude=False)
            done = job.command([sys.executable, script, maker], receiver.environ() | quiet)
            job.wait_until_quiet()
        # Each run of a chain draws ids of its own.
        text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "ID", json.dumps(received(receiver, by_start)))
        return json.loads(text), done.stderr

    (theirs, their_log), (ours, our_log) = spans(SDK), spans(ENABLE)
    assert len(theirs) > 15 and any(span["status"][0] == 2 for span in theirs.values())
    assert_same(ours, theirs)
    assert our_log == their_log
    recorded = job.load().spans
    assert len(recorded) == len(theirs) and not any(span.killed for span in recorded)
