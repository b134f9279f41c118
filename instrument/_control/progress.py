"""How the program asks the exporter to catch up, and hears how far it has got. Times are monotonic."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from instrument._control.rendezvous import Control
from instrument._journal import layout


class Progress(NamedTuple):
    caught_up: float = 0.0
    """Everything that was recorded before this moment has been dealt with."""
    drained: float = 0.0
    """The same, with what earlier runs had left unsent."""
    started: float = 0.0
    advanced: float = 0.0
    """When a batch was last accepted."""
    refused: float = 0.0
    """When the latest attempt began that failed in a way that waiting a moment will not mend."""
    rejected: int = 0
    """Spans that the backend did not take, and that will not be sent again by themselves."""
    reason: str = ""


def read(control: Control) -> Progress:
    try:
        return Progress(**layout.read_json(control.file("progress.json")))
    except TypeError:
        return Progress()


def write(control: Control, progress: Progress) -> None:
    with contextlib.suppress(OSError):
        layout.write_json(control.file("progress.json"), progress._asdict())


def ask_to_flush(control: Control) -> None:
    layout.write_file(control.file("flush"), os.urandom(8))


def latest_request(control: Control) -> bytes:
    """Changes whenever a process asks for a flush."""
    try:
        return layout.read_file(control.file("flush"), 8)
    except OSError:
        return b""


def console_files(folder: str) -> list[str]:
    """What the `console` exporter wrote, for the program to print."""
    names = (name for name in layout.names_in(folder) if name.startswith("console-") and name.endswith(".txt"))
    return [os.path.join(folder, name) for name in sorted(names)]
