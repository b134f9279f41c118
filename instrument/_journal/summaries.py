"""The small summary that a run keeps once it has ended, and the file in which summaries outlive their runs."""

from __future__ import annotations

from typing import Any

from instrument._journal import layout
from instrument._kernel.refusals import tolerated
from instrument._real import os

_MOST_KEPT, _SHARE_OF_CAP = 1000, 10
_LARGEST = 1 << 20


def kept_size(root: str) -> int:
    with tolerated():
        return layout.whole_blocks(os.stat(layout.own_file(root, layout.KEPT_SUMMARIES)).st_size)
    return 0


def _lines(root: str) -> list[bytes]:
    with tolerated():
        return layout.read_file(layout.own_file(root, layout.KEPT_SUMMARIES), _MOST_KEPT * _LARGEST).splitlines()
    return []


def kept(root: str) -> list[dict[str, Any]]:
    """Of the runs that the size cap has removed."""
    return list(filter(None, map(layout.parse_json, _lines(root))))


def take(folder: str) -> bytes:
    """A run's summary as one line, or nothing."""
    with tolerated():
        return layout.read_file(os.path.join(folder, layout.SUMMARY), _LARGEST).replace(b"\n", b"")
    return b""


def keep(root: str, new: list[bytes], cap: int) -> None:
    """Add the summaries of runs that are being removed. The oldest make way."""
    lines, room = [], cap // _SHARE_OF_CAP
    for line in reversed(list(dict.fromkeys([*_lines(root), *new]))[-_MOST_KEPT:]):
        if len(line) < room:
            lines.append(line + b"\n")
            room -= len(line) + 1
    with tolerated():
        layout.write_file(layout.own_file(root, layout.KEPT_SUMMARIES), b"".join(reversed(lines)))
