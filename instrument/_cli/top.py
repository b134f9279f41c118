"""`instrument top`. It is reached for when a job is stuck, so each of its two ways imports only what it needs."""

from __future__ import annotations

import argparse
import contextlib
import shutil
import sys
import time
from typing import TYPE_CHECKING

from instrument import _settings
from instrument._cli import _arguments, _target
from instrument._errors import InstrumentError
from instrument._journal import layout
from instrument._kernel import programs
from instrument._remote import access
from instrument._views.screen import Screen

if TYPE_CHECKING:
    from instrument._analysis.stalls import Stall

_REFRESH = 1.0
_OTHER_LINES = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("run", nargs="?", metavar="RUN", help="a run's id or folder (default: the latest that is live)")
    what.add_argument(
        "--pid",
        type=_arguments.checked(_target.parse_pid),
        help="look at this process and its descendants, however they were started, and record nothing",
    )
    parser.add_argument("--once", action="store_true", help="print one frame and exit")
    parser.add_argument(
        "--stacks",
        action="store_true",
        help="print each thread's stack once, equal ones together; of a run that has ended, its last",
    )


def main(args: argparse.Namespace) -> int:
    if args.pid is None:
        _show_run(args)
    else:
        _show_process(args)
    return 0


def _room() -> int:
    return max(1, shutil.get_terminal_size().lines - _OTHER_LINES)


def _show_run(args: argparse.Namespace) -> None:
    from instrument._analysis import catalog
    from instrument._analysis.live import Live
    from instrument._recording.stacks.lookup import StackLookup
    from instrument._views import top

    running = () if args.run else filter(catalog.is_running, reversed(layout.runs(_settings.current().root)))
    live = Live(next(iter(running), None) or _arguments.run_folder(args.run))
    activities, stacks = live.look(), StackLookup(live.folder)
    if args.stacks:
        stall = live.stall() if activities else _final_stall(live.folder)
        if stall is not None and stall.groups:
            top.show_stacks_of_a_stall(live.folder, stall, Screen(sys.stdout), is_live=bool(activities))
        elif activities:
            top.show_stacks(live.folder, stacks.now(), Screen(sys.stdout))
        else:
            top.show_last_stacks(live.folder, stacks.last(), Screen(sys.stdout))
        return

    def draw(room: int | None) -> None:
        screen, stall = Screen(sys.stdout), live.stall() if activities else None
        used = 0 if stall is None else top.show_stall(stall, screen)
        top.show(live.folder, activities, screen, room and max(1, room - used), stacks.now())

    if sys.stdout.isatty() and not args.once:
        with contextlib.suppress(KeyboardInterrupt), Screen(sys.stdout).whole() as clear:
            while activities:
                clear()
                draw(_room())
                sys.stdout.flush()
                time.sleep(_REFRESH)
                activities = live.look()
    # The last frame stays on the screen.
    draw(None)


def _final_stall(folder: str) -> Stall | None:
    from instrument._analysis import stalls
    from instrument._analysis.summary import summarize
    from instrument._recording.run import Run

    summary = summarize(Run(folder))
    pause = summary.movement.stall
    return None if pause is None else stalls.explain(pause, folder, summary.tree)


def _show_process(args: argparse.Namespace) -> None:
    target = _target.find(args.pid)
    if reason := access.why_no_reader():
        raise InstrumentError(f"cannot read process {target.pid}: {reason}")
    # These need the compiled reader.
    from instrument._analysis.glance import Glance
    from instrument._views import glance

    title = f"{programs.program_of(target.pid).name or 'A program'} (pid {target.pid})"
    looker = Glance(target)
    glimpse = looker.look()
    if args.stacks:
        if not glimpse.stacks.threads:
            reason = next((each.unread for each in glimpse.stacks.processes), None)
            reason = reason or "no Python code is running in it or below it. Without --stacks, its processes are listed"
            raise InstrumentError(f"no stacks from {title}: {reason}")
        glance.show_stacks(title, glimpse, Screen(sys.stdout))
        return
    if sys.stdout.isatty() and not args.once:
        with contextlib.suppress(KeyboardInterrupt), Screen(sys.stdout).whole() as clear:
            while glimpse.members:
                clear()
                glance.show(title, glimpse, Screen(sys.stdout), _room())
                sys.stdout.flush()
                time.sleep(_REFRESH)
                glimpse = looker.look()
    glance.show(title, glimpse, Screen(sys.stdout))
