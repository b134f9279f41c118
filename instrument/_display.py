"""Small tables for IPython and notebooks, as text and as HTML."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

from instrument import _units

if TYPE_CHECKING:
    from instrument._journal.usage import Usage

Table = Sequence[Sequence[str]]
"""The headings, and then the rows."""


def of_usage(used: Usage) -> Table:
    """One row, without the figures that are unknown and the amounts that are nothing."""
    shared = " (with other tasks)" if used.overlapped else ""
    cells = {
        "time": _units.duration(used.wall_time),
        "CPU": _units.duration(used.cpu_time),
        "peak memory" + shared: _units.peak(used.peak_memory, used.peak_exact),
        "growth": _units.peak(used.memory_growth, used.peak_exact),
        "read": _units.size(used.read_bytes or None),
        "written": _units.size(used.write_bytes or None),
        "GPU memory": _units.size(used.peak_gpu_memory),
        "GPU busy": _units.percent(used.gpu_utilization),
        "GPU energy": _units.energy(used.gpu_energy),
    }
    known = {heading: cell for heading, cell in cells.items() if cell != _units.UNKNOWN}
    if not known:
        return [["usage"], ["unknown: the task has not ended, or recording is off"]]
    return [list(known), list(known.values())]


def as_text(table: Table) -> str:
    rows = [[_units.printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_html(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "".join(f'<{tag} style="text-align:left">{escape(_units.printable(cell))}</{tag}>' for cell in cells)

    body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in table[1:])
    # The classes keep MathJax from taking the text between two dollar signs for a formula.
    return (
        '<table class="tex2jax_ignore mathjax_ignore">'
        f"<thead><tr>{row('th', table[0])}</tr></thead><tbody>{body}</tbody></table>"
    )
