"""What the tests of stacks share."""

import json
import sysconfig
import textwrap

import pytest

from instrument._capture.core import hot
from instrument._remote import access
from tests.components import pythons
from tests.missing import missing


def need_reader():
    if reason := access.why_no_reader():
        plain = hot.__file__.endswith(".py") and not sysconfig.get_config_var("Py_GIL_DISABLED")
        (pytest.skip if plain else missing)(reason)


every_python = pytest.mark.parametrize(
    "python", ["default", *(pytest.param(name, marks=pytest.mark.component) for name in pythons.NAMES[1:])]
)


def start(job, python, code, prefix=()):
    """Starts a script that prints a line when it is ready, and returns that line and its process."""
    need_reader()
    child = job.spawn([*prefix, pythons.need(python), "-I", job.script(code, "target.py", prelude=False)])
    ready = child.stdout.readline()
    assert ready, child.stderr.read()
    return ready, child


def interpreter_of(pid):
    from instrument._remote.runtime import Interpreter

    return Interpreter(pid)


# For scripts that never import us. `seen` returns once the recording holds a sample of that function.
UNEDITED = """\
import glob, os, signal, sys, time, zlib

def spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass

def seen(name):
    for path in glob.glob(".instrument/*/s-*.seg"):
        try:
            with open(path, "rb") as file:
                data, at, stream = file.read(), 68, None
        except FileNotFoundError:  # The size cap has just removed it.
            continue
        while size := int.from_bytes(data[at + 2 : at + 6], "little"):
            if data[at] == 0xF5 and zlib.crc32(data[at : at + size]) == 0x2144DF1C:
                stream = zlib.decompressobj(-15) if data[at + 1] else stream
                if f'["{name}",'.encode() in stream.decompress(data[at + 22 : at + size - 4]):
                    return True
            at += size
    return False

def until_seen(name=None, timeout=90):
    name, end = name or sys._getframe(1).f_code.co_name, time.monotonic() + timeout
    while not seen(name):
        assert time.monotonic() < end, f"{name} was never sampled"
        time.sleep(0.05)

"""


def unedited(job, code, name="job.py"):
    return job.script(UNEDITED + textwrap.dedent(code), name, prelude=False)


def line_of(script, text):
    (number,) = (number for number, line in enumerate(script.read_text().splitlines(), 1) if text in line)
    return number


def report(job, *arguments):
    return json.loads(job.cli("report", "--json", *arguments).stdout)


def by_name(functions):
    return {function["name"]: function for function in reversed(functions)}
