"""What a report tells its reader: one list of findings, ranked here and nowhere else.

The terminal and the page each draw this list in their own way, and neither decides what is worth saying, so they cannot
disagree. To say something new, add a rule to `_RULES`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from instrument import _units as units
from instrument._analysis import cluster, context, figures, functions, groups, verdict
from instrument._analysis.advice import Advice, advise
from instrument._analysis.cluster import Cluster
from instrument._analysis.curves import Curves, trace
from instrument._analysis.figures import Figures
from instrument._analysis.gate_figures import GateFigures
from instrument._analysis.groups import Balance
from instrument._analysis.history import digest
from instrument._analysis.history.compare import History, history_of
from instrument._analysis.shares import Line
from instrument._analysis.stalls import Stall, explain
from instrument._analysis.stragglers import stacks
from instrument._analysis.stragglers.straggler import By, Straggler
from instrument._analysis.summary import Summary
from instrument._analysis.verdict import Verdict
from instrument._findings import (
    advice,
    coverage,
    endings,
    lines,
    ranking,
    shares,
    slow_tasks,
    stalls,
    stragglers,
    unusual,
)
from instrument._findings.finding import Finding, Kind
from instrument._recording.run import Run
from instrument._recording.window import WHOLE_RUN
from instrument._units import plural, printable

_MOST_PROBLEMS, _MOST_CLOCKS = 5, 5


class Report:
    """All that is worked out about a run. Each part is computed once, and only if a view asks for it."""

    def __init__(self, summary: Summary, run: Run, by: By | None = None, *, full: bool = False) -> None:
        self.summary, self.run, self.by = summary, run, by
        self.full = full
        """The reader asked for every row, however many."""

    @cached_property
    def findings(self) -> list[Finding]:
        """The most important first."""
        return ranking.ranked(finding for rule in _RULES for finding in rule(self))

    @cached_property
    def opening(self) -> list[Finding]:
        """The few findings that open the report, in their order."""
        return ranking.opening(self.findings)

    @property
    def others(self) -> list[Finding]:
        """The findings that do not open it."""
        return [finding for finding in self.findings if finding not in self.opening]

    def of_kind(self, kind: Kind) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind is kind]

    @cached_property
    def verdict(self) -> Verdict:
        return verdict.of(self.summary)

    @cached_property
    def stalls(self) -> list[Stall]:
        """In order of time. For part of a run, those that reach into it."""
        summary, window = self.summary, self.summary.window
        pauses = (each for each in summary.movement.stalls if each.end_time > window.since)
        return [explain(pause, summary.folder, summary.tree) for pause in pauses if pause.start_time < window.until]

    @cached_property
    def stalled_lines(self) -> list[Line]:
        """The lines that a stall names as its cause. They may have no share, which can go to those that wait."""
        return shares.lines_at(self.summary, (line for finding in self.of_kind(Kind.STALL) for line in finding.lines))

    @cached_property
    def curves(self) -> Curves:
        return trace(self.summary, self.run)

    @cached_property
    def figures(self) -> Figures:
        return figures.of(self.summary, self.curves, self.verdict.status)

    @cached_property
    def for_the_gate(self) -> GateFigures:
        return GateFigures(self.summary, self.curves)

    @cached_property
    def notes(self) -> context.Notes:
        return context.Notes(self.summary)

    @cached_property
    def history(self) -> History | None:
        """None for part of a run, which cannot be compared with whole ones."""
        if self.summary.window != WHOLE_RUN:
            return None
        return history_of(
            self.summary.folder, digest.of(self.summary, self.curves, for_the_gate=self.for_the_gate, notes=self.notes)
        )

    @cached_property
    def advice(self) -> list[Advice]:
        """There is none for part of a run: what that used says nothing of what to request for the whole."""
        if self.history is None:
            return []
        return advise(self.summary, self.curves, self.verdict, self.history.past)

    @property
    def compares_tasks(self) -> bool:
        """Comparing an engine's tasks takes a row for each span, so a large run waits to be asked."""
        is_small = self.summary.count - self.summary.dropped <= groups.MOST_SPANS_TO_COMPARE
        return is_small or self.full or self.by is not None

    @cached_property
    def cluster(self) -> Cluster | None:
        return cluster.analyze(self.summary)

    @cached_property
    def balance(self) -> Balance | None:
        return None if self.by is None else groups.balance(self.summary, self.by)

    @cached_property
    def stragglers(self) -> list[Straggler]:
        """None where the run ended in a stall, which names the same rank or worker and says more."""
        if self.summary.movement.stall is not None:
            return []
        return groups.stragglers(self.summary, every_span=self.full or self.by is not None)

    @cached_property
    def process_count(self) -> int:
        return self.summary.tree.count

    @cached_property
    def extent(self) -> list[str]:
        """For a heading: the run's spans, and its processes and hosts where it has several."""
        has_own_spans = any(map(functions.of(self.summary).is_span, self.summary.root.walk()))
        # The one span of an unedited script is ours.
        parts = [plural(self.summary.count, "span")] if has_own_spans or self.summary.count != 1 else []
        if self.process_count > 1:
            parts.append(plural(self.process_count, "process"))
        hosts = set(groups.host_names(self.summary.processes).values())
        if len(hosts) > 1:
            parts.append(plural(len(hosts), "host"))
        return parts


def _stalls(report: Report) -> Iterator[Finding]:
    yield from stalls.of_a_run(report.stalls, report.summary, report.verdict)


