"""The exporter sees what the program sees: its variables, its working directory and its modules."""

import os
import sys
import textwrap
import venv

import pytest

from tests.components.deadline import wait_until
from tests.jobs import ROOT
from tests.receiver import ClosedPort, Receiver, Reply

pytestmark = pytest.mark.slow

HEADERS = "OTEL_EXPORTER_OTLP_HEADERS"


def loading(variables):
    """What `load_dotenv()` does."""
    return f"for name, value in {variables!r}.items(): os.environ.setdefault(name, value)\n"


SPAN = 'with monitored("task"): pass\n'


@pytest.mark.parametrize("outside", ["nothing", "the endpoint", "another endpoint"])
def test_under_instrument_run_the_whole_trace_goes_by_the_programs_variables(job, receiver, outside):
    # More than a pipe holds.
    inside = receiver.environ() | {HEADERS: "key=s3cret", "OTEL_SERVICE_NAME": "shop", "LARGE": "x " * 50_000}
    script = job.script(f"os.environ.update({inside!r})\n{SPAN}print(instrument.flush(60), flush=True); input()")
    with Receiver() as other:
        around = {"nothing": {}, "the endpoint": receiver.environ(), "another endpoint": other.environ()}[outside]
        wrapper = job.spawn([sys.executable, "-m", "instrument", "run", "-q", script], around)
        assert (wrapper.stdout.readline(), receiver.names) == ("True\n", ["task"])
        (exporter,) = job.our_processes("_export")
        files = [*job.runs()[0].iterdir(), *os.scandir(exporter.cmdline()[4])]
        assert not any(b"s3cret" in read(file) for file in files if file.is_file())
        assert wrapper.communicate("\n") == ("", "")
        assert not other.spans
    assert receiver.names == ["job.py", "task"]
    assert {request.headers.get("key") for request in receiver.trace_requests} == {"s3cret"}
    assert {span.resource["service.name"] for span in receiver.spans} == {"shop"}
    assert receiver.points("instrument.task.duration", instrument_task_name="task")


def read(path):
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return b""


def test_instrument_run_warns_of_a_backend_that_only_its_program_named(job):
    with ClosedPort() as down:
        done = job.cli("run", "-q", job.script(loading(down.environ()) + SPAN))
    (warning,) = done.stderr.splitlines()
    assert f"cannot reach 127.0.0.1:{down.port}" in warning


@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "instrument run"])
def test_variables_that_are_loaded_inside_the_first_task_count(job, receiver, wrapped):
    load = loading(receiver.environ() | {"OTEL_SERVICE_NAME": "shop"})
    script = job.script(
        f'with monitored("main"):\n    with profile("early"): pass\n    {load}    with profile("late"): pass\n'
    )
    done = job.cli("run", "-q", script) if wrapped else job.command([sys.executable, script])
    assert (done.stderr, receiver.names) == ("", ["early", *["job.py"] * wrapped, "late", "main"])
    assert {span.resource["service.name"] for span in receiver.spans} == {"shop"}


def test_programs_of_one_run_each_reach_their_own_backend_with_their_own_token(job, receiver):
    with Receiver() as other:
        for name, backend in (("first", receiver), ("second", other)):
            job.script(loading(backend.environ() | {HEADERS: f"key={name}"}) + f'mark("{name}")', f"{name}.py")
        job.script('mark("unexported")', "third.py")
        line = "; ".join(f'"$0" {name}.py' for name in ("first", "second", "third"))
        assert job.cli("run", "-q", "--", "sh", "-c", line, sys.executable).stderr == ""
        job.wait_until_quiet()
    assert (receiver.names, other.names) == (["first", "sh"], ["second"])
    assert [{request.headers["key"] for request in each.requests} for each in (receiver, other)] == [
        {"first"},
        {"second"},
    ]
    assert not any(metric.resource.get("process.title") == "second.py" for metric in receiver.metrics)


def test_a_killed_exporter_comes_back_with_the_programs_variables_and_sends_its_death(job, receiver):
    script = job.script(loading(receiver.environ()) + 'mark("first")\nwith profile("open"): input(); os._exit(3)')
    wrapper = job.spawn([sys.executable, "-m", "instrument", "run", "-q", script])
    wait_until(lambda: receiver.names, "the first span")
    job.our_processes("_export")[0].kill()
    assert wrapper.communicate("\n") == ("", "")
    assert set(receiver.names) == {"first", "open", "job.py"}


def test_a_proxy_that_the_program_names_is_used(job, receiver):
    with ClosedPort() as down:
        script = job.script(f'os.environ.update(http_proxy="{receiver.endpoint}")\n{SPAN}')
        job.cli("run", "-q", script, env=down.environ() | {"NO_PROXY": None, "no_proxy": None})
    assert receiver.names == ["job.py", "task"]


def test_the_root_of_the_trace_is_under_the_service_that_the_program_names(job, receiver):
    job.cli("run", "-q", job.script(loading({"OTEL_SERVICE_NAME": "shop"}) + SPAN), env=receiver.environ())
    job.wait_until_quiet()
    assert [span.resource["service.name"] for span in receiver.spans] == ["shop", "shop"]


def test_an_exporter_is_found_and_run_as_in_the_programs_own_environment(job):
    """It is installed for editing, in another virtual environment, and writes to a relative path."""
    venv.create(job.folder / "other", symlinks=True)
    (packages,) = job.folder.glob("other/lib/*/site-packages")
    (packages / "acme-1.dist-info").mkdir()
    (packages / "acme-1.dist-info/METADATA").write_text("Name: acme\nVersion: 1\n")
    (packages / "acme-1.dist-info/entry_points.txt").write_text("[opentelemetry_traces_exporter]\nacme = acme:Spans\n")
    plugin = """
    import os, sys, types
    class Spans:
        def export(self, spans):
            with open(os.environ["ACME"], "a") as file:
                file.writelines(span.name + " " for span in spans)
            return types.SimpleNamespace(name="SUCCESS")
    """
    (packages / "acme_hook.py").write_text(textwrap.dedent(plugin) + 'sys.modules["acme"] = sys.modules[__name__]\n')
    paths = [str(ROOT), *(path for path in sys.path if path.endswith("site-packages"))]
    (packages / "acme.pth").write_text("\n".join([*paths, "import acme_hook"]))
    (job.folder / "token.py").write_text("raise SystemExit('this is not the standard module')")
    (job.folder / "src").mkdir()
    script = job.script(loading({"ACME": "out.txt"}) + SPAN, "src/job.py")
    run = [sys.executable, "-I", "-m", "instrument", "run", "-q", "--", "other/bin/python", script]
    assert job.command(run, {"OTEL_TRACES_EXPORTER": "acme"}).stderr == ""
    assert sorted((job.folder / "out.txt").read_text().split()) == ["job.py", "task"]


def test_a_token_that_is_loaded_inside_the_first_task_is_used(job, receiver):
    receiver.reply = lambda request: Reply() if "key" in request.headers else Reply(401)
    code = f'with monitored("main"):\n    {loading({HEADERS: "key=1"})}    assert instrument.flush(60)'
    job.record(code, receiver.environ())
    assert receiver.names == ["main"]
