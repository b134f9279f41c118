"""Samples and tasks as metrics."""

import time

import psutil
import pytest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE as CUMULATIVE
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_DELTA as DELTA

from instrument._export.metrics import points
from instrument._export.metrics.samples import SampleQueue
from instrument._export.metrics.tasks import MAX_NAMES
from instrument._journal.model import Process, Reading, Sample
from tests.components.deadline import wait_until
from tests.export.conftest import SPANS, warnings
from tests.jobs import MiB
from tests.receiver import ClosedPort, Reply

TEMPORALITY = "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE"
SECOND = 10**9


def kinds(receiver):
    def kind(metric):
        return metric.WhichOneof("data") + " monotonic" * metric.sum.is_monotonic

    return {metric.name: (kind(metric), metric.unit) for metric in receiver.metrics}


@pytest.mark.slow
@pytest.mark.parametrize("temporality", ["cumulative", "delta"])
def test_a_running_task_shows_before_it_ends_and_the_final_values_are_there_at_exit(job, receiver, temporality):
    program = job.start(
        """
        with instrument.ResourceMonitor():
            for _ in range(3):
                with monitored("short"):
                    burn(0.02)
            with monitored("long"):
                held = hold(100)
                burn(0.2)
                input()
                with monitored("short"):
                    burn(0.1)
        """,
        receiver.environ() | {"OTEL_METRIC_EXPORT_INTERVAL": "200", TEMPORALITY: temporality},
    )

    def running():
        return [point.value for point in receiver.points("instrument.task.running", instrument_task_name="long")]

    def memory():
        return [point.value for point in receiver.points("process.memory.usage")]

    wait_until(lambda: running()[-3:] == [1] * 3 and max(memory(), default=0) > 100 * MiB, "the running task")
    wait_until(lambda: {"system.cpu.utilization", "process.memory.virtual"} <= kinds(receiver).keys(), "the host")
    assert "long" not in receiver.names
    assert program.communicate("\n")[1] == ""
    assert running()[-1] == 0

    def total(found, field):
        values = [getattr(point, field) for point in found]
        return sum(values) if temporality == "delta" else values[-1]

    recording = job.load()
    for metric, field in (("duration", "wall_time"), ("cpu_time", "cpu_time"), ("peak_memory", "peak_memory")):
        found = receiver.points(f"instrument.task.{metric}", instrument_task_name="short")
        truth = [getattr(task.usage, field) for task in recording.tasks if task.name == "short"]
        assert (total(found, "count"), total(found, "sum")) == (4, pytest.approx(sum(truth)))
        assert max(point.max for point in found) == max(truth)
        assert all(point.attributes == {"instrument.task.name": "short"} for point in found)
    user = receiver.points("process.cpu.time", cpu_mode="user")
    last = recording.samples(recording.task("long"))[-1]
    assert (
        last.cpu_user - 1e-6
        <= total(user, "value")
        <= max(last.cpu_user, *(s.cpu_user for s in recording.samples())) + 1e-6
    )
    assert [point.start_time_unix_nano for point in user[1:]] == [
        point.time_unix_nano if temporality == "delta" else point.start_time_unix_nano for point in user[:-1]
    ]
    assert {point.resource["process.pid"] for point in user} == {program.pid}
    sums = {metric.name: metric.sum.aggregation_temporality for metric in receiver.metrics}
    assert sums["process.cpu.time"] == (DELTA if temporality == "delta" else CUMULATIVE)
    assert sums["process.memory.usage"] == sums["instrument.task.running"] == CUMULATIVE
    assert kinds(receiver).items() >= {
        ("process.cpu.time", ("sum monotonic", "s")),
        ("process.cpu.utilization", ("gauge", "1")),
        ("process.memory.usage", ("sum", "By")),
        ("process.thread.count", ("sum", "{thread}")),
        ("system.cpu.time", ("sum monotonic", "s")),
        ("system.memory.usage", ("sum", "By")),
        ("instrument.task.peak_memory", ("histogram", "By")),
    }
    limit = receiver.points("system.memory.limit")[-1]
    assert (limit.value, "process.pid" in limit.resource) == (psutil.virtual_memory().total, False)


@pytest.mark.slow
def test_names_are_bounded_and_no_task_is_missed_among_many_plain_spans(job, receiver):
    job.record(
        """
        for index in range(600):
            with monitored(f"task {index}"):
                for _ in range(30_000 * (index % 300 == 7)):
                    with profile("step"):
                        pass
        assert instrument.flush(60)  # Reading all of this can take longer than an exit waits.
        """,
        {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"{receiver.endpoint}/v1/metrics"},
    )
    counts = {tuple(point.attributes.items()): point.count for point in receiver.points("instrument.task.duration")}
    assert (len(counts), sum(counts.values()), receiver.trace_requests) == (MAX_NAMES + 1, 600, [])
    assert counts[(("otel.metric.overflow", True),)] == 600 - MAX_NAMES


@pytest.mark.slow
@pytest.mark.parametrize(
    ("protocol", "reply"), [("http/protobuf", Reply(404)), ("grpc", Reply(grpc_code="UNIMPLEMENTED"))]
)
def test_a_backend_that_takes_only_traces_is_asked_once_and_causes_no_warning(job, receiver, protocol, reply):
    receiver.metrics_reply = reply
    done = job.run(
        """
        for _ in range(3):
            with monitored("task"):
                pass
            print(instrument.flush())
        """,
        receiver.environ(protocol) | {"OTEL_METRIC_EXPORT_INTERVAL": "50"},
    )
    assert (done.stdout, done.stderr, receiver.names) == ("True\n" * 3, "", ["task"] * 3)
    assert [request.signal for request in receiver.requests].count("metrics") == 1


