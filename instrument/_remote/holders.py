"""Finds the processes that have a pipe, a socket or a file open.

The kernel keeps no such index, so the only way is to list processes' descriptors. The other end is nearly always a near
relative of the process that waits, so the search goes outwards in rings, and stops at the first ring with a holder.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from instrument._kernel import process, tree
from instrument._kernel.allowance import SearchAllowance
from instrument._kernel.refusals import tolerated
from instrument._real import os, time
from instrument._remote.costs import Reused

_MOST_RELATIVES, _MOST_STRANGERS = 256, 2048
_MOST_DESCRIPTORS, _MOST_DESCRIPTORS_KEPT = 2048, 50_000
# The descriptors of a process that has run are listed again only after this many times what listing them cost.
_REST = 100

Test = Callable[[int, int], bool]
"""Whether a process's descriptor, which is open on the right thing, counts."""


class _Listing(NamedTuple):
    descriptors: dict[str, list[int]]
    """By what `link_of` gives."""
    clock: float | None
    """The process's CPU time when they were listed. While that stays the same, so do they."""
    rest_until: float


def link_of(pid: int, descriptor: int) -> str:
    """A path, or a text such as "pipe:[123]". Empty if it is not open. Unlike `stat`, this cannot hang on a mount."""
    with tolerated():
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return ""


class Holders:
    def __init__(self, *, may_search: bool) -> None:
        self._may_search = may_search
        self._listings: dict[int, _Listing] = {}
        self._descriptors_kept = 0
        self._children: Reused[list[int]] = Reused(most=4096)
        # They are apart so that a vain search of the whole host does not starve the searches that succeed.
        self._for_relatives = SearchAllowance(share=0.004, savings=0.06)
        self._for_strangers = SearchAllowance(share=0.001, savings=0.03)

    @property
    def search_time(self) -> float:
        return self._for_relatives.spent + self._for_strangers.spent

    def find(self, pid: int, link: str, counts: Test) -> tuple[int, ...]:
        """The holders nearest to `pid`, which is itself the answer only if none of its relatives is.

        Empty if there are none that we may look at, or there is no time to look.
        """
        if not self._may_search:
            return ()
        relatives = self._for_relatives.run(lambda: self._among_relatives(pid, link, counts))
        if relatives is None:
            return ()
        return relatives or self._among_strangers(pid, link, counts)

    def outermost(self, holders: tuple[int, ...]) -> list[int]:
        """Without those that inherited the descriptor from another: a script's commands, or a pool's workers."""
        if len(holders) <= 1:
            return list(holders)
        heirs = {child for each in holders for child in self.children(each)}
        return [each for each in holders if each not in heirs]

    def children(self, pid: int) -> list[int]:
        """The newest first."""
        return self._children.get(pid, lambda: _list_children(pid))

    def _among_relatives(self, pid: int, link: str, counts: Test) -> tuple[int, ...]:
        for ring in self._rings(pid):
            if found := tuple(sorted(each for each in ring if self._holds(each, link, counts))):
                return found
        return ()

    def _rings(self, pid: int) -> Iterator[list[int]]:
        yield list(itertools.islice(self._descendants(pid), _MOST_RELATIVES))
        state = process.stat(pid)
        if state is not None and state.parent:
            siblings = (each for each in self.children(state.parent) if each != pid)
            yield [state.parent, *itertools.islice(siblings, _MOST_RELATIVES)]
        yield [pid]

    def _descendants(self, pid: int) -> Iterator[int]:
        generation = [pid]
        while generation:
            parents, generation = generation, []
            for parent in parents:
                generation += self.children(parent)
                yield from self.children(parent)

    def _among_strangers(self, pid: int, link: str, counts: Test) -> tuple[int, ...]:
        """The first that is found. Those that were listed stay so, and the next search gets further."""
        for each in self._for_strangers.run(lambda: _nearest_pids(pid)) or ():
            holds = self._for_strangers.run(functools.partial(self._holds, each, link, counts))
            if holds is None:
                break
            if holds:
                return (each,)
        return ()

    def _holds(self, pid: int, link: str, counts: Test) -> bool:
        return any(counts(pid, descriptor) for descriptor in self._descriptors(pid).get(link, ()))

    def _descriptors(self, pid: int) -> dict[str, list[int]]:
        known, clock, now = self._listings.get(pid), process.clock(pid), time.monotonic()
        if known is not None and (known.clock == clock or now < known.rest_until):
            return known.descriptors
        began = time.thread_time()
        descriptors = _list_descriptors(pid)
        self._descriptors_kept += len(descriptors) - len(known.descriptors) if known else len(descriptors) + 1
        if self._descriptors_kept > _MOST_DESCRIPTORS_KEPT:
            self._listings, self._descriptors_kept = {}, len(descriptors) + 1
        self._listings[pid] = _Listing(descriptors, clock, now + _REST * (time.thread_time() - began))
        return descriptors


def _list_children(pid: int) -> list[int]:
    state = process.stat(pid)
    return [] if state is None else sorted(tree.children_of(state), reverse=True)


def _list_descriptors(pid: int) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    with tolerated(), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in itertools.islice(entries, _MOST_DESCRIPTORS):
            descriptor = int(entry.name)
            found.setdefault(link_of(pid, descriptor), []).append(descriptor)
    return found


def _nearest_pids(pid: int) -> list[int]:
    """The host's processes, first those that started at about the same time, as the members of a pipeline do."""
    with tolerated():
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        return sorted(pids, key=lambda each: abs(each - pid))[:_MOST_STRANGERS]
    return []
