"""Runs real programs and the real command line, as a user would."""

import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from tests.components.deadline import wait_until

MiB = 1 << 20
ROOT = Path(__file__).parent.parent

# Every script gets these, so that a test shows only what it is about.
PRELUDE = '''\
import os, signal, subprocess, sys, time
import instrument
from instrument import mark, monitored, profile
MiB = 1 << 20

def hold(mebibytes):
    """Memory that is really resident."""
    if not mebibytes or "t" not in getattr(sys, "abiflags", ""):
        return b"x" * (mebibytes * MiB)
    import mmap  # Free-threaded Python's allocator is slow to give memory back.
    return mmap.mmap(-1, mebibytes * MiB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)

def burn(seconds):
    """Use this much CPU on this thread."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(2000))

def wait_for(condition, timeout=60):
    end = time.monotonic() + timeout
    while not (found := condition()):
        assert time.monotonic() < end, "timed out"
        time.sleep(0.01)
    return found

'''


class Job:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.dir = self.folder / ".instrument"
        self._started = []
        self._scripts = 0

    def __enter__(self):
        return self

    def __exit__(self, kind, *rest):
        for process in self._started:
            if process.poll() is None:
                process.kill()
            process.wait()
            for stream in filter(None, (process.stdin, process.stdout, process.stderr)):
                with contextlib.suppress(OSError):
                    stream.close()
        try:
            if kind is None:
                self.wait_until_quiet()
        finally:
            for process in self.our_processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def environ(self, env=None):
        variables = os.environ | {"INSTRUMENT_TEST_JOB": str(self.folder)} | (env or {})
        return {name: str(value) for name, value in variables.items() if value is not None}

    def script(self, code, name=None, prelude=True):
        self._scripts += 1
        path = self.folder / (name or f"job{self._scripts if self._scripts > 1 else ''}.py")
        path.write_text(PRELUDE * prelude + textwrap.dedent(code))
        return path

    def command(self, argv, env=None, status=0, timeout=300, **options):
        """Run any command to its end. `status=None` accepts any exit status."""
        argv = list(map(str, argv))
        done = subprocess.run(
            argv, cwd=self.folder, env=self.environ(env), capture_output=True, text=True, timeout=timeout, **options
        )
        assert status is None or done.returncode == status, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def run(self, code, env=None, status=0, prefix=(), **options):
        return self.command([*prefix, sys.executable, self.script(code)], env, status, **options)

    def record(self, code, env=None, status=0, **options):
        """Run a script that must print no warning, and return its recording."""
        done = self.run(code, env, status, **options)
        assert "instrument:" not in done.stderr, done.stderr
        return self.load()

    def spawn(self, argv, env=None, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        argv = list(map(str, argv))
        process = subprocess.Popen(argv, cwd=self.folder, env=self.environ(env), text=True, **pipes | options)
        self._started.append(process)
        return process

    def start(self, code, env=None, prefix=(), **options):
        return self.spawn([*prefix, sys.executable, self.script(code)], env, **options)

    def cli(self, *arguments, env=None, status=0, **options):
        return self.command([sys.executable, "-m", "instrument", *arguments], env, status, **options)

    def report(self, *arguments):
        """The rows of `report --json`, by path."""
        rows = json.loads(self.cli("report", "--json", *arguments).stdout)["spans"]
        return {"/".join(row["path"]): row for row in rows}

    def load(self):
        import instrument

        return instrument.load(self.dir)

    def runs(self):
        """Oldest first. Within a second, their names are in no order."""
        files = sorted(self.dir.glob("*/run.json"), key=lambda path: (path.stat().st_mtime_ns, path))
        return [path.parent for path in files]

    def our_processes(self, module=""):
        """The samplers (`_sampler`) and exporters (`_export`) that this job's programs started."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                arguments = process.cmdline()
                ours = arguments[1:3] == ["-S", "-m"] and arguments[3].startswith(f"instrument.{module}")
                if ours and process.environ().get("INSTRUMENT_TEST_JOB") == str(self.folder):
                    found.append(process)
        return found

    def wait_until_quiet(self):
        # A sampler does its last work at a low priority, so a crowded machine can keep it for long.
        wait_until(lambda: not self.our_processes(), "our children to leave", timeout=120)


def past_any_stall(report):
    """A job that waits to be killed may stand for 5 s on a crowded machine, and its report then opens with that."""
    return re.sub(r"\ANothing (?:has )?moved .*\n(?:  .*\n)*\n?", "", report)


def tree(recording):
    """The spans as nested dicts of names. Spans with the same path are merged."""
    nodes = {span.span_id: span for span in recording.spans}
    root = {}

    def place(span):
        above = place(nodes[span.parent_id]) if span.parent_id in nodes else root
        return above.setdefault(span.name + " (killed)" * span.killed, {})

    for span in recording.spans:
        place(span)
    return root


def named(recording, name):
    (span,) = (span for span in recording.spans if span.name == name)
    return span
