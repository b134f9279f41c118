"""The task of `instrument run`: a command's process tree, without the wrapper that waits for it."""

from __future__ import annotations

import os
import signal
import sys
import time
from typing import Any, NamedTuple

from opentelemetry.trace import StatusCode

from instrument._capture import bind
from instrument._capture.session import injection
from instrument._capture.session.current import current_recorder
from instrument._capture.session.recorder import Recorder
from instrument._capture.session.state import session
from instrument._capture.task import Task
from instrument._capture.usage.threads import Aside
from instrument._capture.usage.totals import Edge, TaskTotals, amend
from instrument._control import board, ptrace, rendezvous
from instrument._control.board import Seen
from instrument._control.limits import Breach
from instrument._guard import guarded
from instrument._journal import heartbeat, layout, model, usage
from instrument._kernel import cgroup, process
from instrument._recording.journal import journals

# An `exec` hands the command our own peak as its starting mark.
_CLEARLY = 1 << 20
# Those whose numbers are the same on every POSIX system.
_FATAL_SIGNALS = {4: "SIGILL", 6: "SIGABRT", 8: "SIGFPE", 9: "SIGKILL", 11: "SIGSEGV", 15: "SIGTERM"}


class Ending(NamedTuple):
    status: int
    """The exit status, or minus the signal."""
    largest: int | None = None
    """The kernel's peak for the largest single process among the command and those that it waited for."""
    had_children: bool | None = None
    breach: Breach | None = None
    stopped_by: str = ""
    """The last signal that it was sent for that."""


class Job(Task):
    _ending = Ending(0)
    _note = ""
    """The file to which a Python command writes its uncaught exception."""

    def __enter__(self) -> Job:
        with guarded("starting to record"):
            if (recorder := current_recorder()) is not None:
                recorder.learn(name=self._name, wrapper=True)
                recorder.edges.resets = False
                if recorder.board is not None:
                    recorder.board.set_flag(board.DESCENDANTS_ONLY)
                if recorder.control is not None and recorder.settings.stacks == "on" and ptrace.is_restricted():
                    ptrace.start_lending(recorder.control)
                # A job of a few tenths of a second should be sampled too. And one that runs into a memory
                # limit before the first heartbeat would leave no evidence of that.
                if recorder.sampled:
                    recorder.wait_for_sampler(5 if recorder.facts.get("memory_limit") else 0.5)
        super().__enter__()
        # We have one thread, and whatever it reads or writes from here on is the wrapper's.
        self._aside = self._span.recorder.edges.aside() if self._span is not None else Aside(None)
        self._aside.__enter__()
        return self

    def _first_record(self, record: bytes) -> bytes:
        the_wrappers = "children", "threads", "resident_memory", "voluntary_switches", "involuntary_switches"
        return amend(record, model.SAMPLE_NUMBERS, memory=0, **dict.fromkeys(the_wrappers))

    def name_the_run(self, name: str | None) -> None:
        """Unless the user has."""
        if name and self._span is not None and not self._span.recorder.settings.name:
            self._span.recorder.learn(run_name=name)

    def environ(self, command: list[str], callers: dict[str, str]) -> dict[str, str]:
        """The command's variables."""
        if self._span is None:
            return callers
        recorder = self._span.recorder
        self._note = heartbeat.exit_path(recorder.local_folder, recorder.writer.journal, None, None)
        return callers | bind.environ() | injection.variables(command, callers, recorder.settings, self._note)

    def ended(self, ending: Ending) -> None:
        self._ending, span = ending, self._span
        if span is None:
            return
        failure = injection.take_failure(self._note)
        if ending.breach is not None:
            span.recorder.learn(ending="killed", limit_exceeded=str(ending.breach))
            span.set_attributes({"error.type": "limit_exceeded", "instrument.signal": ending.stopped_by})
            span.set_status(StatusCode.ERROR, str(ending.breach))
            return
        if ending.status >= 0:
            span.set_attribute("process.exit.code", ending.status)
            kind, how = str(ending.status), f"exit status {ending.status}"
            # A shell exits with this when its command is killed. A pool or a launcher takes longer, and fails.
            if ending.status == 128 + 9 and _oom_killer_struck(span.recorder, ending):
                kind = "oom_killed"
                span.set_attribute("instrument.inferred", True)
            elif ending.status and _oom_killer_struck(span.recorder, ending, within=10):
                how += ", just after the OOM killer ended a process in its cgroup"
            elif fatal := _FATAL_SIGNALS.get(ending.status - 128):
                how += f", which a shell gives when its command is killed by {fatal}"
        else:
            how = (
                signal.Signals(-ending.status).name
                if -ending.status in set(signal.Signals)
                else f"signal {-ending.status}"
            )
            span.set_attribute("instrument.signal", how)
            oom = how == "SIGKILL" and _oom_killer_struck(span.recorder, ending)
            kind = "oom_killed" if oom else "KeyboardInterrupt" if how == "SIGINT" else "killed"
        if ending.status:
            span.recorder.learn(ending="killed" if kind.endswith("killed") else "failed")
            span.set_attribute("error.type", kind)
            if failure:
                rank = {"instrument.rank": int(text)} if (text := failure.pop("rank")).isdecimal() else {}
                span.add_event("exception", {f"exception.{name}": text for name, text in failure.items()} | rank)
                how += f": {failure['type']}: {failure['message']}".removesuffix(": ")
            span.set_status(StatusCode.ERROR, how)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        recorder = self._span and self._span.recorder
        self._aside.__exit__()
        super().__exit__(kind, error, traceback)
        if recorder:
            with guarded("waiting for the sampler"):
                _let_the_sampler_see_deaths(recorder)

    def _usage_record(self, record: bytes, totals: TaskTotals, last: Edge) -> bytes:
        first, seen = totals.first, totals.seen or Seen()
        own_peak = process.status(os.getpid()).peak or 0
        largest = self._ending.largest if (self._ending.largest or 0) > own_peak + _CLEARLY else None
        # A process that reset its mark told the kernel less than the truth, and its journal the truth.
        recorded = _recorded_peaks(session.recorders[-1])
        peak = max(largest or 0, int(seen.peak_memory or 0), *recorded) or None
        children = max(int(seen.max_children or 0), bool(self._ending.had_children))
        known = seen.max_children is not None or self._ending.had_children is not None
        user = max(0.0, last.others_user - first.others_user)
        system = max(0.0, last.others_system - first.others_system)
        # Windows keeps no totals for children that have ended.
        cpu = (None, None, None) if sys.platform == "win32" else (user, system, user + system)
        return amend(
            record,
            usage.FIELDS,
            **dict(zip(("cpu_user", "cpu_system", "cpu_time"), cpu, strict=True)),
            start_memory=0,
            peak_memory=peak,
            memory_growth=peak,
            peak_exact=bool(largest or recorded) and not children and self._ending.had_children is False,
            max_children=children if known else None,
            max_threads=seen.max_threads,
        )


