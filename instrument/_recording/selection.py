"""Finds the nodes that `--under PATH` means."""

from __future__ import annotations

from instrument._errors import InstrumentError
from instrument._recording.scan.totals import Node
from instrument._recording.window import Window
from instrument._units import printable

_SUGGESTIONS = 3


def tops(root: Node, window: Window) -> list[Node]:
    """The node with that path. If there is none, the outermost whose paths end with it."""
    wanted = (window.under or "").rstrip("/")
    candidates = [node for node in root.walk() if wanted.endswith(node.name.rstrip("/"))]
    for from_top in (True, False):
        if found := dict.fromkeys(node for node in candidates if window.names(node.path, from_top=from_top)):
            return [node for node in found if not _is_below(node, found)]
    return []


def _is_below(node: Node, others: dict[Node, None]) -> bool:
    above = node.parent
    while above is not None and above not in others:
        above = above.parent
    return above is not None


def no_such_path(root: Node, window: Window) -> InstrumentError:
    import difflib

    longest = sorted(root.walk(), key=lambda node: -node.total_time)[:1000]
    paths = ["/".join(node.path)[:200] for node in longest if node.depth < 20]
    close = difflib.get_close_matches(window.under or "", paths, _SUGGESTIONS, 0.0)
    when = " in that time" if window.is_timed else ""
    hint = f" The closest: {', '.join(map(printable, close))}" if close else ""
    return InstrumentError(f"no span{when} has the path {window.under!r}.{hint}")
