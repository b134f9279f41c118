"""The report as one web page that needs no network. The markup is made here, and the scripts draw from one JSON."""

from __future__ import annotations

from html import escape
from pathlib import Path
from typing import Any

from instrument._analysis.source_text import SourceText
from instrument._analysis.summary import Summary
from instrument._errors import InstrumentError
from instrument._findings.report import Report
from instrument._recording.run import Run
from instrument._recording.window import WHOLE_RUN
from instrument._views.html import calls, chart, findings, flame, heading, history, library, lines, table, traces
from instrument._views.html.index import Index, encode
from instrument._views.html.text import Colors, text, whole

ROWS = chart.ROWS
"""What the page needs of the single calls. Pass it to `summarize`."""
_REMEDY = "Install the extra `html` of instrument-sdk, or run: pip install plotly"
# Whatever a name or the library holds, the browser then refuses to fetch anything.
_POLICY = "default-src 'none'; script-src {}; style-src 'unsafe-inline'; img-src data:"
# Every other part has a limit of its own. The details of single calls get what is left of this.
_MOST_BYTES = 9_500_000


def render(report: Report, *, in_notebook: bool = False) -> str:
    if (plotly := library.find()) is None:
        raise InstrumentError(f"the HTML report needs Plotly. {_REMEDY}")
    summary = report.summary
    colors, index, sources = Colors(summary), Index(), SourceText(summary)
    parts = [
        heading.render(report),
        findings.opening(report, sources),
        heading.tiles(report) if summary.count else _no_spans(summary),
        traces.render(report, sources, index),
        history.changes(report.history, sources),
        findings.others(report, sources),
    ]
    scripts, allowed = library.scripts(plotly, draws=summary.count > 0, in_notebook=in_notebook)
    data: dict[str, Any] = {}
    if summary.count:
        tables = calls.render(summary, report.verdict, index) + table.section(summary, colors, index)
        data["lines"] = lines.build(summary, index, report.stalled_lines)
        data["whole"] = whole(summary)
        room = _MOST_BYTES - lines.PLACES_BUDGET - len("".join([*parts, tables, scripts, encode(data)]).encode())
        drawn, timeline = chart.build(report, colors, index, room)
        data |= drawn
        data["lines"]["places"] = lines.places(index, sources)
        of_lines = lines.render(summary, flame.way_back(summary, "all-lines") if data["stacks"] else "")
        parts += [timeline, of_lines, flame.render(summary) if data["stacks"] else "", tables]
    parts.append(history.render(report.history))
    style = "".join(Path(__file__).with_name(name).read_text("utf-8") for name in ("page.css", "timeline.css"))
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY.format(allowed)}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>Run {text(summary.id)}</title><style>{style}</style></head><body><main>{''.join(parts)}</main>"
        f'<script id="data" type="application/json">{encode(data)}</script>{scripts}</body></html>\n'
    )


def _no_spans(summary: Summary) -> str:
    subject = "This run" if summary.window == WHOLE_RUN else "This part of the run"
    return f"<section><p>{subject} has no spans.</p></section>"


def for_notebook(summary: Summary, run: Run) -> str:
    """A frame keeps the page's styles and scripts apart from the notebook's, and its names from MathJax."""
    if library.find() is None:
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>Run {text(summary.id)}</b></p>{table.render(summary, None)}"
            f"<p>This has no timeline. {escape(_REMEDY)}</p></div>"
        )
    page = render(Report(summary, run), in_notebook=True).replace("&", "&amp;").replace("'", "&#39;")
    return (
        '<iframe title="instrument report" sandbox="allow-scripts" style="width:100%;height:800px;border:0" '
        f"srcdoc='{page}'></iframe>"
    )
