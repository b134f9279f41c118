"""A backend that is down or unwell, and children of ours that are killed."""

import contextlib
import time
from pathlib import Path

import psutil
import pytest

from instrument._control import rendezvous
from tests.components.deadline import wait_until
from tests.export.conftest import once_each, warnings
from tests.jobs import MiB
from tests.receiver import ClosedPort, Reply

pytestmark = pytest.mark.slow

HTTP, GRPC = "http/protobuf", "grpc"
# The promise is 3 s. The rest is for a loaded machine to end the interpreter.
EXIT_BOUND = 3 + 1.5

STARTED = """
def exporter_has_started():
    from instrument._capture.session.current import current_recorder
    from instrument._control import progress
    return progress.read(current_recorder().control).started

for _ in range(50):
    with profile("step"):
        pass
wait_for(exporter_has_started)
mark("last")
print(time.monotonic())
"""


@pytest.mark.parametrize(
    ("protocol", "reply", "reason"),
    [
        (HTTP, None, "cannot reach 127.0.0.1"),
        (GRPC, None, "cannot reach 127.0.0.1"),
        (HTTP, Reply(delay=600), "has not answered"),
        (HTTP, Reply(503), "answered 503"),
        (HTTP, Reply(429, {"Retry-After": "600"}), "answered 429"),
        (HTTP, Reply(401), "51 spans were not exported"),
    ],
    ids=["down", "grpc down", "hanging", "503", "429", "401"],
)
def test_exit_is_prompt_with_one_warning_and_export_sends_the_rest(job, receiver, protocol, reply, reason):
    variables = receiver.environ(protocol) | {"OTEL_METRIC_EXPORT_INTERVAL": "100"}
    with ClosedPort() as down:
        receiver.reply = reply
        done = job.run(STARTED, variables if reply else down.environ(protocol))
        assert time.monotonic() - float(done.stdout) < EXIT_BOUND
        job.wait_until_quiet()
    (warning,) = warnings(done)
    assert reason in warning
    assert warning.endswith(f"instrument export {job.runs()[0]}")
    if reply and reply.status == 429:
        assert len(receiver.trace_requests) == 1
    receiver.reply = Reply()
    job.cli(*warning.split()[-2:], env=variables)
    assert len(receiver.spans) == 51
    assert once_each(receiver.spans)


def test_exit_waits_for_a_backend_that_is_slow_or_asks_for_a_short_pause(job, receiver):
    # The pause and a slow answer in a row would use up nearly all the time for which export may get nowhere.
    receiver.replies += [Reply(429, {"Retry-After": "1"}), Reply()]
    receiver.reply = Reply(delay=0.7)
    job.record(STARTED, receiver.environ() | {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "10", "INSTRUMENT_EXIT_TIMEOUT": "60"})
    assert len(receiver.spans) == 51
    assert receiver.trace_requests[1].time - receiver.trace_requests[0].time >= 1


def test_a_bad_variable_is_one_warning_and_the_program_goes_on(job, receiver):
    done = job.run('mark("a")', receiver.environ() | {"OTEL_EXPORTER_OTLP_HEADERS": "Bearer s3cret"})
    (warning,) = warnings(done)
    assert "OTEL_EXPORTER_OTLP_HEADERS is malformed" in warning
    assert "s3cret" not in warning


