"""Where the wall clock went, in words: the report's first line, and its rows of lines and programs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from instrument import _units as units
from instrument._analysis import functions, shares
from instrument._analysis.shares import Line, Program, Shares
from instrument._analysis.summary import Summary
from instrument._findings import causes
from instrument._findings.cells import LONGEST_NAME, shorten
from instrument._findings.finding import Finding, Kind, SourceLine
from instrument._findings.labels import label_at, label_of
from instrument._findings.lines import LEAST_TIME, MOST_FUNCTIONS
from instrument._recording.window import WHOLE_RUN
from instrument._remote.states import State
from instrument._units import percent, plural, printable

_MOST_ROWS, _MOST_PHASES, _MOST_LARGE_PROGRAMS = 6, 4, 2
# Shares of the run that are worth a row, a row in a library, and a mention in the first line.
_LEAST_SHARE, _LEAST_OF_A_LIBRARY, _NOTABLE = 0.02, 0.1, 0.25
# Seconds. Every Python takes a little to start and to exit.
_LEAST_START_UP, _LEAST_UNEXPLAINED = 0.5, 1.0
_LEAST_UNLISTED_CPU = 0.5
_NOTABLE_MEMORY, _LARGE_PROGRAM = 10 << 20, 100 << 20


class Row(NamedTuple):
    """A line or a program, as the terminal and the page list it."""

    label: str
    share: float
    time: float
    cpu_time: float | None
    why: str = ""
    """One word."""
    detail: str = ""
    of: Line | Program | None = None
    """None for the row of what is not explained."""


def _label(line: Line) -> str:
    return label_at(line.function, line.file, line.line, line.call)


def _name(program: Program) -> str:
    return shorten(printable(program.name), LONGEST_NAME)


def _is_start_up(line: Line) -> bool:
    return line.start_up_share > line.share / 2


def _has_enough_samples(found: Shares) -> bool:
    return (1 - found.unexplained_share) * found.duration >= LEAST_TIME


def most_time(summary: Summary) -> Finding | None:
    """The largest share after start-up, with its line and cause. None where the samples cannot tell."""
    if functions.caveats_of(functions.of(summary).processes):
        return None
    found = shares.of(summary)
    unknown = found.unexplained_share - found.starting_share
    steady: list[Line | Program] = [*(line for line in found.lines if not _is_start_up(line)), *found.programs]
    top = max(steady, key=lambda each: each.share, default=None)
    largest = top.share if top else 0.0
    start_up = _start_up(found)
    if start_up and found.start_up_share > max(largest, unknown):
        after = f"; after it, {_described(top, found)}" if top and largest >= _LEAST_SHARE else ""
        return Finding(
            Kind.ANSWER, f"Start-up took {start_up}{after}", share=found.start_up_share, is_in_a_library=True
        )
    # What is not explained might be all one line.
    if top is None or largest < max(unknown, _LEAST_SHARE) or not _has_enough_samples(found):
        return None
    afterwards = f"; start-up took {start_up}" if start_up else ""
    if spread := _spread_over_a_library(found, top):
        return spread._replace(title=spread.title + afterwards)
    title = f"Most time: {_described(top, found)}{afterwards}"
    if isinstance(top, Program):
        return Finding(Kind.ANSWER, title, share=top.share)
    line = SourceLine(top.file, top.line, top.function)
    return Finding(Kind.ANSWER, title, share=top.share, lines=[line], is_in_a_library=not top.own)


def _spread_over_a_library(found: Shares, top: Line | Program) -> Finding | None:
    """The user's line that took longer than `top`, once the library's threads or workers that it waited for count.

    Those have none of the user's code on their stacks, so their work is in rows of its own, and may be in many.
    """
    steady = [line for line in found.lines if not _is_start_up(line)]
    library = [line for line in steady if not line.own]
    waiters = [line for line in steady if line.delegated_share >= _LEAST_SHARE]
    if not library or not waiters:
        return None
    waiter = max(waiters, key=lambda line: line.share + line.delegated_share)
    delegated = min(waiter.delegated_share, sum(line.share for line in library))  # Workers' imports are start-up.
    share = waiter.share + delegated
    if share <= top.share or waiter is top or (isinstance(top, Line) and _works_for(top, found) is waiter):
        return None
    parts = [
        f"Most time: {percent(share)} at {_label(waiter)}",
        causes.in_words(library[0].causes, library[0].gpu) if _works_for(library[0], found) is waiter else "",
        f"with {percent(delegated)} of the run in library code that it waited for",
    ]
    line = SourceLine(waiter.file, waiter.line, waiter.function)
    return Finding(Kind.ANSWER, ", ".join(filter(None, parts)), share=share, lines=[line])


def _works_for(line: Line, found: Shares) -> Line | None:
    """For a library's line, the user's line that must have waited for most of it. None where several might have."""
    waiter = max(found.lines, key=lambda each: each.delegated_share)
    of_the_others = sum(each.delegated_share for each in found.lines) - waiter.delegated_share
    is_most = min(waiter.delegated_share, line.share - of_the_others) >= line.share / 2
    return waiter if is_most and not line.own else None


def _start_up(found: Shares) -> str:
    """Its share and its largest part, or "" if it is not worth a mention."""
    if found.start_up_share < _NOTABLE or found.start_up_share * found.duration < _LEAST_START_UP:
        return ""
    line = max(found.lines, key=lambda line: line.start_up_share, default=None)
    if line is None or line.start_up_share < found.starting_share:
        return f"{percent(found.start_up_share)} (starting Python and compiling the script)"
    return f"{percent(found.start_up_share)} ({_label(line)})"


def _described(top: Line | Program, found: Shares) -> str:
    if isinstance(top, Program):
        awaited = f", waited for at {label_of(top.awaited_at)}" if top.awaited_at else ""
        return f"{percent(top.share)} in the program {_name(top)}{awaited}"
    parts = [f"{percent(top.share)} at {_label(top)}", causes.in_words(top.causes, top.gpu)]
    if waiter := _works_for(top, found):
        parts.append(f"for {_label(waiter)}")
    return ", ".join(filter(None, parts))


def _longest_waiter(found: Shares) -> Line | None:
    """The line of the user's that waited longest for other threads, unless their work is on that line too."""
    waiters = (line for line in found.lines if line.own and line.followed > line.share * found.duration * 2)
    return max(waiters, key=lambda line: line.followed, default=None)


