"""The exceptions of a run, each where it was raised, with equal ones counted together."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from instrument._analysis.summary import Node, Summary
from instrument._journal.causes import CAUSES
from instrument._journal.model import Process, Span
from instrument._recording import blame
from instrument._recording.processes import ProcessNode, Role
from instrument._recording.scan.kept import error_of
from instrument._recording.status import Outcome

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
# A process's own record cuts a long message short, to no less than this.
_COMPARED = 500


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
    """It ended a main process or a rank."""
    member: str = ""
    """For an exception group, the type and message of the member that was raised at that place."""
    cause: str = ""
    """The type and message of the exception that it was raised from."""
    rank: int | None = None
    """Where that rank recorded nothing itself."""
    exit: str = ""
    """What `instrument run` knows of the exit, where it has the exception too."""
    is_exit_status: bool = False
    """Nothing but that is known, and `message` has it."""
    without_span: bool = False
    """It is known from the end of its process alone."""
    ended: tuple[ProcessNode, ...] = ()
    """The processes that it ended, the first to go wrong first."""


def find(summary: Summary, outcome: Outcome) -> list[Failure]:
    """The fatal ones first, a cause before its victims, then the most frequent."""
    found: list[Failure] = []
    of_wrappers: dict[ProcessNode, Failure] = {}
    for failure in _of_spans(summary):
        node = summary.tree.node_of(failure.process) if failure.process else None
        if node is not None and node.is_wrapper:
            of_wrappers[node] = _of_the_command(failure)
        else:
            found.append(failure)
    culprits, failed_ranks = set(outcome.culprits), set(outcome.failed_ranks)
    in_order = {node: at for at, node in enumerate(blame.in_order(dict.fromkeys([*outcome.mains, *outcome.steps])))}
    for node in in_order:
        if node.ending.status != "failed":
            continue
        told = next((of_wrappers[above] for above in node.ancestors() if above in of_wrappers), None)
        if node in culprits:
            _add_fatal(found, node, told)
        # A script went on without it. Of a mere exit status there is nothing to say, since scripts test those.
        elif node.role is not Role.LAUNCHER and not _is_only_a_status(node.ending.failure or {}):
            _add(found, node, fatal=node in outcome.mains or node in failed_ranks)
    fatal = [each for each in found if each.fatal]
    fatal.sort(key=lambda each: in_order[each.ended[0]] if each.ended else len(in_order))
    handled = _without_wrappings([each for each in found if not each.fatal])
    return fatal + sorted(handled, key=lambda each: -each.count)


def wraps(outer: Span, inner: Span) -> bool:
    """Whether the exception that left one span was raised from, or in handling, the one that left the other."""
    earlier, chained, _ = _stacktrace(outer).rpartition("above exception")
    kind, message = error_of(inner)
    last_line = ": ".join(filter(None, (kind, message.partition("\n")[0])))
    return bool(chained and last_line) and f"{last_line}\n" in earlier


def _without_wrappings(failures: list[Failure]) -> list[Failure]:
    """An exception that an outer span turns into another is still one failure, which counts where it began."""
    # By the path of a span around them, the failures of each path and type.
    inside: dict[tuple[str, ...], dict[object, list[Failure]]] = defaultdict(lambda: defaultdict(list))
    for failure in (each for each in failures if each.spans):
        for depth in range(1, len(failure.path)):
            inside[failure.path[:depth]][failure.path, failure.type].append(failure)
    explained: Counter[object] = Counter()
    kept = []
    for outer in failures:
        count = outer.count
        is_chained = outer.spans and "above exception" in _stacktrace(outer.spans[-1])
        for kind, inner in inside[outer.path].items() if is_chained else ():
            if count and any(wraps(outer.spans[-1], each.spans[-1]) for each in inner):
                wrapped = min(count, sum(each.count for each in inner) - explained[outer.path, kind])
                explained[outer.path, kind] += wrapped
                count -= wrapped
        if count:
            kept.append(outer._replace(count=count))
    return kept


def _stacktrace(span: Span) -> str:
    traces = (event.attributes.get("exception.stacktrace") for event in reversed(span.events))
    trace = next(filter(None, traces), "")
    return trace if isinstance(trace, str) else ""


def _of_spans(summary: Summary) -> Iterator[Failure]:
    # An exit in the middle of nested spans fails them all, and is one failure, in the innermost.
    around_an_exit = {(span.process, span.parent_id) for span in summary.all_unended if not span.ended}
    for node in summary.root.walk():
        for (kind, message), calls in node.failures.items():
            is_innermost = calls.span.ended or (calls.span.process, calls.span.span_id) not in around_an_exit
            if calls.own and is_innermost and kind not in CAUSES:
                spans = _around(calls.span, node, (kind, message))
                span = spans[-1]
                trace = _stacktrace(span)
                found = Failure(node.path, kind, message, calls.own, *_place(trace), span.end_time, span.process, spans)
                yield _with_details(found, trace)


def _of_the_command(wrappers: Failure) -> Failure:
    """The error of the wrapper's span is the exit status. Its event, if it has one, is the exception behind that."""
    events = wrappers.spans[-1].events
    if not (events and wrappers.file):
        return wrappers._replace(is_exit_status=True)
    event = events[-1].attributes
    rank = event.get("instrument.rank")
    return wrappers._replace(
        type=str(event.get("exception.type")),
        message=str(event.get("exception.message")),
        rank=rank if type(rank) is int else None,
        exit=wrappers.message.partition(": ")[0],
    )


