"""Follows the end of one program's journal, for the time at which it last began or ended a span."""

from __future__ import annotations

from collections.abc import Container

from instrument._journal import format, layout
from instrument._kernel.refusals import exists, tolerated

_MOST_CHORES = 10_000


class SpanWatch:
    """Times are nanoseconds on the monotonic clock, as the journal's are."""

    def __init__(self, folder: str, journal: str) -> None:
        self.journal = journal
        self.read_at = 0
        self._folder = folder
        self._segment, self._offset = 1, format.RECORDS_AT
        self._chores: set[int] = set()
        """The open spans that timers began."""

    def latest(self, now: int, timers: Container[int]) -> int:
        """Among the records since the last call, or 0. The spans of the threads in `timers` do not count."""
        self.read_at = now
        earlier = self._segment
        self._find_last_segment()
        if self._segment > earlier + 1:
            return now  # No timer fills a whole segment so soon.
        latest = self._read(earlier, timers)
        if self._segment != earlier:
            self._offset = format.RECORDS_AT
            latest = max(latest, self._read(self._segment, timers))
        return min(latest, now)

    def _path(self, number: int) -> str:
        return layout.segment_path(self._folder, self.journal, number)

    def _find_last_segment(self) -> None:
        earlier = self._segment
        if not exists(self._path(self._segment)):
            self._segment = max(layout.journals(self._folder).get(self.journal, ()), default=earlier)
        while exists(self._path(self._segment + 1)):
            self._segment += 1
        if self._segment > earlier + 1:
            self._offset = format.RECORDS_AT

    def _read(self, number: int, timers: Container[int]) -> int:
        data = b""
        with tolerated():
            # Most of a segment may be zeros.
            if any(layout.read_file(self._path(number), 1, self._offset)):
                data = layout.read_file(self._path(number), format.MAX_RECORD, self._offset)
        at = latest = 0
        while size := format.whole_size(data, at):
            kind, _, _, time, span = format.HEAD.unpack_from(data, at)
            if kind == format.BEGIN and size >= format.BEGIN_HEAD.size:
                thread = format.BEGIN_HEAD.unpack_from(data, at)[-2]
                if thread & format.THREAD_MASK not in timers:
                    latest = max(latest, time)
                elif len(self._chores) < _MOST_CHORES:
                    self._chores.add(span)
            elif kind == format.END and span in self._chores:
                self._chores.remove(span)
            elif kind == format.END:
                latest = max(latest, time)
            at += size
        self._offset += at
        return latest
