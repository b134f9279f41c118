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
    found = [table.route_of(journal, own.route if own else None)]
    if everyone:
        found += [booting, *table.routes]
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
    sampler_checked_at, spans_done_at = asked, 0.0
    while True:
        seen, now = progress.read(control, route), time.monotonic()
        print_for_children(control, folder, seen.console)
        if seen.caught_up >= asked:
            spans_done_at = spans_done_at or now
            end_of_wait = _end_of_wait_for_metrics(seen, asked, spans_done_at, stall)
        else:
            end_of_wait = _end_of_wait_for_spans(seen, asked, stall)
        if now >= min(deadline, end_of_wait):
            if problem := _problem(seen, asked, folder, seen.metrics_optional):
                warn_once("export", problem)
            return not problem
        if now > sampler_checked_at + 0.5:
            sampler_checked_at = now
            if not os.path.isdir(control.path):
                return not control.has_live_member()  # The sampler has finished the run and left.
            launch.ensure_sampler(control, own)
        time.sleep(0.01)


def _end_of_wait_for_spans(seen: ExportProgress, asked: float, stall: float) -> float:
    """The moment at which to stop waiting, unless export makes progress before it."""
    has_bad_settings = seen.refused == math.inf
    backend_is_down = seen.refused >= asked
    if has_bad_settings or (backend_is_down and stall < math.inf):
        return asked
    last_progress = max(asked, seen.advanced)
    least = seen.waiting + _ONE_REQUEST if seen.waiting else last_progress + _OWN_WORK
    return max(last_progress + stall, least)


def _end_of_wait_for_metrics(seen: ExportProgress, asked: float, spans_done_at: float, stall: float) -> float:
    """The same, once the spans have been dealt with. Metrics that only ride along with them get less time."""
    if seen.metered >= asked:
        return asked
    last_progress = max(asked, seen.advanced)
    least = max(spans_done_at, last_progress) + _ONE_REQUEST
    if seen.metrics_optional:
        return max(asked + _STALL, least)
    for_this_batch = seen.metrics_waiting + _ONE_REQUEST if seen.metrics_waiting else last_progress + _OWN_WORK
    return max(last_progress + stall, least, for_this_batch)


def _problem(seen: ExportProgress, asked: float, folder: str, metrics_are_optional: bool) -> str:
    silent, behind = "the backend has not answered in time", "the exporter has not caught up"
    remedy = f"Send the rest with: instrument export {folder}"
    if seen.caught_up < asked:
        reason = seen.reason or seen.rejection or (silent if seen.waiting else behind)
        return f"not everything was exported: {reason}. {remedy}"
    if seen.rejected:
        count = "1 span was" if seen.rejected == 1 else f"{seen.rejected:,} spans were"
        problem = f"{count} not exported: {seen.rejection}."
        return f"{problem} {remedy}" if seen.resendable else problem
    if not metrics_are_optional and (seen.metrics_problem or seen.metered < asked):
        reason = seen.metrics_problem or (silent if seen.metrics_waiting else behind)
        return f"not all metrics were exported: {reason}. {remedy}"
    return ""


def print_for_children(control: Control, folder: str, console: bool = False) -> None:
    """The sampler and the exporter have no terminal."""
    for topic, message in control.take_warnings():
        warn_once(topic, message)
    if not console and "console" not in _settings.exporters("TRACES") + _settings.exporters("METRICS"):
        return
    for path in progress.console_files(folder):
        with tolerated(), suppress(ValueError):
            os.rename(path, taken := f"{path}.{os.getpid()}")
            text = layout.read_file(taken, 1 << 30).decode()
            layout.remove(taken)
            print(text, end="", file=sys.stdout, flush=True)
