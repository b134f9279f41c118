"""`flush()`, and what happens as the program exits.

Every program that imports `instrument` imports this, so whatever only a recording needs is imported on use.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import time
from typing import TYPE_CHECKING

from instrument import _settings
from instrument._capture.core import context
from instrument._capture.session import current as recorder
from instrument._capture.session import root_process
from instrument._guard import guarded, warn_once

if TYPE_CHECKING:
    from instrument._capture.session.recorder import Recorder

_PROVIDER_TIMEOUT = 30.0


def flush(timeout: float | None = None) -> bool:
    """Wait until everything recorded so far is exported. True if it all was, or if export is off.

    Without a timeout this waits as long as export makes progress, and gives up when the backend is down.
    """
    # What is left of a deadline may be negative.
    limit = math.inf if timeout is None else max(0.0, timeout)
    done = False
    with guarded("flush()"):
        deadline = time.monotonic() + limit
        stall = _settings.current().exit_timeout if timeout is None else math.inf
        results = [_flush_recorder(each, deadline, stall) for each in _live_recorders()]
        if not results and _may_have_exporting_workers():
            results.append(_flush_workers(deadline, stall))
        if (force := getattr(context.provider(), "force_flush", None)) and _settings.current().enabled:
            # The SDK takes 0 to mean its default.
            results.append(force(max(1, int(1000 * min(deadline - time.monotonic(), _PROVIDER_TIMEOUT)))) is not False)
        done = all(results)
    return done


def finish() -> None:
    """Note that the process is ending in good order, and wait a little for export. Safe to call twice."""
    with guarded("finishing the recording"), contextlib.suppress(KeyboardInterrupt):
        if recorder.recorders or _may_have_exporting_workers():
            deadline = time.monotonic() + _settings.current().exit_timeout
            if not recorder.recorders:
                _flush_workers(deadline, 0)
            for own in _live_recorders():
                if not own.facts.get("exited"):
                    _finish_recorder(own, deadline)


def copy_spool(own: Recorder) -> None:
    if own.place.local != own.place.folder:
        from instrument._journal.spool import Spool

        with own.ledger.aside():
            Spool(own.place.local, own.place.folder, own.settings.max_size).copy()


def _live_recorders() -> list[Recorder]:
    return [each for each in recorder.recorders if each.unforked[0]]


def _may_have_exporting_workers() -> bool:
    # In this order, so that a program that only imported us reads no setting, even at exit.
    return root_process.may_have_workers() and _settings.exporting() and _settings.current().enabled


def _flush_workers(deadline: float, stall: float) -> bool:
    from instrument._capture import export_wait

    return export_wait.for_workers(deadline, stall)


def _flush_recorder(own: Recorder, deadline: float, stall: float) -> bool:
    with own.ledger.aside():
        from instrument._capture import export_wait
    copy_spool(own)
    if own.may_export and not own.exports and _settings.exporting() and context.provider() is None:
        remedy = f"Set them earlier, or send this run with: instrument export {own.place.folder}"
        warn_once("export", f"nothing was exported: the OTEL_* variables were set after the first span. {remedy}")
        return False
    if own.control is None:
        return not own.exports
    if own.exports and not own.want_sampler():
        return False
    with own.ledger.aside():
        done = not own.exports or export_wait.for_export(own.control, own.place.folder, deadline, stall)
        export_wait.print_for_children(own.control, own.place.folder)
    return done


def _finish_recorder(own: Recorder, deadline: float) -> None:
    from instrument._control import board
    from instrument._kernel import process

    own.writer.warn_if_deleted()
    mark = process.status(os.getpid()).peak if process.proc_is_ours() else None
    peak = max(own.ledger.process_peak, mark - own.writer.mapped if mark else 0)
    own.learn(exited=True, peak_memory=peak or None)
    if own.board is not None:
        own.board.set_flag(board.EXITED)
    if own.waits:
        _flush_recorder(own, deadline, 0)
    else:
        copy_spool(own)
    own.tidy_up()


# Registered on import, so that it runs after the program's own handlers, which may still open spans.
atexit.register(finish)
