"""The report in a terminal: what died, where the time went, and what the tasks used."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator

from rich.text import Text

from instrument import _units as units
from instrument._analysis.summary import Node, Summary
from instrument._findings import shares
from instrument._findings.cells import shorten
from instrument._findings.finding import Kind
from instrument._findings.report import Report
from instrument._journal.usage import Usage
from instrument._units import printable
from instrument._views import cluster, gpu
from instrument._views.screen import Cell, Screen

_MOST_CHILDREN, _MOST_ROWS, _MOST_TASKS = 20, 40, 15
_DEEPEST_INDENT, _MOST_LEVELS = 8, 40
_BAR = 10
_MANY_CALLS = 20
_MOST_SPANS_TO_COMPARE = 150_000


def show(report: Report, screen: Screen) -> None:
    summary = report.summary
    _endings(report, screen)
    _heading(report, screen)
    _paragraphs(report, Kind.ANSWER, screen)
    _paragraphs(report, Kind.UNUSUAL, screen, "yellow")
    if summary.root.children:
        # The tree of an unedited script would only repeat the heading.
        if report.full or not _is_one_task(report):
            screen.line()
            _tree(summary, screen, report.full, died=bool(report.verdict.deaths))
        _lines(report, screen)
        _tasks(summary, screen, report.full)
    _list(report, Kind.HANDLED, "Failures", screen)
    _workers(report, screen)
    _list(report, Kind.ADVICE, "Advice", screen)
    if report.of_kind(Kind.CAVEAT):
        screen.line()
        _paragraphs(report, Kind.CAVEAT, screen, "yellow")


def _endings(report: Report, screen: Screen) -> None:
    findings = report.of_kind(Kind.ENDING)
    for finding in findings:
        screen.paragraph(finding.title, "bold red" if finding.fatal else "bold yellow", indent="  ")
        for line in finding.evidence:
            screen.paragraph(f"  {line}", indent="  ")
    if findings:
        screen.line()


def _paragraphs(report: Report, kind: Kind, screen: Screen, style: str = "") -> None:
    for finding in report.of_kind(kind):
        screen.paragraph(finding.title, style, indent="  ")


def _list(report: Report, kind: Kind, heading: str, screen: Screen) -> None:
    findings = report.of_kind(kind)
    if findings:
        screen.line()
        screen.line(heading, "bold")
    for finding in findings:
        screen.paragraph(f"- {finding.title}", indent="  ")
        for line in finding.evidence:
            screen.paragraph(f"  {line}", "dim", indent="  ")
        for system, flags in finding.spellings:
            screen.line(f"    {system:<12}{flags}", "cyan")


def _lines(report: Report, screen: Screen) -> None:
    listed = shares.rows(report.summary, full=report.full)
    rows: list[list[Cell]] = [
        [row.label, units.percent(row.share), units.duration(row.time), units.duration(row.cpu_time), row.why]
        for row in listed
    ]
    if rows or report.of_kind(Kind.LINES):
        screen.line()
    if rows:
        details = [Text(f"  {row.detail}", "dim") if row.detail else None for row in listed]
        screen.table(["line", "share", "time", "CPU", "why"], rows, below=details)
    _paragraphs(report, Kind.LINES, screen)


def _bar(share: float, longest: int) -> Text:
    halves = round(2 * longest * share)
    return Text("█" * (halves // 2) + "▌" * (halves % 2), "cyan")


def _workers(report: Report, screen: Screen) -> None:
    """Comparing an engine's tasks takes a row for each span, so a large run waits to be asked."""
    summary = report.summary
    asked = report.full or report.by is not None
    if summary.engine_tasks and summary.count - summary.dropped > _MOST_SPANS_TO_COMPARE and not asked:
        screen.line(
            f"--full compares the {summary.engine_tasks:,} tasks by function and worker; that takes a while.", "dim"
        )
        return
    if report.cluster is not None:
        cluster.show(report.cluster, summary, screen, workers=report.balance is None, full=report.full)
    if report.balance is not None:
        cluster.show_balance(report.balance, screen, tasks=report.cluster is not None, full=report.full)


def _is_one_task(report: Report) -> bool:
    """Whether the run holds nothing but the task that `instrument run` made of it."""
    summary = report.summary
    return summary.count == 1 and not report.process_count and any(node.usage for node in summary.root.walk())


def _heading(report: Report, screen: Screen) -> None:
    summary = report.summary
    parts = [f"Run {printable(summary.id)}"]
    if (start := summary.start_time) is not None:
        parts += [time.strftime("%Y-%m-%d %H:%M", time.localtime(start / 1e9)), units.duration(summary.duration)]
    parts += report.extent
    if report.verdict.status == "running":
        parts.append("still running")
    rows = [parts[0]]
    for part in parts[1:]:
        if len(rows[-1]) + len(part) + 3 <= screen.width:
            rows[-1] += f" · {part}"
        else:
            rows.append(part)
    for line in rows:
        screen.paragraph(line, "bold")