def lines_at(summary: Summary, places: Iterable[SourceLine]) -> list[Line]:
    """Those of the run's lines that are at these places, and have any time."""
    wanted = {(place.file, place.line) for place in places}
    return [line for line in shares.of(summary).lines if line.time and (line.file, line.line) in wanted]


def rows(summary: Summary, *, full: bool = False, most: int = _MOST_ROWS, stalled: Sequence[Line] = ()) -> list[Row]:
    """The lines and programs that a report lists, the largest share first. The `stalled` ones are never left out."""
    found = shares.of(summary)
    if not (full or _has_enough_samples(found)):
        return []
    lines = [line for line in found.lines if line.time] if full else _worth_a_row(found)
    listed = list(map(_row_of_line, lines))
    listed += [_row_of(program) for program in found.programs if full or program.share >= _LEAST_SHARE]
    listed = sorted(listed, key=lambda row: -row.share)[: MOST_FUNCTIONS if full else most]
    listed += [row for row in map(_row_of_line, stalled) if row not in listed]
    # A program that takes little time may still be what takes the memory.
    large = [program for program in found.programs if (program.peak_memory or 0) >= _LARGE_PROGRAM]
    large.sort(key=lambda program: -(program.peak_memory or 0))
    listed += [row for row in map(_row_of, large[:_MOST_LARGE_PROGRAMS]) if row not in listed]
    if found.unexplained_share >= _LEAST_OF_A_LIBRARY or (full and listed):
        reasons = _reasons(summary)
        stacks = functions.of(summary)
        was_read = stacks.samples and not summary.lost and not functions.caveats_of(stacks.processes)
        detail = max(reasons, key=reasons.__getitem__) if was_read else ""
        listed.append(Row("not explained", found.unexplained_share, sum(reasons.values()), None, detail=detail))
    return listed


def _worth_a_row(found: Shares) -> list[Line]:
    large = [line for line in found.lines if line.share >= _LEAST_SHARE]
    # A few samples in the interpreter's start are nothing that the user can act on.
    useful = [line for line in large if line.own or not _is_start_up(line) or line.share >= _LEAST_OF_A_LIBRARY]
    if useful or any(program.share >= _LEAST_SHARE for program in found.programs):
        return useful
    return large or [line for line in found.lines[:_MOST_ROWS] if line.share]


def _row_of_line(line: Line) -> Row:
    row = Row(_label(line), line.share, line.time, line.cpu_time, of=line)
    if _is_start_up(line):
        return row._replace(why="start-up")
    if not line.causes:
        return row
    cause = causes.main(line.causes)[0]
    detail = causes.in_words([cause], line.gpu) if cause.waits_on or line.gpu else ""
    return row._replace(why=cause.state.value, detail=detail)


