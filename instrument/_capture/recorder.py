"""The recorder of this process: its journal, its ledger and its tie to the sampler. The first span starts it."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from typing import Any

from opentelemetry import trace

from instrument import _settings
from instrument._capture import context, facts, gpu, hot, lineage, nvtx, place, primitives
from instrument._capture.hot import Sink, state
from instrument._capture.ledger import Ledger
from instrument._control import board, launch, rendezvous
from instrument._control.board import Board
from instrument._control.rendezvous import Control, Member
from instrument._guard import guarded, warn_once
from instrument._journal import format, layout
from instrument._journal.retention import Retention
from instrument._journal.writer import Writer
from instrument._kernel import mapping
from instrument._settings import SamplerMode, Settings

_CHECK_EVERY_NS = 1_000_000_000
_IDLE_INTERVAL = 1.0
_PEAK_STEP = 1 << 20


class Recorder(Sink):
    def __init__(self, settings: Settings, *, exports: bool = True) -> None:
        super().__init__(mapping.fork_flag())
        self.settings = settings
        self.exports = exports and _settings.exporting()
        self.facts = facts.of_this_process() | {"exports": self.exports}
        self.ledger = Ledger(lambda: self.writer.mapped)
        self.board: Board | None = None
        self.control: Control | None = None
        self.sampled = False
        """Something needs the sampler, so it is kept running."""
        self.waits = True
        """This process started the run on this host, and so waits for export at exit."""
        self.delegated: set[int] = set()
        self.nvtx: nvtx.Domain | None = None
        self._threads: dict[int, bytes] = {}
        self._met = threading.local()
        self._tracers: dict[str, tuple[object, trace.Tracer]] = {}
        self._recorded_peak = 0
        self._unsampled_tasks = 0
        self._resets = False

        base = next(rendezvous.private_folders(memory_first=True), None)
        self._open_journal(place.run_folder(settings, base))
        with guarded("preparing the sampler"):
            self._join(base or self.place.local)
        self._prepare_roots()
        if nvtx.attached():
            with guarded("starting NVTX"):
                self.nvtx = nvtx.domain()
        self.apply(settings)

    def _open_journal(self, folder: str) -> None:
        for self.place in place.candidates(folder):
            with contextlib.suppress(OSError):
                layout.make_run(self.place.local)
                self._retention = Retention(os.path.dirname(self.place.local), self.settings.max_size)
                self.writer = Writer(self.place.local, layout.new_journal(layout.PROGRAM), self, self._retention.cap)
                self.writer.open()
                self.write = self.writer.write
                return
        raise OSError(f"neither {os.path.dirname(folder)} nor a temporary folder can be written")

    def _join(self, base: str) -> None:
        if "start" not in self.facts:
            warn_once(
                "proc",
                "/proc is not this pid namespace's, so there is no sampler and no export. Mount its own.",
            )
            return
        control = Control.of_run(base, self.place.folder)
        settings = self.settings._asdict()
        member = Member(os.getpid(), self.facts["start"], self.writer.journal, *self.place, settings, self.facts)
        self.waits = not control.has_live_member()
        # A sampler that is just leaving may remove the folder under us.
        for attempt in range(3):
            try:
                os.makedirs(control.path, 0o700, exist_ok=True)
                self.board = Board(control.board_path(member), create=True)
                break
            except FileNotFoundError:
                if attempt == 2:
                    raise
        control.register(member)
        self.control, self.member = control, member

    def _prepare_roots(self) -> None:
        self.sampler = lineage.trace_sampler()
        self.inherited = lineage.inherited()
        parent = trace.get_current_span(self.inherited).get_span_context()
        plain = set(self.inherited) <= {context.SPAN_KEY} and not parent.trace_state and context.provider() is None
        if parent.is_valid:
            self.root_high, self.root_low = divmod(parent.trace_id, 1 << 64)
            self.root_parent = parent.span_id
            self.root_flags = format.REMOTE_PARENT | format.SAMPLED * self.sampler.keeps(parent.trace_id, parent)
        else:
            self.root_flags = format.SAMPLED * (self.sampler.ratio == 1)
            plain = plain and self.sampler.ratio in (0, 1)
        self.plain_roots = plain

    def apply(self, settings: Settings) -> None:
        """Take on new settings that leave the place of the recording as it is."""
        if settings.max_size != self.settings.max_size:
            self._retention = Retention(os.path.dirname(self.place.local), settings.max_size)
        self.settings = settings
        self.plain = self.nvtx is None and not settings.gpu_sync
        self.gpu = gpu.wanted(settings)
        self.ledger.resets = settings.exact_peak
        self._publish()

    def _publish(self) -> None:
        if self.board is not None:
            idle = self.settings.sampler != "off" and not self._unsampled_tasks
            self.board.set_number(board.IDLE_INTERVAL, idle * max(_IDLE_INTERVAL, self.settings.interval))
            self.board.set_number(board.MAPPED, self.writer.mapped)

    # The journal

    def store(self, record: bytes) -> None:
        try:
            self.write(record)
        except ValueError:
            self.append(record, 0)

    def append(self, record: bytes, spans: int) -> None:
        with self.ledger.aside():
            self.writer.append(record, spans)
        self._follow_writer()

    def _follow_writer(self) -> None:
        self.write = self.writer.write
        self._publish()

    def restate(self) -> bytes:
        records = [format.facts(format.PROCESS, time.monotonic_ns(), 0, self.facts)]
        spans = sorted(self.open.copy(), key=lambda span: format.HEAD.unpack_from(span.record)[3])
        if len(self._threads) > 1:
            alive = sys._current_frames()
            self._threads = {ident: record for ident, record in self._threads.copy().items() if ident in alive}
        records += self._threads.copy().values()
        for span in spans:
            records += [span.record, b"" if span.details is None else span.details.restate(span)]
        return b"".join(records)

    def make_room(self, size: int) -> None:
        if self.place.local == self.place.folder:
            self._retention.make_room(size, self.place.folder)

    def learn(self, **new: Any) -> None:
        """Record facts about this process."""
        self.facts = self.facts | new
        self.store(format.facts(format.PROCESS, time.monotonic_ns(), 0, new))

    def monotonic(self, wall: int | None) -> int:
        """A time as OpenTelemetry gives them, or now, on the journal's clock."""
        return time.monotonic_ns() if wall is None else min(max(0, int(wall) - self.writer.wall_offset), 1 << 62)

    # What is done now and then, on the way into a span

    def attend(self) -> None:
        self.thread = ident = threading.get_ident()
        if not hasattr(self._met, "yes"):
            self._met.yes = True
            name = threading.current_thread().name[:200].encode(errors="replace")
            self._threads[ident] = record = format.record(format.THREAD, time.monotonic_ns(), ident, name)
            self.store(record)
        if (now := time.monotonic_ns()) > self.due:
            self.due = now + _CHECK_EVERY_NS
            with guarded("checking the recording"):
                with self.ledger.aside():
                    self.writer.check()
                self._follow_writer()
                if self.sampled:
                    self.want_sampler()

    def want_sampler(self) -> bool:
        """Start the sampler, or wake it, or replace it."""
        self.sampled = True
        with guarded("starting the sampler"):
            if self.control is not None:
                with self.ledger.aside():
                    if self.control.wake():
                        return True
                with self.ledger.launching():
                    return launch.ensure_sampler(self.control)
        return False

    def wait_for_sampler(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.control is not None and time.monotonic() < deadline:
            with self.ledger.aside():
                if self.control.wake():
                    return
            if not self.want_sampler():
                return
            time.sleep(0.005)

    def wait_for_gpu(self) -> None:
        if self.settings.gpu_sync:
            with guarded("waiting for the GPU"), self.ledger.aside():
                gpu.synchronize()

    def task_began(self, mode: SamplerMode, interval: float) -> None:
        ledger = self.ledger
        if ledger.process_peak > self._recorded_peak + _PEAK_STEP:
            self.record_peak()
        if ledger.resets != self._resets and self.board is not None:
            self._resets = ledger.resets
            self.board.set_flag(board.RESETS, ledger.resets)
        if mode == "off":
            self._unsampled_tasks += 1
            self._publish()
        elif mode == "per-task" or interval < self.settings.interval:
            self.want_sampler()  # Otherwise it comes by soon enough.

    def task_ended(self, mode: SamplerMode) -> None:
        if mode == "off":
            self._unsampled_tasks -= 1
            self._publish()
        elif mode == "per-task":
            self.want_sampler()

    def record_peak(self) -> None:
        """Resetting the kernel's mark loses the process's own peak, so the recording keeps it."""
        self._recorded_peak = self.ledger.process_peak
        self.learn(peak_memory=self._recorded_peak)

    def leave(self) -> None:
        """Leave the run while the process lives on."""
        with contextlib.suppress(ValueError):
            recorders.remove(self)
        if self.board is not None:
            self.board.set_flag(board.CLOSED)
        self.tidy_up()

    def tidy_up(self) -> None:
        """Where there is no sampler to do it."""
        if self.control is not None and not self.sampled and not self.control.wake():
            self.control.forget(self.member)
            if not self.control.member_names():
                self.control.remove()

    def tracer(self, provider: trace.TracerProvider, scope: str) -> trace.Tracer:
        known = self._tracers.get(scope)
        if known is None or known[0] is not provider:
            known = self._tracers[scope] = provider, provider.get_tracer(scope)
            # Killed spans are exported by us, and belong under the same resource as their parents.
            resource = getattr(getattr(provider, "resource", None), "attributes", {})
            plain = {k: v for k, v in resource.items() if isinstance(v, str | int | float) and len(str(v)) < 200}
            self.learn(provider_resource=dict(list(plain.items())[:24]))
        return known[1]


recorders: list[Recorder] = []
"""Every recorder that this process has started and not closed, the newest last."""
_start_lock = threading.RLock()
_starting = False


def current(*, sampled: bool = True) -> Recorder | None:
    """The recorder, started if need be. None while recording is off."""
    found: Recorder | None = state.recorder
    if found is not None and not found.unforked[0]:
        after_fork()  # A fork from native code runs no hooks.
    elif found is not None or state.off:
        return found
    global _starting
    with _start_lock:
        # A signal handler or finalizer may open a span while we start: that one is not recorded.
        if state.recorder is None and not _starting:
            try:
                _starting = True
                _start(sampled)
            finally:
                _starting = False
        started: Recorder | None = state.recorder
    return started


def _start(sampled: bool) -> None:
    settings = _settings.current()
    if settings.enabled:
        with guarded("starting to record"):
            last = recorders[-1].settings if recorders else None
            reusable = last is not None and (last.dir, last.run_id) == (settings.dir, settings.run_id)
            start(recorders.pop() if reusable else Recorder(settings), settings, sampled=sampled)
    state.off = state.recorder is None


def start(recorder: Recorder, settings: Settings, *, sampled: bool) -> None:
    seed = os.urandom(32)
    primitives.reseed(seed[:16])
    hot.reseed_ids(seed[16:])
    recorder.apply(settings)
    recorders.append(recorder)
    if (sampled and settings.sampler != "off") or recorder.exports or recorder.place.local != recorder.place.folder:
        recorder.want_sampler()
    recorder.due = time.monotonic_ns() + _CHECK_EVERY_NS
    state.recorder = recorder


def reconsider() -> None:
    """The settings or the run have changed. The next span looks again; open ones end where they began."""
    with _start_lock:
        state.recorder, state.off = None, False


def application_records() -> bool:
    """Whether the application, as opposed to a library in it, has asked for a recording."""
    return bool(recorders or place.joined or _settings.configured or _settings.current().run_id)


def _before_fork() -> None:
    if recorders:
        recorders[-1].ledger.forks += 1
    else:
        with guarded("preparing for a fork"):
            place.before_fork()


def after_fork() -> None:
    """The child gets a journal of its own, in the same run. The spans that it inherited stay its parent's."""
    global _start_lock, _starting
    _start_lock, _starting = threading.RLock(), False
    for recorder in recorders:
        recorder.unforked[0] = 0
        place.joined = recorder.place.folder
    recorders.clear()
    state.recorder = None


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_child=after_fork)
