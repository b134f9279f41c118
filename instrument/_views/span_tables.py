"""The terminal report's tables of spans: the top few, the whole tree, and what the tasks used."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

from instrument import _units as units
from instrument._analysis import functions
from instrument._analysis.summary import Node, Summary
from instrument._findings.cells import shorten
from instrument._journal.usage import Usage
from instrument._units import printable
from instrument._views import gpu
from instrument._views.screen import Cell, Screen

_MOST_CHILDREN, _MOST_ROWS, _MOST_TASKS = 20, 40, 15
_DEEPEST_INDENT, _MOST_LEVELS = 8, 40
_MOST_NAMES_IN_A_ROW = 4
_BAR = 10
_WIDE_ENOUGH_FOR_USAGE = 68
_MANY_CALLS = 20
_OVERLAPPED = "* ran beside other tasks: the peak is the whole process's"


# The top few


def own_spans(summary: Summary) -> list[Node]:
    """Every path but the task that `instrument run` made of its command, whose figures are the run's."""
    everything = list(summary.root.walk())
    outermost = list(summary.root.children.values())
    is_the_run = len(outermost) == 1 and outermost[0].count == 1 and not functions.of(summary).is_span(outermost[0])
    return everything[1:] if is_the_run else everything


def most_notable(nodes: Sequence[Node], most: int) -> list[Node]:
    """The most notable first. Self time finds where the work is, and total time the phases around it."""
    by_self_time = heapq.nlargest(most, nodes, key=lambda node: node.self_time)
    by_total_time = heapq.nlargest(most, nodes, key=lambda node: node.total_time)
    tasks = [node for node in nodes if node.usage]
    # Of nested tasks, the one that took the memory is the innermost with that peak.
    largest = heapq.nlargest(1, tasks, key=lambda node: ((node.usage or Usage()).peak_memory or 0, node.depth))
    cut_off = heapq.nlargest(1, (node for node in nodes if node.killed or node.open), key=lambda node: node.depth)
    in_turns = list(itertools.chain.from_iterable(zip(by_self_time, by_total_time, strict=True)))
    return list(dict.fromkeys([*in_turns[:2], *cut_off, *largest, *in_turns[2:]]))[:most]


def top(chosen: Sequence[Node], outermost_depth: int, screen: Screen, *, died: bool, partial: bool) -> None:
    """`chosen` are in the order of the tree. A row whose parent is not among them has its path from one that is."""
    is_wide = screen.width >= _WIDE_ENOUGH_FOR_USAGE
    has_tasks = is_wide and any(node.usage for node in chosen)
    has_many_calls = is_wide and any(node.count >= _MANY_CALLS for node in chosen)
    extra: list[str] = []
    if has_tasks:
        extra = ["CPU", "peak memory"]
    elif has_many_calls:
        extra = ["median", "p99"]
    most_self_time = max((node.self_time for node in chosen if node.self_whole), default=0) or 1.0
    width_of_figures = 54 if extra else 34
    room = screen.width - width_of_figures
    rows: list[list[Cell]] = []
    for node in chosen:
        above = [each for each in _ancestors(node) if each in chosen]
        hidden_levels = above[0].depth if above else outermost_depth - 1
        names = node.path[hidden_levels:]
        indent, note = "  " * len(above), _note(node, died)
        mark = " *" if node.usage and node.usage.overlapped else ""
        name = _end_of_path(names, max(8, room - len(indent + mark + note)))
        label = Text.assemble(indent, (name + mark, "bold" if node.usage else ""), (note, "red"))
        row: list[Cell] = [label, *_times(node, "≥ " if partial else "")]
        if extra:
            row += _usage(node) if has_tasks else _spread(node)
        rows.append([*row, _bar(node, most_self_time, _BAR // 2)])
    screen.table(["span", "count", "total", "self", *extra, ""], rows)
    if any(node.usage and node.usage.overlapped for node in chosen):
        screen.line(_OVERLAPPED, "dim")


def _ancestors(node: Node) -> Iterator[Node]:
    while node.parent is not None:
        node = node.parent
        yield node


def _end_of_path(names: Sequence[str], width: int) -> str:
    """As many of the last names as fit. `--under` takes the end of a path."""
    for count in range(min(len(names), _MOST_NAMES_IN_A_ROW), 1, -1):
        text = units.path(names[-count:])
        if len(text) <= width:
            return text
    return shorten(printable(names[-1]) or '""', width)


def _usage(node: Node) -> list[str]:
    if node.usage is None:
        return ["", ""]
    return [units.duration(node.usage.cpu_time), units.peak(node.usage.peak_memory, node.usage.peak_exact)]


def _spread(node: Node) -> list[str]:
    usual = node.spread() if node.count >= _MANY_CALLS else None
    return [units.duration(usual.median), units.duration(usual.p99)] if usual else ["", ""]


def _times(node: Node, at_least: str) -> list[str]:
    at_most = "" if node.self_whole else "≤ "
    return [f"{at_least}{node.count:,}", units.duration(node.total_time), at_most + units.duration(node.self_time)]


def _bar(node: Node, most_self_time: float, longest: int) -> Text:
    halves = round(2 * longest * node.self_time / most_self_time) if node.self_whole else 0
    return Text("█" * (halves // 2) + "▌" * (halves % 2), "cyan")


# The whole tree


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


def tree(summary: Summary, screen: Screen, *, full: bool, died: bool) -> None:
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
        spread = _spread(entry) if many else []
        rows.append([label, *_times(entry, at_least), *spread, _bar(entry, most, longest_bar)])
    screen.table(["span", "count", "total", "self", *spreads, ""], rows)


def _note(node: Node, died: bool) -> str:
    """Where nothing died, the spans that were cut off are those of workers that their parent shut down."""
    counts = {"killed" if died else "stopped": node.killed, "failed": node.errors - node.killed, "open": node.open}
    words = [word if count == node.count else f"{count:,} {word}" for word, count in counts.items() if count]
    return f" ({', '.join(words)})" if words else ""


def tasks(summary: Summary, screen: Screen, *, full: bool) -> None:
    everything = [(node, node.usage) for node in summary.root.walk() if node.usage is not None]
    longest = {node for node, _ in sorted(everything, key=lambda item: -item[0].total_time)[:_MOST_TASKS]}
    shown = [(node, usage) for node, usage in everything if full or node in longest or node.killed]
    if not shown:
        return
    repeated = Counter(node.name for node, _ in shown)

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
            for node, usage in shown
        ],
    )
    if len(shown) < len(everything):
        screen.line(f"… {len(everything) - len(shown):,} more; --full shows them", "dim")
    if any(usage.peak_memory is not None and not usage.peak_exact for _, usage in shown):
        screen.line("≥ sampled: the true peak may be higher", "dim")
    if any(usage.overlapped for _, usage in shown):
        screen.line(_OVERLAPPED, "dim")
    gpu.render({node: label(node, usage) for node, usage in shown}, screen)
