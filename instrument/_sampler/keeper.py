"""Starts a deleted recording again for a process that is too quiet to notice.

Such a process goes on storing into a file that has no name. The sampler holds that file open, and copies it back until
the process has moved on to a new segment. So the run is there to be read, even if the process is then killed.
"""

from __future__ import annotations

import os

from instrument._control.rendezvous import Member
from instrument._journal import format, layout, writer
from instrument._kernel.refusals import exists, is_gone, tolerated


class Keeper:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._number, self._descriptor = 0, -1
        self._missed = False
        self._copied: bytes | None = None
        self.look()

    def _path(self, number: int) -> str:
        return layout.segment_path(self._member.local, self._member.journal, number)

    def look(self) -> None:
        """Call it now and then, while the process is alive."""
        with tolerated():
            latest = self._number
            while exists(self._path(latest + 1)):
                latest += 1
            if gone := is_gone(self._path(latest)):
                latest = max([latest, *layout.journals(self._member.local).get(self._member.journal, ())])
            if latest != self._number:
                descriptor = os.open(self._path(latest), os.O_RDONLY)
                self.close()
                self._number, self._descriptor, self._copied, gone = latest, descriptor, None, False
            # Not at the first miss: whoever is deleting the folder would find it filling up again.
            if self._missed if gone else self._copied is not None:
                self._copy()
            self._missed = gone

    def _copy(self) -> None:
        path, member = self._path(self._number), self._member
        if self._descriptor < 0 or (member.facts.get("keeps_root") and is_gone(os.path.dirname(member.local))):
            return
        data = os.pread(self._descriptor, min(os.fstat(self._descriptor).st_size, format.MAX_SEGMENT), 0)
        if data != self._copied or is_gone(path):
            writer.restore(path, data[: format.end_of_records(data)], len(data))
            self._copied = data

    def close(self) -> None:
        """The process is done with this segment. Only a copy that is there is brought up to date."""
        with tolerated():
            if self._copied is not None and exists(self._path(self._number)):
                self._copy()
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = -1
