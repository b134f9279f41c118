"""A stall in words. The report, the page, `top` and `instrument run` all use these sentences."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from instrument import _units as units
from instrument._analysis.deaths import Death
from instrument._analysis.stalls import Alike, Nature, Part, Stall, stuck
from instrument._analysis.stalls.departures import Departure
from instrument._analysis.stalls.parties import Party, Wait
from instrument._analysis.summary import Summary
from instrument._analysis.verdict import Verdict
from instrument._findings import causes
from instrument._findings.cells import shorten
from instrument._findings.finding import Finding, Kind, SourceLine
from instrument._findings.labels import label_of
from instrument._journal.model import facts_of
from instrument._recording.movement.pauses import SHORTEST_STALL, LongWaits, Pause
from instrument._remote.states import Action, State
from instrument._stacks import origin
from instrument._units import printable

_MOST_SENTENCES, _MOST_BYSTANDERS, _MOST_PIDS, _LONGEST_NAME = 6, 2, 3, 60
_MOST_STUCK = 3
# A last pause that is longer than both of these, and yet no stall, may have been the start of one.
_USUAL_PAUSE_SECONDS, _TIMES_AN_EARLIER_PAUSE = 3.0, 2
# A job can ask its scheduler for a signal some minutes ahead of its limit.
_WARNED_BEFORE_THE_LIMIT_SECONDS = 600
_SCHEDULERS_SIGNALS = None, "SIGTERM", "SIGKILL", "SIGXCPU", "SIGUSR1", "SIGUSR2", "SIGALRM"
# How a shell exits when its command gets SIGHUP or SIGINT.
_INTERRUPTED_SHELL = 129, 130
_VERBS = {
    Action.READ: "reading from",
    Action.WRITE: "writing to",
    Action.OPEN: "opening",
    Action.CONNECT: "connecting to",
}


def finding(stall: Stall, *, is_live: bool = False, run_start: int | None = None, share: float = 0.0) -> Finding:
    """Its title says for how long nothing moved, and who is the likeliest cause. `is_live`: the run goes on."""
    first, *others = sentences(stall) or ["No stacks were recorded of it."]
    title = f"{_for_how_long(stall.pause, is_live, run_start)} {first}"
    is_fatal = not stall.pause.ended and (stall.is_hang or not is_live)
    return Finding(Kind.STALL, title, others, fatal=is_fatal, share=share, lines=_lines_of_the_cause(stall))


def _lines_of_the_cause(stall: Stall) -> list[SourceLine]:
    places = (party.place for party in stall.circle or [group.parties[0] for group in stall.groups[:1]])
    frames = dict.fromkeys(place.frame for place in places if place is not None and place.own)
    return [SourceLine(origin.as_shown(file), line, name) for name, file, line, _ in frames][:_MOST_SENTENCES]


def of_a_run(stalls: Sequence[Stall], summary: Summary, verdict: Verdict) -> Iterator[Finding]:
    """The one in which it ended, and the longest of those from which it recovered."""
    recovered = sorted((stall for stall in stalls if stall.pause.ended), key=lambda stall: -stall.pause.duration)
    for stall in [*(stall for stall in stalls if not stall.pause.ended), *recovered[:1]]:
        share = min(1.0, stall.pause.duration / summary.duration) if summary.duration else 0.0
        found = finding(stall, is_live=not verdict.has_ended, run_start=summary.run_start, share=share)
        if stall.pause.ended and len(recovered) > 1:
            total = units.duration(sum(each.pause.duration for each in recovered))
            more = f"It stalled {len(recovered):,} times, for {total} in all; report --json lists them."
            found = found._replace(evidence=[*found.evidence, more])
        yield found


def without_a_stall(summary: Summary, verdict: Verdict) -> Iterator[Finding]:
    """Whether a run that was stopped from outside needs more time."""
    movement, pause = summary.movement, summary.movement.last_pause
    if movement.stall is not None or not _may_have_run_out_of_time(summary, verdict):
        return
    if pause is None:
        if movement.not_known and verdict.status == "killed":
            yield Finding(Kind.NOTE, f"It is not known whether it had stalled, because {movement.not_known}.")
        return
    if (found := of_long_waits(movement.long_waits, pause)) is not None:
        yield found
        return
    duration, earlier = units.duration(pause.duration), units.duration(pause.longest_earlier)
    if pause.duration > max(_USUAL_PAUSE_SECONDS, _TIMES_AN_EARLIER_PAUSE * pause.longest_earlier):
        reason = "that is too short to tell" if pause.duration < SHORTEST_STALL else f"it had once paused for {earlier}"
        title = f"It is not known whether it had stalled: it last moved {duration} before the end, but {reason}"
        yield Finding(Kind.STALL, title)
        return
    evidence = [f"it last moved {duration} before the end"] if pause.duration >= 1 else []
    yield Finding(Kind.STALL, "It was still moving when it was stopped", evidence, remedy=_more_time(summary))


def of_long_waits(waits: LongWaits, last_pause: Pause) -> Finding | None:
    """For a run that moved to its end, if some of its work did not."""
    found = stuck.among(waits)
    if not found:
        return None
    durations = dict(found)
    groups = _at_the_same_line([Alike(Part.CAUSE, list(durations))])
    stall = Stall(last_pause, groups, Nature.BLOCKED)
    speaker = _Speaker(stall)
    shown = groups[:_MOST_STUCK]
    first, *others = (speaker.long_wait(group, min(durations[party] for party in group.parties)) for group in shown)
    if left_out := sum(len(group.parties) for group in groups[len(shown) :]):
        others.append(f"{left_out:,} more had long been waiting elsewhere.")
    return Finding(
        Kind.STALL,
        f"Part of it was still moving when it was stopped, but {first}",
        [line[0].upper() + line[1:] for line in others],
        remedy="Check that wait first. More time will help only if it would have ended.",
        lines=_lines_of_the_cause(stall),
    )


def _more_time(summary: Summary) -> str:
    """Nothing where its scheduler's limit is known, and was still far off."""
    limits = [due for process in summary.processes if (due := facts_of(process).time_limit_at)]
    if limits and min(limits) > (summary.end_time or 0) / 1e9 + _WARNED_BEFORE_THE_LIMIT_SECONDS:
        return ""
    return "If that was at its time limit, ask for more time."


