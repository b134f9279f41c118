"""What is kept of a run that has ended, in its `summary.json`."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

from instrument._analysis import (
    catalog,
    context,
    figures,
    functions,
    gate,
    line_changes,
    opening,
    shares,
    verdict,
)
from instrument._analysis.advice.request import need
from instrument._analysis.curves import Curves
from instrument._analysis.gate_figures import GateFigures
from instrument._analysis.history import job
from instrument._analysis.summary import Node, Summary
from instrument._recording import labels

_MOST_PATHS, _DEEPEST, _MOST_FUNCTIONS = 500, 40, 20
_MOST_LINES, _MOST_FINGERPRINT_BYTES = 40, 1 << 15
_USAGE = ("cpu_time", "peak_memory", "memory_growth")


class Digest(NamedTuple):
    id: str
    name: str | None = None
    tags: dict[str, str] = {}  # noqa: RUF012
    status: str = "unreadable"
    start_time: float | None = None
    duration: float | None = None
    processes: int = 0
    peak_memory: int | None = None
    cpu_time: float | None = None
    partial: bool = False
    whole: bool = False
    """It finished, lost no process and lacks nothing, so other runs can be compared with it."""
    needed_memory: int | None = None
    needed_cores: int | None = None
    ran_out: bool = False
    """Of memory, so that `needed_memory` is a guess."""
    spans: list[dict[str, Any]] = []  # noqa: RUF012
    functions: list[dict[str, Any]] = []  # noqa: RUF012
    """Both as in `report --json`, with only what `diff` needs."""
    all_paths: bool = True
    needed_peak: int | None = None
    needed_time: float | None = None
    """The bytes and the seconds that it needed, with no headroom."""
    job: list[str] | None = None
    """The keys that tell which runs are its history."""
    context: dict[str, Any] | None = None
    """The fields that `run` has for it in `report --json`."""
    lines: list[dict[str, Any]] = []  # noqa: RUF012
    """The slowest, as `line_changes.as_rows` gives them."""
    fingerprints: dict[str, str] = {}  # noqa: RUF012
    """Of their files."""
    opening: list[dict[str, Any]] = []  # noqa: RUF012
    """As `opening.rows` gives them."""
    attached: bool = False
    stopped_for: str | None = None
    """In words, the user's limit at which its main process was stopped."""
    stalled_for: float | None = None
    """The seconds of the stall in which it ended."""


_ADDED_SINCE_THE_FIRST_RELEASE = Digest._fields[Digest._fields.index("all_paths") + 1 :]


def of(
    summary: Summary,
    curves: Curves,
    most_paths: int | None = _MOST_PATHS,
    *,
    for_the_gate: GateFigures | None = None,
    notes: context.Notes | None = None,
) -> Digest:
    """A caller that has `for_the_gate` and `notes` already passes them, to save working them out again."""
    ending = verdict.of(summary)
    needed, nodes = need(summary, curves, ending), list(summary.root.walk())
    shallow = [node for node in nodes if node.depth <= _DEEPEST or most_paths is None]
    longest = set(heapq.nlargest(most_paths or len(nodes), shallow, key=lambda node: node.total_time))
    for_the_gate = for_the_gate or GateFigures(summary, curves)
    rows = [_row(node, for_the_gate.of(node)) for node in nodes if node in longest]
    notes = notes or context.Notes(summary)
    lines = line_changes.as_rows(line_changes.of_a_run(shares.of(summary)), _MOST_LINES)
    lost_work = any(death.path for death in ending.deaths)
    limits_passed = (death.evidence for death in ending.deaths if death.main and death.cause == "limit_exceeded")
    hottest: Any = functions.of(summary).run.functions[:_MOST_FUNCTIONS]
    totals, named = figures.of(summary, curves, ending.status), labels.of(summary.processes)
    return Digest(
        id=summary.id,
        name=named.name,
        tags=named.tags,
        status=ending.status,
        start_time=totals.start_time,
        duration=totals.elapsed,
        processes=summary.tree.count,
        peak_memory=totals.peak_memory,
        cpu_time=totals.cpu_time,
        partial=bool(ending.partial),
        whole=ending.status == "finished" and not (ending.partial or lost_work),
        needed_memory=needed.memory,
        needed_cores=needed.cores,
        needed_peak=needed.peak,
        needed_time=needed.duration,
        ran_out=needed.guess,
        spans=rows,
        functions=[function._asdict() for function in hottest],
        all_paths=len(rows) == len(nodes),
        job=job.keys_of(summary),
        context=context.as_json(notes.context()),
        lines=lines,
        opening=opening.rows(summary, for_the_gate.waits),
        fingerprints=notes.fingerprints((line["file"] for line in lines), _MOST_FINGERPRINT_BYTES),
        attached=summary.tree.attached is not None,
        stopped_for=next(limits_passed, None),
        stalled_for=summary.movement.stall.duration if summary.movement.stall else None,
    )


