"""The report in a terminal: the few findings that matter, and then where the time went.

By default it fits one screen. The findings and caveats come first, and the tables get the lines that are left.
`--full` has everything.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from rich.text import Text

from instrument import _units as units
from instrument._findings import shares
from instrument._findings.finding import Finding, Kind
from instrument._findings.report import Report
from instrument._units import plural, printable
from instrument._views import cluster, gpu, span_tables
from instrument._views.screen import Cell, Screen

# `instrument run` prints an empty line first, which makes 25.
_HEIGHT = 24
_ENDINGS = (Kind.ENDING, Kind.STALL)
_DRAWN_APART = (Kind.LINES, Kind.HANDLED, Kind.CAVEAT)
_TITLE_STYLES = {Kind.UNUSUAL: "yellow", Kind.CAVEAT: "yellow", Kind.NOTE: ""}


class _Room(NamedTuple):
    """How many of each a short report shows."""

    lines: int
    spans: int
    remarks: int
    only_titles: tuple[Kind, ...] = ()
    """The kinds of findings that get no more than their title."""
    gpu_tasks: int = 1


# The first that fits is used, or else the last.
_ROOMS = (
    _Room(6, 12, 4, gpu_tasks=3),
    _Room(5, 10, 3, gpu_tasks=3),
    _Room(5, 8, 2, gpu_tasks=3),
    _Room(4, 7, 2, gpu_tasks=3),
    _Room(4, 6, 1, gpu_tasks=3),
    _Room(4, 5, 1, gpu_tasks=2),
    _Room(3, 5, 1, gpu_tasks=2),
    _Room(3, 4, 1),
    _Room(3, 4, 1, only_titles=(Kind.ADVICE,)),
    _Room(3, 4, 0, only_titles=(Kind.ADVICE,)),
    _Room(3, 3, 0, only_titles=(Kind.ADVICE,)),
    _Room(2, 2, 0, only_titles=(Kind.ADVICE,)),
)


def show(report: Report, screen: Screen) -> None:
    if report.full or report.summary.window.under is not None:
        _show_in_detail(report, screen)
        return
    short = _ShortReport(report)
    room = next((room for room in _ROOMS if screen.height_of(partial(short.show, room)) <= _HEIGHT), _ROOMS[-1])
    short.show(room, screen, with_balance=True)


class _ShortReport:
    """It is drawn several times to find what fits, so all that takes a pass over the run's paths is done here, once."""

    def __init__(self, report: Report) -> None:
        self._report = report
        spans = span_tables.own_spans(report.summary)
        self._path_count = len(spans)
        self._outermost_depth = spans[0].depth if spans else 0
        self._notable = span_tables.most_notable(spans, _ROOMS[0].spans)
        notable = set(self._notable)
        self._in_order = [node for node in spans if node in notable]
        self._on_gpus = gpu.longest(report.summary.root.walk(), _ROOMS[0].gpu_tasks)

    def show(self, room: _Room, screen: Screen, *, with_balance: bool = False) -> None:
        """What `--by` asked for does not count towards the height."""
        report = self._report
        _opening(report, screen, room.only_titles)
        _totals(report, screen)
        rows = shares.rows(report.summary, most=room.lines, stalled=report.stalled_lines)
        _lines(rows, report.of_kind(Kind.LINES)[: room.remarks], screen)
        chosen = [node for node in self._in_order if node in self._notable[: room.spans]]
        if chosen:
            screen.line()
            died, is_partial = bool(report.verdict.deaths), bool(report.summary.uncounted)
            span_tables.top(chosen, self._outermost_depth, screen, died=died, partial=is_partial)
        gpu.render({node: printable(node.name) for node in self._on_gpus[: room.gpu_tasks]}, screen)
        _handled(report, screen)
        if with_balance:
            _balance(report, screen)
        _caveats(report, screen)
        screen.line(self._what_full_adds(self._path_count - len(chosen), screen.width), "dim")

    def _what_full_adds(self, other_paths: int, width: int) -> str:
        """As much of the list as fits on one line."""
        report = self._report
        findings = [finding for finding in report.others if finding.kind not in _DRAWN_APART]
        parts = [plural(len(findings), "more finding")] if findings else []
        if report.summary.engine_tasks:
            parts.append("tasks by worker")
        if other_paths:
            parts.append(plural(other_paths, "more span"))
        parts.append("every line")
        if any(finding.spellings for finding in report.opening):
            parts.append("each scheduler's flags")
        parts.append("the tasks' I/O")
        texts = (f"instrument report --full adds {units.listed(parts[:count])}" for count in range(len(parts), 0, -1))
        return next((text for text in texts if len(text) <= width), "See also: instrument report --full")