def _row_of(program: Program) -> Row:
    details = [plural(program.count, "process")] if program.count > 1 else []
    if (program.peak_memory or 0) >= _NOTABLE_MEMORY:
        details.append(f"peak memory {units.size(program.peak_memory)}")
    if program.awaited_at is not None:
        details.append(f"waited for at {label_of(program.awaited_at)}")
    return Row(_name(program), program.share, program.time, program.cpu_time, "program", ", ".join(details), program)


def phases(summary: Summary) -> str:
    """How the time of a long library call divides, in a sentence, or ""."""
    found = shares.of(summary)
    if found.phases_of is None or not _has_enough_samples(found):
        return ""
    notable = [phase for phase in found.phases if phase.seconds >= _LEAST_SHARE * found.duration]
    if not notable or [phase.call for phase in notable] == [found.phases_of.call]:
        return ""
    # That a queue or a barrier waits on a condition inside is no news.
    states = [cause.state for cause in found.phases_of.causes]
    if len(notable) == 1 and states[:1] in ([State.LOCK], [State.AWAIT]):
        return ""
    parts = [f"{percent(each.seconds / found.duration)} {printable(each.call)}" for each in notable[:_MOST_PHASES]]
    return f"The run's time in {printable(found.phases_of.call or '')}: {'; '.join(parts)}"


def long_wait(summary: Summary) -> str:
    """The line that set other threads to work and waited for them, in a sentence, or ""."""
    found = shares.of(summary)
    waiter = _longest_waiter(found)
    if waiter is None or waiter.followed < max(LEAST_TIME, _NOTABLE * found.duration):
        return ""
    part = f"{percent(waiter.followed / waiter.time)} of its {units.duration(waiter.time)}"
    return f"{_label(waiter)} spent {part} waiting for others in the run"


def _reasons(summary: Summary) -> dict[str, float]:
    """The seconds that have no line or program, by what is known of them."""
    found, stacks = shares.of(summary), functions.of(summary)
    seconds = found.unexplained_share * found.duration
    starting = found.starting_share * found.duration
    before_sampler = min(seconds - starting, stacks.time_before_sampler)
    no_frames = min(seconds - starting - before_sampler, found.no_frames_share * found.duration)
    return {
        "while Python was starting, or compiling its script": starting,
        "before the sampler had started": before_sampler,
        "while Python had no stack, as when it exits": no_frames,
        "for a reason that is not known": seconds - starting - before_sampler - no_frames,
    }


def unexplained(summary: Summary) -> list[str]:
    """Why much of the run has no line or program, where no other note says so."""
    found, stacks = shares.of(summary), functions.of(summary)
    seconds = found.unexplained_share * found.duration
    is_notable = seconds >= _LEAST_UNEXPLAINED and found.unexplained_share >= _NOTABLE
    if not is_notable or not stacks.samples or summary.lost or functions.caveats_of(stacks.processes):
        return []
    reasons = _reasons(summary)
    notable = {reason: part for reason, part in reasons.items() if part >= _LEAST_OF_A_LIBRARY * seconds}
    lead = f"The lines leave out about {units.duration(seconds)} of the run"
    if len(notable) == 1:
        return [f"{lead}, {next(iter(notable))}."]
    return [f"{lead}: {'; '.join(f'{units.duration(part)} {reason}' for reason, part in notable.items())}."]


def why_no_rows(summary: Summary) -> str:
    """Why a whole run lists no line or program, where no caveat says so."""
    if summary.window != WHOLE_RUN or not summary.count or summary.lost or rows(summary) or caveats(summary):
        return ""
    if functions.of(summary).samples or summary.duration < LEAST_TIME:
        return "No lines are listed, since the run was sampled too briefly to rank them."
    return "No stacks were recorded: they were off, or the sampler did not start in time."


def _brief_programs(summary: Summary) -> list[str]:
    programs = shares.of(summary).programs
    seconds = shares.unlisted_cpu_time(summary) if programs and summary.window == WHOLE_RUN else 0.0
    if seconds < max(_LEAST_UNLISTED_CPU, _NOTABLE * sum(program.cpu_time or 0.0 for program in programs)):
        return []
    return [
        f"Child processes that ended too soon to be listed used about {units.duration(seconds)} of CPU, so the "
        "programs' counts, times and shares are lower bounds."
    ]


def caveats(summary: Summary) -> list[str]:
    """Everything that the stacks lack."""
    return [*map(printable, functions.of(summary).caveats), *unexplained(summary), *_brief_programs(summary)]
