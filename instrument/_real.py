"""Private copies of `os`, `time` and `_thread`, for the code that runs in the user's process.

gevent, eventlet, freezegun, pyfakefs and `unittest.mock` replace what is in the shared modules, before our import or
after it. Each copy is loaded anew and is not in `sys.modules`, so they do not find it. Nor do we call their mocks.
"""

from __future__ import annotations

import builtins
import io
import sys
from collections.abc import Callable
from importlib import machinery, util
from typing import IO, TYPE_CHECKING, Any

__all__ = ["module", "open_file", "os", "thread", "thread_name", "time"]

_SYSTEM = "nt" if sys.platform == "win32" else "posix"
_PATH = f"{_SYSTEM}path"
_copies: dict[str, Any] = {}


def module(name: str) -> Any:
    """A private copy of a module of the standard library, such as `fcntl`."""
    if name not in _copies:
        _load(name)
    return _copies[name]


def _load(name: str) -> None:
    finders = machinery.BuiltinImporter, machinery.FrozenImporter, machinery.PathFinder
    spec = next(filter(None, (finder.find_spec(name) for finder in finders)), None)
    if spec is None or spec.loader is None:
        _copies[name] = __import__(name)  # In a bundled program.
        return
    copy = util.module_from_spec(spec)
    if name in ("os", _PATH, "genericpath"):
        vars(copy)["__builtins__"] = vars(builtins) | {"__import__": _import}
        _copies[name] = copy  # They import each other.
    spec.loader.exec_module(copy)
    if copy is not sys.modules.get(name):
        copy.__name__ = f"{__name__}.{name}"  # pyfakefs goes by the name.
    _copies[name] = copy


def _import(name: str, *arguments: Any, **options: Any) -> Any:
    if name == "os.path":
        return module(_PATH)
    return module(name) if name in ("os", _SYSTEM, _PATH, "genericpath") else __import__(name, *arguments, **options)


def _own_os() -> Any:
    shared_path = sys.modules["os.path"]
    try:
        copy = module("os")
    finally:
        sys.modules["os.path"] = shared_path
    if copy is not sys.modules["os"]:
        # The environment is the program's way to give us settings, so that one is shared.
        del copy.environ
        copy.__getattr__ = _shared
        copy.getenv = lambda name, default=None: copy.environ.get(name, default)
        if sys.platform != "win32":
            copy.open = _above_standard_streams(copy.open)
        _catch_only_refusals(copy, copy.path)
    return copy


def _shared(name: str) -> Any:
    if name != "environ":
        raise AttributeError(f"module 'os' has no attribute {name!r}")
    return sys.modules["os"].environ


def _above_standard_streams(system_open: Callable[..., int]) -> Callable[..., int]:
    """A daemon closes descriptors 0 to 2, and later reads, writes or reopens them by number."""

    def open(*arguments: Any, **options: Any) -> int:
        descriptor = system_open(*arguments, **options)
        if descriptor > 2:
            return descriptor
        try:
            fcntl = module("fcntl")
            moved: int = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
            return moved
        finally:
            os.close(descriptor)

    return open


def _catch_only_refusals(system: Any, path: Any) -> None:
    """The usual `exists`, `isdir` and `realpath` would swallow the `TimeoutError` of a signal handler."""

    def mode(name: Any) -> int:
        try:
            found: int = system.stat(name).st_mode
            return found
        except OSError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            return 0

    def realpath(name: Any, *, strict: bool = False) -> Any:
        """Strictly first, which catches nothing."""
        try:
            return lenient(name, strict=strict or sys.platform != "win32")
        except OSError as error:
            if strict or error.errno is None:
                raise
        return lenient(name)

    lenient, path.realpath = path.realpath, realpath
    path.exists = lambda name: mode(name) != 0
    path.isdir = lambda name: system.st.S_ISDIR(mode(name))


def _own_time() -> Any:
    copy = module("time")
    if copy is not sys.modules["time"]:
        copy.time, copy.time_ns = _untravelled(copy.time), _untravelled(copy.time_ns)
        if sys.platform == "win32":  # Before Python 3.13 its monotonic clock moves in steps of 16 ms.
            copy.monotonic, copy.monotonic_ns = copy.perf_counter, copy.perf_counter_ns
    return copy


def _untravelled(clock: Callable[[], Any]) -> Callable[[], Any]:
    """time-machine replaces the C function, which every copy of the module shares."""

    def read() -> Any:
        hatch = getattr(sys.modules.get("time_machine"), "escape_hatch", None)
        return getattr(hatch.time, clock.__name__)() if hatch is not None and hatch.is_travelling() else clock()

    return read


if TYPE_CHECKING:
    import os
    import time
else:
    os, time = _own_os(), _own_time()
thread: Any = module("_thread")
"""Its locks, ids and `_local` are those of real threads, where gevent's are those of greenlets."""


def thread_name() -> str:
    """`threading.current_thread()` may be a mock, or make up a thread for each greenlet."""
    running = getattr(sys.modules.get("threading"), "_active", {})
    found, native = running.get(thread.get_ident()), thread.get_native_id()
    if found is None:  # Under gevent and eventlet they are listed by greenlet.
        found = next((each for each in running.copy().values() if getattr(each, "_native_id", 0) == native), None)
    if isinstance(name := getattr(found, "name", None), str):
        return name
    return "MainThread" if native == os.getpid() else f"Thread {native}"


def open_file(path: str, mode: str = "rb", flags: int = 0, buffering: int = -1) -> IO[bytes]:
    """A binary file. `flags` are added to those of the mode, and a new file is its owner's alone."""
    # Every `open` function gets replaced by someone, but these classes do not.
    raw = io.FileIO(path, mode, opener=lambda name, own: os.open(name, own | flags, 0o600))
    return raw if not buffering else io.BufferedWriter(raw) if raw.writable() else io.BufferedReader(raw)
