"""How far states and CPU are from what programs measure of themselves: python benchmarks/states.py [SECONDS]

Each program runs once alone, and once beside two busy processes for each core.
"""

import collections
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import clean_environment, print_table

from instrument._journal import layout
from instrument._recording.stacks import reader

# A program has a function `measured`, whose samples are compared. It adds the seconds of each state to `said`.
PROGRAM = """
import collections, gc, json, os, sys, threading, time
SECONDS, said = float(sys.argv[1]), collections.Counter()
# The main thread's. It stays open, since the collector's program reads it in every collection.
SCHEDSTAT = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

def queued():
    return int(os.pread(SCHEDSTAT, 100, 0).split()[1]) / 1e9

def repeat(step):
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        step()

def in_threads(count, work):
    threads = [threading.Thread(target=work) for _ in range(count)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

def by_counters(step, rest):
    wall, cpu, waited = time.monotonic(), time.thread_time(), queued()
    repeat(step)
    wall, cpu, waited = time.monotonic() - wall, time.thread_time() - cpu, queued() - waited
    said.update({{"cpu": cpu - said["gc"], "runnable": waited}})
    said[rest] += wall - cpu - waited
{}
time.sleep(1)
process_cpu = time.process_time()
main()
print(json.dumps([said, time.process_time() - process_cpu]))
"""
BURSTS = """
def main(): measured()
def measured(): by_counters(lambda: (sum(range(150_000)), time.sleep(0.003)), "sleep")
"""
COLLECTOR = """
index = [[number] for number in range(100_000)]
def note(phase, info): said["gc"] += {clock} * (1 if phase == "stop" else -1)
def main(): gc.callbacks.append(note); measured(); gc.callbacks.clear()
def step(): return [[number] for number in range(150_000)], sum(range(300_000))
def measured(): by_counters(step, "other")
"""
# One of the four has the GIL at any time, and that one has a CPU or waits for it.
GIL = """
def measured(): repeat(lambda: sum(n * n for n in range(1000)))
def main(barrier=threading.Barrier(4)):
    wall, cpu = time.monotonic(), time.process_time()
    in_threads(4, lambda: (barrier.wait(), measured()))
    wall, cpu = time.monotonic() - wall, time.process_time() - cpu
    said.update({"gil": 3 * wall, "cpu": cpu, "runnable": wall - cpu})
"""
POLARS = """
import polars
frame = polars.select(a=polars.int_range(3_000_000).hash())
def main(): measured()
def measured(): by_counters(lambda: frame.sort("a"), "native")
"""
BLAS = """
import numpy
matrix = numpy.ones((700, 700))
def main(): measured()
def measured(): by_counters(lambda: matrix @ matrix, "native")
"""
PROGRAMS = {
    "bursts of work and sleep": BURSTS,
    "the garbage collector": COLLECTOR.format(clock="(time.monotonic() - queued())"),
    # The kernel checks a thread's time slice when it reads its CPU clock, so that is where it tends to lose its CPU.
    "the same, reading a CPU clock": COLLECTOR.format(clock="time.thread_time()"),
    "four threads and the GIL": GIL,
    "a sort in Polars": POLARS,
    "a product in BLAS": BLAS,
}


@contextlib.contextmanager
def crowd(size):
    spinning = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(size)]
    try:
        yield
    finally:
        for process in spinning:
            process.kill()
            process.wait()


def compare(code, seconds):
    """Each state's share as the program gives it and as recorded, and the recorded CPU as a part of the process's."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "job.py").write_text(PROGRAM.format(code))
        command = [sys.executable, "-m", "instrument", "run", "-q", "job.py", str(seconds)]
        said, process_cpu = json.loads(subprocess.check_output(command, cwd=folder, env=clean_environment(folder)))
        recorded, cpu = collections.Counter(), 0.0
        for journal in reader.stack_journals(layout.runs(str(Path(folder, "runs")))[-1]):
            for sample in reader.samples(journal):
                if sample.wall and any(frame[0] == "measured" for frame in sample.stack):
                    recorded[sample.state.value] += sample.wall
                    cpu += sample.cpu
    said = collections.Counter(said)
    shares = {state: (said[state] / said.total(), recorded[state] / recorded.total()) for state in said | recorded}
    return shares, cpu / process_cpu


if __name__ == "__main__":
    rows = []
    for machine, size in ("alone", 0), ("crowded", 2 * len(os.sched_getaffinity(0))):
        for name, code in PROGRAMS.items():
            with crowd(size):
                shares, cpu = compare(code, float(sys.argv[1]) if sys.argv[1:] else 8)
            listed = [f"{state} {true:.0%}, {ours:.0%}" for state, (true, ours) in shares.items() if true + ours > 0.02]
            error = max(abs(true - ours) for true, ours in shares.values())
            rows.append([name, machine, "; ".join(listed), f"{100 * error:.1f}", f"{cpu:.0%}"])
    print_table(["program", "machine", "shares: true, recorded", "largest error in points", "CPU found"], rows)
