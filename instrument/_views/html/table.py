"""The table of span paths. It is plain HTML, so it also shows where scripts do not run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from html import escape
from typing import Any, NamedTuple

from instrument import _units as units
from instrument._analysis import functions, spread
from instrument._analysis.summary import Node, Summary
from instrument._findings import causes
from instrument._journal.model import Span
from instrument._journal.usage import Usage
from instrument._views import gpu
from instrument._views.html import distinct, sortable
from instrument._views.html import text as markup
from instrument._views.html.index import Index
from instrument._views.html.text import Colors, text

_MOST_ROWS, _MOST_PLAIN_ROWS, _DEEPEST_INDENT, _LONGEST_NAME = 1000, 60, 12, 80
_NAME_BUDGET = 200_000  # characters of markup
# With fewer samples than in this many seconds, a cause is noise.
_LEAST_TIME = 0.03
_WHY = "self is mostly"

_NO_CALLS = spread.Spread(0, 0, 0, 0, 0, None)


class _Row(NamedTuple):
    node: Node
    times: spread.Spread
    usage: Usage


def _cores(usage: Usage) -> float | None:
    return usage.cpu_time / usage.wall_time if usage.cpu_time is not None and usage.wall_time else None


_COLUMNS: dict[str, tuple[Callable[[_Row], float | None], Callable[[Any], str]]] = {
    "count": (lambda row: row.node.count, "{:,}".format),
    "total": (lambda row: row.node.total_time, units.duration),
    "self": (lambda row: row.node.self_time, units.duration),
    "median": (lambda row: row.times.median, units.duration),
    "p95": (lambda row: row.times.p95, units.duration),
    "p99": (lambda row: row.times.p99, units.duration),
    "max": (lambda row: row.times.max, units.duration),
    "CPU": (lambda row: row.usage.cpu_time, units.duration),
    "cores": (lambda row: _cores(row.usage), "{:.1f}".format),
    "peak memory": (lambda row: row.usage.peak_memory, units.size),
    "read": (lambda row: row.usage.read_bytes, units.size),
    "written": (lambda row: row.usage.write_bytes, units.size),
    "GPU memory": (lambda row: row.usage.peak_gpu_memory, units.size),
    "GPU busy": (lambda row: row.usage.gpu_utilization, units.percent),
    "GPU energy": (lambda row: row.usage.gpu_energy, units.energy),
}


def _chosen(nodes: list[Node], most: int) -> list[Node]:
    """Those that failed and those that took longest, each with its ancestors."""
    shown: set[Node] = set()
    budget = _NAME_BUDGET
    for node in sorted(nodes, key=lambda node: (not node.killed, not node.errors, -node.total_time, node.depth)):
        if len(shown) >= most or budget < 0:
            break
        while node.parent is not None and node not in shown:
            shown.add(node)
            budget -= len(text(node.name).encode()) + len(text(node.parent.name).encode())
            node = node.parent
    return [node for node in nodes if node in shown]


class _Links(NamedTuple):
    colors: Colors
    numbers: Index
    unended: dict[tuple[Node, bool], Span]
    """A call of each path that was killed (True), and one that is open."""


def section(summary: Summary, colors: Colors, index: Index) -> str:
    links = _Links(colors, index, {(node, span.killed): span for span, node in summary.unended.items()})
    named = ", a name shows its functions," if functions.of(summary).samples else ","
    hint = f"A heading sorts{named} and max leads to the longest call."
    controls = '<div class="controls"><button data-unsort="spans">As a tree</button></div>'
    return markup.section("paths", "Spans", hint, render(summary, links), controls)


def render(summary: Summary, links: _Links | None) -> str:
    """Without `links`, a shorter table that needs no style sheet or script."""
    nodes = list(summary.root.walk())
    shown = _chosen(nodes, _MOST_ROWS if links else _MOST_PLAIN_ROWS)
    rows = [_Row(node, node.spread() or _NO_CALLS, node.usage or Usage()) for node in shown]
    columns = [name for name, (value, _) in _COLUMNS.items() if any(value(row) is not None for row in rows)]
    whys = {node: _why(summary, node) for node in shown}
    if any(whys.values()):
        columns.insert(columns.index("self") + 1, _WHY)
    headings = [
        sortable.heading(name, of_text=name in ("span", _WHY)) if links else f"<th>{name}</th>"
        for name in ("span", *columns)
    ]
    names = distinct.shorten((node.name for node in shown), _LONGEST_NAME)
    body = []
    for row in rows:
        cells = (f'<td class="why">{whys[row.node]}</td>' if c == _WHY else _cell(row, c, links) for c in columns)
        body.append(f"<tr>{_name(row.node, names, links)}{''.join(cells)}</tr>")
    notes = []
    if len(shown) < len(nodes):
        notes.append(f"These are {len(shown):,} of {len(nodes):,} paths; report --csv has them all.")
    if any(row.usage.peak_memory is not None and not row.usage.peak_exact for row in rows):
        notes.append("≥ sampled: the true peak may be higher.")
    if any(row.usage.overlapped for row in rows):
        notes.append("* ran beside other tasks: the peak is the whole process's.")
    notes += [
        f"{escape(line)}." for line in gpu.footnotes({node: units.printable(node.name[:60]) for node in shown})[:6]
    ]
    return f'{sortable.table("spans", headings, body)}<p class="hint">{" ".join(notes)}</p>'


def _why(summary: Summary, node: Node) -> str:
    """What most of its self time went on."""
    inside = functions.of(summary).in_path(node)
    found = inside.causes if inside.time >= _LEAST_TIME and functions.of(summary).is_span(node) else []
    if not found:
        return ""
    cause = causes.main(found)[0]
    return f'<i class="swatch state-{cause.state.value}"></i>{text(causes.in_words([cause]))}'


def _name(node: Node, names: Mapping[str, str], links: _Links | None) -> str:
    tag = "b" if node.usage else "span"
    name = f'<{tag} class="name">{escape(names[node.name]) or "&quot;&quot;"}</{tag}>'
    if links:
        name = f'<button data-path="{links.numbers.path(node)}">{links.colors.swatch(node)}{name}</button>'
    counts = {"killed": node.killed, "failed": node.errors - node.killed, "open": node.open}
    badges = "".join(_badge(node, word, count, links) for word, count in counts.items() if count)
    # A sorted table has no indentation, so there each row names its parent.
    if links and node.parent is not None and node.parent.name in names and node.depth > 1:
        badges += f"<small>in {escape(names[node.parent.name])}</small>"
    indent = min(node.depth - 1, _DEEPEST_INDENT)
    return f'<td style="text-align:left;padding-left:calc({indent} * var(--indent, 1em) + 0.5em)">{name}{badges}</td>'


def _badge(node: Node, word: str, count: int, links: _Links | None) -> str:
    kind, words = "open" if word == "open" else "bad", f"{count:,} " * (count < node.count) + word
    if word == "failed":
        span = next((each.span for each in node.failures.values() if not each.span.killed), None)
    else:
        span = links.unended.get((node, word == "killed")) if links else None
    if links and span:
        return f' <button class="badge {kind}" {links.numbers.leads_to(span, node)}>{words}</button>'
    return f' <span class="badge {kind}">{words}</span>'


def _cell(row: _Row, column: str, links: _Links | None) -> str:
    get, show = _COLUMNS[column]
    if (value := get(row)) is None:
        return f"<td>{units.UNKNOWN if row.node.usage else ''}</td>"
    shown = gpu.cell(row.node, column) if column in gpu.COLUMNS else show(value)
    if column == "self" and not row.node.self_whole:
        shown = f"≤ {shown}"
    if column == "peak memory":
        shown = units.peak(value, row.usage.peak_exact) + " *" * row.usage.overlapped
    if column == "max" and links and row.node.longest:
        shown = f"<button {links.numbers.leads_to(row.node.longest[0][1].span(), row.node)}>{shown}</button>"
    # With one call these only repeat the total.
    is_faint = row.node.count == 1 and column in ("median", "p95", "p99", "max")
    return sortable.cell(shown, value, "faint" if is_faint else "")
