"""The workloads of accuracy.py. Each takes `watch`, which runs a function under a monitor and returns its figures.

Each returns the truth and those figures. Run as a program, this does one workload unwatched and prints its truth.
"""

import mmap
import os
import subprocess
import sys
import threading
import time
from collections import namedtuple

MiB = 1 << 20
Workload = namedtuple("Workload", "title figure run as_command settings")
WORKLOADS = []


def workload(title, figure, as_command=True, **settings):
    """`as_command` is false where the task is only a part of what the process does. `settings` are variables."""
    return lambda run: WORKLOADS.append(Workload(title, figure, run, as_command, settings))


def resident():
    """By a walk of the page tables, which none of the monitors' peak marks comes from."""
    with open("/proc/self/smaps_rollup") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith("Rss:"))


def spike(size, held_for=0):
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        time.sleep(held_for)


def burn(seconds):
    start = time.thread_time()
    while time.thread_time() < start + seconds:
        sum(range(2000))
    return time.thread_time() - start


def watching(watch, function):
    """For a function that returns the truth."""
    truth = []
    figures = watch(lambda: truth.append(function()))
    return truth[0], figures


def timed(function):
    """The CPU of this process during the function, or of the whole command, and what it says that others used."""
    start = time.process_time() if __name__ != "__main__" else 0.0
    return (function() or 0.0) + time.process_time() - start


def brief_spike(held_for=0):
    time.sleep(0.33)
    before = resident()
    spike(150 * MiB, held_for)
    time.sleep(0.3)
    return before + 150 * MiB


@workload("peak: 150 MiB, freed as soon as it is filled", "memory")
def _(watch):
    return watching(watch, brief_spike)


@workload("peak: the same, after a spike of 400 MiB before the task", "memory", as_command=False)
def _(watch):
    spike(400 * MiB)
    return watching(watch, brief_spike)


@workload("peak: the same, with `INSTRUMENT_EXACT_PEAK=1`", "memory", as_command=False, INSTRUMENT_EXACT_PEAK="1")
def _(watch):
    spike(400 * MiB)
    return watching(watch, brief_spike)


@workload("peak: 150 MiB held for 30 ms, after a spike of 400 MiB", "memory", as_command=False)
def _(watch):
    spike(400 * MiB)
    return watching(watch, lambda: brief_spike(0.03))


@workload("peak: 300 MiB shared with three forked children", "memory")
def _(watch):
    def task():
        shared, children = b"x" * (300 * MiB), []
        for _ in range(3):
            if (pid := os.fork()) == 0:
                time.sleep(2.5)
                os._exit(0)
            children.append(pid)
        truth = resident()
        for pid in children:
            os.waitpid(pid, 0)
        del shared
        return truth

    return watching(watch, task)


def run_and_time(command):
    child = subprocess.Popen(command)
    _, child.returncode, used = os.wait4(child.pid, 0)
    return used.ru_utime + used.ru_stime


def burner(seconds):
    return [sys.executable, "-IS", "-c", f"import time\nwhile time.process_time() < {seconds}: sum(range(2000))"]


@workload("CPU: 40 short subprocesses", "cpu")
def _(watch):
    return watching(watch, lambda: timed(lambda: sum(run_and_time(burner(0.03)) for _ in range(40))))


@workload("CPU: 5 grandchildren, through a shell", "cpu")
def _(watch):
    command = ["sh", "-c", 'for _ in 1 2 3 4 5; do "$@"; done', "sh", *burner(0.2)]
    return watching(watch, lambda: timed(lambda: run_and_time(command)))


@workload("CPU: a pool that was busy before the task and outlives it", "cpu", as_command=False)
def _(watch):
    import multiprocessing

    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(burn, [0.3] * 2)
        return watching(watch, lambda: timed(lambda: sum(pool.map(burn, [0.25] * 4))))


@workload("CPU: numpy's BLAS on 2 threads", "cpu")
def _(watch):
    import numpy

    def multiply():
        matrix, start = numpy.ones((800, 800)), time.process_time()
        while time.process_time() < start + 1:
            matrix @ matrix

    return watching(watch, lambda: timed(multiply))


@workload("CPU: a task of 20 ms", "cpu", as_command=False)
def _(watch):
    return watching(watch, lambda: burn(0.02))


@workload("CPU: an idle task, beside a busy one in another thread", "cpu", as_command=False)
def _(watch):
    began, over = threading.Event(), threading.Event()

    def busy():
        began.wait()
        watch(lambda: burn(1))
        over.set()

    def idle():
        start = time.thread_time()
        began.set()
        over.wait()
        return time.thread_time() - start

    threading.Thread(target=busy).start()
    return watching(watch, idle)


@workload("read: 64 MiB, by 8 short subprocesses", "read")
def _(watch):
    def task():
        time.sleep(0.2)
        for _ in range(8):
            subprocess.run(["dd", "if=/dev/zero", "of=/dev/null", "bs=1M", "count=8", "status=none"], check=True)
        return 64 * MiB

    return watching(watch, task)


@workload("read: nothing, for half a second", "read", as_command=False)
def _(watch):
    return watching(watch, lambda: time.sleep(0.5) or 0)


if __name__ == "__main__":
    print(WORKLOADS[int(sys.argv[1])].run(lambda function: function())[0])
