"""Watches a run for a stall while `instrument run` waits: says so on stderr, and tells `--max-stall` when it is due.

It is a thread because what hangs a job can hang its watcher too, such as a file server that is gone or a stderr that
nobody reads. The main thread must go on forwarding signals and enforcing the other limits.
"""

from __future__ import annotations

import contextlib
import math
import os
import shlex
import signal
import sys
import threading
import time

from instrument import _units as units
from instrument._capture.session.recorder import Recorder
from instrument._control.limits import Breach
from instrument._guard import guarded, warn_once
from instrument._journal import layout
from instrument._kernel import process as kernel
from instrument._recording.movement.pauses import (
    RUN_WORK_ELSEWHERE,
    SHORTEST_RECOVERED_STALL,
    SHORTEST_STALL,
    Pause,
    Snapshot,
)

_SHORTEST_NAP, _NAP_WITHOUT_EVIDENCE, _LONGEST_NAP = 0.25, 1.0, 30.0
# A look reads a file for each host of the run. Looking takes at most this share of a core.
_SHARE_OF_A_CORE = 1 / 200
# Evidence is missing for a moment at the start and after a suspension, and that is not worth a warning.
_LOOKS_BEFORE_A_WARNING = 15
# Seconds to wait for the thread once the command has ended.
_PATIENCE = 1.0


