"""Text by the cells that it takes on a terminal. Apart from `screen`, which costs JSON and HTML a slow import."""

from __future__ import annotations

from rich.cells import cell_len, set_cell_size

LONGEST_NAME = 50
"""Of a program or a peer, within a sentence."""


def shorten(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, max(1, width - 1)).rstrip() + "…"
