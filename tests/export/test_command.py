"""`instrument export`"""

import contextlib
import errno
import os
import pty
import sys

import psutil
import pytest

from instrument._cli import main
from instrument._journal import layout
from tests.components.deadline import wait_until
from tests.export.conftest import SPANS, once_each, warnings
from tests.jobs import MiB
from tests.receiver import ClosedPort, Reply


@pytest.mark.slow
def test_it_names_the_variable_to_set_and_exits_with_1_while_some_is_unsent(job, recorded):
    (error,) = warnings(job.cli("export", status=2))
    assert "OTEL_EXPORTER_OTLP_ENDPOINT" in error
    with ClosedPort() as down:
        (error,) = warnings(job.cli("export", env=down.environ(), status=1))
    assert error == f"instrument: sent 0 spans; {SPANS} spans still unsent: cannot reach 127.0.0.1:{down.port}"


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(job, recorded, receiver):
    receiver.reply = Reply(delay=0.2)
    ours, theirs = pty.openpty()
    variables = receiver.environ() | {"TERM": "xterm", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "20"}
    command = job.spawn([sys.executable, "-m", "instrument", "export"], variables, stderr=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", 0) as terminal, contextlib.suppress(OSError):
        while data := terminal.read(4096):
            shown += data
    assert command.wait() == 0
    assert all(text in shown.decode() for text in (f"Exporting {SPANS} spans", "100%", f"Sent {SPANS} spans and"))


@pytest.mark.slow
def test_twice_at_once_beside_a_live_exporter_it_sends_nothing_twice(job, receiver):
    receiver.reply = Reply(delay=0.03)
    variables = receiver.environ() | {
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "20",
        "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta",
    }
    program = job.start(
        """
        with profile("open"):
            for _ in range(1500):
                with monitored("step"):
                    pass
            print(flush=True)
            input()
        """,
        variables,
    )
    program.stdout.readline()
    commands = [job.spawn([sys.executable, "-m", "instrument", "export"], variables) for _ in range(2)]
    assert [command.wait() for command in commands] == [0, 0]
    assert receiver.names == ["step"] * 1500
    assert program.communicate("\n")[1] == ""
    job.wait_until_quiet()
    assert receiver.names == ["open"] + ["step"] * 1500
    assert sum(point.count for point in receiver.points("instrument.task.duration")) == 1500
    assert once_each(receiver.spans)


@pytest.mark.slow
def test_it_works_from_the_files_alone_when_the_sampler_died_with_the_program(job, receiver):
    program = job.start(
        """
        with monitored("task"):
            mark("on the way")
            with profile("ended"):
                held = hold(100)
            print(flush=True)
            input()
        """
    )
    program.stdout.readline()
    wait_until(lambda: any((sample.memory or 0) > 100 * MiB for sample in job.load().samples()), "a sample")
    for process in (*job.our_processes(), program):
        with contextlib.suppress(psutil.NoSuchProcess):  # The one that notes the run's context is brief.
            process.kill()
    program.wait()
    job.cli("export", env=receiver.environ())
    ended, task = receiver.spans
    assert (ended.name, task.attributes["error.type"], task.events[0].name) == ("ended", "killed", "on the way")
    assert task.attributes["instrument.task.peak_memory"] > 100 * MiB
    assert receiver.points("process.memory.usage")[-1].value > 100 * MiB


def test_a_read_only_recording_is_sent_with_a_note(recorded, receiver, setenv, monkeypatch, capsys):
    real_open = os.open

    def read_only(path, flags, *rest, **named):
        # Permissions would not stop root, which is who runs the tests in a container.
        if str(path).startswith(str(recorded)) and flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real_open(path, flags, *rest, **named)

    before = sorted(layout.names_in(recorded))
    monkeypatch.setattr(os, "open", read_only)
    monkeypatch.setattr("instrument._real.os.open", read_only)
    setenv(receiver.environ() | {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "10"})
    assert main(["export", str(recorded)]) == 0
    assert "will send the same again" in capsys.readouterr().err
    assert (len(receiver.spans), sorted(layout.names_in(recorded))) == (SPANS, before)
    assert receiver.points("instrument.task.duration")


@pytest.mark.slow
def test_it_goes_on_from_where_a_long_export_was_cut_short(job, receiver):
    job.record('for _ in range(20_000):\n    with profile("step"): pass', {"INSTRUMENT_SAMPLER": "off"})
    receiver.replies += [Reply(), Reply(), Reply(), Reply(429, {"Retry-After": "600"})]
    assert "7,712 spans still unsent" in job.cli("export", env=receiver.environ(), status=1).stderr
    assert job.cli("export", env=receiver.environ()).stderr == "Sent 7,712 spans.\n"
    assert len(receiver.spans) == 20_000
    assert once_each(receiver.spans)


def test_damaged_cursors_mean_sending_again_and_never_a_crash(recorded, receiver, export):
    export(receiver.environ())
    cursors = [*recorded.glob("p-*.sent"), *recorded.glob("p-*.metrics")]
    assert len(cursors) == 2
    for text in ("", "[]", '{"segment": 1e999, "offset": 0, "holes": [], "complete": 0, "tasks": 1, "curves": [1]}'):
        for path in cursors:
            path.write_text(text)
        result = export(receiver.environ())
        assert (result.accepted, result.points > 0) == (SPANS, True)
