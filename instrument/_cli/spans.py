"""`instrument spans`"""

from __future__ import annotations

import argparse
import contextlib
import heapq
import json
import sys
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from instrument._analysis.summary import summarize
from instrument._cli import _arguments, _window
from instrument._cli._output import replacing
from instrument._errors import InstrumentError
from instrument._findings import coverage
from instrument._load import calls, rows
from instrument._load.rows import Row
from instrument._recording import labels
from instrument._recording.run import Progress, Run
from instrument._recording.table import Table
from instrument._units import plural, printable
from instrument._views.progress import progress_bar

_LABELS = ("run_name", "tags")
_SHOWN = 20
# Each row group is held in memory until it is written.
_ROW_GROUP = 1 << 17
# Parquet would build a dictionary of these columns' values, only to give it up.
_UNIQUE = ("span_id", "parent_id", "start_time", "end_time", "duration")


class _Part(NamedTuple):
    """Some of one run's calls."""

    run_id: str
    table: Table
    labels: dict[str, str | None]

    def rows(self) -> Iterator[Row]:
        return (row | self.labels for row in rows.of_spans(self.run_id, self.table))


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
        if args.output is not None:
            notes.append(f"wrote {plural(_write_parquet(parts, args.slowest, args.output), 'span')} to {args.output}")
        elif args.json:
            _print_json(parts, args.slowest)
        else:
            shown, total = _first(parts, args.slowest)
    if args.output is None and not args.json:
        from instrument._views import calls as view
        from instrument._views.screen import Screen

        view.show(shown, total, Screen(sys.stdout))
    for note in notes:
        print(f"instrument: {printable(note)}", file=sys.stderr)
    return 0


def _read(folders: list[str], args: argparse.Namespace, progress: Progress, notes: list[str]) -> Iterator[_Part]:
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

        for table in calls.pick(summary, calls.Choice(args.failed, args.slowest), advance):
            yield _Part(run.id, table, {"run_name": name, "tags": json.dumps(tags)})


def _slowest(parts: Iterable[_Part], count: int) -> list[Row]:
    """The slowest first."""
    return heapq.nlargest(count, (row for part in parts for row in part.rows()), key=lambda row: row["duration"])


def _first(parts: Iterable[_Part], slowest: int | None) -> tuple[list[Row], int]:
    """The rows to show, and how many there are in all."""
    if slowest is not None:
        shown = _slowest(parts, slowest)
        return shown, len(shown)
    shown, total = [], 0
    for part in parts:
        total += len(part.table)
        earliest = part._replace(table=part.table.select(part.table.by_start()[:_SHOWN]))
        shown = heapq.nsmallest(_SHOWN, [*shown, *earliest.rows()], key=_by_start)
    return shown, total


def _by_start(row: Row) -> tuple[int, int]:
    return row["start_time"], -row["end_time"]


def _as_json(row: Row) -> str:
    return json.dumps({name: row[name] for name in rows.COLUMNS})


def _texts_by_start(parts: Iterable[_Part]) -> Iterator[str]:
    """A run of any size is printed in pieces, and each piece is in order of start."""
    piece: list[tuple[tuple[int, int], str]] = []
    for part in parts:
        piece += ((_by_start(row), json.dumps(row)) for row in rows.of_spans(part.run_id, part.table))
        if len(piece) >= _ROW_GROUP:
            yield from (text for _, text in sorted(piece, key=itemgetter(0)))
            piece.clear()
    yield from (text for _, text in sorted(piece, key=itemgetter(0)))


def _print_json(parts: Iterable[_Part], slowest: int | None) -> None:
    texts = _texts_by_start(parts) if slowest is None else map(_as_json, _slowest(parts, slowest))
    # An error in the arguments comes before any output.
    first = next(texts, None)
    sys.stdout.write('{"spans": [')
    if first is not None:
        sys.stdout.write(f"\n{first}")
        sys.stdout.writelines(f",\n{text}" for text in texts)
    print("\n]}")


class _WithoutPandas(contextlib.ContextDecorator):
    """PyArrow would import it only to see whether a list is a `Series`, in the time that a million rows take."""

    def __enter__(self) -> None:
        sys.meta_path.insert(0, self)

    def __exit__(self, *exception: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


@_WithoutPandas()
def _write_parquet(parts: Iterable[_Part], slowest: int | None, path: str) -> int:
    try:
        from instrument._load import arrow
    except ImportError as error:
        raise InstrumentError(f"cannot write Parquet: {error}") from None
    import pyarrow
    from pyarrow import parquet

    kinds = arrow.schema(*_LABELS)
    batches: Iterable[Any] = (arrow.of_table(*part) for part in parts)
    if slowest is not None:
        batches = [arrow.of_rows(_slowest(parts, slowest), kinds)]
    repeating = [name for name in kinds.names if name not in _UNIQUE]
    total = 0
    waiting: list[Any] = []
    with (
        replacing(path) as draft,
        open(draft, "wb") as file,
        parquet.ParquetWriter(file, kinds, compression="zstd", use_dictionary=repeating) as writer,
    ):
        for batch in batches:
            waiting.append(batch)
            total += len(batch)
            if sum(map(len, waiting)) >= _ROW_GROUP:
                writer.write_table(pyarrow.Table.from_batches(waiting))
                waiting.clear()
        if any(map(len, waiting)):
            writer.write_table(pyarrow.Table.from_batches(waiting))
    return total