def _may_have_run_out_of_time(summary: Summary, verdict: Verdict) -> bool:
    """Not if its memory, a crash or Ctrl-C is known to have ended it."""
    if not verdict.has_ended or verdict.status == "finished":
        return False
    if any(node.is_command and node.ending.exit_code in _INTERRUPTED_SHELL for node in summary.tree.nodes):
        return False
    if any(failure.fatal and failure.type == "KeyboardInterrupt" for failure in verdict.failures):
        return False
    return all(_may_be_for_time(death) for death in verdict.deaths if death.main)


def _may_be_for_time(death: Death) -> bool:
    if death.cause == "limit_exceeded":
        return "max_time" in death.evidence
    return death.cause == "killed" and death.signal in _SCHEDULERS_SIGNALS


def sentences(stall: Stall) -> list[str]:
    """The likeliest cause, those that wait for it, and what that comes to. They fit one screen."""
    alike = _at_the_same_line(stall.groups)
    bystanders = [group for group in alike if group.part is Part.BYSTANDER and not _is_a_chore(group.parties[0])]
    involved = [group for group in alike if group.part in (Part.CAUSE, Part.WAITER)]
    if not involved:
        return []
    speaker = _Speaker(stall)
    shown = [*involved, *bystanders[:_MOST_BYSTANDERS]][:_MOST_SENTENCES]
    lines = [speaker.sentence(group) for group in shown]
    if left_out := sum(len(group.parties) for group in involved[len(shown) :]):
        lines.append(f"{left_out:,} more wait elsewhere; report --json lists them.")
    # "Each" is about the circle, so it must not follow those that only wait for it.
    causes_shown = sum(group.part is Part.CAUSE for group in shown)
    at = causes_shown if stall.nature is Nature.DEADLOCK else len(lines)
    return [*lines[:at], *_conclusion(stall), *lines[at:], *speaker.whereabouts()]