def _is_only_a_status(recorded: Mapping[str, Any]) -> bool:
    return "status" in recorded and recorded.get("message") == f"exit status {recorded['status']}"


def _add_fatal(found: list[Failure], node: ProcessNode, told: Failure | None) -> None:
    """`told` is what the span of the wrapper above it says."""
    recorded = node.ending.failure or {}
    was_in_a_span = node.evidence.open_spans and node.evidence.left_at_once
    if told is None or was_in_a_span:
        _add(found, node, fatal=True)
    elif not recorded.get("stacktrace"):
        # Only the exit status is known, unless a span saw the `SystemExit` pass.
        if _equal_to(node, found):
            _add(found, node, fatal=True)
        elif not any(each.spans == told.spans for each in found):
            found.append(told._replace(fatal=True, ended=(node,)))
    elif node.journals:
        _add(found, node, fatal=True)
    else:
        own = _of_process(node)._replace(path=told.path, spans=told.spans, exit=told.exit)
        _add(found, node, fatal=True, unless_counted=own)


def _of_process(node: ProcessNode) -> Failure:
    recorded = node.ending.failure or {}
    kind, message, trace = str(recorded.get("type", "")), str(recorded.get("message", "")), recorded.get("stacktrace")
    journal = node.nearest_journal()
    process = journal.process if journal else None
    failure = Failure((), kind, message, 1, *_place(trace), node.ending.time, process, ())
    # Where a tool such as pytest calls `sys.exit` says nothing of why.
    if _is_only_a_status(recorded) and _NOT_THE_USERS.search(failure.file or ""):
        failure = failure._replace(file=None, line=None, function=None)
    return _with_details(failure._replace(rank=None if node.journals else node.rank), trace)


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


def _add(found: list[Failure], node: ProcessNode, *, fatal: bool, unless_counted: Failure | None = None) -> None:
    """Add what ended a process, or mark it where spans or other processes have it already."""
    equal = _equal_to(node, found)
    if not equal:
        found.append((unless_counted or _of_process(node))._replace(fatal=fatal, without_span=True, ended=(node,)))
        return
    at = max(equal, key=lambda at: found[at].time)
    same = found[at]
    # A span has counted this very exception. Another process's is one more.
    count = same.count + same.without_span
    found[at] = same._replace(fatal=fatal or same.fatal, count=count, ended=(*same.ended, node))


def _equal_to(node: ProcessNode, found: list[Failure]) -> list[int]:
    recorded, process = node.ending.failure or {}, node.journal.process if node.journal else None
    kind = str(recorded.get("type", ""))
    return [at for at, each in enumerate(found) if each.type == kind and _says_the_same(each, recorded, process)]


def _says_the_same(failure: Failure, recorded: Mapping[str, Any], process: Process | None) -> bool:
    if failure.message[:_COMPARED] == str(recorded.get("message", ""))[:_COMPARED]:
        return True
    if not _is_only_a_status(recorded) or failure.process is not process or (failure.count > 1 and failure.spans):
        return False
    # A span that `sys.exit` left has its argument. A text gives status 1.
    status = recorded["status"]
    return failure.message == str(status) or (status == 1 and not failure.message.isdecimal())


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
