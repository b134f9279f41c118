"""`--under`, `--since` and `--until`, for the commands that read part of a run."""

from __future__ import annotations

import argparse
import time

from instrument._cli._arguments import checked
from instrument._errors import InstrumentError
from instrument._journal import layout
from instrument._recording import status
from instrument._recording.run import Run
from instrument._recording.window import WHOLE_RUN, Window, parse_moment


def add_window(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--under", metavar="PATH", help="only this span and those inside it: names joined by /")
    for flag, word in (("--since", "from"), ("--until", "up to")):
        text = f"only the time {word} T: a duration back from the run's end, such as 10m, or an ISO time"
        parser.add_argument(flag, metavar="T", type=checked(parse_moment), help=text)


def window_of(args: argparse.Namespace, run: Run) -> Window:
    since, until = args.since, args.until
    end = _end(run) if any(moment and moment.before_end for moment in (since, until)) else 0
    window = Window(args.under, since.at(end) if since else 0, until.at(end) if until else WHOLE_RUN.until)
    if window.since > window.until:
        raise InstrumentError(
            "--since is later than --until. A duration counts back from the end: --since 10m --until 5m"
        )
    return window


def _end(run: Run) -> int:
    programs = [journal.skim() for journal in run.journals(layout.PROGRAM)]
    if any(journal.process.state == "running" and journal.open for journal in programs):
        return time.time_ns()
    return max(map(status.last_seen, programs), default=0)
