"""Compares a run's ranks, and the workers of its pools, by their stacks. The program needs no edit for that."""

from __future__ import annotations

import weakref
from collections import defaultdict
from functools import cached_property

from instrument._analysis import functions
from instrument._analysis.stragglers import pools, rank, ranks
from instrument._analysis.stragglers.pools import Worker
from instrument._analysis.stragglers.rank import Rank
from instrument._analysis.stragglers.straggler import Comparison
from instrument._analysis.summary import Node, Summary, once_per_summary
from instrument._recording.processes import Role
from instrument._recording.stacks import places, profile, tracks
from instrument._stacks.origin import Frame


class ByStacks:
    def __init__(self, summary: Summary) -> None:
        # A strong reference would make `of` keep this for ever.
        self._summary: Summary = weakref.proxy(summary)
        self._functions = functions.of(summary)

    @property
    def partial_period(self) -> float | None:
        """The seconds at the end of the run that its tracks have, if that is not all of it."""
        is_partial = not self.obstacle and self._summary.tracks.cut_at is not None
        return tracks.length(self._summary.tracks.threads) if is_partial else None

    @cached_property
    def period(self) -> float:
        """The seconds that are compared."""
        return self.partial_period or max(tracks.length(self._summary.tracks.threads), self._summary.duration)

    @cached_property
    def obstacle(self) -> str:
        """Why stacks cannot be compared, if that is so."""
        if self._summary.window.under is not None:
            return "stacks are not compared under one path"
        if not self._summary.stack_rate or not any(sample.state for sample in self._functions.samples):
            return "the run has no stacks with states"
        return ""

    @cached_property
    def ranks(self) -> list[Rank]:
        return rank.gather(self._summary.tree, [] if self.obstacle else self._summary.tracks.threads)

    @cached_property
    def among_ranks(self) -> Comparison:
        tree = self._summary.tree
        if len({node.rank for node in tree.nodes if node.is_rank}) < 2:
            return Comparison(doubt="the run has only one rank")
        if self.obstacle:
            return Comparison(doubt=self.obstacle)
        return self._with_its_span(ranks.compare(self.ranks, tree, self.period, self._summary.stack_rate or 1))

    @cached_property
    def pools(self) -> list[list[Worker]]:
        return [] if self.obstacle else pools.gather(self._summary.tree, self._summary.tracks.threads)

    @cached_property
    def among_workers(self) -> Comparison:
        if self.obstacle:
            return Comparison(doubt=self.obstacle)
        if not self._may_have_waited_for_a_worker():
            return Comparison()
        return self._with_its_span(pools.compare(self.pools, self._held_up(), self.period))

    def _may_have_waited_for_a_worker(self) -> bool:
        """The totals can rule that out, which spares most runs the second pass."""
        summary, samples = self._summary, self._functions.samples
        pythons = (node for node in summary.tree.nodes if node.is_python and not node.is_rank)
        parents = [node.parent for node in pythons if node.role in (Role.MAIN, Role.WORKER)]
        has_sibling_processes = len(set(parents)) < len(parents)
        in_other_threads = sum(each.counted + each.followed for each in samples if each.place.role != places.MAIN)
        return has_sibling_processes or in_other_threads >= pools.LEAST_OF_THE_RUN * summary.duration

    def _held_up(self) -> dict[Frame, float]:
        """For each line, the seconds of the wall clock that went to it, or to whatever it was waiting for."""
        seconds: dict[Frame, float] = defaultdict(float)
        for sample in self._functions.samples:
            seconds[sample.place.frame] += sample.clock + sample.followed
        for activity, figures in self._functions.of_processes:
            if places.is_program(activity.stack) and (waiter := places.place(activity.stack[1:])):
                seconds[waiter.frame] += figures.clock
        return seconds

    def _with_its_span(self, found: Comparison) -> Comparison:
        """Adds the path of the span in which the straggler's line mostly ran."""
        if found.straggler is None or found.straggler.line is None:
            return found
        seconds: dict[Node, float] = defaultdict(float)
        for node, samples in self._functions.by_path.items():
            seconds[node] = sum(each.wall for each in samples if each.place.frame == found.straggler.line.place.frame)
        node = profile.heaviest(seconds)
        if not (seconds[node] and self._functions.is_span(node)):
            return found
        return Comparison(found.straggler._replace(path=node.path))


of = once_per_summary(ByStacks)
