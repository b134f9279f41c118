"""What this process was started with, and by whom."""

from __future__ import annotations

import sys

from instrument._kernel.files import HAS_PROC, read
from instrument._kernel.process import proc_is_ours
from instrument._kernel.refusals import tolerated
from instrument._real import os


def environment() -> dict[str, str]:
    """The variables as they were at `exec`. Empty where the system does not tell."""
    if sys.platform == "win32":
        return {}
    if not HAS_PROC:
        from instrument._kernel import portable

        return portable.own_environment()
    entries = (os.fsdecode(entry).partition("=") for entry in (read("/proc/self/environ") or b"").split(b"\0"))
    found: dict[str, str] = {}
    for name, equals, value in entries:
        if name and equals:
            found.setdefault(name, value)
    return found


def parent() -> tuple[str, set[int]]:
    """The name of the parent's program and the signals that it ignores, as far as they can be read."""
    folder = f"/proc/{os.getppid()}"
    lines = (read(f"{folder}/status") or b"" if proc_is_ours() else b"").splitlines()
    status = {label: value.strip() for label, _, value in (os.fsdecode(line).partition(":") for line in lines)}
    program, mask = status.get("Name", ""), int(status.get("SigIgn", "0"), 16)
    with tolerated():
        program = os.path.basename(os.readlink(f"{folder}/exe"))  # A shell script goes by its own name.
    return program, {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}
