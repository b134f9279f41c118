"""A process's link to the sampler of its run: joining, keeping a sampler there, and clearing up after it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from instrument._capture.session import root_process, run_folder
from instrument._capture.session.export_link import ExportLink
from instrument._capture.usage.edges import EdgeReader
from instrument._control import board, fingerprint, launch, progress, rendezvous, routes
from instrument._control.board import Board
from instrument._control.rendezvous import Control, Member
from instrument._guard import guarded, warn_once
from instrument._kernel import process
from instrument._real import os, time
from instrument._settings import Settings

if TYPE_CHECKING:
    from instrument._capture.session.recorder import Recorder

_DRAIN_TIME = 2.0


class SamplerLink:
    def __init__(self, edges: EdgeReader, export: ExportLink) -> None:
        self.control: Control | None = None
        self.board: Board | None = None
        self.waits = True
        """This process began the run, or this host's part of it, and so waits for export at exit."""
        self._edges = edges
        self._export = export
        self._user = 0 if sys.platform == "win32" else os.geteuid()
        self._noted_route: str | None = None

    def join(self, recorder: Recorder) -> None:
        facts, folder, local = recorder.facts | {"board": board.REVISION}, recorder.folder, recorder.local_folder
        if "start" not in facts:
            warn_once("proc", "/proc is not this pid namespace's, so there is no sampler and no export. Mount its own.")
            return
        base = rendezvous.control_base()
        control = Control.of_run(base or local, folder)
        self.waits = not root_process.is_worker() and not any(
            member.folder == folder for member in run_folder.recording_ancestors(base or local, os.getppid())
        )
        journal, settings = recorder.writer.journal, recorder.settings._asdict()
        self._member = Member(
            os.getpid(), facts["start"], journal, folder, local, settings, facts, time.monotonic(), recorder.may_export
        )
        # A sampler that is just leaving may remove the folder under us.
        for attempt in range(5):
            try:
                control.make()
                if sys.platform != "win32":  # It has no sampler to read one.
                    self.board = Board(control.board_path(self._member), create=True)
                break
            except FileNotFoundError:
                if attempt == 4:
                    raise
        control.register(self._member)
        self.control = control

    @property
    def member(self) -> Member:
        return self._member

    def renew(self, settings: Settings, *, leaving: bool = False) -> None:
        """Say that this is once more the run for subprocesses to join, or no longer."""
        if self.control is not None:
            self._member = self._member._replace(settings=settings._asdict(), since=time.monotonic(), left=leaving)
            with guarded("rejoining the run"), self._edges.aside():
                self.control.register(self._member)

    def want_sampler(self) -> bool:
        """Start the sampler, or wake it, or replace it."""
        if self._has_changed_user():
            return False
        with guarded("starting the sampler"):
            if self.control is not None and sys.platform != "win32":
                with self._edges.aside():
                    if self.control.wake():
                        return True
                with self._edges.launching():
                    return launch.ensure_sampler(self.control, self._export.offer)
        return False

    def _has_changed_user(self) -> bool:
        """The control folder is then closed to it. A sampler that is running goes on, and so does its exporter."""
        return sys.platform != "win32" and os.geteuid() not in (self._user, 0)

    def want_exporter(self) -> bool:
        """As `want_sampler`, and see to it that the sampler has an exporter for this process."""
        self._note_destinations()
        if (wanted := self.want_sampler()) and self.control is not None:
            with guarded("starting the exporter"), self._edges.aside():
                self._export.hand_over(self.control, self._member.journal)
        return wanted

    def _note_destinations(self) -> None:
        """So that a later run can tell whether what this process leaves unsent is meant for its own backend."""
        offer = self._export.offer
        if offer is not None and offer.route != self._noted_route and self.control is not None:
            self._noted_route = offer.route
            with guarded("noting where the spans go"), self._edges.aside():
                fingerprint.note(self._member.folder, self._member.journal)

    def wait_for_sampler(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.control is not None and time.monotonic() < deadline:
            with self._edges.aside():
                if self.control.wake():
                    return
            if not self.want_sampler():
                return
            time.sleep(0.005)

    def tidy_up(self, *, exiting: bool) -> None:
        """Clear the control folder where no sampler will. The process is leaving the run."""
        if (control := self.control) is None:
            return
        last = exiting and os.getpid() == 1
        if last:
            self._let_the_sampler_finish(control)
        elif control.wake() or launch.is_booting(control):
            return
        control.forget(self._member)
        if last or not control.has_live_member():
            control.remove(forget=True)

    def _let_the_sampler_finish(self, control: Control) -> None:
        """A container ends with its first process. Its sampler may still be sending what earlier runs left."""
        if self.board is not None:
            self.board.set_flag(board.CLOSED)
        others = (rendezvous.identity(name) for name in control.member_names() if name != self._member.name)
        lately = time.monotonic() - _DRAIN_TIME
        stalled = any(progress.read(control, route).caught_up < lately for route in routes.table(control).routes)
        if stalled or any(process.is_alive(*other) for other in others):
            return
        deadline = time.monotonic() + _DRAIN_TIME
        while os.path.isdir(control.path) and time.monotonic() < deadline and control.wake():
            time.sleep(0.01)