def _for_how_long(pause: Pause, is_live: bool, run_start: int | None) -> str:
    duration = units.duration(pause.duration)
    if not pause.ended:
        return f"Nothing has moved for {duration}." if is_live else f"Nothing moved for the last {duration}."
    if run_start is None:
        return f"Nothing moved for {duration}, and then it went on."
    offset = units.duration(max(0, pause.start_time - run_start) / 1e9)
    return f"Nothing moved for {duration}, from {offset} into the run, and then it went on."


def _at_the_same_line(groups: Sequence[Alike]) -> list[Alike]:
    """A sentence names only the user's line, so it can stand for several stacks."""
    merged: dict[object, Alike] = {}
    for part, parties in groups:
        for party in parties:
            line = (party.place.frame, party.place.call) if party.place else party.process.facts.program
            key = part, line, party.wait, party.cause.state, party.process.is_rank and party.is_main
            merged.setdefault(key, Alike(part, [])).parties.append(party)
    return list(merged.values())


def _conclusion(stall: Stall) -> Iterator[str]:
    if stall.pause.ended:
        return
    if stall.ended_thread is not None:
        yield f"Another thread had just ended, last seen in {label_of(stall.ended_thread)}."
    probably = "" if stall.is_certain else "probably "
    if stall.nature is Nature.DEADLOCK and all(party.wait is Wait.LOCK for party in stall.circle):
        yield "Each waits for a lock that another may hold: probably a deadlock."
    elif stall.nature is Nature.DEADLOCK and all(party.waits_for_a_pool for party in stall.circle):
        yield "Each waits for a task that may need one of them to run it: probably a deadlock."
    elif stall.nature is Nature.DEADLOCK:
        yield f"Each waits for the {'other' if len(stall.circle) == 2 else 'next'}: {probably}a deadlock."
    elif stall.nature is Nature.HUNG and stall.departure is not None:
        yield f"The pool waits for the task that it lost, so it has {probably}hung."
    elif stall.nature is Nature.HUNG:
        yield f"Nothing is left that could end this wait, so it has {probably}hung."
    elif stall.nature is Nature.COMPUTING:
        yield "A long call and a loop that never ends look the same from outside."
    elif stall.nature is Nature.WAITING:
        yield "It is an idle server, waiting for work."
    elif _ranks_are_in_different_calls(stall):
        yield "The ranks are in different calls. If those are collectives, they do not match."
    elif stall.groups[0].parties[0].wait is Wait.POLL and stall.groups[0].parties[0].cause.waits_on is None:
        yield "A slow loop that sleeps and a poll that never ends look the same from outside."


def _ranks_are_in_different_calls(stall: Stall) -> bool:
    """And each waits inside a library, so that none has a reason of its own."""
    mains = [party for group in stall.groups for party in group.parties if party.is_main and party.process.is_rank]
    calls = {party.place.call for party in mains if party.place is not None}
    return len(calls) > 1 and all(party.wait is Wait.IN_LIBRARY and not party.waits_for for party in mains)


