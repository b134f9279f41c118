"""`instrument stacks`"""

from __future__ import annotations

import argparse
import gzip
import json
import sys
from pathlib import Path

from instrument._analysis import functions
from instrument._analysis.summary import summarize
from instrument._cli import _arguments, _window
from instrument._cli._output import replacing, written
from instrument._errors import InstrumentError
from instrument._recording.run import Run
from instrument._units import plural, printable
from instrument._views import profiles
from instrument._views.progress import progress_bar

_PPROF, _SPEEDSCOPE = (".pb.gz", ".pprof", ".pprof.gz"), (".json", ".json.gz")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_run(parser)
    _window.add_window(parser)
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="a .speedscope.json file, or .pb.gz for pprof"
    )


def main(args: argparse.Namespace) -> int:
    name = args.output.lower()
    if name != "-" and not name.endswith(_PPROF + _SPEEDSCOPE):
        raise InstrumentError(
            f"the format of {args.output!r} is not known. End it in .speedscope.json, or .pb.gz for pprof"
        )
    run = Run(_arguments.run_folder(args.run))
    with progress_bar("Reading") as progress:
        summary = summarize(run, progress, window=_window.window_of(args, run))
    found = functions.of(summary)
    if not found.samples:
        why = found.caveats[0] if found.caveats else "INSTRUMENT_STACKS was off, or no Python ran for long enough"
        raise InstrumentError(
            f"run {summary.id} has no stacks{' there' * bool(args.under)}: {why.removeprefix('No stacks: ')}"
        )
    if name.endswith(_PPROF):
        with replacing(args.output) as draft:
            Path(draft).write_bytes(gzip.compress(profiles.pprof(summary)))
        viewer = f"with: go tool pprof -top {args.output}"
    else:
        with written(args.output) as file:
            json.dump(profiles.speedscope(summary), file, separators=(",", ":"))
        viewer = "at https://www.speedscope.app"
    for caveat in [*found.caveats, *summary.lost]:
        print(f"instrument: {printable(caveat)}", file=sys.stderr)
    print(f"Wrote {plural(len(found.samples), 'distinct stack')} to {args.output}. Open it {viewer}", file=sys.stderr)
    return 0
