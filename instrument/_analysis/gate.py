"""What keeps `diff --fail-over` from checking two runs. It must never pass what it could not check."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from instrument import _units as units
from instrument._analysis import context, line_changes
from instrument._analysis.context import Context, Difference, differences
from instrument._analysis.diff import FIELDS, PathChange, by_path
from instrument._analysis.line_changes import Lines
from instrument._analysis.tolerance import Judged, Limit, Outcome

_FAILED = "failed"
_UNFINISHED = {
    "killed": "was killed",
    "failed": _FAILED,
    "running": "has not ended",
    "unknown": "may not have finished",
}


class Side(NamedTuple):
    name: str
    spans: list[dict[str, Any]]
    """As in `report --json`."""
    flaws: tuple[str, ...] = ()
    """Why its totals are not those of a whole run, each in words that follow its name."""
    functions: tuple[dict[str, Any], ...] = ()
    lines: Lines | None = None
    context: Context | None = None
    """The first release recorded neither."""
    identity: tuple[object, object] | None = None
    """Its run's id and start."""
    commit_now: str | None = None
    """The commit that its script's checkout has today."""
    runs: tuple[Side, ...] = ()
    """Of a median, the runs that it is made of, the latest first."""


def fault_in(report: dict[str, Any]) -> str | None:
    """What is wrong with a saved report, which someone may have edited or cut short."""
    rows, run, paths = report.get("spans"), report.get("run", {}), set()
    if not isinstance(rows, list) or not isinstance(run, dict):
        return "`spans` is not a list, or `run` is not an object"
    if run.get("status", "finished") not in ("finished", *_UNFINISHED) or run.get("partial") not in (None, True, False):
        return "`run.status` or `run.partial` has an unknown value"
    for at, row in enumerate(rows):
        path = row.get("path") if isinstance(row, dict) else None
        if not (isinstance(path, list) and path and all(isinstance(name, str) for name in path)):
            return f"`spans[{at}].path` is not a list of names"
        if tuple(path) in paths:
            return f"`spans[{at}]` repeats a path"
        paths.add(tuple(path))
        if not isinstance(usage := {} if row.get("usage") is None else row["usage"], dict):
            return f"`spans[{at}].usage` is not an object"
        figures = {name: row[name] for name in ("count", "errors", "killed", "open") if name in row}
        figures |= {f"usage.{name}": usage[name] for name in FIELDS.values() if usage.get(name) is not None}
        for name, value in (figures | {"total_time": row.get("total_time")}).items():
            if type(value) not in (int, float) or not 0 <= value < 1e30:
                return f"`spans[{at}].{name}` is {value!r:.40}, not a number from 0 up"
    return None


def side_of(name: str, report: dict[str, Any]) -> Side:
    """From `report --json`. Its status says how the run ended, and is not judged again here."""
    run, rows = report.get("run", {}), report["spans"]
    ending = _UNFINISHED.get(run.get("status") or _status_of_a_bare_report(rows))
    stopped = [death for death in _listed(report, "deaths", dict) if death.get("cause") == "limit_exceeded"]
    if stopped and run.get("status") == "killed":
        ending = f"was stopped at a limit ({stopped[0].get('evidence')!s:.200})"
    flaws = [ending] if ending else []
    if not ending and any(death.get("path") for death in _listed(report, "deaths", dict)):
        flaws.append("lost a process in the middle of its work")
    if run.get("partial", run.get("dropped") or run.get("problems")):
        causes = _listed(run, "partial_causes", str) or ["spans were dropped or could not be read"]
        if run.get("status") not in ("running", "unknown"):
            flaws.append(f"is incomplete ({'; '.join(causes[:3])})")
    side = Side(name, rows, tuple(flaws), tuple(_listed(report, "functions", dict)))
    side = side._replace(identity=(run.get("id"), run.get("start_time")))
    kept = report.get("for_diff")
    if not isinstance(kept, dict):
        return side
    places = _listed(report, "lines", dict), _listed(report, "programs", dict)
    return side._replace(
        lines=line_changes.of_a_report(*places, run.get("duration"), kept),
        context=context.from_json(run, kept.get("installed")),
    )


def _listed(holder: dict[str, Any], key: str, kind: type) -> list[Any]:
    found = holder.get(key)
    return [each for each in found if isinstance(each, kind)] if isinstance(found, list) else []


def _status_of_a_bare_report(rows: list[dict[str, Any]]) -> str:
    """A saved report can lack `run.status`. Then its outermost spans are all that there is to go by."""
    outermost = [row for row in rows if len(row["path"]) == 1]
    if any(row.get("killed") for row in outermost):
        return "killed"
    # One call of many may fail in a run that goes on.
    once = [row for row in outermost if row.get("count") == 1]
    if any(row.get("errors") for row in once):
        return "failed"
    return "running" if any(row.get("open") for row in once) else "finished"


