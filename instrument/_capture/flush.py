"""Waiting for export: `flush()`, and what happens as the program exits."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time

from instrument import _settings
from instrument._capture import context, place, recorder
from instrument._capture.recorder import Recorder
from instrument._control import board, launch, progress, rendezvous
from instrument._control.rendezvous import Control
from instrument._guard import guarded, warn_once
from instrument._journal import layout
from instrument._kernel import process

# At exit: how long export may get nowhere, how long the exporter may take to start, and its first request.
_STALL, _BOOT, _FIRST_REQUEST = 2.4, 6.0, 1.2


def flush(timeout: float | None = None) -> bool:
    """Wait until everything recorded so far is exported. True if it all was, or if export is off.

    Without a timeout this waits as long as export makes progress, and gives up when the backend is down.
    """
    limit = None if timeout is None else _settings.parse_duration(timeout)
    done = False
    with guarded("flush()"):
        deadline = time.monotonic() + (limit if limit is not None else float("inf"))
        stall = max(_STALL, _settings.current().exit_timeout) if limit is None else None
        results = [_flush_recorder(each, deadline, stall) for each in _live_recorders()]
        if not results:
            results.append(_flush_for_workers(deadline, stall))
        if (force := getattr(context.provider(), "force_flush", None)) and _settings.current().enabled:
            results.append(force(int(1000 * max(0.0, min(deadline - time.monotonic(), 30)))) is not False)
        done = all(results)
    return done


def _live_recorders() -> list[Recorder]:
    return [each for each in recorder.recorders if each.unforked[0]]


def copy_spool(own: Recorder) -> None:
    if own.place.local != own.place.folder:
        from instrument._journal.spool import Spool

        with own.ledger.aside():
            Spool(own.place.local, own.place.folder, own.settings.max_size).copy()


def _flush_recorder(own: Recorder, deadline: float, stall: float | None) -> bool:
    copy_spool(own)
    if own.control is None:
        return not own.exports
    if own.exports and not own.want_sampler():
        return False
    with own.ledger.aside():
        done = not own.exports or _wait(own.control, own.place.folder, deadline, stall)
        _print_for_children(own.control, own.place.folder)
    return done


def _flush_for_workers(deadline: float, stall: float | None) -> bool:
    """A parent that records nothing itself still waits for the spans of its workers."""
    settings = _settings.current()
    if not (settings.enabled and _settings.exporting() and place.may_have_workers()):
        return True
    for base in rendezvous.private_folders(memory_first=True):
        folder = place.run_folder(settings, base)
        control = Control.of_run(base, folder)
        return not os.path.isdir(control.path) or _wait(control, folder, deadline, stall)
    return True


def _wait(control: Control, folder: str, deadline: float, stall: float | None) -> bool:
    asked = checked = time.monotonic()
    with contextlib.suppress(FileNotFoundError):
        progress.ask_to_flush(control)
    while True:
        seen, now = progress.read(control), time.monotonic()
        _print_for_children(control, folder)
        if seen.caught_up >= asked:
            return not seen.rejected
        give_up = deadline
        if stall is not None:
            started = seen.started + _FIRST_REQUEST if seen.started else asked + _BOOT
            give_up = min(deadline, max(max(asked, seen.advanced) + stall, started))
        if now >= give_up or (stall is not None and seen.refused >= asked):
            reason = seen.reason or "the backend has not answered in time"
            warn_once(
                "export",
                f"not everything was exported: {reason}. Send the rest with: instrument export {folder}",
            )
            return False
        if now > checked + 0.5:
            checked = now
            if not os.path.isdir(control.path):
                return not control.has_live_member()  # The sampler has finished the run and left.
            launch.ensure_sampler(control)
        time.sleep(0.01)


def _print_for_children(control: Control, folder: str) -> None:
    for topic, message in control.take_warnings():
        warn_once(topic, message)
    for path in progress.console_files(folder) if "console" in _console_signals() else ():
        with contextlib.suppress(OSError, ValueError):
            os.rename(path, taken := f"{path}.{os.getpid()}")
            text = layout.read_file(taken, 1 << 30).decode()
            layout.remove(taken)
            print(text, end="", file=sys.stdout, flush=True)


def _console_signals() -> list[str]:
    return _settings.exporters("TRACES") + _settings.exporters("METRICS")


def finish() -> None:
    """Note that the process is ending in good order, and wait a little for export. Safe to call twice."""
    deadline = time.monotonic() + _settings.current().exit_timeout if _finishing() else 0
    with guarded("finishing the recording"), contextlib.suppress(KeyboardInterrupt):
        if deadline and not recorder.recorders:
            _flush_for_workers(deadline, _STALL)
        for own in _live_recorders():
            if own.facts.get("exited"):
                continue
            mark = process.status(os.getpid()).peak if process.proc_is_ours() else None
            peak = max(own.ledger.process_peak, mark - own.writer.mapped if mark else 0)
            own.learn(exited=True, peak_memory=peak or None)
            if own.board is not None:
                own.board.set_flag(board.EXITED)
            if own.waits:
                _flush_recorder(own, deadline, _STALL)
            else:
                copy_spool(own)
            own.tidy_up()


def _finishing() -> bool:
    """Whether there is anything to finish. A program that only imported us reads no setting, even now."""
    return bool(recorder.recorders) or (place.may_have_workers() and _settings.exporting())


# Registered on import, so that it runs after the program's own handlers, which may still open spans.
atexit.register(finish)
