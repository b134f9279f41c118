"""Runs a command of ours on a real pseudo-terminal."""

import contextlib
import os
import pty
import sys


@contextlib.contextmanager
def terminal(job, *arguments, env=None):
    """Yields the process, and a function that waits for more output and returns all so far."""
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    variables = {"TERM": "xterm", "COLUMNS": "80", "NO_COLOR": None} | (env or {})
    process = job.spawn([sys.executable, "-m", "instrument", *arguments], variables, **streams)
    os.close(theirs)
    received = bytearray()

    def read(until=None):
        with contextlib.suppress(OSError):
            while (until is None or until.encode() not in received) and (chunk := os.read(ours, 65536)):
                received.extend(chunk)
        return received.decode(errors="replace")

    try:
        yield process, read
    finally:
        os.close(ours)


def in_terminal(job, *arguments, env=None):
    with terminal(job, *arguments, env=env) as (process, read):
        text = read()
        assert process.wait() == 0, text
    return text
