"""A sampler's own journal."""

from __future__ import annotations

import os
import time

from instrument._capture.session import facts
from instrument._control.rendezvous import Member
from instrument._journal import format, layout
from instrument._journal.writer import Writer


class Log:
    ended = 0

    def __init__(self, member: Member, name: str | None = None) -> None:
        self._member = member
        self._facts = facts.identity() | ({"name": name} if name else {})
        self._writer = Writer(member.local, layout.new_journal(layout.SAMPLER), self, member.settings["max_size"])

    @property
    def journal(self) -> str:
        return self._writer.journal

    @property
    def wall_offset(self) -> int:
        return self._writer.wall_offset

    def write(self, record: bytes) -> None:
        # A deleted run is for the program to start again, if it is still there to care.
        if os.path.isdir(self._member.local):
            self._writer.append(record)

    def check(self) -> None:
        if self._writer.mapped and os.path.isdir(self._member.local):
            self._writer.check()

    def restate(self) -> bytes:
        return format.facts(format.PROCESS, time.monotonic_ns(), 0, self._facts)