class StallWatch:
    def __init__(self, max_stall: float | None, *, quiet: bool) -> None:
        self.breach: Breach | None = None
        """Set once the command is to be stopped. The main thread is then woken with SIGCHLD."""
        self._max_stall = max_stall or math.inf
        self._quiet = quiet or sys.stderr is None
        self._thread: threading.Thread | None = None
        self._is_over = threading.Event()
        self._folder = ""
        self._announced: int | None = None
        """The start of the last stall that the user was told of."""
        self._calm: int | None = None
        """The start of the last stall that looked like ordinary work."""
        self._blind_looks = 0
        self._earlier_stop: object = None

    def start(self, recorder: Recorder | None) -> None:
        """Call it after the command was forked, and with the signals blocked that the main thread waits for."""
        is_limited = self._max_stall < math.inf
        if recorder is None or recorder.settings.stacks != "on" or recorder.settings.sampler == "off":
            if is_limited:
                warn_once(
                    "max_stall", "--max-stall cannot be enforced: that needs recording, a sampler and its stacks."
                )
        elif sys.platform == "linux" and (is_limited or not self._quiet):
            self._folder = recorder.folder
            self._thread = threading.Thread(target=self._watch, args=(recorder,), name="stalls", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._is_over.set()
        if self._thread is not None:
            self._thread.join(_PATIENCE)

    def _watch(self, recorder: Recorder) -> None:
        # What this thread reads must not pass for the job's I/O.
        aside, nap = recorder.edges.aside(), min(self._max_stall, SHORTEST_STALL)
        with guarded("watching for a stall"):
            with aside:
                self._earlier_stop = self._stop_of_the_run()
            while self.breach is None and not self._is_over.wait(nap):
                with aside:
                    nap = self._look()
        if self.breach is not None:
            os.kill(os.getpid(), signal.SIGCHLD)

    def _look(self) -> float:
        """Returns the seconds until the next look."""
        from instrument._recording.movement import timeline

        began = time.thread_time()
        movement = timeline.look(self._folder)
        pause, doubt = movement.last_pause, movement.not_known
        if pause is not None and self._may_act_on(pause):
            doubt = _doubt_about(pause.snapshot)
        rest = (time.thread_time() - began) / _SHARE_OF_A_CORE
        if self._max_stall < math.inf:
            self._warn_if_blind(doubt)
            self.breach = self._breach_elsewhere()
        if self.breach is not None or pause is None or doubt is not None:
            return max(rest, _NAP_WITHOUT_EVIDENCE)
        if pause.duration >= self._max_stall:
            self.breach = self._breach_in(pause)
            return 0.0
        # A pause grows by at most a second each second, so nothing can be due sooner than this.
        due = min(self._max_stall - pause.duration, self._announce(pause))
        return max(rest, _SHORTEST_NAP, min(due, _LONGEST_NAP))

    def _may_act_on(self, pause: Pause) -> bool:
        """A snapshot of many ranks is slow to read, so it is read only for the limit or for a notice."""
        is_news = pause.is_stall and not self._quiet and pause.start_time not in (self._announced, self._calm)
        return is_news or pause.duration >= self._max_stall

    # The limit

    def _breach_in(self, pause: Pause) -> Breach:
        with contextlib.suppress(OSError):
            layout.write_json(self._stop_path(), {"start_time": pause.start_time, "duration": pause.duration})
        return Breach("max_stall", self._max_stall, pause.duration)

    def _breach_elsewhere(self) -> Breach | None:
        """Under `srun` each rank has a wrapper of its own, and all watch the same run.

        To the others, the deaths that the first one causes would look like movement. So it leaves a note.
        """
        stop = self._stop_of_the_run()
        duration = stop.get("duration")
        if stop == self._earlier_stop or not isinstance(duration, float) or duration < self._max_stall:
            return None
        return Breach("max_stall", self._max_stall, duration)

    def _stop_of_the_run(self) -> dict[str, object]:
        return layout.read_json(self._stop_path())

    def _stop_path(self) -> str:
        return os.path.join(self._folder, layout.STALLED)

    def _warn_if_blind(self, doubt: str | None) -> None:
        self._blind_looks = 0 if doubt is None else self._blind_looks + 1
        if doubt is not None and self._blind_looks == _LOOKS_BEFORE_A_WARNING:
            _say(f"--max-stall is not being enforced. It is not known whether the run moves: {units.printable(doubt)}.")

    # The notice

    def _announce(self, pause: Pause) -> float:
        """Tell the user of a stall, once. Returns the seconds before there can be anything to tell."""
        if self._quiet:
            return math.inf
        if pause.start_time == self._announced:
            return SHORTEST_STALL
        if not pause.is_stall:
            return max(SHORTEST_STALL - pause.duration, _NAP_WITHOUT_EVIDENCE)
        is_young = pause.duration < SHORTEST_RECOVERED_STALL
        if pause.start_time == self._calm and is_young:
            return SHORTEST_STALL

        from instrument._analysis import stalls
        from instrument._findings.stalls import finding

        stall = stalls.explain(pause, self._folder)
        # Healthy jobs make long calls and wait for clients. Those are told of once the report would list them anyway.
        if stall.nature in (stalls.Nature.COMPUTING, stalls.Nature.WAITING) and is_young:
            self._calm = pause.start_time
            return SHORTEST_STALL
        self._announced = pause.start_time
        found = finding(stall, is_live=True)
        _say(found.title, *found.evidence, self._what_next())
        return SHORTEST_STALL

    def _what_next(self) -> str:
        fate = "It is left running."
        if self._max_stall < math.inf:
            fate = f"It will be stopped at {units.duration(self._max_stall)}."
        run = shlex.quote(units.printable(os.path.basename(self._folder)))
        return f"{fate} See every stack with: instrument top --stacks {run}"


def _doubt_about(snapshot: Snapshot) -> str | None:
    """Why a pause with this snapshot does not show that our command stands still."""
    here, processes = kernel.pid_space(), snapshot.processes
    # The first snapshot comes a second into a pause. And a run whose id is used again may still show an old pause.
    if not any((each.space, each.parent) == (here, os.getpid()) for each in processes):
        return "the command has not been seen in its pause"
    client = next((each.program for each in processes if each.program in RUN_WORK_ELSEWHERE), None)
    sees_that_work = any(each.space != here or (each.python and each.rank is not None) for each in processes)
    if client is not None and not sees_that_work:
        return f"what {client} has started is not being recorded. Put instrument run after {client}, not before it"
    return None


def _say(*lines: str) -> None:
    """In one write, so that the job's own output does not cut into it. The job may be stalled on this very pipe."""
    text = "\n  ".join(lines)
    after_a_progress_bar = "\n" if os.isatty(2) else ""

    def write() -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"{after_a_progress_bar}instrument: {text}\n".encode(sys.stderr.encoding, "replace"))

    if sys.stderr is not None:
        writer = threading.Thread(target=write, daemon=True)
        writer.start()
        writer.join(_PATIENCE)
