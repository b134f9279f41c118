"""What a finished walk did not see, and which figures that spoils."""

from __future__ import annotations

import os
from typing import NamedTuple

from instrument._journal import layout
from instrument._recording import samples
from instrument._recording.scan.scanner import NEVER
from instrument._recording.scan.walk import Walk

# A span that is shorter than this, and has no children that we know of, did not wait for another process.
_BRIEF = 1_000_000
OUTGROWN = "outgrown"
"""A key of `folded.json`: folding has stopped, since the totals got too large."""


class Loss(NamedTuple):
    dropped: int
    """Spans that cannot be seen one by one."""
    uncounted: int
    """Those that the totals lack as well."""
    causes: list[str]
    detail_since: int | None


def dropped_with_journals(folder: str) -> int:
    """Spans of journals that retention removed altogether, here or on a host that they were gathered from."""
    names = (name for name in layout.names_in(folder) if name.startswith(layout.DROPPED) and not name.endswith(".tmp"))
    return sum(layout.read_count(os.path.join(folder, name), "spans") for name in names)


def assess(walk: Walk) -> Loss:
    """Also marks the nodes whose self time is not whole."""
    removed = dropped = dropped_with_journals(walk.folder)
    missing, moments = 0, [_last_removal(walk)] if removed else []
    for source in walk.sources:
        if walk.window.since < max(source.cursor.gap_end, 1):
            missing += source.dropped
        if not source.segments:
            removed -= source.finished[1] if source.finished else source.accounted
            continue
        begun, before = source.opening()
        dropped += max(source.dropped, before)
        moments += [begun] * (source.segments[0] > 1 and before > 0)
    since = max(moments, default=None)
    removed = max(0, removed) if since is None or walk.window.since <= since else 0
    _mark(walk, NEVER if removed else max((source.cursor.gap_end for source in walk.sources), default=0))
    uncounted = missing + removed
    return Loss(max(dropped, uncounted), uncounted, _causes(walk) if uncounted else _of_samples(walk, since), since)


def _of_samples(walk: Walk, detail_since: int | None) -> list[str]:
    if walk.window.since > (detail_since or NEVER):
        return []
    folded = walk.saved.samples if walk.saved else {}
    lost = ["samples"] * samples.are_lost(walk.samplers, folded) + ["stacks"] * any(feed.lost for feed in walk.feeds)
    return [f"INSTRUMENT_MAX_SIZE removed {' and '.join(lost)} before they were folded"] if lost else []


def _last_removal(walk: Walk) -> int:
    """When the last journal that was removed whole had ended, as far as that is known."""
    known = [source.last_time for source in walk.sources if not source.segments]
    if not known and walk.saved:
        known = [each["place"][5] for name, each in walk.saved.journals.items() if name not in walk.segments]
    return max(known or [source.opening()[0] for source in walk.sources], default=0)


def _mark(walk: Walk, gap_end: int) -> None:
    """The scanner has marked what was open over a gap in its own journal. Another process's spans can be anyone's."""
    if gap_end > walk.window.since and (gap_end == NEVER or len(walk.sources) > 1):
        for node in walk.root.walk():
            if node.first_start < gap_end and (node.children or node.times.high >= _BRIEF):
                node.doubt_ns = node.total_ns


def _causes(walk: Walk) -> list[str]:
    if walk.saved and not walk.resumed:
        return ["this part of the run begins before the detail that INSTRUMENT_MAX_SIZE has left"]
    causes = []
    if any(source.refused for source in walk.sources):
        causes.append("the disk was full")
    if any(source.problems for source in walk.sources):
        causes.append("part of the recording is damaged")
    spoiled = [source.name for source in walk.sources if source.dropped]
    if any(os.path.exists(os.path.join(walk.folder, f"{name}.copy")) for name in spoiled):
        causes.append("INSTRUMENT_MAX_SIZE removed spans of another host, whose folded totals are not gathered")
    elif not causes or any(not source.segments or source.segments[0] > 1 for source in walk.sources):
        sampled = walk.saved or any(name.startswith(layout.SAMPLER) for name in walk.segments)
        how = (
            "before the sampler could fold them into totals" if sampled else "with no sampler to fold them into totals"
        )
        if layout.read_json(os.path.join(walk.folder, layout.FOLDED)).get(OUTGROWN):
            how = "that have too many different names to fold into totals. Put what varies in attributes"
        causes.append(f"INSTRUMENT_MAX_SIZE removed spans {how}")
    return causes
