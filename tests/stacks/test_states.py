"""The states that need no name for what is waited on and CPU, against programs that time themselves.

Each phase of a program is a function, and prints what the kernel's counters say of it. So the tests hold at any load.
"""

import collections
import inspect
import json
import os
import signal
import sys
import sysconfig
import textwrap

import pytest

from instrument._journal import layout
from instrument._recording.stacks import reader
from tests.components import pythons
from tests.components.deadline import wait_until
from tests.missing import linux_is_at_least
from tests.stacks.looking import look
from tests.stacks.programs import need_reader, unedited

pytestmark = pytest.mark.slow

TIMED = """
    import gc, hashlib, json, threading

    def queued():
        with open("/proc/thread-self/schedstat") as file:
            return int(file.read().split()[1]) / 1e9

    def timed(phase):
        clocks = dict(wall=time.monotonic, cpu=time.thread_time, process=time.process_time, runnable=queued)
        before = {name: clock() for name, clock in clocks.items()}
        more = phase() or {}
        print(json.dumps([phase.__name__, {name: clock() - before[name] for name, clock in clocks.items()} | more]))

    def in_threads(count, work):
        threads = [threading.Thread(target=work) for _ in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    until_seen("<module>")
"""

PURE_PYTHON = """
    def computes():
        spin(1)

    def collects():
        gc.disable()  # Or making the lists would set off collections that are not timed.
        index, spent, end = [[number] for number in range(300_000)], 0, time.monotonic() + 1.2
        while time.monotonic() < end:
            began = time.thread_time()
            for _ in range(5):  # Each change between the two kinds of work adds to the error of sampling.
                gc.collect()
            spent += time.thread_time() - began
            sum(range(2_500_000))
        return {"gc": spent}

    def contends():
        everyone.wait()
        def holds_or_waits():
            spin(1.2)
        holds_or_waits()
    everyone = threading.Barrier(4)
    def holds_no_gil(data=bytes(8 << 20)):
        end = time.monotonic() + 1
        while time.monotonic() < end:
            hashlib.md5(data)
    def contend(): in_threads(4, contends)
    def hash_in_threads(): in_threads(2, holds_no_gil)

    def is_short():
        sum(range(150_000))
    def start_short_threads():
        end = time.monotonic() + 1.2
        while time.monotonic() < end:
            in_threads(4, is_short)

    def wakes_among_many():
        time.sleep(0.6)
        began = time.thread_time()
        spin(0.4)
        woken["woken_cpu"] = time.thread_time() - began
    def rest():
        never = threading.Event()
        for _ in range(100):
            threading.Thread(target=never.wait, daemon=True).start()
        in_threads(1, wakes_among_many)
        return woken
    woken = {}

    for phase in computes, collects, contend, hash_in_threads, start_short_threads, rest:
        timed(phase)
"""

# The C library's threads stand for a library's, and `strlen` of a long text for their work.
NATIVE = """
    import ctypes
    libc = ctypes.CDLL(None)
    text = ctypes.create_string_buffer(b"x" * (64 << 20))

    def sets_them_to_work():
        end = time.monotonic() + 1
        while time.monotonic() < end:
            threads = [ctypes.c_ulong(), ctypes.c_ulong()]
            for thread in threads:
                libc.pthread_create(ctypes.byref(thread), None, libc.strlen, text)
            for thread in threads:
                libc.pthread_join(thread, None)

    def alone(): sets_them_to_work()
    def in_a_worker(): sets_them_to_work()
    # The worker stays a while. Just as a Python thread ends, short native threads pass for short Python ones.
    def delegates(): in_threads(1, lambda: (in_a_worker(), time.sleep(0.6)))

    def one_suspect(): sets_them_to_work()
    def other_suspect(): sets_them_to_work()
    def two_at_once():
        other = threading.Thread(target=other_suspect)
        other.start()
        one_suspect()
        other.join()

    for phase in alone, delegates, two_at_once:
        timed(phase)
"""


