"""`instrument diff`"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import re
import sys
from pathlib import Path
from typing import Any

from instrument import _settings
from instrument._analysis import diff
from instrument._analysis.diff import METRICS, Limit, Measure
from instrument._analysis.summary import summarize
from instrument._cli import _arguments
from instrument._errors import InstrumentError
from instrument._recording.run import Run
from instrument._units import printable
from instrument._views import diff as view
from instrument._views import report_json
from instrument._views.screen import Screen, progress_bar


def _percentage(text: str) -> float:
    match = re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)\s*(%?)", text.strip())
    # A bare 0.1 could be a tenth or a thousandth.
    if not match or not math.isfinite(value := float(match[1])) or (not match[2] and 0 < value < 1):
        raise ValueError("expected a percentage such as 10%")
    return value / 100


def _metrics(text: str) -> list[Measure]:
    known: dict[str, Measure] = {"total_time": "time", "cpu_time": "cpu", "peak_memory": "memory"}
    try:
        return [(known | {m: m for m in METRICS})[name.strip().lower()] for name in text.split(",")]
    except KeyError:
        raise ValueError("expected time, cpu or memory") from None


def _least_change(text: str) -> dict[Measure, float]:
    # Here a bare M is memory. Minutes are "min".
    if re.search(r"(b|[kmgt]i?)$", text.strip(), re.IGNORECASE):
        return {"memory": _settings.parse_size(text)}
    try:
        seconds = _settings.parse_duration(text)
    except ValueError:
        raise ValueError("expected a time such as 50ms or a size such as 10MiB") from None
    return {"time": seconds, "cpu": seconds}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", help="a run's id or folder, or a saved `report --json`")
    parser.add_argument("after", metavar="B", nargs="?", help="the same (default: the latest run)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--fail-over",
        type=_arguments.checked(_percentage),
        metavar="PERCENT",
        help="exit with status 1 if a path that both runs have grew by more than this",
    )
    parser.add_argument(
        "--metric",
        type=_arguments.checked(_metrics),
        action="extend",
        help="what --fail-over looks at: time, cpu or memory; may be repeated (default: all)",
    )
    parser.add_argument(
        "--min-change",
        type=_arguments.checked(_least_change),
        action="append",
        default=[],
        metavar="AMOUNT",
        help="--fail-over ignores smaller changes: a time (50ms) or a size (10MiB); may be repeated",
    )


def _saved(path: str) -> tuple[str, list[dict[str, Any]]]:
    try:
        # From bytes, JSON's own detection takes the UTF-16 and the byte-order marks that Windows shells write.
        report = json.loads(Path(path).read_bytes())
        version, rows = report["version"], report["spans"]
        valid = all(isinstance(row["path"], list) and row["path"] and "total_time" in row for row in rows)
    except (ValueError, TypeError, KeyError, RecursionError):
        valid = False
    if not valid or not isinstance(rows, list):
        raise InstrumentError(f"{path} is not a saved report. Make one with: instrument report --json > {path}")
    if version != report_json.VERSION:
        raise InstrumentError(f"{path} is a report of version {version!r}. Upgrade instrument to read it")
    return path, rows


def _read(source: str | None) -> tuple[str, list[dict[str, Any]]]:
    if source is not None and os.path.exists(source) and not os.path.isdir(source):
        return _saved(source)
    with progress_bar("Reading") as progress:
        summary = summarize(Run(_arguments.run_folder(source)), progress)
    if summary.dropped or summary.problems:
        print(f"instrument: the totals of run {summary.id} are partial. See: instrument report", file=sys.stderr)
    return summary.id, report_json.rows(summary)


def _cut_short(rows: list[dict[str, Any]]) -> str | None:
    """Judged by the outermost spans that ran once: one call of many may fail in a run that goes on."""
    outermost = [row for row in rows if len(row["path"]) == 1 and row.get("count") == 1]
    words = {"killed": "was killed", "errors": "failed", "open": "has not ended"}
    return next((how for key, how in words.items() if any(row.get(key) for row in outermost)), None)


def main(args: argparse.Namespace) -> int:
    (first, before), (second, after) = _read(args.before), _read(args.after)
    if first == second and args.after is None:
        print(f"instrument: {printable(first)} is the latest run, so it is compared with itself", file=sys.stderr)
    for name, spans in ((first, before), (second, after)):
        if how := _cut_short(spans):
            # A job that stops early must not pass for a faster one.
            if args.fail_over is not None and spans is after and how != _cut_short(before):
                raise InstrumentError(f"{name} {how}, so its totals are partial. Give --fail-over a whole run")
            print(f"instrument: {printable(name)} {how}, so its totals are partial", file=sys.stderr)
    rows, limit = diff.compare(before, after), None
    if args.fail_over is not None:
        least = {metric: amount for given in args.min_change for metric, amount in given.items()}
        limit = Limit(args.fail_over, dict.fromkeys(args.metric or METRICS), least)
        if not any(row.changes[metric].difference is not None for row in rows for metric in limit.metrics):
            raise InstrumentError(
                f"{first} and {second} have no path with {' or '.join(limit.metrics)} in common, so --fail-over "
                "has nothing to check. See without it how they differ"
            )
    # A reader that has seen enough must not turn a regression into a success.
    with contextlib.suppress(BrokenPipeError):
        if args.json:
            print(json.dumps(view.as_json((first, second), rows, limit), indent=1))
        else:
            view.show((first, second), rows, limit, Screen(sys.stdout))
    return int(limit is not None and any(map(limit.exceeded, rows)))
