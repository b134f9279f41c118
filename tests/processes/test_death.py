"""The run that died is the one that people most need to see."""

import os
import shutil
import signal
import sys

import psutil
import pytest

from instrument._kernel import cgroup
from instrument._recording.inference import Heartbeats
from tests.components.deadline import wait_until
from tests.jobs import MiB, named, tree
from tests.processes.system import Terminal, as_pid_1, kill_the_sampler, memory_limit

RUN = [sys.executable, "-m", "instrument", "run"]
DYING = """
import resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with profile("job"):
    with profile("load"):
        pass
    with monitored("fit", interval=0.02):
        data = hold(60)
        print("ready", flush=True)
        exec(input())
"""
DEATHS = {
    "kill": ("os.kill(os.getpid(), 9)", -9),
    "segfault": ("import ctypes; ctypes.string_at(0)", -11),
    "term": ("os.kill(os.getpid(), 15); time.sleep(60)", -15),
}
KILLED = {"job (killed)": {"load": {}, "fit (killed)": {}}}


def until_sampled(job, program):
    assert program.stdout.readline() == "ready\n"
    wait_until(lambda: named(job.load(), "fit").usage.peak_memory > 60 * MiB, "a sample of the task")


def memory_at_last_heartbeat(job):
    (run,), (process,) = job.runs(), job.load().processes
    beats = Heartbeats(str(run)).of(process).beats
    return (beats[-1].memory or 0) if beats else 0


def received(receiver, *names):
    wait_until(lambda: set(names) <= set(receiver.names), lambda: f"{names} in {receiver.names}")
    return {span.name: span for span in receiver.spans}


@pytest.mark.parametrize("death", DEATHS)
def test_open_spans_are_killed_with_their_last_usage(job, receiver, death):
    code, status = DEATHS[death]
    program = job.start(DYING, receiver.environ())
    until_sampled(job, program)
    assert program.communicate(code + "\n") == ("", "")
    assert program.returncode == status

    assert tree(job.load()) == KILLED
    sent = received(receiver, "job", "load", "fit")
    assert [sent[name].attributes.get("error.type") for name in ("job", "load", "fit")] == ["killed", None, "killed"]
    assert sent["fit"].status.code == 2
    job.wait_until_quiet()
    assert receiver.names == ["fit", "job", "load"]
    peak = job.load().task("fit").usage.peak_memory
    assert sent["fit"].attributes["instrument.task.peak_memory"] == peak > 60 * MiB


@pytest.mark.parametrize("death", DEATHS)
def test_instrument_run_ends_as_its_command_did_and_reports_the_death(job, death):
    code, status = DEATHS[death]
    program = job.spawn([*RUN, job.script(DYING)])
    until_sampled(job, program)
    _, report = program.communicate(code + "\n")
    assert program.returncode == status
    assert tree(job.load()) == {"job.py (killed)": KILLED}
    lead = report.strip().split("\n\n")[0]
    assert "killed" in lead.lower() and "fit" in lead and "MiB" in lead


@pytest.mark.slow
def test_the_files_alone_tell_of_a_death_when_the_sampler_died_too(job, receiver):
    program = job.start(DYING)
    until_sampled(job, program)
    kill_the_sampler(job)
    job.wait_until_quiet()
    program.kill()
    program.wait()

    assert tree(job.load()) == KILLED
    row = job.report()["job/fit"]
    assert row["killed"] == 1 and row["usage"]["peak_memory"] > 60 * MiB
    job.cli("export", env=receiver.environ())
    assert receiver.names == ["fit", "job", "load"]
    assert received(receiver, "fit")["fit"].attributes["error.type"] == "killed"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["plain", "instrument run", "sampler killed"])
