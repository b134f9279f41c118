"""What a report tells its reader: one list of findings, ranked here and nowhere else.

The terminal and the page each draw this list in their own way, and neither decides what is worth saying, so they cannot
disagree. To say something new, add a rule to `_RULES`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from instrument import _units as units
from instrument._analysis import cluster, groups, verdict
from instrument._analysis.advice import Advice, advise
from instrument._analysis.cluster import Cluster
from instrument._analysis.curves import Curves, trace
from instrument._analysis.groups import Balance
from instrument._analysis.history import digest
from instrument._analysis.history.compare import History, history_of
from instrument._analysis.stragglers import stacks
from instrument._analysis.stragglers.straggler import By, Straggler
from instrument._analysis.summary import Summary
from instrument._analysis.verdict import Verdict
from instrument._findings import coverage, endings, lines, ranking, shares, stragglers, unusual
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
    def curves(self) -> Curves:
        return trace(self.summary, self.run)

    @cached_property
    def history(self) -> History | None:
        """None for part of a run, which cannot be compared with whole ones."""
        if self.summary.window != WHOLE_RUN:
            return None
        return history_of(self.summary.folder, digest.of(self.summary, self.curves))

    @cached_property
    def advice(self) -> list[Advice]:
        """There is none for part of a run: what that used says nothing of what to request for the whole."""
        if self.history is None:
            return []
        return advise(self.summary, self.curves, self.verdict, self.history.past)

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
        parts = [plural(self.summary.count, "span")]
        if self.process_count > 1:
            parts.append(plural(self.process_count, "process"))
        hosts = set(groups.host_names(self.summary.processes).values())
        if len(hosts) > 1:
            parts.append(plural(len(hosts), "host"))
        return parts


def _endings(report: Report) -> Iterator[Finding]:
    yield from endings.opening(report.verdict)


def _answer(report: Report) -> Iterator[Finding]:
    """What the tables come to, for a reader who stops at the second line. A death or a failure takes its place."""
    ended = report.verdict
    # Linters and test runners exit with a status of their own when they have done all their work.
    fatal = [failure for failure in ended.failures if failure.fatal]
    only_exited = not ended.deaths and all(each.is_exit_status or each.type == "SystemExit" for each in fatal)
    has_ending = any(_endings(report))
    if has_ending and not (ended.status == "failed" and only_exited):
        return
    parts = []
    if not report.summary.uncounted and (most_time := shares.most_time(report.summary)):
        parts.append(most_time)
    parts += [printable(advice.brief) for advice in report.advice if advice.brief and not has_ending]
    if parts:
        yield Finding(Kind.ANSWER, " · ".join(parts))


def _stragglers(report: Report) -> Iterator[Finding]:
    for found in report.stragglers:
        yield stragglers.finding(found, stacks.of(report.summary).partial_period if found.line else None)


def _attached(report: Report) -> Iterator[Finding]:
    if note := coverage.attached(report.summary):
        yield Finding(Kind.UNUSUAL, note)


def _unusual(report: Report) -> Iterator[Finding]:
    if report.history is not None and (found := unusual.finding(report.history, report.summary)):
        yield found


def _lines(report: Report) -> Iterator[Finding]:
    for sentence in [*shares.remarks(report.summary), *lines.inside_spans(report.summary, full=report.full)]:
        yield Finding(Kind.LINES, sentence)
    deaths = report.verdict.deaths
    if growth := lines.growth(report.summary, already_said=deaths[0].stacks if deaths else None):
        yield Finding(Kind.LINES, growth)


def _handled(report: Report) -> Iterator[Finding]:
    for line in endings.handled(report.verdict):
        yield Finding(Kind.HANDLED, line)


def _advice(report: Report) -> Iterator[Finding]:
    for advice in report.advice:
        yield Finding(Kind.ADVICE, printable(advice.headline), [printable(advice.evidence)], spellings=advice.spellings)


def _left_out(report: Report) -> Iterator[Finding]:
    for note in [*coverage.notes(report.summary), *shares.caveats(report.summary)]:
        yield Finding(Kind.CAVEAT, note)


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
            Kind.CAVEAT, f"The clock of {printable(host)} is about {off}. Its spans were moved to follow their parents."
        )


# `ranking.py` puts the findings in order. The order of the rules only decides between those that weigh the same.
_RULES: Sequence[Callable[[Report], Iterator[Finding]]] = (
    _endings,
    _stragglers,
    _answer,
    _attached,
    _unusual,
    _lines,
    _handled,
    _advice,
    _left_out,
    _unread,
    _clocks,
)