def _oom_killer_struck(recorder: Recorder, ending: Ending, within: float = 2.0) -> bool:
    """Whether the cgroup's count rose in the last seconds. A kill that the command outlived did not end it."""
    before, folder = recorder.facts.get("oom_kills"), str(recorder.facts.get("memory_cgroup") or "")
    if before is None or (now := cgroup.oom_kills(folder) or 0) <= before:
        return False
    samplers = {
        name: numbers for name, numbers in layout.journals(recorder.local_folder).items() if name[0] == layout.SAMPLER
    }
    beats = heartbeat.Index(recorder.local_folder, samplers).vitals(recorder.writer.journal, folder).beats
    # A victim takes about a second to give back each gigabyte.
    since = time.time_ns() - within * 1e9 - (ending.largest or 0)
    return bool(now > max([before, *(beat.oom_kills or 0 for beat in beats if beat.time < since)]))


def _recorded_peaks(recorder: Recorder) -> list[int]:
    """The command's true peak, if it recorded one."""
    return [
        journal.skim().process.peak_memory or 0
        for journal in journals(recorder.folder, layout.PROGRAM)
        if journal.facts.pid_space == recorder.facts["pid_space"] and journal.process.parent_pid == os.getpid()
    ]


def _let_the_sampler_see_deaths(recorder: Recorder) -> None:
    """It knows their cause, and the report is next."""
    deadline = time.monotonic() + 0.5
    while recorder.control is not None and time.monotonic() < deadline:
        members = map(rendezvous.identity, recorder.control.member_names())
        if all(process.is_alive(*member) for member in members) or not recorder.control.wake():
            return
        time.sleep(0.005)
