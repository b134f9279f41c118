"""Keeps a process's journal in its run's folder where the process cannot.

If the recording is deleted, a process that is too quiet to notice goes on storing into a file that has no name. The
sampler holds that file open, and copies it back until the process has moved on to a new segment. So the run is there to
be read, even if the process is then killed.

If the process changes its user, it writes to a refuge of its own, and the sampler copies from there.
"""

from __future__ import annotations

import os

from instrument._control.rendezvous import Member
from instrument._journal import format, layout, writer
from instrument._journal.spool import Spool
from instrument._kernel.refusals import exists, is_gone, tolerated


class Keeper:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._number, self._descriptor = 0, -1
        self._missed = False
        self._copied: bytes | None = None
        self._refuge: tuple[str, Spool] | None = None
        self.look()

    def _path(self, number: int) -> str:
        return layout.segment_path(self._member.local, self._member.journal, number)

    def look(self) -> None:
        """Call it now and then, while the process is alive."""
        self._copy_from_refuge()
        with tolerated():
            latest = self._number
            while exists(self._path(latest + 1)):
                latest += 1
            if gone := is_gone(self._path(latest)):
                latest = max([latest, *layout.journals(self._member.local).get(self._member.journal, ())])
            if latest != self._number:
                descriptor = os.open(self._path(latest), os.O_RDONLY)
                self._let_go()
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

    def _copy_from_refuge(self) -> bool:
        member = self._member
        if self._refuge is None and os.geteuid() == 0:
            for path in filter(os.path.isdir, layout.refuges(member.local, member.journal)):
                self._refuge = path, Spool(path, member.local, member.settings["max_size"])
        return self._refuge is not None and self._refuge[1].copy(member.journal)

    def close(self) -> None:
        """The process has ended."""
        self._let_go()
        if self._copy_from_refuge() and self._refuge is not None:
            import shutil

            # The folder is another user's, who could put links in it. This does not follow them.
            shutil.rmtree(os.path.dirname(self._refuge[0]), ignore_errors=True)

    def _let_go(self) -> None:
        """The process is done with this segment. Only a copy that is there is brought up to date."""
        with tolerated():
            if self._copied is not None and exists(self._path(self._number)):
                self._copy()
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = -1
