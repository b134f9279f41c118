"""`flush()`, and what happens as the program exits.

Every program that imports `instrument` imports this, so whatever only a recording needs is imported on use.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import sys
from typing import TYPE_CHECKING

from instrument import _settings
from instrument._capture.core import context
from instrument._capture.session import ending, root_process
from instrument._capture.session.state import session
from instrument._guard import guarded
from instrument._real import os, time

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
        ending.note_exit_for_workers()
        if session.recorders or _may_have_exporting_workers():
            deadline = time.monotonic() + _settings.current().exit_timeout
            if not session.recorders:
                _flush_workers(deadline, 0)
            for recorder in _live_recorders():
                if not recorder.facts.get("exited"):
                    _finish_recorder(recorder, deadline)
    with guarded("finishing the recording"):
        ending.keep_interrupted()


def copy_spool(recorder: Recorder) -> None:
    if recorder.local_folder != recorder.folder:
        from instrument._journal.spool import Spool

        with recorder.edges.aside():
            Spool(recorder.local_folder, recorder.folder, recorder.settings.max_size).copy()


def _live_recorders() -> list[Recorder]:
    return [each for each in session.recorders if each.unforked[0]]


def _may_have_exporting_workers() -> bool:
    # In this order, so that a program that only imported us reads no setting, even at exit.
    return root_process.may_have_workers() and _settings.exporting() and _settings.current().enabled


def _flush_workers(deadline: float, stall: float) -> bool:
    from instrument._capture.session import export_wait

    return export_wait.for_workers(deadline, stall)


def _flush_recorder(recorder: Recorder, deadline: float, stall: float) -> bool:
    with recorder.edges.aside():
        from instrument._capture.session import export_wait
    recorder.start_again_if_deleted()
    recorder.follow_export_variables()
    copy_spool(recorder)
    if sys.platform == "win32":
        return not recorder.exports or export_wait.by_command(recorder.folder, deadline)
    if recorder.control is None:
        return not recorder.exports
    if recorder.exports and not recorder.want_exporter():
        return False
    with recorder.edges.aside():
        offer, journal = recorder.export_link.offer, recorder.writer.journal
        waited = export_wait.routes_to_wait_for(recorder.control, offer, journal, everyone=recorder.waits)
        done = export_wait.for_export(recorder.control, recorder.folder, waited, offer, deadline, stall)
        export_wait.print_for_children(recorder.control, recorder.folder)
    return done


def _finish_recorder(recorder: Recorder, deadline: float) -> None:
    from instrument._capture.session import facts, labels
    from instrument._control import board
    from instrument._journal import heartbeat
    from instrument._kernel import calls, own, process

    recorder.start_again_if_deleted()
    labels.record(recorder, _settings.current())  # They may have been configured after the last span.
    mark = process.status(os.getpid()).peak if process.proc_is_ours() else None
    peak = max(recorder.edges.process_peak, mark - recorder.writer.mapped if mark else 0)
    if "cpu_time" not in recorder.facts:  # `instrument run` has recorded its command's.
        used = calls.reaped_usage(), calls.process_usage()
        recorder.learn(cpu_time=round(sum(each.user + each.system for each in used), 6))
    recorder.learn(exited=True, peak_memory=peak or None, failure=ending.failure(), schedstat_at_exit=facts.schedstat())
    if not recorder.facts.get("failure"):
        own.note_exit_status(os.path.join(recorder.folder, recorder.writer.journal + heartbeat.STATUS))
    if recorder.board is not None:
        recorder.board.set_flag(board.EXITED)
    recorder.follow_export_variables()
    # Windows has no exporter to leave the spans to.
    if recorder.waits or (sys.platform == "win32" and not root_process.is_worker()):
        _flush_recorder(recorder, deadline, 0)
    else:
        copy_spool(recorder)
        if recorder.exports:
            recorder.want_exporter()
    recorder.tidy_up()


# Registered on import, so that it runs after the program's own handlers, which may still open spans.
atexit.register(finish)
