"""The static facts of this process, which open every segment of its journal."""

from __future__ import annotations

import sys
from typing import Any

from instrument import _settings
from instrument._capture.session import ranks, root_process
from instrument._capture.session.state import session
from instrument._context import script
from instrument._guard import signals_deferred, suppress
from instrument._kernel import cgroup, process, programs
from instrument._kernel.files import kibibytes, read
from instrument._kernel.refusals import tolerated
from instrument._real import os, time
from instrument._settings import variable

_MAX_TEXT = 1024
_MAX_ANCESTORS = 32
# Tells a process from its own earlier self before an `exec`.
_IMAGE = time.monotonic_ns()


def identity() -> dict[str, Any]:
    """What a reader needs in order to tell whether a journal's process is alive."""
    state = process.stat(os.getpid()) if process.proc_is_ours() else None
    return {
        "host": process.host_name(),
        "pid": os.getpid(),
        "pid_space": process.pid_space(),
        "start": state and state.start,
        "start_time": state and int(process.created_exactly(state) * 1e9),
        "nice": state and state.nice,
    }


def of_this_process() -> dict[str, Any]:
    facts = identity() | _program() | _limits(cgroup.of_this_process()) | _job()
    facts |= _script(facts["working_directory"] or os.sep)
    facts |= {
        "image": _IMAGE,
        "service": variable("OTEL_SERVICE_NAME"),
        "resource": variable("OTEL_RESOURCE_ATTRIBUTES"),
        "exports": _settings.exporting(),
        "max_size": _settings.current().max_size,
    }
    # Bounded, because readers look for these facts in the first 16 KiB of a segment.
    return {
        name: value[: 4 * _MAX_TEXT if name == "resource" else _MAX_TEXT] if isinstance(value, str) else value
        for name, value in facts.items()
        if value is not None and value != ""
    }


def of_attached(target: process.Stat) -> dict[str, Any]:
    """Those that `instrument attach` records in place of its own, since the job's limits and files are the target's."""
    facts: dict[str, Any] = {"attached": {"pid": target.pid, "start": target.start}}
    facts |= {"ancestors": [], "parent_pid": None} | dict.fromkeys(_job())
    theirs = programs.environment(target.pid)
    if all(theirs.get(name, "") == variable(name) for name in ("SLURM_JOB_ID", "KUBERNETES_SERVICE_HOST")):
        facts |= {name: value for name, value in _job().items() if name in ("scheduler", "job_id")}
    with tolerated():
        facts |= _limits(cgroup.of_process(target.pid), target.pid)
    facts["working_directory"] = programs.directory(target.pid)[:_MAX_TEXT] or None
    return facts


def _script(directory: str) -> dict[str, Any]:
    root = os.path.normpath(os.path.join(directory, _settings.current().dir or ".instrument"))
    if not session.is_wrapper:
        return {"script": script.as_fact(script.of_this_process(directory), root)}
    if not session.command:
        return {"script": script.as_fact(None, root)}
    import shutil

    executable = shutil.which(session.command[0])
    return {
        "script": script.as_fact(script.of_command(session.command, executable, directory), root),
        "interpreter": os.path.abspath(executable) if executable and script.is_python(executable) else None,
    }


def schedstat() -> list[int] | None:
    """The nanoseconds for which the main thread has run, and those for which it has waited for a CPU."""
    figures = process.schedstat("/proc/self")
    return None if figures is None else list(figures)


def _program_name() -> str:
    # Never the arguments: they may hold secrets.
    script = sys.argv[0] if getattr(sys, "argv", None) else ""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    # A joblib worker runs a module of joblib's, but is given its parent's `sys.argv`.
    if spec and ".popen_loky_" not in spec.name:
        return str(spec.name.removesuffix(".__main__"))
    name = os.path.basename(script.removesuffix(os.sep + "__main__.py"))
    return name if name and not name.startswith("-") else "python"


def _program() -> dict[str, Any]:
    facts: dict[str, Any] = {
        "parent_pid": os.getppid(),
        "ancestors": _ancestors() or None,
        "name": _program_name(),
        "executable": sys.executable,
        "python": sys.version.split()[0],
        # Where it started. With its name this tells one job from another, so a later `chdir` must not change it.
        "working_directory": next(iter(root_process.find().directories()), None),
    }
    if sys.platform == "win32":
        return facts | {"user": variable("USERNAME")}
    with signals_deferred():
        import pwd

    with suppress(KeyError):
        return facts | {"user": pwd.getpwuid(os.getuid()).pw_name}
    return facts | {"user": str(os.getuid())}


def _ancestors() -> list[int]:
    """Nearest first. A sample includes descendants, so a total over processes must know which are nested."""
    found: list[int] = []
    pid = os.getppid() if process.proc_is_ours() else 0
    while pid and len(found) < _MAX_ANCESTORS:
        found.append(pid)
        pid = state.parent if (state := process.stat(pid)) else 0
    return found


def _limits(group: cgroup.Cgroup, pid: int = 0) -> dict[str, Any]:
    quota, quota_folder = group.cpu_quota() or (None, None)
    memory_folder = group.memory[0] if group.memory else None
    total = kibibytes(read("/proc/meminfo"), b"MemTotal:")
    if total is None and sys.platform != "linux":
        from instrument._kernel import portable

        total = portable.total_memory()
    return {
        "cpu_count": os.cpu_count(),
        "cpu_affinity": len(os.sched_getaffinity(pid)) if hasattr(os, "sched_getaffinity") else None,
        "cpu_quota": quota,
        "cpu_cgroup": quota_folder,
        "memory_total": total,
        "memory_limit": group.memory_limit(),
        "memory_cgroup": memory_folder,
        "oom_kills": cgroup.oom_kills(memory_folder),
    }


def _job() -> dict[str, Any]:
    launcher = ranks.launcher() or root_process.find().pid
    facts = {
        "block_id": variable("PARSL_WORKER_BLOCK_ID"),
        "rank": ranks.rank(),
        "slurm_task": ranks.slurm_task(),
        "launcher": None if launcher == os.getpid() else launcher,
    }
    if job := ranks.slurm_job():
        return facts | {"scheduler": "slurm", "job_id": job}
    if variable("KUBERNETES_SERVICE_HOST"):
        # A pod's host name is its name, unless the downward API says otherwise.
        return facts | {"scheduler": "kubernetes", "job_id": variable("POD_NAME") or variable("HOSTNAME")}
    return facts
