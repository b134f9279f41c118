"""`instrument top`"""

from __future__ import annotations

import argparse
import contextlib
import shutil
import sys
import time

from instrument import _settings
from instrument._analysis import catalog
from instrument._analysis.live import Live
from instrument._cli import _arguments
from instrument._journal import layout
from instrument._recording.stacks.lookup import StackLookup
from instrument._views import top
from instrument._views.screen import Screen

_REFRESH = 1.0
_OTHER_LINES = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", metavar="RUN", help="a run's id or folder (default: the latest that is live)")
    parser.add_argument("--once", action="store_true", help="print one frame and exit")
    parser.add_argument("--stacks", action="store_true", help="print each thread's stack once, equal ones together")


def main(args: argparse.Namespace) -> int:
    running = () if args.run else filter(catalog.is_running, reversed(layout.runs(_settings.current().root)))
    live = Live(next(iter(running), None) or _arguments.run_folder(args.run))
    activities, stacks = live.look(), StackLookup(live.folder)
    if args.stacks and activities:
        top.show_stacks(live.folder, stacks.now(), Screen(sys.stdout))
        return 0
    if sys.stdout.isatty() and not args.once:
        with contextlib.suppress(KeyboardInterrupt), Screen(sys.stdout).whole() as clear:
            while activities:
                clear()
                room = max(1, shutil.get_terminal_size().lines - _OTHER_LINES)
                top.show(live.folder, activities, Screen(sys.stdout), room, stacks.now())
                sys.stdout.flush()
                time.sleep(_REFRESH)
                activities = live.look()
    # The last frame stays on the screen.
    top.show(live.folder, activities, Screen(sys.stdout), stacks=stacks.now())
    return 0
