"""How a recording's names appear on the page."""

from __future__ import annotations

from collections import defaultdict
from html import escape

from instrument._analysis.summary import Node, Summary
from instrument._recording.window import WHOLE_RUN
from instrument._units import duration, printable

_LONGEST = 120
LONGEST_BLOCK, LONGEST_SOURCE = 20_000, 200
_HUES = 10  # --c0 to --c9 in page.css


def _cut(whole: str, longest: int) -> str:
    """The middle goes, because names often differ only at their end, and a traceback has its point there."""
    return whole if len(whole) <= longest else f"{whole[: longest // 2]}…{whole[longest // 2 + 1 - longest :]}"


def clip(name: str, longest: int = _LONGEST) -> str:
    return _cut(printable(_cut(name, longest)), longest)


def block(lines: str, longest: int = LONGEST_BLOCK) -> str:
    """As `clip`, but it keeps line breaks and tabs."""
    parts = (line.split("\t") for line in _cut(lines, longest).replace("\r\n", "\n").split("\n"))
    return _cut("\n".join("\t".join(map(printable, line)) for line in parts), longest)


def text(name: str, longest: int = _LONGEST) -> str:
    """Safe in an element and in a quoted attribute."""
    return escape(clip(name, longest))


def whole(summary: Summary) -> str:
    """What to call all that the page covers."""
    window = summary.window
    if window == WHOLE_RUN:
        return "The whole run"
    parts = [] if window.under is None else [f"under {clip(window.under)}"]
    if window.is_timed and summary.start_time is not None and summary.end_time is not None:
        moments = (summary.start_time, summary.end_time)
        since, until = (duration((moment - summary.run_start) / 1e9) for moment in moments)
        parts.append(f"from {since} to {until}")
    return f"The part of the run {', '.join(parts)}" if parts else "Part of the run"


def source(line: str) -> str:
    """The text of a line of code, or nothing if there is none."""
    return f'<code class="source">{text(line, LONGEST_SOURCE)}</code>' if line else ""


def section(name: str, title: str, hint: str, content: str, controls: str = "") -> str:
    """All of these are markup."""
    heading = f'<header><h2>{title}</h2><p class="hint">{hint}</p>{controls}</header>'
    return f'<section id="{name}" tabindex="-1">{heading}{content}</section>'


def meter(share: float, kind: str = "") -> str:
    return f'<div class="meter"><i class="{kind}" style="width:{min(1.0, share):.1%}"></i></div>'


class Colors:
    """A name keeps its colour unless its parent has that one. Names with the most self time get different ones."""

    def __init__(self, summary: Summary) -> None:
        times: dict[str, float] = defaultdict(float)
        for node in summary.root.walk():
            times[node.name] += node.self_time
        ranks = {name: rank for rank, name in enumerate(sorted(times, key=lambda name: -times[name]))}
        self._hues: dict[Node | None, int] = {}
        for node in summary.root.walk():
            hue = ranks[node.name] % _HUES
            self._hues[node] = (hue + _HUES // 2) % _HUES if hue == self._hues.get(node.parent) else hue

    def of(self, node: Node) -> int:
        return self._hues.get(node, 0)

    def swatch(self, node: Node) -> str:
        return f'<i class="swatch c{self.of(node)}"></i>'
