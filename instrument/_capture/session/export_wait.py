"""The program's side of a flush: ask the exporter to catch up, wait while that is worth it, and say what is left."""

from __future__ import annotations

import contextlib
import math
import sys

from instrument import _settings
from instrument._capture.session import run_folder
from instrument._capture.session.export_link import ExportLink
from instrument._control import launch, progress, rendezvous, routes
from instrument._control.progress import ExportProgress
from instrument._control.rendezvous import Control
from instrument._control.routes import Offer
from instrument._guard import suppress, warn_once
from instrument._journal import layout
from instrument._kernel.refusals import tolerated
from instrument._real import os, time

# How long the backend may keep us waiting at exit, the least that a request is given, and how long the exporter
# may take over its own work, such as starting on a busy machine.
_STALL, _ONE_REQUEST, _OWN_WORK = 2.4, 1.5, 6.0


def for_workers(deadline: float, stall: float) -> bool:
    """A parent that records nothing itself still waits for the spans of its workers."""
    if (base := rendezvous.control_base()) is None:
        return True
    folder = run_folder.find(_settings.current())
    if sys.platform == "win32":
        return not layout.is_run(folder) or by_command(folder, deadline)
    control = Control.of_run(base, folder)
    if not os.path.isdir(control.path):
        return True
    member = next(iter(control.members()), None)
    if member is not None and member.local != member.folder:
        from instrument._journal.spool import Spool

        Spool(member.local, member.folder, member.settings["max_size"]).copy()
    waited = routes_to_wait_for(control, None, "", everyone=True)
    return for_export(control, folder, waited, ExportLink(True).offer, deadline, stall)


def by_command(folder: str, deadline: float) -> bool:
    """Where there is no sampler to keep an exporter, run `instrument export`."""
    import subprocess

    problem = "this program has no Python to start"
    if not getattr(sys, "frozen", False):
        # Without the working directory on the module path, where a file of the user's could hide a standard one.
        code = "import sys; del sys.path[0]; from instrument._cli import main; sys.exit(main())"
        command, variables = (
            [sys.executable, "-S", "-Xutf8", "-c", code, "export", folder],
            launch.make_offer("").variables,
        )
        limit = deadline - time.monotonic() if deadline < math.inf else None
        try:
            done = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=limit)
        except subprocess.TimeoutExpired:
            problem = "the time ran out"
        else:
            print(done.stdout.decode(errors="replace").replace("\r\n", "\n"), end="")
            lines = done.stderr.decode(errors="replace").splitlines()
            notes = [line.removeprefix("instrument: ") for line in lines if line.startswith("instrument: ")]
            if not done.returncode:
                for note in notes:
                    warn_once(note, note)
                return True
            problem = (notes or lines or ["the exporter failed"])[-1]
    warn_once("export", f"not everything was exported: {problem}. Send the rest with: instrument export {folder}")
    return False


def routes_to_wait_for(control: Control, own: Offer | None, journal: str, *, everyone: bool) -> list[str]:
    """The process that began the run also waits for those of its descendants, whose variables may be different."""
    # In this order, since a sampler writes its table before it says that it is ready.
    booting, table = launch.route_on_its_way(control), routes.table(control)
    found = [table.route_of(journal, own.route if own else None), *([booting, *table.routes] if everyone else ())]
    return list(dict.fromkeys(filter(None, found)))


def for_export(
    control: Control, folder: str, waited: list[str], own: Offer | None, deadline: float, stall: float
) -> bool:
    """`stall` is how long export may get nowhere. If it is infinite, even a backend that is down is waited for."""
    asked = time.monotonic()
    if waited:
        with contextlib.suppress(FileNotFoundError):
            progress.ask_to_flush(control)
    results = [_for_route(control, folder, route, own, asked, deadline, max(stall, _STALL)) for route in waited]
    return all(results)


def _for_route(
    control: Control, folder: str, route: str, own: Offer | None, asked: float, deadline: float, stall: float
) -> bool:
    checked, spans_done = asked, 0.0
    while True:
        seen, now = progress.read(control, route), time.monotonic()
        print_for_children(control, folder, seen.console)
        latest, optional = max(asked, seen.advanced), seen.metrics_optional
        if seen.caught_up >= asked:
            spans_done = spans_done or now
            give_up = max(asked + _STALL if optional else latest + stall, max(spans_done, latest) + _ONE_REQUEST)
            over = seen.metered >= asked
        else:
            give_up = max(latest + stall, seen.waiting + _ONE_REQUEST if seen.waiting else latest + _OWN_WORK)
            over = seen.refused == math.inf or (seen.refused >= asked and stall < math.inf)
        if over or now >= min(deadline, give_up):
            if problem := _problem(seen, asked, folder, optional):
                warn_once("export", problem)
            return not problem
        if now > checked + 0.5:
            checked = now
            if not os.path.isdir(control.path):
                return not control.has_live_member()  # The sampler has finished the run and left.
            launch.ensure_sampler(control, own)
        time.sleep(0.01)


def _problem(seen: ExportProgress, asked: float, folder: str, metrics_are_optional: bool) -> str:
    silent, remedy = "the backend has not answered in time", f"Send the rest with: instrument export {folder}"
    if seen.caught_up < asked:
        reason = seen.reason or seen.rejection or (silent if seen.waiting else "the exporter has not caught up")
        return f"not everything was exported: {reason}. {remedy}"
    if seen.rejected:
        count = "1 span was" if seen.rejected == 1 else f"{seen.rejected:,} spans were"
        return f"{count} not exported: {seen.rejection}." + f" {remedy}" * seen.resendable
    if not metrics_are_optional and (seen.metrics_problem or seen.metered < asked):
        return f"not all metrics were exported: {seen.metrics_problem or silent}. {remedy}"
    return ""


def print_for_children(control: Control, folder: str, console: bool = False) -> None:
    """The sampler and the exporter have no terminal."""
    for topic, message in control.take_warnings():
        warn_once(topic, message)
    console = console or "console" in _settings.exporters("TRACES") + _settings.exporters("METRICS")
    for path in progress.console_files(folder) if console else ():
        with tolerated(), suppress(ValueError):
            os.rename(path, taken := f"{path}.{os.getpid()}")
            text = layout.read_file(taken, 1 << 30).decode()
            layout.remove(taken)
            print(text, end="", file=sys.stdout, flush=True)
