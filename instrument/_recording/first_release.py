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
    from instrument._recording.stacks.places import Place
    from instrument._recording.stacks.profile import Weighted
    from instrument._recording.stacks.reader import StackProcess

_ENTRY_POINT = re.compile(r"(?:.*/)?bin/([^/.]+)")
_SIGNALS = {"SIGHUP": 1, "SIGINT": 2, "SIGQUIT": 3, "SIGILL": 4, "SIGTRAP": 5, "SIGABRT": 6, "SIGBUS": 7, "SIGFPE": 8}
_SIGNALS |= {"SIGKILL": 9, "SIGUSR1": 10, "SIGSEGV": 11, "SIGUSR2": 12, "SIGPIPE": 13, "SIGALRM": 14, "SIGTERM": 15}
_SIGNALS |= {"SIGXCPU": 24, "SIGXFSZ": 25, "SIGSYS": 31}
_KILLED_UNDER_A_SHELL = 137
_MAIN, _BACKGROUND = "main thread", "background thread"


# Totals and stacks


def complete_checkpoint(values: dict[str, Any]) -> dict[str, Any]:
    """The contents of a `totals.fold`, with what the first release did not write."""
    if "retired" not in values:
        values["retired"] = {}
        values["sampling"] = [values["until"], 0, 0]
        spans = values["spans"]
        spans["processes"] = {}
        spans["stack_frames"] = [[name, stack_file(file), *lines] for name, file, *lines in spans["stack_frames"]]
        for node in spans["nodes"]:
            node.update(open=0, rare=False)
            node["stacks"] = [[stack, None, None, False, *figures] for stack, *figures in node["stacks"]]
    return values


def stack_samples(numbers: Sequence[int]) -> list[int]:
    """The first release stored four numbers for a sample. The thread's own share of a CPU was all that it knew."""
    completed: list[int] = []
    for at in range(0, len(numbers) - 3, 4):
        thread, step, node, share = numbers[at : at + 4]
        completed += thread, step, node, share, share, 0, 0, 0
    return completed


def sort_samples(samples: Sequence[Weighted], *, one_thread: bool) -> tuple[list[Weighted], list[Weighted]]:
    """Samples without states as those of work, and those of waiting for work that is there to be seen instead.

    The first release told a wait by the library that it was in. Its recordings have nothing else to go by.
    """
    any_own = any(sample.place.own for sample in samples)
    main = [sample for sample in samples if sample.place.role == _MAIN and sample.place.own]
    for_threads = ("threading.", "queue.", "concurrent.")
    joining = sum(each.wall for each in main if _hands_over(each.place) and each.place.call.startswith(for_threads))
    main_awaits_threads = joining > 0.5 * sum(each.wall for each in main)
    work, waits = [], []
    for sample in samples:
        where, hands_over = sample.place, _hands_over(sample.place)
        may_wait = hands_over or origin.library(where.frames[0][1]) == "selectors"
        leads = sample.in_span or (where.role == _MAIN and (where.own or not any_own))
        is_in_front = where.own and (where.role != _BACKGROUND or main_awaits_threads)
        if sample.cpu >= (0.5 if may_wait else 0.1) * sample.wall or (not hands_over and (leads or is_in_front)):
            work.append(sample)
            continue
        if sample.cpu or sample.memory:
            work.append(sample._replace(wall=sample.cpu))
        if hands_over and leads:
            waits.append(sample._replace(wall=sample.wall - sample.cpu, cpu=0.0, memory=0))
    must_be_own = any(sample.place.own for sample in waits)
    of_others = sum(each.wall for each in work if each.place.role != _MAIN and (each.place.own or not must_be_own))
    if one_thread or of_others < 0.5 * sum(sample.wall for sample in waits):
        return work + waits, []
    return work, waits


def _hands_over(where: Place) -> bool:
    called = where.frames[: where.frames.index(where.frame)] if where.own else where.frames
    libraries = (origin.library(frame[1]) for frame in called)
    innermost = next((name for name in libraries if name not in (None, "", "selectors", "importlib")), None)
    return innermost in ("threading", "queue", "multiprocessing", "concurrent", "joblib", "loky")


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
