"""Starts the sampler: a fresh, small interpreter, detached from the program.

A fork of the program would cost time and memory in proportion to its size, and is unsafe with threads and CUDA.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from instrument import _settings
from instrument._control import unnoticed
from instrument._control.rendezvous import Control
from instrument._control.routes import Offer
from instrument._guard import Restarts, warn_once
from instrument._journal import layout
from instrument._kernel.files import number
from instrument._kernel.locks import locked
from instrument._kernel.refusals import tolerated
from instrument._kernel.tree import SAMPLER_MODULE, command_line
from instrument._real import os, time

# A profiler attaches through these, and has no business in our children.
_PROFILER_VARIABLES = ("NVTX_INJECTION", "CUDA_INJECTION", "NSYS_", "QUADD_")
_BOOT_TIME = 10.0
_PID = "sampler.pid"


def interpreter() -> str | None:
    """In a frozen or embedded program `sys.executable` is the program itself, and must not be run."""
    if getattr(sys, "frozen", False) or sys.platform == "win32":
        return None
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    for path in (sys.executable or "", os.path.join(sys.base_prefix, "bin", version)):
        if os.path.basename(path).lower().startswith(("python", "pypy")) and os.access(path, os.X_OK):
            return path
    return None


def _environment() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_PROFILER_VARIABLES)}
    if "NVTX_INJECTION64_PATH" in os.environ:
        variables.pop("LD_PRELOAD", None)
    variables["PYTHONPATH"] = os.pathsep.join(_module_path())
    for name in ("PYTHONINSPECT", "PYTHONTRACEMALLOC", "PYTHONWARNINGS"):
        variables.pop(name, None)
    return variables


def _module_path() -> list[str]:
    """The program's, but with the standard library and installed packages first, where nothing shadows them."""
    ours = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    paths = [os.path.abspath(path) for path in sys.path if isinstance(path, str) and path]
    standard = [p for p in paths if p == os.path.dirname(contextlib.__file__) or p.endswith("lib-dynload")]
    installed = [p for p in paths if p.endswith(("site-packages", "dist-packages"))]
    return list(dict.fromkeys([*standard, *([] if ours in installed else [ours]), *installed, *paths]))


def make_offer(route: str, journal: str = "") -> Offer:
    """What an exporter needs in order to see what this process sees now."""
    directory = "/"
    with tolerated():
        directory = os.getcwd()
    python = interpreter()
    variables = _environment() | _settings.borrowed_variables
    return Offer(route, os.path.abspath(python) if python else "", directory, variables, journal)


def ensure_sampler(control: Control, offer: Offer | None) -> bool:
    """Wake the sampler, or start one that has `offer`. False if none is running or on its way."""
    if control.wake():
        return True
    python = interpreter()
    if python is None:
        warn_once(
            "interpreter",
            "cannot start a sampler from this program, so tasks are measured at their edges only and nothing is "
            "exported. Send the recording afterwards with: instrument export",
        )
        return False
    path = control.file("launch.json")
    with locked(control.file("launch.lock"), wait=False) as elected:
        if not elected:
            return True
        last = layout.read_json(path)
        # From the same reading, or a sampler that became ready in between would pass for one that never did.
        if _booting(last):
            return True
        if not last.get("ready", True):
            warn_once("sampler", "the sampler did not start. See why with: instrument doctor")
        if not (now := Restarts(last.get("time", -1e9), last.get("failures", 0)).due(time.monotonic())):
            return False
        layout.write_json(path, now._asdict() | {"ready": False, "route": offer and offer.route})
        _spawn(python, control, offer.environment() if offer else _environment())
    return True


def is_booting(control: Control) -> bool:
    return _booting(layout.read_json(control.file("launch.json")))


def _booting(last: dict[str, Any]) -> bool:
    return not last.get("ready", True) and time.monotonic() - last.get("time", 0) < _BOOT_TIME


def route_on_its_way(control: Control) -> str | None:
    """That of a sampler which is booting."""
    return layout.read_json(control.file("launch.json")).get("route") if is_booting(control) else None


def sampler_pid(control: Control) -> int | None:
    """That of the run's sampler, which may still be booting."""
    pid = number(control.file(_PID))
    # It may have died, and its pid be a stranger's now.
    return pid if pid and os.fsencode(control.path) in command_line(pid).split(b"\0") else None


def report_elected(control: Control) -> None:
    with tolerated():
        layout.write_file(control.file(_PID), b"%d" % os.getpid())
    report_ready(control)


def report_ready(control: Control) -> None:
    path = control.file("launch.json")
    layout.write_json(path, layout.read_json(path) | {"ready": True})


def _spawn(python: str, control: Control, variables: dict[str, str]) -> None:
    """Not through `subprocess`, which takes longer to import than all of this takes to run."""
    # -S: no `sitecustomize` or `.pth` file gets to start threads or instrument our child.
    command = [os.path.abspath(python), "-S", "-m", SAMPLER_MODULE, control.path]
    # The sampler is the child of a go-between that exits at once, so `os.wait()` never sees it.
    if os.access("/bin/sh", os.X_OK):
        command = ["/bin/sh", "-c", 'cd /; "$@" & echo $! >"$0"', control.file(_PID), *command]
    else:
        code = "import os,sys; os.chdir('/'); os.fork() or os.execv(sys.argv[1], sys.argv[1:])"
        command = [command[0], "-IS", "-c", code, *command]
    actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_CLOSE, descriptor) for descriptor in _inheritable()]
    actions += [(os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_RDWR, 0) for descriptor in range(3)]
    options: dict[str, Any] = {"file_actions": actions, "setsigmask": ()}

    def start() -> int:
        try:
            return os.posix_spawn(command[0], command, variables, setsid=True, **options)
        except NotImplementedError:
            # A Python built against an old C library. The sampler's own group keeps a terminal's signals from it.
            return os.posix_spawn(command[0], command, variables, setpgroup=0, **options)

    unnoticed.run_go_between(start)


def _inheritable() -> list[int]:
    """A pipe that the sampler held open would keep its reader waiting."""
    found = []
    for descriptor in map(int, layout.names_in("/proc/self/fd") or layout.names_in("/dev/fd")):
        with tolerated():
            if descriptor > 2 and os.get_inheritable(descriptor):
                found.append(descriptor)
    return found
