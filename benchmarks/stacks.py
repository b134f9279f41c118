"""What stacks cost beside two other samplers, and how far they agree with py-spy: python benchmarks/stacks.py [SECONDS]

Python 3.15's sampler reads only 3.15, so the jobs run on that where it is installed. py-spy cannot read 3.15, and gets
the same job on this Python. Name jobs after the seconds to measure only those.
"""

import collections
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness import clean_environment, print_table

from instrument._journal import format, layout
from instrument._recording.stacks import reader as stack_reader

PY_SPY = shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
COMPONENTS = Path(os.environ.get("INSTRUMENT_TEST_COMPONENTS") or Path.home() / ".cache" / "instrument-components")
PYTHON_315 = shutil.which("python", path=COMPONENTS / "python" / "3.15" / "bin") or shutil.which("python3.15")
# Long enough for the reader to start, and to spend what it has saved up.
WARM_UP = 3

# One busy thread of 30 distinct frames, beside as many idle ones as it is told.
DEEP = """
import sys, threading
def work():
    while True:
        total = sum(range(1000))
        text = str(total)
call = work
for level in range(28):
    exec(compile(f"def level{level}(call=call): call()", __file__, "exec"))
    call = globals()[f"level{level}"]
for _ in range(int(sys.argv[1])):
    threading.Thread(target=threading.Event().wait).start()
call()
"""
# A real program: its stacks differ from each sample to the next.
REAL = """
import ast, difflib, inspect, json, pprint, sys, time, tokenize
def parse(source): return ast.unparse(ast.parse(source))
def compare(a, b): return list(difflib.ndiff(a.splitlines()[:150], b.splitlines()[:150]))
def tokens(source): return [t.string for t in tokenize.generate_tokens(iter(source.splitlines(True)).__next__)]
def show(words): return pprint.pformat(words), json.dumps([{w: 1} for w in words], indent=1)
def count(words):
    counts = {}
    for word in words * 20:
        counts[word] = counts.get(word, 0) + 1
sources, end = [inspect.getsource(m) for m in (ast, json, pprint, tokenize)], time.monotonic() + float(sys.argv[1])
while time.monotonic() < end:
    for source in sources:
        compare(source, parse(source))
        show(words := tokens(source))
        count(words)
"""
TREE = """
import os, sys, time
for _ in range(49):
    if not os.fork():
        break
while True:
    sum(range(int(sys.argv[1])))
    time.sleep(0.02)
"""
# All but so many of the tasks queue for a semaphore. The loop wakes hundreds of times a second.
TASKS = """
import asyncio, random, sys
async def fetch(slots, longest):
    while True:
        async with slots:
            await asyncio.sleep(random.random() * longest)
async def main(at_work):
    slots = asyncio.Semaphore(at_work)
    await asyncio.gather(*(fetch(slots, at_work / 250) for _ in range(10_000)))
asyncio.run(main(int(sys.argv[1])))
"""


@contextlib.contextmanager
def running(code, argument, python=sys.executable, **variables):
    """Yields the job's folder, its main process and the wrapper's."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "job.py").write_text(code)
        command = [sys.executable, "-m", "instrument", "run", "-q", python, "job.py", str(argument)]
        wrapper = psutil.Popen(command, cwd=folder, env=clean_environment(folder, **variables))
        try:
            time.sleep(WARM_UP)
            while not (found := [child for child in wrapper.children() if "job.py" in child.cmdline()]):
                time.sleep(0.1)
            yield Path(folder), found[0], wrapper
        finally:
            with contextlib.suppress(psutil.Error):
                for child in wrapper.children(recursive=True):
                    child.kill()
            wrapper.wait()


def reader_of(folder):
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if "instrument._stacks" in process.cmdline() and process.environ().get("INSTRUMENT_DIR", "").startswith(
                str(folder)
            ):
                return process
    raise SystemExit("the stack reader is not running. See why with: instrument doctor")


def recorded_bytes(folder):
    run, total = layout.runs(str(folder / "runs"))[-1], 0
    for journal in stack_reader.stack_journals(run):
        for number in journal.segments:
            data, at = Path(layout.segment_path(run, journal.name, number)).read_bytes(), format.RECORDS_AT
            while size := format.whole_size(data, at):
                at += size
            total += at
    return total


def rounds_between(folder, start, end):
    """How many rounds the recording has between two readings of `time.time_ns`."""
    journals = stack_reader.stack_journals(layout.runs(str(folder / "runs"))[-1])
    segments = [stack_reader.StackSegment(journal, number) for journal in journals for number in journal.segments]
    return sum(start <= moment < end for segment in segments for part in segment.parts() for moment in part.rounds)


def share_of_a_core(pids, seconds):
    def cpu():
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)

    before = cpu()
    time.sleep(seconds)
    return (cpu() - before) / seconds


def our_cost(code, argument, seconds):
    """The reader's share of a core, its samples a second, its bytes a second, and the memory that is its alone."""
    with running(code, argument, PYTHON_315 or sys.executable) as (folder, _, _):
        reader = reader_of(folder)
        size, start = recorded_bytes(folder), time.time_ns()
        share = share_of_a_core([reader.pid], seconds)
        end, written = time.time_ns(), recorded_bytes(folder) - size
        time.sleep(1.2)  # Where nothing changes, the rounds are written once a second.
        return share, rounds_between(folder, start, end) / seconds, written / seconds, reader.memory_full_info().uss


