"""The page's scripts. Plotly is compressed, and in a notebook only one display holds it."""

from __future__ import annotations

import base64
import functools
import gzip
import hashlib
import importlib.util
import sys
from pathlib import Path

_NOT_LENT = (
    "The graphs use a script in the first recording that this kernel displayed. "
    "Run that cell again, or use: instrument report --html report.html"
)
_holder: tuple[object, int] | None = None
"""The id of the cell whose output has Plotly, and the execution that put it there."""


def find() -> Path | None:
    """Only its JavaScript is wanted, so the package is not imported."""
    spec = importlib.util.find_spec("plotly")
    path = Path(spec.origin).parent / "package_data" / "plotly.min.js" if spec and spec.origin else None
    return path if path and path.is_file() else None


def scripts(plotly: Path, *, draws: bool, in_notebook: bool) -> tuple[str, str]:
    """The elements, and for the page's policy the only scripts that may run: another frame could send anything."""
    if not draws:
        return f"<script>{_read('page')}</script>", f"'sha256-{_digest(_read('page'))}'"
    code, graphs = plotly.read_text("utf-8"), _read("bands", "chart", "flame")
    first = _read("page", "table", "lines", "stacks", "moment", "panel", "library")
    packed = _pack(code) if not in_notebook or _holds_plotly() else ""
    elements = (
        f'<p id="waiting" class="hint" hidden>{_NOT_LENT}</p>'
        f'<script id="library" type="text/plain" data-digest="{_digest(code)}">{packed}</script>'
        f'<script id="graphs" type="text/plain">{graphs}</script><script>{first}</script>'
    )
    return elements, " ".join(f"'sha256-{_digest(script)}'" for script in (code, graphs, first))


def _read(*names: str) -> str:
    return "".join(Path(__file__).with_name(f"{name}.js").read_text("utf-8") for name in names)


def _digest(script: str) -> str:
    return _base64(hashlib.sha256(script.encode()).digest())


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
    return _base64(gzip.compress(script.encode(), 6, mtime=0))


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