def _still_moving(report: Report) -> Iterator[Finding]:
    yield from stalls.without_a_stall(report.summary, report.verdict)


def _as_told(report: Report) -> Verdict:
    """The run's deaths with only what their accounts say, so that other findings know what is left to them."""
    summary, ended = report.summary, report.verdict
    if summary.movement.stall is not None:
        ended = endings.after_a_stall(ended, summary.movement.stall.start_time)
    if len(ended.deaths) == 1 and report.process_count == 1:
        ended = ended._replace(deaths=[figures.with_the_runs_peak(ended.deaths[0], report.figures)])
    return ended


def _endings(report: Report) -> Iterator[Finding]:
    yield from endings.opening(_as_told(report))


def _answer(report: Report) -> Iterator[Finding]:
    """Where most of the time went. A death or a failure takes its place, as does a rank for which that line waits."""
    ended = report.verdict
    # Linters and test runners exit with a status of their own when they have done all their work.
    fatal = [failure for failure in ended.failures if failure.fatal]
    only_exited = not ended.deaths and all(each.is_exit_status or each.type == "SystemExit" for each in fatal)
    if any(_endings(report)) and not (ended.status == "failed" and only_exited):
        return
    if not report.summary.uncounted and (most_time := shares.most_time(report.summary)):
        if any(stragglers.explains(found, most_time) for found in report.stragglers):
            return
        phases = shares.phases(report.summary)
        yield most_time._replace(evidence=[phases]) if phases else most_time


def _slow_tasks(report: Report) -> Iterator[Finding]:
    if report.compares_tasks and report.cluster is not None:
        yield from slow_tasks.findings(report.cluster, report.summary)


def _stragglers(report: Report) -> Iterator[Finding]:
    for found in report.stragglers:
        compared_for = stacks.of(report.summary).partial_period if found.line else None
        yield stragglers.finding(found, report.summary, compared_for)


def _attached(report: Report) -> Iterator[Finding]:
    if note := coverage.attached(report.summary):
        yield Finding(Kind.UNUSUAL, note)


def _unusual(report: Report) -> Iterator[Finding]:
    if report.history is not None and (found := unusual.finding(report.history, report.summary)):
        yield found


def _lines(report: Report) -> Iterator[Finding]:
    """The most useful first, since a short report has room for only some."""
    deaths = _as_told(report).deaths
    growth = lines.growth(report.summary, already_said=deaths[0].stacks if deaths else None)
    if advice.tells_of_growth(report.advice) and not report.full:
        growth = ""
    phases = "" if any(_answer(report)) else shares.phases(report.summary)
    inside_spans = lines.inside_spans(report.summary, full=report.full)
    for sentence in [phases, shares.long_wait(report.summary), growth, *inside_spans]:
        if sentence:
            yield Finding(Kind.LINES, sentence)


def _handled(report: Report) -> Iterator[Finding]:
    for line in endings.handled(report.verdict):
        yield Finding(Kind.HANDLED, line)


def _advice(report: Report) -> Iterator[Finding]:
    # The account of a death names the lines that held its memory.
    is_told = any(death.stacks and death.stacks.held for death in _as_told(report).deaths)
    yield from advice.findings(report.advice, "" if is_told else lines.most_growth(report.summary))


def _left_out(report: Report) -> Iterator[Finding]:
    # The table of lines has a row for what is not explained, with its main reason.
    in_the_table = shares.unexplained(report.summary) if shares.rows(report.summary) else []
    for note in [*coverage.caveats(report.summary), *shares.caveats(report.summary)]:
        yield Finding(Kind.NOTE if note in in_the_table else Kind.CAVEAT, note)
    if why_no_rows := shares.why_no_rows(report.summary):
        yield Finding(Kind.CAVEAT, why_no_rows)
    for note in coverage.of_single_calls(report.summary):
        yield Finding(Kind.NOTE if report.by is None else Kind.CAVEAT, note)


def _unread(report: Report) -> Iterator[Finding]:
    problems = report.summary.problems
    for problem in problems[:_MOST_PROBLEMS]:
        yield Finding(Kind.CAVEAT, f"Not read: {printable(problem)}")
    if len(problems) > _MOST_PROBLEMS:
        yield Finding(Kind.CAVEAT, f"… and {plural(len(problems) - _MOST_PROBLEMS, 'more problem')}; --json lists them")


def _clocks(report: Report) -> Iterator[Finding]:
    summary = report.summary
    if not summary.shifts:
        return
    hosts = groups.host_names(summary.processes)
    shifts = {hosts[name]: shift for name, shift in summary.shifts.items()}
    for host, shift in list(shifts.items())[:_MOST_CLOCKS]:
        off = f"{units.duration(abs(shift) / 1e9)} {'behind' if shift > 0 else 'ahead'}"
        yield Finding(
            Kind.NOTE, f"The clock of {printable(host)} is about {off}. Its spans were moved to follow their parents."
        )


# `ranking.py` puts the findings in order. The order of the rules only decides between those that weigh the same.
_RULES: Sequence[Callable[[Report], Iterator[Finding]]] = (
    _stalls,
    _endings,
    _still_moving,
    _stragglers,
    _answer,
    _slow_tasks,
    _attached,
    _unusual,
    _lines,
    _handled,
    _advice,
    _left_out,
    _unread,
    _clocks,
)