def peer(python, code, argument, seconds, command):
    """The share of a core of a sampler that is attached to the job, once it has started. `command` takes the pid."""
    with running(code, argument, python, INSTRUMENT_STACKS="off") as (folder, job, _):
        sampler = psutil.Popen(command(str(job.pid)), cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            time.sleep(WARM_UP)
            return f"{share_of_a_core([sampler.pid], seconds):.2%}" if sampler.poll() is None else "failed"
        finally:
            sampler.kill()
            sampler.wait()


def python_sampler(code, argument, seconds, rate):
    # It takes a process of its own for each of a tree's.
    if not PYTHON_315 or code is TREE:
        return "–"
    options = ["--all-threads", "--collapsed", "-r", str(rate)]
    return peer(
        PYTHON_315,
        code,
        argument,
        seconds,
        lambda pid: [PYTHON_315, "-m", "profiling.sampling", "attach", *options, pid],
    )


def py_spy(code, argument, seconds, rate):
    if not PY_SPY:
        return "–"
    options = ["--nonblocking", "--idle", "--subprocesses", "-f", "raw", "-o", "spy", "-r", str(rate)]
    return peer(sys.executable, code, argument, seconds, lambda pid: [PY_SPY, "record", *options, "-p", pid])


JOBS = {
    "busy": ("one busy thread of 30 frames", DEEP, 0, "3.15's or less"),
    "real": ("a real program", REAL, 1e6, "–"),
    "idle": ("the busy thread and 200 idle ones", DEEP, 200, "50/s in 3%"),
    "tree": ("a tree of 50, each at work every 20 ms", TREE, 10_000, "50/s in 3%"),
    "tasks": ("10,000 asyncio tasks", TASKS, 10_000, "3%"),
    "queued": ("the same, with all but 10 in a queue", TASKS, 10, "3%"),
}


def cost(seconds, names):
    """Ours is given the default interval, and slows down if it must. The others get the rate that it really took."""
    rows = []
    for name, code, argument, target in map(JOBS.get, names):
        share, rate, written, memory = our_cost(code, argument, seconds)
        peers = [measure(code, argument, seconds, round(rate)) for measure in (python_sampler, py_spy)]
        sizes = f"{written / 1e3:.2f}", f"{memory / 2**20:.1f} MiB"
        rows.append([name, f"{rate:.0f}", f"{share:.2%}", *peers, target, *sizes])
    peers = ["profiling.sampling", "py-spy --nonblocking"]
    print_table(["job", "samples/s", "share of a core", *peers, "target", "kB/s", "own memory"], rows)


def agreement(seconds):
    """py-spy pauses the program here, so that its stacks are exact. Both see the same stretch of it."""
    theirs, names = collections.Counter(), ("parse", "compare", "tokens", "show", "count")
    with running(REAL, 1e6) as (folder, job, _):
        began = time.strftime("%Y-%m-%dT%H:%M:%S")
        options = ["--idle", "-d", str(seconds), "-r", "100", "-f", "raw", "-o", folder / "spy"]
        subprocess.run([PY_SPY, "record", *options, "-p", str(job.pid)], check=True, capture_output=True)
        command = [sys.executable, "-m", "instrument", "report", "--json", "--since", began]
        report = json.loads(subprocess.check_output(command, cwd=folder, env=clean_environment(folder)))
        for line in (folder / "spy").read_text().splitlines():
            stack, _, count = line.rpartition(" ")
            theirs.update({name: int(count) for name in names if f";{name} (job.py" in stack})
    ours = {each["name"]: each["total_time"] for each in report["functions"] if each["file"] == "job.py"}
    shares = [(name, ours[name] / sum(map(ours.get, names)), theirs[name] / theirs.total()) for name in names]
    rows = [[name, f"{a:.1%}", f"{b:.1%}", f"{100 * (a - b):+.1f}"] for name, a, b in shares]
    print_table(["function", "instrument", "py-spy", "points"], rows)


if __name__ == "__main__":
    duration = int(sys.argv[1]) if sys.argv[1:] else 8
    cost(duration, sys.argv[2:] or JOBS)
    if PY_SPY and not sys.argv[2:]:
        agreement(3 * duration)
