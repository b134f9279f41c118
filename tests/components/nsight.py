"""NVTX events as the real Nsight Systems records them. It needs no GPU."""

import contextlib
import os
import sqlite3
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.components.location import need
from tests.components.network import loopback_only

_KINDS = {34: "mark", 59: "push-pop", 60: "start-end"}
_DOMAIN_CREATED = 75


@dataclass(frozen=True)
class Event:
    name: str
    domain: str | None  # None is the default domain.
    kind: str  # "push-pop", "start-end" or "mark"
    start: int  # Nanoseconds from the start of the profile.
    end: int | None
    process: int
    thread: int  # As `threading.get_native_id()`.
    color: int | None  # ARGB


def record(argv, tmp_path, env=None):
    """Run a command in `tmp_path` under Nsight, and return its ranges and marks in order of start.

    `env` is the command's whole environment, as for `subprocess`. The command must succeed.
    """
    # They find their libraries beside their real paths.
    nsys, importer = need("nsight/bin/nsys").resolve(), need("nsight/bin/QdstrmImporter").resolve()
    report = Path(tempfile.mkdtemp(prefix="nsight-", dir=tmp_path)) / "report"
    env = os.environ if env is None else env
    tool_env = {"HOME": str(report.parent), "LD_LIBRARY_PATH": str(need("nsight/lib"))}
    with loopback_only() as network:

        def run(command, env):
            done = network.run(command, env=env, cwd=tmp_path, timeout=120)
            assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"

        run([nsys, "profile", "-t", "nvtx", "-s", "none", "--cpuctxsw=none", "-o", report, *argv], env)
        run([importer, "-f", "-i", f"{report}.qdstrm"], tool_env)
        run([nsys, "export", "-t", "sqlite", "-o", f"{report}.sqlite", f"{report}.nsys-rep"], tool_env)
    with contextlib.closing(sqlite3.connect(f"{report}.sqlite")) as database:
        return _events(database)


def _events(database):
    if not database.execute("SELECT 1 FROM sqlite_master WHERE name = 'NVTX_EVENTS'").fetchone():
        return []
    rows = database.execute(
        """
        SELECT eventType, coalesce(text, value), domainId, start, end, color,
               globalTid >> 24 & 0xFFFFFF, globalTid & 0xFFFFFF
        FROM NVTX_EVENTS LEFT JOIN StringIds ON id = textId
        ORDER BY start
        """
    )
    domains, events = {}, []
    for code, name, domain, start, end, color, process, thread in rows:
        if code == _DOMAIN_CREATED:
            domains[process, domain] = name
        elif code in _KINDS:
            events.append(Event(name, domains.get((process, domain)), _KINDS[code], start, end, process, thread, color))
    return events
