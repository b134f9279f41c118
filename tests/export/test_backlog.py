"""What a run leaves unsent reaches the destination that it was meant for, and no other."""

import contextlib
import signal
import sys

import psutil
import pytest

from tests.components.deadline import wait_until
from tests.export.conftest import once_each
from tests.processes.system import as_pid_1
from tests.receiver import Receiver, Reply

pytestmark = pytest.mark.slow

HEADERS = "OTEL_EXPORTER_OTLP_HEADERS"
AWAY = Reply(429, {"Retry-After": "600"})


@contextlib.contextmanager
def outage(job, *receivers):
    for each in receivers:
        each.reply = each.metrics_reply = AWAY
    yield
    job.wait_until_quiet()
    for each in receivers:
        each.reply = each.metrics_reply = Reply()


def run(job, name, variables):
    job.run(f'with monitored("{name}"): pass', {"OTEL_SERVICE_NAME": "shop"} | variables)
    job.wait_until_quiet()


def tasks_in_metrics(receiver):
    return {point.attributes["instrument.task.name"] for point in receiver.points("instrument.task.duration")}


def test_a_new_exporter_sends_what_its_services_dead_runs_left_and_no_others(job, receiver):
    with outage(job, receiver):
        run(job, "left by same", receiver.environ() | {HEADERS: "a=1,b=2"})
        run(job, "left by other", receiver.environ() | {HEADERS: "a=1,b=2", "OTEL_SERVICE_NAME": "other"})
    run(job, "ran with export off", {"INSTRUMENT_SAMPLER": "off"})
    written_otherwise = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{receiver.endpoint}/v1/traces", HEADERS: "B=2, a=1"}
    run(job, "new", written_otherwise | {"OTEL_EXPORTER_OTLP_TIMEOUT": "20"})
    assert receiver.names == ["left by same", "new"]
    assert len({span.resource["instrument.run.id"] for span in receiver.spans}) == 2


def test_a_job_that_changes_folder_is_still_the_same_job(job, receiver):
    job.script("import tempfile\nos.chdir(tempfile.mkdtemp(dir='.'))\nwith profile(sys.argv[1]): pass", "job.py")
    with outage(job, receiver):
        job.command([sys.executable, "job.py", "left"], receiver.environ())
    job.command([sys.executable, "job.py", "new"], receiver.environ())
    job.wait_until_quiet()
    assert receiver.names == ["left", "new"]


@pytest.mark.parametrize("run_id", [None, "nightly"], ids=["new run", "same run"])
def test_another_backend_gets_none_of_it_and_the_first_gets_it_later(job, receiver, run_id):
    same = {"INSTRUMENT_RUN_ID": run_id}
    with outage(job, receiver):
        run(job, "for the first", receiver.environ() | same)
    with Receiver() as second:
        run(job, "for the second", second.environ() | same)
    assert (second.names, tasks_in_metrics(second)) == (["for the second"], {"for the second"})
    run(job, "again", receiver.environ() | same)
    assert receiver.names == ["again", "for the first"]


@pytest.mark.parametrize("by", ["header", "login", "netrc"])
def test_another_tenant_of_the_same_backend_gets_none_of_it(job, receiver, by):
    def tenant(name):
        (job.folder / "netrc").write_text(f"default login {name} password s3cret\n")
        return {
            "header": receiver.environ() | {HEADERS: f"x-scope-orgid={name}"},
            "login": {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint.replace("//", f"//{name}:s3cret@")},
            "netrc": receiver.environ() | {"NETRC": job.folder / "netrc"},
        }[by]

    with outage(job, receiver):
        run(job, "of the first", tenant("first"))
    run(job, "of the second", tenant("second"))
    assert receiver.names == ["of the second"]
    assert not any(b"s3cret" in path.read_bytes() for path in job.dir.rglob("*") if path.is_file())


def test_sending_a_run_elsewhere_by_hand_leaves_its_own_backend_owed(job, receiver):
    with outage(job, receiver):
        run(job, "task", receiver.environ())
    with Receiver() as elsewhere:
        job.cli("export", env=elsewhere.environ())
        assert job.cli("export", env=elsewhere.environ()).stderr == "Nothing left to send.\n"
    job.cli("export", env=receiver.environ())
    for backend in (elsewhere, receiver):
        assert (backend.names, tasks_in_metrics(backend)) == (["task"], {"task"})


def test_of_a_run_with_two_backends_each_gets_its_own_from_the_command(job, receiver):
    with Receiver() as second:
        backends = {"first": receiver, "second": second}
        with outage(job, receiver, second):
            for name, backend in backends.items():
                run(job, name, backend.environ() | {"INSTRUMENT_RUN_ID": "both"})
        assert "the spans of 1 process wait for another" in job.cli("export", env=receiver.environ()).stderr
        assert "another" not in job.cli("export", env=second.environ()).stderr
    for name, backend in backends.items():
        assert (backend.names, tasks_in_metrics(backend)) == ([name], {name})


@pytest.mark.soak
@pytest.mark.parametrize("live_export", [False, True], ids=["by hand", "live"])
def test_a_paused_container_is_taken_for_dead_and_what_it_does_afterwards_is_sent(job, receiver, live_export):
    variables = receiver.environ() | {"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta"}
    program = job.start(
        """
        with monitored("job"):
            with monitored("before"):
                wait_for(lambda: len(instrument.load().samples()) > 2)
            print(instrument.flush(60), flush=True)
            input()
            with monitored("after"):
                pass
        """,
        variables if live_export else {},
        prefix=as_pid_1(),
    )
    assert program.stdout.readline() == "True\n"
    container = psutil.Process(program.pid).children(recursive=True)

    def signal_all(number):
        for process in container:
            with contextlib.suppress(psutil.NoSuchProcess):  # The one that notes the run's context is brief.
                process.send_signal(number)

    try:
        signal_all(signal.SIGSTOP)
        wait_until(lambda: job.load().task("job").killed, "the job to be taken for dead", timeout=60)
        for _ in range(2):
            job.command([sys.executable, "-m", "instrument", "export"], variables)
        assert receiver.names == ["before", "job"] and once_each(receiver.spans)
    finally:
        signal_all(signal.SIGCONT)
    assert program.communicate("\n")[1] == ""
    job.cli("export", env=variables)
    ends = [(span.name, span.attributes.get("error.type")) for span in receiver.spans]
    assert ends == [("before", None), ("job", "killed"), ("after", None), ("job", None)]
    succeeded = [point for point in receiver.points("instrument.task.duration") if "error.type" not in point.attributes]
    assert sum(point.count for point in succeeded) == 3
