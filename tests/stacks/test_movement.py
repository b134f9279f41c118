"""When a run moved: real jobs, each of which moves in one way or only seems to. All start together."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

from instrument._analysis.summary import summarize
from instrument._journal import layout
from instrument._recording.movement import timeline
from instrument._recording.run import Run
from instrument._remote.states import State
from tests.components.deadline import wait_until
from tests.jobs import Job

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

PROGRAM = Path(__file__).with_name("moving.py")
HEALTHY = (
    *("reads_a_pipe", "reads_a_unix_socket", "reads_in_a_thread", "sends_and_sleeps", "awaits_a_socket"),
    *(
        "takes_from_a_queue",
        "waits_for_a_program_that_copies",
        "has_spans",
        "takes_steps",
        "works_between_sleeps",
        "computes",
    ),
)
# A crowded machine makes earlier pauses, and a stall must last five times as long as those.
PATIENCE = 300
LONG_ENOUGH = 6.5
STACKS_OFF = {"INSTRUMENT_STACKS": "off"}
WAITS = sys.executable, "-c", "input()"


class Running:
    def __init__(self, job, name, *, wrapped=True, env=None):
        self.job = job
        wrapper = ["-m", "instrument", "run"] if wrapped else []
        self.process = job.spawn([sys.executable, *wrapper, PROGRAM, name], env, start_new_session=True)

    def wait_until_ready(self):
        wait_until((self.job.folder / "ready").exists, "the job to start", timeout=PATIENCE)
        wait_until(lambda: self.look().watched_until, "its movement to be recorded", timeout=PATIENCE)
        self.ready_at = time.time_ns()

    def look(self):
        return timeline.look(str(self.job.runs()[0]))

    def wait_until_watched(self, seconds):
        moment = self.ready_at + seconds * 1e9
        wait_until(lambda: self.look().watched_until > moment, "the time to pass", timeout=PATIENCE)

    def wait_for_stall(self):
        def has_stalled():
            stall = self.look().stall
            return stall and stall.snapshot.threads

        wait_until(has_stalled, "a stall", timeout=PATIENCE)

    def processes(self):
        with contextlib.suppress(psutil.Error):
            top = psutil.Process(self.process.pid)
            return [top, *top.children(recursive=True)]
        return []

    def signal(self, number, *, ours_too=False):
        ours = self.job.our_processes()
        for process in dict.fromkeys([*ours, *self.processes()]):
            if ours_too or process not in ours:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)

    def movement(self):
        self.process.communicate(timeout=PATIENCE)
        self.job.wait_until_quiet()
        return summarize(Run(str(self.job.runs()[0]))).movement


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """By name, each job's folder and its movement."""
    with contextlib.ExitStack() as stack:

        def start(name, **options):
            running = Running(stack.enter_context(Job(tmp_path_factory.mktemp(name))), name, **options)
            stack.callback(running.signal, signal.SIGKILL)
            return running

        jobs = {name: start(name) for name in (*HEALTHY, "polls_amid_heartbeats", "awaits_for_ever", "spins")}
        jobs["imports"] = start("starves", wrapped=False, env={"INSTRUMENT_MAX_SIZE": "1MiB"})
        jobs["exits"] = start("waits_and_exits")
        jobs["suspended"], jobs["suspended with us"] = start("reads_a_pipe"), start("reads_a_pipe")
        for running in jobs.values():
            running.wait_until_ready()
        jobs["suspended"].signal(signal.SIGSTOP)
        jobs["suspended with us"].signal(signal.SIGSTOP, ours_too=True)
        jobs["suspended"].ready_at = time.time_ns()

        for name in (*HEALTHY, "suspended"):
            jobs[name].wait_until_watched(LONG_ENOUGH)
        for name in ("polls_amid_heartbeats", "awaits_for_ever", "spins", "imports", "exits"):
            jobs[name].wait_for_stall()
        jobs["polls_amid_heartbeats"].signal(signal.SIGTERM, ours_too=True)
        jobs["awaits_for_ever"].signal(signal.SIGINT)
        jobs["spins"].signal(signal.SIGKILL)
        jobs["imports"].signal(signal.SIGKILL, ours_too=True)
        jobs["exits"].process.stdin.write("x")
        jobs["exits"].process.stdin.flush()
        jobs["suspended"].signal(signal.SIGKILL)
        jobs["suspended with us"].ready_at = time.time_ns()
        jobs["suspended with us"].signal(signal.SIGCONT, ours_too=True)
        jobs["suspended with us"].wait_until_watched(0)
        for name in (*HEALTHY, "suspended with us"):
            jobs[name].signal(signal.SIGKILL, ours_too=True)
        return {name: (running.job.runs()[0], running.movement()) for name, running in jobs.items()}


