"""`instrument report`"""

from __future__ import annotations

import argparse
import io
import json
import sys
from typing import TextIO

from instrument._analysis.summary import Summary, summarize
from instrument._cli import _arguments
from instrument._cli._output import written
from instrument._cli._window import add_window, window_of
from instrument._errors import InstrumentError
from instrument._findings.report import Report
from instrument._recording import status
from instrument._recording.run import Run
from instrument._recording.table import RowOptions
from instrument._recording.window import WHOLE_RUN, Window
from instrument._views import report_json
from instrument._views.progress import progress_bar

_MANY = 50_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_run(parser)
    add_window(parser)
    printed = parser.add_mutually_exclusive_group()
    printed.add_argument("--json", action="store_true", help="print JSON, with one row for each path of span names")
    printed.add_argument("--csv", action="store_true", help="print those rows as CSV")
    parser.add_argument("--html", metavar="FILE", help="write a report with a timeline, as one offline file")
    parser.add_argument("--graph", metavar="FILE", help="write the graph of an engine's tasks for Graphviz")
    parser.add_argument("--by", choices=("rank", "host", "worker"), help="compare these, and name the straggler")
    parser.add_argument("--full", action="store_true", help="show all findings, rows and figures")


def _read(run: Run, window: Window = WHOLE_RUN, rows: RowOptions | None = None) -> Summary:
    with progress_bar("Reading") as progress:
        return summarize(run, progress, window=window, rows=rows)


def show(folder: str, stream: TextIO) -> None:
    """The plain report, as `instrument run` prints it."""
    summary = _read(run := Run(folder))
    _print(Report(summary, run), stream)


def _print(found: Report, stream: TextIO) -> None:
    """Each output's module is imported only if it is asked for: imports are half of a report's time."""
    from instrument._views import report
    from instrument._views.screen import Screen

    report.show(found, Screen(stream))


def _rows_needed(args: argparse.Namespace) -> RowOptions | None:
    """So that the run is read only once."""
    if args.html:
        from instrument._views import html

        return html.ROWS
    return RowOptions() if args.graph or args.by else None


def main(args: argparse.Namespace) -> int:
    status.wait_for_heartbeats(folder := _arguments.run_folder(args.run))
    summary = _read(run := Run(folder), window_of(args, run), _rows_needed(args))
    if args.by == "rank" and not any(node.is_rank for node in summary.tree.nodes):
        sources = "torchrun, srun, mpirun or the variable RANK"
        raise InstrumentError(f"run {summary.id} has no ranks: they come from {sources}. Try --by worker")
    found = Report(summary, run, args.by, full=args.full)
    if args.html:
        from instrument._views import html

        with progress_bar("Drawing", after=0) as progress:
            if len(summary.table) > _MANY:
                progress(0, None)
            page = html.render(found)
        with written(args.html) as file:
            file.write(page)
        print(f"Wrote {args.html}", file=sys.stderr)
    if args.graph:
        from instrument._views import graphviz

        if not summary.table.engine_tasks:
            raise InstrumentError(f"run {summary.id} has no task graph. Turn on the Dask, Ray or Parsl integration")
        with written(args.graph) as file:
            file.writelines(graphviz.lines(summary.table))
        print(f"Wrote {args.graph}. Draw it with: dot -Tsvg -O {args.graph}", file=sys.stderr)
    if args.csv:
        from instrument._views import report_csv

        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        report_csv.write(report_json.rows(summary), found.verdict, sys.stdout)
    elif args.json:
        print(json.dumps(report_json.build(found), indent=1))
    elif args.by or not (args.html or args.graph):
        _print(found, sys.stdout)
    return 0
