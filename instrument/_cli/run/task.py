"""The task of `instrument run`: a command's process tree, without the wrapper that waits for it."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from opentelemetry.trace import StatusCode

from instrument._capture import bind
from instrument._capture.session import injection
from instrument._capture.session.current import current_recorder
from instrument._capture.session.recorder import Recorder
from instrument._capture.session.state import session
from instrument._capture.task import Task
from instrument._capture.usage.asides import Aside
from instrument._capture.usage.totals import Edge, TaskTotals, amend
from instrument._cli.run.stacks import StackThread
from instrument._control import board, rendezvous
from instrument._control.board import Seen
from instrument._control.limits import Breach
from instrument._guard import guarded
from instrument._journal import heartbeat, layout, model, usage
from instrument._kernel import cgroup, process
from instrument._kernel.refusals import tolerated
from instrument._recording import endings, evidence, status
from instrument._recording.endings import Ending
from instrument._recording.evidence import Evidence
from instrument._recording.journal import Journal, journals
from instrument._recording.processes import ProcessNode, ProcessTree

# An `exec` hands the command our own peak as its starting mark.
_CLEARLY = 1 << 20
# A process frees its memory before its parent sees it end, at about 1 GB/s.
_FREEING_NS_PER_BYTE = 1
# A command that outlives a signal by more than this has carried on, and the next signal is a new request to stop.
_LONGEST_WINDING_UP_NS = 90_000_000_000


class Exit(NamedTuple):
    """What the wrapper saw as it reaped its command."""

    status: int
    """The exit code, or minus the signal."""
    largest: int | None = None
    """The kernel's peak for the largest single process among the command and those that it waited for."""
    had_children: bool | None = None
    breach: Breach | None = None
    stopped_by: str | None = None
    """The last signal that it was sent for that."""


