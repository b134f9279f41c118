"""The report in a terminal: what died, where the time went, and what the tasks used."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator

from rich.text import Text

from instrument import _units as units
from instrument._analysis import groups, verdict
from instrument._analysis.advice.wording import amounts
from instrument._analysis.findings import Findings
from instrument._analysis.summary import Node, Summary
from instrument._journal.model import facts_of
from instrument._journal.usage import Usage
from instrument._units import plural, printable
from instrument._views import cluster, coverage, endings, functions, gpu
from instrument._views.screen import Cell, Screen, shorten

_MOST_CHILDREN, _MOST_ROWS, _MOST_TASKS = 20, 40, 15
_DEEPEST_INDENT, _MOST_LEVELS = 8, 40
_BAR = 10
_MANY_CALLS = 20


def show(summary: Summary, screen: Screen, findings: Findings, *, full: bool = False) -> None:
    endings.show(ended := verdict.of(summary), screen)
    _heading(summary, ended.status, screen)
    # The tree of an unedited script would only repeat the heading.
    with_tree = full or not _is_one_task(summary)
    if not endings.opening(ended) and (answer := _answer(summary, findings)):
        screen.paragraph(answer, indent="  ")
    if unlike := findings.history and findings.history.unlike():
        screen.paragraph(unlike, "yellow", indent="  ")
    if summary.root.children:
        if with_tree:
            screen.line()
            _tree(summary, screen, full, died=bool(ended.deaths))
        functions.show(summary, screen, full=full, shown_above=ended.deaths[0].stacks if ended.deaths else None)
        _tasks(summary, screen, full)
    endings.show_handled(ended, screen)
    if findings.cluster is not None:
        cluster.show(findings.cluster, summary, screen, workers=findings.balance is None, full=full)
    if findings.cluster_left_out:
        screen.line(
            f"--full compares the {summary.engine_tasks:,} tasks by function and worker; that takes a while.", "dim"
        )
    if findings.balance is not None:
        cluster.show_balance(findings.balance, screen, tasks=findings.cluster is not None, full=full)
    if findings.advice:
        screen.line()
        screen.line("Advice", "bold")
    for advice in findings.advice:
        screen.paragraph(f"- {printable(advice.headline)}", indent="  ")
        screen.paragraph(f"  {printable(advice.evidence)}", "dim", indent="  ")
        for system, flags in advice.spellings:
            screen.line(f"    {system:<12}{flags}", "cyan")
    if notes := caveats(summary):
        screen.line()
    for note in notes:
        screen.paragraph(note, "yellow", indent="  ")


def _is_one_task(summary: Summary) -> bool:
    """Whether the run holds nothing but the task that `instrument run` made of it."""
    return summary.count == 1 and not _own_processes(summary) and any(node.usage for node in summary.root.walk())


def _own_processes(summary: Summary) -> int:
    return sum(not facts_of(process).wrapper for process in summary.processes)


def _answer(summary: Summary, findings: Findings) -> str:
    """What the tables below come to, for a reader who stops at the second line."""
    parts = [functions.most_time(summary)] * (not summary.uncounted)
    for advice in findings.advice:
        if advice.kind == "request":
            about = "about " * bool(advice.figures.get("rough"))
            parts.append(f"Request {about}{amounts(advice.figures['memory'], advice.figures.get('cores'))}")
    return " · ".join(filter(None, parts))


def _heading(summary: Summary, status: str, screen: Screen) -> None:
    parts = [f"Run {printable(summary.id)}"]
    if (start := summary.start_time) is not None:
        parts += [time.strftime("%Y-%m-%d %H:%M", time.localtime(start / 1e9)), units.duration(summary.duration)]
    parts.append(plural(summary.count, "span"))
    if (processes := _own_processes(summary)) > 1:
        parts.append(plural(processes, "process"))
    if len(hosts := set(groups.host_names(summary.processes).values())) > 1:
        parts.append(plural(len(hosts), "host"))
    if status == "running":
        parts.append("still running")
    lines = [parts[0]]
    for part in parts[1:]:
        if len(lines[-1]) + len(part) + 3 <= screen.width:
            lines[-1] += f" · {part}"
        else:
            lines.append(part)
    for line in lines:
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
        halves = round(2 * longest_bar * entry.self_time / most) * entry.self_whole
        usual = entry.spread() if entry.count >= _MANY_CALLS else None
        rows.append(
            [
                label,
                f"{at_least}{entry.count:,}",
                units.duration(entry.total_time),
                "≤ " * (not entry.self_whole) + units.duration(entry.self_time),
                *(map(units.duration, (usual.median, usual.p99)) if usual else [""] * len(spreads)),
                Text("█" * (halves // 2) + "▌" * (halves % 2), "cyan"),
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


def caveats(summary: Summary) -> list[str]:
    notes = [f"Not read: {printable(problem)}" for problem in summary.problems[:5]]
    if len(summary.problems) > 5:
        notes.append(f"… and {plural(len(summary.problems) - 5, 'more problem')}; --json lists them")
    notes[:0] = coverage.notes(summary) + functions.caveats(summary)
    hosts = groups.host_names(summary.processes) if summary.shifts else {}
    for host, shift in list({hosts[name]: shift for name, shift in summary.shifts.items()}.items())[:5]:
        off = f"{units.duration(abs(shift) / 1e9)} {'behind' if shift > 0 else 'ahead'}"
        notes.append(f"The clock of {printable(host)} is about {off}. Its spans were moved to follow their parents.")
    return notes
