"""`instrument attach`: `instrument run`, for a job that is already running.

This process plays the wrapper's part, with one task that stands for the job. The fact `attached` names the process
that the sampler is to watch in place of the wrapper's descendants, and tells readers that the run is part of a job.
"""

from __future__ import annotations

import argparse
import math
import os
import select
import signal
import sys
import time

from instrument import _settings
from instrument import _units as units
from instrument._capture.session import facts, flush, ranks, root_process, run_folder
from instrument._capture.session.recorder import Recorder
from instrument._capture.session.state import session
from instrument._cli import _arguments, _target, report
from instrument._cli.attach.task import AttachedJob
from instrument._control import rendezvous
from instrument._errors import InstrumentError
from instrument._kernel import programs, runaway
from instrument._kernel.attached import AttachedTree
from instrument._kernel.process import Stat
from instrument._units import printable

_LOOK_EVERY = 0.1
# After reading the tree, wait at least this many times as long as it took.
_REST = 100
# Seconds to wait for the sampler to write what it has.
_PATIENCE = 10.0
_USAGE_ALONE = "With INSTRUMENT_STACKS=off, attach records its usage alone"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.epilog = "The job is never paused or signalled, and goes on after Ctrl-C."
    parser.add_argument("pid", metavar="PID", type=_arguments.checked(_target.parse_pid), help="the job's process")
    parser.add_argument(
        "--for",
        dest="duration",
        metavar="DURATION",
        type=_arguments.checked(_settings.parse_interval),
        help="leave after this long, such as 30s (default: when the job ends, or at Ctrl-C)",
    )
    _arguments.add_tags(parser, "label the run; may be repeated")
    parser.add_argument("-q", "--quiet", action="store_true", help="record, but print no report")


def main(args: argparse.Namespace) -> int:
    if not _settings.current().enabled:
        raise InstrumentError("recording is turned off. Unset INSTRUMENT_ENABLED and OTEL_SDK_DISABLED")
    target = _target.find(args.pid)
    name = programs.program_of(target.pid).name or str(target.pid)
    _settle_settings(args.tag)
    if _settings.current().stacks == "on":
        _check_that_it_can_be_read(target)
    asked_to_leave = _listen_for_signals()
    session.is_wrapper, session.attached = True, facts.of_attached(target)
    # Or a target that is the container's first process would adopt the sampler, and be sent SIGCHLD as that ends.
    runaway.adopt_orphans()
    task = AttachedJob(name, target)
    with task:
        if not session.recorders:
            raise InstrumentError("nothing can be recorded here. See why with: instrument doctor")
        recorder = session.recorders[-1]
        task.started(target.pid)
        if not args.quiet:
            _announce(name, target, args.duration)
        _follow(task, args.duration or math.inf, asked_to_leave)
        task.conclude()
    _leave(recorder)
    if not args.quiet:
        report.show(recorder.folder, sys.stdout)
    _reap_the_sampler()
    return 0


def _settle_settings(tags: list[tuple[str, str]]) -> None:
    settings = _settings.current()
    _arguments.apply_tags(tags)
    # The other ways to sample need our code in the job.
    _settings.update({"sampler": "shared", "stacks": "off" if settings.stacks == "off" else "on"})
    # Our variables may be those of the job, as under `srun --overlap`, and its own run must stay whole.
    if settings.run_id is None or os.path.exists(os.path.join(settings.root, settings.run_id)):
        _settings.update({"run_id": ranks.dated(root_process.find())})


def _check_that_it_can_be_read(target: Stat) -> None:
    """A run without stacks would seem to work, and tell little. A part that cannot be read is named in the report."""
    pids = [state.pid for state in AttachedTree(target.pid, target.start, without=os.getpid()).read().alive]
    if refusal := _target.refusal(pids):
        raise InstrumentError(f"cannot read process {target.pid}: {refusal}. {_USAGE_ALONE}")


def _listen_for_signals() -> list[int]:
    """The list gains each signal that asks us to leave."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, lambda number, frame: received.append(number))
    return received


def _announce(name: str, target: Stat, duration: float | None) -> None:
    until = f"for {units.duration(duration)}" if duration else "until it ends"
    lines = [f"recording {name} (pid {target.pid}) {until}. Ctrl-C leaves it running"]
    for member in run_folder.recording_ancestors(rendezvous.control_base(), target.pid):
        lines.append(f"it is also being recorded, from its start. See that with: instrument report {member.folder}")
        break
    for line in lines:
        print(f"instrument: {printable(line)}", file=sys.stderr, flush=True)


def _follow(task: AttachedJob, duration: float, asked_to_leave: list[int]) -> None:
    """Until the whole tree has ended, the time is up, or a signal comes."""
    deadline, look_at = time.monotonic() + duration, 0.0
    while not asked_to_leave and (now := time.monotonic()) < deadline:
        if now >= look_at:
            cpu = time.thread_time()
            if not task.look():
                return
            look_at = now + max(_LOOK_EVERY, _REST * (time.thread_time() - cpu))
        # The last figures and, before Linux 6.15, the exit status can be read only until its parent has reaped it.
        has_ended, _, _ = select.select(task.descriptors, [], [], min(_LOOK_EVERY, deadline - now))
        if has_ended:
            look_at = 0.0


def _leave(recorder: Recorder) -> None:
    """The job goes on, so the sampler must be told to stop, and the report must wait for its last stacks."""
    flush.finish()
    recorder.leave()
    deadline = time.monotonic() + _PATIENCE
    while recorder.control is not None and os.path.isdir(recorder.control.path) and time.monotonic() < deadline:
        recorder.control.wake()
        time.sleep(0.01)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _reap_the_sampler() -> None:
    """Its last work is the run's summary."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline and (helpers := _target.own_helpers()):
        if not any(os.waitpid(pid, os.WNOHANG)[0] for pid in helpers):
            time.sleep(0.01)