class _Speaker:
    """Names the parties of one stall, each as briefly as tells it from the others."""

    def __init__(self, stall: Stall) -> None:
        self._stall = stall
        self._first = stall.groups[0].parties[0]
        involved = [party for group in stall.groups if group.part is not Part.IDLE for party in group.parties]
        self._is_one_python = len({party.process for party in involved if party.process.facts.python}) == 1
        self._has_several_hosts = len({party.process.facts.host for party in involved}) > 1

    def sentence(self, group: Alike) -> str:
        party = group.parties[0]
        subject, is_plural = self._subject(group.parties)
        # A program's name keeps its case.
        if not subject.startswith(f"{_program(party)} ("):
            subject = subject[0].upper() + subject[1:]
        if party.wait is Wait.GONE and self._stall.departure is not None:
            return f"{subject} {_fate(self._stall.departure)}."
        doing = _doing(group.parties)
        if self._stall.pause.ended:
            verb = "were" if is_plural else "was"
        elif group.part is Part.CAUSE and party is self._first:
            verb = "have been" if is_plural else "has been"
        elif group.part is Part.WAITER and party.place is not None and _is_a_plain_wait(party):
            return f"{subject} {'wait' if is_plural else 'waits'} in {label_of(party.place)}."
        else:
            verb = "are" if is_plural else "is"
        if party.place is None:
            return f"{subject} {verb} {doing}."
        return f"{subject} {verb} in {label_of(party.place)}, {doing}."

    def long_wait(self, group: Alike, duration: float) -> str:
        place = group.parties[0].place
        where = f" in {label_of(place)}" if place else ""
        subject, _ = self._subject(group.parties)
        return f"{subject} had been{where} for the last {units.duration(duration)}, {_doing(group.parties)}."

    def whereabouts(self) -> Iterator[str]:
        """Where to find a rank that is the cause."""
        process = self._first.process
        if process.is_rank and process.facts.host and len(self._stall.groups[0].parties) == 1:
            verb = "was" if self._first.wait is Wait.GONE else "is"
            yield f"Rank {process.facts.rank} {verb} pid {process.facts.pid} on {printable(process.facts.host)}."

    def _subject(self, parties: Sequence[Party]) -> tuple[str, bool]:
        """And whether it is a plural."""
        owner, owners_are_many = self._processes(parties)
        first, count = parties[0], len(parties)
        is_only_process = self._is_one_python and first.process.is_topmost_python and not first.process.is_rank
        if first.cause.state is State.AWAIT and (is_only_process or not first.is_main):
            noun = "a coroutine" if count == 1 else f"{count:,} coroutines"
        elif not all(party.is_main for party in parties):
            noun = "a thread" if count == 1 else f"{count:,} threads"
        elif is_only_process and first.place is not None:
            noun = "the main thread"
        else:
            return owner, owners_are_many
        return noun if is_only_process else f"{noun} of {owner}", count > 1

    def _processes(self, parties: Sequence[Party]) -> tuple[str, bool]:
        first = parties[0].process
        processes = list(dict.fromkeys(party.process for party in parties))
        ranks = [rank for process in processes if (rank := process.rank) is not None]
        is_plural = len(processes) > 1
        if first.is_rank:
            return units.ranks(ranks), len(set(ranks)) > 1
        is_worker = first.facts.python and first.parent is not None and not first.is_topmost_python
        if is_worker and first.parent is not None and _shares_its_program(parties[0]):
            name = f"{len(processes):,} workers" if is_plural else "a worker"
        else:
            name = f"{len(processes):,} processes of {_program(parties[0])}" if is_plural else _program(parties[0])
        pids = ", ".join(str(process.facts.pid) for process in processes[:_MOST_PIDS])
        pids += ", …" if len(processes) > _MOST_PIDS else ""
        host = f" on {printable(first.facts.host or '?')}" if self._has_several_hosts and not is_plural else ""
        of_ranks = f" of {units.ranks(ranks)}" if ranks else ""
        return f"{name} ({'pids' if is_plural else 'pid'} {pids}{host}){of_ranks}", is_plural


def _program(party: Party) -> str:
    return shorten(printable(party.process.facts.program or "a program"), 30)


def _shares_its_program(party: Party) -> bool:
    """A worker has the name of the program that started it."""
    return any(above.facts.program == party.process.facts.program for above in party.process.ancestors())


def _is_a_chore(party: Party) -> bool:
    """Such as a heartbeat, or a server of metrics."""
    return party.wait in (Wait.POLL, Wait.LISTENING)


def _is_a_plain_wait(party: Party) -> bool:
    """Its line says all that is known of it."""
    return party.wait in (Wait.HAND_OVER, Wait.IN_LIBRARY, Wait.JOIN)


