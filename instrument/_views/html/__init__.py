"""The report as one web page that needs no network: the verdict, a timeline over the curves, and a table."""

from __future__ import annotations

import importlib.util
import json
from html import escape
from pathlib import Path

from instrument._analysis import findings
from instrument._analysis.curves import trace
from instrument._analysis.summary import Summary
from instrument._errors import InstrumentError
from instrument._recording.run import Run
from instrument._views.html import chart, notebook, table, verdict
from instrument._views.html.text import Colors, text

_HERE = Path(__file__).parent
_REMEDY = "Install the extra `html` of instrument-sdk, or run: pip install plotly"
# Whatever a name or the library holds, the browser then refuses to fetch anything.
_POLICY = "default-src 'none'; script-src {}; style-src 'unsafe-inline'; img-src data:"


def _plotly() -> Path | None:
    """Only its JavaScript is wanted, so the package is not imported."""
    spec = importlib.util.find_spec("plotly")
    path = Path(spec.origin).parent / "package_data" / "plotly.min.js" if spec and spec.origin else None
    return path if path and path.is_file() else None


def render(summary: Summary, run: Run, *, in_notebook: bool = False) -> str:
    if (plotly := _plotly()) is None:
        raise InstrumentError(f"the HTML report needs Plotly. {_REMEDY}")
    curves, colors = trace(summary, run), Colors(summary)
    body = verdict.render(summary, curves, findings.advice_and_history(summary, run, curves)[0], colors)
    allowed = "'unsafe-inline'"
    if len(summary.table):
        data, notes = chart.build(summary, run, curves, colors)
        # "<" is all that could end the element, or open a comment in it.
        encoded = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
        scripts = [path.read_text("utf-8") for path in (plotly, _HERE / "chart.js", _HERE / "table.js")]
        elements = "".join(f"<script>{script}</script>" for script in scripts)
        if in_notebook:
            elements, allowed = notebook.scripts(*scripts)
        body += (
            "<section><header><h2>Timeline</h2>"
            '<p class="hint">Drag to zoom, Shift-drag to move, click a span to fit it.'
            '</p><button id="reset" disabled>Whole run</button></header>'
            '<div id="chart"><canvas id="bars" role="img" aria-label="The spans over time"></canvas>'
            '<div id="plot"></div>'
            "<noscript>The timeline needs JavaScript.</noscript></div>"
            + "".join(f'<p class="hint">{escape(note)}</p>' for note in notes)
            + '</section><section><header><h2>Spans</h2><p class="hint">Click a heading to sort.</p></header>'
            f'{table.render(summary, colors)}</section><div id="tip" hidden></div>'
            f'<script id="data" type="application/json">{encoded}</script>' + elements
        )
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY.format(allowed)}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>Run {text(summary.id)}</title><style>{(_HERE / 'page.css').read_text('utf-8')}</style></head>"
        f"<body><main>{body}</main></body></html>\n"
    )


def for_notebook(summary: Summary, run: Run) -> str:
    """A frame keeps the page's styles and scripts apart from the notebook's, and its names from MathJax."""
    if _plotly() is None:
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>Run {text(summary.id)}</b></p>{table.render(summary, None)}"
            f"<p>This has no timeline. {escape(_REMEDY)}</p></div>"
        )
    page = render(summary, run, in_notebook=True).replace("&", "&amp;").replace("'", "&#39;")
    return (
        '<iframe title="instrument report" sandbox="allow-scripts" style="width:100%;height:800px;border:0" '
        f"srcdoc='{page}'></iframe>"
    )
