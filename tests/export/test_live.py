"""Export from a running program, to a backend that is up."""

import json
import re
import textwrap

import pytest

from tests.components.deadline import wait_until
from tests.export.conftest import once_each
from tests.receiver import Reply

pytestmark = pytest.mark.slow

OWN_PROVIDER = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
provider = TracerProvider(resource=Resource.create({"service.name": "own"}))
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), schedule_delay_millis=600_000))
trace.set_tracer_provider(provider)
"""


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_at_exit_the_backend_has_every_span_each_under_its_own_process(job, receiver, protocol):
    variables = {"OTEL_SERVICE_NAME": "indexer", "OTEL_RESOURCE_ATTRIBUTES": "team=a%20b,service.name=overridden"}
    done = job.run(
        """
        import multiprocessing

        def work(index):
            with profile("work"):
                pass

        with monitored("main") as task:
            if not os.fork():
                with profile("forked"):
                    pass
                os._exit(0)
            os.wait()
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.map(instrument.bind(work), range(20))
            if not os.fork():
                with profile("killed"):
                    os.kill(os.getpid(), signal.SIGKILL)
            os.wait()
            try:
                with profile("failed"):
                    raise KeyError("why")
            except KeyError:
                pass
            for _ in range(10_000):
                with profile("step"):
                    pass
        """,
        receiver.environ(protocol) | variables,
    )
    spans, recording = receiver.spans, job.load()
    assert done.stderr == ""
    assert len(spans) == len(recording.spans) == 10_024
    assert {(int.from_bytes(s.span_id, "big"), s.resource["process.pid"]) for s in spans} == {
        (span.span_id, span.process.pid) for span in recording.spans
    }
    named = {span.name: span for span in spans}
    main = named["main"]
    assert {(s.trace_id, s.parent_span_id) for s in spans if s is not main} == {(main.trace_id, main.span_id)}
    assert {(span.resource["service.name"], span.resource["team"]) for span in spans} == {("indexer", "a b")}
    assert len({span.resource["service.instance.id"] for span in spans}) == len(recording.processes)
    assert main.attributes["instrument.task.cpu_time"] == recording.task("main").usage.cpu_time
    assert [(named[name].status.code, named[name].attributes["error.type"]) for name in ("killed", "failed")] == [
        (2, "killed"),
        (2, "KeyError"),
    ]
    job.wait_until_quiet()
    assert job.cli("export", env=receiver.environ(protocol)).stderr == "Nothing left to send.\n"


POOL = """
import multiprocessing

def work(index):
    with profile("work"):
        pass

if __name__ == "__main__":
    pool = multiprocessing.get_context("{method}").Pool(2)
    pool.map(work, range(6))
    {then}