def _show_in_detail(report: Report, screen: Screen) -> None:
    """For `--full`, and for the one branch that `--under` asks for."""
    summary = report.summary
    _opening(report, screen)
    for finding in report.others:
        if finding.kind not in (*_DRAWN_APART, Kind.NOTE):
            _finding(finding, screen, full=report.full)
    _totals(report, screen)
    if summary.root.children:
        span_tables.tree(summary, screen, full=report.full, died=bool(report.verdict.deaths))
        span_tables.tasks(summary, screen, full=report.full)
    rows, remarks = shares.rows(summary, full=report.full), report.of_kind(Kind.LINES)
    if rows or remarks:
        screen.line()
        _lines(rows, remarks, screen)
    _handled(report, screen)
    if report.compares_tasks and report.cluster is not None:
        cluster.show(report.cluster, summary, screen, workers=report.balance is None, full=report.full)
    _balance(report, screen)
    _caveats(report, screen)
    if not report.full:
        screen.line("--full shows every row", "dim")
    elif report.of_kind(Kind.NOTE):
        screen.line()
        for note in report.of_kind(Kind.NOTE):
            _finding(note, screen, full=True)


def _opening(report: Report, screen: Screen, only_titles: tuple[Kind, ...] = ()) -> None:
    """What ended or stalled the run stands alone above the heading."""
    endings = [finding for finding in report.opening if finding.kind in _ENDINGS]
    for finding in endings:
        _finding(finding, screen, full=report.full)
    if endings:
        screen.line()
    _in_a_row(_heading(report), screen, "bold")
    for finding in report.opening:
        if finding.kind in only_titles:
            _finding(Finding(finding.kind, finding.title), screen, full=False)
        elif finding.kind not in _ENDINGS:
            _finding(finding, screen, full=report.full)


def _finding(finding: Finding, screen: Screen, *, full: bool) -> None:
    style = _TITLE_STYLES.get(finding.kind, "bold")
    if finding.kind in _ENDINGS:
        style = "bold red" if finding.fatal else "bold yellow"
    screen.paragraph(finding.title, style, indent="  ")
    for line in finding.evidence:
        screen.indented(line)
    if full:
        for line in finding.background:
            screen.indented(line, "dim")
    if finding.remedy:
        screen.indented(finding.remedy, "green", bullet="→ ")
    if full:
        for system, flags in finding.spellings:
            screen.line(f"    {system:<12}{flags}", "cyan")
    elif finding.spelling:
        screen.line(f"  {finding.scheduler}: {finding.spelling}", "cyan")


def _heading(report: Report) -> list[str]:
    summary, figures = report.summary, report.figures
    parts = [f"Run {printable(summary.id)}"]
    # An id that we made holds the time already.
    if summary.start_time is not None and (report.full or not summary.id[:8].isdecimal()):
        parts.append(time.strftime("%Y-%m-%d %H:%M", time.localtime(summary.start_time / 1e9)))
    if figures.elapsed is not None:
        parts.append(f"took {units.duration(figures.elapsed)}")
    parts += report.extent
    if report.verdict.status == "running":
        parts.append("still running")
    return parts


def _totals(report: Report, screen: Screen) -> None:
    """The run's own figures, above the tables that break them down."""
    figures, parts = report.figures, []
    if figures.cpu_time is not None:
        parts.append(f"CPU {units.duration(figures.cpu_time)}")
    if figures.peak_memory is not None:
        parts.append(f"peak memory {units.peak(figures.peak_memory, figures.peak_exact)}")
    if figures.charged_memory is not None and (report.full or report.of_kind(Kind.REQUEST)):
        parts.append(f"charged memory {units.size(figures.charged_memory)}")
    if figures.spans_cover_less and report.summary.count:
        parts.append(f"spans cover {units.duration(figures.span_time)}")
    if any(finding.kind not in _ENDINGS for finding in report.opening):
        screen.line()
    _in_a_row(parts, screen)


def _in_a_row(parts: Iterable[str], screen: Screen, style: str = "") -> None:
    """A row that is too long is broken between its parts."""
    rows: list[str] = []
    for part in parts:
        if rows and len(rows[-1]) + len(part) + 3 <= screen.width:
            rows[-1] += f" · {part}"
        else:
            rows.append(part)
    for row in rows:
        screen.paragraph(row, style)


def _lines(listed: list[shares.Row], remarks: list[Finding], screen: Screen) -> None:
    rows: list[list[Cell]] = [
        [row.label, units.percent(row.share), units.duration(row.time), units.duration(row.cpu_time), row.why]
        for row in listed
    ]
    if rows:
        details = [Text(f"  {row.detail}", "dim") if row.detail else None for row in listed]
        screen.table(["line", "share", "time", "CPU", "why"], rows, below=details)
    for finding in remarks:
        screen.paragraph(finding.title, indent="  ")


def _handled(report: Report, screen: Screen) -> None:
    findings = report.of_kind(Kind.HANDLED)
    if findings:
        screen.line("Failures that it survived", "bold")
    for finding in findings:
        screen.paragraph(f"- {finding.title}", indent="  ")


def _balance(report: Report, screen: Screen) -> None:
    if report.balance is not None:
        has_tasks = report.cluster is not None
        cluster.show_balance(report.balance, report.summary, screen, tasks=has_tasks, full=report.full)


def _caveats(report: Report, screen: Screen) -> None:
    for finding in report.of_kind(Kind.CAVEAT):
        _finding(finding, screen, full=report.full)
