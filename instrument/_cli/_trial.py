"""For `doctor`: a real task in a program of its own, recorded into a folder that is then removed."""

from __future__ import annotations

import os
import select
import subprocess
import tempfile
import time
from subprocess import PIPE
from typing import Any, NamedTuple

from instrument._control import launch, rendezvous
from instrument._journal import layout
from instrument._kernel.tree import SAMPLER_MODULE

_PATIENCE = 15
_PROGRAM = f"""
import json, os, time, instrument
from instrument._recording.stacks.lookup import StackLookup
with instrument.monitored("trial") as task:
    end = time.monotonic() + {_PATIENCE}
    while not (sampled := bool(instrument.load().samples())) and time.monotonic() < end:
        time.sleep(0.05)
    while sampled and not (found := StackLookup(os.path.abspath("trial")).processes()) and time.monotonic() < end:
        time.sleep(0.05)
unread = found[0].unread if sampled and found else "the reader gave none"
print(json.dumps(vars(task.usage) | dict(sampled=sampled, unread=unread)))
"""
_REINSTALL = "install instrument and its dependencies again for this Python"


class Trial(NamedTuple):
    usage: dict[str, Any] | None = None
    failure: str = ""
    remedy: str = ""


class Reading(NamedTuple):
    version: str = ""
    failure: str = ""


def read_python(path: str) -> Reading:
    """Start that Python, and check it from outside as the reader of stacks would."""
    from instrument._remote import runtime

    # The path may be a script that starts the real one.
    code = (
        "import os, sys; print('%d %s' % (os.getpid(), sys.version.split()[0])); sys.stdout.flush(); sys.stdin.read()"
    )
    try:
        child = subprocess.Popen([path, "-c", code], stdin=PIPE, stdout=PIPE, stderr=subprocess.DEVNULL)
    except OSError as error:
        return Reading(failure=f"it cannot be started ({error.strerror})")
    with child:
        assert child.stdout is not None
        try:
            has_answered = select.select([child.stdout], [], [], _PATIENCE)[0]
            pid, _, version = (child.stdout.readline() if has_answered else b"").decode(errors="replace").partition(" ")
            if not pid.isdecimal():
                return Reading(failure="it did not run a trial program")
            runtime.Interpreter(int(pid))
        except runtime.NoInterpreter as error:
            return Reading(failure=str(error))
        finally:
            child.kill()
    return Reading(version.strip())


def run() -> Trial:
    if (python := launch.interpreter()) is None:
        return Trial(None, "one cannot be started from this Python", "send runs afterwards with: instrument export")
    if (base := rendezvous.control_base()) is None:
        return Trial(None, "no local temporary folder can be written", "set TMPDIR, or mount a tmpfs on /dev/shm")
    try:
        with tempfile.TemporaryDirectory(prefix="instrument-doctor-", dir=os.path.dirname(base)) as root:
            return _try(python, root, rendezvous.Control.of_run(base, os.path.join(root, "trial")))
    except (OSError, subprocess.TimeoutExpired) as error:
        why = getattr(error, "strerror", "it took too long")
        return Trial(None, f"a trial program could not run ({why})", "check the limits on processes and memory")


def _try(python: str, root: str, control: rendezvous.Control) -> Trial:
    # Nothing of the trial may reach the user's backend or join the user's run.
    variables = {k: v for k, v in launch._environment().items() if not k.startswith(("OTEL_", "INSTRUMENT_"))}
    variables |= {"INSTRUMENT_DIR": root, "INSTRUMENT_RUN_ID": "trial", "INSTRUMENT_GPU": "off"}

    def execute(*arguments: str) -> tuple[bytes, str]:
        done = subprocess.run([python, *arguments], cwd=root, env=variables, capture_output=True, timeout=4 * _PATIENCE)
        return done.stdout, done.stderr.decode(errors="replace").strip().rpartition("\n")[2]

    output, complaint = execute("-c", _PROGRAM)
    usage = layout.parse_json(output.strip().rpartition(b"\n")[2]) or None
    sampled = bool(usage and usage["sampled"])
    deadline = time.monotonic() + _PATIENCE
    while (os.path.isdir(control.path) if sampled else control.wake()) and time.monotonic() < deadline:
        time.sleep(0.02)
    control.remove(forget=True)
    if sampled:
        return Trial(usage)
    # The sampler has no terminal, so its error is found by importing it as it does.
    error = execute("-S", "-c", f"import {SAMPLER_MODULE}.loop")[1]
    why = error or complaint.removeprefix("instrument: ") or f"no sample came within {_PATIENCE} s"
    return Trial(usage, why, _REINSTALL if error else "check the limits on processes, and that /proc is mounted")
