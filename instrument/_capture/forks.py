"""Lets a forked child see that a span which it inherited has ended in the parent.

A fork copies the current context, and with it the spans that were open. A pool's worker keeps that copy for as long as
it lives, so its later spans would all be children of whatever was open when the pool was made. So each of those spans
gets a byte of memory that stays shared across the fork, and the parent sets it when the span ends.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from instrument._capture.core import context
from instrument._capture.core.hot import INHERITED, LiveSpan
from instrument._capture.details import details_of
from instrument._guard import guarded
from instrument._real import os


def _current_spans() -> Iterator[LiveSpan]:
    """Ours, innermost first."""
    within: Any = context.get()
    while within:
        span = within.get(context.SPAN_KEY)
        if type(span) is not LiveSpan:
            span = within.get(context.OWN_SPAN_KEY)
        if span is None:
            return
        yield span
        within = span.outer


def _before_fork() -> None:
    with guarded("preparing for a fork"):
        for span in _current_spans():
            if span.is_recording() and details_of(span).end_flag is None:
                import mmap  # The journal has loaded it.

                span.details.end_flag = mmap.mmap(-1, 1)


def _after_fork_in_child() -> None:
    for span in _current_spans():
        if span.details is not None and span.details.end_flag is not None:
            span.flags |= INHERITED


def has_ended_in_parent(span: LiveSpan) -> bool:
    return bool(span.flags & INHERITED and span.details.end_flag[0])


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
