"""Who held the others up, in words."""

from __future__ import annotations

from collections import defaultdict

from instrument import _units as units
from instrument._analysis import gpu_waits
from instrument._analysis.groups import Balance
from instrument._analysis.stragglers.straggler import Straggler, Where
from instrument._analysis.summary import Summary
from instrument._findings import causes
from instrument._findings.cells import LONGEST_NAME, shorten
from instrument._findings.finding import Finding, Kind
from instrument._findings.labels import label_of
from instrument._stacks import origin
from instrument._units import percent, printable


def finding(found: Straggler, summary: Summary, compared_for: float | None) -> Finding:
    """`compared_for` is the seconds at the end of the run in which stacks were compared, if not in all of it."""
    of_the_run = "the run" if compared_for is None else f"the last {units.duration(compared_for)}"
    if found.line is None:
        return Finding(Kind.CAUSE, f"{_holds_up(found)}: it {_spent(found)}", remedy=_remedy(found), share=found.share)
    where = _where(found.line, summary)
    if found.pid is not None:
        title = f"{_capital(_who(found))} ran alone for {percent(found.share)} of {of_the_run}, in {where}"
        idle = "the other one" if found.others == 1 else f"the other {found.others:,}"
        remedy = "Split its task into smaller ones, or start the longest task first."
        return Finding(Kind.CAUSE, f"{title}, while {idle} had nothing to do", remedy=remedy, share=found.share)
    title = f"{_holds_up(found)}: {percent(found.share)} of {of_the_run} in {where}, {_meanwhile(found)}"
    in_a_span = f" (in the span {_place(found)})" if found.path else ""
    seconds, typical = units.duration(found.seconds), units.duration(found.typical)
    evidence = [f"The share is its excess: {seconds}{in_a_span}, against a median of {typical} for the others."]
    if found.helpers_at is not None:
        evidence.append(f"It waits for its own workers or threads, which are in {_where(found.helpers_at, summary)}.")
    return Finding(Kind.CAUSE, title, evidence, remedy=_remedy(found), share=found.share)


def explains(found: Straggler, most_time: Finding) -> bool:
    """Whether the run's slowest line is where the others wait for it, for at least half of that line's share."""
    if found.waiting_at is None:
        return False
    _, file, number, _ = found.waiting_at.place.frame
    is_that_line = any((line.file, line.line) == (origin.as_shown(file), number) for line in most_time.lines)
    return is_that_line and found.share >= most_time.share / 2


def conclusion(balance: Balance) -> str:
    """The sentence below the table of `--by`."""
    found = balance.straggler
    if found is not None and found.pid is not None:
        alone = f"ran alone for {units.duration(found.seconds)}"
        return f"Straggler: {_who(found)} {alone} in {_place(found)}."
    if found is not None:
        return f"Straggler: {_who(found)} {_spent(found)}."
    if balance.doubt:
        return f"It is not known whether one {balance.by} holds the others up: {printable(balance.doubt)}."
    lately = "" if balance.compared_for is None else f" in the last {units.duration(balance.compared_for)}"
    return f"No {balance.by} stands out{lately}."


def main_lines(balance: Balance, summary: Summary) -> list[str]:
    """A sentence for each line at which some groups spent most time, that of the fewest first."""
    alike: dict[object, list[tuple[str, Where]]] = defaultdict(list)
    for group in balance.groups:
        if group.line is not None:
            alike[group.line.place.frame].append((group.name, group.line))
    sentences = []
    for members in sorted(alike.values(), key=len):
        names = [name for name, _ in members]
        if balance.by == "rank":
            who = units.ranks(map(int, names))
        else:
            who = printable(names[0]) if len(names) == 1 else units.plural(len(names), balance.by)
        sentences.append(f"Most time of {who}: {_where(members[0][1], summary)}")
    return sentences


def _where(line: Where, summary: Summary) -> str:
    _, file, number, _ = line.place.frame
    gpu = gpu_waits.at(summary, file, number, seconds=0)  # The figure of all ranks need not be this one's.
    return ", ".join(filter(None, [label_of(line.place), causes.in_words(line.causes, gpu)]))


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _who(found: Straggler) -> str:
    if found.pid is not None:
        return f"one worker (pid {found.pid})" if found.by == "worker" else "one thread of a pool"
    if found.by == "rank" and found.ranks:
        return units.ranks(found.ranks)
    name = f"{found.by} {shorten(printable(found.names[0]), LONGEST_NAME)}"
    return f"{name} ({units.ranks(found.ranks)})" if found.ranks else name


def _holds_up(found: Straggler) -> str:
    verb = "hold" if len(found.names) > 1 else "holds"
    if not found.certain:
        verb = f"probably {verb}"
    return f"{_capital(_who(found))} {verb} the others up"


def _remedy(found: Straggler) -> str:
    return f"Speed that up, or even out the work. To compare them: report --by {found.by}"


def _meanwhile(found: Straggler) -> str:
    subject = "the other one" if found.others == 1 else f"the other {found.others:,}"
    if found.waiting_at is None:
        return f"after {subject} had finished"
    return f"while {subject} {'waits' if found.others == 1 else 'wait'} in {label_of(found.waiting_at.place)}"


def _place(found: Straggler) -> str:
    if found.path or found.line is None:
        return units.path(shorten(name, LONGEST_NAME) for name in found.path[-2:])
    return label_of(found.line.place)


def _spent(found: Straggler) -> str:
    against = f"against a median of {units.duration(found.typical)} for the others"
    return f"spent {units.duration(found.seconds)} in {_place(found)}, {against}"
