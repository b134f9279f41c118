"""A thread that is stuck while the rest of its run moves, from the sampler's steps to the report's words."""

from types import SimpleNamespace

import pytest

from instrument._analysis.deaths import Death
from instrument._analysis.verdict import Verdict
from instrument._findings import endings
from instrument._findings.stalls import of_long_waits
from instrument._journal import movement
from instrument._journal.movement import HostPause, MovementLog
from instrument._recording.movement import timeline
from instrument._recording.movement.pauses import LongWaits, Pause
from instrument._recording.movement.stopping import Stopping
from instrument._remote.states import Cause, State
from instrument._sampler.movement import long_waits
from instrument._sampler.movement.snapshot import Snapshots
from instrument._sampler.movement.threads import Sample, ThreadWatch
from tests.hangs.snapshots import (
    BACKWARD,
    CPU,
    EVENT_WAIT,
    JOIN,
    LOCK,
    QUEUE_GET,
    SLEEP,
    START,
    Scene,
    child,
    own,
    poll,
    reading,
    standard,
)

SECOND = 10**9
STEP = SECOND // 4
NO_PAUSE = Pause(START, START, 0.0, False)
IN_A_POOL = standard("concurrent/futures/thread.py", "_WorkItem.run", "_worker")
IN_A_WORKER = standard("multiprocessing/process.py", "BaseProcess._bootstrap")


# Who is named


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


def said(scene, *blocked, has_all_hosts=True):
    """The threads in the functions that are `blocked` have not run for an hour."""
    snapshot = scene.snapshot()
    durations = {each: 3600.0 for each in snapshot.threads if any(frame[0] in blocked for frame in each.stack)}
    found = of_long_waits(LongWaits(snapshot, durations, has_all_hosts), NO_PAUSE)
    return found and " ".join([found.title, *found.evidence, found.remedy])


def test_a_stuck_task_is_named_though_the_main_thread_logs(scene):
    scene.process(1, own("main"), poll(1))
    scene.thread(1, own("upload") + IN_A_POOL, reading("store:443"))
    assert said(scene, "upload") == (
        "Part of it was still moving when it was stopped, but a thread had been in upload (train.py:8) for the last "
        "1h 00m, reading from store:443. Check that wait first. More time will help only if it would have ended."
    )


def test_a_stuck_main_thread_is_named_though_a_child_beats(scene):
    scene.process(1, EVENT_WAIT + own("train"), LOCK)
    scene.process(2, own("beat") + IN_A_WORKER, poll(2), parent=1)
    assert "the main thread had been in train (train.py:8) → Event.wait" in said(scene, "train")
    assert "waiting for an event" in said(scene, "train")
    assert said(scene, "train", has_all_hosts=False) is None


def test_a_stuck_worker_is_named_and_not_the_parent_that_waits_for_it(scene):
    scene.process(1, own("main"), child("train.py", 2))
    scene.process(2, own("parse") + IN_A_WORKER, LOCK, parent=1)
    scene.process(3, own("crunch") + IN_A_WORKER, CPU, parent=1)
    text = said(scene, "main", "parse")
    assert "a worker (pid 2) had been in parse" in text and "main" not in text


@pytest.mark.parametrize("wait", [JOIN, EVENT_WAIT, QUEUE_GET, BACKWARD[:1]])
@pytest.mark.parametrize("work", [(own("work"), CPU), (own("work") + IN_A_POOL, SLEEP), (own("work"), reading("a:1"))])
def test_a_main_thread_that_waits_while_others_work_is_not_stuck(scene, wait, work):
    scene.process(1, wait + own("main"), LOCK)
    scene.thread(1, *work, woke=True)
    assert said(scene, "main") is None


def test_a_server_that_nobody_calls_is_not_stuck(scene):
    scene.process(1, own("serve"), Cause(State.SOCKET, "a connection to 0.0.0.0:8000"))
    assert said(scene, "serve") is None


# What the sampler keeps