def _fate(departure: Departure) -> str:
    ending, place = departure.ending, departure.party.place
    if ending.cause == "oom_killed":
        fate = "ran out of memory"
    elif ending.signal:
        fate = f"was killed by {printable(ending.signal)}"
    elif ending.exit_code is not None:
        fate = f"exited with status {ending.exit_code}"
    else:
        fate = {"killed": "was killed", "failed": "failed", "finished": "exited"}.get(ending.status, "vanished")
    if departure.party.process.is_rank:
        fate = f"left before the others: it {fate}"
    return fate if place is None or not place.own else f"{fate}, last seen in {label_of(place)}"


def _doing(parties: Sequence[Party]) -> str:
    """Such as "reading from 127.0.0.1:9000"."""
    party = parties[0]
    cause = party.cause
    names = Counter(each.cause.waits_on for each in parties)
    name = _other_end(party)
    if name and len(names) > 1:
        name += f" and {len(names) - 1:,} more"
    if party.wait is Wait.STOPPED:
        return "stopped by a signal or a debugger"
    if party.wait in (Wait.COMPUTING, Wait.LONG_CALL):
        cores = party.process.facts.cores
        return f"using {cores:.1f} cores" if cores >= 1.5 else f"using {units.percent(min(cores, 1))} of a core"
    if party.wait is Wait.LISTENING:
        return f"waiting for {name or printable(party.loop_listens_to or 'a connection')}"
    if party.wait is Wait.JOIN:
        return "waiting for a pool's results" if party.waits_for_a_pool else "waiting for others to finish"
    if party.wait is Wait.POLL and not name:
        return "polling"
    if party.waits_at_a_barrier:
        return "waiting at a barrier"
    if party.waits_for_an_event:
        return "waiting for an event"
    if party.wait is Wait.SLEEP:
        return "sleeping"
    if party.wait is Wait.HAND_OVER and (party.is_in("queue") or any("/queues.py" in each[1] for each in party.calls)):
        return "waiting on a queue"
    if cause.state is State.PIPE:
        return _on_a_pipe(party, name)
    if cause.state is State.LOCK and name:
        return f"waiting for a lock on {name}{_holder(party)}"
    if cause.state in (State.SOCKET, State.DISK) and name and cause.action in _VERBS:
        whose = ", whose other end is in its own process" if party.waits_for_its_own_process else ""
        return f"{_VERBS[cause.action]} {name}{whose}"
    return causes.of_state(cause.state, name)


def _other_end(party: Party) -> str:
    """What it waits on. Parents and workers have one name, so that would not tell them apart."""
    name, others = printable(party.cause.waits_on or ""), party.others
    if others and party.cause.waits_on == party.process.facts.program:
        if party.process.parent in others:
            return "its parent"
        return f"pid {others[0].facts.pid}" if len(others) == 1 else f"{len(others):,} workers"
    # The end of a path tells most.
    return name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]


def _on_a_pipe(party: Party, name: str) -> str:
    action = party.cause.action
    verb = "waiting on" if action is None else _VERBS.get(action, "waiting on")
    if action is Action.OPEN:
        return f"opening the named pipe {name}, whose other end nobody has opened"
    if name.startswith(("/", "…")):
        return f"{verb} the named pipe {name}"
    if not name:
        return f"{verb} a pipe"
    if action is Action.WRITE:
        return f"writing to a full pipe that only {name} can read"
    if action is Action.READ and party.waits_for_its_own_process:
        return "reading from a pipe that only its own process can write to"
    return f"waiting on a pipe for {name}"


def _holder(party: Party) -> str:
    """Of a file's lock."""
    if party.waits_for_its_own_process:
        return ", which its own process holds"
    if party.others:
        return f", which pid {party.others[0].facts.pid} holds"
    if party.cause.waits_for:
        return f", which pid {party.cause.waits_for[0]} holds, outside this run"
    return ""
