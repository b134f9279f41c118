"""What the process tree needs from a recording of the first release, which listed no processes and no command."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from instrument._journal.model import Span
from instrument._journal.processes import ProcessRecord
from instrument._recording.journal import Journal
from instrument._recording.stacks.lookup import StackLookup

_SIGNALS = {"SIGHUP": 1, "SIGINT": 2, "SIGQUIT": 3, "SIGILL": 4, "SIGTRAP": 5, "SIGABRT": 6, "SIGBUS": 7, "SIGFPE": 8}
_SIGNALS |= {"SIGKILL": 9, "SIGUSR1": 10, "SIGSEGV": 11, "SIGUSR2": 12, "SIGPIPE": 13, "SIGALRM": 14, "SIGTERM": 15}
_SIGNALS |= {"SIGXCPU": 24, "SIGXFSZ": 25, "SIGSYS": 31}
_KILLED_UNDER_A_SHELL = 137


def process_records(folder: str) -> Iterator[ProcessRecord]:
    """Only the journals of stacks told of processes that record nothing, and only of Python's."""
    for each in StackLookup(folder).processes():
        if each.pid is not None and each.space is not None and not each.journal and not each.crashed:
            yield ProcessRecord(each.space, each.host, each.pid, parent=each.parent, python=True, rank=each.rank)


def command_of(wrapper: Journal, killed_spans: Iterable[Span]) -> dict[str, Any]:
    """The fact `command`, from one word in the wrapper's facts and the details on its span.

    Without that span the exit status is a stand-in. It gives the right status for the run, and no view shows it.
    """
    facts = wrapper.facts
    if facts.ending != "killed":
        if facts.ending:
            return {"status": 1}
        return {"status": 0} if facts.exited else {}
    span = next((span for span in killed_spans if span.process.id == wrapper.name and span.ended), None)
    attributes = span.attributes if span else {}
    signal = str(attributes.get("instrument.signal", ""))
    was_relayed = "instrument.inferred" in attributes
    return {
        "status": _KILLED_UNDER_A_SHELL if was_relayed else -_SIGNALS.get(signal, 9),
        "oom_kill": attributes.get("error.type") == "oom_killed",
        "limit": facts.limit_exceeded,
        "stop_signal": signal if facts.limit_exceeded else None,
    }
