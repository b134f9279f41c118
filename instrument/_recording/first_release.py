"""All the code that only the recordings of the first release need. Readers pass what they load through here.

When a stored structure gains a field, say here what data without that field means.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from instrument._journal import layout
from instrument._journal.model import Span
from instrument._journal.processes import ProcessRecord
from instrument._stacks import origin

if TYPE_CHECKING:
    from instrument._recording.journal import Journal
    from instrument._recording.stacks.reader import StackProcess

_ENTRY_POINT = re.compile(r"(?:.*/)?bin/([^/.]+)")
_SIGNALS = {"SIGHUP": 1, "SIGINT": 2, "SIGQUIT": 3, "SIGILL": 4, "SIGTRAP": 5, "SIGABRT": 6, "SIGBUS": 7, "SIGFPE": 8}
_SIGNALS |= {"SIGKILL": 9, "SIGUSR1": 10, "SIGSEGV": 11, "SIGUSR2": 12, "SIGPIPE": 13, "SIGALRM": 14, "SIGTERM": 15}
_SIGNALS |= {"SIGXCPU": 24, "SIGXFSZ": 25, "SIGSYS": 31}
_KILLED_UNDER_A_SHELL = 137


# Totals and stacks


def complete_checkpoint(values: dict[str, Any]) -> dict[str, Any]:
    """The contents of a `totals.fold`, with what the first release did not write."""
    if "retired" not in values:
        values["retired"] = {}
        spans = values["spans"]
        spans["processes"] = {}
        spans["stack_frames"] = [[name, stack_file(file), *lines] for name, file, *lines in spans["stack_frames"]]
        for node in spans["nodes"]:
            node.update(open=0, rare=False)
            node["stacks"] = [[stack, None, None, False, *figures, 0.0] for stack, *figures in node["stacks"]]
    return values


def stack_samples(numbers: Sequence[int]) -> list[int]:
    """The first release stored four numbers for a sample. The thread's own share of a CPU was all that it knew."""
    completed: list[int] = []
    for at in range(0, len(numbers) - 3, 4):
        thread, step, node, share = numbers[at : at + 4]
        completed += thread, step, node, share, share, 0, 0, 0
    return completed


def stack_file(file: str) -> str:
    """The first release recorded an entry point by its path, and knew one only by its lying in `bin/`."""
    found = _ENTRY_POINT.fullmatch(file)
    return origin.entry_point(found[1]) if found else file


def folding_was_given_up(folder: str) -> bool:
    """The first release stopped folding a run that had too many different span names."""
    return bool(layout.read_json(os.path.join(folder, layout.FOLDED)).get("outgrown"))


# Processes, of which it kept no list


def process_records(with_stacks: Iterable[StackProcess]) -> Iterator[ProcessRecord]:
    """Only the journals of stacks told of processes that record nothing, and only of Python's."""
    for each in with_stacks:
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