def test_a_killed_exporter_or_sampler_is_replaced_and_a_killed_task_arrives_with_its_usage(job, receiver):
    program = job.start(
        """
        with monitored("task"):
            held = hold(100)
            while name := input():
                with monitored(name):
                    pass
                print(instrument.flush(60), flush=True)
            wait_for(lambda: any((sample.memory or 0) > 100 * MiB for sample in instrument.load().samples()))
            os.kill(os.getpid(), signal.SIGKILL)
        """,
        receiver.environ() | {"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta"},
    )
    for name, victims in (("a", "_export"), ("b", "_sampler"), ("c", ""), ("d", None)):
        print(name, file=program.stdin, flush=True)
        assert (program.stdout.readline(), receiver.names[-1]) == ("True\n", name)
        for victim in job.our_processes(victims) if victims is not None else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
    program.communicate("\n")
    job.wait_until_quiet()
    assert receiver.names == ["a", "b", "c", "d", "task"]
    task = receiver.spans[-1]
    assert (task.status.code, task.attributes["error.type"]) == (2, "killed")
    assert task.attributes["instrument.task.peak_memory"] > 100 * MiB
    assert sum(point.count for point in receiver.points("instrument.task.duration")) == 5
    assert sum(point.count for point in receiver.points("instrument.task.duration", error_type="killed")) == 1
    assert receiver.points("instrument.task.running", instrument_task_name="task")[-1].value == 0


def test_spans_that_the_size_cap_took_during_an_outage_are_counted_in_the_warning(job, receiver):
    receiver.reply = Reply(503)
    program = job.start(
        """
        for _ in range(20_000):
            with profile("step"):
                pass
        print(flush=True)
        input()
        print(instrument.flush(60))
        """,
        receiver.environ() | {"INSTRUMENT_MAX_SIZE": "256KiB"},
    )
    program.stdout.readline()
    receiver.reply = Reply()
    printed, warning = program.communicate("\n")
    assert printed == "False\n"
    assert warning.startswith(f"instrument: {20_000 - len(receiver.spans):,} spans were not exported")
    assert "INSTRUMENT_MAX_SIZE" in warning


def test_tokens_reach_the_backend_and_no_file_command_line_or_message(job, receiver):
    token = "s3cret-" + job.folder.name
    receiver.reply = receiver.metrics_reply = Reply(401, body=token.encode())
    variables = {
        "OTEL_EXPORTER_OTLP_HEADERS": f"x-api-key={token}",
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint.replace("//", f"//user:{token}@") + f"/{token}",
    }
    program = job.start('with monitored("task"): pass\nprint(instrument.flush(60), flush=True); input()', variables)
    assert program.stdout.readline() == "False\n"
    assert {request.headers["x-api-key"] for request in receiver.requests} == {token}
    sampler = wait_until(lambda: job.our_processes("_sampler"), "the sampler")[0]
    control = Path(sampler.cmdline()[4])
    assert control.parent == Path(next(rendezvous.private_folders(memory_first=True)))
    seen = []
    for child in job.our_processes():
        with contextlib.suppress(psutil.NoSuchProcess):  # The one that notes the run's context is brief.
            seen.append(" ".join(child.cmdline()).encode())
    for path in (*job.dir.rglob("*"), *control.iterdir()):
        with contextlib.suppress(FileNotFoundError):
            seen.append(path.read_bytes() if path.is_file() else b"")
    messages = program.communicate("\n")[1] + job.cli("export", env=variables, status=1).stderr
    assert messages.count("answered 401") == 2
    assert {b"instrument._sampler", b"instrument._export"} <= {word for data in seen for word in data.split()}
    assert not any(token.encode() in data for data in (*seen, messages.encode()))


def test_the_exporters_memory_stays_flat_even_through_an_outage(job, receiver):
    program = job.start(
        """
        while count := int(input()):
            for index in range(count):
                with profile(f"name {count} {index}"):
                    pass
            print(instrument.flush(60 if count < 100_000 else 0), flush=True)
        """,
        receiver.environ(),
    )

    def record(count):
        print(count, file=program.stdin, flush=True)
        return program.stdout.readline()

    def peak():
        (exporter,) = job.our_processes("_export")
        status = Path(f"/proc/{exporter.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    assert record(30_000) == "True\n"
    before = peak()
    receiver.reply = Reply(503)
    assert record(150_000) == "False\n"
    receiver.reply = Reply()
    assert record(1) == "True\n"
    # Holding the backlog would take over 60 MiB.
    assert peak() - before < 10 * MiB
    program.communicate("0\n")
