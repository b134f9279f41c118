"""What a finished walk did not see, and which figures that spoils."""

from __future__ import annotations

import os
from typing import NamedTuple

from instrument._journal import layout
from instrument._journal.segments import Segment
from instrument._recording import checkpoint, first_release, samples
from instrument._recording.scan import source
from instrument._recording.scan.scanner import NEVER
from instrument._recording.scan.walk import Walk

# A span that is shorter than this, and has no children that we know of, did not wait for another process.
_BRIEF_NS = 1_000_000


class Loss(NamedTuple):
    dropped: int
    """Spans that cannot be seen one by one."""
    uncounted: int
    """Those that the totals lack as well."""
    causes: list[str]
    detail_since: int | None
    """If the size cap has removed single calls, the moment from which all are there."""


def assess(walk: Walk) -> Loss:
    """Also marks the nodes whose self time is not whole."""
    with_journals = walk.dropped_with_journals
    dropped, detail_since = _lost_detail(walk, with_journals)
    in_unread_journals = _in_unread_journals(walk, with_journals, detail_since)
    uncounted = _in_gaps(walk) + in_unread_journals
    gaps = [walk.retired.lost_until, *(each.cursor.lost_until for each in walk.sources.values())]
    _mark_doubtful(walk, NEVER if in_unread_journals else max(gaps))
    causes = _why_spans_are_missing(walk) if uncounted else _why_samples_are_missing(walk, detail_since)
    return Loss(max(dropped, uncounted), uncounted, causes, detail_since)


def _lost_detail(walk: Walk, with_journals: int) -> tuple[int, int | None]:
    """How many spans are not in the segments that are left, and the moment from which all are."""
    dropped = with_journals
    moments = [_last_removal(walk)] if with_journals else []
    for each in walk.sources.values():
        if each.journal.segments:
            before = _spans_before(walk, each.journal.name)
            dropped += max(each.journal.dropped, before)
            if before:
                moments.append(source.began(each.journal))
    for name in walk.retired.journals:
        if before := _spans_before(walk, name):
            dropped += before
            moments.append(walk.retired.last_time)
    return dropped, max(moments, default=None)


def _spans_before(walk: Walk, journal: str) -> int:
    """Those that ended in the segments that the size cap took from its start."""
    first = walk.segments.get(journal, [1])[0]
    if journal in walk.sources:
        first = walk.sources[journal].journal.segments[0]
    header = Segment(walk.folder, journal, first).header_if_readable() if first > 1 else None
    return header.spans_before if header else 0


def _last_removal(walk: Walk) -> int:
    """When the last journal that was removed whole had ended, as far as that is known."""
    known = [each.journal.last_time for each in walk.sources.values() if not each.journal.segments]
    if walk.saved and not walk.resumed:
        known = checkpoint.last_times_of_removed(walk.saved, walk.segments)
    if walk.retired.removed_spans and not known:
        known = [walk.retired.last_time]
    return max(known or [source.began(each.journal) for each in walk.sources.values()], default=0)


def _in_unread_journals(walk: Walk, with_journals: int, detail_since: int | None) -> int:
    """The spans of journals that were removed whole before any fold had counted them."""
    if detail_since is not None and walk.options.window.since > detail_since:
        return 0
    counted = sum(each.spans for each in walk.sources.values() if not each.journal.segments)
    return max(0, with_journals - counted - walk.retired.removed_spans)


def _in_gaps(walk: Walk) -> int:
    """The spans that are missing from the journals that were read, unless they all ended before the window."""
    gaps = [(each.journal.dropped, each.cursor.lost_until) for each in walk.sources.values()]
    gaps.append((walk.retired.uncounted, walk.retired.lost_until))
    return sum(spans for spans, lost_until in gaps if walk.options.window.since < max(lost_until, 1))


def _mark_doubtful(walk: Walk, lost_until: int) -> None:
    """The scanner has marked what was open over a gap in its own journal. Another process's spans can be anyone's."""
    has_other_processes = lost_until == NEVER or len(walk.sources) + walk.retired.processes > 1
    if lost_until <= walk.options.window.since or not has_other_processes:
        return
    for node in walk.root.walk():
        if node.first_start < lost_until and (node.children or node.times.high >= _BRIEF_NS):
            node.doubtful_ns = node.total_ns


def _why_samples_are_missing(walk: Walk, detail_since: int | None) -> list[str]:
    if walk.options.window.since > (detail_since or NEVER):
        return []
    lost = []
    if samples.are_lost(walk.samplers, walk.saved.samples if walk.saved else {}):
        lost.append("samples")
    if walk.lost_stacks:
        lost.append("stacks")
    return [f"INSTRUMENT_MAX_SIZE removed {' and '.join(lost)} before they were folded"] if lost else []


def _why_spans_are_missing(walk: Walk) -> list[str]:
    if walk.saved and not walk.resumed:
        return ["this part of the run begins before the detail that INSTRUMENT_MAX_SIZE has left"]
    journals = [each.journal for each in walk.sources.values()]
    causes = []
    if any(each.was_refused for each in walk.sources.values()):
        causes.append("the disk was full")
    if any(journal.problems for journal in journals):
        causes.append("part of the recording is damaged")
    copies = (os.path.join(walk.folder, f"{journal.name}.copy") for journal in journals if journal.dropped)
    if any(map(os.path.exists, copies)):
        causes.append("INSTRUMENT_MAX_SIZE removed spans of another host, whose folded totals are not gathered")
    elif not causes or any(not journal.segments or journal.segments[0] > 1 for journal in journals):
        causes.append(f"INSTRUMENT_MAX_SIZE removed spans {_why_not_folded(walk)}")
    return causes


def _why_not_folded(walk: Walk) -> str:
    if first_release.folding_was_given_up(walk.folder):
        return "that have too many different names to fold into totals. Put what varies in attributes"
    if walk.saved or any(name.startswith(layout.SAMPLER) for name in walk.segments):
        return "before the sampler could fold them into totals"
    return "with no sampler to fold them into totals"
