"""The task of `instrument run` is the root of its program's trace, and so belongs to that program's service."""

from __future__ import annotations

import os

from instrument._capture.session.state import session
from instrument._guard import guarded
from instrument._journal import layout
from instrument._recording.journal import journals


def follow_the_programs() -> None:
    """The program may have named it in a `.env` file. Call this once the command has ended."""
    with guarded("reading the command's service"):
        for recorder in session.recorders[-1:]:
            for journal in journals(recorder.folder, layout.PROGRAM):
                if journal.facts.pid_space == recorder.facts["pid_space"] and journal.process.parent_pid == os.getpid():
                    if (facts := journal.skim().facts).service or facts.resource:
                        recorder.learn(service=facts.service, resource=facts.resource)
                    return
