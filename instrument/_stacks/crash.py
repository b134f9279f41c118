"""`INSTRUMENT_FAULTHANDLER`: a process that crashes leaves its stack in the control folder, for the sampler to record.

The file's first line is the process's facts as JSON. `faulthandler` writes the rest.
"""

from __future__ import annotations

import json
import re
import sys
from typing import Any

from instrument._journal import layout
from instrument._real import os, time
from instrument._stacks.log import Process, StackLog, Thread

SUFFIX = ".crash"
_FRAME = re.compile(rb'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_LOADERS_SIGNALS = "torch.utils.data._utils.signal_handling"
_descriptor: int | None = None


def enable(folder: str, facts: dict[str, Any]) -> None:
    """Not where the program has its own use for `faulthandler`, which writes to one file only."""
    import faulthandler

    global _descriptor
    if _descriptor is None and faulthandler.is_enabled():
        return
    path, earlier = os.path.join(folder, f"{os.getpid()}{SUFFIX}"), _descriptor
    _descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
    os.write(_descriptor, json.dumps(facts).encode() + b"\n")
    # Dumping the threads that are still running can itself crash.
    faulthandler.enable(_descriptor, all_threads=False)
    if earlier is not None:
        os.close(earlier)
        _outlast_the_handlers_of_a_loader()


def _outlast_the_handlers_of_a_loader() -> None:
    """A worker of PyTorch's `DataLoader` begins by installing handlers of its own, which replace ours.

    So in a fork we install ours again after that. `faulthandler` passes the signal on, and theirs still run.
    """
    import faulthandler

    module: Any = sys.modules.get(_LOADERS_SIGNALS)
    install_theirs = getattr(module, "_set_worker_signal_handlers", None)
    if install_theirs is None:
        return

    def install_both() -> None:
        faulthandler.disable()
        install_theirs()
        if _descriptor is not None:
            faulthandler.enable(_descriptor, all_threads=False)

    module._set_worker_signal_handlers = install_both


def record(path: str, log: StackLog) -> None:
    """Move what a process that has ended left in its file to the log. If it did not crash, that is nothing."""
    facts, _, dump = layout.read_file(path, 1 << 20).partition(b"\n")
    layout.remove(path)
    frames = [(_unescaped(name), _unescaped(file), int(line), 0) for file, line, name in _FRAME.findall(dump)]
    if not frames:
        return
    now = time.monotonic_ns()
    process = Process(log, layout.parse_json(facts) | {"crashed": True})
    thread = Thread(process, 0, 0, main=True)
    thread.see(now, tuple(reversed(frames)), 100)
    thread.lose(now)
    process.end()
    log.flush(now)


def _unescaped(text: bytes) -> str:
    """It writes ASCII, and leaves a backslash as it is."""
    return re.sub(rb"\\(?![xuU][0-9a-f]{2})", rb"\\\\", text).decode("unicode_escape", errors="replace")
