"""`instrument runs`"""

from __future__ import annotations

import argparse
import json
import sys
import time

from rich.text import Text

from instrument import _settings
from instrument import _units as units
from instrument._analysis import catalog
from instrument._journal import layout, retention
from instrument._units import plural, printable
from instrument._views.screen import Screen, shorten

_STYLES = {"running": "green", "failed": "red", "killed": "red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> int:
    root = _settings.current().root
    entries, dropped = [catalog.describe(folder) for folder in layout.runs(root)], retention.dropped_runs(root)
    if args.json:
        print(json.dumps({"version": 1, "dropped": dropped, "runs": [entry._asdict() for entry in entries]}, indent=1))
        return 0
    screen = Screen(sys.stdout)
    if entries:
        room = max(8, screen.width - 44 - max(len(entry.id) for entry in entries))
        rows: list[list[str | Text]] = [
            [
                printable(entry.id),
                shorten(printable(entry.name or units.UNKNOWN), room),
                Text(entry.status, _STYLES.get(entry.status, "")),
                time.strftime("%m-%d %H:%M", time.localtime(entry.start_time)) if entry.start_time else units.UNKNOWN,
                units.duration(entry.duration),
                units.size(entry.size),
            ]
            for entry in entries
        ]
        screen.table(["run", "program", "status", "started", "took", "size"], rows, left=4, shrink=False)
    else:
        screen.paragraph(f"No runs in {printable(root)}. Make one with: instrument run your_script.py")
    if dropped:
        screen.line(f"{plural(dropped, 'older run')} dropped to keep under INSTRUMENT_MAX_SIZE.", "dim")
    return 0
