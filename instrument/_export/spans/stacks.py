"""Adds what the stacks say to the spans that are sent: a task's hottest lines, and a killed span's last stack."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from instrument._journal.model import NO_NOTES, Span
from instrument._recording.stacks import places
from instrument._recording.stacks.lookup import StackLookup, ident_of

FUNCTIONS, STACK = "instrument.functions", "code.stacktrace"
_MOST_LINES, _LEAST_SHARE, _MOST_FRAMES = 5, 0.05, 64
# A shorter task has too few samples for shares.
_SHORTEST_NS = 100_000_000

_lookup = functools.lru_cache(maxsize=2)(StackLookup)


def annotate(folder: str, spans: Iterable[Span]) -> None:
    for span in spans:
        if (notes := span._notes) is NO_NOTES:
            continue
        if span.end_time - span.start_time >= _SHORTEST_NS and span.usage and (lines := _hottest(folder, span)):
            notes.attributes[FUNCTIONS] = lines
        if span.killed and (stack := _last_stack(folder, span)):
            notes.attributes[STACK] = stack


def _hottest(folder: str, span: Span) -> tuple[str, ...]:
    found = _lookup(folder).profile_of(span)
    total, described = found.time, []
    for line in found.lines[:_MOST_LINES]:
        if line.self_time > _LEAST_SHARE * total:
            text = f"{line.self_time / total:.0%} {line.name} ({line.file}:{line.line})"
            described.append(f"{text} in {line.call}" if line.call else text)
    return tuple(described)


def _last_stack(folder: str, span: Span) -> str:
    """As Python prints a traceback."""
    threads = _lookup(folder).at_the_end(span.process, span.end_time)
    own = (each for each in threads if each.ident == ident_of(span))
    thread = next(own, None) or next((each for each in threads if each.main), None)
    if thread is None or (place := places.place(thread.stack)) is None:
        return ""
    frames = reversed(place.frames[:_MOST_FRAMES])
    return "".join(f'  File "{file}", line {line}, in {name}\n' for name, file, line, _ in frames)
