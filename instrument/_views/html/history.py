"""This run among the earlier ones of its job, and the lines at which it differs from them."""

from __future__ import annotations

import time
from html import escape

from instrument import _units as units
from instrument._analysis.history.compare import History
from instrument._analysis.history.digest import Digest
from instrument._analysis.line_changes import LineChange
from instrument._analysis.source_text import SourceText
from instrument._findings.unusual import label_of_change
from instrument._remote.states import State
from instrument._views.html import distinct, sortable
from instrument._views.html.text import meter, section, source, text

_FIGURES = {
    "duration": ("took", units.duration),
    "peak_memory": ("peak memory", units.size),
    "cpu_time": ("CPU", units.duration),
}
_MOST_CHANGES, _LONGEST_TAGS = 8, 80


def changes(history: History | None, sources: SourceText) -> str:
    """Only for a run that is unlike the others."""
    lines = history.changed_lines()[:_MOST_CHANGES] if history and history.departures() else []
    if history is None or not lines:
        return ""
    headings = "".join(f"<th>{name}</th>" for name in ("line", "usually", "this run", "change", "in"))
    rows = "".join(_change(line, sources) for line in lines)
    return section(
        "changes",
        "Lines that changed",
        f"Wall clock against the median of the last {len(history.usual)} runs, without any wait for a CPU.",
        f'<table class="lines"><thead><tr>{headings}</tr></thead><tbody>{rows}</tbody></table>',
    )


def _change(line: LineChange, sources: SourceText) -> str:
    difference = line.after - line.before
    sign = 1 if difference > 0 else -1
    states = (line.states_before.keys() | line.states_after.keys()) - {State.RUNNABLE.value}
    state = max(states, key=lambda each: sign * (line.states_after.get(each, 0.0) - line.states_before.get(each, 0.0)))
    code = source(sources.line(line.file, line.line, line.function or "<module>"))
    change = f'<td class="bad">+{units.duration(difference)}' if sign > 0 else f"<td>−{units.duration(-difference)}"
    return (
        f"<tr><td>{text(label_of_change(line), 200)}{code}</td><td>{units.duration(line.before)}</td>"
        f"<td>{units.duration(line.after)}</td>{change}</td><td>{text(state)}</td></tr>"
    )


def render(history: History | None) -> str:
    if history is None or not history.earlier:
        return ""
    runs = [history.own, *history.earlier]
    most = {field: max(getattr(run, field) or 0 for run in runs) for field in _FIGURES}
    has_tags = any(run.tags for run in runs)
    tags = distinct.shorten(map(_tags, runs), _LONGEST_TAGS)
    rows = []
    for run in runs:
        is_own = run is history.own
        cells = [sortable.cell(_started(run, is_own=is_own), run.start_time)]
        for field, (_, show) in _FIGURES.items():
            value = getattr(run, field)
            bar = meter(value / most[field], "" if is_own else "c8") if value else ""
            shown = units.peak(value, _peak_is_exact(run)) if field == "peak_memory" else show(value)
            cells.append(sortable.cell(shown + bar, value))
        if has_tags:
            cells.append(f"<td>{escape(tags[_tags(run)])}</td>")
        rows.append(f"<tr>{''.join(cells)}<td>{text(run.id)}</td></tr>")
    headings = [sortable.heading(name) for name in ("started", *(name for name, _ in _FIGURES.values()))]
    headings += [sortable.heading(name, of_text=True) for name in (("tags", "run") if has_tags else ("run",))]
    return section(
        "history",
        f"Runs named {text(history.own.name or '')}",
        f"To see what changed: <code>{text(history.diff_command, 1000)}</code>" if history.usual else "",
        sortable.table("runs", headings, rows),
    )


def _peak_is_exact(run: Digest) -> bool:
    """A summary does not say, but only a task around the whole run can vouch for its peak."""
    usages = (span.get("usage") or {} for span in run.spans if len(span["path"]) == 1)
    return any(usage.get("peak_exact") and usage.get("peak_memory") == run.peak_memory for usage in usages)


def _tags(run: Digest) -> str:
    return ", ".join(map("=".join, run.tags.items()))


def _started(run: Digest, *, is_own: bool) -> str:
    parts = ["<b>This run</b>" if is_own else time.strftime("%Y-%m-%d %H:%M", time.localtime(run.start_time or 0))]
    if run.status != "finished":
        tone = "bad" if run.status in ("killed", "failed") else "open"
        parts.append(f'<span class="badge {tone}">{text(run.status)}</span>')
    if run.partial:
        parts.append('<span class="badge open">partial</span>')
    return " ".join(parts)
