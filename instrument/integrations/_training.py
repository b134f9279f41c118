"""What the callbacks for training loops share. A framework calls them between spans, never around one."""

from __future__ import annotations

import atexit
import sys
import threading
from typing import Any

from instrument._capture import engines
from instrument._capture.api import profile

TRAIN, EPOCH, STEP, PHASE, INSIDE = range(5)
"""The levels at which spans nest. Whatever happens between the steps of an epoch is at the level of a step."""
DATA = "wait for data"


class _Loop(threading.local):
    """The spans that are open on this thread. They belong to no callback, which may be pickled or replaced."""

    def __init__(self) -> None:
        self._open: list[tuple[int, str, Any, Any]] = []
        """Outermost first: the level, the name, the context manager and its span."""

    def begin(self, level: int, name: str, attributes: dict[str, Any] | None = None, *, task: bool = False) -> None:
        """End what is open at this level and below, and begin a span or a task."""
        self.end(level)
        manager: Any = engines.TaskWithSpan(name, attributes) if task else profile(name, attributes)
        entered = manager.__enter__()
        self._open.append((level, name, manager, entered.span if task else entered))

    def end(self, level: int, error: BaseException | None = None) -> None:
        while self._open and self._open[-1][0] >= level:
            self._open.pop()[2].__exit__(None if error is None else type(error), error, None)

    def abandon(self, level: int, error: BaseException | None = None) -> None:
        """As `end`, for spans whose ending hooks the framework will never call."""
        for each in range(level, INSIDE + 1):
            self.annotate(each, {"instrument.unfinished": True})
        self.end(level, error)

    def name(self, level: int) -> str | None:
        return next((name for at, name, _, _ in self._open if at == level), None)

    def annotate(self, level: int, attributes: dict[str, Any]) -> None:
        for at, _, _, span in self._open:
            if at == level and span is not None:
                span.set_attributes(attributes)

    def rename(self, level: int, name: str) -> None:
        """For a span that turns out to be something else than the hook before it suggested."""
        for index, (at, old, manager, span) in enumerate(self._open):
            if at == level and old != name and span is not None:
                span.update_name(name)
                self._open[index] = at, name, manager, span

    def begin_training(self, rank: int, ranks: int) -> None:
        self.abandon(TRAIN)  # A trainer that starts again by itself, as after running out of memory, ends nothing.
        if ranks > 1:
            engines.name_rank(rank)
        self.begin(TRAIN, "train", task=True)


loop = _Loop()


@atexit.register
def _end_with_the_uncaught_exception() -> None:
    """Not every framework has a hook for an exception."""
    if (error := getattr(sys, "last_value", None)) is not None:
        loop.end(TRAIN, error)


class Losses:
    """Reads each step's loss without waiting for the device that holds it."""

    def __init__(self) -> None:
        self._pending: tuple[int, Any, Any] | None = None

    def attributes(self, step: int, loss: Any, scale: float = 1) -> dict[str, Any]:
        """A loss on a CUDA device is copied behind the step's own work, and comes with a later step."""
        if loss.numel() != 1:
            return {}
        if loss.device.type == "cpu":
            return {"loss": loss.item() * scale}
        found = {}
        if self._pending is not None and self._pending[2].query():
            found = {"loss": self._pending[1].item() * scale, "loss_step": self._pending[0]}
            self._pending = None
        if self._pending is None and loss.device.type == "cuda":
            copy = loss.detach().to("cpu", non_blocking=True)
            self._pending = step, copy, sys.modules["torch"].cuda.current_stream(loss.device).record_event()
        return found
