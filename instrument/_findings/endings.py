"""How a run ended, and which failures it survived, in words."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from instrument import _units as units
from instrument._analysis.deaths import EXITED, Death, own_attributes
from instrument._analysis.failures import Failure
from instrument._analysis.verdict import Verdict
from instrument._findings.cells import shorten
from instrument._findings.finding import Finding, Kind
from instrument._findings.lines import last_stacks, vanished
from instrument._journal.causes import CAUSES
from instrument._journal.model import Span, facts_of
from instrument._recording.blame import CRASHES
from instrument._recording.processes import ProcessNode, Role
from instrument._units import plural, printable

_MOST, _MOST_HANDLED, _MOST_ATTRIBUTES, _MOST_NAMED, _MOST_LINES = 5, 3, 8, 6, 4
_MOST_VICTIMS, _LONGEST_OF_A_VICTIM = 3, 90
_LAST_MOVEMENT_NS = 2_000_000_000
# Gloo begins each message with the path of its own source file.
_NATIVE_SOURCE = re.compile(r"\[/\S+:\d+\] ")


def _notice(title: str, details: Sequence[str] = (), fatal: bool = True) -> Finding:
    return Finding(Kind.ENDING, title, details, fatal)


def opening(verdict: Verdict) -> list[Finding]:
    """What ended the run comes first, with a line for each kind of its victims."""
    equal: dict[object, list[Death]] = {}
    for death in verdict.deaths:
        equal.setdefault((_cause(death), death.main, _where(death)), []).append(death)
    died = list(equal.values())
    failed = [failure for failure in verdict.failures if failure.fatal]
    if failed and not verdict.death_came_first:
        first = _failure(failed[0], verdict)
        notices = [_with_victims(first, died, failed[1:], verdict)]
    elif died and not _was_survived(died[0][0], verdict):
        notices = [_with_victims(_deaths(died[0], verdict), died[1:], failed, verdict)]
    else:
        notices = [*(_deaths(each, verdict) for each in died), *(_failure(each, verdict) for each in failed)]
    if verdict.status == "killed" and not died:
        notices.insert(0, _notice("Killed", ["the main process, which recorded nothing itself, did not exit"]))
    if verdict.status == "unknown":
        question = "how this run ended" if verdict.has_ended else "whether this run has ended"
        notices.insert(0, _notice(f"It is not known {question}: {printable(verdict.doubt)}", fatal=False))
    if notices and verdict.vanished:
        notices[0] = notices[0]._replace(evidence=[*notices[0].evidence, vanished(*verdict.vanished)])
    if len(notices) > _MOST:
        notices[_MOST:] = [_notice(f"… and {len(notices) - _MOST:,} more; report --json lists them")]
    return notices


def after_a_stall(verdict: Verdict, began: int) -> Verdict:
    """Without the last stacks of those that were stopped in it. They may be a timer's or a victim's, and mislead."""

    def was_stopped(death: Death) -> bool:
        # A worker that went as the stall began may be its cause.
        was_in_it = death.main or death.time > began + _LAST_MOVEMENT_NS
        is_from_outside = death.cause in ("killed", "limit_exceeded") and death.signal not in CRASHES
        return was_in_it and is_from_outside and "max_memory" not in death.evidence

    deaths = [death._replace(stacks=None) if was_stopped(death) else death for death in verdict.deaths]
    return verdict._replace(deaths=deaths)


def _was_survived(death: Death, verdict: Verdict) -> bool:
    return verdict.status == "running" or (verdict.status == "finished" and not verdict.failed_ranks)


def _with_victims(first: Finding, died: list[list[Death]], failed: list[Failure], verdict: Verdict) -> Finding:
    """`died` and `failed` are the other endings. Each kind gets a line, and its whole notice under `--full`."""
    # A launcher's exit status only passes on what its ranks did.
    failed = [failure for failure in failed if not (failure.is_exit_status and verdict.failed_ranks)]
    told = {death.node for death in verdict.deaths}
    told |= {node for each in verdict.failures if not each.is_exit_status for node in each.ended}
    untold: dict[str, list[ProcessNode]] = defaultdict(list)
    for node in verdict.failed_ranks:
        if node not in told:
            untold[_fate(node)].append(node)
    alike: dict[object, list[Failure]] = defaultdict(list)
    for failure in failed:
        alike[failure.type, failure.file, failure.line].append(failure)
    # Only a few of many ranks' exceptions are kept. Python exits with this status after one.
    without_exception = untold.pop("exited with status 1", []) if alike else []
    commonest = max(alike.values(), key=lambda equal: sum(each.count for each in equal), default=None)
    lines = [_also_failed(equal, without_exception if equal is commonest else []) for equal in alike.values()]
    lines += map(_also_died, died)
    lines += [f"{_subject(nodes)}: {fate}" for fate, nodes in untold.items()]
    lines = [f"also {line}" for line in lines]
    if len(lines) > _MOST_VICTIMS:
        lines[_MOST_VICTIMS - 1 :] = [f"… and {len(lines) - _MOST_VICTIMS + 1:,} more; --full lists them"]
    if verdict.status == "finished":
        lines.append("the command still exited with status 0")
    whole = [*(_failure(each, verdict) for each in failed[:_MOST]), *(_deaths(each, verdict) for each in died[:_MOST])]
    background = [line for notice in whole for line in (notice.title, *(f"  {each}" for each in notice.evidence))]
    return first._replace(evidence=[*first.evidence, *lines], background=background)


def _fate(node: ProcessNode) -> str:
    if node.ending.status == "failed":
        return f"exited with status {node.ending.exit_code}" if node.ending.exit_code else "failed"
    return f"killed by {shorten(printable(node.ending.signal), 20)}" if node.ending.signal else "killed"


def _subject(nodes: Sequence[ProcessNode]) -> str:
    if nodes and all(node.is_rank for node in nodes):
        return units.ranks(node.rank for node in nodes if node.rank is not None)
    if len(nodes) > 1:
        return plural(len(nodes), "process")
    if nodes and nodes[0].role is Role.WORKER:
        return "a worker"
    return shorten(printable(nodes[0].program or "the program"), 30) if nodes else "the command"


def _also_failed(equal: Sequence[Failure], without_exception: Sequence[ProcessNode]) -> str:
    """Their messages differ in such things as an address, so the first stands for all."""
    first, nodes = equal[0], [*(node for each in equal for node in each.ended), *without_exception]
    where = f" at {_place(first)}" if first.file else ""
    which = f", such as {_subject(first.ended[:1])}" if len(nodes) > len(first.ended) and first.ended else ""
    exception = _exception(first._replace(type=first.type.rpartition(".")[2]))[0]
    return f"{_subject(nodes)} failed{which}{where}: {shorten(_NATIVE_SOURCE.sub('', exception), _LONGEST_OF_A_VICTIM)}"


def _also_died(equal: Sequence[Death]) -> str:
    return f"{_subject([death.node for death in equal])}: {_cause(equal[0])} {_where(equal[0])}"


def handled(verdict: Verdict) -> list[str]:
    """A line for each of the most frequent failures that ended no main process."""
    failures = [failure for failure in verdict.failures if not failure.fatal]
    lines = [f"{each.count:,}× " * (each.count > 1) + _in_a_line(each) for each in failures[:_MOST_HANDLED]]
    rest = len(failures) - _MOST_HANDLED
    return lines + [f"… and {plural(rest, 'other failure')}; report --json lists them"] * (rest > 0)


def _in_a_line(failure: Failure) -> str:
    where = f", in {_path(failure.path[-2:])}" * bool(failure.path) + f" at {_place(failure)}" * bool(failure.file)
    return shorten(_exception(failure)[0], 100) + where


def _path(path: Sequence[str]) -> str:
    return units.path(shorten(printable(name), 40) for name in path[-6:])


def _who(workers: Sequence[str | None], ranks: Sequence[int | None]) -> str:
    names = sorted({name for name in workers if name is not None})
    if names:
        listed = ", ".join(shorten(printable(name), 30) for name in names[:_MOST_NAMED])
        return f", on worker{'s' * (len(names) > 1)} {listed}{', …' * (len(names) > _MOST_NAMED)}"
    numbers = [rank for rank in ranks if rank is not None]
    return f", on {units.ranks(numbers)}" if numbers else ""


def _attribute_lines(spans: Sequence[Span]) -> Iterator[str]:
    for span in spans[-6:]:
        # An engine's bookkeeping is in the JSON.
        items = [item for item in own_attributes(span).items() if not item[0].startswith(("instrument.", "process."))]
        pairs = [shorten(printable(f"{name}={value!s}"), 60) for name, value in items[:_MOST_ATTRIBUTES]]
        if pairs:
            yield f"{_path([span.name])}: {', '.join(pairs)}{', …' * (len(items) > _MOST_ATTRIBUTES)}"


def _deaths(equal: list[Death], verdict: Verdict) -> Finding:
    death, survived = equal[0], _was_survived(equal[0], verdict)
    title = f"{_cause(death)} {_where(death)}"
    if len(equal) == 1 and not survived and death.cause == "killed" and _is_a_worker_without_spans(death):
        title = f"a worker of {_path([death.program or ''])} was {_cause(death)}"
    title += _who([each.process.worker for each in equal], [each.rank for each in equal])
    if survived:
        lost = f"{len(equal):,} processes were" if len(equal) > 1 else "One process was"
        title = f"{lost} lost, and the run went on: {title}"
    else:
        title = title[0].upper() + title[1:] + f" ({len(equal):,} processes)" * (len(equal) > 1)
    usage, stacks = [_memory(death), _last_seen(death, len(equal) > 1)], last_stacks(death.stacks, death.growth)
    has_crashed = death.signal in CRASHES
    lines = [*_attribute_lines(death.spans), *([*stacks, *usage] if has_crashed else [*usage, *stacks])]
    if death.cause == EXITED and death.node in verdict.failed_ranks and len(verdict.failed_ranks) > 1:
        lines.append("no exception was seen, so it is not known whether this rank was the cause or a victim")
    if death.other_paths:
        more = ", …" * (len(death.other_paths) > 3)
        lines.append(f"also open: {'; '.join(_path(path[-2:]) for path in death.other_paths[:3])}{more}")
    notice = _notice(title, lines + [printable(death.evidence)] * bool(death.evidence), not survived)
    if has_crashed and death.node.is_python and not (death.stacks and death.stacks.exact):
        return notice._replace(remedy="For the exact line, run it again with INSTRUMENT_FAULTHANDLER=1.")
    return notice


def _cause(death: Death) -> str:
    if death.cause not in CAUSES:
        return f"exited with status {death.exit_code}"
    cause = CAUSES[death.cause].title
    # "Killed" alone is how SIGKILL is commonly said.
    if death.signal and death.signal != "SIGKILL" and death.cause == "killed":
        cause += f" by {shorten(printable(death.signal), 20)}"
    return cause if death.certain else f"probably {cause}"


def _where(death: Death) -> str:
    if death.path:
        return f"in {_path(death.path)}"
    if death.recorded or not death.program:
        return "outside any span"
    program = _path([death.program])
    return f"in a worker of {program}" if _is_a_worker_without_spans(death) else f"in {program}"


def _is_a_worker_without_spans(death: Death) -> bool:
    return death.node.role is Role.WORKER and bool(death.program) and not death.path and not death.recorded


def _memory(death: Death) -> str:
    parts = [f"peak memory {'not known' if death.memory is None else units.peak(death.memory, death.exact)}"]
    # Other processes and files in memory count against the limit too.
    if death.charged and death.charged > (death.memory or 0) and not facts_of(death.process).worker_memory_limit:
        parts.append(f"{units.size(death.charged)} in its cgroup")
    total = death.process.memory_total
    no_limit = f"no limit (the host has {units.size(total)})" if total else "no limit"
    if death.cause != "limit_exceeded":  # Its evidence names the limit that matters.
        parts.append(f"limit {units.size(death.limit)}" if death.limit else no_limit)
    if death.growth is not None:
        parts.append(f"still rising by {units.size(death.growth)}/s" if death.growth else "not rising")
    return " · ".join(parts)


def _last_seen(death: Death, first: bool) -> str:
    process, task = death.process, death.task
    age = (death.time - (task.start_time if task else death.start_time or death.time)) / 1e9
    text = f"{'the first was ' * first}last seen alive {units.duration(max(0, age))} into "
    text += shorten(printable(task.name if task else death.program or "the program"), 30)
    text += f", in pid {death.pid} on {printable(process.host or '?')}"
    return f"{text}, before SIGKILL" if death.signal == "SIGKILL" and death.cause == "killed" else text


def _exception(failure: Failure) -> list[str]:
    if failure.is_exit_status:
        return [printable(failure.message)]
    lines = [
        line for line in ": ".join(filter(None, (failure.type, failure.message))).splitlines() if line.strip("=- ")
    ]
    # A message that holds another process's traceback has its point at the end.
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 2 : -1] = ["…"]
    if failure.member:
        lines.append(f"including {failure.member}")
    return [shorten(printable(line), 300) for line in lines] or ["an error"]


def _place(failure: Failure) -> str:
    file, folder = failure.file or "", (failure.process and failure.process.working_directory) or "\0"
    return printable(f"{file[len(folder) + 1 :] if file.startswith(folder + '/') else file}:{failure.line}")


def _failure(failure: Failure, verdict: Verdict) -> Finding:
    title = f"Failed in {_path(failure.path)}" if failure.path else "Failed"
    ranks = [node.rank for node in failure.ended if node.is_rank]
    if failure.count > 1:
        title += f" ({failure.count:,} times)" + _who([], ranks if len(ranks) == failure.count else [])
    elif failure.process is not None:
        title += _who([failure.process.worker], [failure.process.rank if failure.rank is None else failure.rank])
    lines = _exception(failure)
    if failure.file:
        lines.append(f"at {_place(failure)}, in {shorten(printable(failure.function or '?'), 60)}")
    # An exit status explains nothing.
    handled = [each for each in verdict.failures if not each.fatal]
    if handled and (not failure.file or failure.message.startswith("exit status ")):
        lines.append(f"the last failure before it was {_in_a_line(max(handled, key=lambda each: each.time))}")
    if failure.cause:
        lines.append(f"caused by {shorten(printable(failure.cause), 300)}")
    if "OOM" in failure.exit:
        lines.append(printable(failure.exit))
    return _notice(title, [*lines, *_attribute_lines(failure.spans)])
