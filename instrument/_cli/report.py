"""`instrument report`"""

from __future__ import annotations

import argparse
import json
import sys

from instrument._analysis.summary import summarize
from instrument._cli import _arguments
from instrument._journal.run import Run
from instrument._views import report, report_json
from instrument._views.screen import Screen, progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_run(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with one row for each path of span names")
    parser.add_argument("--full", action="store_true", help="show every row, however many")


def main(args: argparse.Namespace) -> int:
    with progress_bar("Reading") as progress:
        summary = summarize(Run(_arguments.run_folder(args.run)), progress)
    if args.json:
        print(json.dumps(report_json.build(summary), indent=1))
    else:
        report.show(summary, Screen(sys.stdout), full=args.full)
    return 0
