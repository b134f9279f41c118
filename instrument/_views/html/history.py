"""This run among the earlier ones of its job."""

from __future__ import annotations

import time

from instrument import _units as units
from instrument._analysis.history.compare import History
from instrument._views.html.text import meter, section, text

_FIGURES = {
    "duration": ("start to exit", units.duration),
    "peak_memory": ("peak memory", units.size),
    "cpu_time": ("CPU", units.duration),
}


def render(history: History | None) -> str:
    if history is None or not history.earlier:
        return ""
    runs = [history.own, *history.earlier]
    most = {field: max(getattr(run, field) or 0 for run in runs) for field in _FIGURES}
    tagged = any(run.tags for run in runs)
    rows = []
    for run in runs:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.start_time or 0))
        own = run is history.own
        badges = [run.status] * (run.status != "finished") + ["partial"] * run.partial
        cells = ["<b>This run</b>" if own else started]
        for word in badges:
            cells[0] += f' <span class="badge {"bad" if word in ("killed", "failed") else "open"}">{text(word)}</span>'
        for field, (_, show) in _FIGURES.items():
            value = getattr(run, field)
            cells.append(show(value) + (meter(value / most[field], "" if own else "c8") if value else ""))
        cells += [text(", ".join(map("=".join, run.tags.items())))] * tagged + [text(run.id)]
        rows.append(f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>")
    headings = ["started", *(name for name, _ in _FIGURES.values()), *["tags"] * tagged, "run"]
    return section(
        "history",
        f"Runs named {text(history.own.name or '')}",
        f"To see what changed: <code>instrument diff --last {len(history.earlier)}</code>",
        f'<div class="scroll" tabindex="0"><table><thead><tr>{"".join(f"<th>{each}</th>" for each in headings)}</tr>'
        f"</thead><tbody>{''.join(rows)}</tbody></table></div>",
    )