@pytest.mark.slow
def test_metrics_that_hang_hold_up_no_span(job, receiver):
    receiver.metrics_reply = Reply(delay=600)
    variables = {"OTEL_METRIC_EXPORT_INTERVAL": "50", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
    program = job.start(
        'with monitored("first"): pass\ninput()\nmark("second")\ninput()', receiver.environ() | variables
    )
    wait_until(lambda: any(request.signal == "metrics" for request in receiver.requests), "a request for metrics")
    print(file=program.stdin, flush=True)
    wait_until(lambda: receiver.names == ["first", "second"], "the spans")
    began = time.monotonic()
    assert program.communicate("\n")[1] == ""
    assert time.monotonic() - began < 3 + 1.5


@pytest.mark.slow
def test_metrics_that_were_asked_for_by_name_warn_and_are_sent_later_with_their_own_times(job, receiver):
    with ClosedPort() as down:
        apart = {"OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": f"http://127.0.0.1:{down.port}"}
        done = job.run(
            """
            with monitored("task", interval="10ms"):
                wait_for(lambda: len(instrument.load().samples()) > 30)
            print(instrument.flush())
            """,
            receiver.environ() | apart,
        )
        job.wait_until_quiet()
    (warning,) = warnings(done)
    assert (done.stdout, receiver.names) == ("False\n", ["task"])
    assert "not all metrics were exported: cannot reach" in warning
    variables = receiver.environ() | {"OTEL_METRIC_EXPORT_INTERVAL": "100"}
    assert job.cli("export", env=variables).stderr.startswith("Sent 0 spans and ")
    samples = {sample.time: sample.memory for sample in job.load().samples()}
    curve = receiver.points("process.memory.usage")[:-1]
    assert 3 <= len(curve) < len(samples)
    assert all(samples[point.time_unix_nano] == point.value for point in curve)
    assert job.cli("export", env=variables).stderr == "Nothing left to send.\n"


def test_the_exporter_variable_turns_metrics_off_and_a_scraped_one_is_refused(receiver, export):
    assert export(receiver.environ() | {"OTEL_METRICS_EXPORTER": "none"}).accepted == SPANS
    assert {request.signal for request in receiver.requests} == {"traces"}
    assert "'prometheus' is" in export({"OTEL_METRICS_EXPORTER": "prometheus"}).metrics_problem


def taken(items, process=None):
    curve = SampleQueue()
    for item in items:
        curve.add(item, 1.0)
    return list(curve.take(process or Process("p")))


def test_gpu_readings_go_out_under_the_names_that_watch_uses(setenv):
    setenv({TEMPORALITY: "delta"})
    device = {"uuid": "GPU-1", "index": 2, "name": "H100", "utilization": 0.5, "memory_used": 7, "power": "bad"}
    found = taken(Reading("gpu", "host", n * SECOND, device | {"energy": 100.0 + 30 * n}) for n in (1, 2))
    named = {"hw.id": "GPU-1", "hw.name": "gpu2", "hw.type": "gpu", "hw.model": "H100"}
    assert [(metric.name, datum.attributes, datum.value) for metric, datum in found if datum.time == 2 * SECOND] == [
        ("hw.gpu.utilization", named | {"hw.gpu.task": "general"}, 0.5),
        ("hw.gpu.memory.usage", named, 7),
        ("hw.energy", named, 30.0),
    ]
    assert sum(metric.name == "hw.energy" for metric, _ in found) == 1


def test_utilization_is_of_the_cpus_available_and_a_counter_never_goes_back():
    process = Process("p", start_time=SECOND, cpu_count=64, cpu_affinity=8, cpu_quota=4.0)
    found = taken((Sample("p", n * SECOND, cpu_user=cpu) for n, cpu in ((2, 1.0), (3, 3.0), (4, 2.5))), process)
    assert [datum.value for metric, datum in found if metric is points.PROCESS_CPU_TIME] == [1, 3, 3]
    assert [datum.value for metric, datum in found if metric is points.PROCESS_CPU_UTILIZATION] == [0.25, 0.5, 0]
    assert len(found) == 6


@pytest.mark.parametrize(
    ("recorded", "states"),
    [
        ({"memory_free": 10, "memory_buffers": 5}, {"used": 40, "free": 10, "buffers": 5, "cached": 45}),
        ({"memory_free": 62, "memory_buffers": 5}, {"used": 40, "free": 60, "buffers": 0, "cached": 0}),
        ({}, {"used": 40}),
    ],
)
def test_available_memory_is_not_called_free(recorded, states):
    found = taken([Reading("host", "host", SECOND, {"memory_used": 40, "memory_available": 60} | recorded)])
    assert {datum.attributes["system.memory.state"]: datum.value for _, datum in found} == states


def test_nice_and_interrupts_are_cpu_modes_of_their_own():
    values = {"cpu_user": 5, "cpu_nice": 1, "cpu_system": 3, "cpu_interrupt": 1, "cpu_idle": 2}
    found = taken(Reading("host", "host", n * SECOND, {key: n * v for key, v in values.items()}) for n in (1, 2))
    shares = {d.attributes["cpu.mode"]: d.value for metric, d in found if metric is points.HOST_CPU_UTILIZATION}
    assert shares == {"user": 0.4, "nice": 0.1, "system": 0.2, "interrupt": 0.1, "idle": 0.2}