def test_the_oom_killer_is_named_with_the_memory_and_the_limit(job, receiver, how):
    with memory_limit(256 * MiB) as limited:
        command = RUN if how == "instrument run" else [sys.executable]
        program = job.spawn([*limited, *command, job.script(DYING)], receiver.environ() if how == "plain" else None)
        until_sampled(job, program)
        if how == "sampler killed":
            # Only a process that held a quarter of the limit is taken for the victim. A heartbeat follows its sample.
            wait_until(lambda: memory_at_last_heartbeat(job) > 64 * MiB, "a heartbeat of the grown process")
            kill_the_sampler(job)
        program.communicate("hold(1024)\n")
        assert program.returncode == -9
        job.wait_until_quiet()

        recording = job.load()
        assert {span.error_type for span in recording.spans if span.name != "load"} == {"oom_killed"}
        assert 60 * MiB < recording.task("fit").usage.peak_memory < 300 * MiB
        lead = job.cli("report").stdout.split("\n\n")[0]
        assert "out of memory" in lead.lower() and "fit" in lead and "256 MiB" in lead
        if how == "plain":
            assert received(receiver, "fit")["fit"].attributes["error.type"] == "oom_killed"


@pytest.mark.slow
def test_a_killed_pool_worker_is_killed_under_a_parent_that_lives(job, receiver):
    recording = job.record(
        """
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor, BrokenExecutor

        @monitored
        def work(fatal):
            if fatal:
                os.kill(os.getpid(), 9)

        with profile("job"), ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(work, False).result()
            assert isinstance(pool.submit(work, True).exception(), BrokenExecutor)
        """,
        receiver.environ(),
    )
    assert tree(recording) == {"job": {"work": {}, "work (killed)": {}}}
    job.wait_until_quiet()
    assert sorted(span.attributes.get("error.type", "") for span in receiver.spans) == ["", "", "killed"]


def test_a_daemon_threads_span_is_not_killed_by_a_normal_exit(job):
    job.record("""
        import multiprocessing, threading

        def leave_a_thread(name):
            inside = threading.Event()
            def idle():
                with monitored(name):
                    inside.set()
                    time.sleep(600)
            threading.Thread(target=idle, daemon=True).start()
            inside.wait()

        worker = multiprocessing.get_context("fork").Process(target=leave_a_thread, args=["worker"])
        worker.start()
        worker.join()
        leave_a_thread("main")
        """)
    job.wait_until_quiet()
    recording = job.load()
    assert tree(recording) == {"worker": {}, "main": {}}
    assert not any(span.ended or span.status == "error" for span in recording.spans)
    assert [process.state for process in recording.processes] == ["exited", "exited"]


def test_a_process_in_another_pid_namespace_is_not_judged_dead(job):
    program = job.start(DYING, prefix=as_pid_1())
    until_sampled(job, program)
    assert tree(recording := job.load()) == {"job": {"load": {}, "fit": {}}}
    assert [(process.pid, process.state) for process in recording.processes] == [(1, "running")]
    assert program.communicate("\n") == ("", "")
    assert all(span.ended for span in job.load().spans)


def test_signals_are_left_as_they_were(job):
    job.record("""
        def dispositions():
            lines = open("/proc/self/status").read().splitlines()
            masks = [int(line.split()[1], 16) for line in lines if line.startswith(("SigBlk", "SigIgn", "SigCgt"))]
            return masks, [signal.getsignal(n) for n in signal.valid_signals()], signal.set_wakeup_fd(-1)

        plain = subprocess.check_output([sys.executable, "-c", "print(open('/proc/self/status').read())"], text=True)
        before = dispositions()
        assert f"SigCgt:\\t{before[0][2]:016x}" in plain
        with monitored("task", sampler="per-task"):
            assert dispositions() == before
        instrument.flush()
        assert dispositions() == before
        """)


INTERRUPTED = """
import contextlib, os, time
if os.environ["WITH_US"]:
    from instrument import monitored, profile
else:
    monitored = lambda function: function
    profile = lambda name: contextlib.nullcontext() if name == "job" else monitored

@monitored
@profile("inner")
def work():
    os.write(1, b"ready\\n"); time.sleep(120)

with profile("job"):
    work()
"""


def _asleep(job, program):
    """Python 3.11 and later point at the very call that was interrupted."""
    everyone = [top := psutil.Process(program.pid), *top.children()]
    wait_until(lambda: all(each.status() == "sleeping" for each in everyone), "the program to sleep")


