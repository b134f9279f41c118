"""The page's scripts for a notebook, whose file would otherwise hold another 5 MB of Plotly for every display."""

from __future__ import annotations

import base64
import functools
import gzip
import hashlib
import sys
from pathlib import Path

_NOT_LENT = (
    "The timeline uses a script in the first recording that this kernel displayed. "
    "Run that cell again, or use: instrument report --html report.html"
)
_holder: tuple[object, int] | None = None
"""The id of the cell whose output has Plotly, and the execution that put it there."""


def scripts(plotly: str, chart: str, table: str) -> tuple[str, str]:
    """The elements, and for the page's policy the only scripts that may run: another frame could send anything."""
    loader = Path(__file__).with_suffix(".js").read_text("utf-8")
    digests = [_base64(hashlib.sha256(script.encode()).digest()) for script in (plotly, chart, table, loader)]
    packed = _pack(plotly) if _holds_plotly() else ""
    elements = (
        f'<p id="waiting" class="hint" hidden>{_NOT_LENT}</p>'
        f'<script id="library" type="text/plain" data-digest="{digests[0]}">{packed}</script>'
        f'<script id="chart-code" type="text/plain">{chart}</script><script>{table}</script><script>{loader}</script>'
    )
    return elements, " ".join(f"'sha256-{digest}'" for digest in digests)


def _holds_plotly() -> bool:
    """The kernel's first display does, and so does that cell when it is run again, which clears its output."""
    global _holder
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None or not hasattr(shell, "kernel"):
        return True
    request = shell.get_parent()
    # Not every front end names its cells.
    cell = request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code")
    if _holder is None or (_holder[0] == cell and _holder[1] != shell.execution_count):
        _holder = cell, shell.execution_count
        return True
    return False


@functools.cache
def _pack(script: str) -> str:
    return _base64(gzip.compress(script.encode(), mtime=0))


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
