"""`instrument timeline`"""

from __future__ import annotations

import argparse
import sys

from instrument._cli import _arguments
from instrument._cli._output import written
from instrument._recording.run import Run
from instrument._units import plural, printable
from instrument._views import timeline
from instrument._views.progress import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_run(parser)
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="a .json file, or .json.gz to compress it"
    )


def main(args: argparse.Namespace) -> int:
    run = Run(_arguments.run_folder(args.run))
    with written(args.output) as out, progress_bar("Writing the timeline") as progress:
        summary = timeline.write(run, out, progress)
    for problem in dict.fromkeys(summary.problems + run.problems):
        print(f"instrument: not read: {printable(problem)}", file=sys.stderr)
    dropped = f" ({summary.dropped:,} more were dropped)" if summary.dropped else ""
    count = len(summary.table)
    print(
        f"Wrote {plural(count, 'span')}{dropped} to {args.output}. Open it at https://ui.perfetto.dev", file=sys.stderr
    )
    return 0
