"""The states that need no name for what is waited on and CPU, against programs that time themselves.

Each phase of a program is a function, and prints what the kernel's counters say of it. So the tests hold at any load.
"""

import collections
import json

import pytest

from instrument._journal import layout
from instrument._recording.stacks import reader
from tests.jobs import Job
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
        index, spent, end = [[number] for number in range(300_000)], 0, time.monotonic() + 1.5
        gc.disable()
        while time.monotonic() < end:
            began = time.thread_time()
            gc.collect()
            spent += time.thread_time() - began
            sum(range(500_000))
        return {"gc": spent}

    def contends():
        spin(1.5)
    def holds_no_gil(data=bytes(8 << 20)):
        end = time.monotonic() + 1
        while time.monotonic() < end:
            hashlib.md5(data)
    def contend(): in_threads(4, contends)
    def hash_in_threads(): in_threads(2, holds_no_gil)

    def is_short():
        sum(range(150_000))
    def start_short_threads():
        end = time.monotonic() + 1.5
        while time.monotonic() < end:
            in_threads(4, is_short)

    def wakes_among_many():
        time.sleep(0.6)
        began = time.thread_time()
        spin(0.4)
        woken["cpu"] = time.thread_time() - began
    def rest():
        never, threads = threading.Event(), []
        for _ in range(100):
            threading.Thread(target=never.wait, daemon=True).start()
        in_threads(1, wakes_among_many)
        return woken
    woken = {}

    for phase in computes, collects, contend, hash_in_threads, start_short_threads, rest:
        timed(phase)
"""

# The C library's own threads stand for a library's: `crc32` over a large buffer is a function that they can run.
NATIVE = """
    import ctypes
    libc = ctypes.CDLL(None)
    text = ctypes.create_string_buffer(b"x" * (64 << 20))

    def sets_them_to_work(seconds=1.5):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            threads = [ctypes.c_ulong(), ctypes.c_ulong()]
            for thread in threads:
                libc.pthread_create(ctypes.byref(thread), None, libc.strlen, text)
            for thread in threads:
                libc.pthread_join(thread, None)

    def delegates():
        began = time.process_time()
        def in_a_worker():
            sets_them_to_work()
        in_threads(1, in_a_worker)

    def alone(): sets_them_to_work()

    for phase in alone, delegates:
        timed(phase)
"""


class Timed:
    """What a program said of its phases, and what was recorded of them."""

    def __init__(self, folder, code, cores=None):
        need_reader()
        with Job(folder) as job:
            pin = f"    os.sched_setaffinity(0, {cores})\n" if cores else ""
            done = job.cli("run", "-q", unedited(job, pin + TIMED + code))
        self.said = dict(map(json.loads, done.stdout.splitlines()))
        (run,) = layout.runs(str(job.dir))
        self.samples = [sample for journal in reader.stack_journals(run) for sample in reader.samples(journal)]

    def under(self, function):
        return [sample for sample in self.samples if any(frame[0] == function for frame in sample.stack)]

    def shares(self, function):
        walls = collections.Counter()
        for sample in filter(lambda sample: sample.wall, self.under(function)):
            walls[sample.state.value] += sample.wall
        return collections.Counter({state: wall / walls.total() for state, wall in walls.items()})

    def cpu(self, *functions):
        return sum(sample.cpu for function in functions for sample in self.under(function))


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return Timed(tmp_path_factory.mktemp("states"), PURE_PYTHON)


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return Timed(tmp_path_factory.mktemp("native"), NATIVE)
