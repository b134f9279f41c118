"""`instrument doctor`: what works on this machine, what does not, why, and the remedy. It leaves nothing behind."""

from __future__ import annotations

import argparse
import logging
import os
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from typing import Any

from instrument import _settings
from instrument import _units as units
from instrument._capture.core import hot, nvtx
from instrument._capture.session import facts
from instrument._cli import _trial, gpus
from instrument._cli.gpus import Check
from instrument._cli.run import python
from instrument._errors import InstrumentError
from instrument._journal import retention
from instrument._journal.writer import FIRST_SEGMENT, LARGEST_SEGMENT
from instrument._kernel import mapping, mounts, own, process
from instrument._kernel.files import HAS_PROC, read
from instrument._remote import access
from instrument._units import printable
from instrument._views.screen import Screen

_ELSEWHERE = "set INSTRUMENT_DIR to a folder that can be written"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if something does not work."


def main(args: argparse.Namespace) -> int:
    screen, failures = Screen(sys.stdout), 0
    for topic, checks in _topics():
        for check in checks:
            failures += not check.ok
            word, style = ("FAIL", "bold red") if not check.ok else ("note", "yellow") if check.remedy else ("ok", "")
            label = f"{word:<5}{topic:<10}"
            for text in filter(None, (check.text, check.remedy and f"Remedy: {check.remedy}")):
                for line in textwrap.wrap(printable(text), max(20, screen.width - len(label)), break_on_hyphens=False):
                    screen.line(label + line, style)
                    label = " " * len(label)
    screen.line()
    screen.line(f"{units.plural(failures, 'problem')}." if failures else "No problems.")
    return int(failures > 0)


def _topics() -> Iterator[tuple[str, Iterator[Check] | list[Check]]]:
    yield "settings", _settings_checks()
    yield "folder", _folder()
    trial = _trial.run()
    yield "counters", _counters(trial.usage)
    yield "limits", _limits()
    yield "sampler", _sampler(trial)
    yield "stacks", _stacks(trial)
    yield "spans", _hot_path()
    yield "NVTX", _nvtx()
    yield "GPU", gpus.checks()
    yield "export", _export()


def _settings_checks() -> Iterator[Check]:
    complaints: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        complaints.append(record.getMessage().removeprefix("instrument: "))
        return False

    (logger := logging.getLogger("instrument")).addFilter(collect)
    settings = _settings.current()
    logger.removeFilter(collect)
    yield from (Check(False, complaint, "correct or unset it") for complaint in complaints)
    if not settings.enabled:
        yield Check(True, "recording is off", "unset INSTRUMENT_ENABLED and OTEL_SDK_DISABLED")


def _folder() -> Iterator[Check]:
    settings = _settings.current()
    root = nearest = settings.root
    while not os.path.lexists(nearest) and nearest != os.path.dirname(nearest):
        nearest = os.path.dirname(nearest)
    kind, mapped = mounts.file_system(nearest), mounts.safe_to_map(nearest)
    try:
        with tempfile.TemporaryDirectory(prefix=".instrument-doctor-", dir=nearest) as scratch:
            if mapped:
                mapping.create(os.path.join(scratch, "segment"), FIRST_SEGMENT).close()
            else:
                with open(os.path.join(scratch, "segment"), "wb") as file:
                    file.write(bytes(FIRST_SEGMENT))
        spare = mounts.spare_bytes(nearest)
    except OSError as error:
        yield Check(False, f"cannot write to {root} ({error.strerror}), so runs go to a temporary folder", _ELSEWHERE)
        return
    if spare is not None and spare < LARGEST_SEGMENT:
        yield Check(
            False, f"the disk of {root} is nearly full, so spans will be dropped", f"free space, or {_ELSEWHERE}"
        )
        return
    cap = retention.cap(root, settings.max_size)
    room = "" if spare is None else f", {units.size(spare)} available"
    yield Check(True, f"{root} can be written ({kind or 'unknown file system'}{room}, cap {units.size(cap)})")
    if not mapped:
        text = f"{kind} is not safe to map, so journals are written locally and copied here every 2 s"
        yield Check(True, text, "none needed; a node that is lost takes its last seconds with it")
    elif mounts.in_memory(root):
        yield Check(True, "it is in memory, and counts against the job's limit", "set INSTRUMENT_DIR to a disk")


def _counters(usage: dict[str, Any] | None) -> Iterator[Check]:
    if not process.proc_is_ours():
        yield Check(False, "/proc belongs to another pid namespace", "mount this one's, as unshare --mount-proc does")
    if usage is None:
        return
    names = {"cpu_time": "CPU", "peak_memory": "memory", "read_bytes": "I/O", "disk_read_bytes": "disk I/O"}
    present = [name for field, name in names.items() if usage[field] is not None]
    if present:
        yield Check(True, f"a task gets {', '.join(present)}")
    if absent := [name for name in names.values() if name not in present]:
        text = f"this kernel gives no {' or '.join(absent)} figures, so they are shown as unknown"
        yield Check(True, text, "use Linux with a whole /proc; I/O needs CONFIG_TASK_IO_ACCOUNTING")
    if not _settings.current().exact_peak:
        text = "a task's peak memory is sampled unless it is the highest so far: INSTRUMENT_EXACT_PEAK is off"
        yield Check(True, text, "none needed; turning it on makes every peak exact, and lowers ru_maxrss")
    elif own.Own().reset_peak() is not None:
        yield Check(True, "peak memory is exact")
    else:
        text = "most peaks of memory are only sampled: /proc/self/clear_refs cannot be written"
        yield Check(True, text, "shorten INSTRUMENT_INTERVAL to catch brief peaks")
    if HAS_PROC and not read("/proc/self/smaps_rollup"):
        text = "there is no /proc/self/smaps_rollup, so pages shared after a fork may count twice"
        yield Check(True, text, "use Linux 4.14 or later, outside gVisor")


