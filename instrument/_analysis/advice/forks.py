"""Forked workers that copy their parent's memory by touching it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from instrument import _units as units
from instrument._analysis import functions
from instrument._analysis.advice.wording import MIB, Advice, function_at
from instrument._analysis.summary import Summary
from instrument._recording.stacks import places
from instrument._recording.stacks.reader import StackProcess
from instrument._stacks.origin import Frame

# Every fork of Python copies a little: the objects of the modules that it uses.
_LEAST_COPIED, _LEAST_SHARE = 32 * MIB, 0.2
_LEAST_AT_A_LINE = 0.25


def copiers(summary: Summary) -> list[StackProcess]:
    """The processes that copied much of what they inherited."""
    processes = functions.of(summary).processes
    return [each for each in processes if each.copied >= max(_LEAST_COPIED, _LEAST_SHARE * each.inherited)]


def copied_pages(summary: Summary) -> Iterator[Advice]:
    workers = copiers(summary)
    if not workers:
        return
    total = sum(each.copied for each in workers)
    who = "A forked worker copied" if len(workers) == 1 else f"{len(workers):,} forked workers each copied"
    whose = "its" if len(workers) == 1 else "their"
    headline = f"{who} about {units.size(total // len(workers))} of {whose} parent's memory"
    figures: dict[str, object] = {"copied_bytes": total, "workers": len(workers), "function": None}
    if sum(each.copied_by_gc for each in workers) > total / 2:
        headline += ", in the garbage collector"
        remedy = "Call gc.freeze() before forking."
        evidence = "A collection writes to every object that it examines."
    else:
        if frame := _line(workers, total):
            name, file, line, _ = frame
            # A brief touch in a slow loop falls between samples, which then see the loop's other lines.
            at = "at or near" if any(each.looping for each in workers) else "at"
            headline += f", {at} {function_at(*frame[:3])}"
            figures["function"] = {"name": name, "file": file, "line": line}
        remedy = "Keep that data in a NumPy or Arrow array that is only read, not in Python objects."
        evidence = "Even reading a Python object writes to its count of references."
        if source := _largest_in_the_parent(summary, total // len(workers)):
            evidence = f"The parent grew most at {function_at(*source[:3])}. {evidence}"
    yield Advice(
        "copied_pages",
        f"{headline}.",
        evidence,
        remedy=remedy,
        background="A fork shares each of its parent's pages only until it writes to it, "
        "so every worker adds its own copy.",
        figures=figures,
    )


def _largest_in_the_parent(summary: Summary, copied: int) -> Frame | None:
    """The user's line that made what each worker `copied`, if one made enough."""
    by_line: dict[Frame, int] = defaultdict(int)
    for sample in functions.of(summary).samples:
        if sample.place.role == places.MAIN and sample.place.own and not sample.place.is_start_up:
            by_line[sample.place.frame] += sample.memory
    frame = max(by_line, key=by_line.__getitem__, default=None)
    return frame if frame and by_line[frame] >= copied / 2 else None


def _line(workers: list[StackProcess], total: int) -> Frame | None:
    """The one that copied most. None if most was copied before the workers were first sampled, or all over."""
    by_line: dict[Frame, int] = defaultdict(int)
    for worker in workers:
        for stack, size in worker.copied_at:
            if place := places.place(stack):
                by_line[place.frame] += size
    frame = max(by_line, key=by_line.__getitem__, default=None)
    return frame if frame and by_line[frame] >= _LEAST_AT_A_LINE * total else None
