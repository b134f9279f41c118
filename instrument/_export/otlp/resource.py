"""A recorded process, or `instrument watch`, as an OpenTelemetry resource."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import uuid
from importlib import metadata
from socket import gethostname

from instrument._export.otlp.endpoint import pairs
from instrument._journal.attributes import Scalar
from instrument._journal.model import Process, facts_of
from instrument._settings import variable


@functools.cache
def _sdk() -> dict[str, str]:
    found = {"telemetry.sdk.name": "instrument", "telemetry.sdk.language": "python"}
    # A copy that is only on the module path has no version.
    with contextlib.suppress(metadata.PackageNotFoundError):
        found["telemetry.sdk.version"] = metadata.version("instrument-sdk")
    return found


def attributes(process: Process, run_id: str) -> dict[str, Scalar]:
    """The variables that the process ran under come before those of whoever exports it later."""
    created, facts = None, facts_of(process)
    if process.start_time is not None and 0 < process.start_time < 1 << 62:
        moment = datetime.datetime.fromtimestamp(process.start_time / 1e9, datetime.timezone.utc)
        created = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    executable = os.path.basename(process.executable or "python")
    found: dict[str, Scalar | None] = {
        "service.name": f"unknown_service:{executable}",
        "service.instance.id": _instance(process),
        **_sdk(),
        "host.name": process.host,
        "process.pid": process.pid,
        "process.parent_pid": process.parent_pid,
        "process.creation.time": created,
        "process.title": process.name,
        "process.executable.name": executable,
        "process.executable.path": process.executable,
        "process.working_directory": process.working_directory,
        "process.owner": process.user,
        "process.runtime.version": facts.python,
        "instrument.run.id": run_id,
        "instrument.scheduler": process.scheduler,
        "instrument.job.id": process.job_id,
        "instrument.block.id": process.block_id,
        "instrument.rank": process.rank,
        "instrument.worker": process.worker,
        "instrument.cpu.count": process.cpu_count,
        "instrument.cpu.affinity": process.cpu_affinity,
        "instrument.cpu.quota": process.cpu_quota,
        "instrument.memory.limit": process.memory_limit,
    }
    found |= _from_environment() | _named(facts.resource, facts.service)
    for key, value in (facts.provider_resource or {}).items():
        if isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 1 << 63):
            found[key] = value
    return {_carriable(k): _carriable(v) if isinstance(v, str) else v for k, v in found.items() if v is not None}


def of_host(sampler: Process, program: Process, run_id: str) -> dict[str, Scalar]:
    """For readings of the whole host, which belong to the service but to none of its processes."""
    own = ("process.", "instrument.rank", "instrument.worker")
    shared = {key: value for key, value in attributes(program, run_id).items() if not key.startswith(own)}
    return shared | {"service.instance.id": _instance(sampler)}


def of_watch() -> dict[str, Scalar]:
    own = {"service.name": "instrument-watch", "service.instance.id": str(uuid.uuid4()), "host.name": gethostname()}
    return {_carriable(key): _carriable(value) for key, value in (own | _sdk() | _from_environment()).items()}


def _from_environment() -> dict[str, str]:
    return _named(variable("OTEL_RESOURCE_ATTRIBUTES"), variable("OTEL_SERVICE_NAME"))


def _named(listed: str | None, service: str | None) -> dict[str, str]:
    return pairs(listed or "") | ({"service.name": service} if service else {})


def _instance(process: Process) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, process.id))


def _carriable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def service(process: Process) -> tuple[object, ...]:
    """What makes two runs the same service: its name, or failing that the program's."""
    named = facts_of(process).service or pairs(facts_of(process).resource or "").get("service.name")
    return (named,) if named else (process.name, process.working_directory)
