"""Where a run's time and memory went by function and line, for the run and for each path of spans."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from instrument._analysis import threads
from instrument._analysis.summary import Node, Summary, once_per_summary
from instrument._recording.stacks.lookup import StackLookup
from instrument._recording.stacks.places import Activity, Figures, Place, Stack, place, stands_for_a_process
from instrument._recording.stacks.profile import Profile, Weighted, profile
from instrument._recording.stacks.reader import StackProcess
from instrument._units import plural

_REMEDY = "INSTRUMENT_STACKS=thread samples them from inside."
_MANY_DROPPED = 100


class Functions:
    def __init__(self, summary: Summary) -> None:
        self._folder, self._start_time = summary.folder, summary.start_time or 0
        commands = {process.name for process in summary.processes if not summary.tree.is_the_jobs(process)}
        # The task of `instrument run` has the samples of every thread that was in no span.
        self._catch_alls = {summary.root, *(node for node in summary.root.children.values() if node.name in commands)}
        self.by_path: dict[Node, list[Weighted]] = {}
        """The distinct stacks sampled directly in each path, idle threads' too. A flame graph is made of these."""
        self.of_processes: list[tuple[Activity, Figures]] = []
        """What stands for whole processes: other programs, and Python without a stack."""
        places: dict[Stack, Place | None] = {}
        for node in (summary.root, *summary.root.walk()):
            for activity, numbers in node.stacks.items():
                if stands_for_a_process(activity.stack):
                    self.of_processes.append((activity, Figures(*numbers)))
                    continue
                if activity.stack not in places:
                    places[activity.stack] = place(activity.stack)
                if (found := places[activity.stack]) is not None:
                    sample = Weighted.of(found, activity, Figures(*numbers), in_span=self.is_span(node))
                    self.by_path.setdefault(node, []).append(sample)
        self.samples = [sample for samples in self.by_path.values() for sample in samples]

    @functools.cached_property
    def time_before_sampler(self) -> float:
        """The seconds of the run that had passed when stacks were first read."""
        began = StackLookup(self._folder).began()
        return max(0, began - self._start_time) / 1e9 if began else 0.0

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


def caveats_of(processes: Sequence[StackProcess]) -> list[str]:
    notes = threads.why_unread(processes, _REMEDY)
    if any(each.inside for each in processes):
        notes.append("Stacks were sampled by a thread, which is blind while native code holds the GIL.")
    return notes


of = once_per_summary(Functions)
