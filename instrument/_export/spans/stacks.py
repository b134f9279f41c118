"""Adds what the stacks say to the spans that are sent: a task's lines and states, and a killed span's last stack."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from instrument._journal.model import NO_NOTES, Span
from instrument._recording.stacks import places
from instrument._recording.stacks.lookup import StackLookup, ident_of
from instrument._recording.stacks.profile import Profile

FUNCTIONS, STACK = "instrument.functions", "code.stacktrace"
STATE_PREFIX, WAITS_ON = "instrument.state.", "instrument.waits_on"
_MOST_LINES, _LEAST_SHARE, _MOST_FRAMES = 5, 0.05, 64
# A shorter task has too few samples for shares.
_SHORTEST_NS = 100_000_000

_lookup = functools.lru_cache(maxsize=2)(StackLookup)


def annotate(folder: str, spans: Iterable[Span]) -> None:
    for span in spans:
        if (notes := span._notes) is NO_NOTES:
            continue
        if span.end_time - span.start_time >= _SHORTEST_NS and span.usage:
            notes.attributes.update(_attributes(_lookup(folder).profile_of(span)))
        if span.killed and (stack := _last_stack(folder, span)):
            notes.attributes[STACK] = stack


def _attributes(found: Profile) -> dict[str, float | tuple[str, ...]]:
    listed = {FUNCTIONS: _hottest(found), WAITS_ON: _most_waited_on(found)}
    # Shares and not seconds, since a span may be sent before its last samples have been written.
    states = {STATE_PREFIX + cause.state.value: cause.share for cause in found.causes}
    return {**{name: texts for name, texts in listed.items() if texts}, **states}


def _most_waited_on(found: Profile) -> tuple[str, ...]:
    total, most = found.time, list(found.waits_on.items())[:_MOST_LINES]
    return tuple(f"{seconds / total:.0%} {name}" for name, seconds in most if seconds > _LEAST_SHARE * total)


def _hottest(found: Profile) -> tuple[str, ...]:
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