class Watched:
    """One thread, on a clock that the test turns."""

    def __init__(self, folder, monkeypatch, stack, cause, *, is_main=True):
        self.folder, self.now, self.stack, self.cause = str(folder), START, tuple(stack[::-1]), cause
        self.remote = SimpleNamespace(cpu_time=0, turns=0, ident=7, native=7)
        wakes = SimpleNamespace(was_woken_early=lambda _: False)
        self.thread = ThreadWatch(self.remote, SimpleNamespace(is_main=is_main), wakes, START)
        self.log = MovementLog(self.folder, "a", START)
        self.process = Process(self.thread)
        stacks = SimpleNamespace(shown=str)
        self.snapshots = Snapshots(stacks, [self.process], START)
        monkeypatch.setattr(long_waits, "Allowance", lambda **_: SimpleNamespace(is_open=bool, spend=float))
        self.waits = long_waits.LongWaitWatch(stacks, self.log)

    def run_and_wait(self, seconds):
        self.remote.turns += 1
        samples = [Sample(self.now, self.stack, self.cause)]
        for _ in range(seconds * SECOND // STEP):
            self.now += STEP
            self.thread.step(self.now, samples, (), self.now)
            self.waits.step([self.process], self.now, self.now)
            samples = []

    def durations(self, stopped_ago=0):
        self.log.write(HostPause(self.now, self.now), None, finished=True)
        stop = Stopping(self.now - stopped_ago * SECOND, is_exact=True)
        found = timeline._long_waits(self.folder, timeline._hosts(self.folder, {}), stop, 0.0)
        return [round(duration) for duration in found.durations.values()]


class Process:
    """Its pid is one that no process can have."""

    target = SimpleNamespace(pid=1 << 23, followed=SimpleNamespace(state=SimpleNamespace(parent=1)))
    sampled = None

    def __init__(self, thread):
        self.threads = {0: thread}

    def is_stopped(self):
        return False

    def program(self):
        return SimpleNamespace(name="train.py", python=True)


@pytest.mark.parametrize(
    ("waits", "long"),
    [([20], [20]), ([4], []), ([1] * 20, []), ([8, 8, 8], []), ([8, 60], [60]), ([20, 3], [])],
    ids=["stuck", "brief", "fed at one line", "always slow", "slow and then stuck", "recovered"],
)
def test_a_wait_is_long_by_the_threads_own_standard(tmp_path, monkeypatch, waits, long):
    watched = Watched(tmp_path, monkeypatch, own("read"), reading("db:5432"))
    for seconds in waits:
        watched.run_and_wait(seconds)
    assert watched.durations() == long


def test_a_wait_that_the_stopping_signal_ended_still_counts(tmp_path, monkeypatch):
    watched = Watched(tmp_path, monkeypatch, own("read"), reading("db:5432"))
    watched.run_and_wait(100)
    watched.run_and_wait(10)
    assert watched.durations(stopped_ago=10) == [100]


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"waits":7}', b'{"waits":[{"pid":[]}]}'])
def test_a_damaged_snapshot_names_nobody(tmp_path, monkeypatch, damage):
    watched = Watched(tmp_path, monkeypatch, own("read"), LOCK)
    watched.run_and_wait(20)
    (path,) = tmp_path.glob("snapshot.*")
    assert movement.SNAPSHOT.fullmatch(path.name)
    path.write_bytes(damage)
    assert watched.durations() == []


@pytest.mark.parametrize(("sleeps", "is_a_poll"), [([2, 2], True), ([4], False)])
def test_a_thread_that_comes_back_to_its_sleep_is_a_timer(tmp_path, monkeypatch, sleeps, is_a_poll):
    watched = Watched(tmp_path, monkeypatch, own("monitor"), SLEEP, is_main=False)
    for seconds in sleeps:
        watched.run_and_wait(seconds)
    (process,) = watched.snapshots.take([watched.process], watched.now)["processes"]
    _, cause = process["threads"][0]["place"]
    assert Cause.from_stored(cause) == (poll(process["pid"]) if is_a_poll else SLEEP)


# The ending under a stall


@pytest.mark.parametrize(
    ("facts", "keeps_its_stacks"),
    [
        ({}, False),
        ({"main": False}, False),
        ({"main": False, "time": START}, True),
        ({"signal": "SIGSEGV"}, True),
        ({"cause": "limit_exceeded", "evidence": "past max_memory"}, True),
    ],
)
def test_only_a_death_that_the_stall_does_not_explain_keeps_its_last_stacks(facts, keeps_its_stacks):
    stopped = {"main": True, "time": START + 60 * SECOND, "cause": "killed", "signal": "SIGTERM", "evidence": ""}
    death = Death(**dict.fromkeys(Death._fields) | stopped | facts | {"stacks": "its stacks"})
    verdict = Verdict(**dict.fromkeys(Verdict._fields) | {"deaths": [death]})
    (after,) = endings.after_a_stall(verdict, START).deaths
    assert bool(after.stacks) == keeps_its_stacks