@pytest.mark.slow
@pytest.mark.parametrize("by", ["terminal", "killpg"])
def test_ctrl_c_gives_the_same_output_and_status(job, by):
    script = job.script(INTERRUPTED, prelude=False)

    def interrupt(command, with_us):
        if by == "terminal":
            terminal = Terminal(job, [*command, script], {"WITH_US": with_us, "NO_COLOR": "1"})
            terminal.expect(b"ready\r\n")
            _asleep(job, terminal.process)
            terminal.type(b"\x03")
            status, shown = terminal.finish()
            return status, shown.replace("^C", "")
        program = job.spawn([*command, script], {"WITH_US": with_us}, start_new_session=True)
        assert program.stdout.readline() == "ready\n"
        _asleep(job, program)
        os.killpg(program.pid, signal.SIGINT)
        output = program.communicate()
        return program.returncode, "".join(output)

    def without_wrappers(result):
        """Python 3.10 gives a decorator no way to leave its own frame out of a traceback."""
        lines = result[1].splitlines()
        return result[0], [line for line in lines if sys.version_info >= (3, 11) or "<instrument wrapper>" not in line]

    plain = without_wrappers(interrupt([sys.executable], ""))
    assert plain[0] == -signal.SIGINT and plain[1][-1] == "KeyboardInterrupt"
    assert without_wrappers(interrupt([sys.executable], "1")) == plain
    assert tree(job.load()) == {"job": {"work": {"inner": {}}}}
    assert without_wrappers(interrupt([*RUN, "-q"], "1")) == plain
    assert {(span.ended, span.error_type) for span in job.load().spans} == {(True, "KeyboardInterrupt")}


@pytest.mark.parametrize("work", ["pass", "step()", "(worker := Process(target=step)).start(); worker.join()"])
def test_what_we_import_at_exit_does_not_change_the_status_of_ctrl_c(job, work):
    program = f"""
        import multiprocessing
        Process, step = multiprocessing.get_context("fork").Process, profile("step")(lambda: 0)
        {work}
        raise KeyboardInterrupt
        """
    assert job.run(program, status=None).returncode == -signal.SIGINT


@pytest.mark.slow
def test_one_oom_kill_is_not_blamed_on_the_workers_that_the_pool_then_ends(job):
    program = job.script("""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        def work(name):
            with monitored(name):
                if name == "hog":
                    kept = hold(60)
                    def sampled(recording):
                        mine = [task for task in recording.tasks if task.name == "hog"]
                        return len(recording.tasks) == 3 and mine[0].usage.peak_memory > 60 * MiB
                    wait_for(lambda: sampled(instrument.load()))
                    hold(1024)
                wait_for(lambda: os.getppid() != parent)
                os._exit(1)

        parent = os.getpid()
        with profile("job"), ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
            for future in [pool.submit(work, name) for name in ("one", "two", "hog")]:
                future.exception()
    """)
    # On a busy machine the kernel now and then kills again before its first victim has given its memory back.
    for _ in range(3):
        shutil.rmtree(job.dir, ignore_errors=True)
        with memory_limit(256 * MiB) as limited:
            done = job.command([*limited, sys.executable, program], status=None)
            job.wait_until_quiet()
            kills = cgroup.oom_kills(str(limited[-1]))
        if kills == 1:
            break
    assert (kills, done.returncode) == (1, 0), done.stderr
    found = {task.name: task.error_type for task in job.load().tasks}
    assert found == {"one": "killed", "two": "killed", "hog": "oom_killed"}


@pytest.mark.parametrize("overlapped", [True, False], ids=["a sibling that has ended", "a generator's consumer"])
def test_a_killed_task_is_not_charged_for_others(job, overlapped):
    job.run(
        f"""
        import contextvars
        def idle():
            yield
        if {overlapped}:
            monitored("idle").__enter__()
            contextvars.Context().run(monitored(burn), 0.1)
        else:
            next(waiting := monitored(idle)())
            burn(0.1)
        now = time.time_ns()
        wait_for(lambda: any(sample.time > now for sample in instrument.load().samples()))
        os.kill(os.getpid(), 9)
        """,
        status=-9,
    )
    job.wait_until_quiet()
    used = job.load().task("idle").usage
    assert (used.cpu_time, used.overlapped, used.peak_memory > MiB) == (None, overlapped, True)
