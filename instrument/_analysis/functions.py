"""Where a run's time and memory went by function and line, for the run and for each path of spans."""

from __future__ import annotations

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from instrument._analysis.summary import Node, Summary
from instrument._recording.processes import ProcessNode, ProcessTree, Role
from instrument._recording.stacks.lookup import StackLookup
from instrument._recording.stacks.places import MAIN, WORKER, Place, Stack, place
from instrument._recording.stacks.profile import Profile, Weighted, profile
from instrument._recording.stacks.reader import StackProcess
from instrument._recording.window import WHOLE_RUN
from instrument._units import plural

_REMEDY = "INSTRUMENT_STACKS=thread samples them from inside."
_MANY_DROPPED = 100
_NOT_WORKING = Role.WRAPPER, Role.HELPER
_LEAST_UNSEEN, _UNSEEN_SHARE = 0.15, 0.3
# Under `instrument run`, less than a second may be only Python's own start and exit.
_LEAST_ELSEWHERE = 1.0


class Unseen(NamedTuple):
    """What is known of the time for which no process has a stack. In seconds."""

    in_programs: dict[str, float]
    """By name, the programs other than Python that ran while no Python process was there, the longest first."""
    before_sampler: float
    not_known: float


class Functions:
    def __init__(self, summary: Summary) -> None:
        self._folder, self._tree, self._start_time = summary.folder, summary.tree, summary.start_time or 0
        commands = {process.name for process in summary.processes if not summary.tree.is_the_jobs(process)}
        # The task of `instrument run` has the samples of every thread that was in no span.
        self._catch_alls = {summary.root, *(node for node in summary.root.children.values() if node.name in commands)}
        self.by_path: dict[Node, list[Weighted]] = {}
        """The distinct stacks sampled directly in each path, idle threads' too. A flame graph is made of these."""
        places: dict[Stack, Place | None] = {}
        for node in (summary.root, *summary.root.walk()):
            for (stack, state, waits_on, holds_gil), (wall, cpu, memory, native_wait) in node.stacks.items():
                if stack not in places:
                    places[stack] = place(stack)
                if (found := places[stack]) is not None:
                    in_span = node not in self._catch_alls
                    sample = Weighted(found, wall, cpu, int(memory), in_span, state, waits_on, holds_gil, native_wait)
                    self.by_path.setdefault(node, []).append(sample)
        self.samples = [sample for samples in self.by_path.values() for sample in samples]
        unseen = summary.duration - sum(each.wall for each in self.samples if each.place.role in (MAIN, WORKER))
        whole = summary.window == WHOLE_RUN and not summary.lost
        least = max(_LEAST_ELSEWHERE if commands else _LEAST_UNSEEN, _UNSEEN_SHARE * summary.duration)
        self.unseen = unseen if whole and unseen > least else 0.0
        """The seconds of the run for which no process has a stack, at least, where they are a large part of it."""

    @functools.cached_property
    def why_unseen(self) -> Unseen:
        in_programs = _time_outside_python(self._tree)
        left = max(0.0, self.unseen - sum(in_programs.values()))
        began = StackLookup(self._folder).began()
        before_sampler = min(left, max(0, began - self._start_time) / 1e9) if began else 0.0
        return Unseen(in_programs, before_sampler, left - before_sampler)

    @functools.cached_property
    def run(self) -> Profile:
        return profile(self.samples)

    def in_path(self, node: Node) -> Profile:
        """What makes up its self time."""
        samples = self.by_path.get(node)
        return profile(samples, one_thread=self.is_span(node)) if samples else Profile()

    def is_span(self, node: Node) -> bool:
        """As opposed to a whole job."""
        return node not in self._catch_alls

    @functools.cached_property
    def processes(self) -> list[StackProcess]:
        return StackLookup(self._folder).processes()

    @functools.cached_property
    def caveats(self) -> list[str]:
        processes = self.processes
        notes = caveats_of(processes)
        if (dropped := sum(each.dropped for each in processes)) > max(_MANY_DROPPED, self.run.time):
            notes.append(f"{plural(dropped, 'stack')} changed while being read. Their time went to the one before.")
        return notes


def _time_outside_python(tree: ProcessTree) -> dict[str, float]:
    """Each moment at which the job had no Python process goes to the newest other program that it had."""
    changes: list[tuple[int, bool, ProcessNode]] = []
    for node in tree.nodes:
        is_working = node.role is Role.OTHER_PROGRAM or (node.is_python and node.role not in _NOT_WORKING)
        if is_working and node.pid is not None and node.start_time and node.end_time > node.start_time:
            changes += (node.start_time, True, node), (node.end_time, False, node)
    seconds: dict[str, float] = defaultdict(float)
    pythons: dict[ProcessNode, None] = {}
    others: dict[ProcessNode, None] = {}
    since = 0
    for moment, starts, node in sorted(changes, key=lambda change: change[0]):
        if others and not pythons:
            seconds[next(reversed(others)).program or "?"] += (moment - since) / 1e9
        alive, since = pythons if node.is_python else others, moment
        if starts:
            alive[node] = None
        else:
            del alive[node]
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))


def caveats_of(processes: Sequence[StackProcess]) -> list[str]:
    notes = []
    for reason, count in Counter(each.unread for each in processes if each.unread).items():
        pids = [each.pid for each in processes if each.unread == reason]
        which = "" if None in pids else f" from pid {pids[0]}" + f" and {count - 1:,} more" * (count > 1)
        notes.append(f"No stacks{which}: {reason}. {_REMEDY}")
    if any(each.inside for each in processes):
        notes.append("Stacks were sampled by a thread, which is blind while native code holds the GIL.")
    return notes


_known: weakref.WeakKeyDictionary[Summary, Functions] = weakref.WeakKeyDictionary()


def of(summary: Summary) -> Functions:
    if summary not in _known:
        _known[summary] = Functions(summary)
    return _known[summary]
