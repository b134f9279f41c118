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

from instrument import _settings
from instrument._analysis import context, gate, tolerance
from instrument._analysis.comparison import Comparison
from instrument._analysis.diff import FIELDS, METRICS, SIZES, USUAL_METRICS, Measure
from instrument._analysis.gate import Side
from instrument._analysis.history.baseline import baseline
from instrument._analysis.summary import summarize
from instrument._analysis.tolerance import Limit
from instrument._cli import _arguments
from instrument._errors import InstrumentError
from instrument._findings.report import Report
from instrument._recording import status
from instrument._recording.run import Run
from instrument._units import plural, printable
from instrument._views import diff as view
from instrument._views import report_json
from instrument._views.progress import progress_bar
from instrument._views.screen import Screen


def _percentage(text: str) -> float:
    match = re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)\s*(%?)", text.strip())
    # A bare 0.1 could be a tenth or a thousandth.
    if not match or not math.isfinite(value := float(match[1])) or (not match[2] and 0 < value < 1):
        raise ValueError("expected a percentage such as 10%")
    return value / 100


def _metrics(text: str) -> list[Measure]:
    known: dict[str, Measure] = {"total_time": "time"}
    known |= {name: metric for metric in METRICS for name in (metric, FIELDS[metric])}
    try:
        return [known[name.strip().lower()] for name in text.split(",")]
    except KeyError:
        raise ValueError("expected time, cpu, memory or growth") from None


def _least_change(text: str) -> dict[Measure, float]:
    if re.fullmatch(r"0+\.?0*", text.strip()):
        return dict.fromkeys(METRICS, 0.0)
    # Here a bare M is memory. Minutes are "min".
    if re.search(r"(b|[kmgt]i?)$", text.strip(), re.IGNORECASE):
        return dict.fromkeys(SIZES, _settings.parse_size(text))
    try:
        seconds = _settings.parse_duration(text)
    except ValueError:
        raise ValueError("expected a time such as 50ms or a size such as 10MiB") from None
    return {"time": seconds, "cpu": seconds}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", nargs="?", help="a run's id or folder, or a saved `report --json`")
    parser.add_argument("after", metavar="B", nargs="?", help="the same (default: the latest run)")
    parser.add_argument(
        "--last",
        type=_arguments.checked(_arguments.count),
        metavar="N",
        help="compare the latest run, or A, with the median of the N finished runs of its job before it",
    )
    _arguments.add_tags(parser, "with --last, only the earlier runs with this tag; may be repeated")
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
        help="what --fail-over looks at: time, cpu, memory or growth; may be repeated (default: the first three)",
    )
    parser.add_argument(
        "--min-change",
        type=_arguments.checked(_least_change),
        action="append",
        default=[],
        metavar="AMOUNT",
        help="--fail-over ignores smaller changes: a time (default: 100ms) or a size (default: 10MiB); may be "
        "repeated. With 0 it ignores nothing, not even a slower machine",
    )


def _saved(path: str) -> Side:
    try:
        # From bytes, JSON's own detection takes the UTF-16 and the byte-order marks that Windows shells write.
        report = json.loads(Path(path).read_bytes())
        version, fault = report["version"], gate.fault_in(report)
    except (ValueError, TypeError, KeyError, RecursionError):
        version, fault = report_json.VERSION, "it is not the JSON of one"
    if version != report_json.VERSION:
        raise InstrumentError(f"{path} is a report of version {version!r}. Upgrade instrument to read it")
    if fault:
        raise InstrumentError(
            f"{path} is not a saved report: {fault}. Make one with: instrument report --json > {path}"
        )
    return gate.side_of(path, report)


def _read(source: str | None) -> Side:
    if source is not None and os.path.exists(source) and not os.path.isdir(source):
        return _saved(source)
    status.wait_for_heartbeats(folder := _arguments.run_folder(source))
    with progress_bar("Reading") as progress:
        summary = summarize(run := Run(folder), progress)
    side = gate.side_of(summary.id, report_json.measurements(Report(summary, run)))
    return side._replace(commit_now=context.commit_now(summary))


def _against_history(args: argparse.Namespace) -> tuple[Side, Side]:
    if args.after is not None:
        raise InstrumentError("--last finds the earlier runs itself. Name at most one run")
    after = _read(folder := _arguments.run_folder(args.before))
    before = baseline(folder, args.last, dict(args.tag))
    if len(before.runs) < args.last:
        which = "of that job and with that tag" if args.tag else "of that job"
        print(f"instrument: only {plural(len(before.runs), 'earlier run')} {which} finished", file=sys.stderr)
    return before, after


def _sides(args: argparse.Namespace) -> tuple[Side, Side]:
    if args.last is not None:
        return _against_history(args)
    if args.tag:
        raise InstrumentError("--tag chooses among a run's predecessors, so it needs --last, as in: --last 5")
    if args.before is None:
        raise InstrumentError("name a run or a saved report to compare with, or use: instrument diff --last 5")
    before, after = _read(args.before), _read(args.after)
    is_refused_later = args.fail_over is not None and gate.why_not_the_latest(before, after)
    if args.after is None and before.identity == after.identity and not is_refused_later:
        print(f"instrument: {printable(after.name)} is the latest run, so it is compared with itself", file=sys.stderr)
    return before, after


def _limit(args: argparse.Namespace) -> Limit | None:
    if args.fail_over is None:
        return None
    least = dict(tolerance.USUAL_LEAST)
    for given in args.min_change:
        least |= given
    return Limit(args.fail_over, list(dict.fromkeys(args.metric or USUAL_METRICS)), least)


def main(args: argparse.Namespace) -> int:
    before, after = _sides(args)
    found = Comparison(before, after, _limit(args))
    if found.limit is not None:
        is_the_latest = (args.before if args.last else args.after) is None
        obstacle = gate.why_not_the_latest(before, after) if is_the_latest else None
        obstacle = obstacle or gate.obstacle(
            before, after, found.rows, found.limit, found.judged, chosen=bool(args.metric)
        )
        if obstacle:
            raise InstrumentError(obstacle)
    for side in (before, after):
        for flaw in side.flaws:
            print(f"instrument: {printable(f'{side.name} {flaw}')}, so its totals are partial", file=sys.stderr)
    # A reader that has seen enough must not turn a regression into a success.
    with contextlib.suppress(BrokenPipeError):
        if args.json:
            print(json.dumps(view.as_json(found), indent=1))
        else:
            view.show(found, dict.fromkeys([*USUAL_METRICS, *(args.metric or ())]), Screen(sys.stdout))
    return int(bool(found.regressions))