def _visible(root: Node, full: bool) -> Iterator[tuple[str, Node | list[Node]]]:
    """Each row's branches and its node, or the siblings that one row stands for."""
    ranked = sorted(root.walk(), key=lambda node: (not (node.errors or node.open), -node.total_time, node.depth))
    shown = set(ranked) if full else set()
    counts: Counter[Node | None] = Counter()
    for node in ranked if not full else ():
        if len(shown) < _MOST_ROWS and counts[node.parent] < _MOST_CHILDREN and node.depth <= _MOST_LEVELS:
            link: Node | None = node
            while link is not None and link not in shown:
                shown.add(link)
                counts[link.parent] += 1
                link = link.parent
    stack: list[tuple[str, str, Node | list[Node]]] = [("", "", root)]
    while stack:
        own, below, entry = stack.pop()
        if entry is not root:
            yield own, entry
        if isinstance(entry, Node):
            rest = [child for child in entry.children.values() if child not in shown]
            entries: list[Node | list[Node]] = [child for child in entry.children.values() if child in shown]
            entries += [rest] if rest else []
            for index, child in reversed(list(enumerate(entries))):
                last = index == len(entries) - 1
                if entry is root:
                    stack.append(("", "", child))
                elif entry.depth > _DEEPEST_INDENT:
                    stack.append((f"{below}+{entry.depth - _DEEPEST_INDENT} ", below, child))
                else:
                    stack.append((below + ("└ " if last else "├ "), below + ("  " if last else "│ "), child))


def _tree(summary: Summary, screen: Screen, full: bool, *, died: bool) -> None:
    most = max((node.self_time for node in summary.root.walk() if node.self_whole), default=0) or 1.0
    visible = list(_visible(summary.root, full))
    many = any(isinstance(entry, Node) and entry.count >= _MANY_CALLS for _, entry in visible)
    spreads = ["median", "p99"] * many
    longest_bar, figures = (_BAR // 2, 54) if many else (_BAR, 42)
    at_least = "≥ " * bool(summary.uncounted)
    rows: list[list[Cell]] = []
    for branches, entry in visible:
        if isinstance(entry, list):
            count, total = sum(node.count for node in entry), sum(node.total_time for node in entry)
            label = Text(f"{branches}… {len(entry):,} more", "dim")
            rows.append([label, f"{at_least}{count:,}", units.duration(total), "", *[""] * len(spreads), ""])
            continue
        note = _note(entry, died)
        name = shorten(printable(entry.name) or '""', max(8, screen.width - figures - len(branches) - len(note)))
        label = Text.assemble((branches, "dim"), (name, "bold" if entry.usage else ""), (note, "red"))
        usual = entry.spread() if entry.count >= _MANY_CALLS else None
        rows.append(
            [
                label,
                f"{at_least}{entry.count:,}",
                units.duration(entry.total_time),
                "≤ " * (not entry.self_whole) + units.duration(entry.self_time),
                *(map(units.duration, (usual.median, usual.p99)) if usual else [""] * len(spreads)),
                _bar(entry.self_time / most, longest_bar) if entry.self_whole else "",
            ]
        )
    screen.table(["span", "count", "total", "self", *spreads, ""], rows)
    if any(isinstance(entry, list) for _, entry in visible):
        screen.line("--full shows every row, and --under PATH one branch", "dim")


def _note(node: Node, died: bool) -> str:
    """Where nothing died, the spans that were cut off are those of workers that their parent shut down."""
    counts = {"killed" if died else "stopped": node.killed, "failed": node.errors - node.killed, "open": node.open}
    words = [word if count == node.count else f"{count:,} {word}" for word, count in counts.items() if count]
    return f" ({', '.join(words)})" if words else ""


def _tasks(summary: Summary, screen: Screen, full: bool) -> None:
    everything = [(node, node.usage) for node in summary.root.walk() if node.usage is not None]
    longest = {node for node, _ in sorted(everything, key=lambda item: -item[0].total_time)[:_MOST_TASKS]}
    tasks = [(node, usage) for node, usage in everything if full or node in longest or node.killed]
    if not tasks:
        return
    repeated = Counter(node.name for node, _ in tasks)

    def label(node: Node, usage: Usage) -> str:
        names = node.path[-2:] if repeated[node.name] > 1 else [node.name]
        return shorten(units.path(names), screen.width - 52) + " *" * usage.overlapped

    screen.line()
    screen.table(
        ["task", "CPU", "cores", "peak memory", "read", "written"],
        [
            [
                label(node, usage),
                units.duration(usage.cpu_time),
                f"{usage.cpu_time / usage.wall_time:.1f}" if usage.cpu_time is not None and usage.wall_time else "-",
                units.peak(usage.peak_memory, usage.peak_exact),
                units.size(usage.read_bytes),
                units.size(usage.write_bytes),
            ]
            for node, usage in tasks
        ],
    )
    if len(tasks) < len(everything):
        screen.line(f"… {len(everything) - len(tasks):,} more; --full shows them", "dim")
    if any(usage.peak_memory is not None and not usage.peak_exact for _, usage in tasks):
        screen.line("≥ sampled: the true peak may be higher", "dim")
    if any(usage.overlapped for _, usage in tasks):
        screen.line("* ran beside other tasks: the peak is the whole process's", "dim")
    gpu.render({node: label(node, usage) for node, usage in tasks}, screen)