def _limits() -> Iterator[Check]:
    found = facts.of_this_process()
    limit, quota = found.get("memory_limit"), found.get("cpu_quota")
    memory = f"memory limit {units.size(limit)}" if limit else "no memory limit"
    cpus = units.plural(found.get("cpu_affinity") or found.get("cpu_count") or 1, "CPU")
    cpus += f", quota {quota:g}" if quota else ""
    yield Check(True, f"{memory} (the host has {units.size(found.get('memory_total'))}); {cpus}")
    if found.get("oom_kills") is None:
        text = "the cgroup's count of OOM kills cannot be read, so such a death is shown as a plain kill"
        yield Check(True, text, "run in a memory cgroup with /sys/fs/cgroup mounted")


def _sampler(trial: _trial.Trial) -> Iterator[Check]:
    if trial.failure:
        yield Check(False, f"no sampler, so no curves and no live export: {trial.failure}", trial.remedy)
    else:
        yield Check(True, "started, sampled a task and left")
    if _settings.current().sampler == "off":
        yield Check(True, "it is turned off", "unset INSTRUMENT_SAMPLER")


def _stacks(trial: _trial.Trial) -> Iterator[Check]:
    mode = _settings.current().stacks
    if mode == "off":
        yield Check(True, "turned off", "unset INSTRUMENT_STACKS")
    elif mode == "thread":
        yield Check(True, "sampled by a thread, which is blind while native code holds the GIL")
    elif trial.usage and (reason := trial.usage.get("unread")):
        yield Check(True, f"none: {reason}", "INSTRUMENT_STACKS=thread samples them from inside")
    elif not trial.failure:
        yield Check(True, "read from outside, without pausing the program")
        yield _python_of_scripts()
        if access.ptrace_scope() == 1:
            text = "Yama hides a subprocess that never imports instrument, and a process that uses MPI"
            yield Check(True, text, "start the job with: instrument run")
            yield Check(True, "Yama also hides a running job from attach and top --pid", "run those with sudo")


def _python_of_scripts() -> Check:
    """It need not be the one that instrument is installed in."""
    path = python.for_scripts()
    found = _trial.read_python(path)
    if found.failure:
        cause, _, remedy = found.failure.partition("; ")
        text = f"instrument run starts scripts with {path}, and cannot read it: {cause}"
        return Check(True, text, remedy or "activate an environment with CPython 3.10 or later")
    return Check(True, f"instrument run starts scripts with {path}, and can read it (Python {found.version})")


def _hot_path() -> Iterator[Check]:
    if (hot.__file__ or "").endswith((".so", ".pyd")):
        yield Check(True, "the hot path is compiled")
    else:
        remedy = "for cheaper spans, install a wheel, or install again with Python's headers present"
        yield Check(True, "the hot path runs as plain Python", remedy)


def _nvtx() -> Iterator[Check]:
    if os.environ.get("NVTX_DISABLE"):
        yield Check(True, "turned off by NVTX_DISABLE", "unset it to see spans in Nsight Systems")
        return
    if not nvtx.is_installed():
        yield Check(not nvtx.attached(), "not installed, so Nsight Systems shows no spans", nvtx.HOW_TO_INSTALL)
        return
    try:
        domain = nvtx.domain()
        domain.close(domain.open("instrument doctor"))
    except (ImportError, AttributeError, TypeError) as error:
        yield Check(False, f"no ranges: {error}", "pip install --upgrade nvtx")
        return
    yield Check(True, "a profiler is attached" if nvtx.attached() else "ready; no profiler is attached now")


def _export() -> Iterator[Check]:
    if not _settings.exporting():
        yield Check(True, "off: no OTEL_EXPORTER_OTLP_ENDPOINT is set, and nothing is sent")
    for signal in ("TRACES", "METRICS"):
        for name in _settings.exporters(signal):
            if name.startswith("otlp"):
                yield _endpoint(signal, name)
            else:
                yield Check(True, f"{signal.lower()} go to the exporter {name!r}, which was not tried")


def _endpoint(signal: Any, exporter: str) -> Check:
    from instrument._export.otlp import endpoint, transport

    what = signal.lower()
    try:
        to = endpoint.from_environment(signal, exporter)
        # No bytes are a valid request with nothing in it.
        outcome = transport.connect(to).send(b"")
    except InstrumentError as error:
        cause, _, remedy = str(error).partition(". ")
        return Check(False, f"{what}: {cause}", remedy or None)
    if outcome.kind == "accepted":
        return Check(True, f"{to.shown} accepts {what} over {'gRPC' if to.protocol == 'grpc' else 'HTTP'}")
    if signal == "METRICS" and outcome.kind == "unsupported":
        return Check(True, f"{to.shown} takes no metrics", "set OTEL_METRICS_EXPORTER=none")
    remedy = "check the backend and the OTEL_EXPORTER_OTLP_* variables (HTTP is usually on port 4318, gRPC on 4317)"
    return Check(False, f"{what}: {outcome.reason}", remedy)