def _row(node: Node, for_the_gate: dict[str, Any]) -> dict[str, Any]:
    row = {"path": list(node.path), "count": node.count, "total_time": node.total_time}
    usage = node.usage and {name: getattr(node.usage, name) for name in (*_USAGE, "peak_exact", "max_children")}
    optional = {"usage": usage, **for_the_gate}
    return row | {name: value for name, value in optional.items() if value is not None}


def parse(saved: dict[str, Any]) -> Digest | None:
    """None unless it has every field, and each value in it is of its type: a recording may come from anywhere."""
    if saved.keys().isdisjoint(_ADDED_SINCE_THE_FIRST_RELEASE):
        saved = saved | {name: Digest._field_defaults[name] for name in _ADDED_SINCE_THE_FIRST_RELEASE}
    if not all(name in saved and is_valid(saved[name]) for name, is_valid in _CHECKS.items()):
        return None
    return Digest(**{name: saved[name] for name in Digest._fields})


def parse_of_removed_run(saved: dict[str, Any]) -> Digest | None:
    """This one cannot be made again, so a field that was added after it was written gets its default."""
    return parse(Digest._field_defaults | saved)


_Check = Callable[[Any], bool]


def _is_text(value: object) -> bool:
    return type(value) is str


def _is_flag(value: object) -> bool:
    return type(value) is bool


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e11


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _or_none(is_valid: _Check) -> _Check:
    return lambda value: value is None or is_valid(value)


def _is_list_of(is_valid: _Check) -> _Check:
    return lambda value: type(value) is list and all(map(is_valid, value))


def _is_object_of(is_valid: _Check) -> _Check:
    return lambda value: type(value) is dict and all(map(is_valid, value.values()))


def _is_object_with(**checks: _Check) -> _Check:
    """A missing key counts as None."""
    return lambda value: type(value) is dict and all(is_valid(value.get(key)) for key, is_valid in checks.items())


_is_usage = _is_object_with(
    **dict.fromkeys((*_USAGE, "max_children"), _or_none(_is_number)), peak_exact=_or_none(_is_flag)
)
_is_span = _is_object_with(
    path=_is_list_of(_is_text),
    count=_is_count,
    total_time=_is_number,
    usage=_or_none(_is_usage),
    cpu_wait=_or_none(_is_number),
    cpu_wait_error=_or_none(_is_number),
    computing_time=_or_none(_is_number),
    cpu_with_gil=_or_none(_is_number),
    cpu_without_gil=_or_none(_is_number),
    cpu_speed=_or_none(_is_number),
    cpu_speed_unit=_or_none(_is_text),
    peak_at_most=_or_none(_is_count),
)
_is_line = _is_object_with(
    file=_is_text,
    line=lambda value: type(value) is int,
    function=_is_text,
    call=_or_none(_is_text),
    states=_is_object_of(_is_number),
)
_is_opening = _is_object_with(
    path=_is_list_of(_is_text),
    unsampled=_is_number,
    lines=_is_list_of(lambda value: type(value) is list and list(map(type, value)) == [str, int]),
)
_is_context = _is_object_with(
    **dict.fromkeys(("git_commit", "script", "python", "cpu_model"), _or_none(_is_text)),
    cores=_or_none(_is_number),
    packages=_is_object_of(_is_text),
)
_is_function = _is_object_with(
    name=_is_text,
    file=_is_text,
    line=lambda value: type(value) is int,
    call=_or_none(_is_text),
    **dict.fromkeys(("self_time", "total_time", "cpu_time", "memory_growth"), _is_number),
)
_CHECKS: dict[str, _Check] = {
    "id": _is_text,
    "name": _or_none(_is_text),
    "tags": _is_object_of(_is_text),
    "status": lambda value: value in get_args(catalog.RunStatus),
    "start_time": _or_none(_is_time),
    "duration": _or_none(_is_time),
    "processes": _is_count,
    "peak_memory": _or_none(_is_count),
    "cpu_time": _or_none(_is_time),
    "partial": _is_flag,
    "whole": _is_flag,
    "needed_memory": _or_none(_is_count),
    "needed_cores": _or_none(_is_count),
    "needed_peak": _or_none(_is_count),
    "needed_time": _or_none(_is_time),
    "ran_out": _is_flag,
    "spans": _is_list_of(_is_span),
    "functions": _is_list_of(_is_function),
    "all_paths": _is_flag,
    "job": _or_none(_is_list_of(_is_text)),
    "context": _or_none(_is_context),
    "lines": _is_list_of(_is_line),
    "opening": _is_list_of(_is_opening),
    "fingerprints": _is_object_of(_is_text),
    "attached": _is_flag,
    "stopped_for": _or_none(_is_text),
    "stalled_for": _or_none(_is_time),
}
"""For each field of `Digest`."""


def comparable(digest: Digest) -> bool:
    """Whether its rows also make sense as a baseline: no path twice, for one."""
    return gate.fault_in({"spans": digest.spans}) is None
