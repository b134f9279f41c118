"""Where the threads of a run are, for `instrument top`."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from instrument import _units as units
from instrument._analysis.threads import Position
from instrument._findings.cells import shorten
from instrument._findings.labels import label, label_of
from instrument._remote.states import Cause, State
from instrument._stacks import origin
from instrument._units import plural, printable
from instrument._views.screen import Screen

_MOST_PIDS, _MOST_NAMES, _MOST_CAUSES, _DEEPEST = 4, 3, 2, 60
# Seconds by which a stack is older than the others.
_WORTH_SAYING = 2


def _ranges(numbers: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def _ranks(group: Sequence[Position]) -> str:
    return _ranges(each.thread.process.rank for each in group if each.thread.process.rank is not None)


def _pids(group: Sequence[Position], several_hosts: bool) -> list[str]:
    processes = dict.fromkeys(each.thread.process for each in group)
    return [f"{shorten(printable(each.host or '?'), 10)}:" * several_hosts + str(each.pid) for each in processes]


def _state(group: Sequence[Position]) -> str:
    """Such as "waiting 5 s (socket: 127.0.0.1:5432)"."""
    seconds = min(each.thread.seen - each.thread.since for each in group) / 1e9
    if any(each.thread.running for each in group):
        text = "running"
    else:
        text = f"waiting {units.duration(seconds)}" if seconds >= 1 else "waiting"
    causes = Counter(_in_words(each.thread.cause) for each in group if each.thread.cause is not None)
    named = [words for words, _ in causes.most_common(_MOST_CAUSES)]
    if len(causes) > _MOST_CAUSES:
        named.append("…")
    return f"{text} ({', '.join(named)})" if named else text


def _in_words(cause: Cause) -> str:
    if cause.waits_on is None:
        return cause.state.value
    words = f"{cause.state.value}: {shorten(printable(cause.waits_on), 48)}"
    if cause.state is State.LOCK and cause.waits_for:
        words += f", held by pid {_first_few([str(pid) for pid in cause.waits_for], _MOST_PIDS)}"
    return words


def _first_few(names: Sequence[str], most: int) -> str:
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed


def _which_threads(group: Sequence[Position]) -> str:
    """Such as "main thread", "thread loader" or "2 threads: fetch-1, fetch-2"."""
    others = (each.thread for each in group if not each.thread.main)
    names = list(dict.fromkeys(shorten(printable(thread.name), 40) for thread in others if thread.name))
    if len(group) == 1:
        return " ".join([group[0].place.role, *names])
    count = plural(len(group), "thread")
    return f"{count}: {_first_few(names, _MOST_NAMES)}" if names else count


def show_lines(positions: Sequence[Position], screen: Screen, most: int | None = None) -> None:
    """One row for the busy threads that are at the same line. The rarest come first."""
    groups: dict[object, list[Position]] = {}
    for each in positions:
        if not each.idle:
            groups.setdefault((each.place.frame, each.place.call, each.thread.process.rank is None), []).append(each)
    several, ranked = len({each.thread.process.host for each in positions}) > 1, bool(_ranks(positions))
    rows = []
    for group in sorted(groups.values(), key=len)[:most]:
        pids = _pids(group, several)
        who = [shorten(_ranks(group), 16)] * ranked + [pids[0] + f" +{len(pids) - 1}" * (len(pids) > 1)]
        rows.append([label_of(group[0].place), *who, _state(group)])
    if rows:
        screen.line()
        screen.table(["line", *["rank"] * ranked, "pid", "state"], rows)
    if len(rows) < len(groups):
        screen.line(f"… {len(groups) - len(rows):,} more; --stacks shows them all", "dim")


def show_alike(groups: Sequence[Sequence[Position]], screen: Screen, *, end: int = 0) -> None:
    """A whole stack for each group. `end` is the last moment of a run that has ended."""
    several = len({each.thread.process.host for group in groups for each in group}) > 1
    for group in groups:
        pids, ranks, idle = _pids(group, several), _ranks(group), all(each.idle for each in group)
        parts = [f"rank {ranks}" if ranks.isdecimal() else f"ranks {ranks}"] * bool(ranks)
        parts += [f"pid {_first_few(pids, _MOST_PIDS)}", _which_threads(group), _state(group)]
        earlier = (end - max(each.thread.seen for each in group)) / 1e9
        if earlier >= _WORTH_SAYING:
            parts.append(f"last seen {units.duration(earlier)} before the end")
        screen.line()
        screen.paragraph(" · ".join(parts), "dim" if idle else "bold", indent="    ")
        frames = group[0].place.frames
        for at, frame in enumerate(frames):
            if len(frames) <= _DEEPEST or not _DEEPEST // 2 <= at < len(frames) - _DEEPEST // 2:
                screen.line(f"  {label(*frame[:3])}", "" if origin.library(frame[1]) is None else "dim")
            elif at == _DEEPEST // 2:
                screen.line(f"  … {plural(len(frames) - _DEEPEST, 'more frame')}", "dim")
