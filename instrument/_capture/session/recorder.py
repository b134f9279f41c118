"""A process's part in one run: the journal that its spans go to, and what measures its tasks."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from opentelemetry import trace

from instrument import _real, _settings
from instrument._capture.core import context, nvtx, propagation
from instrument._capture.core.hot import BaseRecorder
from instrument._capture.session import facts, flush, root_process, run_folder, stacks
from instrument._capture.session.export_link import ExportLink
from instrument._capture.session.sampler_link import SamplerLink
from instrument._capture.session.state import session
from instrument._capture.usage import gpu
from instrument._capture.usage.edges import EdgeReader
from instrument._control import board, launch, rendezvous, unnoticed
from instrument._guard import guarded, warn_once
from instrument._journal import format, layout
from instrument._journal.writer import Writer
from instrument._kernel import mapping
from instrument._kernel.refusals import tolerated
from instrument._real import os, time
from instrument._secrets import mask
from instrument._settings import SamplerMode, Settings

_CHECK_EVERY_NS = 1_000_000_000
_IDLE_INTERVAL = 1.0
_PEAK_STEP = 1 << 20
_OF_A_ROUTE = "exports", "route", "shares_route", "service", "resource"


class Recorder(BaseRecorder):
    def __init__(self, settings: Settings) -> None:
        super().__init__(mapping.fork_flag())
        self.settings = settings
        self.wanted_folder = run_folder.find(settings)
        self.may_export = run_folder.may_export(self.wanted_folder)
        self.borrowed = session.caller is not None
        """The run is that of a program whose calls this process serves."""
        self.export_link = ExportLink(self.may_export)
        self.facts = facts.of_this_process() | self._export_facts() | ({"wrapper": True} if session.is_wrapper else {})
        self.facts |= self._shared_route() | session.attached
        self.edges = EdgeReader()
        self.sampled = False
        self.delegated: set[int] = set()
        self.nvtx: nvtx.Domain | None = None
        self._threads: dict[int, bytes] = {}
        self._met = _real.thread._local()
        self._tracers: dict[str, tuple[object, trace.Tracer]] = {}
        self.peak_due = _PEAK_STEP
        self._unsampled_tasks: set[int] = set()
        """Their spans' ids."""

        if "dir" in _settings.configured and os.path.isdir(os.path.dirname(self.wanted_folder)):
            # Such as a `TemporaryDirectory`, which must not come back once the program has removed it.
            self.facts["keeps_root"] = True
        self.sampler_link = SamplerLink(self.edges, self.export_link)
        self.board, self.control, self.waits = self.sampler_link.board, self.sampler_link.control, True
        self.wait_for_sampler = self.sampler_link.wait_for_sampler
        self._joined = self._knows_samplers_parent = False
        try:
            self._open_journal(self.wanted_folder)
            self._prepare(settings)
        except BaseException:
            if self.write is not None:
                self.leave()  # Or this journal would be taken for that of a process that died.
            raise

    def _join(self) -> None:
        with guarded("preparing the sampler"), self.edges.aside():
            link = self.sampler_link
            link.join(self)
            self.board, self.control, self.waits = link.board, link.control, link.waits
            self.edges.board, self._joined = link.board, True

    def _prepare(self, settings: Settings) -> None:
        self._join()
        self._prepare_roots()
        if nvtx.attached():
            with guarded("starting NVTX"):
                if nvtx.is_installed():
                    self.nvtx = nvtx.domain()
                else:
                    warn_once("nvtx", f"the profiler will show no spans without the package: {nvtx.HOW_TO_INSTALL}")
        self.apply(settings)
        if root_process.in_multiprocessing_child() and (util := sys.modules.get("multiprocessing.util")):
            # A forked worker leaves through `os._exit`, which skips `atexit`.
            util.Finalize(None, flush.finish, exitpriority=-1000)

    @property
    def exports(self) -> bool:
        return self.export_link.offer is not None

    def _export_facts(self) -> dict[str, Any]:
        offer = self.export_link.offer
        return {"exports": True, "route": offer.route} if offer else {"exports": False}

    def _shared_route(self) -> dict[str, Any]:
        """A task's subprocess does not inherit the client's variables, so it is exported along with its worker."""
        if self.exports:
            return {"shares_route": True} if _settings.borrowed_variables else {}
        worker = next(run_folder.recording_ancestors(rendezvous.control_base(), os.getppid()), None)
        if worker is None or worker.folder != self.wanted_folder or not worker.facts.get("shares_route"):
            return {}
        if not self.may_export or _settings.variable("OTEL_TRACES_EXPORTER"):  # It can only be `none`.
            return {}
        return {name: worker.facts[name] for name in _OF_A_ROUTE if name in worker.facts}

    def follow_export_variables(self) -> None:
        """Only while this is the current recorder, since the variables of a worker change with its caller."""
        with session.lock:
            if session.recorder is not self:
                return
            with self.edges.aside():
                changed = self.export_link.take_up_variables(self.writer.journal)
                now = facts.of_this_process() if changed else {}
            if changed:
                service = {name: value for name, value in now.items() if name in ("service", "resource")}
                self.learn(**self._export_facts(), **service)

    def _open_journal(self, folder: str) -> None:
        for self.folder, self.local_folder in run_folder.candidates(folder):
            with tolerated():
                layout.make_run(self.local_folder)
                self.writer = Writer(
                    self.local_folder, layout.new_journal(layout.PROGRAM), self, self.settings.max_size
                )
                self.writer.open()
                self.write = self.writer.write
                return
        raise OSError(f"neither {os.path.dirname(folder)} nor a temporary folder can be written")

    def _prepare_roots(self) -> None:
        self.sampler = propagation.trace_sampler()
        self.plain_remotes = self.sampler.parent_based
        self.inherited = propagation.inherited()
        parent = trace.get_current_span(self.inherited).get_span_context()
        plain = set(self.inherited) <= {context.SPAN_KEY} and not parent.trace_state and context.provider() is None
        if parent.is_valid:
            self.root_high, self.root_low = divmod(parent.trace_id, 1 << 64)
            self.root_parent = parent.span_id
            self.root_flags = format.REMOTE_PARENT | format.SAMPLED * self.sampler.keeps(parent.trace_id, parent)
            self.root_flags |= format.from_trace_flags(parent.trace_flags) & format.RANDOM_TRACE_ID
        else:
            self.root_flags = format.SAMPLED * (self.sampler.ratio == 1)
            plain = plain and self.sampler.ratio in (0, 1)
        self.plain_roots = plain

    def apply(self, settings: Settings) -> None:
        """Take on new settings that leave the place of the recording as it is."""
        if settings.max_size != self.settings.max_size:
            self.writer.limit(settings.max_size)
            self.learn(max_size=settings.max_size)
        self.settings, self.mode, self.interval = settings, settings.sampler, settings.interval
        self.plain = self.nvtx is None and not settings.gpu_sync
        self.gpu = gpu.wanted(settings)
        if self.board is not None:
            self.board.set_flag(board.GPU, self.gpu)
        self.edges.resets = settings.exact_peak
        self._publish()

    def begin(self, sampled: bool) -> None:
        """Spans come here from now on."""
        if (sampled and self.settings.sampler != "off") or self.exports or self.local_folder != self.folder:
            self.want_exporter()
        self.due = time.monotonic_ns() + _CHECK_EVERY_NS

    def want_sampler(self) -> bool:
        self.sampled = True
        wanted = self.sampler_link.want_sampler()
        self._meet_sampler()
        return wanted

    def want_exporter(self) -> bool:
        self.sampled = True
        wanted = self.sampler_link.want_exporter()
        self._meet_sampler()
        return wanted

    def _meet_sampler(self) -> None:
        """It has been started, or may have been replaced."""
        stacks.admit_sampler()
        if self.control is not None and not (self._knows_samplers_parent or session.is_wrapper):
            with guarded("starting the sampler"), self.edges.aside():
                if sampler := launch.sampler_pid(self.control):
                    self._knows_samplers_parent = True
                    unnoticed.hide_if_adopted(sampler)

    def pause(self) -> None:
        """Recording was turned off, so only the tasks that are still open are sampled."""
        if self.unforked[0]:
            self.settings = self.settings._replace(enabled=False)
            self._publish()

    def _publish(self) -> None:
        self.edges.journal_bytes = self.writer.mapped
        if self.board is not None:
            idle = self.settings.enabled and self.settings.sampler != "off" and not self._unsampled_tasks
            self.board.set_number(board.IDLE_INTERVAL, idle * max(_IDLE_INTERVAL, self.settings.interval))
            self.board.set_number(board.MAPPED, self.writer.mapped)

    # The journal

    def store(self, record: bytes) -> None:
        try:
            self.write(record)
        except ValueError:
            self.put(record, 0)

    def append(self, record: bytes, spans: int) -> None:
        with self.edges.aside():
            self.writer.append(record, spans)
        self._follow_writer()

    def _follow_writer(self) -> None:
        if not self.backlog:  # Later records must not overtake those.
            self.write = self.writer.write
        self._publish()

    def start_again_if_deleted(self) -> None:
        if self.facts.get("keeps_root") and not os.path.isdir(os.path.dirname(self.folder)):
            self.writer.warn_if_deleted()
            return
        with self.edges.aside():
            self.writer.check()
        self._follow_writer()

    def restate(self) -> bytes:
        records = [format.facts(format.PROCESS, time.monotonic_ns(), 0, self.facts)]
        spans = sorted(self.open.copy(), key=lambda span: format.HEAD.unpack_from(span.record)[3])
        if len(self._threads) > 1:
            alive = sys._current_frames()
            self._threads = {ident: record for ident, record in self._threads.copy().items() if ident in alive}
        records += self._threads.copy().values()
        records += [span._restated() for span in spans]
        return b"".join(records)

    def learn(self, **new: Any) -> None:
        """Record facts about this process."""
        self.facts = self.facts | new
        self.store(format.facts(format.PROCESS, time.monotonic_ns(), 0, new))

    def monotonic(self, wall: int | None) -> int:
        """A time as OpenTelemetry gives them, or now, on the journal's clock."""
        return time.monotonic_ns() if wall is None else min(max(0, int(wall)) - self.writer.wall_offset, 1 << 62)

    # What is done now and then, on the way into a span

    def attend(self, thread_serial: int) -> None:
        self.thread = thread_serial
        if not hasattr(self._met, "yes"):
            self._met.yes = True
            ident = _real.thread.get_ident()
            name = _real.thread_name()[:200].encode(errors="replace")
            self._threads[ident] = record = format.record(format.THREAD, time.monotonic_ns(), ident, name)
            self.store(record)
        if (now := time.monotonic_ns()) > self.due:
            self.due = now + _CHECK_EVERY_NS
            with guarded("checking the recording"):
                with self.edges.aside():
                    self.writer.check()
                self._follow_writer()
                if not self._joined:
                    self._join()
                    self.apply(self.settings)
                self.follow_export_variables()
                if self.sampled or self.exports:
                    self.want_exporter()

    def wait_for_gpu(self) -> None:
        if self.settings.gpu_sync:
            with guarded("waiting for the GPU"), self.edges.aside():
                gpu.synchronize()

    def task_began(self, span_id: int, mode: SamplerMode, interval: float) -> None:
        if self.edges.process_peak > self.peak_due:
            self.record_peak()
        if mode == "off":
            self._unsampled_tasks.add(span_id)
            self._publish()
        elif mode == "per-task" or interval < self.settings.interval:
            self.want_sampler()  # Otherwise its next regular sample is soon enough.

    def task_ended(self, span_id: int, mode: SamplerMode) -> None:
        if mode == "off":
            self._unsampled_tasks.discard(span_id)
            self._publish()
        elif mode == "per-task":
            self.want_sampler()

    def record_peak(self) -> None:
        """Resetting the kernel's mark loses the process's own peak, so the recording keeps it."""
        self.peak_due = self.edges.process_peak + _PEAK_STEP
        self.learn(peak_memory=self.edges.process_peak)

    def step_aside(self) -> None:
        """The process is about to run another program's calls. Their stacks and subprocesses stay out of this run."""
        self.sampler_link.renew(self.settings, leaving=True)
        stacks.stop()

    def leave(self) -> None:
        """Leave the run while the process lives on."""
        with contextlib.suppress(ValueError):
            session.recorders.remove(self)
        self.learn(exited=True)
        # The sampler takes a moment to forget this process, and no subprocess may join through it meanwhile.
        self.sampler_link.renew(self.settings, leaving=True)
        if self.board is not None:
            self.board.set_flag(board.CLOSED)
        self.sampler_link.tidy_up(exiting=False)

    def tidy_up(self) -> None:
        """The last thing before the process exits."""
        self.sampler_link.tidy_up(exiting=True)

    def tracer(self, provider: trace.TracerProvider, scope: str) -> trace.Tracer:
        known = self._tracers.get(scope)
        if known is None or known[0] is not provider:
            known = self._tracers[scope] = provider, provider.get_tracer(scope)
            # Killed spans are exported by us, and belong under the same resource as their parents.
            resource = getattr(getattr(provider, "resource", None), "attributes", {})
            plain = {k: v for k, v in resource.items() if isinstance(v, str | int | float) and len(str(v)) < 200}
            # The SDK's detector of the process adds its command line.
            plain = {key: mask(value) if isinstance(value, str) else value for key, value in plain.items()}
            self.learn(provider_resource=dict(list(plain.items())[:24]))
        return known[1]
