"""Lines and tables for a terminal: styled there, and plain when piped or under `NO_COLOR`."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

_ASCII = str.maketrans(
    {
        "≥": ">",
        "µ": "u",
        "…": "~",
        "·": "|",
        "█": "#",
        "▌": "-",
        "├": "|",
        "└": "`",
        "│": "|",
        "─": "-",
        "→": ">",
        "×": "x",
    }
)
_WIDEST = 120
_GLUE = "\u2800"

Cell = str | Text


class Screen:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._styled = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._console = Console(file=stream, force_terminal=self._styled, force_jupyter=False, highlight=False)
        self.width = 80
        with contextlib.suppress(OSError, ValueError):
            self.width = min(
                _WIDEST, int(os.environ.get("COLUMNS") or os.get_terminal_size(stream.fileno()).columns) or 80
            )

    def line(self, text: Cell = "", style: str = "") -> None:
        text = Text(text, style) if isinstance(text, str) else text
        encoding = self._stream.encoding or "utf-8"
        if not encoding.lower().startswith("utf"):
            text.plain = text.plain.translate(_ASCII).encode(encoding, "replace").decode(encoding)
        text.rstrip()
        if self._styled:
            self._console.print(text, soft_wrap=True)
        else:
            self._stream.write(text.plain + "\n")

    def paragraph(self, text: str, style: str = "", indent: str = "") -> None:
        """Wrapped to the screen. `indent` goes before every line but the first."""
        if cell_len(text) <= self.width and text.isprintable():
            self.line(text, style)
            return
        for at, line in enumerate(self._wrapped(text, self.width - len(indent))):
            self.line(indent + line if at else line, style)

    def indented(self, text: str, style: str = "", bullet: str = "") -> None:
        """A paragraph that belongs to the line above it."""
        first = f"  {bullet}{text}"
        if cell_len(first) <= self.width:
            self.line(first, style)
            return
        for at, line in enumerate(self._wrapped(text, self.width - 4)):
            self.line(f"    {line}" if at else f"  {bullet}{line}", style)

    def _wrapped(self, text: str, width: int) -> list[str]:
        # A number stays with its unit.
        joined = re.sub(r"(?<=\d) (?=(?:[KMGTP]iB|[mµn]?s|B)\b)", _GLUE, text)
        return [line.plain.replace(_GLUE, " ") for line in Text(joined).wrap(self._console, max(20, width))]

    def table(
        self,
        headings: Sequence[str],
        rows: Sequence[Sequence[Cell]],
        *,
        left: int = 1,
        shrink: bool = True,
        below: Sequence[Cell | None] = (),
    ) -> None:
        """The first `left` columns are text, and the first gives way on a narrow screen. The rest are numbers.

        `below` has a line to put under each row, or None.
        """
        cells = [[Text(h, "bold") for h in headings], *([_text(cell) for cell in row] for row in rows)]
        widths = [max(row[index].cell_len for row in cells) for index in range(len(headings))]
        if shrink:
            widths[0] = min(widths[0], max(12, self.width - sum(widths[1:]) - 2 * (len(widths) - 1)))
        for row, note in itertools.zip_longest(cells, [None, *below]):
            for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
                cell.truncate(width, overflow="ellipsis")
                cell.align("left" if index < left or not headings[index] else "right", width)
            self.line(Text("  ").join(row))
            if note:
                self.line(note)

    def height_of(self, draw: Callable[[Screen], None]) -> int:
        """How many lines `draw` would take here. Nothing is printed."""
        text = io.StringIO()
        trial = Screen(text)
        trial.width = self.width
        draw(trial)
        return text.getvalue().count("\n")

    @contextlib.contextmanager
    def whole(self) -> Iterator[Callable[[], object]]:
        """Take over the terminal for a while. Yields a function that clears it."""
        self._stream.write("\x1b[?1049h")
        try:
            yield lambda: self._stream.write("\x1b[H\x1b[J")
        finally:
            self._stream.write("\x1b[?1049l")


def _text(cell: Cell) -> Text:
    return Text(cell) if isinstance(cell, str) else cell.copy()
