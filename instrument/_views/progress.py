"""A progress bar that costs nothing until it shows."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def progress_bar(label: str, *, after: float = 0.5) -> Iterator[Callable[..., None]]:
    """Yields `update(done, total, note="")`. The bar shows on a terminal's stderr once the work has taken a while."""
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        shown: list[tuple[Any, Any]] = []

        def update(done: int, total: int | None, note: str = "") -> None:
            if not shown and time.monotonic() - began >= after and sys.stderr.isatty():
                from rich.console import Console
                from rich.progress import Progress

                bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True, redirect_stdout=False))
                shown.append((bar, bar.add_task(label, total=None)))
            for bar, task in shown:
                bar.update(task, completed=done, total=total, description=f"{label} {note}".strip())

        yield update
