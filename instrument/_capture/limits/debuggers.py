"""Tells whether somebody is debugging a thread. Having a trace function is no sign of it: coverage has one too."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any


def may_be_in_use() -> bool:
    return "bdb" in sys.modules or "pydevd" in sys.modules


def is_attached() -> bool:
    """Whether an editor is debugging the process, through debugpy or PyCharm's pydevd."""
    find_debugger = getattr(sys.modules.get("pydevd"), "get_global_debugger", None)
    debugger = find_debugger and find_debugger()
    # After `debugpy.listen()` there is a debugger, which nobody may ever connect to.
    return debugger is not None and bool(getattr(debugger, "is_attached", lambda: True)())


def has_control(stack: Iterable[FrameType]) -> bool:
    """Whether the thread is at a debugger's prompt, or is being stepped through by pdb or one of its relatives."""
    base = getattr(sys.modules.get("bdb"), "Bdb", ())
    for frame in stack:
        function, module = frame.f_code.co_name, str(frame.f_globals.get("__name__"))
        if function in ("interaction", "set_trace") and "db" in module:
            return True
        if function == "do_wait_suspend" and "pydevd" in module:
            return True
        debugger: Any = getattr(frame.f_trace, "__self__", None)
        if isinstance(debugger, base) and _is_stepping(debugger):
            return True
    return False


def _is_stepping(debugger: Any) -> bool:
    """Frames stay marked with the debugger after `continue` and `quit`."""
    if getattr(debugger, "quitting", True):
        return False
    return not (debugger.stoplineno == -1 and debugger.stopframe is debugger.botframe)
