"""Takes segments apart and puts them together, for tests that need a recording no program would write."""

from pathlib import Path

from instrument._capture.core.primitives import begin_record, end_record
from instrument._journal import format, layout

JOURNAL = "p-0000000000000001"
ANCHOR = 1_700_000_000 * 10**9


def begin(span, name="span", parent=0, time=1, attributes=b"", flags=format.SAMPLED):
    return begin_record(flags, time, span, parent, 1, 2, 3, name, attributes)


def end(span, time=2):
    return end_record(time, span)


def records(data):
    found, at = [], format.RECORDS_AT
    while size := format.whole_size(data, at):
        found.append(data[at : at + size])
        at += size
    return found


def segment(parts, wall_offset=ANCHOR, spans_before=0, previous_end=0, padding=64):
    body = b"".join(parts) + bytes(padding)
    return format.header(format.RECORDS_AT + len(body), wall_offset, spans_before, previous_end) + body


def write_run(root, parts, *, dead=False, samples=()):
    """A run with one journal of one segment."""
    folder = str(Path(root) / "run")
    layout.make_run(folder)
    Path(layout.segment_path(folder, JOURNAL, 1)).write_bytes(segment(parts))
    if samples:
        Path(layout.segment_path(folder, "s-0000000000000002", 1)).write_bytes(segment(samples))
    if dead:
        layout.write_json(layout.death_path(folder, JOURNAL), {"cause": "killed"})
    return Path(folder)
