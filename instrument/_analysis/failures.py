"""The exceptions of a run, each where it was raised, with equal ones counted together."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from instrument._analysis.summary import Node, Summary
from instrument._journal.liveness import CAUSES
from instrument._journal.model import Process, Span, facts_of
from instrument._recording.status import Main, Outcome

_FRAME = re.compile(r'File "([^"\n]*)", line (\d{1,9}), in ([^\n]*)')
_NOT_THE_USERS = re.compile(
    r"[/\\](site-packages|dist-packages|lib[/\\]python\d[.\dt]*|instrument[/\\]_\w+)[/\\]|^<|/bin/\w+$"
)
# The line that ends the traceback of a member of an exception group.
_MEMBER = re.compile(r"^[ |]*\| (?!Traceback |Exception Group )(?!.*sub-exceptions?\)$)([^\s|+].*)", re.MULTILINE)
_CAUSE = "\nThe above exception was the direct cause of the following exception:\n"
_LAST_LINE = re.compile(r"^(?!Traceback )[A-Za-z_].*", re.MULTILINE)
# How multiprocessing, concurrent.futures and joblib hand over a worker's traceback.
_REMOTE = re.compile(r'RemoteTraceback: \n"""\n(.*?)"""', re.DOTALL)
_COMPARED = 1000


class Failure(NamedTuple):
    path: tuple[str, ...]
    """Of the innermost span that it left. Empty if it left none."""
    type: str
    message: str
    count: int  # type: ignore[assignment]
    file: str | None
    line: int | None
    function: str | None
    """These three are the innermost place in the user's own code."""
    time: int
    process: Process | None
    spans: tuple[Span, ...]
    """The latest span that it was raised in, after those that it went on to leave."""
    fatal: bool = False
    """It ended a main process."""
    member: str = ""
    """For an exception group, the type and message of the member that was raised at that place."""
    cause: str = ""
    """The type and message of the exception that it was raised from."""
    rank: int | None = None
    """Where that rank recorded nothing itself."""
    exit: str = ""
    """What `instrument run` knows of the exit, where it has the exception too."""


def find(summary: Summary, outcome: Outcome) -> list[Failure]:
    """The fatal ones first, earliest first, then the most frequent."""
    found = list(_of_spans(summary))
    uncaught = sorted((main for main in outcome.mains if main.failure), key=lambda main: main.time)
    wrappers = [each for each in found if each.process and facts_of(each.process).wrapper]
    found = [each for each in found if each not in wrappers]
    for main in uncaught:
        _add_uncaught(found, main, fatal=outcome.status != "finished")
    # The exit status of `instrument run`'s command is news only where nothing else explains it.
    if not uncaught and outcome.status == "failed":
        found += [each._replace(fatal=True) for each in wrappers]
    return sorted(found, key=lambda each: (not each.fatal, each.time if each.fatal else -each.count))


def _of_spans(summary: Summary) -> Iterator[Failure]:
    for node in summary.root.walk():
        for (kind, message), calls in node.failures.items():
            if calls.own and kind not in CAUSES:
                span = (spans := _around(calls.span, node, (kind, message)))[-1]
                traces = (event.attributes.get("exception.stacktrace") for event in reversed(span.events))
                trace = next(filter(None, traces), "")
                found = Failure(node.path, kind, message, calls.own, *_place(trace), span.end_time, span.process, spans)
                if trace and span.process and facts_of(span.process).wrapper:
                    found = _of_the_script(found, span.events[-1].attributes)
                yield _with_details(found, trace)


def _of_the_script(wrappers: Failure, event: Mapping[str, Any]) -> Failure:
    """The error of `instrument run`'s own span is the exit status, and its event is the script's exception."""
    kind, message, rank = (
        str(event.get("exception.type")),
        str(event.get("exception.message")),
        event.get("instrument.rank"),
    )
    exit = wrappers.message.partition(": ")[0]
    return wrappers._replace(type=kind, message=message, rank=rank if type(rank) is int else None, exit=exit)


def _with_details(failure: Failure, trace: object) -> Failure:
    before = trace.rpartition(_CAUSE)[0] if isinstance(trace, str) and not _REMOTE.search(trace) else ""
    cause = _LAST_LINE.search(before.rpartition(' File "')[2].partition("\n")[2] or before)
    return failure._replace(member=_member(failure.message, trace), cause=cause[0] if cause else "")


def _around(span: Span, node: Node, key: tuple[str, str]) -> tuple[Span, ...]:
    chain = [span]
    while node.parent is not None and (above := node.parent.failures.get(key)):
        if (parent := above.span).span_id != chain[-1].parent_id:
            break
        chain.append(parent)
        node = node.parent
    return tuple(reversed(chain))


def _add_uncaught(found: list[Failure], main: Main, *, fatal: bool) -> None:
    """Not fatal where a shell script went on without it."""
    recorded = main.failure or {}
    kind, message = str(recorded.get("type", "")), str(recorded.get("message", ""))
    process = main.journal.process if main.journal else None
    equal = [at for at, each in enumerate(found) if each.type == kind and _says_the_same(each, recorded, process)]
    if not equal:
        trace = recorded.get("stacktrace")
        found.append(_with_details(Failure((), kind, message, 1, *_place(trace), main.time, process, (), fatal), trace))
        return
    at = max(equal, key=lambda at: found[at].time)
    # Spans have counted it already.
    found[at] = found[at]._replace(fatal=fatal, count=found[at].count + (not found[at].spans))


def _says_the_same(failure: Failure, recorded: dict[str, Any], process: Process | None) -> bool:
    if (status := recorded.get("status")) is None:
        return failure.message[:_COMPARED] == str(recorded.get("message", ""))[:_COMPARED]
    # A span that `sys.exit` left has its argument. A text gives status 1.
    agrees = failure.message == str(status) or (status == 1 and not failure.message.isdecimal())
    return agrees and failure.process is process and (failure.count == 1 or not failure.spans)


def _member(message: str, stacktrace: object) -> str:
    if not isinstance(stacktrace, str) or not message.endswith(("sub-exception)", "sub-exceptions)")):
        return ""
    found = _MEMBER.search(stacktrace.rpartition(' File "')[2])
    return found[1].removesuffix(": ") if found else ""


def _place(stacktrace: object) -> tuple[str | None, int | None, str | None]:
    text = stacktrace if isinstance(stacktrace, str) else ""
    # A worker's frames come first in the text, and are the innermost.
    frames = _FRAME.findall(text) + _FRAME.findall("".join(_REMOTE.findall(text)))
    if not frames:
        return None, None, None
    file, line, function = ([frame for frame in frames if not _NOT_THE_USERS.search(frame[0])] or frames)[-1]
    return file, int(line), function