def main_thread(stall):
    (thread,) = (thread for thread in stall.snapshot.threads if thread.main)
    return thread


def functions(stack):
    return [frame[0].rpartition(".")[2] for frame in stack]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_job_that_keeps_moving_was_still_moving_when_it_was_killed(ended, name):
    _, movement = ended[name]
    assert not movement.stalls and movement.not_known is None and movement.last_pause.duration < 5


@pytest.mark.parametrize("name", ["suspended", "suspended with us"])
def test_time_in_which_a_job_was_suspended_is_no_pause(ended, name):
    _, movement = ended[name]
    assert not movement.stalls and movement.not_known is None
    assert max(movement.last_pause.duration, movement.last_pause.longest_earlier) < LONG_ENOUGH


def test_a_job_that_comes_to_its_end_by_itself_has_not_stalled(ended):
    _, movement = ended["exits"]
    assert movement.stall is None and movement.last_pause is None and movement.not_known is None


def test_polls_heartbeats_and_the_handler_of_sigterm_do_not_hide_a_stall(ended):
    folder, movement = ended["polls_amid_heartbeats"]
    log = (folder.parent.parent / "log").read_text()
    assert "alive" in log and "saving" in log
    (thread,) = (each for each in movement.stall.snapshot.threads if "polls_amid_heartbeats" in functions(each.stack))
    assert "wait" in functions(thread.stack) and "clean_up" not in functions(thread.stack)
    assert thread.cause.state is State.SLEEP and thread.woke


def test_a_stall_outlives_sigkill_to_every_process_and_the_size_cap(ended):
    folder, movement = ended["imports"]
    assert any(name.startswith("p-") and numbers[0] > 1 for name, numbers in layout.journals(str(folder)).items())
    thread = main_thread(movement.stall)
    assert "starves" in functions(thread.stack) and thread.cause.state is State.LOCK
    assert thread.cores < 0.1 and thread.since < movement.stall.start_time + 3e9


def test_cpu_alone_is_no_movement_and_is_stated(ended):
    thread = main_thread(ended["spins"][1].stall)
    assert functions(thread.stack)[0] == "spins" and thread.cores > 0 and thread.process.cores > 0


def test_an_event_loop_that_only_ticks_stands_at_the_await_that_never_ends(ended):
    other, main = sorted(ended["awaits_for_ever"][1].stall.snapshot.threads, key=lambda thread: thread.main)
    for thread in (main, other):
        assert "consume" in functions(thread.stack) and thread.cause.state is State.AWAIT
    assert any("tick" in functions(stack) for stack, _ in other.awaits)


def test_without_stacks_it_is_not_known(job):
    job.cli("run", "--", sys.executable, "-c", "import os; os.kill(os.getpid(), 9)", env=STACKS_OFF, status=None)
    job.wait_until_quiet()
    movement = summarize(Run(str(job.runs()[0]))).movement
    assert movement.not_known and not movement.stalls and movement.last_pause is None


def test_a_python_whose_stacks_are_not_read_makes_it_not_known(job):
    child = job.spawn([sys.executable, "-m", "instrument", "run", "--", "env", "INSTRUMENT_STACKS=off", *WAITS])
    wait_until(
        lambda: job.runs() and "could not be read" in (timeline.look(str(job.runs()[0])).not_known or ""), "that"
    )
    child.communicate(os.linesep)