CROWD = """
    import atexit, subprocess
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    spins = ["sh", "-c", f"while [ -e /proc/{os.getpid()} ]; do :; done"]
    atexit.register(subprocess.Popen(spins).kill)
"""
# A phase has only a hundred samples, and on a loaded machine fewer. `benchmarks/states.py` measures the error.
POINTS = 0.12


class Timed:
    """What a program said of its phases, and what was recorded of them."""

    def __init__(self, job, code, python=sys.executable):
        need_reader()
        done = job.cli("run", "-q", python, unedited(job, TIMED + code))
        self.said = dict(map(json.loads, done.stdout.splitlines()))
        (run,) = layout.runs(str(job.dir))
        self.samples = [sample for journal in reader.stack_journals(run) for sample in reader.samples(journal)]

    def under(self, function):
        return [
            sample for sample in self.samples if sample.wall and any(frame[0] == function for frame in sample.stack)
        ]

    def wall(self, function, wanted=lambda sample: True):
        return sum(sample.wall for sample in self.under(function) if wanted(sample))

    def shares(self, function):
        walls = collections.Counter()
        for sample in self.under(function):
            walls[sample.state.value] += sample.wall
        return collections.Counter({state: wall / walls.total() for state, wall in walls.items()})

    def cpu(self, *functions):
        return sum(sample.cpu for function in functions for sample in self.under(function))


def about(seconds):
    return pytest.approx(seconds, rel=0.15, abs=0.06)


@pytest.mark.parametrize("crowd", ["", CROWD], ids=["alone", "crowded"])
def test_states_and_cpu_are_what_the_program_measured_of_itself(job, crowd):
    timed = Timed(job, crowd + PURE_PYTHON)

    said, shares = timed.said["computes"], timed.shares("computes")
    assert shares["runnable"] == pytest.approx(said["runnable"] / said["wall"], abs=POINTS)
    assert shares["cpu"] + shares["runnable"] > 1 - POINTS
    assert timed.cpu("computes") == about(said["cpu"])

    said, shares = timed.said["collects"], timed.shares("collects")
    assert shares["gc"] == pytest.approx(said["gc"] / said["wall"], abs=POINTS)

    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert timed.shares("holds_or_waits")["gil"] == pytest.approx(3 / 4, abs=POINTS)
        holding = timed.wall("holds_or_waits", lambda sample: sample.holds_gil)
        assert holding / timed.wall("holds_or_waits") == pytest.approx(1 / 4, abs=POINTS)
    assert timed.cpu("contends") == about(timed.said["contend"]["process"])

    assert timed.shares("holds_no_gil")["gil"] < POINTS
    assert timed.wall("holds_no_gil", lambda sample: sample.holds_gil) < 0.1

    # Most of these threads are never seen, and none is seen twice.
    in_short_threads = timed.cpu("Thread._bootstrap", "_bootstrap") - timed.cpu(
        "contends", "holds_no_gil", "wakes_among_many"
    )
    used = timed.said["start_short_threads"]["process"]
    assert used / 2 < in_short_threads + timed.cpu("start_short_threads") < used * 1.15 + 0.06

    assert timed.cpu("wakes_among_many") == about(timed.said["rest"]["woken_cpu"])


def test_native_threads_cpu_goes_to_the_line_that_alone_can_have_set_them_to_work(job):
    timed = Timed(job, NATIVE)
    for function, phase in ("alone", "alone"), ("in_a_worker", "delegates"):
        assert timed.cpu(function) == about(timed.said[phase]["process"])
        shares = timed.shares(function)
        assert shares["native"] > 0.5
        assert shares["lock"] < POINTS
    # Until its worker has been seen, the thread that starts it is the only suspect.
    assert timed.shares("delegates")["native"] < POINTS
    assert timed.cpu("one_suspect", "other_suspect") < timed.said["two_at_once"]["process"] / 2


