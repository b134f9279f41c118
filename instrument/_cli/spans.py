"""`instrument spans`"""

from __future__ import annotations

import argparse
import heapq
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from instrument._analysis.summary import summarize
from instrument._cli import _arguments, _window
from instrument._cli._output import replacing
from instrument._errors import InstrumentError
from instrument._load import calls, rows
from instrument._load.rows import Columns, Row
from instrument._recording import labels
from instrument._recording.run import Progress, Run
from instrument._units import plural, printable
from instrument._views import calls as view
from instrument._views import coverage
from instrument._views.screen import Screen, progress_bar

_LABELS = ("run_name", "tags")
_SHOWN = 20
# Each row group is held in memory until it is written.
_ROW_GROUP = 1 << 17


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", metavar="RUN", help="runs' ids or folders (default: the latest)")
    _window.add_window(parser)
    parser.add_argument("--failed", action="store_true", help="only the calls that failed or were killed")
    parser.add_argument(
        "--slowest",
        type=_arguments.checked(_arguments.count),
        metavar="N",
        help="only the N slowest, the slowest first",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with the columns of load().rows()")
    parser.add_argument("-o", "--output", metavar="FILE", help="write a .parquet file, with each run's name and tags")


def main(args: argparse.Namespace) -> int:
    if args.output is not None and (args.json or not args.output.lower().endswith(".parquet")):
        raise InstrumentError(
            "-o writes Parquet, so name a .parquet file. For JSON, use: instrument spans --json > FILE"
        )
    folders = list(dict.fromkeys(map(_arguments.run_folder, args.runs or [None])))
    notes: list[str] = []
    with progress_bar("Reading") as progress:
        parts = _read(folders, args, progress, notes)
        parts = parts if args.slowest is None else calls.slowest_of(parts, args.slowest)
        if args.output is not None:
            notes.append(f"wrote {plural(_write_parquet(parts, args.output), 'span')} to {args.output}")
        elif args.json:
            _print_json(parts, by_start=args.slowest is None)
        else:
            shown, total = _first(parts, args.slowest)
    if args.output is None and not args.json:
        view.show(shown, total, Screen(sys.stdout))
    for note in notes:
        print(f"instrument: {printable(note)}", file=sys.stderr)
    return 0


def _read(folders: list[str], args: argparse.Namespace, progress: Progress, notes: list[str]) -> Iterator[Columns]:
    refusals = []
    for at, folder in enumerate(folders):
        window = _window.window_of(args, run := Run(folder))
        try:
            summary = summarize(run, window=window)
        except InstrumentError as error:
            # Among many runs, some may lack the path.
            refusals.append(error)
            if len(refusals) == len(folders):
                raise
            notes.append(f"left out run {run.id}: {error}")
            continue
        if summary.dropped or summary.problems:
            notes.append(
                f"run {run.id} lacks some calls. {' '.join([*coverage.notes(summary), *summary.problems[:3]])}"
            )
        name, tags = labels.of(summary.processes)

        def advance(done: int, total: int, at: int = at) -> None:
            progress(at * total + done, len(folders) * total)

        for found in calls.pick(run, summary, calls.Choice(args.failed, args.slowest), advance):
            count = len(found["name"] or ())
            yield found | {"run_name": [name] * count, "tags": [json.dumps(tags)] * count}


def _first(parts: Iterable[Columns], slowest: int | None) -> tuple[list[Row], int]:
    """The rows to show, and how many there are in all."""
    shown: list[Row] = []
    total = 0
    for found in parts:
        starts, ends = found["start_time"] or (), found["end_time"] or ()
        total += len(starts)
        if slowest is not None:
            return list(rows.rows_in(found)), total
        earliest = heapq.nsmallest(_SHOWN, range(len(starts)), key=lambda row: (starts[row], -ends[row]))
        shown += ({name: column and column[row] for name, column in found.items()} for row in earliest)
        shown = heapq.nsmallest(_SHOWN, shown, key=_by_start)
    return shown, total


def _by_start(row: Row) -> tuple[int, int]:
    return row["start_time"], -row["end_time"]


def _print_json(parts: Iterable[Columns], *, by_start: bool) -> None:
    """A run of any size is printed in pieces, and each piece is in order of start."""
    pieces: list[tuple[tuple[int, int], str]] = []
    separator = "\n"

    def flush() -> None:
        nonlocal separator
        for _, text in sorted(pieces, key=lambda piece: piece[0]) if by_start else pieces:
            sys.stdout.write(separator + text)
            separator = ",\n"
        pieces.clear()

    parts = iter(parts)
    # An error in the arguments comes before any output.
    first = next(parts, None)
    sys.stdout.write('{"spans": [')
    for found in () if first is None else itertools.chain([first], parts):
        own = {name: found[name] for name in rows.COLUMNS}
        pieces += ((_by_start(row), json.dumps(row)) for row in rows.rows_in(own))
        if len(pieces) >= _ROW_GROUP:
            flush()
    flush()
    print("\n]}")


def _write_parquet(parts: Iterable[Columns], path: str) -> int:
    try:
        from instrument._load import arrow
    except ImportError as error:
        raise InstrumentError(f"cannot write Parquet: {error}") from None
    from pyarrow import Table, parquet

    kinds, total = arrow.schema(*_LABELS), 0
    waiting: list[Any] = []
    with (
        replacing(path) as draft,
        open(draft, "wb") as file,
        parquet.ParquetWriter(file, kinds, compression="zstd") as writer,
    ):
        for found in parts:
            waiting.append(arrow.batch(found, kinds))
            total += len(waiting[-1])
            if sum(map(len, waiting)) >= _ROW_GROUP:
                writer.write_table(Table.from_batches(waiting))
                waiting.clear()
        if waiting:
            writer.write_table(Table.from_batches(waiting))
    return total
