"""How a recording's names appear on the page."""

from __future__ import annotations

from collections import defaultdict
from html import escape

from instrument._analysis.summary import Summary
from instrument._units import printable

_LONGEST = 120
_HUES = 10  # --c0 to --c9 in page.css


def clip(name: str, longest: int = _LONGEST) -> str:
    name = printable(name[: longest + 1])
    return name if len(name) <= longest else name[: longest - 1] + "…"


def text(name: str, longest: int = _LONGEST) -> str:
    """Safe in an element and in a quoted attribute."""
    return escape(clip(name, longest))


def path_of(names: tuple[str, ...]) -> str:
    return "… › " * (len(names) > 6) + " › ".join(clip(name, 60) for name in names[-6:])


class Colors:
    """A name has one colour everywhere. Those with the most self time get different ones."""

    def __init__(self, summary: Summary) -> None:
        times: dict[str, float] = defaultdict(float)
        for node in summary.root.walk():
            times[node.name] += node.self_time
        self._ranks = {name: rank for rank, name in enumerate(sorted(times, key=lambda name: -times[name]))}

    def of(self, name: str) -> int:
        return self._ranks[name] % _HUES

    def swatch(self, name: str) -> str:
        return f'<i class="swatch c{self.of(name)}"></i>'
