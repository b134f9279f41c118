"""Shortens long names so that different ones still look different."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from instrument._units import printable
from instrument._views.html.text import clip

# The characters that are kept on each side of a difference.
_CONTEXT = 10
_MOST_DIFFERENCES = 3


def shorten(names: Iterable[str], longest: int) -> dict[str, str]:
    """Each name's short form. A long one loses its middle, except for the places at which it differs from others."""
    shown = {name: clip(name, longest) for name in names}
    differences: dict[str, list[int]] = defaultdict(list)
    for _ in range(_MOST_DIFFERENCES):
        for alike in _groups_that_look_alike(shown):
            first_difference = _common_length(min(alike), max(alike))
            for name in alike:
                differences[name].append(first_difference)
                shown[name] = _around(name, differences[name], longest)
    for alike in _groups_that_look_alike(shown):
        for number, name in enumerate(alike, 1):
            shown[name] += f" ({number})"
    return shown


def _groups_that_look_alike(shown: dict[str, str]) -> list[list[str]]:
    groups: dict[str, list[str]] = defaultdict(list)
    for name, short in shown.items():
        groups[short].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _common_length(first: str, last: str) -> int:
    pairs = enumerate(zip(first, last, strict=False))
    return next((at for at, (one, other) in pairs if one != other), len(first))


def _around(name: str, differences: Sequence[int], longest: int) -> str:
    """Its two ends, and the stretch around each difference."""
    end_length = max(_CONTEXT, (longest - 2 * _CONTEXT * len(differences)) // 2)
    middle = [(at - _CONTEXT, at + _CONTEXT) for at in differences]
    pieces, done = [], 0
    for start, end in sorted([(0, end_length), *middle, (len(name) - end_length, len(name))]):
        if start > done:
            pieces.append("…")
        pieces.append(name[max(start, done) : end])
        done = max(done, end)
    return printable("".join(pieces))