BURSTS = """
    def bursts():
        end = time.monotonic() + 6
        while time.monotonic() < end:
            spin(0.001)
            time.sleep(0.001)

    timed(bursts)
"""


def test_bursts_shorter_than_a_time_slice_are_seen_by_a_reader_on_the_same_core(job):
    if not linux_is_at_least(6, 12):
        pytest.skip("a thread can choose its time slice only from Linux 6.12")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        timed = Timed(job, BURSTS)
    finally:
        os.sched_setaffinity(0, cores)
    said = timed.said["bursts"]
    asleep = 1 - (said["cpu"] + said["runnable"]) / said["wall"]
    # A reader that waits for each burst to end is about 25 points too high.
    assert timed.shares("bursts")["sleep"] == pytest.approx(asleep, abs=0.15)


ONE_OF_EACH = """
    import gc, sys, threading, time
    index = [[number] for number in range(100_000)]
    def collects():
        while True:
            gc.collect()
            time.sleep(0.01)
    def spins():
        while True:
            pass
    threading.Thread(target=spins, daemon=True).start()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    print(getattr(sys, "_is_gil_enabled", lambda: True)(), flush=True)
    collects()
"""
LOOK = """
    import subprocess, sys, time
    from pathlib import Path
    from instrument._remote.process import open_process

    pid, wanted, seen = int(sys.argv[1]), set(sys.argv[2:]), set()
    for file in Path(f"/proc/{pid}/task").glob("*/syscall"):
        subprocess.run(["mount", "--bind", "/dev/null", file], check=True)
    process = open_process(pid)
    while not wanted <= seen:
        time.sleep(0.01)
        for thread, stack, cause in look(process):
            assert not thread.call
            seen.add(f"{stack[-1][0].rpartition('.')[2]}:{cause.state.value}")
"""


@pytest.mark.parametrize("python", pythons.NAMES)
def test_the_gil_and_the_collector_are_found_in_every_python(job, python):
    need_reader()
    from instrument._remote.process import open_process

    program = job.spawn([pythons.need(python), job.script(ONE_OF_EACH, prelude=False)])
    has_gil = program.stdout.readline() == "True\n"
    process, seen = open_process(program.pid), set()
    wanted = {("collects", "gc"), ("wait", "lock"), ("spins", "gil" if has_gil else "cpu")}

    def has_seen_all():
        seen.update((stack[-1][0].rpartition(".")[2], cause.state.value) for _, stack, cause in look(process))
        return wanted <= seen

    wait_until(has_seen_all, f"the states {wanted}")


@pytest.mark.skipif(bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="it waits for a wait for the GIL")
def test_states_are_told_where_the_kernel_hides_system_calls(job):
    need_reader()
    if os.geteuid() or job.command(["unshare", "-m", "true"], status=None).returncode:
        pytest.skip("hiding a file of /proc needs the right to mount")
    program = job.spawn([sys.executable, job.script(ONE_OF_EACH, prelude=False)])
    program.stdout.readline()
    script = job.script(inspect.getsource(look) + textwrap.dedent(LOOK), prelude=False)
    job.command(["unshare", "-m", sys.executable, script, program.pid, "collects:gc", "spins:gil", "wait:lock"])


def test_no_thread_of_a_stopped_process_waits_for_the_gil_or_a_lock(job):
    need_reader()
    from instrument._remote.process import open_process

    program = job.spawn([sys.executable, job.script(ONE_OF_EACH, prelude=False)])
    program.stdout.readline()
    process = open_process(program.pid)

    def stopped():
        return [cause.waits_on == "SIGCONT" for _, _, cause in look(process)]

    wait_until(lambda: stopped() == [False] * 3, "three threads")
    program.send_signal(signal.SIGSTOP)
    wait_until(lambda: stopped() == [True] * 3, "every thread to be stopped")
    program.send_signal(signal.SIGCONT)
    wait_until(lambda: stopped() == [False] * 3, "every thread to go on")