def why_not_the_latest(before: Side, latest: Side) -> str | None:
    """Why the latest recording cannot be of the run that the gate was meant to check, which then recorded nothing."""
    remedy = "Run the job first, with recording on and the same INSTRUMENT_DIR"
    # A report of the first release, which has no context, is promised to pass against its own run.
    if before.identity == latest.identity and before.context is not None:
        return f"the latest run, {latest.name}, is the baseline's own, so --fail-over has nothing to check. {remedy}"
    for difference in differences(before.context or Context(), latest.context or Context()):
        if difference.kind == "script" and not _is_a_renamed_copy(before, latest, difference):
            return (
                f"the latest run, {latest.name}, is of {difference.after}, but the baseline is of {difference.before}. "
                f"{remedy}, or name the run to check"
            )
    then, now = latest.context and latest.context.git_commit, latest.commit_now
    if then and now and then != now:
        return (
            f"the latest run, {latest.name}, is of commit {then[:12]}, but {now[:12]} is checked out. "
            f"{remedy}, or name the run to check"
        )
    return None


def _is_a_renamed_copy(before: Side, latest: Side, scripts: Difference) -> bool:
    """The same spans under a new name. Two scripts of one name prove nothing: `instrument run` gives both one span."""
    has_a_new_name = os.path.basename(str(scripts.before)) != os.path.basename(str(scripts.after))
    return has_a_new_name and by_path(before.spans).keys() == by_path(latest.spans).keys()


def obstacle(
    before: Side, after: Side, rows: list[PathChange], limit: Limit, judged: list[Judged], *, chosen: bool
) -> str | None:
    """Why the gate can give no answer. `chosen` says that the user named the metrics."""
    # Two runs that failed at the same point did the same work.
    alike = before.flaws == after.flaws == (_FAILED,) and all(row.counts[0] == row.counts[1] for row in rows)
    flawed = next((side for side in (after, before) if side.flaws), None)
    if flawed is not None and not alike:
        return f"{flawed.name} {' and '.join(flawed.flaws)}, so its totals are partial. Give --fail-over a whole run"
    if before.spans and after.spans and not any(row.status == "both" for row in rows):
        old, new = (units.path(side.spans[0]["path"][:1]) for side in (before, after))
        return (
            f"{before.name} and {after.name} have no path in common: one's begin with {old}, the other's with {new}. "
            "`instrument run` puts the program's name first, so start both the same way, or record a new baseline"
        )
    has_regressed = any(each.outcome is Outcome.REGRESSION for each in judged)
    missing = [metric for metric in limit.metrics if all(row.changes[metric].difference is None for row in rows)]
    if len(missing) == len(limit.metrics) or (missing and chosen and not has_regressed):
        return (
            f"{before.name} and {after.name} have no path with {' or '.join(missing)} in common, so --fail-over "
            "has nothing to check. See without it how they differ"
        )
    if has_regressed:
        return None
    for row, metric, outcome in judged:
        if outcome is Outcome.NOT_KNOWN:
            old, new = map(units.peak, row.changes[metric][:2], row.peaks_exact)
            return (
                f"the {metric} of {units.path(row.path)} went from {old} to {new}. The first is a lower bound, so "
                "--fail-over cannot tell whether it grew. Record both runs with INSTRUMENT_EXACT_PEAK=1"
            )
    for row in (row for row in rows if row.status == "both"):
        for metric in limit.metrics:
            had, has = (figure is not None for figure in row.changes[metric][:2])
            if had != has and (had or chosen):
                return (
                    f"{(after if had else before).name} has no {metric} for {units.path(row.path)}, so --fail-over "
                    "cannot check it. Choose other figures with --metric, or record a new baseline"
                )
    return _newly_failing(before, after)


def _newly_failing(before: Side, after: Side) -> str | None:
    """Calls that now raise, and are caught, skip their work and so pass for fast ones."""
    sound = {tuple(row["path"]) for row in before.spans if not row.get("errors")}
    for row in after.spans:
        failed, count = row.get("errors", 0) - row.get("killed", 0), row.get("count", 0)
        if failed > 1 and 2 * failed > count and tuple(row["path"]) in sound:
            return (
                f"in {after.name}, {failed:,} of {count:,} calls of {units.path(row['path'])} failed, and in "
                f"{before.name} none did, so their totals cannot be compared. See why with: instrument report"
            )
    return None