class Job(Task):
    _exit = Exit(0)
    _notes = ""
    """The file to which the command's Python processes append their exceptions."""
    _command: Mapping[str, object] = {}
    """The fact `command`, so far."""
    _cpu_time = 0.0
    _asked_to_stop_at = 0

    @property
    def recorder(self) -> Recorder | None:
        """None while nothing is recorded."""
        return None if self._span is None else self._span.recorder

    def __enter__(self) -> Job:
        self._stacks = StackThread()
        with guarded("starting to record"):
            if (recorder := current_recorder()) is not None:
                recorder.learn(name=self._name, wrapper=True)
                recorder.edges.resets = False
                if recorder.board is not None:
                    recorder.board.set_flag(board.DESCENDANTS_ONLY)
                if recorder.sampled:
                    self._wait_for_sampler(recorder)
        super().__enter__()
        # Whatever this thread reads or writes from here on is the wrapper's.
        self._aside = self._span.recorder.edges.aside() if self._span is not None else Aside(None)
        self._aside.__enter__()
        return self

    def _wait_for_sampler(self, recorder: Recorder) -> None:
        # A job of a few tenths of a second should be sampled too. And one that runs into a memory
        # limit before the first heartbeat would leave no evidence of that.
        recorder.wait_for_sampler(5 if recorder.facts.get("memory_limit") else 2)

    def _first_record(self, record: bytes) -> bytes:
        the_wrappers = "children", "threads", "resident_memory", "voluntary_switches", "involuntary_switches"
        assert self._totals is not None
        cpu = {"cpu_user": self._totals.first.others_user, "cpu_system": self._totals.first.others_system}
        return amend(record, model.SAMPLE_NUMBERS, memory=0, **cpu, **dict.fromkeys(the_wrappers))

    def environ(self, command: list[str], callers: dict[str, str]) -> dict[str, str]:
        """The command's variables."""
        if self._span is None:
            return callers
        recorder = self._span.recorder
        # The notes are not masked yet, so they stay out of the run's folder.
        with tolerated():
            descriptor, self._notes = tempfile.mkstemp(".failures", dir=recorder.control and recorder.control.path)
            os.close(descriptor)
        return callers | bind.environ() | injection.variables(command, callers, recorder.settings, self._notes)

    def started(self, pid: int) -> None:
        if self._span is not None:
            with guarded("recording the command's start"):
                state = process.stat(pid) if process.proc_is_ours() else None
                self._command = {"pid": pid, "start": state and state.start}
                self._span.recorder.learn(command=self._command)
            with guarded("starting to read stacks"):
                self._stacks.start(self._span.recorder)

    def stopping(self, breach: Breach | None = None) -> None:
        """The command is being told to stop, by a signal that we have had or for a limit that it has passed.

        What it does from here on is its way of dying, and must not hide that it had stalled.
        """
        now = time.time_ns()
        noted: dict[str, object] = {}
        if now > self._asked_to_stop_at + _LONGEST_WINDING_UP_NS:
            self._asked_to_stop_at = noted["stopped_at"] = now
        if breach is not None and breach.name == "max_stall":
            noted |= {"stopped_at": now, "stalled_at": now, "limit": str(breach)}
        if noted and self._span is not None:
            with guarded("recording that the command is being stopped"):
                self._command = {**self._command, **noted}
                self._span.recorder.learn(command=self._command)

    def ended(self, exit: Exit) -> None:
        self._exit, span = exit, self._span
        if span is None:
            return
        self._stacks.stop()
        with guarded("recording how the command ended"):
            recorder = span.recorder
            command = {
                **self._command,
                "status": exit.status,
                "oom_kill": bool(exit.status) and _oom_killer_struck(recorder, exit, within=2),
                "earlier_oom_kill": exit.status > 0 and _oom_killer_struck(recorder, exit, within=10),
                "limit": exit.breach and str(exit.breach),
                "stop_signal": exit.stopped_by,
            }
            recorder.learn(command=command, failures=injection.take_failures(self._notes))
            self._describe(span, endings.judge(evidence.with_wrapper(Evidence(), command)))
            # The task is the root of the program's trace. The program may have named its service in a `.env` file.
            for journal in self._journals_of_the_command(recorder)[:1]:
                if journal.facts.service or journal.facts.resource:
                    recorder.learn(service=journal.facts.service, resource=journal.facts.resource)

    def _describe(self, span: Any, ending: Ending) -> None:
        """Put the ending on the task's span, where a backend will look for it."""
        if ending.exit_code is not None and ending.cause != "limit_exceeded":
            span.set_attribute("process.exit.code", ending.exit_code)
        if ending.signal is not None:
            span.set_attribute("instrument.signal", ending.signal)
        if not ending.certain:
            span.set_attribute("instrument.inferred", True)
        if ending.status == "finished":
            return
        if ending.cause == "limit_exceeded":
            span.set_attribute("error.type", ending.cause)
            span.set_status(StatusCode.ERROR, ending.reason)
            return
        span.set_attribute("error.type", ending.cause or str(ending.exit_code or "KeyboardInterrupt"))
        description = ending.signal or ", ".join(filter(None, (f"exit status {ending.exit_code}", ending.reason)))
        culprit = _first_to_raise(span.recorder.local_folder) if ending.status == "failed" else None
        if culprit is not None and (failure := culprit.ending.failure):
            event = {f"exception.{name}": failure.get(name, "") for name in ("type", "message", "stacktrace")}
            span.add_event("exception", event if culprit.rank is None else event | {"instrument.rank": culprit.rank})
            if failure.get("message") != f"exit status {ending.exit_code}":
                description += f": {failure.get('type')}: {failure.get('message')}".removesuffix(": ")
        span.set_status(StatusCode.ERROR, description)

    def _journals_of_the_command(self, recorder: Recorder) -> list[Journal]:
        """It has none unless it records, and several if it called `exec`."""
        found = journals(recorder.folder, layout.PROGRAM)
        here = [journal for journal in found if journal.facts.pid_space == recorder.facts["pid_space"]]
        return [journal.skim() for journal in here if journal.process.pid == self._command.get("pid")]

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        recorder = self._span and self._span.recorder
        self._aside.__exit__()
        super().__exit__(kind, error, traceback)
        if recorder:
            recorder.learn(cpu_time=round(self._cpu_time, 6))
            with guarded("waiting for the sampler"):
                _let_the_sampler_see_deaths(recorder)

    def _usage_record(self, record: bytes, totals: TaskTotals, last: Edge) -> bytes:
        first, seen = totals.first, totals.seen or Seen()
        own_peak = process.status(os.getpid()).peak or 0
        largest = self._exit.largest if (self._exit.largest or 0) > own_peak + _CLEARLY else None
        # A process that reset its mark told the kernel less than the truth, and its journal the truth.
        recorded = [each.process.peak_memory or 0 for each in self._journals_of_the_command(session.recorders[-1])]
        peak = max(largest or 0, int(seen.peak_memory or 0), *recorded) or None
        children = max(int(seen.max_children or 0), bool(self._exit.had_children))
        known = seen.max_children is not None or self._exit.had_children is not None
        user = max(0.0, last.others_user - first.others_user)
        system = max(0.0, last.others_system - first.others_system)
        self._cpu_time = user + system
        last.own_user = last.own_system = 0.0  # The record of this edge follows, and is to agree with the samples.
        # Windows keeps no totals for children that have ended.
        cpu = (None, None, None) if sys.platform == "win32" else (user, system, user + system)
        return amend(
            record,
            usage.FIELDS,
            **dict(zip(("cpu_user", "cpu_system", "cpu_time"), cpu, strict=True)),
            start_memory=0,
            peak_memory=peak,
            memory_growth=peak,
            peak_exact=bool(largest or recorded) and not children and self._exit.had_children is False,
            max_children=children if known else None,
            max_threads=seen.max_threads,
        )


def _oom_killer_struck(recorder: Recorder, exit: Exit, within: float) -> bool:
    """Whether the cgroup's count rose in the last seconds. A kill that the command outlived did not end it."""
    before, folder = recorder.facts.get("oom_kills"), str(recorder.facts.get("memory_cgroup") or "")
    if before is None or (now := cgroup.oom_kills(folder) or 0) <= before:
        return False
    samplers = {
        name: numbers for name, numbers in layout.journals(recorder.local_folder).items() if name[0] == layout.SAMPLER
    }
    beats = heartbeat.Index(recorder.local_folder, samplers).vitals(recorder.writer.journal, folder).beats
    since = time.time_ns() - within * 1e9 - (exit.largest or 0) * _FREEING_NS_PER_BYTE
    return bool(now > max([before, *(beat.oom_kills or 0 for beat in beats if beat.time < since)]))


def _first_to_raise(folder: str) -> ProcessNode | None:
    """The process whose exception made the command fail: the command itself, a step or a rank."""
    culprits = status.judge(ProcessTree.read(folder)).culprits
    return next((each for each in culprits[:1] if (each.ending.failure or {}).get("stacktrace")), None)


def _let_the_sampler_see_deaths(recorder: Recorder) -> None:
    """It knows their cause, and the report is next."""
    deadline = time.monotonic() + 0.5
    while recorder.control is not None and time.monotonic() < deadline:
        members = map(rendezvous.identity, recorder.control.member_names())
        if all(process.is_alive(*member) for member in members) or not recorder.control.wake():
            return
        time.sleep(0.005)
