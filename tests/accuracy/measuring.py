"""Programs that measure the truth by their own means, and hand it back beside our figures."""

import json
import shutil
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

import instrument
from instrument import Usage
from tests.jobs import MiB

# None of this asks the counters that we read at a task's edges: CPU comes from each thread's or process's own
# clock, memory from the size of what was touched, and I/O from the bytes that were moved.
TOOLS = '''
import asyncio, atexit, dataclasses, json, mmap, threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
import multiprocessing
FORK = multiprocessing.get_context("fork")
used, truth = {}, {}

def task(name, **options):
    return monitored(name, on_finish=lambda usage: used.__setitem__(name, dataclasses.asdict(usage)), **options)

def spike(mebibytes):
    with mmap.mmap(-1, mebibytes * MiB, flags=mmap.MAP_PRIVATE) as area:
        area[:: mmap.PAGESIZE] = b"x" * (len(area) // mmap.PAGESIZE)

def move(read, write):
    with open("/dev/zero", "r+b", buffering=0) as file:
        assert len(file.read(read)) == read and file.write(bytes(write)) == write

def burner(seconds, then=""):
    """A command that uses this much CPU in all, and prints the exact figure as its last act."""
    code = f"import os, time\\n{then}\\nwhile time.process_time() < {seconds}: sum(range(2000))\\n"
    return [sys.executable, "-IS", "-c", code + "print(time.process_time(), flush=True); os._exit(0)"]

def run_burner(seconds, then=""):
    return float(subprocess.check_output(burner(seconds, then)))

def together(*functions):
    """Each on a thread of its own."""
    with ThreadPoolExecutor(len(functions)) as pool:
        for future in [pool.submit(function) for function in functions]:
            future.result()

def wait_for_sampler():
    with monitored("warm-up", interval="20ms"):
        wait_for(lambda: instrument.load().samples())
'''
EXACT_PEAK = {"INSTRUMENT_EXACT_PEAK": "1"}


def measure(job, code, env=None, before="", **options):
    """Returns each task's `Usage` by its name, and what the program put in `truth`."""
    program = before + TOOLS + textwrap.dedent(code) + "\nprint(json.dumps([used, truth]))\n"
    # As everywhere but on free-threaded Python, a new thread is not under the task that started it.
    done = job.run(program, {"PYTHON_THREAD_INHERIT_CONTEXT": 0} | (env or {}), **options)
    assert "instrument:" not in done.stderr, done.stderr
    used, truth = json.loads(done.stdout.splitlines()[-1])
    return {name: Usage(**fields) for name, fields in used.items()}, SimpleNamespace(**truth)


def in_plain_python(job):
    """Variables for a program that runs a copy without the compiled modules, so that a test can step into them."""
    plain = job.folder / "plain"
    # Another test's Python may be writing bytecode, to a file that it is about to rename.
    left_out = shutil.ignore_patterns("*.so", "*.pyc.*")
    shutil.copytree(Path(instrument.__file__).parent, plain / "instrument", ignore=left_out)
    return {"PYTHONPATH": plain}


def mebibytes(count):
    return pytest.approx(count * MiB, rel=0.03, abs=4 * MiB)


def seconds(count):
    return pytest.approx(count, rel=0.03, abs=0.005)


def moved(usage):
    return usage.read_bytes, usage.write_bytes
