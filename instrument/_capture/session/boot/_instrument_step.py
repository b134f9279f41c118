"""Notes what ends a Python process below `instrument run`, and otherwise leaves no sign of us in it.

The process takes our variables out of its environment, so its own subprocesses start as they would have. They are
left in for the ranks of a launcher, and put back when the process replaces itself with another script.
"""

import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from instrument._capture.session.boot import _instrument_exits as exits
else:
    import _instrument_exits as exits

_NOTES, _CALLERS_PATH, _STAY = "_INSTRUMENT_FAILURE_FILE", "_INSTRUMENT_CALLERS_PATH", "_INSTRUMENT_STAY_ON_PATH"
_START_RANKS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed"}
_INTERPRETERS = ("python", "pypy", "sh", "bash", "dash", "zsh")
# A script that goes on after each of a great many failing steps must not fill the memory that the notes are in.
_LONGEST_NOTES = 1 << 20
_SHORTEST_SECRET = 4

takes_its_own_stacks = _STAY in os.environ
"""The user has asked for the sampling thread or for `faulthandler`, which every Python of the job then needs us for."""


def begin(folder: str) -> None:
    """`folder` is this one, which is on `PYTHONPATH`."""
    notes, callers_path = os.environ.get(_NOTES), os.environ.get(_CALLERS_PATH, "unset")
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    # With nothing on the path, a script's `src:$PYTHONPATH` has an empty entry, which stands for the working directory.
    in_its_place = [""] if callers_path in ("unset", "=") and len(entries) > 1 else []
    if in_its_place and folder in sys.path and os.getcwd() not in sys.path:
        sys.path.insert(sys.path.index(folder), os.getcwd())
    if not _starts_ranks():
        os.environ.pop(_NOTES, None)
        if not takes_its_own_stacks:
            os.environ.pop(_CALLERS_PATH, None)
            restored = [each for entry in entries for each in (in_its_place if entry == folder else [entry])]
            os.environ["PYTHONPATH"] = os.pathsep.join(restored)
            if not restored and callers_path == "unset":
                del os.environ["PYTHONPATH"]
    if notes:
        _watch(notes, folder)


def _starts_ranks() -> bool:
    words = getattr(sys, "orig_argv", None) or getattr(sys, "argv", [])
    return not _START_RANKS.isdisjoint(os.path.basename(word) for word in words[:3])


def _watch(notes: str, folder: str) -> None:
    pid = os.getpid()
    known = {"pid": pid, "parent": os.getppid(), "start_time": int(time.time() * 1e9)}
    if os.environ.get("RANK", "").isdecimal():
        known["rank"] = int(os.environ["RANK"])
    atexit.register(_note_failure, notes, known)
    exits.watch_sys_exit()

    def prepare(arguments: "Any") -> "tuple[Any, Callable[[], None]]":
        if os.getpid() != pid or len(arguments) < 2 or not _may_run_python(arguments[0]):
            return arguments, lambda: None
        return _with_our_variables(arguments, notes, folder)

    if os.name == "posix":
        exits.Exec.install(os, "execv", prepare)
        exits.Exec.install(os, "execve", prepare)


def _may_run_python(program: "Any") -> bool:
    if not isinstance(program, (str, bytes, os.PathLike)):  # noqa: RUF100, UP038
        return False
    if os.path.basename(os.fsdecode(program)).rstrip("0123456789.t") in _INTERPRETERS:
        return True
    try:
        if not os.path.isfile(program):
            return False
        with open(program, "rb") as file:
            return file.read(2) == b"#!"
    except (OSError, ValueError):
        return False


def _with_our_variables(arguments: "Any", notes: str, folder: str) -> "tuple[Any, Callable[[], None]]":
    """For a call of `execv`, or of `execve`, which is given the environment."""
    given = arguments[2] if len(arguments) > 2 else os.environ
    if not hasattr(given, "keys"):
        return arguments, lambda: None
    path = given.get("PYTHONPATH")
    ours = {_NOTES: notes}
    if folder not in os.fsdecode(path or "").split(os.pathsep):
        ours[_CALLERS_PATH] = "unset" if path is None else "=" + os.fsdecode(path)
        ours["PYTHONPATH"] = folder + os.pathsep + os.fsdecode(path) if path else folder
    if len(arguments) > 2:
        return (arguments[0], arguments[1], dict(given, **ours), *arguments[3:]), lambda: None

    def undo() -> None:
        for name in ours:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)

    for name, value in ours.items():
        os.putenv(name, value)
    return arguments, undo


def _note_failure(notes: str, known: "dict[str, Any]") -> None:
    failure = exits.failure() if os.getpid() == known["pid"] else None
    if not failure:
        return
    # `instrument run` masks secrets before it stores the text, and a script may have set variables that it lacks.
    quoted = {
        name: value
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_SECRET and value in failure["stacktrace"]
    }
    program = os.path.basename(sys.argv[0]) if getattr(sys, "argv", None) else ""
    note = dict(known, failure=failure, variables=quoted, time=int(time.time() * 1e9), start=_start())
    note["program"] = "python" if not program or program.startswith("-") else program
    try:
        # Without O_CREAT: once `instrument run` has removed the file, nobody would remove it again.
        descriptor = os.open(notes, os.O_WRONLY | os.O_APPEND)
        if os.fstat(descriptor).st_size > _LONGEST_NOTES:
            os.ftruncate(descriptor, 0)
        os.write(descriptor, ascii(note).encode() + b"\n")
        os.close(descriptor)
    except OSError:
        return


def _start() -> "int | None":
    """When this process started, in clock ticks after boot, which tells it from others with its pid."""
    try:
        with open("/proc/self/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[19])
    except (OSError, LookupError, ValueError):
        return None