"""


@pytest.mark.parametrize(
    ("method", "then", "more"),
    [("fork", "pool.terminate()", []), ("spawn", "pass", []), ("fork", 'mark("late")', ["late"])],
)
def test_a_parent_that_did_not_start_the_run_waits_for_its_workers_spans(job, receiver, method, then, more):
    job.record(POOL.format(method=method, then=then), receiver.environ() | {"OTEL_BSP_SCHEDULE_DELAY": "600000"})
    assert receiver.names == more + ["work"] * 6


def test_spans_go_out_as_they_end_and_flush_says_whether_they_all_have(job, receiver):
    program = job.start(
        """
        mark("unasked")
        input()
        for name in ("flushed", "slow", "rejected"):
            mark(name)
            print(instrument.flush(0.2 if name == "slow" else 60), flush=True)
            input()
        """,
        receiver.environ() | {"OTEL_BSP_SCHEDULE_DELAY": "100"},
    )

    def step(reply):
        receiver.reply = reply
        print(file=program.stdin, flush=True)
        return program.stdout.readline().strip()

    wait_until(lambda: receiver.names == ["unasked"], "the first span")
    assert (step(Reply()), receiver.names) == ("True", ["flushed", "unasked"])
    assert step(Reply(delay=2)) == "False"
    wait_until(lambda: "slow" in receiver.names, "the slow request")
    assert step(Reply(400)) == "False"
    assert len(program.communicate("\n")[1].splitlines()) == 1


def test_the_sampler_variable_decides_what_is_exported_and_everything_is_recorded(job, receiver):
    variables = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.25"}
    recording = job.record(
        """
        for _ in range(200):
            with monitored("root"), profile("child"):
                pass
        """,
        receiver.environ() | variables,
    )
    kept = {span.span_id for span in recording.spans if span.trace_id % 2**64 < 2**62}
    assert len(recording.spans) == 400 > len(kept) > 0
    assert {int.from_bytes(span.span_id, "big") for span in receiver.spans} == kept
    assert receiver.points("instrument.task.duration")[-1].count == 200


def test_with_its_own_provider_we_send_only_killed_spans_and_metrics_until_asked_for_all(job, receiver):
    code = """
    with monitored("outer"):
        with monitored("sent"):
            pass
        assert instrument.flush(60)
        with profile("queued"):
            pass
        os.kill(os.getpid(), signal.SIGKILL)
    """
    job.run(OWN_PROVIDER + textwrap.dedent(code), receiver.environ(), status=-9)
    job.wait_until_quiet()
    sent, outer = receiver.spans
    assert (sent.name, outer.name, outer.attributes["error.type"]) == ("sent", "outer", "killed")
    assert (sent.parent_span_id, outer.resource["service.name"]) == (outer.span_id, "own")
    duration = receiver.points("instrument.task.duration", instrument_task_name="sent")[-1]
    assert (duration.count, duration.resource["service.name"]) == (1, "own")
    receiver.requests.clear()
    job.cli("export", "--all", env=receiver.environ())
    assert receiver.names == ["outer", "queued", "sent"]
    assert once_each(receiver.spans)


def test_console_output_is_printed_by_the_program(job):
    done = job.run(
        """
        with monitored("task", attributes={"rows": 3}):
            pass
        """,
        {"OTEL_TRACES_EXPORTER": "console", "OTEL_METRICS_EXPORTER": "console"},
    )
    printed = [json.loads(text) for text in re.findall(r"(?ms)^\{$.*?^\}$", done.stdout)]
    (span,) = (each for each in printed if "context" in each)
    assert (span["name"], span["attributes"]["rows"], done.stderr) == ("task", 3, "")
    assert '"instrument.task.duration"' in json.dumps([each for each in printed if "resource_metrics" in each])


def test_a_trace_with_a_random_id_is_sent_with_that_flag(job, receiver):
    job.record('with profile("step"): pass', receiver.environ() | {"TRACEPARENT": f"00-{7:032x}-{9:016x}-03"})
    assert [span.flags & 0xFF for span in receiver.spans] == [3]


def test_a_third_partys_exporters_are_found_by_their_entry_points(job):
    package = job.folder / "site" / "acme-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[opentelemetry_traces_exporter]\nacme = acme:Spans\n[opentelemetry_metrics_exporter]\nacme = acme:Metrics\n"
    )
    plugin = """
    import os
    from opentelemetry.sdk.metrics.export import ConsoleMetricExporter
    from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

    class Spans(SpanExporter):
        def __init__(self):
            self.file = open(os.environ["ACME"] + ".spans", "a")

        def export(self, spans):
            self.file.writelines(f"{span.name} {span.resource.attributes['service.name']}" for span in spans)
            return SpanExportResult.SUCCESS

        def force_flush(self, timeout_millis=30000):
            self.file.flush()

    class Metrics(ConsoleMetricExporter):
        def __init__(self):
            super().__init__(open(os.environ["ACME"] + ".metrics", "a"))
    """
    (package.parent / "acme.py").write_text(textwrap.dedent(plugin))
    variables = {"OTEL_TRACES_EXPORTER": "acme", "OTEL_METRICS_EXPORTER": "acme", "OTEL_SERVICE_NAME": "shop"}
    job.record(
        """
        sys.path.append("site")
        with monitored("task"):
            pass
        """,
        variables | {"ACME": job.folder / "out"},
    )
    assert (job.folder / "out.spans").read_text() == "task shop"
    assert "instrument.task.cpu_time" in (job.folder / "out.metrics").read_text()


def test_a_run_on_a_network_folder_is_exported_at_exit_like_any_other(job, receiver):
    code = """
    from instrument._kernel import mounts
    really = mounts.safe_to_map
    mounts.safe_to_map = lambda path: ".instrument" not in str(path) and really(path)
    """
    then = 'print(instrument.flush(), len(instrument.load(".instrument").spans)); pool.map(work, range(6))'
    done = job.run(
        textwrap.dedent(code) + POOL.format(method="fork", then=then),
        receiver.environ() | {"OTEL_BSP_SCHEDULE_DELAY": "600000"},
    )
    assert (done.stdout, done.stderr, receiver.names) == ("True 6\n", "", ["work"] * 12)


def test_a_subprocess_of_a_captured_block_exports_nothing(job, receiver):
    job.run(
        """
        from instrument.testing import capture
        with capture() as captured:
            code = "import instrument; instrument.mark('child'); assert instrument.flush(60)"
            subprocess.run([sys.executable, "-c", code], env=os.environ | instrument.environ(), check=True)
        assert [each.name for each in captured.marks] == ["child"]
        """,
        receiver.environ(),
    )
    assert not receiver.requests
