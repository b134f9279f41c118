"""What stacks cost, beside py-spy, and how far the two agree: python benchmarks/stacks.py [SECONDS]"""

import collections
import contextlib
import json
import os
import resource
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
# Long enough for the reader to start, and to spend what it has saved up.
WARM_UP = 3

# Threads of 30 distinct frames. All run: hashing a large buffer releases the GIL, so none can be skipped as idle.
THREADS = """
import hashlib, sys, threading
def work(data=bytes(1 << 20)):
    while True:
        hashlib.md5(data)
call = work
for level in range(26):
    exec(compile(f"def level{level}(call=call): call()", __file__, "exec"))
    call = globals()[f"level{level}"]
for _ in range(int(sys.argv[1]) - 1):
    threading.Thread(target=call).start()
(lambda: (lambda: call())())()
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


@contextlib.contextmanager
def running(code, *arguments, **variables):
    """Yields the job's folder, its main process and the wrapper's."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "job.py").write_text(code)
        command = [sys.executable, "-m", "instrument", "run", "-q", "job.py", *map(str, arguments)]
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


def watch(folder, seconds):
    """The reader's share of a core, its samples a second, its bytes a second, and the memory that is its alone."""
    reader = reader_of(folder)

    def counters():
        cpu = time.clock_gettime(~reader.pid << 3 | 2)
        return time.monotonic(), cpu, reader.num_ctx_switches().voluntary, recorded_bytes(folder)

    before = counters()
    time.sleep(seconds)
    wall, *grown = (b - a for a, b in zip(before, counters(), strict=True))
    return *(each / wall for each in grown), reader.memory_full_info().uss


def py_spy(pid, seconds, output, *options):
    """Its CPU time."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [PY_SPY, "record", "-p", pid, "-d", seconds, "-r", 100, "-f", "raw", "-o", output, *options]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def py_spy_sample(pid, seconds, output, threads):
    """Of a long recording less a short one, which leaves its start-up out."""
    measured = []
    for duration in (1, 1 + seconds):
        cpu = py_spy(pid, duration, output, "--nonblocking", "--idle")
        measured.append((cpu, sum(int(line.rpartition(" ")[2]) for line in output.read_text().splitlines()) / threads))
    return (measured[1][0] - measured[0][0]) / (measured[1][1] - measured[0][1])


def cost_of_a_sample(seconds):
    rows = []
    for threads in (1, 9):
        with running(THREADS, threads) as (folder, job, _):
            share, rate, _, _ = watch(folder, seconds)
            ours, theirs = share / rate, py_spy_sample(job.pid, seconds, folder / "spy", threads)
        rows.append([threads, f"{ours * 1e6:.0f} µs", f"{theirs * 1e6:,.0f} µs", f"{theirs / ours:.1f}×", "10×"])
    print_table(["threads of 30 frames", "a sample", "py-spy --nonblocking", "ratio", "target"], rows)


def cost_of_a_run(seconds):
    rows = []
    for name, code, argument, target in (
        ("one busy process", REAL, 1e6, "1.5%, 2 kB/s"),
        ("a tree of 50, each at work every 20 ms", TREE, 10_000, "3%"),
    ):
        with running(code, argument) as (folder, _, _):
            share, rate, written, memory = watch(folder, seconds)
        rows.append([name, f"{share:.2%}", f"{rate:.0f}", f"{written / 1e3:.2f}", f"{memory / 2**20:.1f} MiB", target])
    print_table(["job", "share of a core", "samples/s", "kB/s", "own memory", "target"], rows)


def agreement(seconds):
    """py-spy pauses the program here, so that its stacks are exact. Both see the same stretch of it."""
    theirs, names = collections.Counter(), ("parse", "compare", "tokens", "show", "count")
    with running(REAL, 1e6) as (folder, job, _):
        began = time.strftime("%Y-%m-%dT%H:%M:%S")
        py_spy(job.pid, seconds, folder / "spy", "--idle")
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
    cost_of_a_sample(duration)
    cost_of_a_run(duration)
    agreement(3 * duration)
